"""A transfer cut into chunks that each fit one buffer. Pieces keep their order and stay whole."""

from dataclasses import dataclass, field

import numpy as np

from kvferry.layout.cache import Cache
from kvferry.layout.plan import Plan, Span, plan_of


@dataclass(slots=True)
class Part:
    """`count` blocks of one layer, from place `first` in its group's list, packed in the buffer."""

    group: int
    layer: int
    first: int
    count: int
    block_bytes: int
    offset_bytes: int


@dataclass(slots=True)
class Chunk:
    parts: list[Part] = field(default_factory=list)
    size_bytes: int = 0

    def plan(self, address: int) -> Plan:
        """The chunk's pieces in a buffer at this address."""
        spans = [
            Span(address + part.offset_bytes, part.block_bytes, part.block_bytes, 1, 0, index)
            for index, part in enumerate(self.parts)
        ]
        return plan_of(np.array(spans, np.int64), [list(range(p.count)) for p in self.parts])


def chunks_of(cache: Cache, blocks: list[list[int]], limit_bytes: int) -> list[Chunk]:
    """At least one chunk, which is empty if `blocks` is. No block may be over the limit."""
    chunks = [Chunk()]
    for group, (views, ids) in enumerate(zip(cache.groups, blocks, strict=True)):
        for layer, view in enumerate(views):
            first, size_bytes = 0, view.block_bytes
            while first < len(ids):
                if chunks[-1].size_bytes + size_bytes > limit_bytes:
                    chunks.append(Chunk())
                chunk = chunks[-1]
                count = min(len(ids) - first, (limit_bytes - chunk.size_bytes) // size_bytes)
                chunk.parts.append(Part(group, layer, first, count, size_bytes, chunk.size_bytes))
                chunk.size_bytes += count * size_bytes
                first += count
    return chunks
