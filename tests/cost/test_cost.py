import json
import shutil
from types import SimpleNamespace

import pytest
import yaml
from moto.ec2.models.instance_types import INSTANCE_TYPES
from typer.testing import CliRunner

from sandyard.cli.main import app
from sandyard.cost import prices
from sandyard.store.hosts.model import Amount, Host
from tests.support.stack.local_stack import REPOSITORY


@pytest.fixture
def cost(tmp_path, monkeypatch):
    """Of the dev stack, with some sections replaced."""
    shutil.copy(REPOSITORY / "Pulumi.yaml", tmp_path)
    (tmp_path / "images").symlink_to(REPOSITORY / "images")
    (tmp_path / "stacks").mkdir()
    monkeypatch.chdir(tmp_path)

    def cost(*options, **sections):
        document = yaml.safe_load((REPOSITORY / "stacks/Pulumi.dev.yaml").read_text())
        document["config"] |= {f"sandyard:{name}": section for name, section in sections.items()}
        (tmp_path / "stacks/Pulumi.dev.yaml").write_text(yaml.safe_dump(document))
        done = CliRunner().invoke(app, ["cost", "--stack", "dev", *options])
        return json.loads(done.stdout) if "--json" in options else done.stdout or str(done.exception)

    return cost


def monthly(estimate):
    return {line["item"]: line["monthly"] for line in estimate["lines"]}


def test_the_dev_stack_with_no_hosts_stays_under_70_dollars_a_month(cost):
    estimate = cost("--json")
    assert "Hosts that always run" not in monthly(estimate)
    assert monthly(estimate)["NAT gateways"] == pytest.approx(32.85)
    assert estimate["monthly_floor"] == pytest.approx(sum(monthly(estimate).values()))
    assert estimate["monthly_floor"] < 70


def test_a_workspace_hour_is_a_full_hosts_share(cost):
    estimate = cost("--json", "--host-price", "1", fleet={"instance_type": "m8id.8xlarge", "workspaces_per_host": 10})
    assert estimate["host_hour"] == pytest.approx(1 + 30 * 0.08 / 730)
    assert estimate["workspace_hours"] == [
        {"image": "base", "fleet": "default", "per_host": 10, "dollars": estimate["host_hour"] / 10}
    ]


@pytest.mark.parametrize(("size", "listed"), [("48xlarge", 10.64448), ("metal-48xl", 11.70893)])
def test_metal_can_cost_more_than_as_many_vcpus(cost, size, listed):
    estimate = cost("--json", fleet={"instance_type": f"c8id.{size}"})
    assert estimate["host_hour"] == pytest.approx(listed + 30 * 0.08 / 730)


@pytest.mark.parametrize(("disk", "per_host"), [("100GiB", 20), ("1TiB", 60)])
def test_a_host_is_full_when_its_disk_or_its_memory_is(cost, disk, per_host):
    assert cost("--json", fleet={"disk": disk})["workspace_hours"][0]["per_host"] == per_host


def test_a_pool_keeps_hosts_running_whatever_the_fleets_minimum(cost):
    images = {"base": {"path": "images/workspaces/base", "warm": {"min": 11}}}
    estimate = cost("--json", images=images, fleet={"workspaces_per_host": 10})
    assert monthly(estimate)["Hosts that always run"] == pytest.approx(2 * 730 * estimate["host_hour"])


def test_each_fleet_that_runs_an_image_keeps_a_pool_of_it_on_its_own_type(cost):
    sections = {
        "images": {"base": {"path": "images/workspaces/base", "warm": {"min": 1}}},
        "fleets": {"evals": {"instance_types": ["m8id.8xlarge", "m8i.2xlarge"], "spot": True}, "spare": {}},
        "teams": {"web": {"images": "base"}, "lab": {"images": "base", "fleet": "evals"}},
    }
    estimate = cost("--json", **sections)
    assert {item: dollars for item, dollars in monthly(estimate).items() if item.startswith("Hosts")} == {
        "Hosts that always run": pytest.approx(730 * estimate["host_hour"]),
        "Hosts that always run (evals)": pytest.approx(730 * 32 * 0.06526 + 30 * 0.08),
    }
    assert "fleet evals, with its volumes, is $2.092 an hour On-Demand, and less on Spot" in cost(**sections)


def test_a_fleet_of_several_types_has_a_range_and_says_what_it_assumes_for_spot(cost):
    small, large = (
        cost("--json", fleet={"instance_type": each})["host_hour"] for each in ("m8i.2xlarge", "c8i.4xlarge")
    )
    fleet = {"instance_types": ["c8i.4xlarge", "m8i.2xlarge", "z1d.metal"], "spot": True}
    assert cost("--json", fleet=fleet)["fleets"][0]["host_hour_range"] == [small, large]
    text = cost(fleet=fleet)
    assert f"z1d.metal (not priced), so a host is ${small:.3f} to ${large:.3f} an hour." in text
    assert "Spot is assumed to take 60% off" in text


def test_a_typical_agent_is_priced_by_what_it_uses(cost):
    """Of 30.4 GiB a host admits 22.8. The last one needs its 4, and each of the others counts as 1.25."""
    estimate = cost("--json", "--spot-discount", "50")
    typical, host_hour = estimate["used_hours"][-1], estimate["host_hour"]
    assert (typical["image"], typical["per_host"], typical["limited_by"]) == ("a typical agent", 16, "memory")
    assert typical["on_demand"] == pytest.approx(host_hour / 16)
    assert typical["spot"] == pytest.approx((host_hour - 8 * 0.05292 / 2) / 16), "volumes have no discount"
    assert cost("--json", fleet={"overcommit": 1})["used_hours"][-1]["per_host"] == 7
    assert "Assumed (try --measured): a workspace keeps 0.10 CPUs busy" in cost()


def test_the_price_can_follow_what_a_stacks_hosts_have_measured(cost, monkeypatch):
    hosts = []
    stack = SimpleNamespace(store=SimpleNamespace(hosts=SimpleNamespace(all=lambda: hosts)))
    monkeypatch.setattr("sandyard.cli.stack.cost.open_stack", lambda _: stack)
    assert "no host has a workspace to measure" in cost("--measured")

    load = {"claimed": 10, "claimed_mib": 8000, "claimed_disk_mib": 8000, "claimed_cpus": 2}
    hosts.append(Host(id="i-1", first_seen_at=0, claimed_use=Amount(memory_mib=1000, disk_mib=500), **load))
    estimate = cost("--json", "--measured")
    assert estimate["use"] == {"memory_share": 0.125, "disk_share": 0.0625, "cpus": 0.2, "measured_on": 10}
    assert (estimate["used_hours"][-1]["per_host"], estimate["used_hours"][-1]["limited_by"]) == (20, "CPU")


def test_the_table_gives_its_date_and_marks_what_is_assumed(cost):
    lines = {line.split("  ")[0]: line for line in cost().splitlines()}
    assert lines["NAT gateways"].endswith("$32.85")
    assert lines["AMI builds"].endswith(" *")
    assert f"List prices in us-east-1, as of {prices.AS_OF}." in lines


@pytest.mark.parametrize(
    ("fleet", "message"),
    [({"instance_type": "z1d.metal"}, "lacks z1d.metal; it has: c8i, m8i"), ({"hosst": 1}, "did you mean hosts?")],
)
def test_what_cannot_be_priced_says_why(cost, fleet, message):
    assert message in cost(fleet=fleet)


def test_the_price_table_agrees_with_ec2_on_what_each_type_has():
    priced = {name: known for name in INSTANCE_TYPES if (known := prices.look_up(name))}
    assert {name.partition(".")[0] for name in priced} == prices.FAMILIES.keys()
    assert prices.PRICE_OVERRIDES.keys() <= priced.keys()
    for name, (family, vcpus) in priced.items():
        facts = INSTANCE_TYPES[name]
        assert facts["VCpuInfo"]["DefaultVCpus"] == vcpus, name
        assert facts["MemoryInfo"]["SizeInMiB"] == vcpus * family.gib_per_vcpu * 1024, name
        disks = facts.get("InstanceStorageInfo", {}).get("TotalSizeInGB", 0)
        assert disks == pytest.approx(vcpus * family.disk_gb_per_vcpu, rel=0.01), name
