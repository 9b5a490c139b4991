"""A running command, as the gateway reads it from the agent and records it in the trace."""

from contextlib import closing, suppress
from typing import NamedTuple

from sandyard.gateway.agent import AgentCall
from sandyard.gateway.operations.tracing import Fields, TracedContent, TraceRecorder, describe_error
from sandyard.guest import protocol
from sandyard.guest.protocol import AgentError, Exit, Message
from sandyard.spec.units import MIB

MAX_UNWATCHED_OUTPUT = 16 * MIB
_STREAMS = {protocol.STDOUT: "stdout", protocol.STDERR: "stderr"}


class Output(NamedTuple):
    """A chunk of a command's stdout or stderr."""

    stream: str
    data: bytes


class Command:
    """A running command, read as a sequence of `Output` chunks and then one `Exit`."""

    def __init__(self, call: AgentCall, first_answer: Message) -> None:
        self.call = call
        self.pid = first_answer["pid"] if type(first_answer.get("pid")) is int else 0
        self.has_terminal = first_answer.get("terminal") is True
        self._has_backlog = first_answer.get("backlog") is True  # an older agent would take any message for a mute
        self._received = 0

    def allow_dropping(self) -> None:
        """Tell the agent that it may drop output, instead of blocking the command, if this client stops reading."""
        self._send({"may_drop": True})

    def note_client_gone(self) -> None:
        """Tell the agent how much output was passed on, so that it keeps the rest for the next client."""
        self._send({"received": self._received})

    def _send(self, message: Message) -> None:
        if self._has_backlog:
            with suppress(OSError):  # so few bytes never have to wait
                self.call.socket.send(protocol.message_frame(message))

    async def next(self) -> Output | Exit:
        """Wait for the next chunk of output, or for the exit status."""
        kind, payload = await self.call.receive()
        if kind in _STREAMS:
            self._received += protocol.HEADER.size + len(payload)
            return Output(_STREAMS[kind], payload)
        return protocol.parse_exit(protocol.parse_message(kind, payload))


class TracedCommand(Command):
    """A command whose output digests and exit status are recorded in the trace, once, as it is read."""

    def __init__(
        self,
        call: AgentCall,
        first_answer: Message,
        trace: TraceRecorder,
        command_id: str,
        output: dict[str, TracedContent],
    ) -> None:
        super().__init__(call, first_answer)
        self.recorded = False
        self._trace = trace
        self._id = command_id
        self._output = output
        self._muted = False
        self._exit: Exit | None = None

    async def next(self) -> Output | Exit:
        try:
            event = await self._next_with_digests()
        except AgentError as error:
            self._record({"error": describe_error(error)}, finished=False)
            raise
        if isinstance(event, Exit):
            ending: Fields = {"exit_code": event.code, "signal": event.signal, "timed_out": event.timed_out}
            if event.ran_out_of:
                ending["ran_out_of"] = event.ran_out_of
            if has_holes := self._muted or event.dropped_output:  # what came last may begin within a secret
                for content in self._output.values():
                    content.kept.tail.clear()
            self._record(ending, finished=not has_holes)
        else:
            self._output[event.stream].add(event.data)
        return event

    async def _next_with_digests(self) -> Output | Exit:
        """Return the next event, once the digests have caught up.

        A keepalive may cancel this at any await, so no event stays in a local variable across one.
        """
        if self._exit is None:
            for content in self._output.values():
                await content.drain()
            if not isinstance(event := await super().next(), Exit):
                return event
            self._exit = event
        for content in self._output.values():
            await content.finish()
        return self._exit

    async def follow_unwatched(self) -> None:
        """Keep reading a command after its client has disconnected, so that the trace gets its exit status.

        After `MAX_UNWATCHED_OUTPUT` bytes, ask the agent to send no more output.
        """
        unwatched = 0
        with closing(self), suppress(AgentError):
            while not isinstance(event := await self.next(), Exit):
                unwatched += len(event.data) + protocol.HEADER.size
                if unwatched > 2 * MAX_UNWATCHED_OUTPUT:  # its agent ignores the request to stop sending
                    break
                if unwatched > MAX_UNWATCHED_OUTPUT and not self._muted:
                    self._muted = True
                    await self.call.send(protocol.message_frame({}))

    def close(self) -> None:
        """Stop reading the command. If it has not ended, the trace says that it was no longer followed."""
        self.call.close()
        self._record({"error": "the gateway stopped following it"}, finished=False)

    def _record(self, ending: Fields, *, finished: bool) -> None:
        if not self.recorded:
            self.recorded = True
            for name, content in self._output.items():
                ending |= self._trace.describe(name, content, finished=finished, partial_ok=True)
            self._trace.emit("command_exit", {"command": self._id, "pid": self.pid, **ending})
