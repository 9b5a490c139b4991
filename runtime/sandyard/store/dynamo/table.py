"""Reads and writes a DynamoDB table in plain Python values. boto3's own table resource is not thread-safe."""

import heapq
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from boto3.dynamodb.conditions import ConditionBase, Key
from pydantic import BaseModel
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_random_exponential

from sandyard.spec.runtime.table import PARTITION_KEY, SORT_KEY, TEAM_INDEX, Index
from sandyard.store.dynamo.expressions import Expressions, decode, encode

if TYPE_CHECKING:
    from types_boto3_dynamodb import DynamoDBClient

Item = dict[str, Any]
Record = TypeVar("Record", bound=BaseModel)

_BATCH_LIMIT = 100
_WRITE_BATCH_LIMIT = 25
_ATTEMPTS = 8
# A partition takes 1,000 writes a second, and every change to a listed record is one.
_LIST_SHARDS = 8
_RETRYABLE_CAUSES = frozenset({"TransactionConflict", "ThrottlingError", "ProvisionedThroughputExceeded"})


@dataclass(frozen=True)
class Update:
    """A change to one item, made only if the condition `only_if` is met.

    Assigning None removes an attribute, and `discard` takes members out of a set. A write whose reply is lost is sent
    again, and may then fail its own condition. `is_done` recognises that from the item.
    """

    key: Item
    assign: Item = field(default_factory=dict)
    add: Item = field(default_factory=dict)
    discard: Item = field(default_factory=dict)
    only_if: ConditionBase | None = None
    is_done: Callable[[Item], bool] | None = None


class StoreBusyError(Exception):
    """DynamoDB kept throttling, or transactions kept conflicting."""


class RefusedError(Exception):
    """A transaction was cancelled, because the condition of one of its `along` updates failed."""

    def __init__(self, update: Update) -> None:
        self.update = update


def _retrying() -> Retrying:
    """Return a retry policy for `StoreBusyError`, with jittered exponential backoff."""
    return Retrying(
        retry=retry_if_exception_type(StoreBusyError),
        stop=stop_after_attempt(_ATTEMPTS),
        wait=wait_random_exponential(0.01),
        reraise=True,
    )


def key(partition: str, sort: str = "-") -> Item:
    return {PARTITION_KEY: partition, SORT_KEY: sort}


def listed_in(name: str, position: str) -> Item:
    """Return the index attributes that put a record in the sorted list `name`, for `Table.listing` to read."""
    shard = zlib.crc32(position.encode()) % _LIST_SHARDS
    return {TEAM_INDEX.partition_key: f"{name}#{shard}", TEAM_INDEX.sort_key: position}


def to_item(record: BaseModel, *, with_defaults: bool = True) -> Item:
    item: Item = json.loads(record.model_dump_json(exclude_none=True, exclude_defaults=not with_defaults))
    return item


def to_record(model: type[Record], item: Item | None) -> Record | None:
    return None if item is None else model.model_validate(item)


class Table:
    """One DynamoDB table.

    Reads are consistent unless they say otherwise. A write whose condition fails returns None or False.
    """

    def __init__(self, client: "DynamoDBClient", name: str) -> None:
        self._client = client
        self._name = name

    def get(self, item_key: Item, *, consistent: bool = True) -> Item | None:
        reply = self._client.get_item(TableName=self._name, Key=encode(item_key), ConsistentRead=consistent)
        return decode(reply["Item"]) if "Item" in reply else None

    def get_many(self, keys: Sequence[Item]) -> Iterator[Item]:
        """Yield those of the items that exist, in no particular order."""
        for start in range(0, len(keys), _BATCH_LIMIT):
            batch = [encode(item_key) for item_key in keys[start : start + _BATCH_LIMIT]]
            wanted: Any = {self._name: {"Keys": batch, "ConsistentRead": True}}
            items: list[Item] = []
            for attempt in _retrying():
                with attempt:
                    reply = self._client.batch_get_item(RequestItems=wanted)
                    items += map(decode, reply["Responses"].get(self._name, []))
                    if wanted := reply.get("UnprocessedKeys"):
                        # A short answer would read as "those records do not exist".
                        raise StoreBusyError(f"table {self._name} is throttling reads")
            yield from items

    def query(
        self,
        where: ConditionBase,
        index: Index | None = None,
        *,
        ascending: bool = True,
        page_size: int = 1000,
        consistent: bool = True,
    ) -> Iterator[Item]:
        """Yield the matching items, fetching each page when it is reached. An index lags behind the table."""
        parameters = Expressions().condition("KeyConditionExpression", where).parameters()
        parameters |= {"IndexName": index.name} if index else {"ConsistentRead": consistent}
        while True:  # botocore's paginator builds a class for each use, and this is on the path of every create
            page = self._client.query(TableName=self._name, ScanIndexForward=ascending, Limit=page_size, **parameters)
            yield from map(decode, page["Items"])
            if "LastEvaluatedKey" not in page:
                return
            parameters["ExclusiveStartKey"] = page["LastEvaluatedKey"]

    def listing(self, name: str, oldest_first: bool, beyond: str | None) -> Iterator[Item]:
        """Yield the items of one sharded list in the team index, in order, starting after the position `beyond`."""

        def shard(number: int) -> Iterator[Item]:
            where: ConditionBase = Key(TEAM_INDEX.partition_key).eq(f"{name}#{number}")
            if beyond:
                where &= Key(TEAM_INDEX.sort_key).gt(beyond) if oldest_first else Key(TEAM_INDEX.sort_key).lt(beyond)
            return self.query(where, TEAM_INDEX, ascending=oldest_first, page_size=32)

        shards = map(shard, range(_LIST_SHARDS))
        return heapq.merge(*shards, key=lambda item: item[TEAM_INDEX.sort_key], reverse=not oldest_first)

    def put(self, item: Item, only_if: ConditionBase | None = None) -> bool:
        parameters = Expressions().condition("ConditionExpression", only_if).parameters()
        try:
            self._client.put_item(TableName=self._name, Item=encode(item), **parameters)
        except self._client.exceptions.ConditionalCheckFailedException:
            return False
        return True

    def put_many(self, items: Sequence[Item]) -> None:
        """Write items, in no particular order. If it raises, some may have been written."""
        for start in range(0, len(items), _WRITE_BATCH_LIMIT):
            batch = items[start : start + _WRITE_BATCH_LIMIT]
            wanted: Any = {self._name: [{"PutRequest": {"Item": encode(item)}} for item in batch]}
            for attempt in _retrying():
                with attempt:
                    if wanted := self._client.batch_write_item(RequestItems=wanted).get("UnprocessedItems"):
                        raise StoreBusyError(f"table {self._name} is throttling writes")

    def update(
        self,
        item_key: Item,
        assign: Item | None = None,
        *,
        add: Item | None = None,
        discard: Item | None = None,
        only_if: ConditionBase | None = None,
        is_done: Callable[[Item], bool] | None = None,
        along: Sequence[Update] = (),
    ) -> Item | None:
        """Change an item and return it. The updates in `along` are made in the same transaction."""
        main = Update(item_key, assign or {}, add or {}, discard or {}, only_if, is_done)
        if along:
            return self.get(item_key) if self.write(main, along) else None
        return _retrying()(self._update_alone, main, "ALL_NEW")

    def write(self, main: Update, along: Sequence[Update] = ()) -> bool:
        """Change an item as `update` does, but return only whether it was changed, which can save a read."""
        if along:
            return _retrying()(self._update_together, main, along)
        return _retrying()(self._update_alone, main, "NONE") is not None

    def delete(self, item_key: Item) -> None:
        self._client.delete_item(TableName=self._name, Key=encode(item_key))

    def take(self, item_key: Item) -> Item | None:
        """Delete an item and return it. Of several callers, at most one gets it."""
        reply = self._client.delete_item(TableName=self._name, Key=encode(item_key), ReturnValues="ALL_OLD")
        return decode(reply["Attributes"]) if reply.get("Attributes") else None

    def _update_alone(self, update: Update, returning: Literal["ALL_NEW", "NONE"]) -> Item | None:
        parameters = self._parameters(update)
        if update.is_done:
            parameters["ReturnValuesOnConditionCheckFailure"] = "ALL_OLD"
        try:
            return decode(self._client.update_item(ReturnValues=returning, **parameters).get("Attributes", {}))
        except self._client.exceptions.ConditionalCheckFailedException as error:
            response: Any = error.response
            item = decode(response.get("Item", {}))
            return item if update.is_done and update.is_done(item) else None
        except self._client.exceptions.TransactionConflictException as error:  # botocore does not retry this
            raise StoreBusyError(f"writes to table {self._name} keep conflicting") from error

    def _update_together(self, main: Update, along: Sequence[Update]) -> bool:
        """Make the updates in one transaction. botocore gives it a token, by which DynamoDB recognises a retry."""
        actions: Any = [{"Update": self._parameters(update)} for update in (main, *along)]
        try:
            self._client.transact_write_items(TransactItems=actions)
        except self._client.exceptions.TransactionCanceledException as error:
            reasons: Any = error.response.get("CancellationReasons", [])
            codes = [reason.get("Code") for reason in reasons]
            if "ConditionalCheckFailed" in codes[1:]:
                raise RefusedError(along[codes[1:].index("ConditionalCheckFailed")]) from None
            if "ConditionalCheckFailed" in codes:
                return False
            if _RETRYABLE_CAUSES.intersection(codes):
                raise StoreBusyError(f"writes to table {self._name} keep conflicting") from error
            raise
        return True

    def _parameters(self, update: Update) -> Item:
        request = Expressions().condition("ConditionExpression", update.only_if)
        request.changes(update.assign, update.add, update.discard)
        return {"TableName": self._name, "Key": encode(update.key)} | request.parameters()
