"""A plan cut into chunks that each fit one buffer. Pieces keep their order and stay whole."""

from dataclasses import dataclass, field

import numpy as np

from kvferry.layout.plan import Plan, Span, plan_of


@dataclass(slots=True)
class Part:
    """`count` pieces of one span, from place `first` in the plan's ids, packed in the buffer."""

    span: Span
    first: int
    count: int
    offset_bytes: int


@dataclass(slots=True)
class Chunk:
    parts: list[Part] = field(default_factory=list)
    size_bytes: int = 0

    def plan(self, address: int) -> Plan:
        """The chunk's pieces in a buffer at this address."""
        spans = [
            Span(address + part.offset_bytes, size_bytes, size_bytes, 1, 0, index)
            for index, part in enumerate(self.parts)
            for size_bytes in [part.span.piece_bytes]
        ]
        return plan_of(np.array(spans, np.int64), [list(range(p.count)) for p in self.parts])


def chunks_of(plan: Plan, limit_bytes: int) -> list[Chunk]:
    """At least one chunk, which is empty if the plan is. No piece may be over the limit."""
    chunks = [Chunk()]
    for span, (first, end) in plan.walk():
        size_bytes = span.piece_bytes
        while first < end:
            if chunks[-1].size_bytes + size_bytes > limit_bytes:
                chunks.append(Chunk())
            chunk = chunks[-1]
            count = min(end - first, (limit_bytes - chunk.size_bytes) // size_bytes)
            chunk.parts.append(Part(span, first, count, chunk.size_bytes))
            chunk.size_bytes += count * size_bytes
            first += count
    return chunks
