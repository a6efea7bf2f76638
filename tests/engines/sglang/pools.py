"""SGLang's real memory pools without a model, and where each keeps the bytes of a request.

A `Part` is found through a pool's own attributes, and never through the lists that SGLang gives a
backend. So the parts are a reference for what the backend makes of those lists.
"""

import zlib
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar
from unittest import mock

import tests.engines.sglang.ranks  # noqa: F401  # isort: skip  # It prepares SGLang for the CPU.
import torch
from sglang.srt import runtime_context as context
from sglang.srt.configs import mamba_utils
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.dsa_cache_layer_split import LayerSplitDSATokenToKVPool
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.speculative.dflash_draft_ring import DFlashDraftKVRing

LAYERS, PAGES, ROWS, HEADS, WINDOW = 6, 12, 4, 4, 128
_NOISE = torch.randint(
    1, 256, (1 << 21,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
)
_ON_CPU = {"device": "cpu", "enable_memory_saver": False}
_BF16 = {"dtype": torch.bfloat16, **_ON_CPU}


@dataclass
class Part:
    """Some rows of a tensor, whose second axis is the one that TP ranks divide."""

    name: str
    tensor: Any
    rows: Any
    positions: Any  # what each of those rows stands for, on any rank of any engine
    columns: Any = (0,)  # likewise

    def __post_init__(self):
        self.rows, self.positions = torch.as_tensor(self.rows), torch.as_tensor(self.positions)
        self._bytes = self.tensor.view(torch.uint8).view(len(self.tensor), len(self.columns), -1)

    @property
    def size_bytes(self):
        return len(self.rows) * self._bytes[0].numel()

    def pattern(self):
        """Bytes other than 0 that depend on the name and on their place in the whole model."""
        places = self.positions[:, None] * 7919 + torch.tensor(self.columns) * 104729
        starts = (places + zlib.crc32(self.name.encode())) % 1000003
        return _NOISE.unfold(0, self._bytes.shape[2], 1)[starts]

    def paint(self, is_spoiled=False):
        pattern = self.pattern()
        pattern[-1:, :, -1] ^= 0xFF * is_spoiled
        self._bytes[self.rows] = pattern

    def is_painted(self):
        return self._bytes[self.rows].equal(self.pattern())


@dataclass
class Placed:
    """Where an engine has put one request."""

    row: int
    slots: Any  # one for each token
    first: int  # The decode engine has cached the tokens before this one.

    @property
    def tokens(self):
        return len(self.slots)

    def by_token(self, name, tensor, columns=(0,), *, first=0, shard=(0, 1), slots=None):
        index, count = shard
        positions = torch.arange(max(first, self.first), self.tokens)
        positions = positions[positions % count == index]
        slots = self.slots if slots is None else slots
        return Part(name, tensor, slots[positions] // count, positions, columns)

    def by_page(self, name, tensor, page_tokens, *, first=0, slots=None):
        positions = torch.arange(max(first, self.first), self.tokens, page_tokens)
        slots = self.slots if slots is None else slots
        return Part(name, tensor, slots[positions] // page_tokens, positions)

    def in_ring(self, name, tensor, ring_rows, tokens):
        positions = torch.arange(max(self.tokens - tokens, 0), self.tokens)
        return Part(name, tensor, self.row * ring_rows + positions % ring_rows, positions)


def _share(total):
    """This rank's heads. Several ranks have the same one if there are too few."""
    parallel = context.get_parallel()
    first = parallel.attn_tp_rank * total // parallel.attn_tp_size
    return list(range(first, first + max(total // parallel.attn_tp_size, 1)))


class Memory:
    """One rank's pools, made under its parallel context. This one has full attention."""

    page_tokens, mixer, name = 4, "Attention", ""
    draft = ring = window = None

    def __init__(self, layers=None, name=""):
        parallel = context.get_parallel()
        count = LAYERS // parallel.pp_size
        self.layers = layers or range(parallel.pp_rank * count, (parallel.pp_rank + 1) * count)
        self.name, self.heads = name, _share(HEADS)
        self.shard = parallel.attn_dcp_rank, parallel.attn_dcp_size
        self.size = PAGES * self.page_tokens
        self.requests = memory_pool.ReqToTokenPool(ROWS, self.size * self.shard[1], **_ON_CPU)
        self.pool = self.make_pool()
        self.allocator = self.make_allocator()
        kv_storage_of(self.requests, self.allocator).bind_window_retention(self.window, None)

    @property
    def stage(self):
        first, count = self.layers[0], len(self.layers)
        return {"layer_num": count, "start_layer": first, "end_layer": first + count}

    def make_pool(self):
        sizes = {"head_num": len(self.heads), "head_dim": 8, "enable_alt_stream": False}
        return memory_pool.MHATokenToKVPool(
            self.size, self.page_tokens, **sizes, **self.stage, **_BF16
        )

    def make_allocator(self):
        sizes = self.size * self.shard[1], self.page_tokens * self.shard[1]
        return PagedTokenToKVPoolAllocator(*sizes, torch.bfloat16, "cpu", self.pool, False)

    def place(self, request):
        self.requests.req_to_token[request.row, : request.tokens] = request.slots.int()

    def parts(self, request):
        for layer in self.layers:
            yield from self.attention(request, layer)

    def attention(self, request, layer, **options):
        for name, get in (("k", self.pool.get_key_buffer), ("v", self.pool.get_value_buffer)):
            yield request.by_token(f"{self.name}{name} {layer}", get(layer), self.heads, **options)


class SlidingWindow(Memory):
    window = 6

    def make_pool(self):
        full, swa = ([at for at in self.layers if (at % 3 == 2) == is_full] for is_full in (1, 0))
        sizes = self.size, self.size, self.page_tokens, torch.bfloat16, len(self.heads), 8
        return SWAKVPool(*sizes, swa, full, "cpu", enable_alt_stream=False)

    def make_allocator(self):
        sizes = self.size, self.size, self.page_tokens
        return SWATokenToKVPoolAllocator(
            *sizes, torch.bfloat16, "cpu", self.pool, False, self.requests
        )

    def window_slots(self, request):
        page, within = request.slots // self.page_tokens, request.slots % self.page_tokens
        return (PAGES - page) * self.page_tokens + within

    def in_window(self, request):
        first = max(request.tokens - self.window, 0) // self.page_tokens * self.page_tokens
        return {"first": first, "slots": self.window_slots(request)}

    def place(self, request):
        super().place(request)
        self.allocator.set_full_to_swa_mapping(request.slots, self.window_slots(request))

    def parts(self, request):
        for layer in self.layers:
            options = {} if layer % 3 == 2 else self.in_window(request)
            yield from self.attention(request, layer, **options)


class Latent(Memory):
    """MLA."""

    def make_pool(self):
        sizes = {"kv_lora_rank": 24, "qk_rope_head_dim": 8}
        return memory_pool.MLATokenToKVPool(
            self.size, self.page_tokens, **sizes, **self.stage, **_BF16
        )

    def attention(self, request, layer):
        tensor = self.pool.get_key_buffer(layer)
        yield request.by_token(f"{self.name}latent {layer}", tensor, shard=self.shard)


class Sparse(Memory):
    """DeepSeek-V3.2's MLA and index, where one layer uses the index of another."""

    page_tokens, pool_class = 64, memory_pool.DSATokenToKVPool

    def make_pool(self, **options):
        sizes = {"kv_lora_rank": 24, "qk_rope_head_dim": 8, "kv_cache_dim": 32}
        skipped = [layer == 1 for layer in self.layers]
        options |= {"index_head_dim": 128, "skip_topk_layers": skipped, **self.stage, **_BF16}
        return self.pool_class(self.size, self.page_tokens, **sizes, **options)

    def sparse(self, layer):
        return self.pool, layer - self.layers[0]

    def attention(self, request, layer):
        pool, at = self.sparse(layer)
        if len(latent := pool.kv_buffer[at]):
            yield request.by_token(f"{self.name}latent {layer}", latent)
        if len(index := pool.index_k_with_scale_buffer[at]):
            yield request.by_page(f"{self.name}index {layer}", index, self.page_tokens)


class SplitSparse(Sparse):
    """Each CP rank has some of the layers."""

    pool_class = LayerSplitDSATokenToKVPool

    def make_pool(self):
        parallel = context.get_parallel()
        with mock.patch.object(self.pool_class, "_init_layer_broadcast_comm"):
            rank, size = parallel.attn_cp_rank, parallel.attn_cp_size
            return super().make_pool(layer_shard_rank=rank, layer_shard_size=size)


class PooledIndex(Sparse):
    """An index of pooled keys. The last tokens wait in a ring, which is longer with a draft."""

    page_tokens = 256

    def pooling(self):
        self.slots = 4 + 3 * bool(context.get_spec().speculative_algorithm)
        options = {"tail_extra_slots": self.slots - 4, "max_running_requests": ROWS}
        return {"index_kpool": 4, "index_kpool_compress": True, **options}

    def make_pool(self):
        return super().make_pool(**self.pooling())

    def attention(self, request, layer):
        yield from Sparse.attention(self, request, layer)
        pool, at = self.sparse(layer)
        for name, tails in (("key", pool._compress_tail_k), ("score", pool._compress_tail_score)):
            name, rows = f"{self.name}tail {name} {layer}", tails[at].flatten(0, 1)
            yield request.in_ring(name, rows, self.slots, request.tokens % 4)


class Mamba2(Memory):
    """Two recurrent layers to one of attention. The convolution's inputs are x, B and C."""

    mixer, groups, is_latent = "MambaMixer2", 4, False
    hints: ClassVar = {}

    def shape(self, ranks):
        self.inputs = [(HEADS, 16), (self.groups, 8), (self.groups, 8)]
        sizes = {"num_heads": HEADS, "head_dim": 16, "state_size": 8, "conv_kernel": 4}
        return mamba_utils.Mamba2StateShape.create(
            tp_world_size=ranks,
            intermediate_size=HEADS * 16,
            n_groups=self.groups,
            **sizes,
            **self.hints,
        )

    def make_pool(self, **options):
        self.recurrent = [layer for layer in self.layers if layer % 3 != 2]
        shape = self.shape(context.get_parallel().attn_tp_size)
        self.requests = memory_pool.HybridReqToTokenPool(
            size=ROWS,
            mamba_size=ROWS,
            mamba_spec_state_size=0,
            row_width=self.size * self.shard[1],
            cache_params=mamba_utils.Mamba2CacheParams(shape=shape, layers=self.recurrent),
            mamba_layer_ids=self.recurrent,
            enable_mamba_extra_buffer=False,
            start_layer=self.layers[0],
            **_ON_CPU,
        )
        return memory_pool.HybridLinearKVPool(
            size=self.size,
            page_size=self.page_tokens,
            head_num=len(self.heads),
            head_dim=8,
            full_attention_layer_ids=[layer for layer in self.layers if layer % 3 == 2],
            mamba_pool=self.requests.mamba_pool,
            use_mla=self.is_latent,
            kv_lora_rank=24,
            qk_rope_head_dim=8,
            start_layer=self.layers[0],
            **options,
            **_BF16,
        )

    def make_allocator(self):
        allocator = super().make_allocator()
        allocator.state = self.requests.state
        return allocator

    def place(self, request):
        super().place(request)
        self.requests.req_index_to_mamba_index_mapping[request.row] = ROWS - request.row

    def parts(self, request):
        states, slot = self.requests.mamba_pool.mamba_cache, ROWS - request.row
        channels = [
            1000 * at + head * size + channel
            for at, (heads, size) in enumerate(self.inputs)
            for head in self.own_heads[at]
            for channel in range(size)
        ]
        for at, layer in enumerate(self.recurrent):
            yield Part(f"state {layer}", states.temporal[at], [slot], [0], self.heads)
            yield self.convolution(f"convolution {layer}", states.conv[0][at], slot, channels)
        for layer in set(self.layers) - set(self.recurrent):
            yield from self.attention(request, layer)

    def convolution(self, name, tensor, slot, channels):
        return Part(name, tensor, [slot], [0], channels)

    def __init__(self):
        super().__init__()
        self.own_heads = [_share(heads) for heads, _ in self.inputs]


class OneGroup(Mamba2):
    groups = 1


class DeltaNet(Mamba2):
    """The inputs are queries, keys and values, and SGLang says so."""

    mixer, hints = "GatedDeltaNet", {"conv_shard_groups": [32, 32, 64]}

    def shape(self, ranks):
        shape = super().shape(ranks)
        self.inputs.reverse()
        return shape


class UnknownMixer(Mamba2):
    mixer = "Unknown"


class KimiLinear(Mamba2):
    """MLA, beside a convolution that keeps each step's channels together."""

    mixer, is_latent, attention = "KimiDeltaAttention", True, Latent.attention

    def shape(self, ranks):
        self.inputs = [(HEADS, 16)] * 3
        return mamba_utils.KimiLinearStateShape.create(
            tp_world_size=ranks, num_heads=HEADS, head_dim=16
        )

    def convolution(self, name, tensor, slot, channels):
        return Part(name, tensor.flatten(0, 1), range(3 * slot, 3 * slot + 3), range(3), channels)


class PooledSparse(KimiLinear):
    """Linear attention, beside sparse attention with such an index."""

    page_tokens, pooling, attention = 256, PooledIndex.pooling, PooledIndex.attention

    def make_pool(self):
        sizes = {"index_head_dim": 128, "kv_cache_dim": 32}
        return super().make_pool(use_dsa=True, **sizes, **self.pooling())

    def sparse(self, layer):
        return self.pool.full_kv_pool, self.pool.full_attention_layer_id_mapping[layer]


class Compressed(SlidingWindow):
    """DeepSeek-V4: a window, compressed pages, an index, and the compressors' rings."""

    page_tokens, window, has_ring, ratios = 256, WINDOW, False, (0, 4, 128, 4, 128, 4)
    pool_class = DeepSeekV4TokenToKVPool

    def make_pool(self):
        gate = "sglang.srt.layers.attention.dsv4.unified_kv_gate.is_unified_kv_triton"
        with mock.patch(gate, return_value=self.has_ring):  # SGLang allows it only on AMD GPUs.
            return self.pool_class(
                max_num_reqs=ROWS,
                swa_size=self.size,
                c4_size=self.size // 4,
                c128_size=self.size // 128,
                c4_state_pool_size=PAGES * 16,
                c128_state_pool_size=0,
                page_size=256,
                swa_page_size=256,
                dtype=torch.float8_e4m3fn,
                c4_state_dtype=torch.float32,
                c128_state_dtype=torch.float32,
                qk_nope_head_dim=448,
                qk_rope_head_dim=64,
                indexer_head_dim=128,
                compression_ratios=list(self.ratios),
                **self.stage,
                **_ON_CPU,
            )

    def parts(self, request):
        pool = self.pool
        for layer in self.layers:
            ratio, at = self.ratios[layer], pool.layer_mapping[layer].compress_layer_id
            yield from self.pages(request, layer, ratio, at)
            if ratio == 4:
                index = pool.index_pools[4].index_k_with_scale_buffer[at]
                yield request.by_page(f"index {layer}", index, 256)
                for name in ("compress_state_pools", "indexer_compress_state_pools"):
                    ring = getattr(pool, name)[layer]
                    rings = _in_rows_of(ring.kv_score_buffer.kv_score, ring.ring_size)
                    yield self.compressor(request, f"{name} {layer}", rings)
            elif ratio == 128:
                ring = pool.compress_state_pools[layer]
                tensor, pending = ring.kv_score_buffer.kv_score, request.tokens % 128
                yield request.in_ring(f"pending {layer}", tensor, ring.ring_size, pending)

    def compressor(self, request, name, rings):
        return request.by_page(name, rings, 256, **self.in_window(request))

    def pages(self, request, layer, ratio, at):
        window = self.pool.swa_kv_pool.kv_buffer[layer - self.layers[0]]
        yield request.by_page(f"window {layer}", window, 256, **self.in_window(request))
        if ratio:
            yield request.by_page(
                f"compressed {layer}", self.pool.kv_pools[ratio].kv_buffer[at], 256
            )


class CompressedWithRing(Compressed):
    """The window is a ring for each request, in one buffer with the compressed pages."""

    has_ring, place = True, Memory.place

    def compressor(self, request, name, rings):
        return Part(name, rings, [request.row], [0])

    def pages(self, request, layer, ratio, at):
        tensor = self.pool.unified_kv_pool.kv_buffer[layer - self.layers[0]]
        yield request.in_ring(f"window {layer}", tensor, self.pool.unified_swa_ring_size, WINDOW)
        if ratio:
            pages = _in_rows_of(tensor[self.pool.unified_swa_pages :], 256 // ratio)
            yield request.by_page(f"compressed {layer}", pages, 256)


class UnknownPool(Compressed):
    pool_class = type("Pool", (DeepSeekV4TokenToKVPool,), {})


def _in_rows_of(tensor, rows):
    return tensor[: len(tensor) // rows * rows].view(len(tensor) // rows, -1)


def with_draft(memory, kind):
    """An EAGLE draft, which has its own pool and the target's page numbers."""
    memory.draft = kind(range(1), "draft ")
    return lambda request: memory.draft.parts(request)


def with_draft_ring(memory, kind):
    """A DFLASH draft, which keeps a window in a ring. With heads, that is in whole pages."""
    draft, rows = kind(range(1), "draft "), 8
    page_size = None if kind is Latent else draft.page_tokens
    sizes = {"rows_per_req": rows, "req_to_token_rows": ROWS + 1, "window_left": 5}
    ring = memory.ring = DFlashDraftKVRing(
        **sizes, dcp_size=1, dcp_rank=0, device="cpu", pool=draft.pool, page_size=page_size
    )

    def parts(request):
        slots = ring.sink_rows + request.row * rows + torch.arange(request.tokens) % rows
        in_ring = SimpleNamespace(
            by_token=lambda *args, **_: request.by_token(
                *args, first=request.tokens - 6, slots=slots
            )
        )
        yield from draft.attention(in_ring, 0)
        yield Part("draft floor", ring.min_pos[:, None], [request.row], [0])

    return parts
