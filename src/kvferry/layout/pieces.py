"""A plan's pieces, listed a batch at a time, for wires that cannot walk a plan themselves."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from kvferry.layout.plan import Plan, Span, plan_of
from kvferry.layout.views import View

Integers = NDArray[np.int64]

_ADDRESS, _STRIDE, _RUN_BYTES, _RUNS, _RUN_STRIDE, _GROUP = range(6)


class Pieces:
    """The pieces of one plan, numbered in its order. Both ends of a read number them alike."""

    def __init__(self, plan: Plan) -> None:
        groups = plan.spans[:, _GROUP]
        counts = plan.blocks[groups + 1] - plan.blocks[groups]
        used = counts > 0
        self._spans, self._blocks, counts = plan.spans[used], plan.blocks, counts[used]
        self._sizes = self._spans[:, _RUN_BYTES] * self._spans[:, _RUNS]
        self._firsts = np.concatenate([[0], np.cumsum(counts)])  # of each span, and the end
        self.span_offsets = np.concatenate([[0], np.cumsum(counts * self._sizes)])
        self.count, self.size_bytes = int(self._firsts[-1]), int(self.span_offsets[-1])
        self.max_runs = int(self._spans[:, _RUNS].max(initial=1))
        self.runs = int(counts @ self._spans[:, _RUNS])

    def cuts(
        self, limit_bytes: int, limit_count: int, early_bytes: int = 0
    ) -> Iterator[tuple[int, int, int]]:
        """The first piece, the end and the bytes of each batch. A larger piece goes alone.

        A batch may be as large as `early_bytes` if it is at most half of what is left.
        """
        first = end = size_bytes = 0
        left_bytes = self.size_bytes
        for stop, piece_bytes in zip(self._firsts[1:].tolist(), self._sizes.tolist(), strict=True):
            while end < stop:
                most_bytes = max(limit_bytes, min(early_bytes, left_bytes // 2))
                room = min((most_bytes - size_bytes) // piece_bytes, limit_count - end + first)
                if room < 1 and end > first:
                    yield first, end, size_bytes
                    first, size_bytes, left_bytes = end, 0, left_bytes - size_bytes
                    continue
                count = min(max(room, 1), stop - end)
                end, size_bytes = end + count, size_bytes + count * piece_bytes
        if end > first:
            yield first, end, size_bytes

    def part(self, first: int, end: int) -> Plan:
        """A plan of just these pieces, made without listing them."""
        low = int(self._firsts.searchsorted(first, "right")) - 1
        high = int(self._firsts.searchsorted(end))
        spans, firsts = self._spans[low:high].copy(), self._firsts[low : high + 1]
        origins = self._blocks[spans[:, _GROUP]] - firsts[:-1]
        # Each span gets a group of its own. The groups between those are never used.
        bounds = np.empty(2 * len(spans), np.int64)
        bounds[::2], bounds[1::2] = origins + firsts[:-1], origins + firsts[1:]
        bounds[0], bounds[-1] = origins[0] + first, origins[-1] + end
        spans[:, _GROUP] = np.arange(0, len(bounds), 2)
        start, stop = bounds.min(), bounds.max()
        ids = self._blocks[start:stop]
        return Plan(spans, np.concatenate([bounds + (len(bounds) - start), ids]))

    def take(self, first: int, end: int) -> Integers:
        """A row for each of these pieces: a Span that has only that piece."""
        numbers = np.arange(first, end)
        owners = np.searchsorted(self._firsts, numbers, "right") - 1
        rows: Integers = self._spans[owners]
        places = self._blocks[rows[:, _GROUP]] + numbers - self._firsts[owners]
        rows[:, _ADDRESS] += self._blocks[places] * rows[:, _STRIDE]
        rows[:, _STRIDE] = rows[:, _GROUP] = 0
        return rows


def plan_over(regions: Iterable[tuple[int, int]]) -> Plan:
    """A plan with one piece for each address and size."""
    spans = [Span(address, 0, size_bytes, 1, 0, 0) for address, size_bytes in regions]
    return plan_of(np.array(spans, np.int64), [[0]])


def sizes_of(rows: Integers) -> Integers:
    return rows[:, _RUN_BYTES] * rows[:, _RUNS]


def copies_between(targets: Integers, sources: Integers, breaks: Integers) -> Integers:
    """The contiguous copies that fill these pieces, as rows of target, source, size and offset.

    Offsets count the bytes before a copy. Neighbours are joined, except at the offsets in `breaks`.
    """
    (to, to_offsets), (of, of_offsets) = _runs(targets), _runs(sources)
    offsets = to_offsets
    if not np.array_equal(to_offsets, of_offsets):
        offsets = np.union1d(to_offsets, of_offsets)
        to, of = _at(offsets, to, to_offsets), _at(offsets, of, of_offsets)
    steps = np.diff(offsets)
    begins = np.isin(offsets, breaks)
    begins[0] = True
    begins[1:] |= (np.diff(to) != steps) | (np.diff(of) != steps)
    offsets = offsets[begins]
    sizes = np.diff(offsets, append=sizes_of(targets).sum())
    return np.stack([to[begins], of[begins], sizes, offsets], axis=1)


def regions_of(views: Iterable[View]) -> list[tuple[int, int]]:
    """The address and size of each stretch of memory under these layers.

    Only those that overlap are joined: neighbours may be different allocations.
    """
    bounds: list[list[int]] = []
    for view in sorted(views, key=lambda one: one.address):
        last_run = (view.blocks - 1) * view.stride + (view.runs - 1) * view.run_stride
        end = view.address + last_run + view.run_bytes
        if bounds and view.address < bounds[-1][1]:
            bounds[-1][1] = max(bounds[-1][1], end)
        else:
            bounds.append([view.address, end])
    return [(address, end - address) for address, end in bounds]


def _runs(rows: Integers) -> tuple[Integers, Integers]:
    """The address of each run, and the bytes before it."""
    counts = rows[:, _RUNS]
    addresses, sizes = rows[:, _ADDRESS], rows[:, _RUN_BYTES]
    if counts.max() > 1:
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        addresses = np.repeat(addresses, counts) + within * np.repeat(rows[:, _RUN_STRIDE], counts)
        sizes = np.repeat(sizes, counts)
    return addresses, np.cumsum(sizes) - sizes


def _at(wanted: Integers, addresses: Integers, offsets: Integers) -> Integers:
    runs = np.searchsorted(offsets, wanted, "right") - 1
    return addresses[runs] + wanted - offsets[runs]
