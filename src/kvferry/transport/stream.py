"""A wire on the C data path: a byte stream over the socket itself, or through a shared ring."""

import mmap
import socket

from kvferry.layout import Plan
from kvferry.protocol import frames
from kvferry.protocol.messages import ReadProgress
from kvferry.protocol.proof import Seal
from kvferry.transport import _native
from kvferry.transport.base import Flow

_TAKEN = frames.encode(ReadProgress(all=True))


class StreamWire:
    """The wire of `tcp`, or with a ring that of `shm`.

    With `lends`, which both ends must have agreed, large segments leave without a copy.
    """

    in_place = False

    def __init__(
        self, sock: socket.socket, ring: mmap.mmap | None = None, lends: bool = False
    ) -> None:
        self._socket, self._taken = sock, _TAKEN if lends else b""
        self._ring = bytearray() if ring is None else ring

    def send(self, head: bytes, plan: Plan, flow: Flow, seal: bool) -> None:
        fd, ring = self._socket.fileno(), self._ring
        _native.send(fd, ring, *plan, flow.words, flow.stall_ms, seal, self._taken, head)

    def receive(self, plan: Plan, flow: Flow, seal: bool) -> Seal:
        fd, ring = self._socket.fileno(), self._ring
        return Seal(*_native.receive(fd, ring, *plan, flow.words, flow.stall_ms, seal, self._taken))

    def close(self) -> None:
        if isinstance(self._ring, mmap.mmap):
            self._ring.close()
