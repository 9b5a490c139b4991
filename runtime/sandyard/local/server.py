"""The cloud's main loop: serve AWS's APIs, and run whatever is deployed through them."""

import asyncio
import gc
import logging
import os
import resource
import socket
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from sandyard.local import certificates, linux
from sandyard.local.alb.balancers import Balancers
from sandyard.local.alb.targets import Targets
from sandyard.local.aws.account import Account
from sandyard.local.aws.api import Api
from sandyard.local.aws.cloudfront.service import CloudFront
from sandyard.local.aws.faults import Faults
from sandyard.local.aws.iam.access import Access
from sandyard.local.aws.patches import launches
from sandyard.local.aws.vpc_dns import VpcDns
from sandyard.local.cloudfront.edge import Edge
from sandyard.local.ec2.fleet import Fleet
from sandyard.local.functions.pool import Functions, InvocationResult
from sandyard.local.functions.schedules import keep_firing
from sandyard.local.git import repositories
from sandyard.local.git.server import GitServer
from sandyard.local.state import CloudRecord, StateDirectory
from sandyard.local.tasks import TaskPerItem
from sandyard.local.vpc import names, resolver, router

DRAIN_POLL_SECONDS = 0.25


class RunningCloud:
    """The parts that run deployed resources. Each is reconciled whenever a call changes the deployment."""

    def __init__(self, state: StateDirectory, record: CloudRecord, machine_network: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._machine_network = machine_network
        self._functions = Functions(state, f"http://127.0.0.1:{record.port}", record.token)
        self._targets = Targets()
        self._balancers = Balancers(self._functions, self._targets)
        self._schedules = TaskPerItem(partial(keep_firing, self._functions))
        launches.connect(state)
        self._edge = Edge(certificates.server_context(state, "127.0.0.1"), self._new_public_socket)
        cloudfront = CloudFront(self._open_public_port, state.unverified_account)
        self.account = Account(self._open_public_port, self._targets.health, self._changed, cloudfront)
        self._fleet = Fleet(state, record, self.account.read_object)

    def invoke(self, arn: str, event: Any, wait: bool) -> InvocationResult | None:
        """Invoke a function from one of the API's threads. Return its result, or None if `wait` is false."""

        async def invoke() -> InvocationResult | None:
            outcome = self._functions.invoke(arn, event)
            return await outcome if wait else None

        return asyncio.run_coroutine_threadsafe(invoke(), self._loop).result()

    async def keep_draining(self) -> None:
        """Finish deregistering targets, and terminating instances, once they have drained. Never returns."""
        while True:
            await asyncio.sleep(DRAIN_POLL_SECONDS)
            deployment = self.account.deployment
            drained = self._targets.drained()
            if drained or any(instance.terminating for instance in deployment.instances.values()):
                await asyncio.to_thread(self.account.finish_draining, drained)

    def _open_public_port(self) -> socket.socket:
        with linux.in_network(self._machine_network):
            return socket.create_server(("127.0.0.1", 0), backlog=1024)

    def _new_public_socket(self) -> socket.socket:
        with linux.in_network(self._machine_network):
            return socket.socket()

    def _changed(self) -> None:
        self._loop.call_soon_threadsafe(self._reconcile)

    def _reconcile(self) -> None:
        deployment = self.account.deployment
        self._functions.reconcile(deployment.functions)
        self._targets.reconcile(deployment.instance_groups)
        self._balancers.reconcile(deployment)
        self._edge.reconcile(deployment.distributions)
        self._schedules.reconcile(deployment.schedules.values())
        self._fleet.reconcile(deployment.instances)


def serve(
    state: StateDirectory, record: CloudRecord, machine_network: int, listener: socket.socket, ready: socket.socket
) -> None:
    """Run the cloud until it is killed. A byte on `ready` tells `LocalCloud.up` that it takes calls."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("sandyard").setLevel(logging.INFO)
    os.umask(0o022)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65536), most_files))
    # A request passes between threads several times, and waits for the interpreter's lock at each.
    sys.setswitchinterval(0.001)
    # moto keeps millions of objects, and a full collection stops every call for a third of a second.
    gc.set_threshold(20_000, 20, 50)
    linux.ip("link set lo up")
    certificates.create_authority(state)
    if record.starts_hosts:
        router.create(machine_network)
        GitServer(state.repositories).start(names.add_name(state, repositories.HOST))

    async def run() -> None:
        cloud = RunningCloud(state, record, machine_network)
        # The second socket is in the VPC's namespace, for hosts and functions.
        listeners = [listener, socket.create_server(("", record.port), backlog=1024)]
        api = Api(cloud.account, cloud.invoke, Faults(state.faults), Access(state), record.token)
        api.start(listeners, certificates.server_context(state, "127.0.0.1"))
        if record.starts_hosts:
            resolver.start(state, VpcDns(cloud.account, api.extra_services))
        with ready, suppress(BrokenPipeError):
            ready.send(b"1")
        await cloud.keep_draining()

    asyncio.run(run())
