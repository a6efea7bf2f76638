"""What the connector cannot hand off. It is refused at start-up, by name."""

from collections.abc import Iterator
from typing import Any

from kvferry.engines.vllm.planes import captures
from kvferry.engines.vllm.versions import FULL_ATTENTION, cache_groups
from kvferry.errors import ConfigError

_KINDS = {
    "SlidingWindow": "sliding-window attention",
    "MLAAttention": "multi-head latent attention (MLA)",
    "Mamba": "recurrent state (Mamba, gated delta net)",
}
_PARALLEL_SIZES = (
    "pipeline_parallel_size",
    "decode_context_parallel_size",
    "prefill_context_parallel_size",
)
_PLAIN_CACHE_DTYPES = ("auto", "float16", "bfloat16", "float32")


def refuse_unsupported(config: Any, cache_config: Any) -> None:
    # A capture engine hands off none of the model's own cache.
    in_cache = () if captures(config) else _in_cache(cache_config)
    if found := [*_in_engine(config), *in_cache]:
        raise ConfigError(f"KVFerryConnector does not support {'; '.join(found)}")


def _in_engine(config: Any) -> Iterator[str]:
    for name in _PARALLEL_SIZES:
        if (size := getattr(config.parallel_config, name)) > 1:
            yield f"{name} {size}"
    if captures(config):
        if not config.kv_transfer_config.is_kv_producer:
            yield "capturing hidden states as kv_consumer"
    else:
        if (speculative := config.speculative_config) is not None:
            yield f"speculative decoding ({speculative.method})"
        if (dtype := config.cache_config.cache_dtype) not in _PLAIN_CACHE_DTYPES:
            yield f"a quantized cache (kv_cache_dtype {dtype})"
    if config.model_config.enable_sleep_mode:
        yield "sleep mode, which unmaps the cache"
    if (runner := config.model_config.runner_type) != "generate":
        yield f"{runner} models"


def _in_cache(cache_config: Any) -> Iterator[str]:
    groups = cache_groups(cache_config)
    kinds = {kind for group in groups for kind in group.kinds} - {FULL_ATTENTION}
    for kind in sorted(kinds):
        yield _KINDS.get(kind, f"{kind} cache layers")
    if not kinds and len(groups) != 1:
        yield f"{len(groups)} cache groups"
