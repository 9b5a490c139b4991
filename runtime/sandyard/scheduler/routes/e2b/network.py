"""Translates E2B's network options to a workspace's `NetworkRestriction`, and back."""

import re
from collections.abc import Mapping
from typing import Any

from sandyard.spec.egress.restriction import MAX_ENTRIES, PORT_PLACEHOLDER, NetworkRestriction, parse_entries

_HOST = re.compile(r"([A-Za-z0-9_.-]{1,253}|\[[0-9A-Fa-f:]{2,39}\])(:[0-9]{1,5})?")
_UNSUPPORTED = {
    "dnsServers": "a workspace uses its host's DNS only",
    "egressProxy": "a workspace uses its host's proxy only",
    "rules": "headers are added by `sandyard:credentials` in the stack file",
    "httpsPorts": "ports are reached over plain HTTP inside the workspace",
}


def from_create(body: Mapping[str, Any]) -> NetworkRestriction:
    """Parse the body of a create request. Raises ValueError for an unsupported option."""
    network = {} if body.get("network") is None else body["network"]
    if not isinstance(network, Mapping):
        raise ValueError("network: expected an object")
    if not _flag(network, "exposeLocalhostPorts"):
        raise ValueError("network.exposeLocalhostPorts=false is not supported: ports are reached over loopback")
    _refuse_others(network, "allowPublicTraffic", "exposeLocalhostPorts", "maskRequestHost")
    inbound = NetworkRestriction(
        allow_public_traffic=_flag(network, "allowPublicTraffic"),
        public_ports=_flag(network, "allowPublicTraffic", default=False),
        mask_request_host=_host_mask(network.get("maskRequestHost")),
    )
    return _with_outbound(inbound, network, _flag(body, "allow_internet_access"))


def updated(restriction: NetworkRestriction, body: Mapping[str, Any]) -> NetworkRestriction:
    """Return the restriction after a `PUT /sandboxes/{id}/network` with this body.

    Both lists are replaced, but `allow_internet_access` only if it is given.
    """
    _refuse_others(body, "allow_internet_access")
    internet = _flag(body, "allow_internet_access", default=restriction.allow_internet_access)
    return _with_outbound(restriction, body, internet)


def _with_outbound(restriction: NetworkRestriction, network: Mapping[str, Any], internet: bool) -> NetworkRestriction:
    outbound = {
        "allow_out": _entries(network, "allowOut", names=True),
        "deny_out": _entries(network, "denyOut", names=False) or [],
        "allow_internet_access": internet,
    }
    return restriction.model_copy(update=outbound)


def to_api(restriction: NetworkRestriction) -> dict[str, Any]:
    """Return the `network` field of the API's sandbox details."""
    has_chosen = restriction.public_ports or not restriction.allow_public_traffic
    options = {
        "allowOut": restriction.allow_out,
        "denyOut": restriction.deny_out,
        "allowPublicTraffic": restriction.public_ports if has_chosen else None,
        "maskRequestHost": restriction.mask_request_host,
    }
    return {name: value for name, value in options.items() if value is not None}


def _flag(options: Mapping[str, Any], key: str, *, default: bool = True) -> bool:
    value = options.get(key)
    if not isinstance(value, bool | None):
        raise ValueError(f"{key}: expected true or false")
    return default if value is None else value


def _host_mask(mask: object) -> str | None:
    if mask in (None, ""):
        return None
    if not isinstance(mask, str) or not _HOST.fullmatch(mask.replace(PORT_PLACEHOLDER, "65535")):
        raise ValueError(
            f"network.maskRequestHost: expected a host with an optional port, such as localhost:{PORT_PLACEHOLDER}"
        )
    return mask


def _refuse_others(network: Mapping[str, Any], *honoured: str) -> None:
    for key, value in network.items():
        if key not in ("allowOut", "denyOut", *honoured) and value not in (None, "", [], {}):
            why = _UNSUPPORTED.get(key, f"there are allowOut, denyOut and {honoured[0]}")
            raise ValueError(f"network option {key[:60]!r} is not supported: {why}")


def _entries(network: Mapping[str, Any], key: str, *, names: bool) -> list[str] | None:
    entries = network.get(key)
    if entries is None:
        return None
    if not isinstance(entries, list) or not all(isinstance(each, str) for each in entries):
        raise ValueError(f"network.{key}: expected a list of at most {MAX_ENTRIES} strings")
    return parse_entries(f"network.{key}", entries, names=names)
