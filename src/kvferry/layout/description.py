"""A layout as one peer declares it to another: everything but addresses and the block count."""

from collections.abc import Iterator
from typing import Annotated, NamedTuple

import msgspec

from kvferry.errors import Failure, TransferError

Size = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
Index = Annotated[int, msgspec.Meta(ge=0, le=2**31)]


class Section(msgspec.Struct, frozen=True, array_like=True):
    """Some of a state's bytes that the ranks divide by head: `runs` stretches of all its heads."""

    offset: Index
    heads: Size
    head_bytes: Size
    runs: Size = 1
    run_stride: Index = 0


class Shard(msgspec.Struct, frozen=True, array_like=True):
    """A rank's tokens, where `count` neighbouring ranks take `interleave` of them in turn."""

    index: Index = 0
    count: Size = 1
    interleave: Size = 1

    def divides_like(self, other: "Shard") -> bool:
        return (self.count, self.interleave) == (other.count, other.interleave)


class Cuts(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where a layer may be taken apart. Its block is [parts, heads, tokens, content].

    A part is a block as the engine's kernel sees it. Ranks hold the heads in order, and several
    hold the same one if there are more ranks than heads.

    The first release knows the first four fields only. They must refuse, or be right, alone.
    """

    packing: str = ""  # Equal shapes are equal bytes only if this is equal too.
    by_head: bool = False
    by_token: bool = False
    is_state: bool = False  # One block stands for all of a request's tokens.
    # Compared in place of `packing` if both ends have it. It leaves out what may differ.
    family: str = ""
    # A pull first zeroes its last block, whose older bytes the kernels could read as NaN.
    needs_zeroing: bool = False
    by_token_if_zeroed: bool = False
    tokens_per_row: Size = 1  # how many tokens one entry of the third axis stands for
    sections: tuple[Section, ...] = ()  # of a state that is one row, if they are all of it
    shard: Shard | None = None  # Without one, the layer cannot be cut by shard.
    # Matched in place of the layer's name if both ends have aliases for all their layers.
    alias: str = ""
    # Whether the layer is for a sender with a draft model, or for one without. A receiver that has
    # layers of both kinds pulls those that fit. This needs aliases.
    if_draft: bool | None = None
    last_tokens: Index = 0  # Only so many of a request's last tokens move, if this is not 0.


class Layer(msgspec.Struct, frozen=True, omit_defaults=True):
    """The shape and type of one layer's blocks."""

    name: str
    dtype: str
    block_shape: tuple[Size, ...]
    axis_order: tuple[int, ...]  # the block's axes as they lie in memory, outermost first
    cuts: Cuts | None = None

    @property
    def shard(self) -> Shard:
        return (self.cuts and self.cuts.shard) or _UNSHARDED

    @property
    def row_tokens(self) -> int:
        """With cuts. How many of a request's tokens pass for each row of this rank's."""
        assert self.cuts is not None
        return self.cuts.tokens_per_row * self.shard.count

    @property
    def block_tokens(self) -> int:
        """With cuts, and over all shards. A state counts as one token."""
        assert self.cuts is not None
        rows = self.block_shape[0] * self.block_shape[2]
        return 1 if self.cuts.is_state else rows * self.row_tokens


_UNSHARDED = Shard()


class Place(msgspec.Struct, frozen=True):
    """A process among an engine's tensor-parallel ranks and pipeline stages."""

    rank: Index = 0
    ranks: Size = 1
    stage: Index = 0
    stages: Size = 1

    @property
    def number(self) -> int:
        """Among all of them, by stage and then by rank."""
        return self.stage * self.ranks + self.rank

    def peers(self, ranks: int) -> range:
        """Those of another engine's ranks that have a share of the heads in common with ours."""
        return range(self.rank * ranks // self.ranks, -(-(self.rank + 1) * ranks // self.ranks))

    def among_groups(self, shards: int) -> "Place":
        """The place of this rank's group, where so many ranks share the tokens of their heads."""
        return Place(self.rank // shards, max(self.ranks // shards, 1), self.stage, self.stages)


class RevisedTrait(NamedTuple):
    """A trait's value, and another that is compared in its place if both ends have one."""

    value: object
    revised: object

    def __str__(self) -> str:
        return str(self.value)


class Weights(msgspec.Struct, frozen=True):
    """What an engine's bindings say of its weights, in words."""

    model: str | None  # None after an update, until the weights have a name
    draft: str | None
    settings: str


class Layout(msgspec.Struct, frozen=True):
    """The layers of one cache by group, and its process's place in the engine."""

    groups: tuple[tuple[Layer, ...], ...]
    traits: dict[str, str]  # what shapes do not tell
    place: Place = Place()
    revised_traits: dict[str, str] | msgspec.UnsetType = msgspec.UNSET
    weights: Weights | msgspec.UnsetType = msgspec.UNSET  # Only a status port tells them.

    @property
    def layers(self) -> list[tuple[int, Layer]]:
        """Each with its group. A layer's number is its index here."""
        return [(at, layer) for at, group in enumerate(self.groups) for layer in group]

    @property
    def has_aliases(self) -> bool:
        return all(layer.cuts and layer.cuts.alias for _, layer in self.layers)

    def has_layer(self, *, if_draft: bool) -> bool:
        return any(layer.cuts and layer.cuts.if_draft is if_draft for _, layer in self.layers)

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @staticmethod
    def decode(encoded: bytes) -> "Layout":
        try:
            return msgspec.msgpack.decode(encoded, type=Layout)
        except (ValueError, RecursionError) as error:
            raise TransferError(Failure.PROTOCOL, f"unreadable layout: {error!r:.200}") from None

    def check_traits(self, theirs: "Layout") -> None:
        own, sent = self.traits, theirs.traits
        if self.revised_traits and theirs.revised_traits:
            own, sent = own | self.revised_traits, sent | theirs.revised_traits
        for trait in {**own, **sent}:
            check_equal(ascii(trait)[1:-1], sent.get(trait), own.get(trait))

    def check_senders(self, encoded: bytes) -> None:
        """Refuse a sender's layout that differs from this one, naming the field."""
        theirs = self.decode(encoded)
        self.check_traits(theirs)
        for field in _fields(theirs, self):
            check_equal(*field)


def check_equal(field: str, sender: object, receiver: object, why: str = "") -> None:
    if sender != receiver:
        detail = f"{field} is {sender!r:.200} at the sender and {receiver!r:.200} here"
        raise TransferError(Failure.LAYOUT, f"{detail}, and {why}" if why else detail)


def _fields(a: Layout, b: Layout) -> Iterator[tuple[str, object, object]]:
    """Causes come before their effects, so that the first difference is the one to tell."""
    yield "the place among the ranks", a.place, b.place
    yield "the number of cache groups", len(a.groups), len(b.groups)
    for group_a, group_b in zip(a.groups, b.groups, strict=True):
        yield "the number of layers", len(group_a), len(group_b)
        for layer_a, layer_b in zip(group_a, group_b, strict=True):
            yield "a layer's name", layer_a.name, layer_b.name
            for field in ("dtype", "block_shape", "axis_order", "cuts"):
                values = getattr(layer_a, field), getattr(layer_b, field)
                yield f"{field} of layer {layer_b.name!r}", *values
