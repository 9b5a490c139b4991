"""The part of `make rehearse` that needs no Firecracker: the dev stack is deployed, and its first host boots.

The tests share that machine, and run in order. It meets a failing download and a damaged bundle on its way up.
"""

import hashlib
import json
import os
import shlex
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest

from sandyard.spec.host_recipe import FirecrackerRelease, HostRecipe
from sandyard.spec.runtime.host import GATEWAY, GATEWAY_HEALTH_PATH, GATEWAY_PORT, HOST_PROCESSES, Machine
from tests.support.host.machine import debian_mirror
from tests.support.host.releases import stand_in_release
from tests.support.stack.local_stack import logs_of
from tests.support.waiting import eventually
from tools.emulated_host import disks, qemu
from tools.emulated_host.instance import TIMEOUT_SECONDS
from tools.rehearsal import ec2, internet
from tools.rehearsal.project import REGION, new_project

pytestmark = [pytest.mark.slow, pytest.mark.platform]

TARBALL = stand_in_release("1.18.0")
TARBALL_SHA256 = hashlib.sha256(TARBALL).hexdigest()
FOLDERS = Machine(instance_id="", address="", ami="")


def make_disks(folder):
    """vda is the largest, but in use. vdb is a blank volume. Two SCSI disks call themselves instance storage."""
    in_use = disks.blank_disk(folder / "in-use", 8)
    subprocess.run(["mkfs.ext4", "-q", "-L", "precious", in_use], check=True)
    devices = [*qemu.disk(in_use), *qemu.disk(disks.blank_disk(folder / "volume", 4)), "-device", "virtio-scsi-pci"]
    for name in ("local-a", "local-b"):
        devices += qemu.disk(disks.blank_disk(folder / name, 1), "scsi-hd,product=Instance Storage")
    return devices


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    system, folder = disks.build_system(debian_mirror()), tmp_path_factory.mktemp("rehearsal")
    with ExitStack() as stack:
        project = stack.enter_context(new_project(folder))
        stack.callback(lambda: print(logs_of(project.cloud)))
        stack.enter_context(internet.serving_aws(project.cloud, REGION))
        stack.enter_context(internet.serving_release(project.cloud, folder / "release.tgz"))
        project.deploy(debian_mirror(), TARBALL_SHA256)
        outputs = json.loads(project.output("pulumi", "stack", "output", "--json"))

        s3 = project.client("s3")
        (listed,) = s3.list_objects_v2(Bucket=outputs["bucket"], Prefix="bundles/host/")["Contents"]
        bundle = {"Bucket": outputs["bucket"], "Key": listed["Key"]}
        content = s3.get_object(**bundle)["Body"].read()
        s3.put_object(**bundle, Body=b"not the bundle")

        launch = ec2.wait_for_launch(project)
        instance = stack.enter_context(ec2.running(project, replace(launch, has_kvm=False), system, make_disks(folder)))
        yield SimpleNamespace(
            instance=instance,
            run=instance.run,
            project=project,
            launch=launch,
            outputs=outputs,
            publish_release=lambda: (folder / "release.tgz").write_bytes(TARBALL),
            withdraw_release=(folder / "release.tgz").unlink,
            fix_bundle=lambda: s3.put_object(**bundle, Body=content),
        )


def wait_for(instance, condition):
    status, output = instance.attempt(
        f"timeout {TIMEOUT_SECONDS - 100} bash -c {shlex.quote(f'until {condition}; do sleep 2; done')}"
    )
    assert status == 0, instance.run("journalctl -b -n 100 --no-pager")
    return output


def wait_for_gateway(host):
    address = host.launch.address
    wait_for(host.instance, f"curl -fs http://{address}:{GATEWAY_PORT}{GATEWAY_HEALTH_PATH}")


def wait_until_status_says(host, words, attempts=1):
    console = host.project.cloud.state.logs / f"{host.launch.instance_id}-console.log"

    def times_said():
        return sum(words in line for line in console.read_text(errors="replace").splitlines())

    eventually(lambda: times_said() >= attempts, TIMEOUT_SECONDS, 1)

    def status():
        host.project.client("lambda").invoke(FunctionName=host.outputs["tickFunction"])
        return words in host.project.output("sandyard", "status")

    eventually(status, 180, 10)


def logged(host, group_prefix, text):
    logs = host.project.client("logs")
    (group,) = logs.describe_log_groups(logGroupNamePrefix=group_prefix)["logGroups"]
    events = logs.filter_log_events(logGroupName=group["logGroupName"])["events"]
    return [(event["logStreamName"], json.loads(event["message"])) for event in events if text in event["message"]]


def shipped(host, text):
    return logged(host, "sandyard-host-", text)


def run_script(host, recipe):
    return host.instance.attempt(f"bash -c {shlex.quote(recipe.setup_script())}")


def test_the_machine_is_like_ubuntu_where_a_host_can_tell(host):
    assert host.launch.has_kvm
    assert host.run("python3 -S -c 'import sys; print(*sys.version_info[:2])'; ls /etc/apt/trusted.gpg.d") == "3 12"
    wait_for(host.instance, "systemctl is-active systemd-resolved")


def test_a_failed_recipe_says_why_in_status_and_is_tried_again(host):
    wait_until_status_says(host, "cannot download https://github.com/")
    host.publish_release()
    wait_for(host.instance, "test -e /etc/sandyard/recipe")


def test_the_recipe_installs_firecracker_and_shuts_out_ssh_and_upgrades(host):
    assert (
        host.run("cd /usr/local/bin; ./firecracker --version; ./jailer --version")
        == "Firecracker v1.18.0\nJailer v1.18.0"
    )
    states = host.instance.attempt("systemctl is-enabled ssh.service ssh.socket apt-daily-upgrade.timer")[1]
    assert states.split() == ["masked"] * 3


def test_allowed_names_behind_cnames_still_resolve_once_their_addresses_have_expired(host):
    names = f"{host.outputs['bucket']}.s3.amazonaws.com release-assets.githubusercontent.com"
    found = host.run(f"for name in {names} {names}; do getent ahostsv4 $name | head -n 1; sleep 1; done")
    assert [line.split()[2] for line in found.splitlines()] == ["s3-w.us-east-1.amazonaws.com", "edge.cdn.test"] * 2


def test_s3s_own_cname_targets_resolve_for_an_ami_build_that_has_not_run_the_recipe_yet(host):
    host.run("for name in s3-1-w s3-w.us-east-1 s3-r-w.us-east-1; do getent ahostsv4 $name.amazonaws.com; done")


def test_dns_firewall_blocks_another_name_and_logs_that(host):
    assert host.instance.attempt("getent ahostsv4 edge.cdn.test") == (2, "")
    _, entry = logged(host, host.outputs["dnsLogGroup"], "edge.cdn.test")[0]
    assert (entry["firewall_rule_action"], entry["srcids"]) == ("BLOCK", {"instance": host.launch.instance_id})


def test_a_wrong_bundle_is_refused_in_status_and_cloudwatch_until_the_right_one_is_there(host):
    wait_until_status_says(host, hashlib.sha256(b"not the bundle").hexdigest(), attempts=2)
    stream, entry = eventually(lambda: shipped(host, "is pinned"), TIMEOUT_SECONDS, 1)[0]
    assert (stream, entry["unit"]) == (host.launch.instance_id, "sandyard-prepare.service")
    assert host.instance.attempt("test -e /opt/sandyard/current")[0] == 1

    host.fix_bundle()
    wait_for_gateway(host)
    machine = Machine.model_validate_json(host.run("cat /etc/sandyard/machine.json"))
    assert machine == Machine(instance_id=host.launch.instance_id, address=host.launch.address, ami=host.launch.ami)


def test_a_host_without_kvm_registers_as_unfit_and_says_why(host):
    def unfit():
        hosts = json.loads(host.project.output("sandyard", "status", "--json"))["hosts"]
        return [each for each in hosts if each["state"] == "unfit"]

    (seen,) = eventually(unfit, TIMEOUT_SECONDS, 5)
    assert (seen["id"], seen["address"], seen["ami"]) == (host.launch.instance_id, host.launch.address, host.launch.ami)
    assert "kvm" in seen["problems"][0].lower()


def test_smoke_reaches_the_api_over_tls_and_is_told_what_it_waits_for(host):
    assert host.outputs["apiUrl"].startswith("https://")
    assert "new hosts are failing to start" in host.project.output("sandyard", "smoke", "--wait", "0")


def test_the_bundle_installs_debians_packages_though_the_machine_trusts_no_debian_key(host):
    program = f"""
from pathlib import Path
from sandyard.base_files.programs import debian_tree
with debian_tree(Path("/var/tmp"), "extract", ["busybox-static"], {debian_mirror()!r}) as tree:
    print((tree / "usr/bin/busybox").exists())
"""
    assert host.run(f"PYTHONPATH=/opt/sandyard/current python3 -S -c {shlex.quote(program)}") == "True"


def test_each_process_runs_as_its_own_user_and_only_the_agent_has_powers(host):
    wait_for(host.instance, f"test -s {FOLDERS.proxy_ca_file}")
    for process in HOST_PROCESSES:
        unit = f"sandyard-{process.name}"
        status = host.run(f"cd /proc/$(systemctl show -P MainPID {unit}); cat status; readlink ns/mnt /proc/1/ns/mnt")
        *lines, its_mounts, machines_mounts = status.splitlines()
        fields = {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
        assert fields["Uid"] == fields["Gid"] == [str(process.uid)] * 4
        is_root = process.uid == 0
        assert (int(fields["CapBnd"][0], 16) != 0, its_mounts == machines_mounts) == (is_root, is_root)
        assert (
            host.run(f"stat -c %u {FOLDERS.state_dir(process)}; systemctl show -P NRestarts {unit}")
            == f"{process.uid}\n0"
        )


def test_the_checklist_is_applied(host):
    settings = host.run("cat /proc/sys/kernel/core_pattern /sys/kernel/mm/ksm/run; cut -f1 /proc/sys/kernel/printk")
    assert settings.split() == ["|/bin/false", "2", "1"]
    assert {"favordynmods", "nsdelegate"} <= set(host.run("findmnt -no OPTIONS /sys/fs/cgroup").split(","))


def test_instance_storage_is_striped_into_an_xfs_volume_with_reflinks(host):
    assert host.run(f"findmnt -no FSTYPE {FOLDERS.data_dir}") == "xfs"
    assert host.run(f"lsblk -nrso TYPE,SIZE $(findmnt -no SOURCE {FOLDERS.data_dir})").split()[::2] == [
        "raid0",
        "disk",
        "disk",
    ]
    host.run(f"cd {FOLDERS.data_dir}; echo kept >original; cp --reflink=always original clone")


def test_a_machine_baked_from_this_recipe_skips_it(host):
    digest = host.run("cat /etc/sandyard/recipe")
    assert host.run("bash /var/lib/sandyard-setup.sh") == f"sandyard: recipe {digest} is already installed"


@pytest.mark.skipif("TEST_REBOOT" not in os.environ, reason="a second emulated boot takes minutes: set TEST_REBOOT=1")
def test_the_volume_and_the_processes_come_back_after_a_reboot(host):
    host.instance.reboot()
    wait_for_gateway(host)
    assert host.run(f"cat {FOLDERS.data_dir}/clone; stat -c %u {FOLDERS.state_dir(GATEWAY)}") == f"kept\n{GATEWAY.uid}"
    assert len(shipped(host, "mounted /dev/md/sandyard")) == 1


def test_without_instance_storage_the_blank_volume_serves_and_no_other_disk_ever_does(host):
    unmount = f"device=$(findmnt -no SOURCE {FOLDERS.data_dir}); umount $device"
    host.run(f"systemctl stop 'sandyard-*'; {unmount}; mdadm --stop $device; echo 1 | tee /sys/block/sd?/device/delete")
    assert host.run("/usr/local/lib/sandyard/mount-volume") == f"mounted /dev/vdb on {FOLDERS.data_dir}"

    host.run(f"{unmount}; xfs_admin -L another $device")
    status, output = host.instance.attempt("/usr/local/lib/sandyard/mount-volume")
    assert (status, output.partition(" for ")[0]) == (1, "no blank disk")
    assert host.run("blkid -p -o value -s LABEL /dev/vda /dev/vdb").split() == ["precious", "another"]


def test_a_wrong_sha256_stops_the_recipe(host):
    host.run("cp /etc/sandyard/firecracker /root; mv /usr/local/bin/firecracker /root/program")
    status, output = run_script(host, HostRecipe(firecracker=FirecrackerRelease(sha256={"x86_64": "0" * 64})))
    assert status == 1
    assert output.endswith(f"has SHA-256 {TARBALL_SHA256}, but {'0' * 64} is pinned")
    host.run("test ! -e /usr/local/bin/firecracker -a ! -e /etc/sandyard/recipe")
    host.run("cp /root/firecracker /etc/sandyard; mv /root/program /usr/local/bin/firecracker")


def test_a_new_recipe_on_an_older_ami_downloads_nothing_again_and_runs_extra_setup_once(host):
    host.withdraw_release()
    release = FirecrackerRelease(sha256={"x86_64": TARBALL_SHA256})
    recipe = HostRecipe(firecracker=release, extra_setup="echo ran >>/root/extra-setup")
    assert [run_script(host, recipe)[0] for _ in range(2)] == [0, 0]
    assert host.run("cat /root/extra-setup") == "ran"
