import re
from pathlib import Path

import jsonschema
import pytest
from openapi_spec_validator import validate

from tests.support.control_plane.records import released
from tests.support.host.gateways import make_machine
from tests.support.host.traces import TracedHost


@pytest.fixture
def document(call):
    return call("GET", "/openapi.json", headers={})[1]


def test_the_document_is_valid_and_the_reference_has_each_path(document):
    validate(document)
    assert all(operation["summary"] for path in document["paths"].values() for operation in path.values())
    page = (Path(__file__).parents[3] / "docs/reference/api.md").read_text()
    named = set(re.findall(r"`(?:GET|POST|PUT|DELETE) (/[^`?]*)", page))
    assert {path.replace("{workspace_id}", "{id}") for path in document["paths"]} <= named


def test_replies_are_as_the_document_says(store, call, document, tmp_path):
    host = TracedHost(make_machine(tmp_path), store)
    record = host.begin()
    host.round()
    names = {"workspace_id": record.id, "image": "base", "version": released(store).id}

    def check(path, query=""):
        status, content, headers = call("GET", path.format(**names) + query)
        described = document["paths"][path]["get"]["responses"]["200" if status == 200 else "default"]
        schema = described["content"][headers["Content-Type"][0]]["schema"]
        jsonschema.validate(content, schema | {"components": document["components"]})
        return status if content else None

    assert check("/sandboxes/{workspace_id}/trace") == 200  # its one line
    host.deny(record)
    host.end(record)
    for path in ("/runs", "/runs/{workspace_id}", "/sandboxes/{workspace_id}/denials", "/team", "/images"):
        assert check(path) == 200
    assert check("/images/{image}/builds/{version}/logs") == check("/egress/explain", "?host=example.com") == 200
    assert check("/runs", "?limit=0") == 400
