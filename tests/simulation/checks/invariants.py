"""What must hold after every write, by the numbers in docs/reference/guarantees.md.

settling.py has 10, 11 and 13, durability.py has 14, and fakes/usage.py has 15.
"""

from collections import defaultdict
from math import inf

from sandyard.spec.runtime.templates import is_template
from sandyard.store.hosts.model import SILENT_AFTER_SECONDS
from sandyard.store.hosts.reservations import Reservation
from sandyard.store.workspaces.checkpoints import snapshot_of
from tests.simulation.checks.durability import Durability
from tests.simulation.checks.violation import require

LIVE = ("starting", "running", "pausing")
# Who may move a workspace from one state to another.
MOVES = {
    (None, "warm"): {"host"},
    (None, "starting"): {"api"},
    (None, "running"): {"host"},  # a build's
    ("warm", "starting"): {"api"},
    ("warm", "running"): {"api"},
    ("starting", "running"): {"host"},
    ("running", "pausing"): {"api", "host"},
    ("pausing", "paused"): {"host", "tick"},
    ("running", "paused"): {"host", "tick"},  # a rollback
    ("pausing", "running"): {"host"},
    ("paused", "starting"): {"api", "tick"},
    ("starting", "paused"): {"host", "tick"},
}
CHANGES_AFTER_THE_END = {"is_released", "on_host", "unsaved", "previous", "ttl", "env", "token", "traffic_token"}


def reservation_of(record):
    return Reservation(record["id"], record["booking"], record["memory_mib"], record["disk_mib"])


def counts_as_running(record):
    """One that sleeps keeps its permit."""
    return record["state"] in LIVE or (record["state"] == "paused" and record.get("is_asleep", False))


def changed(old, new):
    return {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}


class Invariants:
    """Checks the invariants after each write to the table."""

    def __init__(self, world):
        self._world = world
        self.durability = Durability(world)
        self.workspaces = {}  # those that are not yet both ended and released
        self.made_by = {}  # workspace ids, by claim and by request
        self._asked_to_pause = set()  # (id, generation)
        self._heard_at, self._ever_held = {}, defaultdict(set)
        world.dynamo.on_commit = self._check
        world.snapshots.on_delete = self._snapshot_is_unused
        world.group.on_terminate = self._host_is_empty

    def _check(self, changes):
        checks = {
            "workspace": self._workspace,
            "host": self._host,
            "builds": self._build,
            "checkpoint": self._checkpoint,
            "releases": self._release,
            "key": self._whole,
            "lease": self._lease,
            "tick": self._tick,
        }
        for old, new in changes:
            if old != new and (check := checks.get((old or new)["pk"].partition("#")[0])):
                check(old or {}, new or {}, self._world.clock.process)

    def _whole(self, old, new, _writer=None):
        require(3, not new or "format" in new, "a late write left part of a record", old, new)

    def _workspace(self, old, new, writer):
        self._whole(old, new)
        self.workspaces[new["id"]] = new
        self._claimed_once(old, new, writer)
        self._one_owner(old, new, writer)
        self._ended_rightly(old, new, writer)
        self._paused_rightly(old, new, writer)
        self._slept_unnoticed(old, new, writer)
        self._within_limits(old, new)
        self.durability.check_write(old, new)
        if new["state"] == "ended" and new["is_released"]:
            del self.workspaces[new["id"]]

    def _claimed_once(self, old, new, writer):
        claim = new.get("claim_id")
        require(1, old.get("claim_id", claim) == claim, "it changed hands", old, new)
        require(1, new["state"] != "warm" or old.get("state", "warm") == "warm", "it went back to the pool", old, new)
        if claim and "claim_id" not in old:
            for maker in {claim, claim if "source" in new else new["metadata"].get("request", claim)}:
                require(2, self.made_by.setdefault(maker, new["id"]) == new["id"], "one request made two", new)
            host = self._host_of(new)
            require(7, host["heartbeat_at"] >= writer.request.began - SILENT_AFTER_SECONDS, "its host is silent", host)
            is_held = f"{new['image']}:{new['version']}" in self._ever_held[new["host"]]
            require(
                7, is_held or old or "source" in new or is_template(new["image"]), "its host lacks the image", new, host
            )

    def _one_owner(self, old, new, writer):
        move, is_resume = (old.get("state"), new["state"]), (old.get("state"), new["state"]) == ("paused", "starting")
        if move[0] == "ended":
            require(3, changed(old, new) <= CHANGES_AFTER_THE_END, "it changed after its end", old, new)
        elif move[0] != move[1] and move[1] != "ended":
            require(3, writer.role in MOVES.get(move, ()), f"the {writer.role} made the move {move}", old, new)
        if old:
            require(3, new["generation"] == old["generation"] + is_resume, "its epoch is off", old, new)
            require(3, is_resume or not changed(old, new) & {"host", "booking"}, "it moved", old, new)
        if writer.role == "host":
            require(3, new["host"] == writer.name, f"{writer.name} wrote another host's workspace", old, new)
            require(3, old or new.get("build") or "lost_at" not in self._host_of(new), "a lost host added it", new)
        if writer.role == "api":
            require(3, new.get("team") == writer.request.team, "another team changed it", old, new)
        require(3, new["state"] in ("ended", "paused") or not new["is_released"], "released while in use", old, new)

    def _ended_rightly(self, old, new, writer):
        clock = self._world.clock
        if old.get("state") in LIVE and new["ends_at"] < old["ends_at"]:
            require(6, writer.role == "api" and writer.request.path.endswith("/timeout"), "cut short", old, new)
        if new["state"] != "ended" or old["state"] == "ended":
            return
        match new["end_reason"]:
            case "retired":
                require(5, old["state"] == "warm" or "build" in old, "a claimed workspace was retired", old)
            case "expired" if old["state"] == "paused" and not old.get("is_asleep"):
                keep = min(old.get("keep_paused", 1e9), self._world.settings.keep_paused_seconds)
                require(6, "keep_paused" in old or old["paused_at"] + keep <= clock.time(), "expired early", old)
            case "expired":
                require(6, old["ends_at"] <= clock.time(), "it expired before its time-out", old)
            case "failed" | "lost":
                is_safe = old["state"] == "paused" and old["source"] not in old.get("unsaved", ())
                require(8, not is_safe, "a pause that was in S3 went with its host", old, new)
                require(9, new["end_reason"] == "failed" or "lost_at" in self._host_of(old), "its host lives", new)

    def _paused_rightly(self, old, new, writer):
        capture, epoch = old.get("capture"), (new["id"], new["generation"])
        # An evacuation's pause takes the disk, and then has a second capture for the memory.
        has_disk = capture and (old["state"], new["state"], new.get("source")) == ("pausing", "paused", capture["id"])
        awaits_memory = new["state"] == "paused" and "scheduled_event" in self._host_of(new) and not new["is_released"]
        require(
            3, not capture or has_disk or new.get("capture", capture) == capture, "a capture was replaced", old, new
        )
        is_taking = new["state"] in ("running", "pausing") or awaits_memory
        require(3, "capture" not in new or is_taking, "a capture of nothing", old, new)
        if added := new.get("unsaved", frozenset()) - old.get("unsaved", frozenset()):
            require(8, capture and added == {capture["id"]}, "a checkpoint that was not being taken", old, new)
        if new.get("previous") != old.get("previous"):
            is_memory = capture and (old["state"], new["previous"]) == ("paused", capture["id"])
            require(
                8, is_memory or new["previous"] in old.get("unsaved", ()), "an older checkpoint came back", old, new
            )
        if (old.get("state"), new["state"]) == ("running", "pausing"):
            if writer.role == "api":
                self._asked_to_pause.add(epoch)
            else:
                self._asked_to_pause.discard(epoch)
                is_due = old["ends_at"] <= self._world.clock.time() or "cordoned_at" in self._host_of(new)
                is_due |= "boot_failed_at" in new or new["capture"]["needs_memory"]
                require(6, is_due, "it was paused before its time-out", old)
        if "rollback" in changed(old, new):
            self._asked_to_pause.discard(epoch)
        if "restart" in changed(old, new):
            require(3, old["state"] == "running", "it was restarted while it was not running", old, new)
        if new["state"] == "paused" and new["is_released"]:
            require(8, self._world.snapshots.exists(snapshot_of(new["source"])), "its checkpoint is nowhere", new)

    def _slept_unnoticed(self, old, new, writer):
        is_sleeping = old.get("is_asleep") and old["state"] in ("pausing", "paused")
        if "slept_until" in changed(old, new):
            require(16, is_sleeping, "the sleep of one that was not asleep became a pause", old, new)
            is_due = old["auto_pause"] and old["ends_at"] <= self._world.clock.time()
            require(16, is_due or writer.request.path.endswith("/pause"), "its sleep became a pause", old, new)
            if not is_due:
                self._asked_to_pause.add((new["id"], new["generation"]))
        if is_sleeping and "ends_at" in changed(old, new):
            is_asked_for = writer.role == "api" and new["state"] == old["state"]
            require(16, is_asked_for or abs(new["ends_at"] - old["ends_at"]) < 0.01, "waking moved its end", old, new)
        if old.get("capture", {}).get("needs_memory") and new.get("source") == old["capture"]["id"]:
            is_evacuated = "scheduled_event" in self._host_of(new)
            require(15, new["restore_memory"] or is_evacuated, "it was paused without its memory", old, new)

    def _within_limits(self, old, new):
        host = self._host_of(new)
        if not new["is_released"] and "lost_at" not in host:
            require(4, reservation_of(new).name in host.get("rooms", ()), "it has no reservation", new, host)
        if new.get("team") and old.get("state") != new["state"]:
            limits = self._world.settings.teams[new["team"]]
            team = [each for each in self.workspaces.values() if each.get("team") == new["team"]]
            running = sum(map(counts_as_running, team))
            paused = sum(self._has_paused_permit(each) for each in team)
            require(4, running <= (limits.max_running or running), f"{running} are running", new)
            require(4, paused <= (limits.max_paused or paused), f"{paused} are paused", new)

    def _has_paused_permit(self, record):
        was_asked = (
            record["state"] in ("pausing", "paused") and (record["id"], record["generation"]) in self._asked_to_pause
        )
        return record["state"] != "ended" and (record.get("auto_pause") or was_asked)

    def _host_of(self, record):
        return self._world.dynamo.peek(f"host#{record['host']}")

    def _host(self, old, new, writer):
        self._whole(old, new)
        world, machine = self._world, self._world.group.machines.get(new["id"])
        self._ever_held[new["id"]].update(new["versions"])
        if "lost_at" in old:
            require(3, changed(old, new) <= {"ttl"}, "a lost lease was written to", changed(old, new), old)
        require(3, not changed(old, new) & old.keys() & {"cordoned_at", "first_seen_at"}, "it began again", old, new)
        if "heartbeat_at" in changed(old, new):
            self._heard_at[new["id"]] = world.clock.now
        if "suspected_at" in new.keys() - old.keys():
            silence = world.clock.time() - old["heartbeat_at"]
            require(9, silence > SILENT_AFTER_SECONDS, "a host that answers is suspected", old)
        is_reclaimed = old.get("scheduled_event_at", inf) < world.clock.time()
        if "lost_at" in new.keys() - old.keys() and machine and not is_reclaimed:
            silence = world.clock.time() - old["heartbeat_at"]
            require(9, silence > world.settings.fleet.lost_after_seconds, "a host that answers was lost", old)
            # With no other host to compare it with, an outage looks like this host's own fault.
            is_alone = self._heard_at.keys() & world.group.machines.keys() == {new["id"]}
            was_troubled = machine.troubled_until > self._heard_at[new["id"]]
            require(9, is_alone or was_troubled, "a sound host was lost to an outage", old)
        self._reservations(old, new, writer)

    def _reservations(self, old, new, writer):
        reservations = [Reservation.named(name) for name in new.get("rooms", ())]
        sums = (
            sum(reservation.memory_mib for reservation in reservations),
            sum(reservation.disk_mib for reservation in reservations),
            len(reservations),
        )
        require(4, sums == (new["used_mib"], new["used_disk_mib"], new["used_slots"]), "miscounted", old, new)
        for name in old.get("rooms", frozenset()) - new.get("rooms", frozenset()):
            record = self.workspaces.get(Reservation.named(name).workspace)
            is_used = (
                record
                and (record["host"], reservation_of(record).name) == (new["id"], name)
                and not record["is_released"]
            )
            require(4, not is_used, f"the {writer.role} cancelled a reservation in use", record)
        taken = new.get("rooms", frozenset()) - old.get("rooms", frozenset())
        # A build may overbook its host.
        if taken and not (writer.role == "host" and Reservation.named(*taken).booking == ""):
            fleet = self._world.settings.fleet
            offered = (fleet.overcommit * float(new[name]) for name in ("capacity_mib", "disk_capacity_mib"))
            capacity = *offered, fleet.workspaces_per_host
            require(4, all(used <= most for used, most in zip(sums, capacity, strict=True)), "overfull", new)
            require(7, not old.keys() & {"cordoned_at", "not_admitting"}, "placed on a closed host", old)

    def _host_is_empty(self, machine):
        host = self._world.dynamo.peek(f"host#{machine.id}")
        held = [each for each in self.workspaces.values() if each["host"] == machine.id and not each["is_released"]]
        require(5, "lost_at" in host or not any(each.get("team") for each in held), "terminated in use", host, *held)

    def _build(self, old, new, _writer):
        self._whole(old, new)
        if old and new:
            move = old["state"], new["state"]
            is_onward = move[0] == "queued" or (move[0] == "building" and move[1] not in ("queued", "building"))
            require(8, is_onward or changed(old, new) == {"retired_at"}, "a build was begun or judged twice", old, new)
        if new.get("state") == "good" and old["state"] != "good":
            require(8, self._world.snapshots.exists(f"images/{new['image']}/{new['id']}"), "half a version", new)

    def _release(self, _old, new, _writer):
        for version in filter(None, (new.get("current"), new.get("incoming"))):
            require(
                8, self._world.snapshots.exists(f"images/{version['image']}/{version['id']}"), "no such version", new
            )

    def _checkpoint(self, old, new, _writer):
        self._whole(old, new)
        if new and old:
            is_undone = old["is_saved"] > new["is_saved"] or "created_at" in changed(old, new)
            require(8, not is_undone, "a checkpoint was recorded twice", old, new)
        if new.get("is_saved") and not old.get("is_saved"):
            require(8, self._world.snapshots.exists(snapshot_of(new["id"])), "said to be saved, and is not", new)

    def _snapshot_is_unused(self, snapshot):
        self.durability.check_deletion(snapshot)
        for record in self.workspaces.values():
            needed = {f"images/{record['image']}/{record['version']}"} if record.get("team") else set()
            needed |= {snapshot_of(record.get("source"))} if record["state"] in ("starting", "paused") else set()
            require(8, record["state"] == "ended" or snapshot not in needed, f"{snapshot} was collected", record)

    def _lease(self, old, new, writer):
        if "holder" in old and old["holder"] != new.get("holder"):
            is_own = "holder" not in new and old["holder"] == writer.name
            require(
                10, is_own or ("holder" in new and old["until"] < self._world.clock.time()), "lease taken", old, new
            )

    def _tick(self, old, new, writer):
        if new["sk"] == "demand" and old:
            require(12, new["refused_at"] >= old["refused_at"] + 2, "each refusal wakes a tick", old, new)
        if new["sk"] == "lease":
            writer.name = new["holder"] if "holder" in new.keys() & changed(old, new) else writer.name
            self._lease(old, new, writer)
            require(10, "holder" in new or "again" not in changed(old, new), "a round was asked of nobody", old, new)
