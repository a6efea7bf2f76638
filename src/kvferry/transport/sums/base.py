"""What checksums need of a kind of memory."""

from enum import IntEnum
from typing import Any, Protocol

from kvferry.layout.pieces import Integers
from kvferry.transport.base import Flow


class Copy(IntEnum):
    """Mirrored in native/module.c and in the kernel."""

    NONE = 0
    GATHER = 1
    SCATTER = 2


class Sums(Protocol):
    device: Any  # for torch
    index: int  # of the device
    batch_bytes: int  # how much to move between two calls

    def add(self, rows: Integers, flow: Flow, copy: Copy = Copy.NONE, packed: int = 0) -> None:
        """Sum rows from `Pieces.take` into the flow. Returns when nothing touches them any more."""

    def enter(self) -> None:
        """Make the device the calling thread's own."""

    def scratch(self, size_bytes: int) -> tuple[Any, int]:
        """New memory of this kind: what keeps it alive, and its address."""
