from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandyard.scheduler.fleet.auto_scaling import Group, Instance
from sandyard.scheduler.fleet.fleet_plan import plan_fleet
from sandyard.scheduler.fleet.loss_plan import READY_WITHIN_SECONDS, find_lost
from sandyard.scheduler.fleet.pool_plan import Pool, share_pools
from sandyard.spec.image.model import ImageSpec
from sandyard.spec.runtime.settings import ImageSettings
from sandyard.store.hosts.model import Host
from sandyard.store.images.builds import Version
from tests.support.control_plane.platform import make_settings

NOW = 100_000
VERSION = Version(image="base", id="v", cpus=2, memory_mib=1024, disk_mib=8192)


def platform(warm=0, **fleet):
    return make_settings({"base": ImageSettings(spec=ImageSpec(), warm=warm)}, fleet={"workspaces_per_host": 4} | fleet)


def host(host_id, claimed=0, **fields):
    ready = {"health": "ready", "ami": "ami-new", "capacity_mib": 8192, "versions": ["base:v"], "ready_at": 1}
    load = {"claimed": claimed, "claimed_mib": claimed * 1024, "used_slots": claimed, "used_mib": claimed * 1024}
    return Host(**{"id": host_id, "first_seen_at": 0, "heartbeat_at": NOW} | ready | load | fields)


def booting(host_id, since=NOW):
    return Host(id=host_id, first_seen_at=since)


def group_of(hosts, old_template=()):
    instances = {h.id: Instance(h.id, template_is_current=h.id not in old_template) for h in hosts}
    return Group(0, 99, len(hosts), instances, frozenset(), "ami-new")


def plan(config, *hosts, refused_at=None, old_template=(), for_builds=0):
    pools = [Pool(VERSION, config.images["base"].warm)]
    return plan_fleet(config.fleet, pools, hosts, group_of(hosts, old_template), refused_at, for_builds, NOW)


def test_the_fleet_grows_with_load_up_to_its_limit():
    assert plan(platform(warm=2), host("a", claimed=2)).size == 1
    assert plan(platform(warm=2), host("a", claimed=3)).size == 2
    assert plan(platform(warm=2), host("a", claimed=3), booting("b")).size == 2
    assert plan(platform(warm=2, workspaces_per_host=100), host("a", claimed=7)).size == 2, "by memory"
    assert plan(platform(warm=2), host("a", disk_capacity_mib=10000)).size == 2, "by disk"
    assert plan(platform(warm=500), host("a")).size == 3


def test_a_fleet_that_overcommits_is_sized_by_measured_use():
    def size(*hosts, warm=0):
        return plan(platform(warm=warm, workspaces_per_host=100, max_hosts=20), *hosts).size

    def measured(host_id, claimed, each_mib, **fields):
        use = {"claimed_use": {"memory_mib": claimed * each_mib}, "warm_use": {"base": {"memory_mib": 64}}}
        return host(host_id, claimed, **use | {"overcommit": 8} | fields)

    assert size(measured("a", 24, 256)) == 1
    assert size(measured("a", 24, 512)) == 2, "only three quarters of a host are admitted"
    assert size(measured("a", 24, 256, overcommit=2)) == 2
    assert size(measured("a", 8, 1024)) == 1, "no more than without overcommit"
    assert size(measured("a", 0, 0), warm=50) == 1
    assert size(measured("a", 0, 0), host("older", first_seen_at=1), warm=50) == 7, "which reserves full sizes"
    assert share_pools([Pool(VERSION, 60)], [measured("a", 0, 0), host("older")], 100, 2) == {
        "a": {"base:v": 52},
        "older": {"base:v": 8},
    }


def test_a_drained_host_is_terminated_once_it_relays_nothing():
    def terminated(relaying_at):
        return plan(platform(), host("a"), host("b", cordoned_at=NOW - 60, relaying_at=relaying_at)).terminate

    assert [terminated(at) for at in (NOW - 5, NOW - 16, None)] == [[], ["b"], ["b"]]


def test_a_refusal_brings_one_host_however_often_the_tick_runs():
    config = platform(min_hosts=0)
    assert plan(config).size == 0
    assert plan(config, refused_at=NOW - 1).size == 1
    assert plan(config, booting("a"), refused_at=NOW - 1).size == 1
    assert plan(config, host("a", ready_at=NOW, last_used_at=NOW), refused_at=NOW - 1).size == 1
    assert plan(config, host("a", claimed=1), refused_at=NOW - 1).size == 2
    assert plan(config, refused_at=NOW - 600).size == 0


def test_a_build_wakes_a_fleet_at_zero_and_keeps_its_host():
    assert plan(platform(min_hosts=0), for_builds=1).size == 1
    assert plan(platform(min_hosts=0), host("a", build="base:w"), host("b"), for_builds=1).cordon == ["b"]
    assert plan(platform(), host("a", build="base:w", cordoned_at=NOW - 9), for_builds=1).terminate == []


def test_only_surplus_hosts_that_have_long_been_idle_are_given_up():
    hosts = host("busy", claimed=1), host("recent", last_used_at=NOW - 5), host("idle")
    assert plan(platform(min_hosts=0), *hosts).cordon == ["idle"]
    assert plan(platform(min_hosts=3), *hosts).cordon == []
    assert plan(platform(min_hosts=0), host("last")).cordon == ["last"]


def test_a_roll_is_surge_warm_cordon_drain_terminate():
    config, old = platform(warm=2), host("old", claimed=1, ami="ami-old")
    first = plan(config, old)
    assert (first.size, first.cordon) == (2, [])

    filling = plan(config, old, host("new", pool_targets={"base:v": 2}, warm={"base:v": 1}))
    assert (filling.size, filling.cordon, filling.pool_targets) == (2, [], {"old": {"base:v": 2}, "new": {"base:v": 2}})

    new = host("new", pool_targets={"base:v": 2}, warm={"base:v": 2})
    assert plan(config, old, new).cordon == ["old"]
    assert plan(config, host("old", claimed=1), new, old_template={"old"}).cordon == ["old"]
    assert plan(config, host("old", claimed=1, scheduled_event="instance-retirement"), new).cordon == ["old"]

    assert plan(config, old.model_copy(update={"cordoned_at": NOW - 9}), new).terminate == []
    assert plan(config, host("old", cordoned_at=NOW - 9, used_slots=1), new).terminate == [], "one is being placed"
    last = plan(config, host("old", cordoned_at=NOW - 9), new)
    assert (last.terminate, last.size) == (["old"], 1)


def test_a_bad_replacement_stalls_the_roll_and_the_old_host_serves_on():
    old = host("old", ami="ami-old")
    for new in (host("new", health="unfit", ready_at=None), host("new", versions=[], pool_targets={})):
        stalled = plan(platform(), old, new)
        assert (stalled.cordon, stalled.size) == ([], 2)


def test_which_hosts_are_lost():
    def lost(*hosts, members=None):
        return [h.id for h in find_lost(platform().fleet, hosts, group_of(hosts if members is None else members), NOW)]

    silent = [host(name, heartbeat_at=NOW - 121, suspected_at=NOW - 60) for name in "abc"]
    assert lost(host("ok"), host("blip", heartbeat_at=NOW - 60), booting("new")) == []
    assert lost(host("terminated", heartbeat_at=NOW - 16), members=[]) == ["terminated"]
    assert lost(host("left out of one reply"), members=[]) == []
    assert lost(booting("never", since=NOW - READY_WITHIN_SECONDS - 1)) == ["never"]
    assert lost(silent[0], host("ok")) == ["a"]
    assert lost(host("unsuspected", heartbeat_at=NOW - 999)) == []
    assert lost(*silent[:2], *(host(str(n)) for n in range(4))) == [], "one zone of three"
    assert lost(*silent, host("ok")) == [], "an outage, not three dead hosts"
    assert plan(platform(), *silent).size == 4, "and yet a new one is launched"
    assert lost(host("broken", health="unfit", cordoned_at=NOW - 1000), host("ok", health="unfit")) == ["broken"]
    dying = Group(0, 9, 0, {}, frozenset({"a", "draining"}), None)
    assert find_lost(platform().fleet, [silent[0], host("draining")], dying, NOW) == [silent[0]]


@pytest.mark.parametrize(
    ("silence", "is_listed", "is_lost"), [(1200, True, False), (1801, True, True), (20, False, True)]
)
def test_a_host_that_announced_its_shutdown_has_time_to_reboot_unless_its_instance_is_gone(silence, is_listed, is_lost):
    rebooting = host("a", heartbeat_at=NOW - silence, suspected_at=NOW - 60, is_shutting_down=True)
    group = group_of([rebooting] if is_listed else [])
    assert find_lost(platform().fleet, [rebooting], group, NOW) == [rebooting] * is_lost


def test_a_failed_start_does_not_cost_a_host_its_share_but_a_failed_fetch_does():
    hosts = [
        host(name, versions=held, version_problems={"base:v": "no"}) for name, held in [("a", ["base:v"]), ("b", [])]
    ]
    assert share_pools([Pool(VERSION, 2)], hosts, 4, 2) == {"a": {"base:v": 2}, "b": {"base:v": 0}}


def test_pools_keep_to_the_busiest_hosts_so_that_spare_ones_empty():
    hosts = host("a", claimed=1), host("b", claimed=2), host("c", last_used_at=NOW)
    assert plan(platform(warm=1), *hosts).pool_targets == {"a": {"base:v": 0}, "b": {"base:v": 1}, "c": {"base:v": 0}}


@given(warm=st.integers(0, 30), loads=st.lists(st.integers(0, 4), min_size=1, max_size=6), needed=st.integers(0, 6))
def test_pools_are_dealt_out_whole_and_overfill_no_host(warm, loads, needed):
    hosts = [host(str(number), claimed) for number, claimed in enumerate(loads)]
    shares = {name: targets["base:v"] for name, targets in share_pools([Pool(VERSION, warm)], hosts, 4, needed).items()}
    assert sum(shares.values()) == min(warm, sum(4 - claimed for claimed in loads))
    assert all(shares[h.id] + h.claimed <= 4 for h in hosts)


@dataclass
class Fleet:
    """Hosts that do as they are told, one step a round."""

    hosts: dict
    launched: int = 0
    sizes: list = field(default_factory=list)

    def round(self, config):
        decided = plan(config, *self.hosts.values())
        assert decided == plan(config, *self.hosts.values())
        for name in decided.terminate:
            assert self.hosts.pop(name).claimed == 0
        for name, h in self.hosts.items():
            if h.ready_at is None:
                self.hosts[name] = host(name, first_seen_at=NOW)
            elif name in decided.cordon or h.cordoned_at:
                self.hosts[name] = host(name, max(0, h.claimed - 1), ami=h.ami, cordoned_at=NOW - 1)
            else:
                targets = decided.pool_targets[name]
                self.hosts[name] = h.model_copy(update={"pool_targets": targets, "warm": targets})
        while len(self.hosts) < decided.size:
            self.launched += 1
            self.hosts[f"new{self.launched}"] = booting(f"new{self.launched}")
        self.sizes.append(len(self.hosts))


@settings(max_examples=40)
@given(loads=st.lists(st.integers(0, 4), min_size=1, max_size=5), surge=st.integers(1, 3), warm=st.integers(0, 5))
def test_any_roll_ends_within_its_surge_and_is_never_without_a_host(loads, surge, warm):
    config = platform(warm, max_hosts=5, surge=surge)
    fleet = Fleet({f"old{n}": host(f"old{n}", claimed, ami="ami-old") for n, claimed in enumerate(loads)})
    for _ in range(45):
        fleet.round(config)
        assert any(h.state(NOW) == "ready" for h in fleet.hosts.values())
    assert {h.ami for h in fleet.hosts.values()} == {"ami-new"}
    assert max(fleet.sizes) <= 5 + surge
    assert len(set(fleet.sizes[-5:])) == 1
