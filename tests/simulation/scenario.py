"""Runs one seed: a small platform under users and faults, and then a period without faults."""

from contextlib import ExitStack, contextmanager
from functools import partial
from math import inf
from unittest import mock

from sandyard.scheduler.cleanup.retention import Retention
from sandyard.spec.image.model import ImageSpec
from sandyard.spec.runtime.settings import ImageSettings, TeamSettings
from sandyard.spec.runtime.templates import TemplateSettings
from sandyard.spec.units import MIB
from sandyard.store.hosts.model import SPOT_INTERRUPTION
from sandyard.store.templates import sweeps
from sandyard.store.ticks import WOKEN
from tests.simulation.checks.conditions import all_sites
from tests.simulation.checks.invariants import Invariants
from tests.simulation.checks.settling import check_repeated_ticks, check_settling
from tests.simulation.checks.violation import require
from tests.simulation.fakes.clock import Process
from tests.simulation.fakes.network import Weather
from tests.simulation.users import Users
from tests.simulation.world import World
from tests.support.control_plane.platform import make_settings
from tests.support.control_plane.records import good_build

FAULTY_SECONDS = 240
SEEDS_A_SITE = 1000
FIRST_WITH_TEMPLATES = 500  # of each thousand seeds, the users of the later ones build templates too
# So frequent that the usual share of long stalls and crashes would leave no host at work.
GENTLER = {
    "Hosts._change": {"slow_stall": 0.01, "slow_crash": 0.002},
    "Workspaces.release": {"slow_seconds": 15, "slow_crash": 0},
}
# Writes that only one kind of fault leads to. A seed in which they are slow has more of that fault.
FAVOURED_FAULTS = {
    "Pauses.roll_back": "_disk_loss",
    "Pauses.set_deadline_while_moving": "_changes_during_a_move",
    "Workspaces.fail": "_disk_loss",
    "Workspaces.note_restart": "_workspace_crash",
}
# Both shortened, though still longer than a request, so that a run sees things collected.
GRACE_SECONDS, KEEP_SECONDS = 62, 30


def seeds_slow_at(site):
    """A seed's thousands pick the site whose writes are slow, in alphabetical order."""
    first = all_sites().index(site) * SEEDS_A_SITE
    return range(first, first + SEEDS_A_SITE)


def _settings(seed):
    """Hosts overcommit in the odd seeds. In two of three, one team's idle workspaces sleep."""
    images = {
        "base": ImageSettings(spec=ImageSpec(), warm=2, warm_max=10, keep=1),
        "hooked": ImageSettings(
            spec=ImageSpec(on_claim=["true"], resources={"memory": "2GiB", "disk": "4GiB"}), warm=1, keep=1
        ),
    }
    teams = {
        "red": TeamSettings(
            images=list(images),
            max_running=5,
            max_paused=3,
            idle_pause_seconds=5 if seed % 3 else None,
            templates=TemplateSettings(max_concurrent=2),
        ),
        "blue": TeamSettings(images=list(images), templates=TemplateSettings()),
    }
    fleet = {"min_hosts": 2, "max_hosts": 4, "workspaces_per_host": 7, "lost_after_seconds": 40}
    fleet |= {"idle_seconds": 30, "drain_seconds": 5, "overcommit": 4 if seed % 2 else 1}
    return make_settings(images, teams, fleet, keep_paused_seconds=KEEP_SECONDS, keep_checkpoints_seconds=KEEP_SECONDS)


class Faults:
    """Those that befall a whole machine or the whole store, and what operators do."""

    def __init__(self, world, favoured=None):
        self._world, self._chance, self._favoured = world, world.chance, favoured

    def strike(self):
        faults = {
            self._partition: 2,
            self._outage: 0.4,
            self._power_cut: 1,
            self._spot_interruption: 1,
            self._agent_crash: 2,
            self._workspace_crash: 2,
            self._host_reboot: 1,
            self._disk_loss: 1,
            self._full_disk: 1,
            self._growth: 2,
            self._roll: 1,
            self._drain: 1,
            self._rebuild: 2,
            self._image_change: 2,
            self._extra_ticks: 8,
        }
        if self._favoured:
            faults[getattr(self, self._favoured)] = 30
        [fault] = self._chance.choices(list(faults), list(faults.values()))
        if machines := list(self._world.group.machines.values()):
            self._world.network.injected[fault.__name__.strip("_").replace("_", " ")] += 1
            self._world.clock.spawn(partial(fault, self._chance.choice(machines)), Process("operator"))

    def _lasting(self, victim, trouble, seconds):
        setattr(victim, trouble, True)
        self._world.clock.sleep(seconds)
        setattr(victim, trouble, False)

    def _partition(self, machine):
        machine.cut_off(self._chance.uniform(5, 100))

    def _outage(self, _machine):
        self._lasting(self._world.network, "is_down", self._chance.uniform(10, 70))
        self._world.functions.tick({})

    def _power_cut(self, machine):
        machine.power_off()
        self._world.clock.sleep(self._chance.uniform(10, 150))  # until EC2's health check notices
        self._world.group.remove(machine.id)

    def _spot_interruption(self, machine):
        """With less notice than EC2 gives, so that some evacuations are cut short."""
        world, seconds = self._world, self._chance.uniform(5, 60)
        with world.frozen():
            world.store.hosts.set_scheduled_event(machine.id, SPOT_INTERRUPTION, world.clock.now + seconds)
        world.clock.sleep(seconds)
        self._power_cut(machine)

    def _changes_during_a_move(self, machine):
        """A host is evacuated. The owner of each workspace that moves changes its timeout, and then kills it."""
        world, waiting = self._world, sorted(machine.running)
        world.clock.spawn(partial(self._spot_interruption, machine), Process("operator"))
        for _ in range(40):
            for record in filter(None, [world.dynamo.peek(f"workspace#{name}") for name in waiting]):
                if record.get("is_moving"):
                    waiting.remove(record["id"])
                    call, path = partial(world.functions.call, record["team"]), f"/sandboxes/{record['id']}"
                    world.clock.spawn(partial(call, "POST", f"{path}/timeout", {"timeout": 100}), Process("operator"))
                    world.clock.spawn(partial(call, "DELETE", path), Process("operator"), 0.2)
            world.clock.sleep(0.25)

    def _agent_crash(self, machine):
        machine.agent.is_dead = True

    def _workspace_crash(self, machine):
        machine.dead |= {victim: "it crashed" for victim in sorted(machine.running) if self._chance.random() < 0.4}

    def _disk_loss(self, machine):
        machine.running -= {victim for victim in sorted(machine.running) if self._chance.random() < 0.6}

    def _host_reboot(self, machine):
        machine.restart()

    def _full_disk(self, machine):
        self._lasting(machine, "has_full_volume", self._chance.uniform(5, 30))

    def _growth(self, machine):
        """All of a host's claimed workspaces fill their memory."""
        for record in filter(None, (self._world.dynamo.peek(f"workspace#{name}") for name in sorted(machine.running))):
            if "team" in record:
                self._world.goals[record["id"]] = int(record["memory_mib"]) * MIB, 0

    def _roll(self, _machine):
        self._world.group.template += 1

    def _drain(self, machine):
        with self._world.frozen():
            self._world.store.hosts.cordon(machine.id, self._world.clock.now)
        self._world.functions.tick(WOKEN)

    def _rebuild(self, _machine):
        self._world.functions.tick({"rebuild": self._chance.choice(["base", "hooked"])})

    def _image_change(self, _machine):
        settings, name = self._world.settings, self._chance.choice(["base", "hooked"])
        for _ in range(2):  # the second overtakes the first one's build
            image = settings.images[name].model_copy(update={"source_key": str(self._chance.random())})
            self._world.publish(settings.model_copy(update={"images": settings.images | {name: image}}))
            self._world.functions.tick(WOKEN)
            self._world.clock.sleep(self._chance.uniform(0, 3))

    def _extra_ticks(self, _machine):
        self._world.clock.process.role = "tick"
        self._world.functions.tick({})
        self._world.clock.sleep(self._chance.random())
        check_repeated_ticks(self._world)
        self._world.clock.sleep(10)
        with self._world.frozen():
            Retention(self._world.store, self._world.clock.time()).run(deadline=inf)


@contextmanager
def _shrunk(is_sharded):
    """So that a small and short run meets what a large and long one would."""
    constants = {"cleanup.retention.GRACE_SECONDS": GRACE_SECONDS, "cleanup.retention.RECHECK_SECONDS": KEEP_SECONDS}
    if is_sharded:
        constants |= {
            "fleet.demand.SHARD_SIZE": 4,
            "placement.warm_pool.CANDIDATES_PER_READ": 2,
            "placement.host_index.HOSTS_PER_READ": 2,
            "placement.capacity.HOSTS_PER_READ": 2,
        }
    with ExitStack() as patches:
        patches.enter_context(mock.patch.multiple(sweeps, KEEP_UNTAGGED_SECONDS=KEEP_SECONDS, STEP_SECONDS=5))
        for name, value in constants.items():
            patches.enter_context(mock.patch(f"sandyard.scheduler.{name}", value))
        yield


def add_history(world):
    """Versions to serve, and older ones to collect."""
    for image in world.settings.images:
        for age in (3000, 2000, 1000):
            build = good_build(world.store, image, world.clock.now - age)
            world.snapshots.saved[build.snapshot] = build.ended_at


def new_world(seed):
    return World(seed, _settings(seed))


def run(world, seed, settle=True):
    """Raises a Violation, or gives the users."""
    chance, clock = world.chance, world.clock
    slow_site = all_sites()[seed // SEEDS_A_SITE % len(all_sites())]
    with world.running(), _shrunk(is_sharded=chance.random() < 0.5):
        with world.frozen():
            add_history(world)
        invariants, faults = Invariants(world), Faults(world, FAVOURED_FAULTS.get(slow_site))
        users = Users(world, invariants.durability)
        world.functions.tick(WOKEN)
        clock.run_for(32)
        world.machine_failures = chance.choice([0.03, 0.2])
        world.large_checkpoints = chance.choice([0, 0.5])
        world.network.weather = Weather(
            stall=chance.choice([0, 0.01, 0.03]),
            lost_reply=chance.choice([0, 0.01, 0.05]),
            lost_notification=chance.choice([0, 0.1, 1]),
            throttle=chance.choice([0, 0.02, 0.1]),
            crash=chance.choice([0, 0.003, 0.02]),
            index_lag=chance.choice([0.05, 2, 15]),
            skew=chance.choice([0, 1, 4]),
            slow_site=slow_site,
            **GENTLER.get(slow_site, {}),
        )
        world.start_schedule()
        for _ in range(FAULTY_SECONDS):
            if chance.random() < 0.6:
                users.act()
            if seed % SEEDS_A_SITE >= FIRST_WITH_TEMPLATES and chance.random() < 0.4:
                users.use_templates()
            if chance.random() < 0.12:
                faults.strike()
            clock.run_for(1)
        if settle:
            world.network.weather, world.machine_failures = Weather(), 0
            check_settling(world, invariants, users.acknowledged)
            require(11, not world.errors, "the code met an error of its own making", *map(repr, world.errors))
        return users
