import pytest

from tests.support.daytona_clients import KINDS, client_of_kind
from tests.support.no_route_out import no_route_out


@pytest.fixture(scope="module")
def namespace(shared_deployment):
    aws = shared_deployment.cloud.environment()["AWS_ENDPOINT_URL"]
    with no_route_out(shared_deployment.stack_outputs["apiUrl"], aws) as made:
        yield made


@pytest.fixture
def isolated(platform, namespace):
    """Runs the test where it can reach the local stack and nothing else, with the variables of `sandyard env`."""
    with namespace.entered():
        yield namespace


@pytest.fixture(params=KINDS)
def daytona(request, isolated):
    with client_of_kind(request.param) as client:
        yield client


@pytest.fixture
def sync_daytona(isolated):
    with client_of_kind("sync") as client:
        yield client


@pytest.fixture
def box(daytona):
    box = daytona.create()
    yield box
    box.delete()
