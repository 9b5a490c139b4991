"""A workspace's writes, kept apart from its snapshot's drive."""

import os
import threading
from contextlib import contextmanager
from itertools import count

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sandyard.host.on_demand.overlay import Overlay, written_spans
from sandyard.host.snapshot_cache.files import merged
from sandyard.store.snapshots.format import BLOCK
from tests.support.host.snapshots import noise

BENEATH = noise(12)
examples = count()


@contextmanager
def overlay_in(folder, read_beneath=lambda start, end: BENEATH[start:end]):
    folder.mkdir(exist_ok=True)
    with (folder / "drive").open("w+b") as drive, (folder / "states").open("w+b") as states:
        drive.truncate(len(BENEATH))
        yield Overlay(drive.fileno(), states.fileno(), read_beneath)


places = st.integers(0, 12).map(BLOCK.__mul__) | st.integers(0, len(BENEATH))
steps = st.tuples(st.sampled_from(["write", "zero", "flush"]), st.tuples(places, places).map(sorted))


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(steps, max_size=8), st.tuples(places, places).map(sorted))
def test_it_reads_as_one_drive(monkeypatch, tmp_path, steps, window):
    monkeypatch.setattr(os, "fdatasync", lambda descriptor: None)
    expected, folder = bytearray(BENEATH), tmp_path / str(next(examples))
    with overlay_in(folder) as overlay:
        for number, (kind, (start, end)) in enumerate(steps):
            if kind == "write":
                expected[start:end] = noise(12, number + 1)[start:end]
                overlay.write(start, bytes(expected[start:end]))
            elif kind == "zero" and start < end and not start % BLOCK and not end % BLOCK:
                expected[start:end] = bytes(end - start)
                overlay.zero(start, end)
            elif kind == "flush":
                overlay.flush()
        assert overlay.read(*window) == expected[slice(*window)]

    left, drive = bytearray(BENEATH), (folder / "drive").read_bytes()
    for start, end in written_spans(folder / "states", only_flushed=False):
        left[start:end] = drive[start:end]
    assert left == expected, "what its process leaves behind is enough"


def test_a_chunk_that_arrives_late_does_not_overwrite_a_write(tmp_path):
    asked, arrived = threading.Event(), threading.Event()

    def read_late(start, end):
        asked.set()
        assert arrived.wait(60)
        return BENEATH[start:end]

    with overlay_in(tmp_path, read_late) as overlay:
        partial = threading.Thread(target=overlay.write, args=[1, b"part"])
        partial.start()
        assert asked.wait(60)
        overlay.write(0, b"x" * BLOCK)
        arrived.set()
        partial.join()
        assert overlay.read(0, BLOCK) == b"xpart".ljust(BLOCK, b"x")


def test_only_blocks_written_before_a_flush_count_after_a_crash_of_the_host(monkeypatch, tmp_path):
    with overlay_in(tmp_path) as overlay:
        meanwhile = [lambda: overlay.write(5 * BLOCK, noise(1))]
        monkeypatch.setattr(os, "fdatasync", lambda descriptor: meanwhile and meanwhile.pop()())
        overlay.write(BLOCK, noise(2))
        overlay.flush()
        assert written_spans(tmp_path / "states", only_flushed=True) == [(BLOCK, 3 * BLOCK)]
        overlay.write(2 * BLOCK, noise(3))
        overlay.flush()
    assert merged(written_spans(tmp_path / "states", only_flushed=True)) == [(BLOCK, 6 * BLOCK)]


def test_nothing_is_written_past_the_end(tmp_path):
    with overlay_in(tmp_path) as overlay, pytest.raises(OSError, match="past the drive's end"):
        overlay.write(len(BENEATH) - 1, b"ab")
    assert (tmp_path / "drive").stat().st_size == len(BENEATH)
