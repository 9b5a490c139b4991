"""Debian's Chromium, driven by Playwright, and able to reach only loopback."""

import shutil
from contextlib import contextmanager

import httpx
from playwright.sync_api import expect, sync_playwright

WAIT_MS = 60_000
OPTIONS = ["--no-proxy-server", "--disable-gpu", "--disable-quic", "--disable-background-networking"]
OPTIONS += ["--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextmanager
def chromium(**options):
    """Yield a browser context. An uncaught error in a page, or a breach of the console's policy, fails the block."""
    program, problems = shutil.which("chromium-headless-shell"), []
    assert program, "Chromium is missing: run tools/install-packages test"
    expect.set_options(timeout=WAIT_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=OPTIONS) as browser:
        context = browser.new_context(**options)
        context.set_default_timeout(WAIT_MS)
        context.on("weberror", lambda error: problems.append(error.error.stack or error.error.message))
        context.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        context.problems = problems
        yield context
    assert not problems, problems


def signed_in(context, api_url, key, page="/runs", verify=True):
    """Return a new tab with one of the console's pages, signed in as `sandyard console` does it."""
    reply = httpx.post(f"{api_url}/console/tickets", headers={"X-API-Key": key}, verify=verify, trust_env=False)
    tab = context.new_page()
    tab.goto(f"{api_url}/console#{page}?ticket={reply.json()['ticket']}")
    expect(tab.get_by_role("button", name="Sign out")).to_be_visible()
    return tab


def open_shell(tab):
    """Open a shell on a run's page, wait for its prompt, and return its screen."""
    tab.get_by_role("link", name="Terminal").click()
    tab.get_by_role("button", name="Open a shell").click()
    screen = tab.frame_locator("iframe").locator(".xterm-rows")
    expect(screen).to_contain_text("$")
    return screen
