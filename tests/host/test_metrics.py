"""Workspace metrics, from the API's request, through the host's inbox and a real guest agent, to the reply."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b.api.client.models import SandboxMetric

from sandyard.host import metrics as host_metrics
from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.routes.e2b import metrics as api_metrics
from sandyard.scheduler.routes.e2b.metrics import metrics_reply
from tests.support.host.gateways import make_machine, make_record
from tests.support.host.guest_agent import running_agent
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def test_samples_stay_on_the_host_until_the_api_asks(store, tmp_path, monkeypatch):
    monkeypatch.setattr(host_metrics, "SAMPLE_SECONDS", 0)
    monkeypatch.setattr(api_metrics, "FRESH_SECONDS", 0)
    monkeypatch.setattr(api_metrics, "WAIT_SECONDS", 60)
    record = make_record(machine := make_machine(tmp_path))
    sampler = host_metrics.MetricsSampler(machine, store.metrics)

    def ask(**query):
        def turn():
            notifications = store.inboxes.take(record.host)
            assert notifications.changed_workspaces == set()
            sampler.update({record.id: record}, notifications.metrics_requested)
            return reply.done()

        with ThreadPoolExecutor() as pool:
            reply = pool.submit(metrics_reply, store.metrics, store.inboxes, record, query)
            eventually(turn, interval=0.02)
        return [SandboxMetric.from_dict(each) for each in reply.result()]

    with running_agent(machine.agent_socket(record.id)):
        sampler.update({record.id: record}, frozenset())
        assert store.metrics.read(record.id) is None
        *_, last = eventually(lambda: len(samples := ask()) > 1 and samples)
        assert (last.cpu_count, last.mem_total, 0 <= last.cpu_used_pct <= 100) == (1, 128 * 2**20, True)
        assert 0 < last.disk_used < last.disk_total
        assert ask(end=[str(int(record.started_at) - 1)]) == []


def test_a_silent_host_and_a_bad_range_are_named(store, tmp_path, monkeypatch):
    monkeypatch.setattr(api_metrics, "WAIT_SECONDS", 0)
    record = make_record(make_machine(tmp_path))
    with pytest.raises(ApiError, match="has not sent its metrics"):
        metrics_reply(store.metrics, store.inboxes, record, {})
    with pytest.raises(ApiError, match="start must be"):
        metrics_reply(store.metrics, store.inboxes, record, {"start": ["yesterday"]})
    assert metrics_reply(store.metrics, store.inboxes, record.model_copy(update={"state": "paused"}), {}) == []
