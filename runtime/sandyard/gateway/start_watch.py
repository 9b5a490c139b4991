"""Asks this host's agent to start a workspace at once, and waits for it to say that the start has ended."""

import asyncio
import socket
from contextlib import suppress

from sandyard.spec.runtime.host import Machine

_LONGEST_SECONDS = 4  # the agent hangs up sooner, unless it is stuck


async def watch_start(machine: Machine, workspace_id: str) -> bool:
    """Wait until the workspace's record is worth reading again. Return False if the agent did not answer."""
    with socket.socket(socket.AF_UNIX) as connection, suppress(OSError):
        connection.setblocking(False)
        # Neither call waits, so the agent finds the id there as soon as it accepts.
        connection.connect(str(machine.start_socket))
        connection.send(workspace_id.encode())
        async with asyncio.timeout(_LONGEST_SECONDS):
            await asyncio.get_running_loop().sock_recv(connection, 1)
        return True
    return False
