"""Which weights and adapters an SGLang scheduler has loaded."""

from typing import Any

import msgspec
from sglang.srt import runtime_context as context

from kvferry.engines.sglang.weights import SglangWeights, checkpoint_id, named


def read_weights(scheduler: Any, weights_id: str | None) -> SglangWeights:
    model, spec, config = context.get_model(), context.get_spec(), scheduler.model_config
    sources = [(config.model_path, config.revision, model.load_format)]
    if draft := draft_path():
        loader = spec.speculative_draft_load_format or model.load_format
        sources.append((draft, spec.speculative_draft_model_revision, loader))
    ids = (
        [named(weights_id)]
        if weights_id
        else [checkpoint_id(*one, model.download_dir) for one in sources]
    )
    rope = str(getattr(config.hf_text_config, "rope_parameters", None))
    computation = [
        [config.quantization, config.model_override_args, model.quantization_param_path],
        config.context_len if "longrope" in rope else None,  # It picks its factors by this.
        context.get_exec().mamba.mamba_ssm_dtype,
    ]
    settings = msgspec.json.encode(computation, order="deterministic").decode()
    found = SglangWeights(ids[0], settings, *ids[1:])
    for adapter in loaded_adapters(scheduler).values():
        found.on_adapter_loaded(adapter.lora_id, adapter.lora_path)
    return found


def draft_path() -> str | None:
    spec = context.get_spec()
    return (spec.speculative_algorithm and spec.speculative_draft_model_path) or None


def loaded_adapters(scheduler: Any) -> dict[str, Any]:
    return getattr(scheduler.tp_worker.model_runner.lora_manager, "lora_refs", {})
