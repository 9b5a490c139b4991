"""Turns the host's trace feeds into chained events in S3.

Each round reads the feeds, then saves in one atomic write how far it got, the chains, and what it has to upload.
So wherever the agent dies, no event is lost or written twice. While S3 is down, events wait in the feeds.
"""

import logging
import sys
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sandyard.host.atomic_write import write_atomically
from sandyard.host.traces.chain import Chain, ChainWriter, count_as_dropped
from sandyard.host.traces.checkpoint_secrets import CheckpointSecretsCache
from sandyard.host.traces.feed_reader import Entry, FeedReader
from sandyard.host.traces.secret_values import SecretValues
from sandyard.spec.runtime.host import AGENT, Machine
from sandyard.spec.runtime.settings import PlatformSettings
from sandyard.spec.units import MIB
from sandyard.store.connect import STORE_ERRORS, Store
from sandyard.store.traces import denials as trace_denials
from sandyard.store.traces import segments
from sandyard.store.traces.bucket import Traces
from sandyard.store.traces.events import (
    CLOSING,
    CREATE,
    DROPPED,
    END,
    FORK,
    NETWORK,
    OPENING,
    PAUSE,
    RESTART,
    RESTORED,
    RESUME,
    SNAPSHOT,
)
from sandyard.store.traces.feed import TraceFeed
from sandyard.store.traces.segments import chain_name, split_chain_name
from sandyard.store.workspaces.model import Capture, Workspace

log = logging.getLogger(__name__)

ROUND_SECONDS = 5
ROUND_BYTES = 16 * MIB
# The gateway and the proxy report what a workspace's end cut short only after that end.
SETTLE_SECONDS = 1.0
# Events that come before `begin`.
MAX_EARLY_BYTES = 16 * MIB
EARLY_SECONDS = 3600
_REMEMBER_CLOSED_SECONDS = 600
_DESCRIBED = {"team", "key_name", "image", "version", "host", "env", "metadata", "generation", "source"}


class _State(BaseModel):
    """Everything that the collector saves between rounds."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", hide_input_in_errors=True)

    format: Literal[1] = 1
    stamp: int = 0
    positions: dict[str, int] = Field(default_factory=dict)
    chains: dict[str, Chain] = Field(default_factory=dict)
    early: list[Entry] = Field(default_factory=list)
    closed_at: dict[str, float] = Field(default_factory=dict)
    # What a paused workspace masked, in case it resumes here from an earlier checkpoint, or an event comes late.
    carried: dict[str, SecretValues] = Field(default_factory=dict)
    markers: list[str] = Field(default_factory=list)
    uploads: dict[str, bytes] = Field(default_factory=dict)

    def secrets_of(self, name: str) -> SecretValues:
        return self.chains[name].secrets if name in self.chains else self.carried.get(name, SecretValues())


class TraceCollector:
    """Opens and closes workspaces' traces, and uploads their events in rounds from its own thread."""

    def __init__(self, machine: Machine, store: Store) -> None:
        self._host = machine.instance_id
        self._store = store
        self._feeds = FeedReader(machine)
        self._checkpoint_secrets = CheckpointSecretsCache(machine, store)
        self._feed = TraceFeed(machine, AGENT)
        self._file = machine.state_dir(AGENT) / "traces" / "state.json"
        self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._backup = machine.data_dir / "traces" / "state.json"  # the other does not survive a host's reboot
        self._saved = self._file.read_text() if self._file.exists() else self._read_backup().model_dump_json()
        self._begun = set(_State.model_validate_json(self._saved).chains)
        self._restored: set[str] = set()
        self._network_noted_at: dict[str, float] = {}
        # By the monotonic clock. An earlier agent may have ended a trace just before this one began.
        self._last_ended_at, self._sent_until = time.monotonic_ns(), 0
        self._lock = threading.Lock()
        self._feeds_lock = threading.Lock()  # held while a feed's file must not be deleted

    def begin(self, workspace: Workspace, settings: PlatformSettings) -> None:
        """Open a workspace's trace if it is not open. Quick and safe to repeat: call it whenever the record is seen."""
        if workspace.state == "starting" and workspace.source and not workspace.generation:
            return  # its checkpoint, and so the secrets to mask, may not exist yet
        if workspace.state not in ("paused", "ended"):
            self._begin(workspace, settings)
        elif workspace.state == "paused" and chain_name(workspace.id, workspace.generation) in self._begun:
            self.end(workspace)  # its resume failed, or the agent died before it said that it had paused

    def begin_late(self, workspace: Workspace) -> None:
        """Open the trace of a workspace that ended before `begin` could. Safe to repeat."""
        is_begun = chain_name(workspace.id, workspace.generation) in self._begun
        # One that has paused was seen, and its chain is closed: however long ago, it must not be opened again.
        if not is_begun and workspace.token and not workspace.has_paused:
            self._begin(workspace, self._store.settings.current())

    def end(self, workspace: Workspace) -> None:
        """Close a workspace's trace. Safe to repeat.

        Call it once the workspace is stopped or paused, and before its secrets are removed from its record.
        """
        if workspace.team is None:
            return
        name = chain_name(workspace.id, workspace.generation)
        self.begin_late(workspace)
        with self._lock:
            if name in self._begun:
                self._note_network(workspace, name)
            fields: dict[str, object] = {"generation": workspace.generation}
            if workspace.state == "ended":
                fields |= {"reason": workspace.end_reason, "detail": workspace.end_detail}
                self._feed.emit(workspace.id, END, fields, at=workspace.ended_at)
            else:
                self._feed.emit(workspace.id, PAUSE, fields)
            self._last_ended_at = time.monotonic_ns()
            self._begun.discard(name)
            self._restored.discard(name)
            self._network_noted_at.pop(name, None)

    def has_unsent_endings(self) -> bool:
        """Return whether the end of some trace is not in S3 yet. Until it is, the host must not be terminated."""
        return self._last_ended_at > self._sent_until

    def note_restart(self, workspace: Workspace) -> None:
        assert workspace.restart
        fields = workspace.restart.model_dump(include={"reason", "count"}) | {"memory_lost": True}
        self._feed.emit(workspace.id, RESTART, fields)

    def note_checkpoint(self, workspace: Workspace, capture: Capture, began_at: float) -> None:
        """Trace that a fork's or a snapshot's checkpoint was taken. Safe to repeat."""
        if capture.kind in (FORK, SNAPSHOT) and not capture.is_for_changes:
            self._feed.emit(workspace.id, capture.kind, {"checkpoint": capture.id}, at=began_at)

    def note_secrets(self, workspace: Workspace, checkpoint_id: str) -> None:
        """Save the values that a workspace's trace masks, for whatever starts from the checkpoint. Safe to repeat."""
        with self._feeds_lock:
            state = _State.model_validate_json(self._saved)
            unread = self._feeds.read(state.positions, time.monotonic_ns(), sys.maxsize).entries
        name = chain_name(workspace.id, workspace.generation)
        secrets = state.secrets_of(name)
        if name not in state.chains:
            self._inherit(state, name, secrets, workspace.source)
        for entry in (*state.early, *unread):
            if entry.workspace == workspace.id:
                secrets.learn_from(entry)
        self._checkpoint_secrets.put(checkpoint_id, secrets.handed_on())

    def upload_secrets(self, workspace: Workspace, checkpoint_id: str) -> None:
        """Upload a checkpoint's values to mask. Call it before the checkpoint counts as saved. Safe to repeat."""
        if not self._checkpoint_secrets.has(checkpoint_id):  # the host has rebooted, or this is a repeat
            self.note_secrets(workspace, checkpoint_id)
        self._checkpoint_secrets.upload(checkpoint_id)

    def discard_secrets(self, checkpoint_id: str) -> None:
        self._checkpoint_secrets.discard(checkpoint_id)

    def _inherit(self, state: _State, name: str, secrets: SecretValues, source: str | None) -> None:
        workspace_id, generation = split_chain_name(name)
        if source:
            secrets.inherit(self._checkpoint_secrets.get(source))
        if generation:
            secrets.inherit(state.secrets_of(chain_name(workspace_id, generation - 1)).handed_on())

    def _begin(self, workspace: Workspace, settings: PlatformSettings) -> None:
        name = chain_name(workspace.id, workspace.generation)
        with self._lock:
            if workspace.team is None:
                return
            if name not in self._begun:
                fields = {
                    **workspace.model_dump(include=_DESCRIBED),
                    "policy": settings.egress.hash,
                    "network": workspace.network.model_dump(mode="json", exclude_defaults=True),
                    "tokens": [workspace.token, workspace.traffic_token],
                    **({"plain_env": settings.plain_env} if settings.plain_env else {}),
                }
                if workspace.parent and not workspace.generation:
                    fields["parent"] = workspace.parent
                if workspace.is_resized:
                    fields["size"] = {"cpus": workspace.cpus, "memory_mib": workspace.memory_mib}
                if workspace.rollback and workspace.generation:
                    fields["rollback"] = workspace.rollback.model_dump()
                if workspace.generation:  # in case the agent died before it said so; a repeat is ignored
                    self._feed.emit(workspace.id, PAUSE, {"generation": workspace.generation - 1})
                kind, at = (RESUME, None) if workspace.generation else (CREATE, workspace.started_at)
                if not self._feed.emit(workspace.id, kind, fields, at):
                    return
                self._begun.add(name)
            self._note_restore(workspace, name)
            self._note_network(workspace, name)

    def _note_network(self, workspace: Workspace, name: str) -> None:
        """Add a `network` event to the trace if `update_network` has changed the workspace's options.

        The event has the time of the call. A change made during a pause shows in the resume event instead.
        """
        if workspace.network_set_at > self._network_noted_at.get(name, workspace.running_since):
            fields = {"network": workspace.network.model_dump(mode="json", exclude_defaults=True)}
            if self._feed.emit(workspace.id, NETWORK, fields, at=workspace.network_set_at):
                self._network_noted_at[name] = workspace.network_set_at

    def _note_restore(self, workspace: Workspace, name: str) -> None:
        """Trace whether a resume or a fork kept its memory, which is known only once the workspace is up."""
        is_restored = (workspace.source or workspace.generation) and workspace.state in ("running", "pausing")
        if is_restored and name not in self._restored:
            self._restored.add(name)
            self._feed.emit(workspace.id, RESTORED, workspace.model_dump(include={"source", "memory_lost"}))

    def run(self, stop: threading.Event) -> None:
        """Run a round every few seconds until `stop` is set, and then one last round."""
        wait = 0.0
        while not stop.wait(wait):
            began = time.monotonic()
            wait = max(0, began + ROUND_SECONDS - time.monotonic()) if self._try_round() else 0
        self._try_round(settle_seconds=0)

    def round(self, settle_seconds: float = SETTLE_SECONDS) -> bool:
        """Read the feeds, extend the chains, and upload the new events.

        Return False if more is waiting in the feeds.
        """
        state = _State.model_validate_json(self._saved)
        self._upload(state)
        until = time.monotonic_ns()
        reading = self._feeds.read(state.positions, until, ROUND_BYTES)
        state.positions = reading.positions
        settled = (until if reading.is_all else reading.entries[-1].order) - int(settle_seconds * 1e9)
        self._extend_chains(state, self._group_by_chain(state, reading.entries), settled)
        with self._feeds_lock:
            self._save(state)
            self._feeds.discard_read(state.positions)
        self._upload(state)
        self._sent_until = settled
        return reading.is_all

    def _try_round(self, settle_seconds: float = SETTLE_SECONDS) -> bool:
        try:
            return self.round(settle_seconds)
        except STORE_ERRORS as error:
            log.warning("traces wait for S3: %s", error)
        except Exception:
            log.exception("traces could not be collected")
        return True

    def _group_by_chain(self, state: _State, entries: list[Entry]) -> dict[str, list[Entry]]:
        """Sort feed entries by the hash chain that they belong to, and open any new chains.

        A workspace has one chain for each start or resume. An event belongs to the one that was opened last.
        """
        batches: dict[str, list[Entry]] = defaultdict(list)
        newest = {split_chain_name(name)[0]: name for name in state.chains}
        closed = {split_chain_name(name)[0] for name in state.closed_at}
        early: dict[str, list[Entry]] = defaultdict(list)
        for entry in [*state.early, *entries]:
            workspace_id = entry.workspace
            if entry.kind in OPENING + CLOSING:
                name = chain_name(workspace_id, entry.fields["generation"])
                if entry.kind in CLOSING:
                    batches[name].append(entry)
                elif name not in state.chains and name not in state.closed_at:
                    self._open_chain(state, name, entry)
                    batches[name] += [entry, *early.pop(workspace_id, [])]
                    newest[workspace_id] = name
            elif workspace_id in newest:
                batches[newest[workspace_id]].append(entry)
            elif workspace_id not in closed and time.monotonic_ns() - entry.order < EARLY_SECONDS * 1e9:
                early[workspace_id].append(entry)
        state.early = _within_limit([entry for waiting in early.values() for entry in waiting])
        return batches

    def _open_chain(self, state: _State, name: str, opening: Entry) -> None:
        state.chains[name] = Chain(team=opening.fields["team"])
        state.markers.append(segments.marker_key(self._host, name))

    def _extend_chains(self, state: _State, batches: dict[str, list[Entry]], settled: int) -> None:
        lines: dict[str, list[bytes]] = {}
        denials: Counter[trace_denials.Destination] = Counter()
        now = time.time()
        for name, chain in list(state.chains.items()):
            if name not in batches and not chain.ending:
                continue
            if not chain.events:
                opening = next(entry for entry in batches[name] if entry.kind in OPENING)
                self._inherit(state, name, chain.secrets, opening.fields["source"])
            writer = ChainWriter(split_chain_name(name)[0], chain, batches[name])
            if chain.ending and chain.ending.order <= settled:
                writer.close()
                del state.chains[name]
                state.closed_at[name] = now
                if chain.ending.kind == PAUSE:
                    state.carried[name] = chain.secrets
            if writer.lines:
                lines[name] = writer.lines
            denials.update((chain.team, host, port) for host, port in writer.denied)
        state.closed_at = {key: at for key, at in state.closed_at.items() if now - at < _REMEMBER_CLOSED_SECONDS}
        state.carried = {name: secrets for name, secrets in state.carried.items() if name in state.closed_at}
        if lines:
            state.stamp = max(state.stamp + 1, int(now * 1000))
            state.uploads.update(segments.pack(self._host, state.stamp, lines))
        if denials:
            state.uploads[trace_denials.tally_key(state.stamp, self._host)] = trace_denials.pack(denials)

    def _upload(self, state: _State) -> None:
        """Upload the trace segments that are waiting in `state`.

        The markers of open traces go first, because the tick deletes any segment that no marker needs.
        """
        if state.uploads:
            traces = Traces(self._store)
            traces.create_all(dict.fromkeys(state.markers, b""))
            traces.create_all(state.uploads)
            state.markers, state.uploads = [], {}
            self._save(state)
            self._write_backup()

    def _write_backup(self) -> None:
        with suppress(OSError):  # a full volume must not hold up the traces
            self._backup.parent.mkdir(mode=0o700, exist_ok=True)
            write_atomically(self._backup, self._saved.encode())

    def _read_backup(self) -> _State:
        """Return the state as of the last upload, after a reboot.

        The feeds, and the clock that ordered them, are gone.
        """
        try:
            state = _State.model_validate_json(self._backup.read_bytes())
        except (OSError, ValidationError):
            return _State()
        for chain in state.chains.values():
            chain.ending = chain.ending and chain.ending.model_copy(update={"order": 0})
        return state.model_copy(update={"positions": {}, "early": []})

    def _save(self, state: _State) -> None:
        if (text := state.model_dump_json()) != self._saved:
            write_atomically(self._file, text.encode())
            self._saved = text


def _within_limit(early: list[Entry]) -> list[Entry]:
    """Limit the events that came before their workspace's trace was opened to `MAX_EARLY_BYTES`.

    The rest are replaced by one `dropped` event for each workspace.
    """
    kept, bytes_left = [], MAX_EARLY_BYTES
    counted: dict[str, Entry] = {}
    for entry in early:
        bytes_left -= len(entry.model_dump_json())
        if bytes_left >= 0 and entry.kind != DROPPED:
            kept.append(entry)
        else:
            counted[entry.workspace] = count_as_dropped(entry, counted.get(entry.workspace))
    return kept + list(counted.values())
