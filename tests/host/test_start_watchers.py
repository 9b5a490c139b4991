import asyncio
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandyard.gateway.start_watch import watch_start
from sandyard.host import start_watchers
from sandyard.host.start_watchers import StartWatchers
from sandyard.spec.runtime.host import Machine

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="the socket is given to the gateway's group")


class Rig:
    def __init__(self, folder, threads):
        self.machine = Machine(instance_id="i-1", address="127.0.0.1", ami="ami", run_dir=folder)
        self._threads, self._asked = threads, threading.Semaphore(0)
        self.watchers = StartWatchers(self._asked.release)

    def watch(self, workspace_id):
        watching = self._threads.submit(asyncio.run, watch_start(self.machine, workspace_id))
        assert self._asked.acquire(timeout=30)
        return watching


@pytest.fixture
def rig(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("sandyard.gateway.start_watch._LONGEST_SECONDS", 30)
    monkeypatch.setattr(start_watchers, "LONGEST_WATCH_SECONDS", 30)
    with ThreadPoolExecutor() as threads:
        rig = Rig(tmp_path_factory.mktemp("run"), threads)
        assert asyncio.run(watch_start(rig.machine, "any")) is False  # as while the agent is down
        rig.watchers.listen(rig.machine.start_socket)
        yield rig


def test_a_watcher_waits_until_its_own_start_has_ended(rig, monkeypatch):
    started, running, slow = map(rig.watch, ("started", "running", "slow"))
    assert [rig.watchers.take(), rig.watchers.take()] == [{"started", "running", "slow"}, set()]
    rig.watchers.keep_only({"started", "slow"})
    assert running.result()
    assert not started.done()
    rig.watchers.release("started")
    assert started.result()
    assert not slow.done()
    monkeypatch.setattr(start_watchers, "LONGEST_WATCH_SECONDS", 0)
    rig.watchers.keep_only({"slow"})
    assert slow.result()


@pytest.mark.parametrize("name", [b"", b"../a", b"\xff", b"onetoomany"])
def test_the_agent_hangs_up_on_a_bad_id_and_on_too_many_watchers(rig, monkeypatch, name):
    monkeypatch.setattr(start_watchers, "MAX_WATCHERS", 0 if name == b"onetoomany" else 1)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(rig.machine.start_socket))
        connection.send(name)
        assert connection.recv(1) == b""
    assert not rig.watchers.take()
