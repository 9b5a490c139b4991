"""DynamoDB's Query, for a first page with no filter."""

import operator
import re
from collections.abc import Callable
from typing import Any

from moto.dynamodb.models.dynamo_type import DynamoType

from sandyard.local.aws.fast_paths import UnusualCallError, require
from sandyard.local.aws.fast_paths.expressions import Json, require_placeholders
from sandyard.local.aws.fast_paths.items import encode, require_key_value, table_of

_LONGEST_PAGE = 500_000  # of JSON: with the largest item after it, this is still below the limit of 1 MB
_COMPARISONS: dict[str, Callable[[str, str], bool]] = {
    "=": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "begins_with": str.startswith,
}
_PARTITION = r"(?P<partition>#\w+) = (?P<partition_value>:\w+)"
_KEY_CONDITIONS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        _PARTITION,
        rf"\({_PARTITION} AND (?P<sort>#\w+) (?P<comparison>=|[<>]=?) (?P<sort_value>:\w+)\)",
        rf"\({_PARTITION} AND (?P<comparison>begins_with)\((?P<sort>#\w+), (?P<sort_value>:\w+)\)\)",
    )
]


def query(backend: Any, call: Json) -> Json:
    table = table_of(backend, call["TableName"])
    index = {each.name: each for each in table.global_indexes}[call["IndexName"]] if "IndexName" in call else None
    schema = {key["KeyType"]: key["AttributeName"] for key in (index or table).schema}
    require(len((index or table).schema) == 2 and not (index and call.get("ConsistentRead")))
    limit, is_ascending = call["Limit"], call.get("ScanIndexForward", True)
    require(type(limit) is int and limit > 0 and type(is_ascending) is bool)
    partition, is_wanted = _key_condition(call, schema)

    keys = [schema["HASH"], schema["RANGE"], table.hash_key_attr, table.range_key_attr]
    items = _partition(table, keys, partition)
    items.sort(key=lambda item: [item[name].value for name in keys], reverse=not is_ascending)
    wanted = [item for item in items if is_wanted(item[schema["RANGE"]].value)][:limit]
    require(len(encode(wanted)) <= _LONGEST_PAGE)

    page: Json = {"Items": wanted, "Count": len(wanted), "ScannedCount": len(wanted)}
    if len(wanted) == limit and wanted[-1] is not items[-1]:
        page["LastEvaluatedKey"] = {name: wanted[-1][name] for name in keys}
    if index and index.projection["ProjectionType"] != "ALL":
        require(index.projection["ProjectionType"] == "KEYS_ONLY")
        page["Items"] = [{name: item[name] for name in keys} for item in wanted]
    return page


def _key_condition(call: Json, schema: dict[str, str]) -> tuple[str, Callable[[str], bool]]:
    """Return the partition that a query asks for, and its test of a sort key."""
    expression = call["KeyConditionExpression"]
    require_placeholders(call, expression)
    if not (found := next(filter(None, (form.fullmatch(expression) for form in _KEY_CONDITIONS)), None)):
        raise UnusualCallError
    names, values = call["ExpressionAttributeNames"], call["ExpressionAttributeValues"]
    for value in values.values():
        require_key_value(value)
    require(names[found["partition"]] == schema["HASH"])
    partition = values[found["partition_value"]]["S"]
    if "sort" not in found.re.groupindex:
        return partition, lambda _: True
    require(names[found["sort"]] == schema["RANGE"])
    compare, bound = _COMPARISONS[found["comparison"]], values[found["sort_value"]]["S"]
    return partition, lambda sort_key: compare(sort_key, bound)


def _partition(table: Any, keys: list[str], partition: str) -> list[Json]:
    """Return the attributes of the items in one partition of a table or an index."""
    name, sort_name = keys[:2]
    if name == table.hash_key_attr:
        candidates = [item.attrs for item in table.items.get(DynamoType({"S": partition}), {}).values()]
    else:
        candidates = [item.attrs for items in table.items.values() for item in items.values() if name in item.attrs]
    found = [item for item in candidates if item[name].value == partition and sort_name in item]
    require(all(item[name].type == item[sort_name].type == "S" for item in found))
    return found
