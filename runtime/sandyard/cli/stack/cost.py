"""`sandyard cost`: prints the estimate that `sandyard.cost` makes."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sandyard.cli.options import JsonOption, StackOption
from sandyard.client.stack import chosen_stack, open_stack
from sandyard.client.terminal import print_table
from sandyard.cost import prices
from sandyard.spec.units import GIB

if TYPE_CHECKING:
    from sandyard.cost.estimate import Estimate

NOT_COUNTED = (
    "traffic, CloudFront's requests, load balancer capacity units, API calls, logs, stored snapshots and traces, "
    "and tax"
)


def cost(
    stack: StackOption = None,
    host_price: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=1000,
            help="Your own hourly price in dollars for the default fleet's instance type.",
        ),
    ] = None,
    measured: Annotated[
        bool,
        typer.Option("--measured", help="Price by what the deployed stack's workspaces use now, not an assumed use."),
    ] = False,
    spot_discount: Annotated[
        int, typer.Option(min=0, max=90, help="The percentage that Spot is assumed to take off an instance's price.")
    ] = 60,
    as_json: JsonOption = False,
) -> None:
    """Estimate what a stack costs on AWS each month when idle, and what a workspace costs an hour.

    Without `--measured` it reads only the stack's config, so the stack need not be deployed.
    """
    from sandyard.cost.estimate import Estimate
    from sandyard.cost.use import ASSUMED_USE, measured_use
    from sandyard.project.stack_config import read_stack_config

    written = read_stack_config(chosen_stack(stack))
    use = measured_use(open_stack(stack).store.hosts.all()) if measured else ASSUMED_USE
    estimate = Estimate(written, host_price, use, spot_discount / 100)
    if as_json:
        print(json.dumps(_describe(estimate), indent=2))
    else:
        _print(estimate, written.region)


def _describe(estimate: "Estimate") -> dict[str, Any]:
    from sandyard.spec.runtime.host import DEFAULT_FLEET

    return {
        "prices": {"as_of": prices.AS_OF, "region": prices.REGION},
        "monthly_floor": estimate.floor,
        "lines": list(map(asdict, estimate.lines)),
        "host_hour": estimate.hosts[DEFAULT_FLEET].dollars,
        "fleets": [
            {"fleet": name, "instance_type": host.instance_type, "spot": host.is_spot, "host_hour": host.dollars}
            | {"host_hour_range": estimate.hourly_range(name), "other_types": estimate.fallbacks[name]}
            for name, host in estimate.hosts.items()
        ],
        "workspace_hours": list(map(asdict, estimate.workspace_hours)),
        "used_hours": list(map(asdict, estimate.used_hours)),
        "use": asdict(estimate.use),
        "spot_discount": estimate.spot_discount,
    }


def _print(estimate: "Estimate", region: str) -> None:
    rows = [
        [line.item, f"{line.quantity:,.0f}", line.unit, _dollars(line.monthly) + ("" if line.is_checked else " *")]
        for line in estimate.lines
    ]
    print_table(["ITEM", "QUANTITY", "UNIT", "A MONTH"], [*rows, ["Floor", "", "", _dollars(estimate.floor)]], "")
    for name, host in estimate.hosts.items():
        of_fleet = f" of fleet {name}" if len(estimate.hosts) > 1 else ""
        price = f"${host.dollars:.3f} an hour" + " On-Demand, and less on Spot" * host.is_spot
        print(f"\nOne {host.instance_type} host{of_fleet}, with its volumes, is {price}. When it is full:\n")
        _print_hours(estimate, name)
        _print_other_types(estimate, name)
    _print_assumptions(estimate)
    elsewhere = "" if region == prices.REGION else f" Those in {region} may be higher."
    print(f"\nList prices in {prices.REGION}, as of {prices.AS_OF}.{elsewhere}")
    print(f"* The quantity is assumed.\nNot counted: {NOT_COUNTED}.")


def _print_hours(estimate: "Estimate", fleet: str) -> None:
    at_most = {each.image: f"${each.dollars:.4f}" for each in estimate.workspace_hours if each.fleet == fleet}
    rows = [
        [
            each.image,
            f"{each.cpus} CPU, {each.memory / GIB:g} GiB",
            f"{each.per_host} ({each.limited_by})",
            f"${each.on_demand:.4f}",
            f"${each.spot:.4f}",
            at_most.get(each.image, "-"),
        ]
        for each in estimate.used_hours
        if each.fleet == fleet
    ]
    headings = ["IMAGE", "SIZE", "WORKSPACES A HOST", "A WORKSPACE-HOUR", "ON SPOT", "IF FULLY USED"]
    print_table(headings, rows, if_empty="No images.")


def _print_assumptions(estimate: "Estimate") -> None:
    use = estimate.use
    source = f"Measured on {use.measured_on} running now" if use.measured_on else "Assumed (try --measured)"
    print(
        f"\n{source}: a workspace keeps {use.cpus:.2f} CPUs busy, and with its headroom counts as "
        f"{use.memory_share:.0%} of its memory and {use.disk_share:.0%} of its disk. One that sleeps takes no host."
    )
    print(
        f"Spot is assumed to take {estimate.spot_discount:.0%} off an instance's price; it changes by zone and hour. "
        "The monthly figures assume no discount."
    )


def _print_other_types(estimate: "Estimate", fleet: str) -> None:
    if others := estimate.fallbacks[fleet]:
        least, most = estimate.hourly_range(fleet)
        listed = [f"{name} (${dollars:.3f})" if dollars else f"{name} (not priced)" for name, dollars in others.items()]
        print(f"\nIt may also launch {', '.join(listed)}, so a host is ${least:.3f} to ${most:.3f} an hour.")


def _dollars(amount: float) -> str:
    return f"${amount:,.2f}".rjust(10)
