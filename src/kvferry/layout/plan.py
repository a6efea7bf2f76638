"""A plan: the ordered pieces of a transfer, in a form whose size is layers plus blocks.

A piece is one block of one layer. Pieces go layer by layer, and within a layer in the order of
the block list, so two ends agree on the stream even if their memory is laid out differently.
"""

from array import array
from collections.abc import Iterator, Sequence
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
    spans: NDArray[np.int64]  # a Span in each row
    blocks: NDArray[np.int64]  # the ids of group g are blocks[blocks[g] : blocks[g + 1]]

    @property
    def size_bytes(self) -> int:
        spans, groups = self.spans, self.spans[:, 5]
        return int((self.blocks[groups + 1] - self.blocks[groups]) @ (spans[:, 2] * spans[:, 3]))

    def walk(self) -> Iterator[tuple[Span, list[int]]]:
        """Each span, with the first and the end of its ids in `blocks`."""
        for span in map(Span._make, self.spans.tolist()):
            yield span, self.blocks[span.group : span.group + 2].tolist()


def plan_of(spans: NDArray[np.int64], groups: Sequence[list[int]]) -> Plan:
    """The ids must have been checked: the data path trusts a plan's addresses."""
    bounds: list[int] = [len(groups) + 1]
    ids: list[int] = []
    for group in groups:
        bounds.append(bounds[-1] + len(group))
        ids += group
    return Plan(spans, np.frombuffer(array("q", bounds + ids), np.int64))
