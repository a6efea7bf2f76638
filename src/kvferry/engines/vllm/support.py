"""What the connector cannot hand off. It is refused at start-up, by name."""

from collections.abc import Iterator
from typing import Any

from kvferry.engines.vllm.planes import captures
from kvferry.engines.vllm.versions import cache_groups
from kvferry.errors import ConfigError

_KINDS = {"FullAttention", "MLAAttention", "SlidingWindow", "Mamba"}
_PARALLEL_SIZES = ("decode_context_parallel_size", "prefill_context_parallel_size")


def refuse_unsupported(config: Any, cache_config: Any) -> None:
    # A capture engine hands off none of the model's own cache.
    own = _in_capture(config) if captures(config) else _in_cache(cache_config)
    if found := [*_in_engine(config), *own]:
        raise ConfigError(f"KVFerryConnector does not support {'; '.join(found)}")


def _in_engine(config: Any) -> Iterator[str]:
    for name in _PARALLEL_SIZES:
        if (size := getattr(config.parallel_config, name)) > 1:
            yield f"{name} {size}"
    if config.cache_config.use_replayssm:
        yield "use_replayssm, which keeps part of a state outside the cache"
    if config.model_config.enable_sleep_mode:
        yield "sleep mode, which unmaps the cache"
    if (runner := config.model_config.runner_type) != "generate":
        yield f"{runner} models"


def _in_capture(config: Any) -> Iterator[str]:
    if not config.kv_transfer_config.is_kv_producer:
        yield "capturing hidden states as kv_consumer"
    if (size := config.parallel_config.pipeline_parallel_size) > 1:
        yield f"capturing hidden states with pipeline_parallel_size {size}"


def _in_cache(cache_config: Any) -> Iterator[str]:
    groups = cache_groups(cache_config)
    for kind in sorted({kind for group in groups for kind in group.kinds} - _KINDS):
        yield f"{kind} cache layers"
    if not groups:
        yield "a model with no cache"
