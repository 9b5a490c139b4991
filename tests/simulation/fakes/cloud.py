"""Stand-ins for the AWS services that the control plane uses, other than DynamoDB."""

import json
from io import BytesIO
from itertools import count
from types import SimpleNamespace

from botocore.exceptions import ClientError

from sandyard.scheduler import tick
from sandyard.scheduler.api import Api
from sandyard.store.connect import STORE_ERRORS
from sandyard.store.hosts.launches import LaunchHistory
from tests.simulation.fakes.clock import Event, Process
from tests.simulation.fakes.machine import SimulatedMachine
from tests.support.control_plane.platform import OwnEventResolver, alb_event

API_TIMEOUT_SECONDS, TICK_TIMEOUT_SECONDS = 60, 120


class Bucket:
    """A stand-in for S3 that has only the settings object."""

    def publish(self, settings):
        self._content = settings.model_dump_json().encode()

    def get_object(self, **request):
        if request.get("IfNoneMatch") == self._content:
            raise ClientError({"Error": {"Code": "304"}}, "GetObject")
        return {"Body": BytesIO(self._content), "ETag": self._content}


class SavedSnapshots:
    """In place of `Snapshots`: which are whole in S3, and since when."""

    def __init__(self):
        self.saved = {}
        self.on_delete = lambda _snapshot: None

    def exists(self, snapshot):
        return snapshot in self.saved

    def ids(self, prefix, before=float("inf")):
        return sorted(name for name, at in self.saved.items() if name.startswith(prefix) and at < before)

    def delete(self, snapshot):
        if self.saved.pop(snapshot, None):
            self.on_delete(snapshot)

    def collect_garbage(self, _deadline):
        pass


class SavedProgress:
    """In place of `RetentionProgress`."""

    _saved = None

    def load(self):
        return self._saved.model_copy(deep=True) if self._saved and self._saved.remaining else None

    def save(self, progress):
        self._saved = progress.model_copy(deep=True)


class SavedLaunches:
    """In place of `Launches`, whose items have no condition and one writer."""

    def __init__(self):
        self._histories = {}

    def read(self, fleet):
        return self._histories.get(fleet, LaunchHistory())

    def save(self, history, fleet):
        self._histories[fleet] = history


class Group:
    """The Auto Scaling group, behind the calls of a boto3 client."""

    machine_class = SimulatedMachine

    def __init__(self, world):
        self.machines, self.leaving = {}, {}
        self.desired, self.template, self.changed_at = 0, 1, 0.0
        self.on_terminate = lambda _machine: None
        self._world, self._numbers = world, count(1)

    def get_paginator(self, operation):
        no_activities = SimpleNamespace(paginate=lambda **_: [{"Activities": []}])
        return no_activities if operation == "describe_scaling_activities" else self

    def get_console_output(self, **_):
        return {}

    def paginate(self, **_):
        self._world.clock.sleep(0.1)
        members = [
            {"InstanceId": machine.id, "LifecycleState": state, "LaunchTemplate": {"Version": machine.template}}
            for state, machines in [("InService", self.machines), ("Terminating", self.leaving)]
            for machine in machines.values()
        ]
        sizes = {"MinSize": 0, "MaxSize": 1000, "DesiredCapacity": self.desired}
        return [{"AutoScalingGroups": [sizes | {"Instances": members, "LaunchTemplate": {"Version": self.template}}]}]

    def set_desired_capacity(self, **request):
        self._world.clock.sleep(0.1)
        self.desired = request["DesiredCapacity"]
        self._launch()

    def terminate_instance_in_auto_scaling_group(self, **request):
        self._world.clock.sleep(0.1)
        if request["InstanceId"] not in self.machines:
            raise ClientError({"Error": {"Code": "ValidationError"}}, "TerminateInstanceInAutoScalingGroup")
        self.on_terminate(self.machines[request["InstanceId"]])
        self.desired -= request["ShouldDecrementDesiredCapacity"]
        self.remove(request["InstanceId"])

    def remove(self, instance_id):
        """The machine runs on while the load balancer drains it."""
        if machine := self.machines.pop(instance_id, None):
            self.leaving[instance_id] = machine
            self._world.clock.at(self._world.clock.now + 80, lambda: self.leaving.pop(instance_id).power_off())
            self._launch()

    def add(self):
        machine = self.machine_class(self._world, f"i-{next(self._numbers):017x}", self.template)
        self.machines[machine.id] = machine
        return machine

    def _launch(self):
        """Hosts are protected from scale-in, so a lower size ends none."""
        world = self._world
        self.changed_at = world.clock.now
        while len(self.machines) < self.desired:
            world.clock.spawn(
                self.add().supervise, Process("init"), world.boot_seconds * world.chance.uniform(0.8, 1.2)
            )


class Functions:
    """Lambda: a worker serves one request at a time, and is stopped at its time-out."""

    def __init__(self, world):
        self._world, self._idle = world, []

    def invoke(self, **request):
        self.tick(json.loads(request["Payload"]))

    def tick(self, event):
        clock, process = self._world.clock, Process("tick", skew=self._world.some_skew())
        process.request = SimpleNamespace(stopped_at=clock.now + TICK_TIMEOUT_SECONDS)
        context = SimpleNamespace(get_remaining_time_in_millis=lambda: 1000 * (process.request.stopped_at - clock.now))

        def run():
            try:
                tick.handler(event, context)
            except STORE_ERRORS:
                return

        clock.spawn(run, process, 0.05)
        clock.at(process.request.stopped_at, lambda: setattr(process, "is_dead", True))

    def call(self, team, method, path, body=None, headers=None):
        """Blocks. Gives the status, the reply's content and the calls that it took."""
        world, answered, answer = self._world, Event(self._world.clock), [502, None]
        process = Process("api", skew=world.some_skew())
        process.request = SimpleNamespace(team=team, method=method, path=path, began=world.clock.now + process.skew)
        event = alb_event(
            method, path, {"X-API-Key": world.keys[team]} | (headers or {}), json.dumps(body or {}).encode()
        )

        def serve():
            try:
                api = self._idle.pop() if self._idle else self._new_worker()
                reply = api.resolver.resolve(event, None)
                answer[:] = reply["statusCode"], json.loads(reply["body"] or "null")
                self._idle.append(api)
            finally:
                answered.set()

        world.clock.spawn(serve, process)
        answered.wait(API_TIMEOUT_SECONDS)
        process.is_dead = True
        return SimpleNamespace(status=answer[0], body=answer[1], calls=process.calls, process=process)

    def _new_worker(self):
        api = Api(self._world.store)
        api.resolver.__class__ = OwnEventResolver
        return api
