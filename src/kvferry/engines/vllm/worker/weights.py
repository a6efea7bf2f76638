"""A rank's part of a binding: its checkpoint, its adapters, and the settings that affect them."""

import hashlib
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvferry.engines.common.checkpoint import folder_id
from kvferry.engines.vllm import patches
from kvferry.engines.vllm.capture import is_capture_engine
from kvferry.errors import ConfigError, Failure, TransferError
from kvferry.protocol.coordinator import BindingInputs

# The loaders that read the model's own folder or repository, and nothing else.
_PLAIN_LOADERS = (
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "pt", "npcache", "mistral"),
    *("bitsandbytes", "gguf", "sharded_state", "runai_streamer", "runai_streamer_sharded"),
)

logger = logging.getLogger(__name__)


class VllmWeights:
    """The identity of the weights and adapters that one rank has now.

    `on_change` gets the adapter whose handoffs have become stale, or None for all handoffs.
    """

    def __init__(
        self, config: Any, weights_id: str | None, on_change: Callable[[int | None], None]
    ) -> None:
        self._id: str | None = f"named {weights_id}" if weights_id else checkpoint_id(config)
        self._computation = computation_id(config)
        self._on_change = on_change
        self._is_capturing = is_capture_engine(config)
        self._adapters: dict[int, str] = {}
        self._histories: dict[tuple[str, str], tuple[str, str]] = {}
        self._adapter_names: dict[int, str] = {}
        # vLLM keeps its prefix cache when weights change, and no block says which ones made it.
        self._stale: set[str | None] = set()  # adapters by name, and None for the model
        self._cache_resets = 0
        patches.watch_weights(config, self)

    def bind(self, inputs: BindingInputs) -> bytes:
        if self._id is None:
            detail = "the weights were updated: call kvferry_set_weights_id to hand off again"
            raise TransferError(Failure.WEIGHTS, detail)
        adapter = "" if inputs.adapter is None else self._adapters.get(inputs.adapter)
        if adapter is None:
            raise TransferError(Failure.WEIGHTS, "the request's adapter has not been loaded yet")
        text = ascii((self._id, self._computation, adapter))
        return hashlib.sha256(inputs.digest + text.encode()).digest()

    def check_cached(self, inputs: BindingInputs) -> None:
        adapter = None if inputs.adapter is None else self._adapter_names.get(inputs.adapter)
        if self._stale & {None, adapter}:
            raise TransferError(Failure.WEIGHTS, "the prefix cache is older than the weights")

    def on_cache_resets(self, count: int) -> None:
        """Call it before each step."""
        if count != self._cache_resets:
            self._stale.clear()
        self._cache_resets = count

    def close(self) -> None:
        patches.unwatch_weights(self)

    def set_id(self, weights_id: str | None) -> None:
        """None says that the weights are about to change to unknown ones."""
        if weights_id is None and self._id is not None:
            logger.warning("the weights are changing: no handoffs until kvferry_set_weights_id")
        if weights_id is None or self._id is not None:  # and not the naming of a known update
            self._stale.add(None)
        self._id = weights_id and f"named {weights_id}"
        self._on_change(None)

    def on_adapter_loaded(self, request: Any, digest: str) -> None:
        # vLLM's prefix cache knows an adapter by name and path, so blocks of earlier weights
        # under the same ones stay in use. Only an engine with the same history may share them.
        # A capture engine's requests with an adapter skip that cache, so its history is left out.
        key = request.lora_name, request.lora_path
        last, identity = self._histories.get(key, ("", ""))
        if digest != last:
            history = "" if self._is_capturing else identity
            identity = hashlib.sha256(f"{history} {digest}".encode()).hexdigest()
            self._histories[key] = digest, identity
        id, name = request.lora_int_id, request.lora_name
        if last not in ("", digest) or self._adapters.get(id, identity) != identity:
            self._stale |= {name, self._adapter_names.get(id, name)}
        self._adapter_names[id] = name
        if self._adapters.get(id) != identity:
            self._adapters[id] = identity
            self._on_change(id)


def checkpoint_id(config: Any) -> str:
    """A draft with weights of its own has layers in the cache, so it counts too."""
    models, loader = [config.model_config], config.load_config.load_format
    draft = config.speculative_config and config.speculative_config.draft_model_config
    if draft and draft.model != config.model_config.model and not is_capture_engine(config):
        models.append(draft)
    return ", draft ".join(_weights_id(model, loader) for model in models)


def _weights_id(model: Any, loader: str) -> str:
    if loader == "dummy":
        return f"dummy weights, seed {model.seed}, {_source_id(model, needs_weights=False)}"
    if loader not in _PLAIN_LOADERS or model.model_weights:
        raise _unknown(model)
    return _source_id(model, needs_weights=True)


def computation_id(config: Any) -> str:
    """Leaves out whatever may differ between a prefill and a decode engine, its version too."""
    model = config.model_config
    rope = str(getattr(model.hf_text_config, "rope_parameters", None))
    media = model.multimodal_config
    settings = {
        "dtype": model.dtype,
        "cache_dtype": config.cache_config.cache_dtype,
        "quantization": [model.quantization, model.quantization_config],
        "overrides": model.hf_overrides,
        "config": model.hf_config_path and model.hf_text_config.to_dict(),
        "no_window": model.disable_sliding_window,
        # LongRoPE picks its factors by the engine's length limit, not by the prompt's length.
        "length_limit": model.max_model_len if "longrope" in rope else None,
        "media": (media and media.mm_processor_kwargs) or None,
    }
    return json.dumps(settings, sort_keys=True, default=_name)


def _source_id(model: Any, needs_weights: bool) -> str:
    path = Path(model.model)
    if not path.exists():
        if (commit := getattr(model.revision, "resolved", None)) is None:
            raise _unknown(model)
        return f"commit {commit}"
    # Offline, vLLM replaces a repository's name by its folder in the Hub's cache.
    if (found := folder_id(path, needs_weights)) is None:
        raise _unknown(model)
    return found


def _unknown(model: Any) -> ConfigError:
    return ConfigError(
        f"cannot tell which weights {model.model_weights or model.model!r} has: "
        "name them by weights_id in kv_connector_extra_config, the same on every engine"
    )


def _name(value: object) -> str:
    return getattr(value, "__qualname__", None) or str(value)
