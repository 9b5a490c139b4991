"""The changes that are read from the disk of a workspace that runs on."""

from sandyard.host.drivers.base import ROOT_DRIVE
from sandyard.store.workspaces.checkpoints import snapshot_of
from tests.support.disks import IMAGE, changes_of, store_disk
from tests.support.host.driver_rig import CONTAINER, REAL, only
from tests.support.host.snapshots import cache_in

FORGE = "cp -p /etc/issue /dev/shm; printf X | dd of=/etc/issue conv=notrunc; touch -r /dev/shm/issue /etc/issue"


@only(CONTAINER, REAL)
def test_a_capture_of_the_disk_alone_shows_every_write(rig, store):
    name, cache = rig.start(), cache_in(rig.host.path(rig.host.new_folder()), store)
    rig.output(name, f"{FORGE}; echo new >/opt/new; mv /etc/debian_version /opt", user="root")
    store_disk(cache, IMAGE, rig.host.path(rig.source) / ROOT_DRIVE)
    store_disk(cache, snapshot_of("snap-1"), rig.host.path(rig.capture(name, memory=False)) / ROOT_DRIVE, IMAGE)
    found = {each.path: each.status for each in changes_of(store, "snap-1")}
    of_set_up = dict.fromkeys(["/etc/hostname", "/etc/hosts", "/etc/machine-id"], "changed")
    expected = {"/etc/issue": "changed", "/opt/new": "added", "/opt/debian_version": "renamed"} | of_set_up
    assert {path: status for path, status in found.items() if not path.startswith("/run/")} == expected
