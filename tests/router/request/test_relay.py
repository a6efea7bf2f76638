"""A client that lags while the attempt that writes to it is given up."""

import asyncio

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from kvferry.router.api.routes import PLAIN
from kvferry.router.request.relay import Relay

PIECE = b"a" * (1 << 20)


async def test_a_write_that_is_given_up_does_not_cancel_the_next():
    pieces, is_stalled = [], asyncio.Event()

    async def write_until_stalled(relay):
        while True:
            pieces.append(PIECE)
            writing = asyncio.create_task(relay._write(PIECE))
            await asyncio.sleep(0)
            if not writing.done():
                return writing
            writing.result()

    async def serve(request):
        relay = Relay(request, PLAIN, None)
        await relay.stream.prepare(request)
        try:
            (await write_until_stalled(relay)).cancel()  # As a move or an engine's death does.
            writing = await write_until_stalled(relay)
        finally:
            is_stalled.set()
        await writing
        await relay.end_with(b"end")
        return relay.stream

    app = web.Application()
    app.router.add_get("/", serve)
    async with (
        TestServer(app) as server,
        aiohttp.ClientSession() as session,
        session.get(server.make_url("/")) as response,
    ):
        await is_stalled.wait()
        assert await response.read() == b"".join(pieces) + b"end"
