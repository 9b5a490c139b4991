"""Finds the calls that policies cannot tell apart, so that the simulator is asked about only one of them.

Every workspace has partition keys and objects of its own, and the simulator takes milliseconds for each. A policy can
only compare such a name with its patterns, so two names that match the same patterns get the same decision.
"""

import json
import re
from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import Any

from sandyard.local.aws.iam.actions import Permission
from sandyard.local.aws.iam.policies import Policies

_LEADING_KEYS = "dynamodb:LeadingKeys"
_OBJECT = re.compile(r"(?P<bucket>arn:aws:s3:::[^/]+)/[\w/.-]+", re.ASCII)
_PARTITION = re.compile(r"[\w#/.:@-]+", re.ASCII)
_BY_PATTERN = re.compile(r"(For(AllValues|AnyValue):)?String(Not)?(Like|Equals)(IfExists)?")


def likeness(permission: Permission, policies: Policies) -> Hashable:
    """Return a value that is equal for two permissions only if these policies decide them alike."""
    if (patterns := _patterns(policies)) is None:
        return permission

    def matched(name: str) -> Hashable:
        return tuple(
            (name == text, bool(glob.fullmatch(name)), bool(lax.fullmatch(name))) for text, glob, lax in patterns
        )

    def of_partition(name: str) -> Hashable:
        return matched(name) if _PARTITION.fullmatch(name) else name

    stored = _OBJECT.fullmatch(permission.resource)
    resource = (stored["bucket"], matched(permission.resource)) if stored else permission.resource
    context = tuple(
        (key, tuple(map(of_partition, values)) if key == _LEADING_KEYS else values)
        for key, values in permission.context
    )
    return permission.action, resource, context


@lru_cache(256)
def _patterns(policies: Policies) -> list[tuple[str, re.Pattern[str], re.Pattern[str]]] | None:
    """Return the patterns for objects and partition keys, or None if a policy can judge them in another way."""
    texts = [*policies.identity, *policies.endpoints, *filter(None, [policies.boundary, policies.bucket])]
    found: set[str] = set()
    for statement in (each for text in texts for each in _listed(json.loads(text).get("Statement"))):
        resources = [*_listed(statement.get("Resource")), *_listed(statement.get("NotResource"))]
        for resource in resources:
            if resource.startswith("arn:aws:s3:::"):
                found.add(resource)
            elif resource != "*" and not re.match(r"arn:aws:(?!s3:)[a-z0-9-]+:", resource):
                return None
        for operator, values in _conditions_on_partitions(statement):
            if not _BY_PATTERN.fullmatch(operator):
                return None
            found.update(map(str, values))
    if any("${" in text for text in found) or any(f"${{{_LEADING_KEYS.lower()}" in text.lower() for text in texts):
        return None
    globs = {text: re.escape(text).replace(r"\*", ".*").replace(r"\?", ".") for text in sorted(found)}
    return [(text, re.compile(glob), re.compile(glob, re.IGNORECASE)) for text, glob in globs.items()]


def _conditions_on_partitions(statement: dict[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    for operator, conditions in statement.get("Condition", {}).items():
        for key, values in conditions.items():
            if key.lower() == _LEADING_KEYS.lower():
                yield operator, _listed(values)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
