"""A cache in host memory: the wire reads and writes the blocks themselves."""

from kvferry.layout import Cache
from kvferry.protocol.proof import Seal
from kvferry.transfer.memory.base import Fences
from kvferry.transport import Flow, Wire


class HostMemory:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def fence(self) -> None:
        """Work on the host is done when its call returns."""

    def send(
        self, wire: Wire, head: bytes, blocks: list[list[int]], flow: Flow, after: Fences
    ) -> None:
        wire.send(head, self._cache.plan(blocks), flow, seal=True)

    def receive(self, wire: Wire, blocks: list[list[int]], flow: Flow, after: Fences) -> Seal:
        return wire.receive(self._cache.plan(blocks), flow, seal=True)
