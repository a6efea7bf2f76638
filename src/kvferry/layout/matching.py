"""What a receiver takes from a sender whose layout is not its own. No addresses.

Layers are matched by name or alias, so the two may have other groups and pipeline stages. Heads are
matched by the ranks' places, and tokens in units that divide the blocks of both. A state's heads
are those of its sections, and under context parallelism a sender gives the tokens that both hold.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from kvferry.errors import Failure, TransferError
from kvferry.layout.description import (
    Cuts,
    Index,
    Layer,
    Layout,
    Place,
    Shard,
    Size,
    Weights,
    check_equal,
)

_HEADS, _TOKENS, _CONTENT, _AXES = 1, 2, 3, 4


class HeadSlice(msgspec.Struct, frozen=True, array_like=True):
    """The same heads of some layers of one group, as one end numbers them.

    A piece is `unit` rows of those heads, or with `by_head` of one of them. The first release
    would ignore the fields after that, so each is used only if the sender's cuts call for it.
    """

    layers: tuple[Index, ...]
    first_head: Index
    heads: Size
    unit: Size
    by_head: bool
    section: Index | None = None  # The heads are those of this section of a state.
    exact: bool = False  # It ends with the last token's unit, and not with its block.
    peer: Shard | None = None  # Only the tokens that the other end holds too.


@dataclass(frozen=True)
class LayoutMatch:
    """What one receiver pulls from one sender, as each of them numbers it."""

    theirs: Layout
    sender_slices: list[HeadSlice]
    own_slices: list[HeadSlice]  # The same bytes, in the same order.


def match(own: Layout, theirs: Layout) -> LayoutMatch:
    """Raises TransferError, with the field that stands in the way."""
    own.check_traits(theirs)
    by_alias = own.has_aliases and theirs.has_aliases
    if by_alias and theirs.has_layer(if_draft=True) and not own.has_layer(if_draft=True):
        raise TransferError(Failure.LAYOUT, "a draft model is at the sender and not here")
    wanted = {
        _key(layer, by_alias): (at, group, layer) for at, group, layer in _wanted(own, [theirs])
    }
    alike: dict[tuple[HeadSlice, HeadSlice, int, int], list[tuple[int, int]]] = {}
    for their_at, (their_group, sent) in enumerate(theirs.layers):
        if (key := _key(sent, by_alias)) in wanted:
            own_at, own_group, kept = wanted[key]
            for slices in _slices(sent, theirs.place, kept, own.place):
                alike.setdefault((*slices, their_group, own_group), []).append((their_at, own_at))
    sender_slices, own_slices = [], []
    for (their_slice, own_slice, *_), pairs in alike.items():
        their_layers, own_layers = zip(*pairs, strict=True)
        sender_slices.append(replace(their_slice, layers=their_layers))
        own_slices.append(replace(own_slice, layers=own_layers))
    return LayoutMatch(theirs, sender_slices, own_slices)


def check_covered(own: Layout, matches: Sequence[LayoutMatch]) -> None:
    """Together, the senders must have given every head of every layer, from every shard."""
    layers = [layer for _, layer in own.layers]
    given: dict[tuple[int, int | None, int], int] = defaultdict(int)  # a bit for each head
    shards, by_section = [1] * len(layers), [False] * len(layers)
    for head_slice in (head_slice for one in matches for head_slice in one.own_slices):
        heads = ((1 << head_slice.heads) - 1) << head_slice.first_head
        for at in head_slice.layers:
            index, by_section[at] = 0, head_slice.section is not None
            if head_slice.peer is not None and not head_slice.peer.divides_like(layers[at].shard):
                index, shards[at] = head_slice.peer.index, head_slice.peer.count
            given[at, head_slice.section, index] |= heads
    for at, _, layer in _wanted(own, [one.theirs for one in matches]):
        for section, count in _heads_of(layer, by_section[at]):
            whole = [given[at, section, index] == (1 << count) - 1 for index in range(shards[at])]
            if not any(whole):
                raise _lacking(layer)
            if not all(whole):
                detail = f"the ticket hides that {shards[at]} ranks share the sender's tokens"
                raise TransferError(Failure.LAYOUT, f"{detail}: upgrade the router that signed it")


def check_engines(senders: Sequence[Layout], receivers: Sequence[Layout]) -> None:
    """Raise what every pull would. Each engine is given as one rank of each of its stages."""
    by_alias = all(layout.has_aliases for layout in (*senders, *receivers))
    offered = {_key(layer, by_alias) for layout in senders for _, layer in layout.layers}
    for own in receivers:
        for theirs in senders:
            match(own, theirs)
        for _, _, layer in _wanted(own, senders):
            if _key(layer, by_alias) not in offered:
                raise _lacking(layer)
    if senders[0].weights and receivers[0].weights:
        may_lack_draft = receivers[0].has_layer(if_draft=False)
        _check_weights(senders[0].weights, receivers[0].weights, may_lack_draft)


def _check_weights(sent: Weights, own: Weights, may_lack_draft: bool) -> None:
    for weights, side in ((sent, "at the sender"), (own, "here")):
        if weights.model is None:
            detail = f"the weights were updated {side}, and have no weight_version yet"
            raise TransferError(Failure.WEIGHTS, detail)
    check_equal("the identity of the weights", sent.model, own.model)
    check_equal("the weights' configuration", sent.settings, own.settings)
    if sent.draft or not may_lack_draft:
        check_equal("the identity of the draft's weights", sent.draft, own.draft)


def _key(layer: Layer, by_alias: bool) -> str:
    return layer.cuts.alias if by_alias and layer.cuts else layer.name


def _wanted(own: Layout, senders: Sequence[Layout]) -> Iterator[tuple[int, int, Layer]]:
    """The layers to pull from these senders, each with its number and its group."""
    lacks_draft = own.has_layer(if_draft=False) and all(
        one.has_aliases and not one.has_layer(if_draft=True) for one in senders
    )
    for at, (group, layer) in enumerate(own.layers):
        if not (layer.cuts and layer.cuts.if_draft is lacks_draft):
            yield at, group, layer


def _lacking(layer: Layer) -> TransferError:
    detail = f"layer {layer.name!r} is here and not at the sender: do both have the same draft?"
    return TransferError(Failure.LAYOUT, detail)


def _slices(
    sent: Layer, sender: Place, kept: Layer, own: Place
) -> Iterator[tuple[HeadSlice, HeadSlice]]:
    """The sender's and this end's, as yet without their layers."""
    if not (sent.cuts and kept.cuts and len(sent.block_shape) == len(kept.block_shape) == _AXES):
        detail = f"only one side declares the cuts of layer {kept.name!r}"
        raise TransferError(Failure.LAYOUT, detail)
    by_section = sender.ranks != own.ranks and bool(sent.cuts.sections and kept.cuts.sections)
    _check_format(sent, sender, kept, own, by_section)
    unit, by_shard = _unit(sent, kept)
    if by_section:
        _check_sections(kept.name, sent.cuts, kept.cuts)
    else:
        sizes = sent.block_shape[_CONTENT], kept.block_shape[_CONTENT]
        check_equal(f"a head's size in layer {kept.name!r}", *sizes)
    exact = not sent.cuts.by_token and (by_shard or sent.block_tokens != kept.block_tokens)
    is_others = sent.shard.divides_like(kept.shard) and sent.shard.index != kept.shard.index
    group = sender.among_groups(sent.shard.count)
    counts = zip(_heads_of(sent, by_section), _heads_of(kept, by_section), strict=True)
    for (section, theirs), (_, ours) in counts:
        their_head, own_head, heads = _heads(kept.name, theirs, group, ours, own)
        if heads > 0 and not is_others:
            by_head = heads > 1 and _is_token_major(sent) != _is_token_major(kept)
            rest = heads, unit, by_head, section, exact
            yield (
                HeadSlice((), their_head, *rest, kept.shard if by_shard else None),
                HeadSlice((), own_head, *rest, sent.shard if by_shard else None),
            )


def _check_format(sent: Layer, sender: Place, kept: Layer, own: Place, by_section: bool) -> None:
    """Causes come before their effects, so that the first difference is the one to tell."""
    assert sent.cuts and kept.cuts
    name = f"layer {kept.name!r}"
    check_equal(f"dtype of {name}", sent.dtype, kept.dtype, "both engines need the same")
    if not (by_section or (sent.cuts.by_head and kept.cuts.by_head)):
        why = f"{name} cannot be cut by head: give both engines the same"
        check_equal("tensor_parallel_size", sender.ranks, own.ranks, why)
    by_family = bool(sent.cuts.family and kept.cuts.family)
    why = "they must be equal: give both engines the same backend, block size and cache dtype"
    if by_family:
        check_equal(f"packing of {name}", sent.cuts.family, kept.cuts.family, why)
    if not by_family or (kept.cuts.sections and not by_section):
        check_equal(f"packing of {name}", sent.cuts.packing, kept.cuts.packing, why)
    check_equal(f"is_state of {name}", sent.cuts.is_state, kept.cuts.is_state)
    if 0 < sent.cuts.last_tokens < kept.cuts.last_tokens:
        tails = sent.cuts.last_tokens, kept.cuts.last_tokens
        check_equal(f"the window of {name}", *tails, "the sender's may not be the shorter")
    if not (sent.cuts.shard and kept.cuts.shard):
        why = f"{name} cannot be cut by shard: give both engines the same"
        check_equal("decode_context_parallel_size", sent.shard.count, kept.shard.count, why)


def _unit(sent: Layer, kept: Layer) -> tuple[int, bool]:
    """The rows in a piece, and whether each end must pick the pieces that the other holds too."""
    assert sent.cuts and kept.cuts
    rows = sent.block_shape[_TOKENS], kept.block_shape[_TOKENS]
    why = f"layer {kept.name!r} cannot be cut by token"
    by_token = all(cuts.by_token or cuts.by_token_if_zeroed for cuts in (sent.cuts, kept.cuts))
    if not by_token:
        advice = f"{why}: give both engines the same --block-size"
        check_equal("block_size", _block_size(sent), _block_size(kept), advice)
        check_equal("the kernel's block_size", *rows, f"{why}: give both the same backend")
        if min(sent.block_shape[_HEADS], kept.block_shape[_HEADS]) > 1:
            advice = f"{why}: give both engines the same VLLM_KV_CACHE_LAYOUT"
            check_equal("axis_order", sent.axis_order, kept.axis_order, advice)
    check_equal("tokens_per_row", sent.cuts.tokens_per_row, kept.cuts.tokens_per_row)
    unit = math.gcd(*rows)
    # Both then have the same tokens in the same rows, and each unit ends with a round of the ranks.
    if sent.shard.divides_like(kept.shard) and not (by_token and unit % kept.shard.interleave):
        return unit, False
    shared = math.gcd(unit, *(one.shard.interleave for one in (sent, kept) if one.shard.count > 1))
    if kept.cuts.tokens_per_row > 1 or kept.cuts.is_state:
        advice = f"{why}: give both engines the same"
    elif shared < unit and not by_token:
        advice = f"{why}: set --cp-kv-cache-interleave-size to the block size"
    else:
        return shared, True
    sides = (f"{one.shard.count} (interleave {one.shard.interleave})" for one in (sent, kept))
    detail = "decode_context_parallel_size is {} at the sender and {} here".format(*sides)
    raise TransferError(Failure.LAYOUT, f"{detail}, and {advice}")


def _check_sections(name: str, sent: Cuts, kept: Cuts) -> None:
    theirs, own = ([(one.runs, one.head_bytes) for one in cuts.sections] for cuts in (sent, kept))
    why = "they must be equal: give both engines the same number of speculative tokens"
    check_equal(f"the shape of the state of layer {name!r}", theirs, own, why)


def _heads_of(layer: Layer, by_section: bool) -> list[tuple[int | None, int]]:
    """Each section with its number of heads, or else the layer's own."""
    if by_section and layer.cuts:
        return [(at, section.heads) for at, section in enumerate(layer.cuts.sections)]
    return [(None, layer.block_shape[_HEADS])]


def _heads(name: str, sent: int, sender: Place, kept: int, own: Place) -> tuple[int, int, int]:
    """The first head at the sender and here, and how many this sender is to give."""
    sides = (sent, sender), (kept, own)
    # A side with one head on each rank may repeat them. If both do, any common division serves.
    total = math.gcd(*(count * place.ranks for count, place in sides))
    if any(count > 1 and count * place.ranks != total for count, place in sides):
        shares = [f"{count} on each of {place.ranks} ranks" for count, place in sides]
        check_equal(f"the number of heads of layer {name!r}", *shares)
    their_first, own_first = (place.rank * total // place.ranks for _, place in sides)
    first = max(their_first, own_first)
    end = min(their_first + sent, own_first + kept)
    peers = own.peers(sender.ranks)
    repeats = sender.rank - 1 in peers and (sender.rank - 1) * total // sender.ranks == their_first
    is_ours = sender.rank in peers and not repeats
    return first - their_first, first - own_first, end - first if is_ours else 0


def _block_size(layer: Layer) -> int:
    """The tokens in one rank's block."""
    return max(layer.block_tokens // layer.shard.count, 1)


def _is_token_major(layer: Layer) -> bool:
    return [axis for axis in layer.axis_order if axis in (_HEADS, _TOKENS)] == [_TOKENS, _HEADS]
