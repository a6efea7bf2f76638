"""One process's cache: its layers in groups, the checks on block ids, and plans over them."""

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from kvferry.errors import ConfigError, UsageError
from kvferry.layout.description import Cuts, Layout, Place, RevisedTrait
from kvferry.layout.plan import Plan, Span, plan_of
from kvferry.layout.views import View, view_of

# Block ids, or with several cache groups one list of them for each group.
Blocks = Sequence[int] | Sequence[Sequence[int]]


class Cache:
    """The memory of one cache. The layers of a group share their block ids.

    Without `groups`, all layers are one group.
    """

    def __init__(
        self,
        layers: Mapping[str, Any],
        groups: Sequence[Sequence[str]] | None = None,
        traits: Mapping[str, object] | None = None,
        cuts: Mapping[str, Cuts] | None = None,
        place: Place | None = None,
    ) -> None:
        names = list(layers) if isinstance(layers, Mapping) else []
        if not names or not all(isinstance(name, str) for name in names):
            raise ConfigError("layers must map at least one name to an array or tensor")
        groups = [names] if groups is None else groups
        if not isinstance(groups, Sequence) or not all(isinstance(g, list | tuple) for g in groups):
            raise ConfigError("groups must be lists of layer names")
        if not isinstance(traits or {}, Mapping):
            raise ConfigError("traits must map names to values")
        named = Counter(name for group in groups for name in group)
        if not all(groups) or named != Counter(names):
            raise ConfigError("groups must name every layer once, and none may be empty")
        if cuts and set(cuts) != set(layers):
            raise ConfigError("cuts must be declared for every layer, or for none")
        self.has_cuts, cuts = bool(cuts), cuts or {}
        aliases = Counter((one.alias, one.if_draft) for one in cuts.values() if one.alias)
        if aliases and len(aliases) < len(names):
            raise ConfigError("every layer needs an alias of its own, if any has one")
        # Sorted, so that the order in which a peer built its mapping does not matter.
        self.groups = [
            [view_of(name, layers[name], cuts.get(name)) for name in sorted(group)]
            for group in groups
        ]
        if cuts and any(len({v.layer.block_tokens for v in one}) > 1 for one in self.groups):
            raise ConfigError("the layers of a group must have blocks of as many tokens")
        traits = {str(name): value for name, value in (traits or {}).items()}
        revised = {
            name: str(one.revised) for name, one in traits.items() if isinstance(one, RevisedTrait)
        }
        self.layout = Layout(
            tuple(tuple(view.layer for view in group) for group in self.groups),
            {name: str(value) for name, value in traits.items()},
            place or Place(),
            revised or msgspec.UNSET,
        )
        self._tensors = [view for view in self.views if hasattr(view.array, "data_ptr")]
        self._limits = [min(view.blocks for view in group) for group in self.groups]
        self._block_bytes = [sum(view.block_bytes for view in group) for group in self.groups]
        self._spans = np.array(
            [_span(view, i) for i, group in enumerate(self.groups) for view in group], np.int64
        )

    @property
    def views(self) -> list[View]:
        return [view for group in self.groups for view in group]

    def check_writable(self) -> None:
        for group in self.groups:
            owners: dict[int, str] = {}
            for view in group:
                name = view.layer.name
                if not view.writable:
                    raise ConfigError(f"layer {name!r} is read-only")
                if (other := owners.setdefault(view.address, name)) != name:
                    raise ConfigError(f"layers {other!r} and {name!r} are the same memory")

    def check(self, blocks: Blocks, allow_empty: bool = False) -> list[list[int]]:
        """Return `blocks` as one list for each group, or say what is wrong with them."""
        for view in self._tensors:
            # As after `share_memory_` or `resize_`. The old address would be freed memory.
            if view.array.data_ptr() != view.address:
                raise UsageError(f"the storage of layer {view.layer.name!r} has moved")
        groups = _as_groups(blocks)
        if not allow_empty and not any(groups):
            raise UsageError("the list of block ids is empty")
        if not any(groups):
            return [[] for _ in self._limits]
        if len(groups) != len(self._limits):
            raise UsageError(
                f"the cache has {len(self._limits)} groups, but got block ids for {len(groups)}"
            )
        for ids, limit in zip(groups, self._limits, strict=True):
            if ids and (min(ids) < 0 or max(ids) >= limit):
                wrong = next(block for block in ids if not 0 <= block < limit)
                raise UsageError(f"block id {wrong} is out of range: the cache has {limit} blocks")
            if len(set(ids)) < len(ids):
                raise UsageError(f"block id {Counter(ids).most_common(1)[0][0]} is repeated")
        return groups

    def size_bytes(self, blocks: Sequence[Sequence[int]]) -> int:
        return sum(map(operator.mul, map(len, blocks), self._block_bytes))

    def plan(self, blocks: Sequence[list[int]]) -> Plan:
        """`blocks` must have passed `check`."""
        return plan_of(self._spans, blocks)


def _span(view: View, group: int) -> Span:
    return Span(view.address, view.stride, view.run_bytes, view.runs, view.run_stride, group)


def _as_groups(blocks: Any) -> list[list[int]]:
    if type(blocks) is list and set(map(type, blocks)) <= {int}:
        return [blocks.copy()]  # the usual case, at a tenth of the cost
    try:
        items = _as_list(blocks)
        nested = items and (isinstance(items[0], Sequence) or np.ndim(items[0]) > 0)
        return [_as_ids(group) for group in items] if nested else [_as_ids(items)]
    except TypeError as error:
        raise UsageError(f"block ids must be a list of integers: {error}") from None


def _as_list(items: Any) -> list[Any]:
    if isinstance(items, str | bytes | set | frozenset | Mapping):
        raise TypeError(f"got {type(items).__name__}")
    return list(items.tolist() if hasattr(items, "tolist") else items)


def _as_ids(items: Any) -> list[int]:
    ids = _as_list(items)
    kinds = set(map(type, ids))
    if bool in kinds:
        raise TypeError("got a mask")
    return ids if kinds <= {int} else list(map(operator.index, ids))
