"""The simulated network between a process and the store: slow, lossy and sometimes cut, with botocore's retries."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from math import inf
from types import SimpleNamespace

from botocore.exceptions import ClientError, ReadTimeoutError
from greenlet import getcurrent

TIMEOUT_SECONDS, ATTEMPTS = 2, 4
_WRITES = ("put_item", "update_item", "delete_item", "transact_write_items")


@dataclass(frozen=True)
class Weather:
    """Chances are for each call."""

    stall: float = 0  # the caller freezes before it sends
    lost_reply: float = 0
    lost_notification: float = 0  # of a write to an inbox
    throttle: float = 0
    crash: float = 0  # of the caller, after a write
    index_lag: float = 0.05  # seconds, at most
    skew: float = 0  # seconds either way, at most
    slow_site: str | None = None  # writes from here stall and lose their replies far more often
    slow_stall: float = 0.5
    slow_crash: float = 0.1
    slow_seconds: float = 110  # at most, and within the caller's life


def _sites_of(request):
    writes = [action["Update"] for action in request.get("TransactItems", [])] or [request]
    keys = [write.get("Key") or write["Item"] for write in writes if "ConditionExpression" in write]
    return [getcurrent().sites[key["pk"]["S"]] for key in keys]


class Network:
    """Stands in for the DynamoDB client of every process."""

    def __init__(self, clock, dynamo, chance):
        self.weather, self.is_down = Weather(), False
        self.exceptions = dynamo.exceptions
        self.meta = SimpleNamespace(events=SimpleNamespace(register=lambda *_: None))
        self.injected = Counter()
        self._clock, self._dynamo, self._chance = clock, dynamo, chance
        self._indexed_at = {}
        dynamo.propagate, dynamo.lock_seconds = self._propagate, 0.01
        for operation in (*_WRITES, "get_item", "batch_get_item", "query"):
            setattr(self, operation, partial(self._call, operation))

    def _happens(self, fault, chance):
        does = chance > 0 and not self._clock.is_frozen and self._chance.random() < chance
        self.injected[fault] += does
        return does

    def _propagate(self, key, apply):
        """Late, but in order for each item."""
        due = max(self._indexed_at.get(key, 0), self._clock.now + self._chance.uniform(0, self.weather.index_lag))
        self._indexed_at[key] = due
        self._clock.at(due, apply)

    def _call(self, operation, **request):
        process, is_write, committed = self._clock.process, operation in _WRITES, None
        process.calls.append(operation)
        is_slow = is_write and self.weather.slow_site in _sites_of(request)
        is_notification = (
            is_write and process.role != "host" and "subjects" in request.get("ExpressionAttributeNames", {}).values()
        )
        if is_notification and self._happens("lost notification", self.weather.lost_notification):
            raise ReadTimeoutError(endpoint_url="dynamodb")
        for _ in range(ATTEMPTS):
            self._travel(process, is_slow)
            error = ReadTimeoutError(endpoint_url="dynamodb")
            if self._is_cut(process):
                self._clock.sleep(TIMEOUT_SECONDS)
            elif self._happens("throttle", self.weather.throttle):
                error = ClientError({"Error": {"Code": "ThrottlingException"}}, operation)
                self._clock.sleep(self._chance.random())
            else:
                reply = committed if committed is not None else getattr(self._dynamo, operation)(**request)
                # DynamoDB knows a repeated transaction by its token. Any other write is simply made again.
                committed = reply if operation == "transact_write_items" else None
                if self._is_answered(process, is_write, is_slow):
                    return reply
        raise error

    def _is_cut(self, process):
        return not self._clock.is_frozen and (self.is_down or (process.machine and process.machine.is_cut_off))

    def _travel(self, process, is_slow):
        seconds = self._chance.uniform(0.002, 0.008)
        if self._happens("stall", self.weather.slow_stall if is_slow else self.weather.stall):
            longest = min(self.weather.slow_seconds, 45 if process.role == "api" else inf) if is_slow else 8
            seconds = longest * self._chance.choice([self._chance.random() / 10, self._chance.random(), 1])
            if process.machine:
                process.machine.note_trouble(seconds)
                if is_slow and seconds > 60:  # as long as that, it is its whole machine that is cut off
                    process.machine.cut_off(seconds)
        self._clock.sleep(seconds)

    def _is_answered(self, process, is_write, is_slow):
        crash = self.weather.slow_crash if is_slow else self.weather.crash
        if is_write and process.role != "operator" and self._happens("crash", crash):
            process.is_dead = True
        is_lost = self._happens("lost reply", 0.3 if is_slow else self.weather.lost_reply)
        self._clock.sleep(TIMEOUT_SECONDS if is_lost else 0.002)
        return not is_lost
