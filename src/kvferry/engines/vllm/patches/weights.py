"""Patches of a worker that notice when its weights or an adapter change."""

import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from vllm.utils.import_utils import resolve_obj_by_qualname

from kvferry.engines.common.checkpoint import digest_folder
from kvferry.engines.vllm.patches.base import (
    missing_part,
    require,
)
from kvferry.errors import UsageError

_WEIGHT_UPDATES = ("reload_weights", "reset_weights", "start_weight_update", "update_weights")
_VLLMS_WORKER = "vllm.v1.worker.gpu_worker"

_weights_watchers: "weakref.WeakSet[WeightsWatcher]" = weakref.WeakSet()


class WeightsWatcher(Protocol):
    """What is told of a live weight update, and of the load of a LoRA adapter."""

    def set_id(self, weights_id: str | None) -> None: ...
    def on_adapter_loaded(self, request: Any, digest: str) -> None: ...


def watch_weights(config: Any, watcher: WeightsWatcher) -> None:
    """vLLM tells a connector of neither event, so the worker's methods for them are wrapped."""
    _watch_updates(config.parallel_config.worker_cls)
    if config.lora_config is not None:
        _watch_adapters()
    _weights_watchers.add(watcher)


def unwatch_weights(watcher: WeightsWatcher) -> None:
    _weights_watchers.discard(watcher)


@functools.cache
def _watch_updates(worker_class: str) -> None:
    worker = resolve_obj_by_qualname(worker_class)
    # A platform's own worker may have no way to update weights. vLLM's has all of these.
    is_vllms = any(base.__module__ == _VLLMS_WORKER for base in worker.__mro__)
    for name in _WEIGHT_UPDATES:
        if hasattr(worker, name):
            setattr(worker, name, _notifying(getattr(worker, name)))
        elif is_vllms:
            raise missing_part(f"{worker.__name__}.{name}")
    worker.kvferry_set_weights_id = _set_weights_id


def _notifying(update: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(update)
    def notify_and_update(*args: Any, **kwargs: Any) -> Any:
        for weights in list(_weights_watchers):
            weights.set_id(None)
        return update(*args, **kwargs)

    return notify_and_update


def _set_weights_id(_worker: Any, weights_id: str) -> None:
    """Becomes a method of the worker, which an operator reaches by `collective_rpc`."""
    if not isinstance(weights_id, str) or not weights_id:
        raise UsageError("weights_id must be a string, and not empty")
    for weights in list(_weights_watchers):
        weights.set_id(weights_id)


@functools.cache
def _watch_adapters() -> None:
    from vllm.lora.utils import get_adapter_absolute_path
    from vllm.lora.worker_manager import WorkerLoRAManager

    require(WorkerLoRAManager, "_load_adapter")
    load = WorkerLoRAManager._load_adapter

    @functools.wraps(load)
    def load_and_digest(manager: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        adapter = load(manager, request, *args, **kwargs)
        digest = digest_folder(Path(get_adapter_absolute_path(request.lora_path)))
        for weights in list(_weights_watchers):
            weights.on_adapter_loaded(request, digest)
        return adapter

    WorkerLoRAManager._load_adapter = load_and_digest
