"""Refuses at start-up what the connector cannot hand off, by name and with a workaround."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

from vllm.config import KVTransferConfig

from kvferry.engines.vllm import CONNECTOR_NAME, configs, patches
from kvferry.engines.vllm.capture import is_capture_engine
from kvferry.engines.vllm.compat import cache_groups
from kvferry.errors import ConfigError, UsageError

_SUPPORTED_KINDS = {
    *("FullAttention", "MLAAttention", "SelfAddressedMLA", "Mamba", "CircularBuffer"),
    *("SlidingWindow", "SlidingWindowMLA", "DFlashSlidingWindow", "ChunkedLocalAttention"),
}
_NO_CONNECTOR = "serve this model without the connector"

_Unsupported = Iterator[tuple[str, str]]  # each with its workaround


def check_engine_config(config: Any) -> None:
    """The checks that need no KV cache. vLLM runs them before it loads the weights."""
    # A draft's config is a copy of the engine's, which has been checked.
    is_engines = config.model_config is not None and config.model_config.runner_type != "draft"
    if is_engines and (own := _as_our_connector_gets_it(config)) is not None:
        _refuse(_in_config(own))


def refuse_unsupported(config: Any, cache_config: Any) -> None:
    patches.require_config_checks()
    _refuse(_in_config(config))
    if not is_capture_engine(config):  # A capture engine hands off none of the model's own cache.
        _refuse(_in_cache(cache_config))


def _refuse(unsupported: _Unsupported) -> None:
    if found := [f"{what} ({workaround})" for what, workaround in unsupported]:
        raise ConfigError(f"{CONNECTOR_NAME} does not support {'; '.join(found)}")


def _as_our_connector_gets_it(config: Any) -> Any:
    """None if the engine is not to have it. MultiConnector gives each child a copy."""
    transfer = config.kv_transfer_config
    if transfer is None or (found := configs.find_own(dataclasses.asdict(transfer))) is None:
        return None
    own = copy.copy(config)
    own.kv_transfer_config = KVTransferConfig(**found)
    return own


def _in_config(config: Any) -> _Unsupported:
    model = config.model_config
    if (size := config.parallel_config.prefill_context_parallel_size) > 1:
        yield f"prefill_context_parallel_size {size}", "use tensor or pipeline parallelism instead"
    if config.cache_config.use_replayssm:
        yield "use_replayssm, which keeps part of a state outside the cache", "drop --use-replayssm"
    if model.enable_sleep_mode:
        yield "sleep mode, which unmaps the cache", "drop --enable-sleep-mode"
    if config.aux_output_config.enable_return_routed_experts:
        what = "returning routed experts, which decode would lack for the prompt"
        yield what, "drop --enable-return-routed-experts, or use one engine without the connector"
    if model.runner_type != "generate":
        yield f"{model.runner_type} models", _NO_CONNECTOR
    yield from _in_capture(config) if is_capture_engine(config) else _in_model(config)


def _in_capture(config: Any) -> _Unsupported:
    if not config.kv_transfer_config.is_kv_producer:
        yield "capturing hidden states as kv_consumer", "set kv_role to kv_producer"
    if (size := config.parallel_config.decode_context_parallel_size) > 1:
        what = f"capturing hidden states with decode_context_parallel_size {size}"
        yield what, "use tensor or pipeline parallelism instead"


def _in_model(config: Any) -> _Unsupported:
    """The kinds of cache that the config shows before there is a cache."""
    model = config.model_config
    if config.attention_config.hisparse_config is not None:
        yield "HiSparse, which keeps the cache on the host", "drop hisparse_config"
    if config.is_mm_encoder_only:
        yield "an engine that only encodes media", "give it no --kv-transfer-config"
    if model.is_encoder_decoder:
        yield "encoder-decoder models", _NO_CONNECTOR
    if model.rswa_window is not None:
        yield "reference sliding window attention", _NO_CONNECTOR
    if getattr(model.hf_text_config, "param_sink_number", 0):
        yield "attention sinks with blocks of their own", _NO_CONNECTOR


def _in_cache(cache_config: Any) -> _Unsupported:
    groups = cache_groups(cache_config)
    for kind in sorted({kind for group in groups for kind in group.kinds} - _SUPPORTED_KINDS):
        yield f"{kind} cache layers", _NO_CONNECTOR
    if any(0 < spec.tokens_per_state < 1 for group in groups for spec in group.specs.values()):
        yield "cache layers with several rows for each token", _NO_CONNECTOR
    if not groups:
        yield "a model with no cache", _NO_CONNECTOR


def check_output(output: object, prompt_tokens: int, max_tokens: int, config: Any) -> None:
    """A resumed request's output must be one that the engine can go on from, or it would crash."""
    model = config.model_config
    vocabulary = range(model.get_vocab_size())
    if not isinstance(output, list) or not all(type(id) is int for id in output):
        raise UsageError("the output so far is not a list of token ids")
    if output and not (min(output) in vocabulary and max(output) in vocabulary):
        raise UsageError("the output so far has a token that the model lacks")
    if len(output) >= min(max_tokens, model.max_model_len - prompt_tokens):
        raise UsageError("the output so far leaves no room for another token")
