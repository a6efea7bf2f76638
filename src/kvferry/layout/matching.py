"""What a receiver takes from a sender whose layout is not its own. No addresses.

Layers are matched by name, so the two may have other groups and pipeline stages. Heads are matched
by the ranks' places, and tokens in units that divide the blocks of both.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import msgspec

from kvferry.errors import Failure, TransferError
from kvferry.layout.description import Index, Layer, Layout, Place, Size, check_equal

_HEADS, _TOKENS, _CONTENT, _AXES = 1, 2, 3, 4


class Take(msgspec.Struct, frozen=True, array_like=True):
    """The same heads of some layers of one group, as one end numbers them.

    A piece is `unit` tokens of those heads, or with `by_head` of one of them.
    """

    layers: tuple[Index, ...]
    first_head: Index
    heads: Size
    unit: Size
    by_head: bool


@dataclass(frozen=True)
class Match:
    theirs: Layout
    senders_takes: list[Take]
    own_takes: list[Take]  # The same bytes, in the same order.


def match(own: Layout, theirs: Layout) -> Match:
    """Raises TransferError, with the field that stands in the way."""
    own.check_traits(theirs)
    by_name = {layer.name: (at, group, layer) for at, (group, layer) in enumerate(own.layers)}
    alike: dict[tuple[int, ...], list[tuple[int, int]]] = {}
    for their_at, (their_group, sent) in enumerate(theirs.layers):
        if sent.name not in by_name:
            continue
        own_at, own_group, kept = by_name[sent.name]
        _check(sent, theirs.place, kept, own.place)
        their_head, own_head, heads = _heads(sent, theirs.place, kept, own.place)
        unit = math.gcd(_part_tokens(sent), _part_tokens(kept))
        by_head = heads > 1 and _is_token_major(sent) != _is_token_major(kept)
        if heads > 0:
            key = their_head, own_head, heads, unit, by_head, their_group, own_group
            alike.setdefault(key, []).append((their_at, own_at))
    senders_takes, own_takes = [], []
    for (their_head, own_head, heads, unit, split, *_), pairs in alike.items():
        their_layers, own_layers = zip(*pairs, strict=True)
        senders_takes.append(Take(their_layers, their_head, heads, unit, bool(split)))
        own_takes.append(Take(own_layers, own_head, heads, unit, bool(split)))
    return Match(theirs, senders_takes, own_takes)


def check_covered(own: Layout, matches: Iterable[Match]) -> None:
    """Together, the senders must have given every head of every layer."""
    layers = own.layers
    missing = [(1 << layer.block_shape[_HEADS]) - 1 for _, layer in layers]
    for take in (take for one in matches for take in one.own_takes):
        given = ((1 << take.heads) - 1) << take.first_head
        for at in take.layers:
            missing[at] &= ~given
    if any(missing):
        raise _lacking(next(one for (_, one), bits in zip(layers, missing, strict=True) if bits))


def check_engines(senders: Sequence[Layout], receivers: Sequence[Layout]) -> None:
    """Raise what every pull would. Each engine is given as one rank of each of its stages."""
    offered = {layer.name for layout in senders for _, layer in layout.layers}
    for own in receivers:
        for theirs in senders:
            match(own, theirs)
        if absent := [layer for _, layer in own.layers if layer.name not in offered]:
            raise _lacking(absent[0])


def _lacking(layer: Layer) -> TransferError:
    detail = f"layer {layer.name!r} is here and not at the sender: do both have the same draft?"
    return TransferError(Failure.LAYOUT, detail)


def _check(sent: Layer, sender: Place, kept: Layer, own: Place) -> None:
    """Causes come before their effects, so that the first difference is the one to tell."""
    name = f"layer {kept.name!r}"
    if not (sent.cuts and kept.cuts and len(sent.block_shape) == len(kept.block_shape) == _AXES):
        raise TransferError(Failure.LAYOUT, f"only one side declares the cuts of {name}")
    check_equal(f"dtype of {name}", sent.dtype, kept.dtype)
    if not (sent.cuts.by_head and kept.cuts.by_head):
        why = f"{name} cannot be cut by head"
        check_equal("tensor_parallel_size", sender.ranks, own.ranks, why)
    check_equal(f"packing of {name}", sent.cuts.packing, kept.cuts.packing)
    check_equal(f"is_state of {name}", sent.cuts.is_state, kept.cuts.is_state)
    if not (sent.cuts.by_token and kept.cuts.by_token):
        why = f"{name} cannot be cut by token"
        check_equal("block_size", sent.block_tokens, kept.block_tokens, why)
        check_equal("the kernel's block_size", _part_tokens(sent), _part_tokens(kept), why)
        if min(sent.block_shape[_HEADS], kept.block_shape[_HEADS]) > 1:
            check_equal("axis_order", sent.axis_order, kept.axis_order, why)
    check_equal(f"a head's size in {name}", sent.block_shape[_CONTENT], kept.block_shape[_CONTENT])


def _heads(sent: Layer, sender: Place, kept: Layer, own: Place) -> tuple[int, int, int]:
    """The first head at the sender and here, and how many this sender is to give."""
    sides = (sent.block_shape[_HEADS], sender), (kept.block_shape[_HEADS], own)
    # A side with one head on each rank may repeat them. If both do, any common division serves.
    total = math.gcd(*(count * place.ranks for count, place in sides))
    if any(count > 1 and count * place.ranks != total for count, place in sides):
        shares = [f"{count} on each of {place.ranks} ranks" for count, place in sides]
        check_equal(f"the number of heads of layer {kept.name!r}", *shares)
    their_first, own_first = (place.rank * total // place.ranks for _, place in sides)
    first = max(their_first, own_first)
    end = min(their_first + sides[0][0], own_first + sides[1][0])
    peers = own.peers(sender.ranks)
    repeats = sender.rank - 1 in peers and (sender.rank - 1) * total // sender.ranks == their_first
    is_ours = sender.rank in peers and not repeats
    return first - their_first, first - own_first, end - first if is_ours else 0


def _part_tokens(layer: Layer) -> int:
    return layer.block_shape[_TOKENS]


def _is_token_major(layer: Layer) -> bool:
    return [axis for axis in layer.axis_order if axis in (_HEADS, _TOKENS)] == [_TOKENS, _HEADS]
