"""Computes the copies that fill a plan from the sender's plan, in batches."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kvferry.errors import Failure, TransferError
from kvferry.layout import Plan
from kvferry.layout.pieces import Integers, Pieces, copies_between, sizes_of
from kvferry.protocol.messages import SourceAddresses

_COPIES_AT_ONCE = 1 << 17  # bounds the memory that planning takes


class Batch(NamedTuple):
    """The copies of one read, and the pieces that they fill."""

    part: Plan
    copies: Integers


def sources_of(plan: Plan) -> SourceAddresses:
    return SourceAddresses(plan.spans.astype("<i8").tobytes(), plan.blocks.astype("<i8").tobytes())


def read_sources(own: Pieces, sources: SourceAddresses) -> Pieces:
    try:
        spans, blocks = np.frombuffer(sources.spans, "<i8"), np.frombuffer(sources.blocks, "<i8")
        theirs = Pieces(Plan(spans.reshape(-1, 6), blocks))
    except (ValueError, IndexError):
        raise _mismatch() from None
    if (own.count, own.size_bytes) != (theirs.count, theirs.size_bytes):
        raise _mismatch()
    return theirs


def batches(
    own: Pieces, theirs: Pieces, limit_bytes: int, max_copies: int, early_bytes: int = 0
) -> Iterator[Batch]:
    # No copy may reach from one layer into the next, which may be registered apart.
    layer_offsets = np.concatenate([own.span_offsets, theirs.span_offsets])
    max_pieces = max_copies // (own.max_runs + theirs.max_runs - 1)
    cuts = own.cuts(limit_bytes, max_pieces, early_bytes)
    done_bytes = 0
    while some := list(itertools.islice(cuts, _COPIES_AT_ONCE // max_copies)):
        yield from _expand(own, theirs, some, layer_offsets - done_bytes)
        done_bytes += sum(size_bytes for _, _, size_bytes in some)


def _expand(
    own: Pieces, theirs: Pieces, cuts: list[tuple[int, int, int]], breaks: Integers
) -> Iterator[Batch]:
    start, stop = cuts[0][0], cuts[-1][1]
    rows, their_rows = own.take(start, stop), theirs.take(start, stop)
    if not np.array_equal(sizes_of(rows), sizes_of(their_rows)):
        raise _mismatch()
    offsets = np.cumsum([0, *(size_bytes for _, _, size_bytes in cuts)])
    copies = copies_between(rows, their_rows, np.concatenate([offsets, breaks]))
    bounds = itertools.pairwise(np.searchsorted(copies[:, 3], offsets).tolist())
    for (first, end, _), (low, high) in zip(cuts, bounds, strict=True):
        yield Batch(own.part(first, end), copies[low:high, :3])


def _mismatch() -> TransferError:
    return TransferError(Failure.PROTOCOL, "the sender's pieces are not those that were asked for")
