"""A layout as one peer declares it to another: everything but addresses and the block count."""

from collections.abc import Iterator

import msgspec

from kvferry.errors import Failure, TransferError


class Layer(msgspec.Struct, frozen=True):
    name: str
    dtype: str
    block_shape: tuple[int, ...]
    axis_order: tuple[int, ...]  # the block's axes as they lie in memory, outermost first


class Layout(msgspec.Struct, frozen=True):
    groups: tuple[tuple[Layer, ...], ...]
    traits: dict[str, str]  # what shapes do not tell, such as how an engine packs K and V

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    def check_senders(self, encoded: bytes) -> None:
        """Refuse a sender's layout that differs from this one, naming the field."""
        try:
            theirs = msgspec.msgpack.decode(encoded, type=Layout)
        except (ValueError, RecursionError) as error:
            raise TransferError(Failure.PROTOCOL, f"unreadable layout: {error!r:.200}") from None
        for field, sender, receiver in _fields(theirs, self):
            if sender != receiver:
                raise TransferError(
                    Failure.LAYOUT,
                    f"{field} is {sender!r:.200} at the sender and {receiver!r:.200} here",
                )


def _fields(a: Layout, b: Layout) -> Iterator[tuple[str, object, object]]:
    """Causes come before their effects, so that the first difference is the one to tell."""
    for trait in {**b.traits, **a.traits}:
        yield ascii(trait)[1:-1], a.traits.get(trait), b.traits.get(trait)
    yield "the number of cache groups", len(a.groups), len(b.groups)
    for group_a, group_b in zip(a.groups, b.groups, strict=True):
        yield "the number of layers", len(group_a), len(group_b)
        for layer_a, layer_b in zip(group_a, group_b, strict=True):
            yield "a layer's name", layer_a.name, layer_b.name
            for field in ("dtype", "block_shape", "axis_order"):
                values = getattr(layer_a, field), getattr(layer_b, field)
                yield f"{field} of layer {layer_b.name!r}", *values
