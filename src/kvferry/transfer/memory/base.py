"""What a kind of memory must do."""

from collections.abc import Sequence
from typing import Any, Protocol

from kvferry.layout import Plan
from kvferry.protocol.proof import Seal
from kvferry.transport import Flow, Wire

Fences = Sequence[Any]


class Memory(Protocol):
    """Like a wire's, `send` and `receive` return or raise only when nothing touches the blocks.

    They run on a transfer's thread, and touch the blocks only after the work that `after` marks.
    """

    def fence(self) -> Any:
        """Mark the work that the calling thread has queued on the device. Never waits."""

    def send(self, wire: Wire, head: bytes, plan: Plan, flow: Flow, after: Fences) -> None: ...

    def receive(self, wire: Wire, plan: Plan, flow: Flow, after: Fences) -> Seal: ...
