"""Sandboxes and snapshots through Daytona's own SDK, and one workspace through both SDKs."""

import os
import uuid

import boto3
import daytona as sdk
import httpx
import pytest
from botocore.exceptions import ClientError
from daytona import CreateSandboxFromImageParams as FromImage
from daytona import CreateSandboxFromSnapshotParams as FromSnapshot
from daytona import CreateSnapshotParams, Image, ListSandboxesQuery, Resources, SessionExecuteRequest
from e2b import Sandbox

from tests.support.daytona_clients import AWKWARD
from tests.support.stack.deployment import output
from tests.support.waiting import eventually


def in_session(box, command, **options):
    return box.process.execute_session_command("s", SessionExecuteRequest(command=command, **options))


def test_a_sandboxs_life(daytona):
    name, labels = f"{AWKWARD}/{uuid.uuid4()}", {"job": f"{AWKWARD}, {uuid.uuid4()}"}
    box = daytona.create(FromSnapshot(snapshot="base", name=name, labels=labels, env_vars={"A": "b"}, os_user="root"))
    assert (box.state, box.snapshot, box.auto_stop_interval, box.auto_delete_interval) == ("started", "base", 15, -1)
    assert daytona.get(name).process.exec("echo $A $(whoami)").result == "b root\n"
    with pytest.raises(sdk.DaytonaConflictError):
        daytona.create(FromSnapshot(name=name))
    [listed] = daytona.list(ListSandboxesQuery(labels=labels))
    assert listed.process.exec("hostname").result == box.process.exec("hostname").result

    box.set_labels({"job": "other"})
    box.set_autostop_interval(30)
    box.set_auto_archive_interval(60)
    box.set_auto_delete_interval(90)
    box.set_ttl(120)
    box.update_network_settings(network_block_all=True)
    box.refresh_activity()
    seen = daytona.get(box.id)
    assert (seen.auto_stop_interval, seen.auto_archive_interval, seen.auto_delete_interval) == (30, 60, 90)
    assert (seen.labels, seen.network_block_all, bool(seen.auto_destroy_at)) == ({"job": "other"}, True, True)

    box.process.create_session("s")
    in_session(box, "cd /usr; kept=yes")
    box.stop()
    assert box.state == "stopped"
    with pytest.raises(sdk.DaytonaConflictError, match=r"start\(\) resumes it"):
        eventually(lambda: not box.process.exec("true"))
    box.archive()
    assert box.state == "archived"
    box.start()
    assert in_session(box, "echo $kept $PWD").stdout == "yes /usr\n"

    box.delete(wait=True)
    with pytest.raises(sdk.DaytonaNotFoundError):
        daytona.get(name)
    with pytest.raises(sdk.DaytonaNotFoundError):
        eventually(lambda: not box.process.exec("true"))


def test_a_preview_link_takes_its_token_until_it_is_public(box):
    box.process.create_session("s")
    in_session(box, "echo hello >page; python3 -m http.server 8000", run_async=True)
    link = box.get_preview_link(8000)
    url = httpx.URL(link.url)

    def get(**headers):  # no resolver is reachable
        return httpx.get(url.copy_with(host="127.0.0.1", path="/page"), headers={"Host": url.netloc.decode()} | headers)

    eventually(lambda: get(**{"x-daytona-preview-token": link.token}).text == "hello\n")
    assert get().status_code == 401
    box.set_public(True)
    eventually(lambda: get().text == "hello\n")


def test_forks_and_snapshots_of_a_sandbox(daytona):
    name, box = f"taken-{uuid.uuid4()}", daytona.create(FromSnapshot(ephemeral=True))
    box.fs.upload_file(b"kept", "note")
    box.create_snapshot(name)
    made = [box.fork(), daytona.create(FromSnapshot(snapshot=name, ephemeral=True))]
    assert [each.fs.download_file("note") for each in made] == [b"kept", b"kept"]
    assert [each.name for each in daytona.snapshot.list(source_sandbox_id=box.id).items] == [name]
    daytona.snapshot.delete(name)
    for each in (box, *made):
        each.stop()
        with pytest.raises(sdk.DaytonaNotFoundError):
            daytona.get(each.id)


def test_a_workspace_made_with_one_sdk_is_used_with_the_other_and_traced(sync_daytona, isolated, platform):
    ours = sync_daytona.create()
    ours.fs.upload_file(b"from Daytona", "note")
    assert isolated.outside(lambda: output(Sandbox.connect(ours.id), "cat note")) == "from Daytona"
    theirs = isolated.outside(Sandbox.create, metadata={"job": "7"})
    box = sync_daytona.get(theirs.sandbox_id)
    assert (box.labels, box.process.exec("echo traced $((6 * 7))").result) == ({"job": "7"}, "traced 42\n")
    assert ours.process.exec("curl -s --max-time 5 https://unlisted.demo.test").exit_code != 0
    for each in (ours, box):
        each.delete()
    trace = f"{os.environ['E2B_API_URL']}/sandboxes/{box.id}/trace"
    eventually(lambda: "traced 42" in httpx.get(trace, headers={"X-API-Key": os.environ["E2B_API_KEY"]}).text)


def test_images_with_local_files(daytona, platform, tmp_path, monkeypatch, request):
    # The SDK hides all that is in os.environ from its S3 client.
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    os.putenv("SSL_CERT_FILE", str(platform.cloud.state.trust_bundle))
    request.addfinalizer(lambda: os.unsetenv("SSL_CERT_FILE"))
    (tmp_path / "site/é").mkdir(parents=True)
    (tmp_path / "site/é/a b").write_text("in a folder")
    (tmp_path / "名前").write_text("alone")
    image = Image.base("base").env({"A": "it's"}).workdir("/srv/a b").add_local_dir(tmp_path / "site", "site")
    image = image.add_local_file(tmp_path / "名前", "/opt/").run_commands("echo built $A | tee built")
    check, expected = "cat built site/é/* /opt/名前; ls /opt/image", "built it's\nin a folderalonels: "
    size, log = Resources(cpu=1, memory=1), []

    if isinstance(daytona, sdk.Daytona):  # one build each, since a build takes long
        box = daytona.create(FromImage(image=image, resources=size), timeout=300, on_snapshot_create_logs=log.append)
        name = box.snapshot
    else:
        name = "site:v1"
        daytona.snapshot.create(CreateSnapshotParams(name=name, image=image, resources=size), on_logs=log.append)
        assert name in [each.name for each in daytona.snapshot.list().items]
        box = daytona.create(FromSnapshot(snapshot=name))
    assert box.process.exec(check).result.startswith(expected)
    assert (box.cpu, box.memory, box.user, daytona.snapshot.get(name).state) == (1, 1, "root", "active")
    assert "built it's" in "\n".join(log)
    box.delete()
    daytona.snapshot.delete(name)


def test_upload_credentials_reach_only_their_teams_folder(isolated, platform):
    bearer = {"Authorization": f"Bearer {os.environ['DAYTONA_API_KEY']}"}
    access = httpx.get(f"{os.environ['DAYTONA_API_URL']}/object-storage/push-access", headers=bearer).json()
    keys = access["accessKey"], access["secret"], access["sessionToken"], access["region"]
    trusted, bucket, own = str(platform.cloud.state.trust_bundle), access["bucket"], "hash/a"
    s3 = boto3.Session(*keys).client("s3", endpoint_url=access["storageUrl"], verify=trusted)
    s3.put_object(Bucket=bucket, Key=f"{access['organizationId']}/{own}", Body=b"")
    assert s3.list_objects_v2(Bucket=bucket, Prefix=f"{access['organizationId']}/hash/")["KeyCount"] == 1
    platform.iam.expect("-upload-")
    for call, arguments in [
        (s3.put_object, {"Key": f"uploads/other/contexts/{own}"}),
        (s3.put_object, {"Key": f"uploads/default/{'0' * 64}"}),
        (s3.get_object, {"Key": "settings/platform.json"}),
        (s3.delete_object, {"Key": f"{access['organizationId']}/{own}"}),
        (s3.list_objects_v2, {"Prefix": "uploads/"}),
        (s3.list_objects_v2, {}),
    ]:
        with pytest.raises(ClientError, match="AccessDenied"):
            call(Bucket=bucket, **arguments)
