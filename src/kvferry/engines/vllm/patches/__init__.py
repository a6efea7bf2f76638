"""All that patches vLLM, or uses parts of it that are outside its connector API.

A new version may drop any of them. The engine then refuses to start and names the part, where it
would otherwise serve with a safeguard off. Every vLLM process loads this package, so whatever only
a scheduler or a worker needs is imported where it is used.

Any process: `config` and `capture`. The API server: `api_server`. The core's process: `core`,
`scheduler` and `faults`. A worker: `worker`, `memory` and `weights`.
"""

from kvferry.engines.vllm.patches.api_server import (
    add_middleware,
    can_share_responses,
    count_api_servers,
    count_background_responses,
    delay_server_exit,
    load_adapter,
    replace_response_stores,
    resolves_adapters,
    response_server,
    restore_output_in_detokenizers,
)
from kvferry.engines.vllm.patches.capture import capture_across_stages, keep_adapters_apart
from kvferry.engines.vllm.patches.config import (
    check_configs_with,
    engine_config,
    keep_connector_with_offloading,
    require_config_checks,
)
from kvferry.engines.vllm.patches.core import EngineCoreHooks
from kvferry.engines.vllm.patches.faults import watch_faults
from kvferry.engines.vllm.patches.memory import claim_reserved_memory, reserve_device_memory
from kvferry.engines.vllm.patches.scheduler import (
    FailedLoadHandler,
    OffloadingStores,
    OutputRestorer,
    PrefixCacheHooks,
    cache_end_of_restored_output,
    evict_unwritten_on_preemption,
    find_scheduler,
    require_truncation,
    truncate_prompt,
)
from kvferry.engines.vllm.patches.weights import unwatch_weights, watch_weights
from kvferry.engines.vllm.patches.worker import WorkerSpin, restore_output_in_older_runner

__all__ = [
    "EngineCoreHooks",
    "FailedLoadHandler",
    "OffloadingStores",
    "OutputRestorer",
    "PrefixCacheHooks",
    "WorkerSpin",
    "add_middleware",
    "cache_end_of_restored_output",
    "can_share_responses",
    "capture_across_stages",
    "check_configs_with",
    "claim_reserved_memory",
    "count_api_servers",
    "count_background_responses",
    "delay_server_exit",
    "engine_config",
    "evict_unwritten_on_preemption",
    "find_scheduler",
    "keep_adapters_apart",
    "keep_connector_with_offloading",
    "load_adapter",
    "replace_response_stores",
    "require_config_checks",
    "require_truncation",
    "reserve_device_memory",
    "resolves_adapters",
    "response_server",
    "restore_output_in_detokenizers",
    "restore_output_in_older_runner",
    "truncate_prompt",
    "unwatch_weights",
    "watch_faults",
    "watch_weights",
]
