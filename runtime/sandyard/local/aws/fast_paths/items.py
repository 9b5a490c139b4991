"""Finds items in moto's tables, and encodes them."""

import json
from typing import Any

from moto.dynamodb.models.dynamo_type import DynamoType, Item

from sandyard.local.aws.fast_paths import require
from sandyard.local.aws.fast_paths.expressions import Json

# JSON is longer than what DynamoDB counts, so an item of at most this length is within its limit.
LONGEST_ITEM = 300_000
_LONGEST_KEY = 250  # in characters, each of up to four bytes


def _typed(value: DynamoType) -> Json:
    return {value.type: value.value}  # moto keeps binary values as bytes in places, and those raise AttributeError


encode = json.JSONEncoder(default=_typed, separators=(",", ":"), check_circular=False).encode


def table_of(backend: Any, name: str) -> Any:
    """Return a table that has a sort key, only strings for keys, and no stream."""
    table = backend.tables[name]
    require(table.range_key_attr and table.stream_shard is None)
    require(all(attribute["AttributeType"] == "S" for attribute in table.attr))
    return table


def require_key_value(value: Json) -> None:
    require(len(value) == 1 and type(value["S"]) is str and 0 < len(value["S"]) <= _LONGEST_KEY)


def key_of(table: Any, key: Json) -> tuple[DynamoType, DynamoType]:
    require(len(key) == 2)
    partition, sort = key[table.hash_key_attr], key[table.range_key_attr]
    require_key_value(partition)
    require_key_value(sort)
    return DynamoType(partition), DynamoType(sort)


def find(table: Any, key: tuple[DynamoType, DynamoType]) -> Item | None:
    item: Item | None = table.items.get(key[0], {}).get(key[1])
    return item


def new_item(key: tuple[DynamoType, DynamoType], attributes: dict[str, DynamoType]) -> Item:
    """Return an item with these attributes. moto's constructor measures the whole item again for each of them."""
    require(len(encode(attributes)) <= LONGEST_ITEM)
    item = Item(*key, {})
    dict.update(item.attrs, attributes)
    return item
