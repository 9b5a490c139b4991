"""The shared stack with CloudFront put in front of it by `pulumi up`, and taken away again."""

import ssl

import httpx
import pytest
from playwright.sync_api import expect

from tests.support import no_route_out
from tests.support.browser import chromium, open_shell, signed_in
from tests.support.stack.demo_api import echoing_api
from tests.support.stack.local_stack import REPOSITORY

# A process of its own, since the SDK reads which authorities to trust only once.
SDK_PROGRAM = """
import os, ssl, httpx
from e2b import Sandbox

with Sandbox.create() as box:
    content = os.urandom(3_000_000)
    box.files.write("/tmp/large", content)
    assert box.files.read("/tmp/large", format="bytes") == content
    server = box.commands.run("python3 -u -m http.server 8000 -d /tmp", background=True, timeout=0)
    next(iter(server))
    headers = {"E2b-Sandbox-Id": box.sandbox_id, "E2b-Sandbox-Port": "8000"}
    headers |= {"e2b-traffic-access-token": box.traffic_access_token}
    with httpx.Client(verify=ssl.create_default_context(), trust_env=False, headers=headers, timeout=60) as client:
        assert client.get(os.environ["E2B_SANDBOX_URL"] + "/large").content == content
        print(client.get(os.environ["E2B_API_URL"] + "/large", headers={"Sandyard-Entrance": "sandbox"}).status_code)
"""
DAYTONA_PROGRAM = """
import ssl, httpx
from daytona import Daytona, SessionExecuteRequest
from tests.support.waiting import eventually

box = Daytona().create()
box.fs.upload_file(b"hello", "page")
box.process.create_session("s")
box.process.execute_session_command("s", SessionExecuteRequest(command="python3 -m http.server", run_async=True))
link, trust = box.get_preview_link(8000), ssl.create_default_context()
token = {"x-daytona-preview-token": link.token}
eventually(lambda: httpx.get(f"{link.url}/page", headers=token, verify=trust).is_success)
print(box.process.exec("cat page").result)
box.delete()
"""


@pytest.fixture
def behind_cloudfront(platform):
    before = platform.stack_file.read_text()
    try:
        with platform.editing() as config:
            config["sandyard:ingress"] = {"visibility": "cloudfront", "allow_from": ["127.0.0.1"]}
        platform.up()
        yield platform
    finally:
        platform.stack_file.write_text(before)
        platform.up()
    assert platform.outputs() == platform.stack_outputs


@pytest.mark.usefixtures("no_route_out")
def test_smoke_the_sdks_and_the_console_work_through_cloudfront_and_only_from_allowed_addresses(behind_cloudfront):
    stack, outputs = behind_cloudfront, behind_cloudfront.outputs()
    stack.sandyard("secret", "set", "sandyard/demo-api", input="a-key-for-the-demo")
    with echoing_api(stack.cloud):
        stack.sandyard("smoke", "--url", "https://api.demo.test/whoami")
    port_at_the_apis_address = stack.run("bash", "-c", 'eval "$(sandyard env)" && python -c "$0"', SDK_PROGRAM).stdout
    assert port_at_the_apis_address.strip() == "501"  # the API's answer to a path that it does not know

    variables = stack.sandyard("env").stdout
    with no_route_out.no_route_out(outputs["apiUrl"], outputs["sandboxUrl"]) as namespace, namespace.entered():
        ran = stack.run("bash", "-c", f'{variables}PYTHONPATH="$1" python -c "$0"', DAYTONA_PROGRAM, REPOSITORY)
    assert ran.stdout == "hello\n"

    trust = ssl.create_default_context(cafile=stack.cloud.state.ca_certificate)
    use_the_console(outputs, stack.sdk_variables["E2B_API_KEY"], trust)
    stranger = httpx.HTTPTransport(verify=trust, local_address="127.0.0.2")
    with httpx.Client(transport=stranger, trust_env=False) as client:
        assert [client.get(outputs[name]).status_code for name in ("apiUrl", "sandboxUrl")] == [403, 403]
        assert client.get(outputs["apiUrl"] + "/console").status_code == 403


def use_the_console(outputs, key, trust):
    """Its shell goes to the other distribution, which is another origin."""
    api = httpx.Client(
        base_url=outputs["apiUrl"], headers={"X-API-Key": key}, verify=trust, trust_env=False, timeout=60
    )
    with api, chromium(ignore_https_errors=True) as browser:
        workspace_id = api.post("/sandboxes", json={"templateID": "base"}).json()["sandboxID"]
        tab = signed_in(browser, outputs["apiUrl"], key, f"/runs/{workspace_id}", verify=trust)
        screen = open_shell(tab)
        tab.keyboard.type("echo $((6 * 7)) through\n")
        expect(screen).to_contain_text("42 through")
        tab.get_by_role("link", name="Ports").click()
        tab.get_by_label("Port", exact=True).fill("8000")
        tab.keyboard.press("Enter")
        expect(tab.locator(".ports code")).to_contain_text(outputs["sandboxUrl"])
        api.delete(f"/sandboxes/{workspace_id}")
