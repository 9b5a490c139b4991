"""Writes the OpenAPI document of the routes that are sandyard's own, from the models that they read and return."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter
from pydantic.alias_generators import to_camel
from pydantic.json_schema import JsonSchemaMode

JSON = "application/json"
NEXT_PAGE = {"x-next-token": "Pass it as `nextToken` for the next page. It is absent on the last."}

_PLACEHOLDER = re.compile(r"<(\w+)>")
_REFERENCE = "#/components/schemas/{model}"


class ReplyModel(BaseModel):
    """The base of our own replies, whose fields are named as E2B's are."""

    model_config = ConfigDict(
        alias_generator=lambda name: re.sub(r"Id$", "ID", to_camel(name)),
        validate_by_name=True,
        json_schema_serialization_defaults_required=True,
    )

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)


class Error(ReplyModel):
    """Why a request failed. `code` repeats the HTTP status."""

    code: int
    message: str


@dataclass(frozen=True)
class Operation:
    """One published route. Its handler's name is its id, and the handler's docstring is its description."""

    path: str
    handler: Callable[..., object]
    reply: Any = None  # a type that pydantic can describe, or None for a 204
    query: type[BaseModel] | None = None
    body: type[BaseModel] | None = None
    method: str = "GET"
    headers: Mapping[str, str] = field(default_factory=dict)  # of the reply, each with its description
    media_type: str = JSON


def document(operations: Sequence[Operation]) -> dict[str, Any]:
    """Return the OpenAPI document that describes these operations."""
    wanted: list[tuple[Any, JsonSchemaMode]] = [(Error, "serialization")]
    wanted += [(each.reply, "serialization") for each in operations if each.reply]
    wanted += [(each.body, "validation") for each in operations if each.body]
    adapters = [(kind, mode, TypeAdapter(kind)) for kind, mode in wanted]
    by_type, shared = TypeAdapter.json_schemas(adapters, ref_template=_REFERENCE)
    schemas = {kind: schema for (kind, _), schema in by_type.items()}
    paths: dict[str, dict[str, Any]] = {}
    for each in operations:
        paths.setdefault(_PLACEHOLDER.sub(r"{\1}", each.path), {})[each.method.lower()] = _describe(each, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "sandyard", "version": "1", "description": "The routes that sandyard adds to E2B's API."},
        "security": [{"apiKey": []}],
        "paths": paths,
        "components": {
            "schemas": shared["$defs"],
            "securitySchemes": {"apiKey": {"type": "apiKey", "in": "header", "name": "X-API-Key"}},
        },
    }


def _describe(operation: Operation, schemas: dict[Any, Any]) -> dict[str, Any]:
    summary, _, details = inspect.cleandoc(operation.handler.__doc__ or "").partition("\n\n")
    success: dict[str, Any] = {"description": "Success."}
    if operation.reply:
        success["content"] = {operation.media_type: {"schema": schemas[operation.reply]}}
    success["headers"] = {
        name: {"description": text, "schema": {"type": "string"}} for name, text in operation.headers.items()
    }
    failure = {"description": "Another team's id is a 404.", "content": {JSON: {"schema": schemas[Error]}}}
    described = {
        "operationId": to_camel(operation.handler.__name__.lstrip("_")),
        "summary": summary,
        "description": details,
        "parameters": _parameters(operation),
        "responses": {"200" if operation.reply else "204": success, "default": failure},
    }
    if operation.body:
        described["requestBody"] = {"content": {JSON: {"schema": schemas[operation.body]}}}
    return described


def _parameters(operation: Operation) -> list[dict[str, Any]]:
    names = _PLACEHOLDER.findall(operation.path)
    parameters = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names]
    query = operation.query.model_json_schema() if operation.query else {}
    for name, schema in query.get("properties", {}).items():
        about = {"description": schema.pop("description", ""), "required": name in query.get("required", ())}
        parameters.append({"name": name, "in": "query", "explode": False, "schema": schema, **about})
    return parameters
