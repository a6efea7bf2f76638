"""What each buffer of SGLang's memory pools holds, and how TP ranks divide it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.static_kv_storage import StaticKVStorage
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from kvferry.engines.sglang.cache_layout import BufferInfo
from kvferry.layout import Section
from kvferry.layout.views import SECTION_ALIGNMENT

# Every TP rank runs these indexers, compressors and rings whole.
_REPLICATED = (
    *("dsa", "dsa_tail", "qsa_pending", "qsa_compressed", "minimax_index_k"),
    *("swa_ring", "c128_state", "corrector_ring", "request_row"),
)
_IN_WINDOW = ("swa", "block_scale_swa")
# The ranks divide the channels of these convolutions in order.
_PLAIN_CONVOLUTIONS = ("MambaMixer1", "Lfm2ShortConv", "Lfm2MoeShortConv")
_CHANNELS = 8  # So many count as a head, to keep the alignment.

_Inputs = list[tuple[int, int]]  # the channels of each of a convolution's inputs, and of one head


@dataclass(frozen=True)
class PoolBuffer:
    """One of the buffers that SGLang gives a backend."""

    kind: str  # "kv", or SGLang's type of state
    layer: int | None  # of the model, if that is known
    info: BufferInfo


def describe_buffers(queue: Any, args: Any, ranks: int) -> dict[int, PoolBuffer]:
    """By address. `ranks` is the attention's TP size."""
    scheduler, pool = queue.scheduler, queue.token_to_kv_pool
    targets = _target_layers(scheduler)
    heads = _heads(pool) | _heads(queue.draft_token_to_kv_pool)
    sections, whole_states = _recurrent_states(scheduler, ranks)
    is_latent = isinstance(pool, DeepSeekV4TokenToKVPool)
    is_ring_whole = queue.draft_kv_ring is not None and not queue.draft_kv_ring.paged
    found: dict[int, PoolBuffer] = {}
    counts: Counter[str] = Counter()
    for kind, address in _listed(args):
        if address in found:
            continue
        layer, is_draft = targets.get(address), address not in targets
        stem = f"draft.{kind}" if is_draft else kind if layer is None else f"layer{layer}.{kind}"
        is_replicated = kind in _REPLICATED or address in whole_states
        is_replicated |= is_latent and (not is_draft or kind == "swa")
        is_replicated |= is_ring_whole and kind == "draft_ring"
        info = BufferInfo(f"{stem}.{counts[stem]}", heads.get(address), is_replicated)
        if kind == "draft_ring":  # Its items are rows, or whole rings, and not pages.
            info = replace(info, heads=None)
        info = replace(info, sections=sections.get(address, ()), is_draft=is_draft)
        found[address] = PoolBuffer(kind, layer, info)
        counts[stem] += 1
    return found


def full_attention_pool(pool: Any) -> Any:
    return getattr(pool, "full_kv_pool", pool)


def _listed(args: Any) -> Iterator[tuple[str, int]]:
    """Each buffer's kind and address. A layer that needs no cache has an empty one."""
    kinds = ["kv", *(kind.value for kind in args.state_types)]
    addresses, sizes = (
        [args.kv_data_ptrs, *args.state_data_ptrs],
        [args.kv_data_lens, *args.state_data_lens],
    )
    for kind, *lists in zip(kinds, addresses, sizes, strict=True):
        yield from ((kind, address) for address, size in zip(*lists, strict=True) if size)


def _target_layers(scheduler: Any) -> dict[int, int | None]:
    """By address, the layer of each buffer that SGLang would list without a draft."""
    allocator = scheduler.token_to_kv_pool_allocator
    storage = StaticKVStorage(scheduler.req_to_token_pool, allocator)
    regions = [("kv", storage.regions(storage.owner))]
    regions += [
        (one.state_type.value, storage.regions(one.sub_pool)) for one in storage.wire_entries()
    ]
    found: dict[int, int | None] = {}
    for kind, region in regions:
        layers: Sequence[int | None] = region.layer_ids or _layers_of(allocator, kind)
        if not layers or len(region.ptrs) % len(layers):
            layers = [None]
        # A list has all the layers' keys, for example, and then all their values.
        for at, (address, size) in enumerate(zip(region.ptrs, region.lens, strict=True)):
            if size:
                found.setdefault(address, layers[at % len(layers)])
    return found


def _layers_of(allocator: Any, kind: str) -> list[int]:
    """The layers in one of the lists for which SGLang names none. Empty if they are not known."""
    pool = allocator.get_kvcache()
    if kind == "mamba":
        return list(allocator.state.pool.get_state_layer_ids())
    if type(pool) is DeepSeekV4TokenToKVPool:
        return _compressed_layers(pool, kind)
    if isinstance(pool, SWAKVPool):
        in_window = kind in _IN_WINDOW
        places = {at: layer for layer, (at, swa) in pool.layers_mapping.items() if swa == in_window}
        return [places[at] for at in sorted(places)]
    if hasattr(pool, "full_attention_layer_id_mapping"):
        return list(pool.full_attention_layer_id_mapping)
    if not isinstance(pool, MHATokenToKVPool | MLATokenToKVPool):
        return []
    layers = list(range(pool.start_layer, pool.start_layer + pool.layer_num))
    if getattr(pool, "layer_shard_enabled", False) and kind != "dsa_tail":
        return [layer for layer in layers if pool._is_layer_owned(layer)]
    return layers


def _compressed_layers(pool: Any, kind: str) -> list[int]:
    """DeepSeek-V4 lists its buffers by compression ratio and by what they hold."""
    if not set(pool.compression_ratios) <= {0, 4, 128}:  # Other layers share their caches.
        return []
    if kind == "swa_ring":
        return list(pool.stage_layer_ids)
    if kind == "kv":
        found = []
        for ratio in pool.kv_pools:
            layers = [at for at in pool.stage_layer_ids if pool.compression_ratios[at] == ratio]
            found += layers * (2 if pool._unified_kv_fp8 else 1)
            if layers and (indexer := pool.index_pools.get(ratio)) is not None:
                found += layers * (len(indexer.contiguous_page_row_buffers()) // len(layers))
        return found
    states = [
        layer
        for pools in (pool.compress_state_pools, pool.indexer_compress_state_pools)
        for layer, one in enumerate(pools)
        if one is not None and one.request_scoped == (kind == "c128_state")
    ]
    has_window = kind == "swa" and pool.swa_kv_pool is not None
    return [*pool.swa_layer_ids(), *states] if has_window else states


def _heads(outer: Any) -> dict[int, int]:
    """By address, of the buffers that are known to be [tokens, heads, content]."""
    heads: dict[int, int] = {}
    pool: Any
    for pool in (outer, *(getattr(outer, f"{name}_kv_pool", None) for name in ("full", "swa"))):
        if type(pool) is MHATokenToKVPool and pool.kv_cache_layout == "nhd":
            heads |= {one.data_ptr(): pool.head_num for one in pool.k_buffer + pool.v_buffer}
        elif isinstance(pool, MLATokenToKVPool):  # One head, whole on every rank.
            heads |= {one.data_ptr(): 1 for one in pool.kv_buffer}
    return heads


def _recurrent_states(
    scheduler: Any, ranks: int
) -> tuple[Mapping[int, tuple[Section, ...]], set[int]]:
    """By address, the sections of those that the ranks divide, and those that all have whole."""
    if (state := scheduler.token_to_kv_pool_allocator.state) is None:
        return {}, set()
    pool, sections, whole = state.pool, {}, set()
    mixers = {type(one).__name__ for one in scheduler.tp_worker.model_runner.model.modules()}
    for field, tensor, axis, _ in pool._iter_transfer_state_entries():
        if axis is None:
            whole.add(tensor.data_ptr())
        elif tensor.is_contiguous():
            length = tensor.shape[1 + axis]
            inputs = (
                _convolution_inputs(pool, length, ranks, mixers)
                if field == "conv"
                else [(length, 1)]
            )
            sections[tensor.data_ptr()] = _sections(tensor, axis, inputs)
    return sections, whole


def _convolution_inputs(pool: Any, channels: int, ranks: int, mixers: Iterable[str]) -> _Inputs:
    """The ranks divide each input on its own. Where SGLang names none, the layer's class tells.

    For any other class there are none, and its state moves between equal TP sizes only.
    """
    if pool.conv_shard_groups:
        return [(count // ranks, _CHANNELS) for count in pool.conv_shard_groups]
    if "MambaMixer2" in mixers:
        # x by head, then B and C by group. A model with one group repeats it on every rank.
        heads, head_size, state_size = pool.mamba_cache.temporal.shape[2:]
        groups = (channels - heads * head_size) // 2
        return [(heads * head_size, head_size), (groups, state_size), (groups, state_size)]
    return [(channels, _CHANNELS)] if set(mixers) & set(_PLAIN_CONVOLUTIONS) else []


def _sections(tensor: Any, axis: int, inputs: _Inputs) -> tuple[Section, ...]:
    """Of a state [slots, ...] whose `axis`, after the slots, has these inputs in a row."""
    length, runs = tensor.shape[1 + axis], math.prod(tensor.shape[1 : 1 + axis])
    if sum(count for count, _ in inputs) != length or any(n < 1 or n % size for n, size in inputs):
        return ()
    step_bytes = tensor[0].nbytes // (runs * length)
    run_stride = length * step_bytes if runs > 1 else 0
    sections, offset = [], 0
    for count, size in inputs:
        sections.append(Section(offset, count // size, size * step_bytes, runs, run_stride))
        offset += count * step_bytes
    return () if any(one.head_bytes % SECTION_ALIGNMENT for one in sections) else tuple(sections)
