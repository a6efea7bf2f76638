"""Patches that let `extract_hidden_states` run with adapters and with pipeline parallelism.

vLLM's models can pass their hidden states on to the last stage, which runs the draft that stores
them. But its config demands that this draft be divisible into stages too, and its older model
runner takes every stage to have a draft.
"""

import copy
import functools
import logging
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from kvferry.engines.vllm.capture import METHOD, is_capture_engine
from kvferry.engines.vllm.compat import leaks_adapters, uses_older_runner
from kvferry.engines.vllm.patches.base import patch_each_worker, require
from kvferry.engines.vllm.patches.config import config_with_ours

logger = logging.getLogger(__name__)


@functools.cache
def keep_adapters_apart() -> None:
    """No binding would show that a base model's states came from another request's adapter."""
    create = EngineArgs.create_engine_config

    @functools.wraps(create)
    def limit_and_create(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        if arguments.enable_lora and _is_to_capture(arguments) and leaks_adapters():
            logger.warning(
                "capturing one sequence at a time, because this build of vLLM applies an adapter "
                "to the other requests of its batch"
            )
            arguments.max_num_seqs = 1
        return create(arguments, *args, **kwargs)

    EngineArgs.create_engine_config = limit_and_create


@functools.cache
def capture_across_stages() -> None:
    _check_draft_as_one_stage()
    patch_each_worker(_relay_once_loaded)


def _check_draft_as_one_stage() -> None:
    """As vLLM checks any other draft. If a version lacks the method, its own refusal stands."""
    create = getattr(EngineArgs, "create_speculative_config", None)
    if create is None:
        return

    @functools.wraps(create)
    def create_for_one_stage(
        arguments: Any, target_model_config: Any, target_parallel_config: Any
    ) -> Any:
        parallel = target_parallel_config
        if parallel.pipeline_parallel_size == 1 or not _is_to_capture(arguments):
            return create(arguments, target_model_config, parallel)
        one_stage = copy.copy(parallel)
        one_stage.pipeline_parallel_size = 1
        config = create(arguments, target_model_config, one_stage)
        config.target_parallel_config = parallel
        return config

    EngineArgs.create_speculative_config = create_for_one_stage


def _is_to_capture(arguments: Any) -> bool:
    method = (arguments.speculative_config or {}).get("method") or arguments.spec_method
    return method == METHOD and config_with_ours(arguments) is not None


def _relay_once_loaded(worker: Any) -> None:
    config = worker.vllm_config
    if config.parallel_config.pipeline_parallel_size == 1 or not is_capture_engine(config):
        return
    # Stages run ahead of the scheduler, which would send a draft's token after a prompt whose
    # own token it has yet to get. The first stage would then embed whatever its buffer holds.
    worker.take_draft_token_ids = lambda: None
    if not uses_older_runner(config):
        return
    load = worker.load_model

    def load_and_relay(*args: Any, **kwargs: Any) -> None:
        load(*args, **kwargs)
        _relay_in_older_runner(worker.model_runner)

    worker.load_model = load_and_relay


def _relay_in_older_runner(runner: Any) -> None:
    """Do for a stage what the newer runner does."""
    from vllm.distributed import get_pp_group
    from vllm.v1.worker.gpu.spec_decode.eagle import eagle3_utils

    model = runner.get_model()
    eagle3_utils.verify_supports_aux_hidden_states_over_pp(model, METHOD)
    eagle3_utils.set_eagle3_aux_hidden_state_layers(model, runner.speculative_config)
    if not get_pp_group().is_first_rank and runner.intermediate_tensors is None:
        # vLLM makes a stage's input buffers in its warm-up, which an eager CPU engine skips.
        runner.intermediate_tensors = model.make_empty_intermediate_tensors(
            runner.max_num_tokens, runner.dtype, runner.device
        )
    if get_pp_group().is_last_rank:
        return
    require(type(runner), "speculative_config", "_model_forward")
    runner.speculative_config = None  # With one, it would use the draft that it does not have.
    forward, earlier = runner._model_forward, eagle3_utils.aux_hidden_state_relay_keys(model)

    def forward_and_relay(*args: Any, intermediate_tensors: Any, **kwargs: Any) -> Any:
        output = forward(*args, intermediate_tensors=intermediate_tensors, **kwargs)
        return type(output)(output.tensors | {key: intermediate_tensors[key] for key in earlier})

    runner._model_forward = forward_and_relay
