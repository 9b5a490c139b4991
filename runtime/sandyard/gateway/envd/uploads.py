"""Parses an upload's body into files. The body is a multipart form, or one file's bytes, which may be gzipped."""

import re
import zlib
from collections.abc import AsyncIterator

from aiohttp import BodyPartReader, hdrs, web

from sandyard.gateway.errors import invalid, unsupported
from sandyard.gateway.multipart import chunks_of, parts_of
from sandyard.guest.protocol import CHUNK

Upload = tuple[str, AsyncIterator[bytes]]

GZIP_FORMAT = 16 + zlib.MAX_WBITS
_FILENAME = re.compile(r';\s*filename="((?:[^"\\]|\\.)*)"', re.IGNORECASE)
_FILENAME_ESCAPE = re.compile(r'\\([\\"])')
_FORM_ESCAPE = re.compile(r"%(22|0A|0D|09)")


async def uploads(request: web.Request) -> AsyncIterator[Upload]:
    """Yield each file's path and content. Read the content to its end before asking for the next file."""
    path = request.query.get("path")
    encoding = request.headers.get(hdrs.CONTENT_ENCODING, "identity").lower()
    if encoding not in ("identity", "gzip"):
        raise unsupported(f"the encoding {encoding[:40]!r}", "use gzip, or none")
    if request.content_type == "multipart/form-data":
        if encoding == "gzip":
            raise unsupported("a gzipped multipart upload", "send application/octet-stream")
        async for upload in _parts(request, path):
            yield upload
    elif request.content_type != "application/octet-stream":
        raise invalid("an upload must be multipart/form-data or application/octet-stream")
    elif not path:
        raise invalid("the query must give a path")
    else:
        chunks = request.content.iter_chunked(CHUNK)
        yield path, _gunzip(chunks) if encoding == "gzip" else chunks


async def _parts(request: web.Request, path: str | None) -> AsyncIterator[Upload]:
    count = 0
    async for part in parts_of(request):
        if not (name := path or _filename(part)):
            raise invalid("each part must be one file with a filename")
        count += 1
        if path and count > 1:
            raise invalid("an upload holds one file if the query gives a path")
        yield name, chunks_of(part)
    if not count:
        raise invalid("the upload holds no file")


def _filename(part: BodyPartReader) -> str | None:
    """Return a part's file name, with the leading slash that aiohttp's own parser drops."""
    match = _FILENAME.search(part.headers.get(hdrs.CONTENT_DISPOSITION, ""))
    if not match:
        return part.filename
    # Forms write a quote as %22, but leave a percent sign as it is. Either reading could overwrite the wrong file.
    if escape := _FORM_ESCAPE.search(match[1]):
        raise invalid(
            f"in a form upload, {escape[0]} in {match[1][:200]!r} could also mean {chr(int(escape[1], 16))!r}: "
            "write this file with files.write, or pass use_octet_stream=True"
        )
    return _FILENAME_ESCAPE.sub(r"\1", match[1])


async def _gunzip(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Decompress a stream in chunks of bounded size, however well it was compressed."""
    inflater = zlib.decompressobj(GZIP_FORMAT)
    try:
        async for pending in chunks:
            while True:
                if inflater.eof and pending:
                    inflater = zlib.decompressobj(GZIP_FORMAT)
                plain = inflater.decompress(pending, CHUNK)
                pending = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                if not plain and not pending:
                    break
                yield plain
    except zlib.error as error:
        raise invalid(f"the body is not valid gzip: {error}") from error
    if not inflater.eof:
        raise invalid("the gzip body is cut short")
