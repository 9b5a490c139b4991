"""The environment, grouping and fixtures that all tests share."""

import os
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
from hypothesis import settings

_OWN_PREFIXES = ("AWS_", "DAYTONA_", "E2B_", "PULUMI_")
# Set before anything imports boto3 or pulumi: no test may reach a real account or a metadata address.
for name in [name for name in os.environ if name.startswith(_OWN_PREFIXES) and name != "AWS_CA_BUNDLE"]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="test",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    CHECKPOINT_DISABLE="1",
    PULUMI_SKIP_UPDATE_CHECK="true",
    PULUMI_ERROR_OUTPUT_STRING="1",
)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group the tests that share a stack or a module's fixtures, so that they run on one worker, in order."""
    for item in items:
        shares_stack = "shared_deployment" in item.fixturenames
        item.add_marker(pytest.mark.xdist_group("stack" if shares_stack else item.path.stem))


@pytest.fixture(scope="session")
def mocked_session():
    """One boto3 session for all tests, since most of a client's cost is loading its service's model."""
    import boto3
    import moto  # noqa: F401 - sessions made before this import are not intercepted

    return boto3.Session(region_name="us-east-1")


@pytest.fixture
def store(mocked_session):
    """An empty platform in moto, with image `base` and teams `red` and `blue`."""
    from moto import mock_aws

    from tests.support.control_plane.platform import create_store

    with mock_aws():
        yield create_store(session=mocked_session)


@pytest.fixture
def fleet(store, tmp_path, monkeypatch):
    """A `SmallFleet` with no hosts yet and short intervals, and the E2B SDK pointed at its API as team `red`."""
    from moto.dynamodb.responses import DynamoHandler

    from tests.support.control_plane.platform import serve_api_to_sdk
    from tests.support.control_plane.small_fleet import SmallFleet

    atomic, call_action = threading.RLock(), DynamoHandler.call_action

    def call_atomically(handler):
        with atomic:
            return call_action(handler)

    monkeypatch.setattr(DynamoHandler, "call_action", call_atomically)
    for name, value in {
        "host.agent.HEARTBEAT_SECONDS": 0.5,
        "host.agent._REPORT_SPACING_SECONDS": 0,
        "host.capacity.disk_usage": lambda _: SimpleNamespace(total=2**40, used=0),  # whatever this machine's is
        "host.images.build_log.SEND_SECONDS": 0.05,
        "scheduler.placement.catalog.CACHE_SECONDS": 0.1,
        "scheduler.images.release_plan.SWITCH_DELAY_SECONDS": 0.2,
    }.items():
        monkeypatch.setattr(f"sandyard.{name}", value)
    with closing(SmallFleet(store, tmp_path)) as fleet, serve_api_to_sdk(store, monkeypatch):
        yield fleet
