"""The thread that relays tokens with no Python at all. Its loop is in `native/pump.c`."""

import asyncio
import os
import resource
import select
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from kvferry.router._native import lend, pump, reclaim

MAX_LOAN_S = 5.0  # A stream comes back with its next token after this, so that metrics see it.

_NOTICE_BYTES = 4096
# Each loan holds a descriptor. Clients may have half of them, and their engines a third.
_FILE_SHARE = 1 / 8


class Pumped(NamedTuple):
    """What became of a stream while it was lent."""

    relayed: bytes  # The engine's chunks whose events went to the client.
    written_s: bytes  # The monotonic time of each write, as C doubles.
    unsent: bytes  # The end of the last write, for which the client's socket had no room.
    unread: bytes  # What came next from the engine, and is more than tokens.


class Pump:
    """It belongs to one event loop. Its thread starts with the first loan."""

    def __init__(self) -> None:
        self._on_stopped: dict[int, Callable[[], None]] = {}
        self._running: ExitStack | None = None

    def lend(
        self,
        engine: int,
        client: int,
        marks: tuple[bytes, ...],
        has_journal: bool,
        on_stopped: Callable[[], None],
    ) -> bool:
        """`on_stopped` must reclaim it. False if the host lacks descriptors, memory or threads."""
        try:
            self._running = self._running or self._start()
            if len(self._on_stopped) >= self._max_loans:
                return False
            lend(self._epoll.fileno(), engine, client, marks, has_journal, MAX_LOAN_S)
        except (OSError, MemoryError, RuntimeError):
            return False
        self._on_stopped[engine] = on_stopped
        return True

    def reclaim(self, engine: int) -> Pumped:
        del self._on_stopped[engine]
        return Pumped(*reclaim(engine))

    def close(self) -> None:
        for on_stopped in list(self._on_stopped.values()):
            on_stopped()
        if self._running is not None:
            self._running.close()
            self._running = None

    def _start(self) -> ExitStack:
        self._max_loans = int(_FILE_SHARE * resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        with ExitStack() as opened:
            self._epoll, loop = opened.enter_context(select.epoll()), asyncio.get_running_loop()
            reading, writing = os.pipe()
            opened.callback(os.close, writing)
            notices = opened.enter_context(open(reading, "rb", buffering=0))
            arguments = self._epoll.fileno(), writing
            thread = threading.Thread(target=pump, args=arguments, name="pump", daemon=True)
            thread.start()
            opened.callback(thread.join)
            opened.callback(notices.close)  # That ends the thread.
            loop.add_reader(reading, self._on_notices, reading)
            opened.callback(loop.remove_reader, reading)
            return opened.pop_all()

    def _on_notices(self, notices: int) -> None:
        """One that is late may end the next loan of that descriptor early, which does no harm."""
        for engine in memoryview(os.read(notices, _NOTICE_BYTES)).cast("i"):
            if on_stopped := self._on_stopped.get(engine):
                on_stopped()
