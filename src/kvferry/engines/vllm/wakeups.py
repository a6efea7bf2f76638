"""How a worker wakes its engine core when a transfer ends. The report itself goes with a step.

A wakeup is a datagram that holds the rank's number, sent to an abstract Unix socket. It leaves no
file and opens no port, and a rank on another host cannot send one.
"""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from kvferry.protocol.ids import new_id

_RANK_BYTES = 4


class WakeupListener:
    """The core's end. Its thread calls `on_wakeup`."""

    def __init__(self, ranks: int, on_wakeup: Callable[[], None]) -> None:
        self.address = f"\0kvferry-wakeups-{new_id()}"
        self._on_wakeup, self._unheard = on_wakeup, set(range(ranks))
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.settimeout(None)  # whatever the application has made the default
        self._socket.bind(self.address)
        self._is_closed = False
        threading.Thread(target=self._listen, name="kvferry-wakeups", daemon=True).start()

    @property
    def hears_every_rank(self) -> bool:
        return not self._unheard

    def close(self) -> None:
        self._is_closed = True
        with suppress(OSError):
            self._socket.sendto(b"", socket.MSG_DONTWAIT, self.address)

    def _listen(self) -> None:
        with self._socket:
            while not self._is_closed:
                if len(rank := self._socket.recv(_RANK_BYTES)) == _RANK_BYTES:
                    self._unheard.discard(int.from_bytes(rank))
                    self._on_wakeup()


class WakeupSender:
    """One rank's end. It never blocks and never raises."""

    def __init__(self, rank: int) -> None:
        self._message = rank.to_bytes(_RANK_BYTES)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._address: str | None = None
        self._was_heard = False

    def on_step(self, address: str | None) -> None:
        """Only a step after which the core may sleep has an address."""
        self._address = address
        if not self._was_heard:
            self.wake()  # The core polls until it has heard from every rank.

    def wake(self) -> None:
        """Any thread may call it. If the core's queue is full, a wakeup is on its way already."""
        if (address := self._address) is not None:
            with suppress(OSError):
                self._socket.sendto(self._message, address)
                self._was_heard = True

    def close(self) -> None:
        self._address = None
        self._socket.close()
