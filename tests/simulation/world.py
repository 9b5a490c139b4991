"""The real API, tick and host agents on a simulated cloud. It patches the clock, so it needs a process to itself."""

import logging
import os
import random
import sys
import threading
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing import get_context
from types import SimpleNamespace
from unittest import mock

from greenlet import getcurrent

from sandyard.scheduler.fleet.auto_scaling import AutoScaling
from sandyard.store.connect import STORE_ERRORS, Store
from sandyard.store.dynamo import table
from tests.simulation.checks.conditions import calling_site
from tests.simulation.fakes.clock import Clock, Event, Executor, Process, Thread
from tests.simulation.fakes.cloud import Bucket, Functions, Group, SavedLaunches, SavedProgress, SavedSnapshots
from tests.simulation.fakes.dynamo import MemoryDynamo
from tests.simulation.fakes.machine import Ignored
from tests.simulation.fakes.network import Network
from tests.simulation.fakes.usage import NoRequests


def in_own_process(function, *arguments):
    """Where the patched clock meets no other thread, and sets have the same order in every run."""
    with mock.patch.dict(os.environ, PYTHONHASHSEED="0"), ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


class World:
    """One simulated platform: its clock, network, table, hosts and functions."""

    boot_seconds = 20.0
    start_seconds = 0.5
    build_seconds, build_slots = 6.0, 2
    machine_failures = 0.0  # the chance that a start, a capture or an upload fails
    large_checkpoints = 0.0  # the chance that a start from a checkpoint is slow
    host_memory_mib, host_disk_mib = 8192, 49152

    def __init__(self, seed, settings):
        self.chance, self.clock = random.Random(seed), Clock()
        self.dynamo = MemoryDynamo(lambda: self.clock.now)
        self.network = Network(self.clock, self.dynamo, self.chance)
        self.bucket, self.snapshots = Bucket(), SavedSnapshots()
        self.retention_progress = SavedProgress()
        self.group, self.functions = Group(self), Functions(self)
        self.store = Store(self, "records", "objects")
        self.store.build_logs, self.store.launches = Ignored(), SavedLaunches()
        self.keys, self.errors = {}, []
        self.memory_held, self.disk_held = Counter(), Counter()  # in bytes, by workspace id
        self.goals = {}  # the memory and disk that each growing workspace is heading for
        self.overlooked_at = None  # when a write last went through that its condition would have stopped
        self.publish(settings)

    def client(self, service, **_):
        """As a boto3 session's."""
        services = {"dynamodb": self.network, "s3": self.bucket, "lambda": self.functions, "autoscaling": self.group}
        return (services | {"ec2": self.group}).get(service)

    def publish(self, settings):
        self.settings = settings
        self.bucket.publish(settings)

    def some_skew(self):
        return self.chance.uniform(-1, 1) * self.network.weather.skew

    def every(self, seconds, action):
        def repeat():
            while True:
                action()
                self.clock.sleep(seconds)

        self.clock.spawn(repeat, Process("operator"))

    def start_schedule(self):
        self.every(60, lambda: self.functions.tick({}))
        self.every(1, lambda: [machine.control.grow() for machine in self.group.machines.values() if self.goals])

    @contextmanager
    def frozen(self):
        """Calls take no time, meet no faults, and nothing else runs."""
        self.dynamo.unlock()
        self.clock.is_frozen, self.dynamo.lock_seconds, lock_seconds = True, 0, self.dynamo.lock_seconds
        yield
        self.clock.is_frozen, self.dynamo.lock_seconds = False, lock_seconds

    @contextmanager
    def running(self):
        random.seed(self.chance.random())
        with ExitStack() as patches:
            for target, replacement in (self._machine_patches() | self._store_patches()).items():
                patches.enter_context(mock.patch(target, replacement))
            patches.enter_context(mock.patch.dict(os.environ, POWERTOOLS_METRICS_DISABLED="1"))
            logging.disable(logging.WARNING)
            patches.callback(logging.disable, logging.NOTSET)
            patches.callback(self.clock.close)
            self.keys = {
                team: self.store.api_keys.create(team, "agent", self.clock.now) for team in self.settings.teams
            }
            yield self

    def _note_error(self, _logger, _level, _message, _arguments, exc_info=None, **_):
        """The code logs and survives what it does not expect. Here that is a finding."""
        error = exc_info if isinstance(exc_info, BaseException) else sys.exception()
        is_expected = isinstance(error, STORE_ERRORS) or type(error).__module__.startswith("sandyard")
        if exc_info and not is_expected:
            self.errors.append(error)

    def _machine_patches(self):
        clock, auto_scaling = self.clock, AutoScaling(self)
        threads = SimpleNamespace(Event=partial(Event, clock), Thread=partial(Thread, clock), Lock=threading.Lock)
        return {
            "time.time": clock.time,
            "time.monotonic": lambda: clock.now,
            "time.sleep": clock.sleep,
            "secrets.randbits": random.getrandbits,
            "secrets.token_hex": lambda size: random.randbytes(size).hex(),
            "logging.Logger._log": lambda *arguments, **options: self._note_error(*arguments, **options),
            "sandyard.host.agent.POLL_SECONDS": 1,  # polls would otherwise be most of a run
            "sandyard.host.capacity.memory_mib": lambda: self.host_memory_mib,
            "sandyard.host.capacity.disk_mib": lambda _volume: self.host_disk_mib,
            "sandyard.host.capacity.build_slots": lambda: self.build_slots,
            "sandyard.host.capacity.volume_bytes": lambda _volume: clock.process.machine.control.volume_bytes,
            "sandyard.host.capacity.free_bytes": lambda _volume: clock.process.machine.control.free_bytes(),
            "sandyard.host.overcommit.manager.GUARD_SECONDS": 1,
            "sandyard.host.overcommit.manager.METER_SECONDS": 2.5,
            "sandyard.host.overcommit.manager.RequestFiles": NoRequests,
            "sandyard.host.agent.threading": threads,
            "sandyard.host.agent.TraceCollector": Ignored,
            "sandyard.host.agent.MetricsSampler": Ignored,
            "sandyard.host.images.build_runner.threading": threads,
            "sandyard.host.images.build_runner.BuildLog": Ignored,
            "sandyard.host.readiness.ThreadPoolExecutor": partial(Executor, clock),
            "sandyard.host.reconciler.ThreadPoolExecutor": partial(Executor, clock),
            "sandyard.host.workspaces.checkpointing.Snapshots": lambda _: self.snapshots,
            "sandyard.scheduler.cleanup.retention.Snapshots": lambda _: self.snapshots,
            "sandyard.scheduler.cleanup.retention.RetentionProgress": lambda _: self.retention_progress,
            "sandyard.scheduler.cleanup.retention.BaseArchives": Ignored,
            "sandyard.scheduler.cleanup.retention.TraceSecrets": Ignored,
            "sandyard.scheduler.tick.archive_runs": Ignored,
            "sandyard.scheduler.tick.compact_traces": Ignored,
            "sandyard.scheduler.tick.note_scheduled_events": Ignored,
            "sandyard.scheduler.tick._ec2": Ignored,
            "sandyard.scheduler.tick.store_from_environment": lambda: self.store,
            "sandyard.scheduler.tick._auto_scaling": lambda: auto_scaling,
        }

    def _store_patches(self):
        """Each task notes where the conditions of its next write come from, by partition."""
        make_update, put = table.Update.__init__, table.Table.put

        def note(item, condition):
            if condition is not None:
                vars(getcurrent()).setdefault("sites", {})[item["pk"]] = calling_site()

        def traced_update(update, *arguments, **options):
            make_update(update, *arguments, **options)
            note(update.key, update.only_if)

        def traced_put(records, item, only_if=None):
            note(item, only_if)
            return put(records, item, only_if)

        return {
            "sandyard.store.dynamo.table.Update.__init__": traced_update,
            "sandyard.store.dynamo.table.Table.put": traced_put,
        }

    def leave_out(self, site):
        def overlooks(partition):
            if getcurrent().sites[partition] == site:
                self.overlooked_at = self.clock.now
            return getcurrent().sites[partition] == site

        self.dynamo.overlooks = overlooks
