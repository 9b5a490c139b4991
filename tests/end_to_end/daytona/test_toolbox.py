"""Commands, sessions, terminals, files and git, through Daytona's own SDK."""

import os
import shlex

import daytona as sdk
import pytest
from daytona import CodeRunParams, FileDownloadRequest, FileUpload, PtySize, SessionExecuteRequest

from tests.support.daytona_clients import AWKWARD, follow_logs, type_and_wait
from tests.support.waiting import eventually


def test_commands_and_code(box):
    process, folder = box.process, f"{box.get_work_dir()}/{AWKWARD}"
    box.fs.create_folder(folder, "755")
    ran = process.exec('echo "$A"; echo two >&2; pwd; exit 3', cwd=folder, env={"A": AWKWARD})
    assert (ran.exit_code, ran.result) == (3, f"{AWKWARD}\ntwo\n{folder}\n")
    assert process.exec(f"echo {'x' * 200_000} | wc -c; echo ~").result == f"200001\n{box.get_user_home_dir()}\n"

    code = f"import os, sys\nprint({AWKWARD!r}, sys.argv[1:], os.environ['B'])\n1 / 0"
    ran = process.code_run(code, CodeRunParams(argv=["a b", "'"], env={"B": "é"}))
    assert ran.exit_code == 1
    assert ran.result.startswith(f"""{AWKWARD} ['a b', "'"] é\nTraceback""")

    with pytest.raises(sdk.DaytonaProcessExecutionTimeoutError):
        process.exec("sleep 60", timeout=1)
    with pytest.raises(sdk.DaytonaBadRequestError, match="/nowhere is not a directory"):
        process.exec("true", cwd="/nowhere")
    with pytest.raises(sdk.DaytonaError, match="not supported by sandyard; run a desktop"):
        box.computer_use.start()


def test_sessions(box):
    process, name = box.process, f"a/{AWKWARD}"

    def run(command, **options):
        return process.execute_session_command(name, SessionExecuteRequest(command=command, **options))

    process.create_session(name)
    with pytest.raises(sdk.DaytonaConflictError, match="session already exists"):
        process.create_session(name)
    first = f"cd /usr; export A={shlex.quote(AWKWARD)}; b=(1 2); f() {{ echo $1; }}; unset LANG; exit 4"
    assert run(first).exit_code == 4
    ran = run('pwd; printenv A; f "${b[1]}${LANG-}"; echo one >&2; echo two >/dev/stderr')
    assert (ran.exit_code, ran.stdout, ran.stderr) == (0, f"/usr\n{AWKWARD}\n2\n", "one\ntwo\n")
    logs = process.get_session_command_logs(name, ran.cmd_id)
    assert (logs.stdout, logs.stderr, len(logs.output)) == (ran.stdout, ran.stderr, len(ran.output))

    asking = run("read -r line; echo got $line; echo é >&2; false", run_async=True).cmd_id
    queued = run("echo then $line", run_async=True).cmd_id
    assert process.get_session_command(name, queued).exit_code is None
    process.send_session_command_input(name, asking, "名前")
    assert follow_logs(process, name, asking) == ("名前\ngot 名前\n", "é\n")
    assert follow_logs(process, name, queued) == ("then 名前\n", "")
    with pytest.raises(sdk.DaytonaCommandAlreadyCompletedError):
        process.send_session_command_input(name, asking, "late")
    [session] = process.list_sessions()
    assert (session.session_id, session.commands[0].command) == (name, first)
    assert [command.exit_code for command in process.get_session(name).commands] == [4, 0, 1, 0]

    assert run("sleep 6001 &").exit_code == 0
    run("sleep 6002", run_async=True)
    process.delete_session(name)
    eventually(lambda: process.exec("pgrep -f 'sleep 600[12]'").exit_code == 1)
    with pytest.raises(sdk.DaytonaProcessNotFoundError):
        run("true")


def test_terminals(box):
    process, options = box.process, {"cwd": "/usr", "envs": {"A": AWKWARD}, "pty_size": PtySize(rows=30, cols=100)}
    shown, code = type_and_wait(
        process, "create_pty_session", "one", 'echo "$A" $PWD $(stty size); exit 7\n', **options
    )
    assert (f"{AWKWARD} /usr 30 100" in shown, code) == (True, 7)

    ignore = [lambda _: None] if type(process).__name__ == "Blocking" else []
    for name in (AWKWARD, "killed"):
        process.create_pty_session(name, *ignore).disconnect()
    with pytest.raises(sdk.DaytonaConflictError):
        process.create_pty_session("killed", *ignore)
    process.kill_pty_session("killed")
    eventually(lambda: [each.id for each in process.list_pty_sessions()] == [AWKWARD])
    assert process.resize_pty_session(AWKWARD, PtySize(rows=40, cols=120)).cols == 120
    assert process.get_pty_session_info(AWKWARD).rows == 40
    shown, code = type_and_wait(process, "connect_pty_session", AWKWARD, "stty size; exit\n")
    assert ("40 120" in shown, code) == (True, 0)
    with pytest.raises(sdk.DaytonaNotFoundError):
        process.get_pty_session_info(AWKWARD)


def test_files(box, tmp_path):
    fs, big = box.fs, os.urandom(1_500_000)
    name = f"-d/{AWKWARD}.txt"
    fs.create_folder("-d", "750")
    fs.upload_files([FileUpload(f"one\n{AWKWARD}\n".encode(), name), FileUpload(b"", "-d/deep/empty")])
    fs.move_files("-d/deep/empty", "-d/deep/new\nline")
    (tmp_path / "big").write_bytes(big)
    fs.upload_file(str(tmp_path / "big"), "~/big")
    fs.upload_file_stream(b"streamed", "streamed")
    assert fs.download_file("~/big") == big
    assert b"".join(fs.download_file_stream("streamed")) == b"streamed"
    found = fs.download_files([FileDownloadRequest(each) for each in (name, "missing", "-d/deep/new\nline")])
    assert [each.result for each in found] == [f"one\n{AWKWARD}\n".encode(), None, b""]

    assert [(each.name, each.is_dir) for each in fs.list_files("-d")] == [("deep", True), (f"{AWKWARD}.txt", False)]
    assert len(fs.list_files("-d", depth=2)) == 3
    assert fs.get_file_info("-d").permissions == "0750"
    assert fs.search_files("-d", "*.txt").files == [f"./{name}"]
    assert [(each.file, each.line, each.content) for each in fs.find_files("-d", "$b; `c`")] == [
        (f"./{name}", 2, AWKWARD)
    ]
    fs.set_file_permissions(name, mode="600", group=fs.get_file_info(name).group)
    assert [each.success for each in fs.replace_in_files([name, "missing"], AWKWARD, "two")] == [True, False]
    fs.move_files(name, "moved")
    assert (fs.download_file("moved"), fs.get_file_info("moved").mode) == (b"one\ntwo\n", "-rw-------")

    for call, error in [
        (lambda: fs.download_file(name), sdk.DaytonaFileNotFoundError),
        (lambda: fs.delete_file(name), sdk.DaytonaFileNotFoundError),
        (lambda: fs.set_file_permissions("moved", owner="root"), sdk.DaytonaFileAccessDeniedError),
        (lambda: fs.move_files("moved", "streamed"), sdk.DaytonaConflictError),
        (lambda: fs.delete_file("-d"), sdk.DaytonaBadRequestError),
    ]:
        with pytest.raises(error):
            call()
    with pytest.raises(sdk.DaytonaError, match=r"400: .*only the first 1 of the files"):
        fs.upload_files([FileUpload(b"", "fine"), FileUpload(b"", "fine/not-a-folder")])
    fs.delete_file("-d", recursive=True)
    assert "-d" not in [each.name for each in fs.list_files(".")]


def test_git(box):
    git, origin, repo = box.git, f"{box.get_work_dir()}/origin", AWKWARD

    def changes():
        return [(each.name, each.staging.value, each.worktree.value) for each in git.status(repo).file_status]

    git.init(origin, bare=True, initial_branch="main")
    git.init(repo, initial_branch="main")
    git.remote_add(repo, "origin", "/nowhere")
    git.remote_add(repo, "origin", origin, overwrite=True, fetch=True)
    assert git.remote_get(repo, "origin") == origin
    git.configure_user("名前", "me@example.com", scope="local", path=repo)
    git.set_config("a.b", f"-{AWKWARD}", scope="local", path=repo)
    assert [git.get_config(key, "local", repo) for key in ("user.name", "a.b", "a.c")] == ["名前", f"-{AWKWARD}", None]

    box.fs.upload_file(b"1", f"{repo}/{AWKWARD}")
    assert changes() == [(AWKWARD, "Untracked", "Untracked")]
    git.add(repo, ["."])
    first = git.commit(repo, AWKWARD, "Me", "me@example.com").sha
    git.push(repo, "me", "hunter2-hunter2", set_upstream=True)
    git.clone(origin, "copy", branch="main")
    box.fs.upload_file(b"2", f"{repo}/{AWKWARD}")
    git.add(repo, ["."])
    assert changes() == [(AWKWARD, "Modified", "Unmodified")]
    git.reset(repo)
    assert changes() == [(AWKWARD, "Unmodified", "Modified")]
    git.restore(repo, ["."])
    second = git.commit(repo, "empty", "Me", "me@example.com", allow_empty=True).sha
    status = git.status(repo)
    assert (status.current_branch, status.ahead, status.branch_published, status.file_status) == ("main", 1, True, [])
    git.push(repo)

    git.commit("copy", "diverges", "Me", "me@example.com", allow_empty=True)
    with pytest.raises(sdk.DaytonaGitPushRejectedError):
        git.push("copy")
    git.reset("copy", mode="hard", target=first)
    git.pull("copy")
    git.clone(origin, "old", commit_id=first)
    assert box.process.exec("git -C copy rev-parse HEAD; git -C old rev-parse HEAD").result.split() == [second, first]

    git.create_branch(repo, "é")
    assert (git.branches(repo).branches, git.branches(repo).current) == (["main", "é"], "é")
    git.checkout_branch(repo, "main")
    git.delete_branch(repo, "é")
    for call, error in [
        (lambda: git.create_branch(repo, "main"), sdk.DaytonaGitBranchExistsError),
        (lambda: git.checkout_branch(repo, "é"), sdk.DaytonaGitBranchNotFoundError),
        (lambda: git.status("/usr"), sdk.DaytonaGitRepoNotFoundError),
        (lambda: git.clone("--upload-pack=true", "x"), sdk.DaytonaBadRequestError),
    ]:
        with pytest.raises(error):
            call()
