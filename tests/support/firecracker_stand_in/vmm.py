"""Firecracker's API and its states. The working directory is the jail."""

import json
import os
import random
import re
import socketserver
import zlib
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from tests.support.firecracker_stand_in import record
from tests.support.firecracker_stand_in.schema import LATER_FIELDS, REQUESTS, RefusedError, check

_IDS = {"drives": "drive_id", "network-interfaces": "iface_id"}
_DEVICES = {"machine-config", "boot-source", "vsock", "balloon", *_IDS}


class Vmm:
    def __init__(self, uid, guest, is_early_build):
        self.state = "Not started"
        self.must_exit = False
        self._uid = uid
        self._guest = guest
        self._unknown_fields = LATER_FIELDS if is_early_build else set()
        self._devices = {}

    def handle(self, method, path, body):
        _, kind, *rest = path.split("/")
        request = f"{method} /{kind}" if kind in _IDS else f"{method} {path}"
        if request not in REQUESTS:
            raise RefusedError(f"Invalid request method and/or path: {method} {path}")
        check(body, {name: kind for name, kind in REQUESTS[request].items() if name not in self._unknown_fields})
        if body.get("discard") and (body.get("is_read_only") or body.get("io_engine") == "Async"):
            raise RefusedError("Discard needs a writable drive with the Sync engine")
        if kind in _IDS and (rest != [body[_IDS[kind]]] or not re.fullmatch(r"\w+", rest[0])):
            raise RefusedError("The id from the path does not match the id from the body")
        if request in ("PATCH /vm", "PUT /snapshot/create"):
            if self.state == "Not started":
                raise RefusedError("The requested operation is not supported before starting the microVM")
        elif self.state != "Not started":
            raise RefusedError("The requested operation is not supported after starting the microVM")
        actions = {"/actions": self._boot, "/vm": self._set_state, "/snapshot/create": self._save}
        if kind in _DEVICES:
            self._open_files(body)
            self._devices[path] = body
        elif action := {**actions, "/snapshot/load": self._load}.get(path):
            action(body)

    def _boot(self, _):
        if "/boot-source" not in self._devices:
            raise RefusedError("Cannot start microvm without kernel configuration")
        self._guest.start(self._devices)
        self.state = "Running"

    def _set_state(self, body):
        self.state = "Paused" if body["state"] == "Paused" else "Running"
        self._guest.set_paused(self.state == "Paused")

    def _save(self, body):
        if self.state != "Paused":
            raise RefusedError("Cannot save the microVM state: the vCPUs are running")
        state = json.dumps(self._devices).encode()
        Path(body["snapshot_path"]).write_bytes(state + zlib.crc32(state).to_bytes(4))
        size = self._devices["/machine-config"]["mem_size_mib"] * 2**20
        if not Path(body["mem_file_path"]).exists():
            Path(body["mem_file_path"]).touch()
            os.chown(body["mem_file_path"], self._uid, self._uid)
        with self._open(body["mem_file_path"], write=True).open("r+b") as memory:
            memory.truncate(size)
            memory.seek(random.randrange(0, size, 4096))
            memory.write(os.urandom(4096))

    def _load(self, body):
        if self._devices:
            raise RefusedError("Loading a microVM snapshot not allowed after configuring boot-specific resources")
        self.must_exit = True
        self._open(body["mem_backend"]["backend_path"])
        state = self._open(body["snapshot_path"]).read_bytes()
        if zlib.crc32(state[:-4]).to_bytes(4) != state[-4:]:
            raise RefusedError("CRC64 validation failed")
        self._devices = json.loads(state[:-4])
        for path, device in self._devices.items():
            if path.startswith("/drives/"):
                self._open_files(device)
        self._guest.start(self._devices)
        self._set_state({"state": "Resumed" if body.get("resume_vm") else "Paused"})
        self.must_exit = False

    def _open_files(self, device):
        for field in device.keys() & {"kernel_image_path", "initrd_path", "path_on_host"}:
            self._open(device[field], write=field == "path_on_host" and not device.get("is_read_only"))

    def _open(self, name, *, write=False):
        """The stand-in stays root, so it checks what the kernel would: the jail's bounds and the VMM's rights."""
        path = Path(name.lstrip("/"))
        if not path.is_file() or not path.resolve().is_relative_to(Path.cwd()):
            raise RefusedError(f"No such file or directory: {name}")
        rights = path.stat().st_mode >> (6 if path.stat().st_uid == self._uid else 0)
        if not rights & 4 or (write and not rights & 2):
            raise RefusedError(f"Permission denied: {name}")
        return path


def run_config_file(vmm, file):
    config = json.loads(Path(file).read_text())
    check(config, {"boot-source!": dict, "drives!": list, "machine-config": dict})
    for name in config.keys() - {"drives"}:
        vmm.handle("PUT", f"/{name}", config[name])


def serve(vmm):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_PUT(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            try:
                vmm.handle(self.command, self.path, body)
                record({"request": f"{self.command} {self.path}", "body": body})
                status, reply = 204, b""
            except RefusedError as error:
                status, reply = 400, json.dumps({"fault_message": str(error)}).encode()
            self.wfile.write(b"HTTP/1.1 %d \r\nContent-Length: %d\r\n\r\n%s" % (status, len(reply), reply))
            if vmm.must_exit:
                os._exit(1)

        def do_PATCH(self):
            self.do_PUT()

    socketserver.UnixStreamServer("run/firecracker.socket", Handler).serve_forever()
