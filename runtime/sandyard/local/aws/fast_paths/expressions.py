"""DynamoDB's values, conditions and updates, in the forms that the store sends. Each expression is parsed once."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

from moto.dynamodb.comparisons import AttributeValue, ConditionExpressionParser
from moto.dynamodb.models.dynamo_type import DynamoType, Item

from sandyard.local.aws.fast_paths import UnusualCallError, require

Json = dict[str, Any]

_CACHE_SIZE = 2048
_NUMBER = re.compile(r"-?[0-9]{1,19}(\.[0-9]{1,19})?")
_PLACEHOLDER = re.compile(r"[#:]\w+", re.ASCII)
_VERB = re.compile(r"(?:^| )(SET|REMOVE|ADD|DELETE) ")
_ACTIONS = {
    verb: re.compile(pattern, re.ASCII)
    for verb, pattern in {
        "SET": r"(#\w+) = (:\w+)",
        "REMOVE": r"(#\w+)()",
        "ADD": r"(#\w+) (:\w+)",
        "DELETE": r"(#\w+) (:\w+)",
    }.items()
}


def is_plain(value: Json) -> bool:
    """Return whether an attribute's value is certainly valid, and has no binary data or set of numbers in it."""
    [(kind, content)] = value.items()
    match kind, content:
        case ("S", str()) | ("BOOL", bool()) | ("NULL", True):
            return True
        case "N", str():
            return _NUMBER.fullmatch(content) is not None
        case "SS", [_, *_]:
            return all(type(member) is str for member in content) and len(set(content)) == len(content)
        case "L", list():
            return all(map(is_plain, content))
        case "M", dict():
            return are_plain(content)
    return False


def are_plain(attributes: Json) -> bool:
    # moto's checks mistake an attribute that is named like a type for one.
    return attributes.keys().isdisjoint(("S", "N", "NULL", "SS", "NS")) and all(map(is_plain, attributes.values()))


def require_placeholders(call: Json, *expressions: str) -> None:
    """Require that a call defines exactly the names and values that its expressions use."""
    names, values = call.get("ExpressionAttributeNames"), call.get("ExpressionAttributeValues")
    require(names != {} and values != {})
    require(_placeholders_in(expressions) == {*(names or ()), *(values or ())})
    require(all(map(is_plain, (values or {}).values())))


@lru_cache(_CACHE_SIZE)
def _placeholders_in(expressions: tuple[str, ...]) -> set[str]:
    return set(_PLACEHOLDER.findall(" ".join(expressions)))


class _Condition(ConditionExpressionParser):
    """A condition that moto has parsed, and that can be evaluated with any values."""

    def __init__(self, expression: str, names: tuple[tuple[str, str], ...]) -> None:
        require("BETWEEN" not in expression.upper())  # moto checks its values while it parses
        super().__init__(expression, dict(names), defaultdict(lambda: {"S": ""}))
        self._operands: list[tuple[str, AttributeValue]] = []
        self._tree = self.parse()
        require({*self.expr_attr_names_found, *self.expr_attr_values_found} >= _placeholders_in((expression,)))

    def _make_operand(self, node: Any) -> Any:
        operand = super()._make_operand(node)
        if isinstance(operand, AttributeValue):
            self._operands.append((node.text, operand))
        return operand

    def holds(self, item: Item | None, values: Json) -> bool:
        for placeholder, operand in self._operands:
            [(operand.type, operand.value)] = values[placeholder].items()
        return self._tree.expr(item)


_parsed_condition = lru_cache(_CACHE_SIZE)(_Condition)


def condition_holds(call: Json, item: Item | None) -> bool:
    """Return whether a write's condition, if it has one, holds. Call it under DynamoDB's lock."""
    if (expression := call.get("ConditionExpression")) is None:
        return True
    require(expression)
    used = _placeholders_in((expression,))
    names = tuple(pair for pair in call.get("ExpressionAttributeNames", {}).items() if pair[0] in used)
    return _parsed_condition(expression, names).holds(item, call.get("ExpressionAttributeValues", {}))


class Action(NamedTuple):
    """One part of an update expression, with the placeholders of its attribute and of its value."""

    verb: str
    name: str
    value: str


@lru_cache(_CACHE_SIZE)
def actions_of(expression: str) -> list[Action]:
    before, *parts = _VERB.split(expression)
    verbs, actions = parts[::2], []
    require(not before and verbs and len(set(verbs)) == len(verbs))
    for verb, clause in zip(verbs, parts[1::2], strict=True):
        for text in clause.split(", "):
            if not (found := _ACTIONS[verb].fullmatch(text)):
                raise UnusualCallError
            actions.append(Action(verb, found[1], found[2]))
    return actions


def result_of(verb: str, present: DynamoType | None, operand: Json | None) -> DynamoType | None:
    """Return an attribute's value after an action, or None if it has none. `present` is not changed."""
    if operand is None:
        return None
    value = DynamoType(operand)
    if verb == "SET":
        return value
    require(present is None or present.type == value.type)
    if verb == "ADD" and value.type == "N":
        return (DynamoType({"N": "0"}) if present is None else present) + value
    require(value.type == "SS")
    members = [] if present is None else list(present.value)
    if verb == "ADD":
        members += [member for member in value.value if member not in members]
    else:
        for member in set(value.value).intersection(members):
            members.remove(member)
    return DynamoType({"SS": members}) if members else None
