"""Finds the workspaces that have died, or that no longer answer."""

import os
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from sandyard.guest import client
from sandyard.guest.protocol import AgentError
from sandyard.host.drivers.slot_control import is_held
from sandyard.host.drivers.workspace_slots import WorkspaceSlot
from sandyard.spec.runtime.host import Machine

# Restarting a workspace loses its memory, so one that is only very busy gets many chances.
SILENCE_TIMEOUT_SECONDS = 60.0
PINGS_PER_TIMEOUT = 6
PING_SECONDS = 3.0
# When most of a host's workspaces are silent, the host is the likelier cause, so they get this many times as long.
OUTAGE_FACTOR = 10
_PINGS_AT_ONCE = 32


class Watchdog:
    """Pings each workspace's guest agent from time to time, and tracks how long each has been silent."""

    def __init__(self, machine: Machine) -> None:
        self.timeout = SILENCE_TIMEOUT_SECONDS
        self._machine = machine
        self._last_round = float("-inf")
        self._silent_since: dict[str, float] = {}
        self._are_most_silent = False

    def find_faults(self, slots: Mapping[str, WorkspaceSlot]) -> dict[str, str]:
        """Return the workspaces that are dead or hung, as a reason for each id."""
        if time.monotonic() - self._last_round >= self.timeout / PINGS_PER_TIMEOUT:
            self._ping([name for name, slot in slots.items() if not self._is_excused(slot)])
        faults, timeout = {}, self.timeout * (OUTAGE_FACTOR if self._are_most_silent else 1)
        for name, slot in slots.items():
            slot.console.drain()
            if not slot.cgroup.is_populated():
                faults[name] = slot.console.explain("its machine stopped")
            elif slot.on_demand.has_died():
                faults[name] = "the process that served its disk stopped"
            elif (since := self._silent_since.get(name)) is not None and self._last_round - since >= timeout:
                faults[name] = slot.console.explain(f"its agent did not answer for {timeout:g} s")
        return faults

    def _is_excused(self, slot: WorkspaceSlot) -> bool:
        """Return whether a workspace cannot be expected to answer: it is frozen, or is waiting for its download."""
        return slot.frozen.exists() or is_held(slot) or slot.on_demand.has_waited(PING_SECONDS)

    def _ping(self, awake: list[str]) -> None:
        self._last_round = time.monotonic()
        with ThreadPoolExecutor(_PINGS_AT_ONCE) as pool:
            answers = dict(zip(awake, pool.map(self._answers, awake), strict=True))
        silent = [name for name in awake if not answers[name]]
        self._are_most_silent = len(silent) > max(1, len(awake) / 2)
        if silent and self._is_volume_stalled():
            silent = []
        self._silent_since = {name: self._silent_since.get(name, self._last_round) for name in silent}

    def _is_volume_stalled(self) -> bool:
        """Return whether one small write to the host's volume takes longer than a guest is given to answer."""
        began = time.monotonic()
        with suppress(OSError), (self._machine.data_dir / "watchdog").open("wb", buffering=0) as file:
            file.write(b"\0")
            os.fsync(file.fileno())
        return time.monotonic() - began > PING_SECONDS

    def forget(self, workspace_id: str) -> None:
        """Forget that a workspace was silent, because it has a new machine."""
        self._silent_since.pop(workspace_id, None)

    def _answers(self, workspace_id: str) -> bool:
        try:
            client.ping(self._machine.agent_socket(workspace_id), PING_SECONDS)
        except AgentError:
            return False
        return True
