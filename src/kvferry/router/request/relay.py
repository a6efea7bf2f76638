"""The client's end of a stream, which may outlive the attempt that began it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import takewhile
from typing import cast

from aiohttp import HttpVersion10, web
from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import StreamWriter

from kvferry.router.api import sse
from kvferry.router.api.endpoints import Api
from kvferry.router.api.errors import ApiError, EngineRefusal, UpstreamError
from kvferry.router.api.usage import StreamCounts
from kvferry.router.request.resume import BaseResumer
from kvferry.router.upstream.reply import UpstreamReply
from kvferry.router.upstream.tap import Outlet

_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_EVENTS = "text/event-stream; charset=utf-8"
_COMMENT = b": keep-alive\n\n"
_MAX_UNSENT_BYTES = 64 << 10


class _Stream(web.StreamResponse):
    # The headers go out with the first events, which are at hand, and so spare them a write.
    # An aiohttp that lacks this name only makes that write.
    _send_headers_immediately = False

    async def prepare(self, request: web.BaseRequest) -> AbstractStreamWriter | None:
        if request.version == HttpVersion10:  # It has no chunks, so only a close ends the stream.
            self.force_close()
        self._writer = cast(StreamWriter, request.writer)
        return await super().prepare(request)

    async def write(self, data: bytes | bytearray | memoryview) -> None:
        """It may be cancelled while the client lags, as by a move or by an engine's death."""
        writer = self._writer
        await writer.write(data, drain=False)
        if writer.transport and writer.transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
            # All writes to a connection wait on one future, which must not be cancelled with this.
            await asyncio.shield(writer.drain())


class KeepAlive:
    """Writes a comment whenever a stream has been idle, from before any engine has the request.

    The first comment takes the status 200 with it. Retries go on as if nothing had been sent.
    """

    def __init__(self, request: web.Request, interval_s: float) -> None:
        self.stream: web.StreamResponse = _Stream(headers=_HEADERS)
        self.has_events = False
        self.replies: set[UpstreamReply] = set()  # Those that are being relayed.
        self._request, self._interval_s = request, interval_s
        self._written_s = time.monotonic()

    async def during(self, answer: Awaitable[web.StreamResponse]) -> web.StreamResponse:
        """The result of `answer`. An error that comes after a comment is raised for the stream."""
        self._task = asyncio.create_task(self._keep_writing())
        try:
            response = await answer
            if self.stream.prepared and isinstance(response, web.Response):
                assert isinstance(response.body, bytes)
                status = 502 if response.status == 200 else response.status
                raise EngineRefusal(status, response.body if status == response.status else b"")
            return response
        except ApiError as error:
            error.stream = self.stream if self.stream.prepared else None
            raise
        finally:
            self.stop()

    def stop(self) -> None:
        self._task.cancel()

    def watching(self, on_output: Callable[[float], None]) -> Callable[[float], None]:
        def on_written(now_s: float) -> None:
            self._written_s = max(self._written_s, now_s)
            on_output(now_s)

        return on_written

    async def _keep_writing(self) -> None:
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(self._written_s + self._interval_s - time.monotonic())
                # Only then are the pump's writes known, and none of them is half done.
                for reply in self.replies:
                    reply.reclaim()
                if (now_s := time.monotonic()) >= self._written_s + self._interval_s:
                    self._written_s = now_s
                    await self._write_comment()

    async def _write_comment(self) -> None:
        if not self.stream.prepared:
            self.stream.headers["Content-Type"] = _EVENTS
            await self.stream.prepare(self._request)
        await self.stream.write(_COMMENT)


class Relay:
    """Writes the events of one or more engines' streams to one client."""

    def __init__(
        self,
        request: web.Request,
        api: Api,
        resumer: BaseResumer | None,
        keep_alive: KeepAlive | None = None,
    ) -> None:
        self.stream = keep_alive.stream if keep_alive else _Stream(headers=_HEADERS)
        self.ended = False
        self.counts = StreamCounts()
        self.request, self.api, self._resumer, self.keep_alive = request, api, resumer, keep_alive

    @property
    def has_events(self) -> bool:
        return self.keep_alive.has_events if self.keep_alive else self.stream.prepared

    async def forward(
        self,
        reply: UpstreamReply,
        on_output: Callable[[float], None],
        on_end: Callable[[bool], None],
    ) -> None:
        """Pass an engine's events on. Before the last, `on_end` hears whether none was an error."""
        api, data, succeeded = self.api, reply.head, True
        if (keep_alive := self.keep_alive) is not None:
            keep_alive.has_events, on_output = True, keep_alive.watching(on_output)
            keep_alive.replies.add(reply)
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
        finally:
            if keep_alive is not None:
                keep_alive.replies.discard(reply)
        await reply.read_end()

    async def end(self, error: ApiError | None) -> None:
        """End a stream that no engine will end."""
        self.ended = True
        await self.end_with(sse.DONE if error is None else self.api.error_events(error))

    async def end_with(self, last: bytes) -> None:
        with suppress(ConnectionError):
            await self._write(last, is_last=True)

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
        if is_last and self.keep_alive is not None:
            self.keep_alive.stop()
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
        shown = data if self._resumer is None else self._resumer.filter(data)
        self.counts.add(shown)
        return shown
