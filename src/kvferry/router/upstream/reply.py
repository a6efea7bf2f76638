"""A request to an engine, and its reply. Every way in which that can fail is an UpstreamError."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from aiohttp import web

from kvferry.router.api import sse
from kvferry.router.api.endpoints import Api, Opening
from kvferry.router.api.errors import (
    BUSY_STATUSES,
    EngineAborted,
    EngineBusy,
    ErrorReply,
    UpstreamError,
)
from kvferry.router.api.usage import UsageCounts
from kvferry.router.upstream.connections import Connection
from kvferry.router.upstream.tap import Outlet, Tap

_STREAM_END_S = 0.1
_MAX_HELD_BYTES = 256 << 20
_LOGGED_BYTES = 600
_REPLY_HEADERS = {
    name.lower(): name
    for name in (
        *("Content-Type", "Retry-After", "WWW-Authenticate", "X-Request-Id"),
        "endpoint-load-metrics",  # vLLM's, for a client that has asked for it.
    )
}
_NOT_IMPLEMENTED = 501  # What vLLM answers if its model cannot serve a route.


@dataclass(frozen=True)
class UpstreamRequest:
    """What the prefill and decode requests for one client request share: all but the body."""

    method: str
    path: str
    headers: Mapping[str, str]
    api: Api
    new_reply: "Callable[[Connection, Api], UpstreamReply] | None" = None
    is_open: bool = False  # Its reply will end its body.


class UpstreamReply:
    """An engine's answer or refusal, read just far enough to know which it is."""

    def __init__(self, connection: Connection, api: Api) -> None:
        self._connection, self._api, self._read = connection, api, connection.read
        self._set_head(connection.status, connection.headers)
        self.head = b""  # The whole body, or a stream's first events.
        self._splitter = sse.EventSplitter(_MAX_HELD_BYTES)
        self._counts: UsageCounts | None = None
        self._has_finish = False
        self.outlet: Outlet | None = None  # For the tokens that come while a read waits.

    def _set_head(self, status: int, given: Mapping[str, str]) -> None:
        self.status = status
        self.headers = {name: given[key] for key, name in _REPLY_HEADERS.items() if key in given}
        is_events = given.get("content-type", "").startswith("text/event-stream")
        self.streamed = self.status == 200 and is_events
        self.refused = 400 <= self.status < 500 or self.status == _NOT_IMPLEMENTED

    def check_whole(self) -> None:
        """For an unstreamed reply that is about to be given to the client."""
        if not self.refused and not self._api.is_whole(self.head):
            raise UpstreamError(f"its reply is not a whole answer: {self.head[:_LOGGED_BYTES]!r}")

    def to_response(self) -> web.Response:
        """For a reply that is not streamed."""
        return web.Response(status=self.status, body=self.head, headers=self.headers)

    def correct_usage(self, prefill_usage: bytes, overlapped: bool) -> None:
        """Make this reply, and all that is yet to be read of it, count as one engine would."""
        paths = self._api.counted_by_prefill(self.streamed)
        paths += (self._api.cached_tokens,) if overlapped else ()
        if counts := UsageCounts.from_usage(prefill_usage, paths):
            self._counts, self.head = counts, counts.put_into(self.head)

    async def read_head(self) -> None:
        head = bytearray()
        if self.streamed:
            opening: Opening = "undecided"
            while opening == "undecided":
                more = await self.read_events()
                _hold(head, more)
                opening = self._classify_opening(more)
            self.refused = opening == "refusal"
        else:
            while more := await self._read():
                _hold(head, more)
        self.head = bytes(head)
        if self.streamed and self.refused:  # SGLang raises 2 s later.
            self._connection.close_after_reply()
        self._check_head()

    def _classify_opening(self, events: bytes) -> Opening:
        return self._api.classify_opening(events)

    def _check_head(self) -> None:
        if self.status in BUSY_STATUSES:
            raise EngineBusy(self.status, self.headers.get("Retry-After", ""))
        if self.status != 200 and not self.refused:
            kind = ErrorReply if self.status == 500 else UpstreamError
            raise kind(f"it answered {self.status}: {self.head[:_LOGGED_BYTES]!r}")
        if not self.streamed and not self.refused and self._api.is_aborted(self.head):
            raise self._api.abort_error(self.head)

    async def read_events(self) -> bytes:
        """The next whole events. Where a stream has a last event, its bare end is a failure."""
        if whole := await self._read_whole_events():
            self._check_events(whole)
            return self._counts.put_into(whole) if self._counts else whole
        if self._api.has_last_event:
            raise UpstreamError("its stream ended early")
        return b""

    async def _read_whole_events(self) -> bytes:
        while data := await self._read(self._offer_tap):
            if whole := self._splitter.feed(data):
                return whole
        return b""

    def _check_events(self, events: bytes) -> None:
        api = self._api
        if api.is_aborted(events):
            raise api.abort_error(events)
        self._has_finish = self._has_finish or api.has_finish(events) or api.has_error(events)
        if not self._has_finish and api.ends_stream(events):
            # vLLM sends no event for an abort that comes before the first token.
            raise EngineAborted("its stream ended with no finish reason")

    async def read_end(self) -> None:
        """HTTP's own end comes last, and only a connection that has seen it can be used again."""
        if self._connection.is_complete:
            return
        with suppress(UpstreamError, TimeoutError):
            async with asyncio.timeout(_STREAM_END_S):
                await self._read()

    def reclaim(self) -> None:
        """When it returns, the pump has stopped writing to the client, until the next token."""
        self._connection.reclaim()

    def _offer_tap(self) -> Tap | None:
        if self.outlet is None or self._splitter.holds_back:
            return None
        marks = self._api.notable + ((self._counts.mark,) if self._counts else ())
        return self._new_tap(self.outlet, marks)

    def _new_tap(self, outlet: Outlet, marks: tuple[bytes, ...]) -> Tap | None:
        return Tap(outlet, marks)


def _hold(held: bytearray, more: bytes) -> None:
    held += more
    if len(held) > _MAX_HELD_BYTES:
        raise UpstreamError(f"its reply is longer than {_MAX_HELD_BYTES} bytes")
