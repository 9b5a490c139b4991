"""The figures in the manual agree with the code, and with each other."""

import re
from pathlib import Path

from sandyard.egress.limits import Limits
from sandyard.scheduler.placement.permits import MAX_CLEARED_SHARDS
from sandyard.scheduler.routes import rate_limit, requests
from sandyard.scheduler.routes.e2b.requests import MAX_TIMEOUT_SECONDS
from sandyard.scheduler.templates.dispatch import MAX_HOURS
from sandyard.store.teams.quotas import PERMITS_PER_SHARD

REPOSITORY = Path(__file__).parents[2]


def read(page):
    """Return the page's text as one line, so that wrapping does not matter."""
    return " ".join((REPOSITORY / page).read_text().split())


def test_the_guarantees_cover_all_twelve_faults():
    named = re.findall(r"`test_fault_(\d\d)", read("docs/reference/guarantees.md"))
    assert set(named) == {f"{n:02}" for n in range(1, 13)}


def test_the_readmes_speeds_are_those_on_the_performance_page():
    speed = read("README.md").partition("## Speed")[2].partition("## ")[0]
    figures, performance = re.findall(r"\d[\d,.]*(?: ms| s|/s)\b", speed), read("docs/reference/performance.md")
    assert figures
    assert [figure for figure in figures if f" {figure}" not in performance] == []


def test_the_stated_limits_are_those_in_the_code():
    limits = read("docs/reference/limits.md") + read("docs/guides/operations.md")
    for stated in [
        f"body | {requests.MAX_BODY_BYTES // 1024} KiB",
        f"`metadata`, as JSON | {requests.MAX_METADATA_BYTES // 1024} KiB",
        f"`envs`, as JSON | {requests.MAX_ENV_BYTES // 1024} KiB",
        f"timeout | {MAX_TIMEOUT_SECONDS // 3600} hours",
        f"{rate_limit.MAX_REQUESTS:,} in each {rate_limit.WINDOW_SECONDS} s",
        f"up to {rate_limit.BATCH} requests",
        f"status | {rate_limit.MAX_POLLS:,} in each",
        f"wait for a host | {MAX_HOURS} hours",
        f"quota above {MAX_CLEARED_SHARDS * PERMITS_PER_SHARD}",
    ]:
        assert stated in limits


def test_the_stated_network_limits_are_those_of_the_proxy():
    page, limits = read("docs/reference/limits.md"), Limits()
    for stated in [
        f"| {limits.connections} open, {limits.connections_per_second} new a second",
        f"| {limits.queries_per_second} a second, {limits.lookups_per_second} of them for new names",
        f"ClientHello | {limits.hello_bytes // 1024} KiB",
        f"| {limits.header_count}, of {limits.header_line_bytes // 1024} KiB each",
        f"each and {limits.header_bytes // 1024} KiB together",
        f"connecting to a server | {limits.opening_seconds} s",
        f"connecting to a server | {limits.dial_seconds} s",
        f"any other request | {limits.between_requests_seconds} s",
        f"idle connection | {limits.silent_seconds // 3600} hour",
    ]:
        assert stated in page
