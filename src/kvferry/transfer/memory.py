"""How a cache's blocks get onto a wire and off it."""

from typing import Protocol

from kvferry.errors import ConfigError
from kvferry.layout import Cache
from kvferry.protocol.proof import Seal
from kvferry.transport import Flow, Wire


class Memory(Protocol):
    """Like a wire's, these calls return or raise only when nothing touches the blocks."""

    def send(self, wire: Wire, head: bytes, blocks: list[list[int]], flow: Flow) -> None: ...

    def receive(self, wire: Wire, blocks: list[list[int]], flow: Flow) -> Seal: ...


class HostMemory:
    """The wire reads and writes the cache itself."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def send(self, wire: Wire, head: bytes, blocks: list[list[int]], flow: Flow) -> None:
        wire.send(head, self._cache.plan(blocks), flow, seal=True)

    def receive(self, wire: Wire, blocks: list[list[int]], flow: Flow) -> Seal:
        return wire.receive(self._cache.plan(blocks), flow, seal=True)


def memory_of(cache: Cache) -> Memory:
    for view in cache.views:
        if view.device != "cpu":
            raise ConfigError(
                f"layer {view.layer.name!r} is on {view.device}: only host memory is supported"
            )
    return HostMemory(cache)
