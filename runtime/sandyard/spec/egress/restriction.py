"""One workspace's own network options. They can restrict what the stack file grants, but not add to it."""

from collections.abc import Sequence
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_network

from sandyard.spec.base import StoredRecord, sorted_set
from sandyard.spec.egress.names import matches, parse_pattern

MAX_ENTRIES = 256
ALL_TRAFFIC = "0.0.0.0/0"

PORT_PLACEHOLDER = "${PORT}"
_range = lru_cache(maxsize=4096)(ip_network)


class NetworkRestriction(StoredRecord):
    """A workspace's own limits on its traffic. By default there are none.

    As in E2B, `allow_out` takes precedence over `deny_out`.
    """

    allow_out: list[str] | None = None  # names and ranges; if given, nothing else is reached
    deny_out: list[str] = []  # ranges
    allow_internet_access: bool = True
    allow_public_traffic: bool = True  # if false, even a port that the image makes public needs the token
    # The caller asked for `allowPublicTraffic`. The field above cannot say so, since it is true in older records.
    public_ports: bool = False
    mask_request_host: str | None = None  # the Host that its ports see, in which ${PORT} is the port's number

    def host_for(self, port: int) -> str | None:
        """Return the `Host` header that `mask_request_host` sets on requests to a port, or None if it sets none."""
        return self.mask_request_host and self.mask_request_host.replace(PORT_PLACEHOLDER, str(port))

    def refuses(self, name: str, address: IPv4Address | IPv6Address | None = None) -> str | None:
        """Return why `name` is refused, or None if it is not.

        Without `address`, a name is refused only if it would be refused at every address.
        """
        if self.allow_out is not None:
            if any(matches(entry, name) for entry in self.allow_out):
                return None
            if any(address is None or address in _range(entry) for entry in self.allow_out if "/" in entry):
                return None
            return "the workspace's allow_out leaves it out"
        if not self.allow_internet_access:
            return "the workspace has allow_internet_access=False"
        for entry in self.deny_out:
            if entry == ALL_TRAFFIC or (address is not None and address in _range(entry)):
                return f"the workspace's deny_out has {entry}"
        return None


def parse_entries(field: str, entries: Sequence[str], *, names: bool) -> list[str]:
    """Return ranges, and names if those are allowed, in their stored form. Raises ValueError, which names `field`."""
    if len(entries) > MAX_ENTRIES:
        raise ValueError(f"{field}: expected a list of at most {MAX_ENTRIES} strings")
    normal = []
    for entry in entries:
        try:
            normal.append(_entry(entry, names))
        except ValueError as error:
            raise ValueError(f"{field}: {entry[:100]!r}: {error}") from None
    return sorted_set(normal)


def _entry(text: str, names: bool) -> str:
    try:
        return str(ip_network(text.strip().partition("%")[0], strict=False))
    except ValueError:
        if not names:
            raise ValueError("expected an address or a range; to keep to some names, list them in allowOut") from None
    return parse_pattern(text)
