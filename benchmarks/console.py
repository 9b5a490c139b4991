"""Time the console's first screen of a long trace against that of a short one, in Chromium."""

import os
from functools import partial
from typing import Any

from benchmarks.support.stack import deployed_stack
from benchmarks.support.timing import interleaved_medians
from tests.support.browser import chromium, signed_in
from tests.support.stack.stored_runs import store_run

SHORT, LONG = 500, 50_000
ROUNDS = 11
TARGET = 2
# Resolves to the milliseconds from the start of the navigation until the timeline's first rows have been painted.
_FIRST_SCREEN = """() => new Promise((resolve) => {
  const check = () => document.querySelector(".event") ? setTimeout(() => resolve(performance.now())) : wait();
  const wait = () => requestAnimationFrame(check);
  wait();
})"""


def run() -> dict[str, Any]:
    store, api_url = deployed_stack().store, os.environ["E2B_API_URL"]
    runs = {f"{count} events": store_run(store, count) for count in (SHORT, LONG)}
    with chromium() as browser:
        tab = signed_in(browser, api_url, os.environ["E2B_API_KEY"])

        def first_screen(run_id: str) -> float:
            tab.goto("about:blank")
            tab.goto(f"{api_url}/console#/runs/{run_id}", wait_until="commit")
            return float(tab.evaluate(_FIRST_SCREEN))

        medians = interleaved_medians({name: partial(first_screen, run_id) for name, run_id in runs.items()}, ROUNDS)
    short, long = medians.values()
    print(f"From the address to the timeline's first screen (target: a ratio of at most {TARGET})")
    print(f"  {SHORT:,} events {short:.0f} ms, {LONG:,} events {long:.0f} ms, ratio {long / short:.2f}")
    return {f"first screen ms, {name}": median for name, median in medians.items()}
