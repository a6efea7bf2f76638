"""A rank's part of a binding: its checkpoint, its adapters, and the settings that affect them."""

import hashlib
import logging
from pathlib import Path

from kvferry.engines.common.checkpoint import folder_id
from kvferry.engines.sglang.settings import VARIABLE
from kvferry.errors import ConfigError, Failure, TransferError
from kvferry.layout.description import Weights

# The loaders that read the model's own folder or repository, and nothing else.
_PLAIN_LOADERS = (
    *("auto", "pt", "safetensors", "fastsafetensors", "instanttensor", "npcache", "mistral"),
    *("bitsandbytes", "gguf", "sharded_state", "layered", "runai_streamer"),
)

logger = logging.getLogger(__name__)


class SglangWeights:
    """The identity of the weights and adapters that one rank has now.

    `computation` has the settings that change what the weights compute.
    """

    def __init__(self, checkpoint: str, computation: str, draft: str | None = None) -> None:
        self._id: str | None = checkpoint
        self._draft = draft
        self._computation = computation
        self._was_updated = False
        self.is_updating = False  # An update in several calls may be named before its last.
        self._adapters: dict[str, str | None] = {}

    def describe(self) -> Weights:
        return Weights(None if self.is_updating else self._id, self._draft, self._computation)

    def bind(self, inputs: bytes, adapter_id: str | None, *, with_draft: bool = True) -> bytes:
        """Without the draft, it is the binding of an engine that has none."""
        if self._id is None or self.is_updating:
            detail = "the weights were updated: give them a weight_version to hand off again"
            raise TransferError(Failure.WEIGHTS, detail)
        adapter = "" if adapter_id is None else self._adapters.get(adapter_id)
        if adapter is None:
            raise TransferError(Failure.WEIGHTS, "the request's adapter was not loaded from files")
        models = f"{self._id}, draft {self._draft}" if with_draft and self._draft else self._id
        text = ascii((models, self._computation, adapter))
        return hashlib.sha256(inputs + text.encode()).digest()

    def invalidate(self) -> None:
        """The weights are about to change to unknown ones."""
        if self._id is not None:
            logger.warning("the weights are changing: no handoffs until they get a weight_version")
        self._id, self._draft, self._was_updated = None, None, True  # A name covers both.

    def set_version(self, version: str | None) -> None:
        """A label alone does not hide which checkpoint an engine has."""
        if version and self._was_updated:
            self._id = named(version)

    def on_adapter_loaded(self, adapter_id: str, path: str) -> None:
        self._adapters[adapter_id] = _source_id(path, "adapter_config.json")

    def on_adapter_unloaded(self, adapter_id: str) -> None:
        self._adapters.pop(adapter_id, None)


def named(weights_id: str) -> str:
    return f"named {weights_id}"


def checkpoint_id(model: str, revision: str | None, loader: str, cache_dir: str | None) -> str:
    found = loader in _PLAIN_LOADERS and _source_id(model, "config.json", revision, cache_dir)
    if not found:
        raise ConfigError(
            f"cannot tell which weights {model!r} has: "
            f"name them by weights_id in {VARIABLE}, the same on every engine"
        )
    return found


def _source_id(
    source: str, config: str, revision: str | None = None, cache_dir: str | None = None
) -> str | None:
    if Path(source).exists():
        return folder_id(Path(source))
    from huggingface_hub import try_to_load_from_cache

    for folder in dict.fromkeys((cache_dir, None)):
        try:
            path = try_to_load_from_cache(source, config, cache_dir=folder, revision=revision)
        except ValueError:  # It is no repository's name.
            return None
        if isinstance(path, str):
            return folder_id(Path(path).parent)
    return None
