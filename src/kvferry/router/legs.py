"""HTTP to the engines. Every way in which an engine can fail comes out as LegFailed."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import aiohttp

from kvferry.router import events
from kvferry.router.dialects import Dialect, Opening
from kvferry.router.errors import LegDropped, LegFailed
from kvferry.router.pool import Engine
from kvferry.router.usage import Counts

_CONNECT_TIMEOUT_S = 5.0
# Well under the 5 s after which uvicorn closes an idle connection, perhaps as we write to it.
_KEEP_ALIVE_S = 2.0
_STREAM_END_S = 0.1
_MAX_HELD_BYTES = 256 << 20
_LOGGED_BYTES = 300
_ABORTED = "it aborted the request"
_REPLY_HEADERS = ("Content-Type", "Retry-After", "WWW-Authenticate", "X-Request-Id")


@dataclass(frozen=True)
class Call:
    """What all legs of a request share."""

    method: str
    path: str
    headers: Mapping[str, str]
    dialect: Dialect


def open_session() -> aiohttp.ClientSession:
    # A cap on connections would queue requests behind long streams, and a generation may take any
    # time. Engines do their own queueing; the probes notice one that has gone silent.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept-Encoding", "User-Agent"),
    )


class Reply:
    """An engine's answer or refusal, read just far enough to know which it is."""

    def __init__(self, response: aiohttp.ClientResponse, dialect: Dialect) -> None:
        self._dialect = dialect
        self.status = response.status
        self.headers = {
            name: response.headers[name] for name in _REPLY_HEADERS if name in response.headers
        }
        self.streamed = self.status == 200 and response.content_type == "text/event-stream"
        self.refused = 400 <= self.status < 500
        self.head = b""  # The whole body, or a stream's first events.
        self._content = response.content
        self._splitter = events.Splitter(_MAX_HELD_BYTES)
        self._counts: Counts | None = None

    def correct_usage(self, prefill_usage: bytes) -> None:
        """Make this reply, and all that is yet to be read of it, count as one engine would."""
        paths = self._dialect.counted_by_prefill(self.streamed)
        if counts := Counts.from_usage(prefill_usage, paths):
            self._counts, self.head = counts, counts.put_into(self.head)

    async def read_head(self) -> None:
        head = bytearray()
        if self.streamed:
            opening: Opening = "undecided"
            while opening == "undecided":
                more = await self.read_events()
                _hold(head, more)
                opening = self._dialect.judge_opening(more)
            self.refused = opening == "refusal"
        else:
            while more := await self._read():
                _hold(head, more)
        self.head = bytes(head)
        if self.status != 200 and not self.refused:
            raise LegFailed(f"it answered {self.status}: {self.head[:_LOGGED_BYTES]!r}")
        if not self.streamed and not self.refused and self._dialect.is_aborted(self.head):
            raise LegFailed(_ABORTED)

    async def read_events(self) -> bytes:
        """The next whole events. Where a stream has a last event, its bare end is a failure."""
        while data := await self._read():
            if whole := self._splitter.feed(data):
                if self._dialect.is_aborted(whole):
                    raise LegFailed(_ABORTED)
                return self._counts.put_into(whole) if self._counts else whole
        if self._dialect.has_last_event:
            raise LegFailed("its stream ended early")
        return b""

    async def read_end(self) -> None:
        """HTTP's own end comes last, and only a connection that has seen it can be used again."""
        with suppress(LegFailed, TimeoutError):
            async with asyncio.timeout(_STREAM_END_S):
                await self._read()

    async def _read(self) -> bytes:
        try:
            return await self._content.readany()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise LegFailed(f"its reply was cut: {error!r}") from None


@asynccontextmanager
async def open_leg(
    session: aiohttp.ClientSession, engine: Engine, call: Call, body: bytes | None, cost: float
) -> AsyncIterator[Reply]:
    """Leaving the block early closes the connection, which makes the engine drop the request."""
    try:
        async with engine.leg(cost), await _send(session, engine, call, body) as response:
            reply = Reply(response, call.dialect)
            await reply.read_head()
            yield reply
    except TimeoutError:
        raise LegFailed("the router gave up waiting for it") from None


async def _send(
    session: aiohttp.ClientSession, engine: Engine, call: Call, body: bytes | None
) -> aiohttp.ClientResponse:
    url = engine.url + call.path
    try:
        return await session.request(
            call.method, url, data=body, headers=call.headers, allow_redirects=False
        )
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        engine.mark_down(str(error))
        raise LegFailed("it cannot be reached") from None
    except (aiohttp.ClientConnectionError, OSError) as error:
        raise LegDropped(f"it closed the connection: {error!r}") from None
    except aiohttp.ClientError as error:
        # The error's repr would show the request's headers, and so the client's key.
        raise LegFailed(f"its reply is not HTTP: {error}") from None


def _hold(held: bytearray, more: bytes) -> None:
    held += more
    if len(held) > _MAX_HELD_BYTES:
        raise LegFailed(f"its reply is longer than {_MAX_HELD_BYTES} bytes")
