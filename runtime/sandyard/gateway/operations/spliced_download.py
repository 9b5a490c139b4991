"""Sends the rest of a large download from the agent's socket to the client's, without copying it into the gateway."""

from contextlib import closing

from aiohttp import hdrs, web

from sandyard.gateway.agent import AgentCall
from sandyard.guest import protocol
from sandyard.splicing import Splicer


async def splice_data(call: AgentCall, request: web.Request, response: web.StreamResponse) -> int:
    """Send the call's next DATA frames as chunks of a response that has begun, and return how many bytes they held.

    Nothing is sent if the response is compressed or not chunked, or while the client has yet to take earlier chunks.
    """
    transport = request.transport
    is_plain = response.headers.get(hdrs.TRANSFER_ENCODING) == "chunked" and not response.compression
    if not (is_plain and transport) or transport.is_closing() or transport.get_write_buffer_size():
        return 0
    sent = 0
    with closing(Splicer(call.socket.fileno(), transport.get_extra_info("socket").fileno())) as splicer:
        # An empty chunk would end the response, so an empty frame is left to the caller.
        while (header := await call.peek())[0] == protocol.DATA and (length := header[1]):
            await splicer.send(b"%x\r\n" % length)
            await call.splice(splicer)
            await splicer.send(b"\r\n")
            sent += length
    return sent
