"""The client's end of a stream, which may outlive the attempt that began it."""

import time
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile

from aiohttp import web

from kvferry.router.api import sse
from kvferry.router.api.endpoints import Api
from kvferry.router.api.errors import ApiError, UpstreamError
from kvferry.router.request.resume import BaseResumer
from kvferry.router.upstream.reply import UpstreamReply
from kvferry.router.upstream.tap import Outlet

_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class _Stream(web.StreamResponse):
    # The headers go out with the first events, which are at hand, and so spare them a write.
    # An aiohttp that lacks this name only makes that write.
    _send_headers_immediately = False


class Relay:
    """Writes the events of one or more engines' streams to one client."""

    def __init__(self, request: web.Request, api: Api, resumer: BaseResumer | None) -> None:
        self.stream: web.StreamResponse = _Stream(headers=_HEADERS)
        self.ended = False
        self.request, self.api, self._resumer = request, api, resumer

    async def forward(
        self,
        reply: UpstreamReply,
        on_output: Callable[[float], None],
        on_end: Callable[[bool], None],
    ) -> None:
        """Pass an engine's events on. Before the last, `on_end` hears whether none was an error."""
        api, data, succeeded = self.api, reply.head, True
        try:
            await self._begin(reply)
            while True:
                if api.has_error(data):
                    await self._on_error_event(data)
                    succeeded = False
                if not data or api.ends_stream(data):
                    break
                if shown := self._filter(data):
                    on_output(time.monotonic())
                    await self._write(shown)
                    reply.outlet = reply.outlet or self._outlet(on_output)
                data = await reply.read_events()
            shown = self._filter(data)
            self.ended = True
            on_end(succeeded)
            await self._write(shown, is_last=True)
        except ConnectionError:  # The client's: reading from an engine raises only UpstreamError.
            self.ended = True
            return
        await reply.read_end()

    async def end(self, error: ApiError | None) -> None:
        """End a stream that no engine will end."""
        self.ended = True
        last = sse.DONE if error is None else self.api.error_events(error)
        with suppress(ConnectionError):
            await self.stream.write_eof(last)

    async def _begin(self, reply: UpstreamReply) -> None:
        if not self.stream.prepared:
            self.stream.headers.update(reply.headers)
            await self.stream.prepare(self.request)

    def _outlet(self, on_output: Callable[[float], None]) -> Outlet | None:
        transport = self.request.transport
        if transport is None or self.stream.headers.get("Transfer-Encoding") != "chunked":
            return None
        only_records = self._resumer is None or self._resumer.only_records
        return Outlet(transport, on_output, self._filter, only_records)

    async def _write(self, data: bytes, is_last: bool = False) -> None:
        await (self.stream.write_eof(data) if is_last else self.stream.write(data))

    async def _on_error_event(self, data: bytes) -> None:
        """An engine's own fault fails the attempt, and its text is not for the client."""
        is_spliced = self._resumer is not None and self._resumer.is_spliced
        if self.api.blames_client(data) and not is_spliced:
            return
        if self._resumer is None:  # No other engine will repeat the events before the error.
            before = takewhile(lambda one: not self.api.has_error(one), sse.events(data))
            await self._write(b"".join(before))
        raise UpstreamError(f"its stream had an error: {data[-300:]!r}")

    def _filter(self, data: bytes) -> bytes:
        return data if self._resumer is None else self._resumer.filter(data)
