"""A plan: the ordered pieces of a transfer, in a form whose size is layers plus blocks.

A piece is one block of one layer. Pieces go layer by layer, and within a layer in the order of
the block list, so two ends agree on the stream even if their memory is laid out differently.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Span(NamedTuple):
    """A layer. Block b begins at `address + b * stride`, and is `runs` stretches of `run_bytes`."""

    address: int
    stride: int
    run_bytes: int
    runs: int
    run_stride: int
    group: int

    @property
    def piece_bytes(self) -> int:
        return self.run_bytes * self.runs

    def extent_bytes(self, blocks: int) -> int:
        return (blocks - 1) * self.stride + (self.runs - 1) * self.run_stride + self.run_bytes


class Plan(NamedTuple):
    """The ordered pieces of one transfer, as the two arrays that the data path walks."""

    spans: NDArray[np.int64]  # a Span in each row
    blocks: NDArray[np.int64]  # the ids of group g are blocks[blocks[g] : blocks[g + 1]]

    @property
    def size_bytes(self) -> int:
        spans, groups = self.spans, self.spans[:, 5]
        return int((self.blocks[groups + 1] - self.blocks[groups]) @ (spans[:, 2] * spans[:, 3]))

    def walk(self) -> Iterator[tuple[Span, list[int]]]:
        """Each span, with the first and the end of its ids in `blocks`."""
        bounds = self.blocks[self.spans[:, 5:] + (0, 1)].tolist()
        return zip(map(Span._make, self.spans.tolist()), bounds, strict=True)


def plan_of(spans: NDArray[np.int64], groups: Sequence[list[int]]) -> Plan:
    """The ids must have been checked: the data path trusts a plan's addresses."""
    bounds: list[int] = [len(groups) + 1]
    ids: list[int] = []
    for group in groups:
        bounds.append(bounds[-1] + len(group))
        ids += group
    return Plan(spans, np.frombuffer(array("q", bounds + ids), np.int64))


@dataclass(slots=True)
class ChunkPart:
    """`count` pieces of one span, from place `first` in the plan's ids, packed in the buffer."""

    span: Span
    first: int
    count: int
    offset_bytes: int


@dataclass(slots=True)
class PlanChunk:
    """Consecutive whole pieces of a plan that fit one buffer."""

    parts: list[ChunkPart] = field(default_factory=list)
    size_bytes: int = 0

    def plan(self, address: int) -> Plan:
        """The chunk's pieces in a buffer at this address."""
        spans: list[Span] = []
        ids: list[list[int]] = []
        for size_bytes, alike in groupby(self.parts, lambda part: part.span.piece_bytes):
            spans.append(Span(address, size_bytes, size_bytes, 1, 0, len(spans)))
            ids.append(list(range(count := sum(part.count for part in alike))))
            address += count * size_bytes
        return plan_of(np.array(spans, np.int64), ids)


def chunks_of(plan: Plan, limit_bytes: int) -> list[PlanChunk]:
    """At least one chunk, which is empty if the plan is. A larger piece goes alone."""
    chunks = [PlanChunk()]
    for span, (first, end) in plan.walk():
        size_bytes = span.piece_bytes
        while first < end:
            if chunks[-1].parts and chunks[-1].size_bytes + size_bytes > limit_bytes:
                chunks.append(PlanChunk())
            chunk = chunks[-1]
            count = min(end - first, max((limit_bytes - chunk.size_bytes) // size_bytes, 1))
            chunk.parts.append(ChunkPart(span, first, count, chunk.size_bytes))
            chunk.size_bytes += count * size_bytes
            first += count
    return chunks
