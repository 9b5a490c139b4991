"""The console in Chromium, against the local stack."""

import json
import re
import secrets
import time

import pytest
from e2b import CommandExitException, Sandbox, Template
from playwright.sync_api import expect

from sandyard.spec.runtime.daytona import PREVIEW_PATH
from tests.support.browser import chromium, open_shell, signed_in
from tests.support.stack.stored_runs import store_run

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
ESCAPES, ESCAPES_SHOWN = "\x1b[31mred\x1b]0;title\x07\u202e", r"\x1b[31mred\x1b]0;title\x07\u202e"
FAILING_TESTS = "curl -s https://unlisted.demo.test; seq 100000; echo FAILED $((1 + 2)) of 40 tests; exit 1"
# Reports what a page can get of the console's key, by each way that the console keeps or shares it.
PAGE = """<body><script type="module">
const attempt = async (work) => { try { return await work() ?? null } catch (error) { return error.name } };
const channel = new BroadcastChannel("sandyard-key");
document.body.textContent = JSON.stringify({
  storage: await attempt(() => sessionStorage.getItem("sandyard-key")),
  opener: await attempt(() => opener?.sessionStorage.getItem("sandyard-key")),
  tabs: await new Promise((resolve) => {
    channel.onmessage = ({data}) => resolve(data);
    channel.postMessage({wantsKey: true});
    setTimeout(resolve, 1000, null);
  }),
  worker: await attempt(async () => (await navigator.serviceWorker.register("/worker.js")) && "registered"),
});
</script>"""


@pytest.fixture
def browser():
    with chromium() as context:
        yield context


@pytest.fixture
def open_console(platform, browser):
    variables = platform.sdk_variables
    return lambda page="/runs": signed_in(browser, variables["E2B_API_URL"], variables["E2B_API_KEY"], page)


def act(tab, action):
    """Press one of a run's buttons, and confirm."""
    tab.get_by_role("button", name=action, exact=True).click()
    tab.get_by_role("dialog").get_by_role("button", name=action).click()
    expect(tab.get_by_role("dialog")).to_have_count(0)


def test_a_failed_run_is_found_by_its_metadata_read_and_forked_into_a_shell(open_console):
    task = f"a&b=c {secrets.token_hex(4)}%41"
    with (
        Sandbox.create(metadata={"task": task, "grade": "pass"}),
        Sandbox.create(metadata={"task": task, "grade": "fail"}) as box,
    ):
        box.files.write("answer.txt", "forty-one\n")
        with pytest.raises(CommandExitException):
            box.commands.run(FAILING_TESTS)

        tab = open_console()
        tab.keyboard.press("/")
        for text, count in [(f"task={task}", 2), ("grade=fail", 1)]:
            tab.keyboard.type(f"{text}\n")
            expect(tab.get_by_role("link", name=f"Remove the filter {text}")).to_be_visible()
            expect(tab.locator("tbody tr")).to_have_count(count)
        tab.get_by_role("link", name=box.sandbox_id).press("Enter")
        expect(tab.locator("[data-group=denials]").first).to_contain_text("unlisted.demo.test")
        expect(tab.locator(".event.bad", has_text="exit 1").locator("pre")).to_contain_text("FAILED 3 of 40 tests")
        box.commands.run("echo live $((6 * 7))")
        expect(tab.get_by_text("live 42")).to_be_visible()
        tab.get_by_role("link", name="Denials").click()
        expect(tab.locator("tbody tr").first).to_contain_text("unlisted.demo.test")

        act(tab, "Fork")
        expect(tab.locator(".summary").get_by_role("link", name=box.sandbox_id)).to_be_visible()
        fork = Sandbox.connect(tab.url.rpartition("/")[2])
        screen = open_shell(tab)
        tab.keyboard.type("cat answer.txt; echo typed > by-hand; echo done $((2 + 2))\n")
        expect(screen).to_contain_text(re.compile("forty-one.*done 4"))
        assert (fork.files.exists("by-hand"), box.files.exists("by-hand")) == (True, False)
        tab.keyboard.press("Shift+Tab")
        expect(tab.get_by_role("link", name="Ports")).to_be_focused()

        tab.get_by_role("link", name="Forks", exact=True).click()
        expect(tab.locator(".tree .id")).to_have_text([box.sandbox_id, fork.sandbox_id])
        for action, state in [("Pause", "paused"), ("Resume", "running"), ("Kill", "killed")]:
            act(tab, action)
            expect(tab.locator(".heading .status")).to_have_text(state)
        assert (fork.is_running(), box.is_running()) == (False, True)


def test_a_long_trace_is_read_from_either_end_with_each_command_in_one_row(platform, open_console):
    tab = open_console(f"/runs/{store_run(platform.store, 500)}")
    commands, everything = tab.locator(".command"), [f"pytest -k test_{step}" for step in range(249)]
    expect(commands).to_have_text(everything[:100])
    expect(tab.get_by_text("no end yet")).to_have_count(1)
    for first, then in [("Oldest", "Show more"), ("Newest", "Show earlier")]:
        for name in (first, then, then):
            tab.get_by_role("button", name=name).click()
        expect(commands).to_have_text(everything)
        expect(tab.get_by_text("exit 0")).to_have_count(249)
        expect(tab.locator(".event")).to_have_count(251)
    tab.get_by_label("Commands").uncheck()
    expect(tab.locator(".event:visible")).to_contain_text(["Created from", "Ended"])
    expect(tab.locator(".event:visible")).to_have_count(2)


def test_markup_and_escape_codes_show_as_text(open_console):
    text, shown = MARKUP + ESCAPES, MARKUP + ESCAPES_SHOWN
    name, name_shown = (each.replace("/", "") for each in (text, shown))
    with Sandbox.create(metadata={MARKUP: text}) as box:
        box.files.write(f"/home/user/work/{name}", f"{text}\n", use_octet_stream=True)
        box.commands.run(f"cat /home/user/work/* # {MARKUP}")
        tab = open_console()

        def shows(selector, expected):
            expect(tab.locator(selector, has_text=expected).first).to_be_visible()
            assert tab.locator("main img, main b").count() == 0
            assert not set("\x1b\x07\u202e") & set(tab.content())

        shows(".chip", f"{MARKUP}={shown}")
        tab.get_by_role("link", name=box.sandbox_id).click()
        shows(".output", shown)
        shows(".command", MARKUP)
        shows("[data-group=files]", name_shown)
        tab.get_by_role("link", name="Changes").click()
        tab.get_by_label("Folder").fill("/home/user/work")
        tab.keyboard.press("Enter")
        shows(".file", name_shown)
        shows(".diff .added", f"+{shown}")
        expect(tab.locator(".change", has_not_text="/home/user/work")).to_have_count(0)
        assert tab.evaluate("() => { try { document.body.innerHTML = '' } catch (error) { return error.name } }")


def test_a_workspaces_page_cannot_read_the_key(platform, browser, open_console):
    def report(tab):
        expect(tab.locator("body")).to_contain_text("storage")
        return json.loads(tab.inner_text("body"))

    with Sandbox.create() as box:
        box.files.write_files([{"path": "index.html", "data": PAGE}, {"path": "worker.js", "data": ""}])
        next(iter(box.commands.run("python3 -u -m http.server 8000", background=True, timeout=0)))
        console = open_console(f"/runs/{box.sandbox_id}/ports")
        console.get_by_label("Port", exact=True).fill("8000")
        console.keyboard.press("Enter")
        with browser.expect_page() as opened:
            console.get_by_role("link", name=f"8000-{box.sandbox_id}").click()
        assert report(opened.value) == {"storage": None, "opener": None, "tabs": None, "worker": "registered"}

        # With no domain, a port is named in the path or in headers, and that is at the console's own address.
        tab, sandboxed = (
            open_console(),
            {"storage": "SecurityError", "opener": None, "tabs": None, "worker": "SecurityError"},
        )
        token = {"e2b-traffic-access-token": box.traffic_access_token}
        named = {"E2b-Sandbox-Id": box.sandbox_id, "E2b-Sandbox-Port": "8000"}
        for path, headers in [(f"{PREVIEW_PATH}/{box.sandbox_id}/8000/", token), ("/", token | named)]:
            tab.set_extra_http_headers(headers)
            tab.goto(platform.sdk_variables["E2B_API_URL"] + path)
            assert report(tab) == sandboxed
        assert browser.cookies(platform.sdk_variables["E2B_API_URL"]) == []


def test_signing_in_and_out_puts_the_key_in_no_address(platform, browser):
    key, requested = platform.sdk_variables["E2B_API_KEY"], []
    browser.on("request", lambda request: requested.append(request.url))
    link = platform.run("bash", "-c", 'eval "$(sandyard env)" && sandyard console --no-open').stdout.strip()
    first, second = browser.new_page(), browser.new_page()
    first.goto(link)
    expect(first.get_by_role("heading", name="Runs", exact=True)).to_be_visible()
    assert first.url == f"{platform.sdk_variables['E2B_API_URL']}/console#/runs"
    second.goto(f"{first.url}/{'a' * 20}")  # it gets the key from the first tab
    expect(second.get_by_role("alert")).to_contain_text("Not found")
    second.get_by_role("button", name="Sign out").click()
    expect(first.get_by_label("API key")).to_be_visible()

    first.goto(link)
    expect(first.get_by_role("alert")).to_contain_text("has been used")
    first.keyboard.type("e2b_wrong\n")
    expect(first.get_by_role("alert")).to_contain_text("not valid")
    first.get_by_label("API key").fill(key)
    first.keyboard.press("Enter")
    expect(first.get_by_role("heading", name="Runs", exact=True)).to_be_visible()
    assert not [address for address in [link, *requested] if key in address]


def test_images_and_templates_show_their_build_logs_and_the_team_its_quota(open_console):
    name = f"console-{time.time_ns()}"
    Template.build(Template().from_base_image().run_cmd(f"echo '{MARKUP}' $((6 * 7)) {name}"), name)
    tab = open_console("/images")
    tab.get_by_role("link", name=name, exact=True).click()
    expect(tab.locator(".log")).to_contain_text(f"{MARKUP} 42")
    tab.go_back()
    tab.get_by_role("link", name="base", exact=True).click()
    expect(tab.get_by_role("navigation", name="Builds")).to_contain_text("released")
    expect(tab.locator(".log")).to_contain_text("==>")
    assert Template.delete(name)

    tab.route("**/team?*", lambda route: route.abort(), times=1)
    tab.get_by_role("link", name="Usage").click()
    expect(tab.get_by_role("alert")).to_contain_text("does not answer")
    tab.get_by_role("button", name="Try again").click()
    expect(tab.locator(".limits")).to_contain_text("8 GiB")
