"""Spares botocore the parsing of DynamoDB's replies, which takes it a millisecond for each record in them."""

import json
from typing import Any


def parse_directly(response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: object) -> None:
    """Handle botocore's `before-parse` event. A reply about items needs no conversion unless it has binary data."""
    body = response_dict["body"]
    if response_dict["status_code"] != 200 or b'"B":' in body or b'"BS":' in body:
        return
    try:
        customized_response_dict.update(json.loads(body))
    except ValueError:  # it was damaged on its way, which botocore finds by its checksum
        return
    response_dict["body"] = b"{}"
