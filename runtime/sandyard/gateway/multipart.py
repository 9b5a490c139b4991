"""Reads a multipart form as a stream, and refuses one that is malformed."""

from collections.abc import AsyncIterator

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from sandyard.gateway.errors import invalid
from sandyard.guest.protocol import CHUNK


async def parts_of(request: web.Request) -> AsyncIterator[BodyPartReader]:
    """Yield each part of a request's form. Read one to its end before asking for the next."""
    try:
        async for part in await request.multipart():
            if not isinstance(part, BodyPartReader):
                raise invalid("a part of the form is itself a form")
            yield part
    except (ValueError, AssertionError, KeyError, HttpProcessingError) as error:
        raise invalid("the multipart body is malformed") from error


async def chunks_of(part: BodyPartReader) -> AsyncIterator[bytes]:
    try:
        while not part.at_eof():
            yield await part.read_chunk(CHUNK)
    except ValueError as error:
        raise invalid("the multipart body is malformed") from error
