"""How a stream's tokens reach the client while the request's coroutine sleeps.

While that waits for its engine, a tap gets each read first. It takes only what `sift` finds to be
whole tokens, and only if the client keeps up. All else wakes the coroutine, which handles it as if
there were no tap, and then sets a new one.

A tap works inside the read callback. If it has no events to change, and neither socket has TLS, it
lends the stream to the pump, which does the same in a thread and leaves the records for later.
"""

import time
from asyncio import BaseTransport, Transport
from collections.abc import Callable
from typing import NamedTuple

from kvferry.router._native import sift
from kvferry.router.upstream.pump import Pump


class Outlet(NamedTuple):
    """The client's end of a chunked stream, whose headers have been sent."""

    transport: Transport
    on_output: Callable[[float], None]  # With the monotonic time of a write.
    filter: Callable[[bytes], bytes]  # What it raises, the coroutine's read raises.
    may_lend: bool  # The filter only records the events, and nobody needs that record at once.


class Tap:
    """Events that have one of `marks` are left to the coroutine."""

    def __init__(
        self,
        outlet: Outlet,
        marks: tuple[bytes, ...],
        on_entries: Callable[[bytes], None] | None = None,
    ) -> None:
        self._client, self._on_output, self._filter, self._may_lend = outlet
        self._marks, self._on_entries = marks, on_entries
        self._has_journal = on_entries is not None
        self._loan: tuple[Pump, Transport, int] | None = None

    def take(self, data: bytes) -> bool:
        """`data` is as it came off the socket."""
        if self._client_lags() or (sifted := sift(data, self._marks, self._has_journal)) is None:
            return False
        if shown := self._record(*sifted):
            self._client.write(b"%x\r\n%b\r\n" % (len(shown), shown))
            self._on_output(time.monotonic())
        return True

    def lend(self, pump: Pump, engine: Transport, on_stopped: Callable[[], None]) -> None:
        """`on_stopped` must call `reclaim`."""
        if not self._may_lend or engine.is_closing() or self._client_lags():
            return
        source, target = _descriptor(engine), _descriptor(self._client)
        if source is None or target is None:
            self._may_lend = False
        elif pump.lend(source, target, self._marks, self._has_journal, on_stopped):
            engine.pause_reading()
            self._loan = pump, engine, source

    def reclaim(self) -> bytes:
        """End the loan, if there is one. Returns what the pump has read and not taken."""
        if self._loan is None:
            return b""
        (pump, engine, source), self._loan = self._loan, None
        pumped = pump.reclaim(source)
        if pumped.unsent and not self._client.is_closing():
            self._client.write(pumped.unsent)
        if not engine.is_closing():
            engine.resume_reading()
        sifted = sift(pumped.relayed, (), self._has_journal)
        assert sifted is not None
        self._record(*sifted)
        for written_s in memoryview(pumped.written_s).cast("d"):
            self._on_output(written_s)
        return pumped.unread

    def _client_lags(self) -> bool:
        return self._client.is_closing() or self._client.get_write_buffer_size() > 0

    def _record(self, entries: bytes, events: bytes) -> bytes:
        if entries and self._on_entries:
            self._on_entries(entries)
        return events and self._filter(events)


def _descriptor(transport: BaseTransport) -> int | None:
    """Of a socket that carries the transport's bytes as they are."""
    socket, tls = transport.get_extra_info("socket"), transport.get_extra_info("sslcontext")
    return None if socket is None or tls is not None else int(socket.fileno())
