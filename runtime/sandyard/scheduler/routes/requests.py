"""Parses and validates requests' bodies and queries, for every protocol."""

import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, StringConstraints, ValidationError

from sandyard.scheduler.errors import ApiError
from sandyard.spec.units import KIB
from sandyard.store.workspaces.final_disks import seconds_to_keep

MAX_BODY_BYTES = 256 * KIB
MAX_METADATA_BYTES = 16 * KIB
MAX_ENV_BYTES = 64 * KIB


def _at_most(limit: int) -> AfterValidator:
    def check(values: dict[str, str]) -> dict[str, str]:
        if (size := len(json.dumps(values))) > limit:
            raise ValueError(f"is {size} bytes as JSON, and the limit is {limit}")
        return values

    return AfterValidator(check)


def _with_valid_options(metadata: dict[str, str]) -> dict[str, str]:
    seconds_to_keep(metadata)
    return metadata


def unsupported(is_asked_for: Callable[[Any], bool], instead: str) -> AfterValidator:
    def check(value: Any) -> Any:
        if is_asked_for(value):
            raise ValueError(f"is not supported by sandyard: {instead}")
        return value

    return AfterValidator(check)


MetadataKey = Annotated[str, StringConstraints(min_length=1, max_length=255)]
Metadata = Annotated[dict[MetadataKey, str], _at_most(MAX_METADATA_BYTES), AfterValidator(_with_valid_options)]
VariableName = Annotated[str, StringConstraints(pattern=r"^[^=\x00]{1,255}$")]
VariableValue = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$")]
Variables = Annotated[dict[VariableName, VariableValue], _at_most(MAX_ENV_BYTES)]


class Body(BaseModel):
    """The base of every request body. An unknown field is refused, since ignoring it would pass for honouring it."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


AnyBody = TypeVar("AnyBody", bound=BaseModel)


def parse_body(model: type[AnyBody], body: bytes) -> AnyBody:
    if len(body) > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is {len(body)} bytes, and the limit is {MAX_BODY_BYTES}")
    try:
        return model.model_validate_json(body or b"{}")
    except ValidationError as error:
        raise bad_request(error) from None


def parse_query(model: type[AnyBody], parameters: Mapping[str, list[str]]) -> AnyBody:
    try:
        return model.model_validate({name: ",".join(values) for name, values in parameters.items()})
    except ValidationError as error:
        raise bad_request(error) from None


def bad_request(error: ValidationError) -> ApiError:
    """Return the 400 for a validation error. It names the fields but never their values, which may be secrets."""
    problems = [
        f"{'.'.join(map(str, problem['loc']))[:100] or 'body'}: {problem['msg'].removeprefix('Value error, ')}"
        for problem in error.errors()[:5]
    ]
    return ApiError(400, "; ".join(problems))
