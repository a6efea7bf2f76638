"""A cache in host memory: the wire reads and writes the blocks themselves."""

from kvferry.layout import Plan
from kvferry.protocol.proof import Seal
from kvferry.transfer.memory.base import Fences
from kvferry.transport import Flow, Wire


class HostMemory:
    def fence(self) -> None:
        """Work on the host is done when its call returns."""

    def send(self, wire: Wire, head: bytes, plan: Plan, flow: Flow, after: Fences) -> None:
        wire.send(head, plan, flow, seal=True)

    def receive(self, wire: Wire, plan: Plan, flow: Flow, after: Fences) -> Seal:
        return wire.receive(plan, flow, seal=True)
