"""SGLang's buffers, which come as pointers, as the layers and groups of one kvferry cache.

The groups are the KV pages, the request's auxiliary row, and each kind of extra state.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kvferry.engines.sglang.aux_rows import AuxRows
from kvferry.errors import ConfigError
from kvferry.layout import Cache, Cuts, Place

# State that has pages as the KV has, of which the last ones move; and state with one slot.
_PAGED = (
    *("swa", "dsa", "block_scale", "block_scale_swa"),
    *("qsa_compressed", "minimax_dense_kv"),
)
_SLOTTED = ("mamba", "request_row", "qsa_pending")

_Buffers = Iterable[tuple[int, int, int]]  # the address, the size, and the size of one item


@dataclass(frozen=True)
class MemoryInfo:
    """What SGLang's `KVArgs` leave out."""

    device: Any
    aux_device: Any
    heads: Mapping[int, int]  # by address, of buffers known to be [tokens, heads, content]
    traits: Mapping[str, object]


class PagedCache:
    """One rank's SGLang buffers as a kvferry cache, and its page indices as block ids."""

    def __init__(self, args: Any, memory: MemoryInfo, place: Place) -> None:
        self._page_tokens: int = args.page_size
        self._memory = memory
        self._layers: dict[str, Any] = {}
        self._cuts: dict[str, Cuts] = {}
        self._groups: list[list[str]] = []
        self._states: list[tuple[int, bool]] = []  # SGLang's index, and whether it is slotted
        self._add_group("kv", _zip(args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens))
        self._add_aux(_zip(args.aux_data_ptrs, args.aux_data_lens, args.aux_item_lens))
        states = _zip(args.state_data_ptrs, args.state_data_lens, args.state_item_lens)
        for at, (kind, lists) in enumerate(_zip(args.state_types, states)):
            self._add_state(at, kind.value, _zip(*lists))
        traits = {
            "engine": "sglang",
            **memory.traits,
            "page_size": args.page_size,
            "auxiliary data": args.aux_item_lens,
            "extra state": [kind.value for kind in args.state_types],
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

    def chunk(self, pages: Any, skip: int) -> tuple[list[list[int]], list[int]]:
        """Some KV pages: their blocks and how many to skip before them, for each group."""
        others = len(self._groups) - 1
        return [_ids(pages), *([] for _ in range(others))], [skip, *[0] * others]

    def last_chunk(
        self, pages: Any, skip: int, row: int, states: Sequence[Any] | None, tokens: int
    ) -> tuple[list[list[int]], list[int]]:
        """Likewise, a request's last KV pages with all the rest."""
        blocks, skips = [_ids(pages), [row]], [skip, 0]
        for at, is_slotted in self._states:
            blocks.append(_ids(states[at]) if states else [])
            skips.append(0 if is_slotted else self.count(tokens) - len(blocks[-1]))
        return blocks, skips

    def _add_aux(self, buffers: _Buffers) -> None:
        views = [_view(*buffer, self._memory.aux_device) for buffer in buffers]
        self.aux = AuxRows(views, self._memory.device)
        self._layers["aux"] = self.aux.layer
        self._cuts["aux"] = Cuts(by_head=True, is_state=True)  # Every rank has the same.
        self._groups.append(["aux"])

    def _add_state(self, at: int, kind: str, buffers: _Buffers) -> None:
        if kind not in _PAGED + _SLOTTED:
            raise ConfigError(f"the kvferry backend cannot move this model's {kind!r} state")
        if self._add_group(f"{kind}.{at}", buffers, is_slotted=kind in _SLOTTED):
            self._states.append((at, kind in _SLOTTED))

    def _add_group(self, stem: str, buffers: _Buffers, is_slotted: bool = False) -> bool:
        names: dict[int, str] = {}
        tokens = 1 if is_slotted else self._page_tokens
        for at, (address, size_bytes, item_bytes) in enumerate(buffers):
            if not (size_bytes and item_bytes) or address in names:  # It uses another's cache.
                continue
            name = names[address] = f"{stem}.{at}"
            if item_bytes % tokens:
                raise ConfigError(f"buffer {name} does not have pages of {tokens} tokens")
            heads = self._memory.heads.get(address)
            items = _view(address, size_bytes, item_bytes, self._memory.device)
            self._layers[name] = items.view(len(items), 1, tokens, heads or 1, -1).transpose(2, 3)
            self._cuts[name] = Cuts(by_head=heads is not None, is_state=is_slotted)
        if names:
            self._groups.append(list(names.values()))
        elif stem == "kv":
            raise ConfigError("the kvferry backend needs a model with at least one layer of KV")
        return bool(names)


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
