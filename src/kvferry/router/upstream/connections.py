"""Kept HTTP/1.1 connections to the engines, on httptools' parser.

A general client costs a task switch for each request body and each streamed event, which doubles
the router's time to first token under load. Here a request is one write, and a `Tap` can take a
stream's tokens.
"""

import asyncio
import functools
import ssl
from collections.abc import Callable, Mapping
from typing import cast
from urllib.parse import urlsplit

import httptools

from kvferry.router.api.body import Payload, payload_bytes, payload_parts
from kvferry.router.api.errors import ConnectionDropped, UpstreamError
from kvferry.router.api.large_body import LARGE_BYTES
from kvferry.router.upstream.pump import Pump
from kvferry.router.upstream.tap import Tap
from kvferry.router.upstream.timeout import stall_tolerant_timeout

_CONNECT_TIMEOUT_S = 5.0
# Well under the 5 s after which uvicorn closes an idle connection, perhaps as we write to it.
_KEEP_ALIVE_S = 2.0
_MAX_HEAD_BYTES = 1 << 16
_MAX_UNREAD_BYTES = 1 << 17
_WRITE_BYTES = 1 << 18

_tls = functools.cache(ssl.create_default_context)


class Connection(asyncio.Protocol):
    """A connection to an engine, for one request at a time. Every failure is an UpstreamError."""

    def __init__(self, url: str, pump: Pump) -> None:
        self.url, self._pump = url, pump
        self.parts = urlsplit(url)
        self.expiry: asyncio.TimerHandle | None = None
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[None] | None = None
        self._failure: Exception | None = None
        self._tap: Tap | None = None
        self._is_writing = self._is_paused = self._is_last_reply = False
        self._reset()

    def _reset(self) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self._unread: list[bytes] = []
        self._unread_bytes = self._head_bytes = 0
        self._complete = self._keep = self._is_between_chunks = self._was_tapped = False

    @property
    def reusable(self) -> bool:
        is_idle = self._keep and not (self._unread or self._is_writing)
        return is_idle and self._failure is None and not self._is_last_reply

    @property
    def is_complete(self) -> bool:
        return self._complete

    async def ask(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: Payload,
        is_open: bool = False,
    ) -> None:
        """Send a request, and wait for its status. An open body goes on until `end_body`."""
        self._reset()
        lines = [f"{method} {self.parts.path}{path} HTTP/1.1", f"host: {self.parts.netloc}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        if is_open:
            lines += ["transfer-encoding: chunked", "", f"{payload_bytes(body):x}", ""]
            body = [*payload_parts(body), b"\r\n"]
        else:
            lines += [f"content-length: {payload_bytes(body)}", "", ""]
        head = "\r\n".join(lines).encode(errors="surrogateescape")
        if payload_bytes(body) <= LARGE_BYTES:
            self._transport.writelines([head, *payload_parts(body)])
        else:
            await self._write_parts([head, *payload_parts(body)])
        self._is_writing |= is_open
        while not self.status:
            await self._wait()

    def end_body(self, rest: bytes) -> None:
        if not self._transport.is_closing():  # uvloop would raise. The next read says why it is.
            self._transport.write((rest and b"%x\r\n%b\r\n" % (len(rest), rest)) + b"0\r\n\r\n")
            self._is_writing = False

    @property
    def _reads_no_more(self) -> bool:
        """A replay's stream begins while its journal is still being sent."""
        return self._complete or self.status not in (0, 200)

    async def _write_parts(self, parts: list[bytes | memoryview]) -> None:
        self._is_writing = True
        for part in [memoryview(one) for one in parts]:
            for at in range(0, len(part), _WRITE_BYTES):
                await asyncio.sleep(0)
                while (self._is_paused or self._transport.is_closing()) and not self._reads_no_more:
                    await self._wait()
                if self._reads_no_more:  # It has refused the request without reading all of it.
                    return
                self._transport.write(part[at : at + _WRITE_BYTES])
        self._is_writing = False

    async def read(self, new_tap: Callable[[], Tap | None] = lambda: None) -> bytes:
        """What has arrived of the body and no tap has taken, or at its end nothing."""
        while not self._unread and not self._complete:
            # The parser need not see whole chunks, since they leave it as it was.
            self._tap = tap = new_tap() if self._is_between_chunks else None
            # A stream that was not all tokens has to show some first, since each loan has a cost.
            if tap is not None and not self._was_tapped:
                self._was_tapped = True
                tap.lend(self._pump, self._transport, self.reclaim)
            try:
                await self._wait()
            finally:
                self.remove_tap()
        if self._unread_bytes > _MAX_UNREAD_BYTES and self._failure is None:
            self._transport.resume_reading()
        data, self._unread, self._unread_bytes = b"".join(self._unread), [], 0
        return data

    def remove_tap(self) -> None:
        """When it returns, all that the tap has taken is on record."""
        self.reclaim()
        self._tap = None

    def reclaim(self) -> None:
        if self._tap is not None and (unread := self._tap.reclaim()):
            self._parse(unread)

    def close_after_reply(self) -> None:
        """uvicorn closes it when the application raises, even if it has a new request by then."""
        self._is_last_reply = True

    def close(self) -> None:
        self.remove_tap()
        self._transport.abort()

    async def _wait(self) -> None:
        if self._failure is not None:
            raise self._failure
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _fail(self, failure: Exception) -> None:
        self._failure = self._failure or failure
        self.close()
        self._wake()

    # Called by the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        self._wake()

    def data_received(self, data: bytes) -> None:
        # A waiter that is done has been woken or cancelled, and its task has yet to run.
        tap = self._tap if self._waiter and not self._waiter.done() else None
        try:
            is_taken = tap is not None and tap.take(data)
        except Exception as error:
            self._fail(error)
            return
        if tap is not None and is_taken:
            tap.lend(self._pump, self._transport, self.reclaim)
        else:
            self._parse(data)

    def _parse(self, data: bytes) -> None:
        self._is_between_chunks = False
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(UpstreamError(f"its reply is not HTTP: {error}"))
            return
        if not self.status:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self._fail(UpstreamError(f"its headers are longer than {_MAX_HEAD_BYTES} bytes"))
            return
        self._is_between_chunks &= data.endswith(b"\n")  # Else the next one's size has begun.
        if self._unread_bytes > _MAX_UNREAD_BYTES:
            self._transport.pause_reading()
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        how = repr(error) if error else "with no error"
        if not self.status:
            self._fail(ConnectionDropped(f"it closed the connection: {how}"))
            return
        if error is None and self.headers.keys().isdisjoint(
            ("content-length", "transfer-encoding")
        ):
            self._complete = True  # Such a body ends with its connection.
        self._fail(UpstreamError(f"its reply was cut: {how}"))

    # Called by the parser. An exception here makes it fail.

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("a reply that was not asked for")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode(errors="replace")

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()
        if self.status == 500:
            self.close_after_reply()

    def on_chunk_header(self) -> None:
        self._is_between_chunks = False

    def on_chunk_complete(self) -> None:
        self._is_between_chunks = True

    def on_body(self, data: bytes) -> None:
        self._unread.append(data)
        self._unread_bytes += len(data)

    def on_message_complete(self) -> None:
        self._complete, self._keep = True, self._parser.should_keep_alive()


class Connections:
    """The pool of connections. It has no cap, which would queue requests behind long streams."""

    def __init__(self) -> None:
        self._idle: dict[str, list[Connection]] = {}
        self._pump = Pump()

    async def take(self, url: str) -> Connection:
        """Raises OSError if the engine cannot be reached."""
        while idle := self._idle.get(url):
            self._forget(connection := idle[-1])
            if connection.reusable:
                return connection
        connection = Connection(url, self._pump)
        parts, secure = connection.parts, connection.parts.scheme == "https"
        async with stall_tolerant_timeout(_CONNECT_TIMEOUT_S):
            await asyncio.get_running_loop().create_connection(
                lambda: connection,
                str(parts.hostname),
                parts.port or (443 if secure else 80),
                ssl=_tls() if secure else None,
            )
        return connection

    def give_back(self, connection: Connection) -> None:
        """One whose reply was not read to its end is closed, which makes the engine drop it."""
        if not connection.reusable:
            connection.close()
            return
        self._idle.setdefault(connection.url, []).append(connection)
        loop = asyncio.get_running_loop()
        connection.expiry = loop.call_later(_KEEP_ALIVE_S, self._retire, connection)

    def close(self) -> None:
        self._pump.close()
        for connection in [one for idle in self._idle.values() for one in idle]:
            self._retire(connection)

    def _retire(self, connection: Connection) -> None:
        self._forget(connection)
        connection.close()

    def _forget(self, connection: Connection) -> None:
        if connection.expiry is not None:
            connection.expiry.cancel()
        self._idle[connection.url].remove(connection)
        if not self._idle[connection.url]:
            del self._idle[connection.url]
