"""Says in a few words what an event was, for logs and spans. The text is the guest's, and is not escaped."""

import shlex

from sandyard.store.traces import events
from sandyard.store.traces.events import Event


def summary(event: Event) -> str:
    fields = event.fields
    match event.kind:
        case events.COMMAND:
            argv = list(map(str, fields.get("argv", ())))
            return argv[3] if argv[:3] == ["/bin/bash", "-l", "-c"] and len(argv) == 4 else shlex.join(argv)
        case events.COMMAND_EXIT if "error" not in fields:
            return "timed out" if fields.get("timed_out") else f"exited with {fields.get('exit_code')}"
        case events.EGRESS:
            host = ":".join(str(part) for part in (fields.get("host"), fields.get("port")) if part)
            return f"{'allowed' if fields.get('allowed') else 'denied'} {host}: {fields.get('reason')}"
    names = ("image", "tool", "method", "port", "path", "destination", "checkpoint", "reason", "error")
    return " ".join([event.kind, *(str(fields[name]) for name in names if fields.get(name))])


def has_failed(event: Event) -> bool:
    """Return whether an event tells of an error, a command that did not succeed, or a workspace that broke."""
    fields = event.fields
    if event.kind == events.END:
        return fields.get("reason") in ("failed", "lost")
    return "error" in fields or bool(fields.get("exit_code") or fields.get("timed_out"))


def output(event: Event, name: str) -> str:
    """Return what a trace has of a command's `stdout` or `stderr`, with a line in place of a middle that was cut."""
    head, tail = str(event.fields.get(name, "")), event.fields.get(f"{name}_tail")
    if tail is None:
        return head
    return f"{head.removesuffix(chr(10))}\n[{event.fields.get(f'{name}_omitted')} bytes left out]\n{tail}"
