"""The egress process's workers, each of which serves some of the workspaces."""

import os
import signal
from contextlib import contextmanager
from pathlib import Path

import dns.query
import pytest

from tests.support.stack.local_host import workers_of
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def workers(lab):
    _, first = workers_of(lab.process.pid)  # below the process that entered the host's namespaces
    return workers_of(first)


@contextmanager
def stopped(lab, pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)
        lab.process.send_signal(signal.SIGCONT)  # nsenter stops with its child


@pytest.mark.parametrize(("own", "other"), [(0, 1), (1, 0)])
def test_all_of_a_workspaces_traffic_goes_to_its_own_worker(lab, servers, own, other):
    guest = lab.guest(worker=own)
    with stopped(lab, workers(lab)[other]):
        for _ in range(8):
            address = guest.ask("api.test", over=dns.query.tcp).answer[0][0].address
            assert guest.address_of("api.test") == address
            assert guest.request("api.test", address=address).status == 200


@pytest.mark.parametrize("killed", [0, 1])
def test_the_end_of_one_worker_ends_them_all_so_that_they_are_restarted(lab, servers, killed):
    pids = workers(lab)
    os.kill(pids[killed], signal.SIGKILL)
    eventually(lambda: not any(Path(f"/proc/{pid}").exists() for pid in pids))
    lab.stop()
    lab.start()
    assert lab.guest(worker=killed).request("api.test").status == 200
