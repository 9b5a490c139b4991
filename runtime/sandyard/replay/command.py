"""Follows one repeated command, and compares its exit code and output with the trace."""

import difflib
import threading
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from e2b import PtySize, SandboxException

from sandyard.client.remote_command import RemoteCommand
from sandyard.client.sdk import SDK_ERRORS
from sandyard.replay.plan import content
from sandyard.spec.runtime.trace import MAX_KEPT_OUTPUT
from sandyard.store.traces.events import Event
from sandyard.store.traces.kept_output import KeptBytes
from sandyard.store.traces.masking import ANY_MASK, UNNAMED_MASK, MaskedDigest, Masker, Secrets

_DIFF_LINES = 20
_DIFF_WIDTH = 200


class _Output(KeptBytes):
    """One output stream, kept as a trace keeps it: its size, its head and tail, and its digest."""

    def __init__(self, secrets: Secrets) -> None:
        super().__init__(MAX_KEPT_OUTPUT, with_tail=True)
        self.digest = MaskedDigest(secrets)

    def add(self, chunk: bytes) -> None:
        super().add(chunk)
        self.digest.update(chunk)


class RepeatedCommand:
    """A command that is running again in a replay. A background thread collects its output."""

    def __init__(self, command: RemoteCommand, secrets: Secrets, has_terminal: bool) -> None:
        """Start collecting the command's output. `secrets` are masked before it is hashed, as the gateway does."""
        self._command = command
        self._has_terminal = has_terminal
        self._output = {name: _Output(secrets) for name in ("stdout", "stderr", "pty")}
        self._failure: Exception | None = None
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def is_running(self) -> bool:
        return self._reader.is_alive()

    def send_input(self, event: Event) -> None:
        """Repeat an input event: send data, close the input, send a signal or resize the terminal."""
        command = self._command
        with suppress(SandboxException):  # it has ended sooner than it did, which its exit will show
            match event.kind:
                case "stdin":
                    command.send(content(event) or b"")
                case "stdin_close":
                    command.box.commands.close_stdin(command.pid)
                case "signal":
                    command.send_signal(event.fields["signal"])
                case "resize":
                    columns, rows = event.fields["terminal"]
                    command.box.pty.resize(command.pid, PtySize(rows=rows, cols=columns))

    def difference(self, recorded: Mapping[str, Any], timeout: float, secrets: Secrets) -> str | None:
        """Wait for the command to end, and return how it differs from the trace, or None.

        `secrets` are all the values that the trace would mask by now.
        """
        self._reader.join(timeout)
        if self._failure:
            raise self._failure
        then = _ending(recorded["exit_code"], recorded["timed_out"])
        if self.is_running:
            return f"it is still running after {timeout:.0f} s; it {then}"
        if (now := _ending(self._command.exit_code, self._command.timed_out)) != then:
            return f"it {now}; in the trace it {then}"
        # How far a command got before it was killed, and where a terminal echoes, is a matter of timing.
        if recorded["signal"] or self._has_terminal:
            return None
        masker = Masker(secrets)
        differences = (_output_difference(name, self._output[name], recorded, masker) for name in ("stdout", "stderr"))
        return next(filter(None, differences), None)

    def unchecked_output(self, recorded: Mapping[str, Any]) -> str | None:
        """Return a note if an output cannot be compared, because the trace has neither all of it nor its digest."""
        if recorded["signal"] or self._has_terminal:
            return None
        for name in ("stdout", "stderr"):
            is_whole = not recorded[f"{name}_bytes"] or (name in recorded and not recorded.get(f"{name}_truncated"))
            if not is_whole and f"{name}_sha256" not in recorded:
                return f"it ended as it did, but the trace has too little of its {name} to compare"
        return None

    def _read(self) -> None:
        try:
            for stream, chunk in self._command.output():
                self._output[stream].add(chunk)
        except SDK_ERRORS as error:
            self._failure = error


def _from_whole_line(tail: str) -> str:
    """Return a tail's last lines. Where it starts depends on the length of every secret and line after that."""
    return "\n".join(tail.split("\n")[1:][-_DIFF_LINES:])


def _ending(exit_code: int | None, timed_out: bool) -> str:
    return "timed out" if timed_out else f"exited with {exit_code}"


def _output_difference(name: str, output: _Output, recorded: Mapping[str, Any], masker: Masker) -> str | None:
    digest, then = recorded.get(f"{name}_sha256"), recorded.get(name)
    if digest == output.digest.finish():
        return None
    if then is None and recorded[f"{name}_bytes"]:
        sizes = f"{output.size} bytes, and {recorded[f'{name}_bytes']} before"
        return f"its {name} has another digest: {sizes}" if digest else None
    then = then or ""
    # An older trace has only the first `MAX_KEPT_OUTPUT` bytes, however few followed.
    head = output.head if output.has_gap or recorded.get(f"{name}_truncated") else output.head + output.tail
    is_cut = output.size > len(head)
    now = masker.mask(bytes(head), cut_short=is_cut).decode(errors="replace")
    if output.has_gap and f"{name}_tail" in recorded:
        tail = masker.mask_tail(bytes(output.tail)).decode(errors="replace")
        then, now = (
            f"{first}\n{_from_whole_line(last)}" for first, last in ((then, recorded[f"{name}_tail"]), (now, tail))
        )
    if ANY_MASK.sub(UNNAMED_MASK, now) == ANY_MASK.sub(UNNAMED_MASK, then):  # an older trace's masks have no names
        # The digest covers what the text leaves out, but it masks fewer values.
        is_exact = not (is_cut or recorded.get(f"{name}_truncated") or "\ufffd" in now)
        return None if is_exact or not digest else f"its {name} differs in bytes that the trace did not keep"
    lines = difflib.unified_diff(then.split("\n"), now.split("\n"), "trace", "replay", n=1, lineterm="")
    return "\n".join([f"its {name} differs", *(line[:_DIFF_WIDTH] for line in islice(lines, _DIFF_LINES))])
