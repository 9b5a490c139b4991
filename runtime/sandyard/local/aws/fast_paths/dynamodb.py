"""DynamoDB's reads and writes of items."""

import json
import uuid
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from moto.dynamodb.exceptions import ConditionalCheckFailed, TransactionCanceledException
from moto.dynamodb.models import dynamodb_backends
from moto.dynamodb.models.dynamo_type import DynamoType, Item
from werkzeug import Request, Response

from sandyard.local.aws.fast_paths import require
from sandyard.local.aws.fast_paths.expressions import (
    Json,
    actions_of,
    are_plain,
    condition_holds,
    require_placeholders,
    result_of,
)
from sandyard.local.aws.fast_paths.items import encode, find, key_of, new_item, require_key_value, table_of
from sandyard.local.aws.fast_paths.queries import query
from sandyard.local.aws.wire import ACCOUNT_ID, body_of

_CONTENT_TYPE = "application/x-amz-json-1.0"
_MOST_IN_A_BATCH = 100
_LONGEST_REPLY = 8_000_000  # of JSON, against DynamoDB's 16 MB for a batch
_PLACEHOLDERS = {"ExpressionAttributeNames", "ExpressionAttributeValues"}
_WRITE = {"TableName", "ConditionExpression", *_PLACEHOLDERS}
_UPDATE = {*_WRITE, "Key", "UpdateExpression", "ReturnValuesOnConditionCheckFailure"}
_QUERY = {"TableName", "IndexName", "KeyConditionExpression", "Limit", "ScanIndexForward", "ConsistentRead"}


class Write(NamedTuple):
    """An item that is about to be stored."""

    table: Any
    item: Item


def answer(request: Request, region: str) -> Response | None:
    """Answer a call, under DynamoDB's lock. Return None, with nothing changed, if moto must."""
    writes: list[Write] = []
    try:
        operation, parameters = _OPERATIONS[request.environ["HTTP_X_AMZ_TARGET"].removeprefix("DynamoDB_20120810.")]
        call = json.loads(body_of(request))
        require(request.environ["CONTENT_TYPE"] == _CONTENT_TYPE and call.keys() <= parameters)
        body = encode(operation(dynamodb_backends[ACCOUNT_ID][region], call, writes))
        require(len(body) <= _LONGEST_REPLY)
    except (ConditionalCheckFailed, TransactionCanceledException) as refusal:
        return _response(400, refusal.description or "", [("X-Amzn-ErrorType", refusal.error_type.rpartition("#")[2])])
    except Exception:  # whatever is wrong with the call, moto says it as DynamoDB would
        return None
    for table, item in writes:
        table.items[item.hash_key][item.range_key] = item
    return _response(200, body, [])


def _response(status: int, text: str, headers: list[tuple[str, str]]) -> Response:
    body = text.encode()
    headers += [("x-amzn-requestid", uuid.uuid4().hex), ("x-amz-crc32", str(zlib.crc32(body)))]
    return Response(body, status, headers, content_type=_CONTENT_TYPE)


def _get_item(backend: Any, call: Json, _: list[Write]) -> Json:
    table = table_of(backend, call["TableName"])
    item = find(table, key_of(table, call["Key"]))
    return {} if item is None else {"Item": item.attrs}


def _batch_get_item(backend: Any, call: Json, _: list[Write]) -> Json:
    [(name, wanted)] = call["RequestItems"].items()
    table = table_of(backend, name)
    keys = [key_of(table, key) for key in wanted["Keys"]]
    require(wanted.keys() <= {"Keys", "ConsistentRead"} and 0 < len(set(keys)) == len(keys) <= _MOST_IN_A_BATCH)
    items = [item.attrs for key in keys if (item := find(table, key)) is not None]
    capacity = [{"TableName": name, "CapacityUnits": len(keys)}]
    return {"Responses": {name: items}, "UnprocessedKeys": {}, "ConsumedCapacity": capacity}


def _put_item(backend: Any, call: Json, writes: list[Write]) -> Json:
    table, attributes = table_of(backend, call["TableName"]), call["Item"]
    require_placeholders(call, call.get("ConditionExpression", ""))
    require(are_plain(attributes))
    for name in attributes.keys() & table.attribute_keys:
        require_key_value(attributes[name])
    key = key_of(table, {name: attributes[name] for name in table.table_key_attrs})
    item = new_item(key, {name: DynamoType(value) for name, value in attributes.items()})
    if not condition_holds(call, find(table, key)):
        raise ConditionalCheckFailed
    writes.append(Write(table, item))
    return {}


def _update_item(backend: Any, call: Json, writes: list[Write]) -> Json:
    returning = call.get("ReturnValues", "NONE")
    require(returning in ("NONE", "ALL_NEW"))
    write, old, is_allowed = _plan_update(backend, call)
    if not is_allowed:
        raise ConditionalCheckFailed(item=_shown_on_failure(call, old))
    writes.append(write)
    result: Json = {"ConsumedCapacity": {"TableName": call["TableName"], "CapacityUnits": 0.5}}
    return result | {"Attributes": write.item.attrs} if returning == "ALL_NEW" else result


def _transact_write_items(backend: Any, call: Json, writes: list[Write]) -> Json:
    require(0 < len(call["TransactItems"]) <= _MOST_IN_A_BATCH)
    reasons: list[tuple[str | None, str | None, Json | None]] = []
    for action in call["TransactItems"]:
        require(len(action) == 1 and action["Update"].keys() <= _UPDATE)
        write, old, is_allowed = _plan_update(backend, action["Update"])
        writes.append(write)
        failure = "ConditionalCheckFailed", "The conditional request failed"
        reasons.append((None, None, None) if is_allowed else (*failure, _shown_on_failure(action["Update"], old)))
    require(len({(table.name, item.hash_key, item.range_key) for table, item in writes}) == len(writes))
    if any(code for code, _, _ in reasons):
        raise TransactionCanceledException(reasons)
    return {"ConsumedCapacity": [], "ItemCollectionMetrics": {}}


def _plan_update(backend: Any, call: Json) -> tuple[Write, Item | None, bool]:
    """Return the write that an update would make, the item as it is, and whether the update's condition holds."""
    table = table_of(backend, call["TableName"])
    require_placeholders(call, call["UpdateExpression"], call.get("ConditionExpression", ""))
    names, values = call["ExpressionAttributeNames"], call.get("ExpressionAttributeValues", {})
    key, actions = key_of(table, call["Key"]), actions_of(call["UpdateExpression"])
    changed = {names[action.name] for action in actions}
    require(len(changed) == len(actions) and changed.isdisjoint(table.table_key_attrs))

    old = find(table, key)
    attributes = {table.hash_key_attr: key[0], table.range_key_attr: key[1]} if old is None else dict(old.attrs)
    for verb, name, value in actions:
        if (result := result_of(verb, attributes.get(names[name]), values[value] if value else None)) is None:
            attributes.pop(names[name], None)
        else:
            attributes[names[name]] = result
    for name in changed.intersection(table.attribute_keys, attributes):
        require_key_value(attributes[name].to_json())
    return Write(table, new_item(key, attributes)), old, condition_holds(call, old)


def _shown_on_failure(call: Json, item: Item | None) -> Json | None:
    is_asked_for = call.get("ReturnValuesOnConditionCheckFailure") == "ALL_OLD"
    return item.to_json()["Attributes"] if is_asked_for and item is not None else None


# Each operation, and the parameters that its fast path knows.
_OPERATIONS: dict[str, tuple[Callable[[Any, Json, list[Write]], Json], set[str]]] = {
    "GetItem": (_get_item, {"TableName", "Key", "ConsistentRead"}),
    "BatchGetItem": (_batch_get_item, {"RequestItems"}),
    "Query": (lambda backend, call, _: query(backend, call), _QUERY | _PLACEHOLDERS),
    "PutItem": (_put_item, _WRITE | {"Item"}),
    "UpdateItem": (_update_item, _UPDATE | {"ReturnValues"}),
    "TransactWriteItems": (_transact_write_items, {"TransactItems", "ClientRequestToken"}),
}
