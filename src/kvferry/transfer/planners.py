"""From the segments of a read to plans over this end's memory, so that both ends agree on them.

A segment counts the sender's blocks. Between equal layouts those are the receiver's too. Otherwise
the read names heads and tokens, and a segment stands for the tokens of its blocks.
"""

from collections.abc import Sequence
from typing import Protocol

import msgspec
import numpy as np

from kvferry.errors import Failure, TransferError
from kvferry.layout import Cache, Layout, Plan
from kvferry.layout.description import Layer
from kvferry.layout.matching import HeadSlice, match
from kvferry.layout.selection import Selection
from kvferry.protocol.messages import Counts, Read, Segment


class Planner(Protocol):
    """Turns each segment of a read into a plan over this end's memory."""

    layer_count: int  # that it plans for

    def plan(
        self, read: Read, before: Counts, segment: Segment, blocks: list[list[int]], skip: Counts
    ) -> Plan:
        """`blocks` are this end's, after the first `skip` of each of its groups."""


class SameLayoutPlanner:
    """Plans whole blocks, between ends whose layouts are equal."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self.layer_count = cache, len(cache.views)

    def plan(
        self, read: Read, before: Counts, segment: Segment, blocks: list[list[int]], skip: Counts
    ) -> Plan:
        bounds = zip(blocks, skip, before, segment.stop, strict=True)
        plan = self._cache.plan([ids[low - at : high - at] for ids, at, low, high in bounds])
        return _narrow(plan, range(len(plan.spans)), read, segment)


class SelectionPlanner:
    """Plans selected heads and tokens, between ends whose layouts may differ.

    `numbers` has the sender's number for each of this end's layers that is selected.
    """

    def __init__(
        self, selection: Selection, theirs: Layout, slices: list[HeadSlice], numbers: dict[int, int]
    ) -> None:
        self._selection, layers = selection, theirs.layers
        self._layers = [numbers[layer] for layer in selection.layers]
        self.layer_count = len(set(self._layers))
        self._firsts = [layers[one.layers[0]] for one in slices]  # with the sender's group
        self._exact = [head_slice.exact for head_slice in slices]

    @classmethod
    def for_sender(cls, cache: Cache, select: bytes) -> "SelectionPlanner":
        try:
            slices = msgspec.msgpack.decode(select, type=list[HeadSlice])
        except (ValueError, RecursionError) as error:
            raise TransferError(Failure.PROTOCOL, f"unreadable selection: {error!r:.200}") from None
        selection = Selection(cache, slices)
        return cls(selection, cache.layout, slices, {at: at for at in selection.layers})

    def plan(
        self, read: Read, before: Counts, segment: Segment, blocks: list[list[int]], skip: Counts
    ) -> Plan:
        if read.tokens is None or len(read.first_tokens) != len(self._firsts):
            raise TransferError(Failure.PROTOCOL, "a selection needs its tokens")
        slices = zip(self._firsts, read.first_tokens, self._exact, strict=True)
        tokens = [
            range(max(first, before[group] * size), min(end, segment.stop[group] * size))
            for (group, layer), first, exact in slices
            for size, end in [(layer.block_tokens, _end(layer, read.tokens, exact))]
        ]
        return _narrow(self._selection.plan(blocks, skip, tokens), self._layers, read, segment)


class ConvertingPlanner(SelectionPlanner):
    """A receiver's planner for one sender's layout. It lasts as long as their connection."""

    def __init__(self, cache: Cache, senders: bytes) -> None:
        self.match = found = match(cache.layout, Layout.decode(senders))
        pairs = zip(found.own_slices, found.sender_slices, strict=True)
        numbers = {
            a: b for own, sent in pairs for a, b in zip(own.layers, sent.layers, strict=True)
        }
        selection = Selection(cache, found.own_slices)
        super().__init__(selection, found.theirs, found.sender_slices, numbers)
        for group in found.theirs.groups:
            if not group or group[0].cuts is None or len(group[0].block_shape) != 4:
                raise TransferError(Failure.LAYOUT, "the sender declares no cuts for its layers")
        self._select = msgspec.msgpack.encode(found.sender_slices)
        self._own_sizes = [group[0].block_tokens for group in cache.layout.groups]

    def adapt(self, read: Read) -> Read:
        """A read that counts the receiver's blocks, as one that counts the sender's."""
        assert read.tokens is not None
        firsts = tuple(read.start[at] * self._own_sizes[at] for at in self._selection.groups)
        stop = tuple(count_blocks(group[0], read.tokens) for group in self.match.theirs.groups)
        start = list(stop)
        for (group, layer), first in zip(self._firsts, firsts, strict=True):
            start[group] = min(start[group], first // layer.block_tokens)
        changes = {"start": tuple(start), "stop": stop, "first_tokens": firsts}
        return msgspec.structs.replace(read, select=self._select, **changes)


def count_blocks(layer: Layer, tokens: int) -> int:
    return 1 if layer.cuts and layer.cuts.is_state else -(-tokens // layer.block_tokens)


def _end(layer: Layer, tokens: int, exact: bool) -> int:
    """A block that cannot be cut moves whole, so that no part of it keeps older bytes."""
    by_token = exact or (layer.cuts and layer.cuts.by_token)
    return tokens if by_token else count_blocks(layer, tokens) * layer.block_tokens


def _narrow(plan: Plan, layers: Sequence[int], read: Read, segment: Segment) -> Plan:
    """Only the layers that are in both the segment and the read's stripe.

    A stripe must not be a share of each segment: the sender cuts every read's segments on its own.
    """
    if not segment.only and not segment.without and read.stripes == 1:
        return plan
    kept = np.isin(layers, segment.only or segment.without, invert=not segment.only)
    kept &= np.remainder(layers, read.stripes) == read.stripe
    return Plan(plan.spans[kept], plan.blocks)
