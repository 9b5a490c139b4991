"""Starts the DNS server and the proxy, and the tasks that keep their policy up to date."""

import asyncio
import logging

from sandyard.egress.credentials.keyring import Keyring
from sandyard.egress.limits import Limits
from sandyard.egress.name_server import NameServer
from sandyard.egress.proxy import Proxy
from sandyard.egress.settings import EgressSettings
from sandyard.egress.tcp.listener import accept_connections
from sandyard.egress.tls.authority import Authority
from sandyard.egress.upstream.dialing import Resolver
from sandyard.egress.worker_sockets import WorkerSockets
from sandyard.egress.workspaces.sessions import WorkspaceSessions
from sandyard.spec.runtime.host import EGRESS_ADDRESS, Machine
from sandyard.store.connect import Store
from sandyard.store.secrets import Secrets

log = logging.getLogger(__name__)


async def run(
    machine: Machine, store: Store, secrets: Secrets, limits: Limits, sockets: WorkerSockets, authority: Authority
) -> None:
    """Serve DNS and the proxy on one worker's sockets, until the process is stopped."""
    settings = EgressSettings(limits, machine.address)
    sessions, resolver = WorkspaceSessions(machine, store, settings), Resolver()
    name_server = NameServer(sessions)
    proxy = Proxy(sessions, resolver, Keyring(secrets, resolver, settings), authority)

    await sessions.read_policy()
    await asyncio.get_running_loop().create_datagram_endpoint(lambda: name_server, sock=sockets.queries)
    log.info("serving DNS and the proxy on %s", EGRESS_ADDRESS)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(sessions.poll_policy())
        tasks.create_task(sessions.poll_records())
        tasks.create_task(accept_connections(sockets.query_streams, sessions, name_server.serve_stream))
        tasks.create_task(accept_connections(sockets.streams, sessions, proxy.serve))
