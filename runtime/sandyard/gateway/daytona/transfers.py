"""Handlers that upload and download files, several at a time, as multipart forms."""

import json
import re
import secrets
from urllib.parse import quote

from aiohttp import BodyPartReader, hdrs, web
from pydantic import Field

from sandyard.gateway.daytona.call import Call, Path
from sandyard.gateway.daytona.errors import about_file, error_body
from sandyard.gateway.daytona.files import AtPath
from sandyard.gateway.errors import RefusalError, invalid
from sandyard.gateway.multipart import chunks_of, parts_of
from sandyard.gateway.operations import files
from sandyard.guest import protocol
from sandyard.guest.protocol import AgentError
from sandyard.spec.base import UserInput

MAX_DOWNLOADS = 10_000
MAX_WAITING_PATHS = 10_000  # the Python SDK sends all of an upload's paths before its first file
# aiohttp's own parser gives up on a header whose file name has a semicolon.
_FIELD = re.compile(r'form-data; *name="files\[([0-9]{1,9})\]\.(path|file)"')


class _Download(UserInput):
    paths: list[Path] = Field(min_length=1, max_length=MAX_DOWNLOADS)


async def upload(call: Call) -> web.StreamResponse:
    """Write each file of a form to the path in the field before it. An error says how many were written."""
    paths: dict[str, str] = {}
    written = 0
    try:
        async for part in parts_of(call.request):
            if not (field := _FIELD.match(part.headers.get(hdrs.CONTENT_DISPOSITION, ""))):
                raise invalid("each field must be named files[N].path or files[N].file")
            if field[2] == "path":
                if len(paths) == MAX_WAITING_PATHS:
                    raise invalid(f"an upload may have at most {MAX_WAITING_PATHS} files")
                paths[field[1]] = await _path_in(part)
            elif field[1] in paths:
                await files.write(call.admitted, protocol.WriteFile(paths.pop(field[1]), call.user), chunks_of(part))
                written += 1
            else:
                raise invalid(f"files[{field[1]}].file must come after its path")
        if paths:
            raise invalid("the upload has a path without a file")
    except (AgentError, RefusalError) as error:
        if written:
            error.args = (f"{error}; only the first {written} of the files were written",)
        raise
    return web.json_response({})


async def _path_in(part: BodyPartReader) -> str:
    path = b""
    async for chunk in chunks_of(part):
        if len(path := path + chunk) > 4 * files.MAX_PATH:
            break
    try:
        return files.checked_path(path.decode())
    except UnicodeDecodeError:
        raise invalid("a path must be UTF-8") from None


async def download_one(call: Call) -> web.StreamResponse:
    request = protocol.ReadFile(call.query(AtPath).path, call.user)
    response = web.StreamResponse(headers={hdrs.CONTENT_TYPE: "application/octet-stream"})
    return await files.download(call.admitted, request, response)


async def download(call: Call) -> web.StreamResponse:
    """Stream a form with one part for each path: its content, or why it cannot be read."""
    body, boundary = await call.body(_Download), secrets.token_hex(16)
    response = await call.begin({hdrs.CONTENT_TYPE: f"multipart/form-data; boundary={boundary}"})
    for path in body.paths:
        is_open = False
        try:
            async with files.reading(call.admitted, protocol.ReadFile(path, call.user)) as chunks:
                is_open = True
                await response.write(_part_head(boundary, "file", path, "application/octet-stream"))
                async for chunk in chunks:
                    await response.write(chunk)
        except AgentError as error:
            if is_open:
                raise
            why = json.dumps(error_body(RefusalError.of(about_file(error))))
            await response.write(_part_head(boundary, "error", path, "application/json") + why.encode())
        await response.write(b"\r\n")
    await response.write_eof(f"--{boundary}--\r\n".encode())
    return response


def _part_head(boundary: str, name: str, path: str, content_type: str) -> bytes:
    plain = re.sub(r'[^ -~]|["\\]', "_", path)
    disposition = f'form-data; name="{name}"; filename="{plain}"; filename*=utf-8\'\'{quote(path, safe="")}'
    return f"--{boundary}\r\nContent-Disposition: {disposition}\r\nContent-Type: {content_type}\r\n\r\n".encode()
