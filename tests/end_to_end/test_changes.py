"""The changed files of real workspaces, read with an API key alone."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

from e2b import Sandbox

from tests.support.disks import run, write_tree

EXAMPLE = Path(__file__).parents[2] / "examples/eight_attempts.py"
SECRET = "a-value-to-mask"


def with_only_the_key(*argv, **options):
    variables = {name: value for name, value in os.environ.items() if name.startswith("E2B_")}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    done = subprocess.run(argv, env=variables, cwd="/", **options)
    assert done.returncode == 0, done.stderr
    return done


def diff(*arguments, **options):
    return with_only_the_key(Path(sys.executable).with_name("sandyard"), "diff", *arguments, **options)


def test_changes_are_read_while_it_runs_and_after_its_end(platform, tmp_path):
    with Sandbox.create(envs={"KEY": SECRET}, metadata={"sandyard.keep_disk": "true"}) as box:
        waiting = box.commands.run("read line; echo $line", background=True, stdin=True)
        box.commands.run(r"mkdir app; cd app; echo $KEY >key; printf '\e[2Jtext\n' >$'\e[31m'; printf '\0' >binary")
        forge = "cp -p issue /dev/shm; printf X | dd of=issue conv=notrunc; touch -r /dev/shm/issue issue"
        box.commands.run(forge, cwd="/etc", user="root")
        assert "changed  /etc/issue\n" in diff(box.sandbox_id, "--names").stdout
        box.commands.send_stdin(waiting.pid, "undisturbed\n")
        assert waiting.wait().stdout == "undisturbed\n"
        box.files.write("app/last", "words")

    done = diff(box.sandbox_id, "/home/user/app")
    run("git", "apply", cwd=tmp_path, input=done.stdout.encode())
    files = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert files == {"key": "[masked:KEY]\n", "\x1b[31m": "\x1b[2Jtext\n", "last": "words"}
    assert [line.partition(":")[0] for line in done.stderr.splitlines()] == [
        f"/home/user/app/{name}" for name in ("binary", "key")
    ]

    screen, terminal = pty.openpty()
    diff(box.sandbox_id, "/home/user/app", stdout=terminal)
    shown = os.read(screen, 65536)
    os.close(screen), os.close(terminal)
    assert (b"+\\x1b[2Jtext" in shown, b"\x1b[2J" in shown) == (True, False)


def test_the_example_writes_eight_graded_attempts(platform, tmp_path):
    with_only_the_key(sys.executable, EXAMPLE, tmp_path / "attempts.jsonl")
    attempts = [json.loads(line) for line in (tmp_path / "attempts.jsonl").read_text().splitlines()]
    assert [each.get("reward") for each in attempts] == [0.25, 0.5, 0.75, 0.75, 0.75, 0.75, 0, 1]
    assert len({each["trajectory"][0]["fields"]["source"] for each in attempts}) == 1
    for attempt in attempts:
        kinds = [event["kind"] for event in attempt["trajectory"]]
        assert (kinds.count("command_exit"), kinds.count("file_write"), kinds[-1]) == (2, 1, "end")

    original = 'def count(text, word):\n    """Count a word in a text."""\n    return 0\n'
    run("git", "apply", cwd=write_tree(tmp_path, {"words.py": original}), input=attempts[1]["diff"].encode())
    assert (tmp_path / "words.py").read_text() == original.replace("return 0", "return text.count(word)")
