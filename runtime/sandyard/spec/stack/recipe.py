"""Builds and checks the host recipe that a stack's configuration describes."""

from collections.abc import Iterator
from hashlib import sha256
from typing import get_args

from pydantic import ValidationError

from sandyard.spec.aws_endpoints import gateway_domains
from sandyard.spec.egress.http_proxy import HttpProxy
from sandyard.spec.errors import ConfigProblem, KeyPath
from sandyard.spec.host_recipe import Architecture, HostRecipe, RecipeTooLargeError
from sandyard.spec.runtime.host import HostConfig
from sandyard.spec.stack.loading import Stack, check, key

_KEYS: dict[str | int, KeyPath] = {
    "firecracker": key("fleet", "firecracker_url"),
    "apt_mirror": key("mirrors", "ubuntu"),
    "extra_setup": key("fleet", "ami", "extra_setup"),
    "trusted_ca": key("network", "trust_ca"),
}


def recipe_of(stack: Stack) -> HostRecipe:
    """Return the host recipe that a stack's configuration describes."""
    fleet = stack.config.fleet
    release: dict[str, object] = {"url": fleet.firecracker_url} if fleet.firecracker_url else {}
    if fleet.firecracker_sha256:
        release["sha256"] = dict.fromkeys(get_args(Architecture), fleet.firecracker_sha256)
    return HostRecipe.model_validate(
        {
            "firecracker": release,
            "kernel": fleet.ami.kernel,
            "apt_mirror": stack.mirrors.ubuntu,
            "extra_setup": stack.extra_setup,
            "trusted_ca": stack.trusted_ca,
            "http_proxy": _http_proxy(stack),
        }
    )


def _http_proxy(stack: Stack) -> HttpProxy | None:
    """Return the stack's HTTP proxy. A new VPC's gateway endpoints bypass it, so that their policies still apply."""
    network = stack.config.network
    if not network.http_proxy or network.existing:
        return network.http_proxy
    direct = sorted({*network.http_proxy.no_proxy, *gateway_domains(stack.region)})
    return network.http_proxy.model_copy(update={"no_proxy": direct})


@check("fleet", "network")
def recipe_is_valid(stack: Stack) -> Iterator[ConfigProblem]:
    # The real names are not known at preview. These are as long, and as hard to compress.
    names = {field: sha256(field.encode()).hexdigest() for field in ("table", "bucket", "bundle_key", "bundle_sha256")}
    try:
        recipe = recipe_of(stack)
        recipe.component_document()
        recipe.user_data(HostConfig.model_validate(names | {"region": "a", "driver": "firecracker"}), names["table"])
    except ValidationError as error:
        # Without the value: a file given as a certificate may hold a private key.
        for details in error.errors():
            is_checksum = details["loc"][:2] == ("firecracker", "sha256")
            where = key("fleet", "firecracker_sha256") if is_checksum else _KEYS[details["loc"][0]]
            yield ConfigProblem(where, details["msg"].removeprefix("Value error, "))
    except RecipeTooLargeError as error:
        yield ConfigProblem(_KEYS["extra_setup" if stack.extra_setup else "trusted_ca"], str(error))
