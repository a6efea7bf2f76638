"""SGLang's buffers, which come as pointers, as the layers and groups of one kvferry cache.

The groups are the KV pages, the request's auxiliary row, and each kind of extra state. A layer's
name is its place in SGLang's lists, which is all that the first release compares. Its alias says
which part of which of the model's layers it is, whatever the engine's stages and draft.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from kvferry.engines.sglang.aux_rows import AuxRows
from kvferry.errors import ConfigError
from kvferry.layout import Cache, Cuts, Place, Section, Shard
from kvferry.layout.description import RevisedTrait

# State has pages as the KV has, or a ring with a row for each token, and the last ones move. Or it
# has one slot for each request.
_PAGED = (
    *("kv", "swa", "dsa", "block_scale", "block_scale_swa"),
    *("qsa_compressed", "minimax_dense_kv", "minimax_index_k"),
)
_RINGS = ("swa_ring", "draft_ring", "corrector_ring", "dsa_tail")
_SLOTTED = ("mamba", "request_row", "qsa_pending", "c128_state")

_NO_HIDDEN_STATES_BYTES = 64  # what an engine without a draft has in their place

_Buffers = Iterable[tuple[int, int, int]]  # the address, the size, and the size of one item


@dataclass(frozen=True)
class BufferInfo:
    """What one buffer holds, and how the engine's ranks divide it."""

    alias: str
    heads: int | None = None  # if it is known to be [tokens, heads, content]
    is_replicated: bool = False  # Every TP rank has all of it.
    sections: tuple[Section, ...] = ()
    shard: Shard = field(default_factory=Shard)
    is_draft: bool = False


class WholeRing(NamedTuple):
    """A ring that moves whole: each request has `rows` rows, after `first_row` that none has."""

    first_row: int
    rows: int


@dataclass(frozen=True)
class MemoryInfo:
    """What SGLang's `KVArgs` leave out."""

    device: Any
    aux_device: Any
    buffers: Mapping[int, BufferInfo]  # by address, of those that this rank moves
    traits: Mapping[str, object]
    hidden_states_at: int  # among the auxiliary buffers
    state_kinds: Sequence[str]  # of the whole engine, without its draft's
    has_aux: bool = True  # Of several prefill stages, only one gives the first token.
    has_draft: bool = False
    is_draft_optional: bool = False  # It can decode what an engine without a draft has computed.
    shards: int = 1  # ranks that take a request's tokens in turn, so that a page spans them all
    windows: Mapping[str, int] = field(default_factory=dict)  # tokens, by kind of state
    tail_slots: int = 1  # in a request's row of `dsa_tail`
    draft_ring: WholeRing | None = None
    swa_ring_rows: int = 0  # for each request, if its window is a ring


class PagedCache:
    """One rank's SGLang buffers as a kvferry cache, and its page indices as block ids."""

    def __init__(self, args: Any, memory: MemoryInfo, place: Place) -> None:
        self.has_draft, self.is_draft_optional = memory.has_draft, memory.is_draft_optional
        self.shards = memory.shards
        self._page_tokens: int = args.page_size * memory.shards
        self._memory, self._place = memory, place
        self._layers: dict[str, Any] = {}
        self._cuts: dict[str, Cuts] = {}
        self._groups: list[list[str]] = []
        self._states: list[int] = []  # the places in SGLang's lists of those that have a group
        kv = _zip(args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens)
        self._has_kv = self._add_group("kv", "kv", kv)
        self._add_aux(_zip(args.aux_data_ptrs, args.aux_data_lens, args.aux_item_lens))
        self._kinds = kinds = [kind.value for kind in args.state_types]
        states = _zip(args.state_data_ptrs, args.state_data_lens, args.state_item_lens)
        for at, (kind, lists) in enumerate(_zip(kinds, states)):
            if self._add_group(kind, f"{kind}.{at}", _zip(*lists)):
                self._states.append(at)
        if not self._groups:
            raise ConfigError("the kvferry backend needs a layer with a cache on every rank")
        aux_sizes = list(args.aux_item_lens)
        del aux_sizes[memory.hidden_states_at]
        traits = {
            "engine": "sglang",
            **memory.traits,
            "page_size": args.page_size,
            "auxiliary data": RevisedTrait(args.aux_item_lens, aux_sizes),
            "extra state": RevisedTrait(kinds, sorted(memory.state_kinds)),
        }
        self.description: dict[str, Any] = {
            "layers": self._layers,
            "groups": self._groups,
            "traits": traits,
            "cuts": self._cuts,
            "place": place,
        }
        cache = Cache(**self.description)
        self.layout, self.size_bytes = cache.layout, cache.size_bytes

    def count(self, tokens: int) -> int:
        return -(-tokens // self._page_tokens)

    def in_whole_pages(self, tokens: int) -> int:
        """The other engine's pages may span fewer ranks."""
        return tokens - tokens % self._page_tokens

    def chunk(self, pages: Any, skip: int) -> tuple[list[list[int]], list[int]]:
        """Some KV pages: their blocks and how many to skip before them, for each group."""
        blocks: list[list[int]] = [[] for _ in self._groups]
        skips = [0] * len(blocks)
        if self._has_kv:
            blocks[0], skips[0] = _ids(pages), skip
        return blocks, skips

    def last_chunk(
        self, pages: Any, skip: int, row: int, states: Sequence[Any] | None, tokens: int
    ) -> tuple[list[list[int]], list[int]]:
        """Likewise, a request's last KV pages with all the rest."""
        groups = [(_ids(pages), skip)] if self._has_kv else []
        groups += [([row], 0)] if self._memory.has_aux else []
        ids = [_ids(one) for one in states or [None] * len(self._kinds)]
        if ring_rows := self._memory.swa_ring_rows:
            # DeepSeek-V4's compressors then keep their state by request. SGLang still gives the
            # window's pages for it, which are all page 0.
            slots = [one // ring_rows for one in ids[self._kinds.index("swa_ring")][:1]]
            ids[self._kinds.index("swa")] = slots
        groups += [self._state_blocks(self._kinds[at], ids[at], tokens) for at in self._states]
        return [blocks for blocks, _ in groups], [skip for _, skip in groups]

    def unpack_aux(self, row: int, sender_lacks_draft: bool) -> None:
        (self._aux_without_draft if sender_lacks_draft else self.aux).unpack(row)

    def _state_blocks(self, kind: str, ids: list[int], tokens: int) -> tuple[list[int], int]:
        if ring := self._whole_ring(kind):
            return [(row - ring.first_row) // ring.rows for row in ids[:: ring.rows]], 0
        if kind == "dsa_tail" and ids:
            request, start, count, wrapped_start, wrapped_count, slots = ids
            live = [
                *range(start, start + count),
                *range(wrapped_start, wrapped_start + wrapped_count),
            ]
            ids = [request * slots + slot for slot in live]
        if self._is_slotted(kind):
            # A compressor holds nothing where the prompt ends with one of its blocks.
            return ids, int(kind == "c128_state" and not ids)
        return ids, (tokens if kind in _RINGS else self.count(tokens)) - len(ids)

    def _is_slotted(self, kind: str) -> bool:
        return kind in _SLOTTED or (kind == "swa" and self._memory.swa_ring_rows > 0)

    def _whole_ring(self, kind: str) -> WholeRing | None:
        return self._memory.draft_ring if kind == "draft_ring" else None

    def _add_aux(self, buffers: _Buffers) -> None:
        memory = self._memory
        views = [_view(*buffer, memory.aux_device) for buffer in buffers]
        self.aux = self._aux_without_draft = AuxRows(views, memory.device)
        layers: list[tuple[str, AuxRows, bool | None]] = [
            ("aux", self.aux, memory.has_draft or None)
        ]
        if memory.is_draft_optional:
            at = memory.hidden_states_at
            views = [*views[:at], views[at][:, :_NO_HIDDEN_STATES_BYTES], *views[at + 1 :]]
            self._aux_without_draft = AuxRows(views, memory.device)
            layers.append(("aux without a draft", self._aux_without_draft, False))
        if memory.has_aux:
            for name, rows, if_draft in layers:  # Every rank has the same.
                self._layers[name] = rows.layer
                self._cuts[name] = Cuts(by_head=True, is_state=True, alias="aux", if_draft=if_draft)
            self._groups.append([name for name, _, _ in layers])

    def _add_group(self, kind: str, stem: str, buffers: _Buffers) -> bool:
        if kind not in _PAGED + _RINGS + _SLOTTED:
            raise ConfigError(f"the kvferry backend cannot move this model's {kind!r} state")
        names: dict[int, str] = {}
        for at, (address, size_bytes, item_bytes) in enumerate(buffers):
            info = self._memory.buffers.get(address)
            if info is None or not (size_bytes and item_bytes) or address in names:
                continue  # It uses another's cache, or another rank moves it.
            # A stage's lists do not begin with the model's first layer.
            name = names[address] = f"{stem}.{at}" if self._place.stages == 1 else info.alias
            items = self._items(kind, address, size_bytes, item_bytes)
            self._layers[name], self._cuts[name] = self._layer(kind, info, items)
        if names:
            self._groups.append(list(names.values()))
        return bool(names)

    def _items(self, kind: str, address: int, size_bytes: int, item_bytes: int) -> Any:
        """[blocks, bytes]"""
        if ring := self._whole_ring(kind):
            unused_bytes = ring.first_row * item_bytes
            address, size_bytes = address + unused_bytes, size_bytes - unused_bytes
            item_bytes *= ring.rows
        elif kind == "dsa_tail":
            item_bytes //= self._memory.tail_slots
        return _view(address, size_bytes, item_bytes, self._memory.device)

    def _layer(self, kind: str, info: BufferInfo, items: Any) -> tuple[Any, Cuts]:
        is_state = self._is_slotted(kind) or self._whole_ring(kind) is not None
        tokens = 1 if is_state or kind in _RINGS else self._page_tokens // info.shard.count
        # A page of compressed tokens has no row for each.
        rows = tokens if items.shape[1] % tokens == 0 else 1
        cuts = Cuts(
            # The first release knows no shards, so it must find another packing.
            packing=f"{self.shards} shards" if self.shards > 1 and kind == "kv" else "",
            family="pages" if kind == "kv" else "",
            by_head=info.heads is not None or info.is_replicated,
            by_token=info.heads is not None and kind == "kv",
            is_state=is_state,
            tokens_per_row=tokens // rows,
            sections=info.sections,
            shard=info.shard,
            alias=info.alias,
            if_draft=info.is_draft or None,
            last_tokens=self._memory.windows.get(kind, 0),
        )
        return items.view(len(items), 1, rows, info.heads or 1, -1).transpose(2, 3), cuts


def _zip(*lists: Iterable[Any]) -> Iterable[Any]:
    return zip(*lists, strict=True)


def _ids(indices: Any) -> list[int]:
    ids: list[int] = np.asarray([] if indices is None else indices).reshape(-1).tolist()
    return ids


def _view(address: int, size_bytes: int, item_bytes: int, device: Any) -> Any:
    """[items, bytes] over memory that SGLang keeps until the process exits."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size_bytes)
    flat = torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
    return flat[: size_bytes - size_bytes % item_bytes].view(-1, item_bytes)
