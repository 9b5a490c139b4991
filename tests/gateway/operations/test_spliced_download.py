"""Downloads past the size that the trace digests, which the gateway passes on without reading."""

import random

import httpx
import pytest

from sandyard.spec.runtime.host import GATEWAY
from sandyard.spec.runtime.trace import MAX_DIGESTED_FILE
from sandyard.store.traces.feed import feed_directory
from tests.support.host.guest_agent import running_agent

SIZE = 3 * MAX_DIGESTED_FILE + 12_345


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    file = tmp_path_factory.mktemp("download") / "large"
    file.write_bytes(random.Random(1).randbytes(SIZE))
    return file


def test_a_large_file_arrives_whole_and_the_trace_has_its_size(gateways, via, large):
    record = gateways.add()
    for _ in range(2):  # on one connection
        assert gateways.sandbox(record, via).files.read(str(large), format="bytes") == large.read_bytes()
    feed = [line for file in feed_directory(gateways.owner, GATEWAY).iterdir() for line in file.read_text().split("\n")]
    assert sum(record.id in line and f'"content_bytes":{SIZE}' in line for line in feed) == 2


def test_a_large_file_can_still_be_compressed(box, tmp_path):
    (tmp_path / "zeros").write_bytes(bytes(SIZE))
    assert box.files.read(str(tmp_path / "zeros"), format="bytes", gzip=True) == bytes(SIZE)


def test_losing_the_agent_late_in_a_download_is_an_error_and_not_a_short_file(gateways, tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(100 * SIZE)
    record = gateways.add(has_agent=False)
    url, query = gateways.url() + "/files", {"path": file.name}
    with (
        running_agent(gateways.owner.agent_socket(record.id)) as agent,
        gateways.http.stream("GET", url, params=query, headers=gateways.headers(record)) as reply,
    ):
        chunks = reply.iter_raw()
        while reply.num_bytes_downloaded < SIZE:
            next(chunks)
        agent.kill()
        with pytest.raises(httpx.RemoteProtocolError):
            sum(map(len, chunks))
