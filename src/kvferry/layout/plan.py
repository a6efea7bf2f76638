"""A plan: the ordered pieces of a transfer, in a form whose size is layers plus blocks.

A piece is one block of one layer. Pieces go layer by layer, and within a layer in the order of
the block list, so two ends agree on the stream even if their memory is laid out differently.
"""

from array import array
from collections.abc import Sequence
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


class Plan(NamedTuple):
    spans: NDArray[np.int64]  # a Span in each row
    blocks: NDArray[np.int64]  # the ids of group g are blocks[blocks[g] : blocks[g + 1]]


def plan_of(spans: NDArray[np.int64], groups: Sequence[list[int]]) -> Plan:
    """The ids must have been checked: the data path trusts a plan's addresses."""
    bounds: list[int] = [len(groups) + 1]
    ids: list[int] = []
    for group in groups:
        bounds.append(bounds[-1] + len(group))
        ids += group
    return Plan(spans, np.frombuffer(array("q", bounds + ids), np.int64))
