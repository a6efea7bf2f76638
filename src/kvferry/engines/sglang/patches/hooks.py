"""Our hooks around SGLang's functions. Under another backend, each only calls its original."""

import math
from collections.abc import Callable
from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.disaggregation.utils import all_reduce_flags
from sglang.srt.plugins.hook_registry import HookRegistry
from torch.distributed import ReduceOp

from kvferry.engines.sglang import BACKEND_NAME
from kvferry.engines.sglang.handoff import (
    DecodeHandoff,
    Handoff,
    PrefillHandoff,
    request_recompute,
)
from kvferry.engines.sglang.patches.backend import (
    KVBootstrapServer,
    KVManager,
    KVReceiver,
    KVSender,
)
from kvferry.engines.sglang.patches.engine import (
    allow_decode_cp,
    open_plugin,
    own_bootstrap_address,
)
from kvferry.engines.sglang.patches.requests import RECOMPUTED, handoff_request, recompute_body
from kvferry.engines.sglang.plugin import PluginState
from kvferry.errors import ConfigError
from kvferry.protocol.adapters import FINAL_UNLOAD
from kvferry.protocol.messages import Occupancy

Call = Callable[..., Any]

_plugin: PluginState | None = None  # of this process, if it is a scheduler that uses the backend


def _get_kv_class(original: Call, transfer_backend: Any, class_type: Any) -> Any:
    ours = {"manager": KVManager, "sender": KVSender, "receiver": KVReceiver}
    if transfer_backend.value != BACKEND_NAME or class_type.value == "kvargs":
        return original(transfer_backend, class_type)
    if missing := sorted(HOOKS.keys() - HookRegistry._patched):  # SGLang only logs these.
        raise ConfigError(f"the kvferry backend cannot hook {', '.join(missing)}")
    return ours.get(class_type.value, KVBootstrapServer)


def _init_kv_manager(original: Call, queue: Any) -> Any:
    global _plugin
    if isinstance(manager := original(queue), KVManager):
        manager.plugin = _plugin = open_plugin(queue, manager)
        manager.bootstrap_address = own_bootstrap_address()
    return manager


def _create_sender(original: Call, queue: Any, req: Any, num_kv_heads: int) -> None:
    original(queue, req, num_kv_heads)
    if isinstance(sender := req.disagg_kv_sender, KVSender):
        is_recomputed = RECOMPUTED in (req.sampling_params.custom_params or ())
        request = handoff_request(req, queue.kv_manager.bootstrap_address, is_recomputed)
        req.kvferry_handoff = sender.handoff = PrefillHandoff(queue.kv_manager.plugin, request)
        if (stage := queue.kv_manager.plugin.stage) is not None:
            stage.add(sender.handoff)


def _create_receiver(original: Call, queue: Any, req: Any, is_rebootstrap: bool = False) -> Any:
    entry = original(queue, req, is_rebootstrap)
    if isinstance(entry.kv_receiver, KVReceiver):
        plugin, host = queue.kv_manager.plugin, str(req.bootstrap_host).strip("[]")
        handoff = DecodeHandoff(
            plugin, handoff_request(req, (host, req.bootstrap_port), is_rebootstrap)
        )
        req.kvferry_handoff = entry.kv_receiver.handoff = handoff
        if is_rebootstrap and plugin.rank.place.number == 0:
            body = recompute_body(req, queue.scheduler)
            request_recompute(handoff, host, body, plugin.settings.max_hold_s)
    return entry


def _init_transfer_queue(original: Call, queue: Any, *args: Any, **options: Any) -> None:
    original(queue, *args, **options)
    if context.get_disagg().disaggregation_transfer_backend == BACKEND_NAME:
        # SGLang would free a failed request's pages after 30 s, whether or not writes have stopped.
        queue.enable_deferred_kv_release, queue.deferred_kv_release_timeout = True, math.inf


def _ended_on_stage(plugin: PluginState, original: Call, scheduler: Any) -> dict[str, bool]:
    """The requests whose transfer has ended on this and all earlier stages, and if they failed.

    Stages do not agree on deferred releases, and would then admit different requests. So a
    failure is withheld until nothing writes its pages.
    """
    ended: dict[str, bool] = original(scheduler)
    queue = scheduler.disagg_decode_transfer_queue
    failed = {
        entry.req.rid: entry.kv_receiver.handoff
        for entry in queue.queue.items()
        if ended.get(entry.req.rid) and isinstance(entry.kv_receiver, KVReceiver)
    }
    for handoff in failed.values():
        handoff.fail_with_other_ranks()
    flags = [int(handoff.is_quiet) for handoff in failed.values()]
    agreed = all_reduce_flags(flags, queue.gloo_group, ReduceOp.MIN)
    for (rid, handoff), is_quiet in zip(failed.items(), agreed, strict=True):
        if not is_quiet:
            handoff.on_release_deferred()
            del ended[rid]
    return ended


def _any_prefill_rank(original: Call, queue: Any, req: Any) -> Any:
    return 0 if isinstance(queue.kv_manager, KVManager) else original(queue, req)


def _release(original: Call, retirer: Any, req: Any, **options: Any) -> None:
    """Every way in which a request ends comes by here, and not all of them tell the backend."""
    handoff: Handoff | None = req.__dict__.pop("kvferry_handoff", None)
    if handoff is not None:
        handoff.close()
    original(retirer, req, **options)


def _run_batch(
    plugin: PluginState, original: Call, scheduler: Any, batch: Any, *args: Any, **options: Any
) -> Any:
    if scheduler.disaggregation_mode.value == "prefill":
        for req in batch.reqs:
            if isinstance(req.disagg_kv_sender, KVSender):
                req.disagg_kv_sender.handoff.on_scheduled()
    return _step(plugin, original, scheduler, batch, *args, **options)


def _step(plugin: PluginState, original: Call, *args: Any, **options: Any) -> Any:
    plugin.step_timer.on_step_begun()
    try:
        return original(*args, **options)
    finally:
        plugin.step_timer.on_step_ended()


def _poll_transfers(plugin: PluginState, original: Call, scheduler: Any) -> Any:
    if plugin.stage is not None:
        plugin.stage.on_step()
    return original(scheduler)


def _publish_load(
    plugin: PluginState, original: Call, scheduler: Any, *args: Any, **options: Any
) -> Any:
    """SGLang measures its load for /v1/loads every few steps, and whenever it is idle."""
    if (load := original(scheduler, *args, **options)) is not None:
        plugin.occupancy = Occupancy(
            cache_tokens=int(load.max_total_num_tokens),
            used_tokens=max(int(load.num_total_tokens), 0),
            prefill_tokens=max(int(load.num_waiting_uncached_tokens), 0),
            seqs=int(load.num_running_reqs + load.num_waiting_reqs),
            max_seqs=int(load.max_running_requests),
            batch_tokens=int(scheduler.chunked_prefill_size or scheduler.max_prefill_tokens),
        )
    return load


def _on_idle(plugin: PluginState, original: Call, scheduler: Any) -> None:
    original(scheduler)
    plugin.wait_briefly()


def _update_weights(plugin: PluginState, original: Call, *args: Any, **options: Any) -> Any:
    plugin.on_weights_changing()
    return original(*args, **options)


def _begin_update(plugin: PluginState, original: Call, *args: Any, **options: Any) -> Any:
    plugin.weights.is_updating = True
    return _update_weights(plugin, original, *args, **options)


def _end_update(plugin: PluginState, original: Call, *args: Any, **options: Any) -> Any:
    plugin.weights.is_updating = False
    return original(*args, **options)


def _name_weights(
    plugin: PluginState, original: Call, scheduler: Any, new_version: str | None
) -> None:
    original(scheduler, new_version)
    plugin.weights.set_version(new_version)


def _load_adapter(plugin: PluginState, original: Call, manager: Any, lora_ref: Any) -> None:
    original(manager, lora_ref)
    plugin.weights.on_adapter_loaded(lora_ref.lora_id, lora_ref.lora_path)


def _unload_adapter(plugin: PluginState, original: Call, manager: Any, lora_ref: Any) -> Any:
    plugin.weights.on_adapter_unloaded(lora_ref.lora_id)
    return original(manager, lora_ref)


def _forget_adapter(original: Call, manager: Any, obj: Any, *args: Any) -> Any:
    """SGLang would load the adapter again for the next request that names it."""
    if obj.rid == FINAL_UNLOAD:
        manager.lora_ref_cache.pop(obj.lora_name, None)
    return original(manager, obj, *args)


def _with_plugin(hook: Call) -> Call:
    def around(original: Call, *args: Any, **options: Any) -> Any:
        if _plugin is None:
            return original(*args, **options)
        return hook(_plugin, original, *args, **options)

    return around


_PREFILL = "sglang.srt.disaggregation.prefill.PrefillBootstrapQueue"
_DECODE = "sglang.srt.disaggregation.decode.DecodePreallocQueue"
_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_RETIRER = "sglang.srt.managers.scheduler_components.request_retirer.RequestRetirer"
_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater"
_LORA = "sglang.srt.lora.lora_manager.LoRAManager"
_CONTROL = "sglang.srt.managers.tokenizer_control_mixin.TokenizerControlMixin"
HOOKS: dict[str, Call] = {
    "sglang.srt.arg_groups.pd_disaggregation_hook.handle_pd_disaggregation": allow_decode_cp,
    "sglang.srt.disaggregation.utils.get_kv_class": _get_kv_class,
    f"{_PREFILL}._init_kv_manager": _init_kv_manager,
    f"{_DECODE}._init_kv_manager": _init_kv_manager,
    f"{_PREFILL}.create_sender": _create_sender,
    f"{_DECODE}._create_receiver_and_enqueue": _create_receiver,
    f"{_DECODE}._resolve_prefill_dp_rank": _any_prefill_rank,
    "sglang.srt.disaggregation.decode.DecodeTransferQueue.__init__": _init_transfer_queue,
    f"{_RETIRER}.release": _release,
    f"{_SCHEDULER}.run_batch": _with_plugin(_run_batch),
    f"{_SCHEDULER}.process_batch_result": _with_plugin(_step),
    f"{_SCHEDULER}.process_disagg_prefill_transfer_queue": _with_plugin(_poll_transfers),
    f"{_SCHEDULER}._pp_pd_get_decode_transferred_ids": _with_plugin(_ended_on_stage),
    f"{_SCHEDULER}.on_idle": _with_plugin(_on_idle),
    f"{_SCHEDULER}.publish_load_snapshot": _with_plugin(_publish_load),
    f"{_SCHEDULER}.record_weight_version_change": _with_plugin(_name_weights),
    f"{_UPDATER}.update_weights_from_disk": _with_plugin(_update_weights),
    f"{_UPDATER}.update_weights_from_ipc": _with_plugin(_update_weights),
    f"{_UPDATER}.begin_weight_update": _with_plugin(_begin_update),
    f"{_UPDATER}.end_weight_update": _with_plugin(_end_update),
    f"{_LORA}.load_lora_weights": _with_plugin(_load_adapter),
    f"{_LORA}.unload_lora_adapter": _with_plugin(_unload_adapter),
    f"{_CONTROL}.unload_lora_adapter": _forget_adapter,
}
