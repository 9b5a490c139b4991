"""What a slot can tell of its machine."""

import socket

from sandyard.host.drivers.workspace_slots import WorkspaceSlot
from sandyard.spec.runtime.host import Machine


def test_a_machine_that_is_still_exiting_is_logged_as_stopped(tmp_path, monkeypatch, caplog):
    slot = WorkspaceSlot(Machine(instance_id="", address="", ami="", data_dir=tmp_path), 1)
    monkeypatch.setattr(type(slot.cgroup), "is_populated", lambda _: True)
    slot.data_dir.mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(slot.agent_socket))
        listener.listen()
        slot.log_if_stopped()
        assert caplog.messages == []
    slot.log_if_stopped()
    assert caplog.messages == ["The machine in slot 1 stopped by itself"]
