"""Run eight attempts from one fork, grade them, and write their trajectories and diffs to a JSON Lines file.

It needs only the E2B_* variables: eval "$(.venv/bin/sandyard env)". Then: python eight_attempts.py [FILE]
"""

import json
import os
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
from e2b import CommandExitException, Sandbox

PROJECT = "/home/user/project"
BUGGY = 'def count(text, word):\n    """Count a word in a text."""\n    return 0\n'
GRADER = """
from words import count
cases = [("a cat", 1), ("Cat, cat.", 2), ("concatenate", 0), ("", 0)]
print(sum(count(text, "cat") == expected for text, expected in cases) / len(cases))
"""
# These stand in for a model's samples.
ANSWERS = [
    "1",
    "text.count(word)",
    "text.lower().count(word)",
    "text.split().count(word)",
    "text.lower().split().count(word)",
    "int(word in text.split())",
    "text.words().count(word)",
    "''.join(c if c.isalpha() else ' ' for c in text.lower()).split().count(word)",
]

address = os.environ.get("E2B_API_URL") or f"https://api.{os.environ['E2B_DOMAIN']}"
api = httpx.Client(base_url=address, headers={"X-API-Key": os.environ["E2B_API_KEY"]}, timeout=70)


def attempt(box: Sandbox, answer: str) -> float:
    """Edit the project as an agent would, and return the share of the cases that pass."""
    with box:  # which kills it at the end
        source = box.commands.run("cat words.py", cwd=PROJECT).stdout
        box.files.write(f"{PROJECT}/words.py", source.replace("return 0", f"return {answer}"))
        try:
            return float(box.commands.run(shlex.join(["python3", "-c", GRADER]), cwd=PROJECT).stdout)
        except CommandExitException:
            return 0


def diff_of(sandbox_id: str) -> str:
    """Return what a workspace changed in the project after its fork, as a patch for `git apply`."""
    query, patch = {"since": "start", "path": PROJECT, "exclude": "__pycache__"}, ""
    while True:
        page = api.get(f"/sandboxes/{sandbox_id}/changes", params=query).raise_for_status().json()
        patch += "".join(change["diff"] or "" for change in page["changes"])
        if not page["nextToken"]:
            return patch
        query["nextToken"] = page["nextToken"]


def trajectory_of(sandbox_id: str) -> list[dict[str, Any]]:
    """Return an ended workspace's events, the last of which reach the API a few seconds after its end."""
    events: list[dict[str, Any]] = []
    query: dict[str, str] = {}
    while True:
        reply = api.get(f"/sandboxes/{sandbox_id}/trace", params=query).raise_for_status()
        events += map(json.loads, reply.content.splitlines())
        if reply.headers["x-trace-state"] == "complete":
            return events
        query["after"] = reply.headers["x-next-token"]
        time.sleep(1 if reply.headers["x-trace-state"] == "waiting" else 0)


def record(box: Sandbox | Exception, answer: str) -> dict[str, Any]:
    if isinstance(box, Exception):  # one fork can be refused, by a quota say, while the others start
        return {"error": str(box)}
    reward, name = attempt(box, answer), box.sandbox_id
    return {"sandbox": name, "reward": reward, "diff": diff_of(name), "trajectory": trajectory_of(name)}


# Forks inherit the metadata, so each one's disk is kept for an hour after its end.
with Sandbox.create("base", metadata={"task": "count-words", "sandyard.keep_disk": "1h"}) as prepared:
    prepared.files.write(f"{PROJECT}/words.py", BUGGY)
    forks = prepared.fork(count=len(ANSWERS))

with ThreadPoolExecutor(len(forks)) as threads:
    records = list(threads.map(record, forks, ANSWERS))

output = Path(sys.argv[1] if len(sys.argv) > 1 else "attempts.jsonl")
output.write_text("".join(json.dumps(each) + "\n" for each in records))
print(f"Wrote {len(records)} attempts to {output}. Rewards: {[each.get('reward') for each in records]}")
