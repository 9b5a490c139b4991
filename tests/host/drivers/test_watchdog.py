"""Whom the watchdog blames for silence."""

from types import SimpleNamespace

import pytest

from sandyard.guest.protocol import AgentError
from sandyard.host.drivers import watchdog
from sandyard.host.drivers.watchdog import OUTAGE_FACTOR, SILENCE_TIMEOUT_SECONDS, Watchdog
from sandyard.spec.runtime.host import Machine


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Three workspaces on a clock of their own. `watch` gives those that are found at fault in that time."""
    host = SimpleNamespace(now=0.0, silent=set(), write_seconds=0, is_downloading=False)
    dog = Watchdog(Machine(instance_id="i-1", address="", ami="", data_dir=tmp_path))
    console = SimpleNamespace(drain=lambda: None, explain=str)
    on_demand = SimpleNamespace(has_died=lambda: False, has_waited=lambda _: host.is_downloading)
    slot = SimpleNamespace(frozen=tmp_path / "no", run_dir=tmp_path, console=console, on_demand=on_demand)
    slot.cgroup = SimpleNamespace(is_populated=lambda: True)

    def ping(socket, _seconds):
        if socket.name in host.silent:
            raise AgentError("unavailable", "no answer")

    def fsync(_descriptor):
        host.now += host.write_seconds

    def watch(seconds):
        found, end = set(), host.now + seconds
        while host.now < end:
            found |= dog.find_faults(dict.fromkeys("abc", slot)).keys()
            host.now += 5
        return found

    monkeypatch.setattr(watchdog, "client", SimpleNamespace(ping=ping))
    monkeypatch.setattr(watchdog, "os", SimpleNamespace(fsync=fsync))
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: host.now))
    host.watch = watch
    return host


def test_one_silent_workspace_is_at_fault_after_a_minute(host):
    host.silent = {"a"}
    assert (host.watch(SILENCE_TIMEOUT_SECONDS), host.watch(20)) == (set(), {"a"})


def test_when_most_are_silent_they_are_given_far_longer(host):
    host.silent = {"a", "b"}
    assert (host.watch(SILENCE_TIMEOUT_SECONDS * OUTAGE_FACTOR), host.watch(20)) == (set(), {"a", "b"})


def test_silence_does_not_count_while_the_volume_is_stalled(host):
    host.silent, host.write_seconds = {"a"}, 30
    assert host.watch(3600) == set()
    host.write_seconds = 0
    assert (host.watch(SILENCE_TIMEOUT_SECONDS), host.watch(20)) == (set(), {"a"})


def test_time_spent_waiting_for_a_download_does_not_count(host):
    host.silent, host.is_downloading = {"a"}, True
    assert host.watch(20 * SILENCE_TIMEOUT_SECONDS) == set()
    host.is_downloading = False
    assert host.watch(SILENCE_TIMEOUT_SECONDS - 10) == set()
    assert host.watch(30) == {"a"}
