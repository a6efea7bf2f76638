"""What a transport must do. It is set up over a connection whose ends have proved the secret."""

import socket
from array import array
from collections.abc import Callable
from typing import Protocol

from kvferry.layout import Plan
from kvferry.protocol.messages import Details
from kvferry.protocol.proof import Seal

_STOP, _WARM, _SEED, _PIECES, _CHECKSUM, _PARTIAL = range(6)


class Flow:
    """One end of one read: its running checksum, and the flag by which another thread stops it."""

    def __init__(self, seed: int, stall_s: float) -> None:
        self.words = array("I", [0, 0, seed, 0, 0, 0])  # shared with the C code
        self.stall_ms = min(max(1, round(stall_s * 1000)), 2**31 - 1)

    def stop(self) -> None:
        self.words[_STOP] = 1

    def keep_warm(self) -> None:
        """The target is a staging buffer, which is read again at once."""
        self.words[_WARM] = 1

    @property
    def stopped(self) -> bool:
        return bool(self.words[_STOP])

    @property
    def seal(self) -> Seal:
        return Seal(self.words[_PIECES], self.words[_CHECKSUM])


class Wire(Protocol):
    """One connection's data path, used by one thread.

    A call returns or raises only when nothing touches the plan's memory any more. It raises
    OSError soon after its flow is stopped and its socket shut down; the wire is then useless.
    A segment may take several calls, of which the last has `seal` set.
    """

    def send(self, head: bytes, plan: Plan, flow: Flow, seal: bool) -> None:
        """Put `head` on the connection, then send the pieces."""

    def receive(self, plan: Plan, flow: Flow, seal: bool) -> Seal:
        """Fill the pieces. With `seal`, return the sender's."""

    def close(self) -> None: ...


class Transport(Protocol):
    """Either method raises OSError if the transport cannot join these two processes."""

    def dial(self, sock: socket.socket, ask: Callable[[Details], Details]) -> Wire:
        """The receiver's part. `ask` takes details to the sender's `accept`, and returns its."""

    def accept(self, sock: socket.socket, details: Details) -> tuple[Wire, Details]: ...
