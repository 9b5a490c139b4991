"""`sandyard hosts`: lists the hosts. `sandyard status` prints the same table."""

import json
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sandyard.cli.options import JsonOption, StackOption
from sandyard.cli.stack.launch_failures import describe_launches, launch_notes
from sandyard.client.stack import open_stack
from sandyard.client.terminal import format_time, print_table, printable

if TYPE_CHECKING:
    from sandyard.store.hosts.model import Host


def describe_host(host: "Host", now: float) -> dict[str, Any]:
    """Return a host as `--json` shows it."""
    image_problems = [f"image {name}: {why}" for name, why in sorted(host.version_problems.items())]
    return {
        "id": host.id,
        "fleet": host.fleet,
        "instance_type": host.instance_type,
        "spot": host.is_spot,
        "state": host.state(now),
        "scheduled_event": host.scheduled_event,
        "scheduled_event_at": host.scheduled_event_at,
        "address": host.address,
        "ami": host.ami,
        "kernel": host.kernel,
        "build": host.build,
        "template_builds": list(host.template_builds),
        "claimed": host.claimed,
        "warm": sum(host.warm.values()),
        "used_mib": host.used_mib,
        "capacity_mib": host.capacity_mib,
        "offered_mib": host.offered_mib,
        "problems": [problem for problem in (host.problem, host.not_admitting, *image_problems) if problem],
    }


def print_hosts(described: Sequence[dict[str, Any]], launches: dict[str, Any]) -> None:
    rows = [
        [
            h["id"],
            h["state"],
            h["fleet"],
            _type(h),
            h["ami"] or "-",
            h["kernel"] or "-",
            h["claimed"],
            h["warm"],
            _memory(h),
        ]
        for h in sorted(described, key=lambda host: host["fleet"])
    ]
    columns = ["HOST", "STATE", "FLEET", "TYPE", "AMI", "KERNEL", "CLAIMED", "WARM", "MEMORY"]
    print_table(columns, rows, if_empty="No hosts.")
    for host in described:
        if host["scheduled_event"]:
            when = f" at {format_time(host['scheduled_event_at'])}" if host["scheduled_event_at"] else ""
            print(f"\n{host['id']}: {printable(host['scheduled_event'])}{when}, so its workspaces move")
        for problem in host["problems"]:
            print(f"\n{host['id']}: " + "\n  ".join(map(printable, problem.splitlines())))
    for note in launch_notes(launches, described):
        print(f"\n{note}")


def _type(host: dict[str, Any]) -> str:
    return f"{host['instance_type'] or '-'}{' (Spot)' * host['spot']}"


def _memory(host: dict[str, Any]) -> str:
    reserved, offered, own = (host[name] / 1024 for name in ("used_mib", "offered_mib", "capacity_mib"))
    return f"{reserved:.1f}/{offered:.1f} GiB" + f" (on {own:.1f})" * (offered > own) if own else "-"


def hosts(stack: StackOption = None, as_json: JsonOption = False) -> None:
    """List each host's state, fleet, type, AMI, kernel and load, and why any is not ready."""
    store, now = open_stack(stack).store, time.time()
    described, launches = [describe_host(host, now) for host in store.hosts.all()], describe_launches(store, now)
    if as_json:
        print(json.dumps(described, indent=2))
        for note in launch_notes(launches, described):  # a list of hosts has no place for those that are gone
            print(note, file=sys.stderr)
    else:
        print_hosts(described, launches)
