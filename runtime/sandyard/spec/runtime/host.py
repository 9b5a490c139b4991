"""A host's configuration files, and the ports, addresses and paths that its three processes share."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sandyard.spec.base import StoredRecord
from sandyard.spec.units import GIB

CONFIG_DIR = Path("/etc/sandyard")
CONFIG_DIR_VARIABLE = "SANDYARD_CONFIG_DIR"
HOST_FILE = "host.json"
MACHINE_FILE = "machine.json"

DEFAULT_FLEET = "default"  # the name of the stack file's `fleet` section

GATEWAY_PORT = 8080
GATEWAY_HEALTH_PATH = "/gateway/health"

# From the range reserved for benchmarks, which no VPC and no real server uses.
WORKSPACE_NETWORK = "198.18.64.0/18"
# The host as workspaces see it. nftables sends their DNS to DNS_PORT there, and all their other TCP to PROXY_PORT.
EGRESS_ADDRESS = "198.18.63.1"
DNS_PORT = 15053
PROXY_PORT = 15001

USABLE_DISK = 0.8  # of a host's volume, for workspaces' disks
# A host that overcommits admits workspaces until their measured use, with headroom, is this share of its capacity.
ADMITTED_SHARE = 0.75
HEADROOM_SHARE = 1 / 16  # of its size: what a claimed workspace counts as beyond what it holds


def counted_use(held: float, size: int) -> int:
    """Return what a claimed workspace of that size counts as when it holds `held`, of either memory or disk."""
    return min(size, math.ceil(held + size * HEADROOM_SHARE))


def usable_memory(total: int) -> int:
    """Return how many bytes of a host's memory workspaces may use. The rest is for its processes and page cache."""
    return max(0, total - max(GIB, total // 20))


DriverName = Literal["firecracker", "container"]


@dataclass(frozen=True)
class HostProcess:
    """One of a host's processes. It runs as `python -m sandyard.<name>`, and its group id equals its user id."""

    name: str
    uid: int


AGENT = HostProcess("host", 0)
GATEWAY = HostProcess("gateway", 61001)
EGRESS = HostProcess("egress", 61002)
HOST_PROCESSES = (AGENT, GATEWAY, EGRESS)


class HostConfig(StoredRecord):
    """The configuration that every host gets from the launch template. Changing it replaces the hosts."""

    format: Literal[1] = 1
    region: str
    table: str
    bucket: str
    bundle_key: str
    bundle_sha256: str
    driver: DriverName
    fleet: str = DEFAULT_FLEET


class Machine(StoredRecord):
    """One host's identity and paths, written at boot so that runtime code has no metadata address of its own."""

    format: Literal[1] = 1
    instance_id: str
    address: str
    ami: str
    instance_type: str = ""
    run_dir: Path = Path("/run/sandyard")
    data_dir: Path = Path("/var/lib/sandyard")  # XFS, for reflinks
    cache_dir: Path = Path("/var/cache/sandyard")  # may be baked into the AMI, or shared between local hosts
    firecracker_dir: Path = Path("/usr/local/bin")
    cgroup: str = "sandyard"  # the parent of every workspace's cgroup, below each hierarchy's root
    # Where a Spot interruption notice appears. With neither, the host looks for none.
    metadata_url: str | None = None  # set only on a Spot instance
    notice_file: Path | None = None  # for hosts that are not on EC2

    def agent_socket(self, workspace_id: str) -> Path:
        """Return the path of a workspace's guest agent socket, which exists only once the workspace is set up.

        The gateway is allowed to open it.
        """
        return self.run_dir / "agents" / workspace_id

    def address_link(self, address: str) -> Path:
        """Return the path of a symbolic link whose target is the id of the workspace that has `address`."""
        return self.run_dir / "addresses" / address

    def state_dir(self, process: HostProcess) -> Path:
        """Return the folder that a process owns and keeps across restarts. Whatever starts the process creates it."""
        return self.run_dir / process.name

    @property
    def start_socket(self) -> Path:
        """The host agent's socket, at which the gateway waits for a workspace to start."""
        return self.run_dir / "starts"

    @property
    def proxy_ca_file(self) -> Path:
        """The certificate that guests must trust, written by the egress process."""
        return self.state_dir(EGRESS) / "ca.pem"


def load_host() -> tuple[HostConfig, Machine]:
    """Read this host's two configuration files."""
    directory = Path(os.environ.get(CONFIG_DIR_VARIABLE, CONFIG_DIR))
    return (
        HostConfig.model_validate_json((directory / HOST_FILE).read_bytes()),
        Machine.model_validate_json((directory / MACHINE_FILE).read_bytes()),
    )
