"""How a cache's blocks get onto a wire and off it: directly, or staged through host buffers."""

from collections.abc import Sequence
from typing import Any, Protocol

from kvferry.layout import Plan
from kvferry.protocol.messages import MAX_STRIPES
from kvferry.protocol.proof import Seal
from kvferry.transport import Flow, Wire, transports

Fences = Sequence[Any]


class Memory(Protocol):
    """Moves one cache's blocks over a wire, whatever memory they are in.

    Like a wire's, `send` and `receive` return or raise only when nothing touches the blocks. They
    run on a transfer's thread, and touch the blocks only after the work that `after` marks.
    """

    max_stripes: int

    def fence(self) -> Any:
        """Mark the work that the calling thread has queued on the device. Never waits."""

    def send(self, wire: Wire, head: bytes, plan: Plan, flow: Flow, after: Fences) -> None: ...

    def receive(self, wire: Wire, plan: Plan, flow: Flow, after: Fences) -> Seal: ...


class HostMemory:
    """A cache in host memory: the wire reads and writes the blocks themselves."""

    max_stripes = MAX_STRIPES

    def fence(self) -> None:
        """Work on the host is done when its call returns."""

    def send(self, wire: Wire, head: bytes, plan: Plan, flow: Flow, after: Fences) -> None:
        wire.send(head, plan, flow, seal=True)

    def receive(self, wire: Wire, plan: Plan, flow: Flow, after: Fences) -> Seal:
        return wire.receive(plan, flow, seal=True)


_STAGED_BYTES = 64 << 20  # StagedMemory's buffers and block ids, as torch rounds them up


def device_memory_bytes(transport: str, trusted_network: bool, is_sender: bool) -> int:
    """The most device memory that a Sender or Receiver with these arguments takes."""
    return _STAGED_BYTES + transports.device_bytes(transport, trusted_network, is_sender)
