"""Everything that differs between the vLLM versions that the connector supports."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

_WINDOWS = {"SlidingWindow", "SlidingWindowMLA", "DFlashSlidingWindow", "ChunkedLocalAttention"}


@dataclass(frozen=True)
class CacheGroup:
    """One of vLLM's KV cache groups, in terms that are the same in every supported version."""

    layers: list[str]
    block_size: int  # the tokens in one rank's block
    kinds: set[str]  # vLLM's names for what the layers keep, such as SlidingWindow or Mamba
    specs: dict[str, Any]  # by layer
    is_sharded: bool  # whether decode context parallelism divides its tokens among the ranks
    lookup: Any  # Groups with an equal one find their prefix hits together. None if they have none.
    window_tokens: int | None  # if it drops its oldest blocks

    @property
    def is_ring(self) -> bool:
        return "CircularBuffer" in self.kinds

    @property
    def is_state(self) -> bool:
        """One block stands for all of a request's tokens."""
        return "Mamba" in self.kinds or self.is_ring

    @property
    def is_window(self) -> bool:
        """It drops its oldest blocks."""
        return not _WINDOWS.isdisjoint(self.kinds)

    def shards(self, config: Any) -> int:
        return int(config.parallel_config.decode_context_parallel_size) if self.is_sharded else 1


def cache_groups(cache_config: Any) -> list[CacheGroup]:
    return [_describe(group) for group in cache_config.kv_cache_groups]


def uses_older_runner(config: Any) -> bool:
    """Whether the workers have vLLM's first model runner, which 0.35 has dropped."""
    return not getattr(config, "use_v2_model_runner", True)


def reads_every_reply() -> bool:
    """Whether the executor reads the other ranks' replies after a failure. 0.32 does not."""
    from vllm.v1.executor.multiproc_executor import WorkerProc

    return hasattr(WorkerProc.ResponseStatus, "FAILURE_WITH_KV_OUTPUT")


def leaks_adapters() -> bool:
    """Whether a batch's tokens with no adapter get the last slot's, as on a CPU with 0.32."""
    import torch
    from vllm.lora.ops.torch_ops import bgmv_shrink
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        return False
    output, no_adapter = torch.zeros(1, 1), torch.tensor([-1])
    bgmv_shrink(torch.ones(1, 1), torch.ones(1, 1, 1), output, no_adapter)
    return bool(output.any())


def loads_nothing(request: Any) -> bool:
    """Whether vLLM computes the prompt whatever a connector has, as it does for its logprobs."""
    if hasattr(request, "skip_reading_external_kv"):
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def skip_prefix_cache(request: Any) -> None:
    """Have vLLM compute the whole prompt, whatever it has cached."""
    if hasattr(request, "prefix_cache_hit_limit"):
        request.prefix_cache_hit_limit = 0
    else:
        request.skip_reading_prefix_cache = True


def stop_polling_after(step: Any) -> None:
    """Between steps, 0.35's workers spin and poll their connector while any transfer is open."""
    if hasattr(step, "has_pending_kv_transfers"):
        step.has_pending_kv_transfers = False


def declared_plane_axis() -> int | None:
    """This module makes every layer [blocks, heads, tokens, content], and planes count as heads."""
    return 1 if find_spec("vllm.v1.kv_cache_layout") else None


def _describe(group: Any) -> CacheGroup:
    if hasattr(group, "manager_cls"):
        # 0.35: the manager says which tokens are kept, and the spec what is kept of each.
        specs, block_size = dict(group.kv_cache_specs), group.block_size
        kinds = {group.manager_cls.__name__.removesuffix("Manager"), *map(kind_of, specs.values())}
        is_sharded, settings = group.dcp_sharded, group.manager_config.params
        lookup = (group.manager_config, block_size, is_sharded) if group.prefix_cacheable else None
    else:
        # 0.32: the spec says both. Layers of one kind but different sizes come in a wrapper.
        spec, block_size = group.kv_cache_spec, group.kv_cache_spec.block_size
        specs = getattr(spec, "kv_cache_specs", None) or dict.fromkeys(
            group.layer_names or [""], spec
        )
        kinds = set(map(kind_of, specs.values()))
        is_sharded = any(one.dcp_sharded for one in specs.values())
        lookup = spec if spec.prefix_cacheable else None
        settings = next(iter(specs.values()))
    window = getattr(settings, "sliding_window", None)
    window = window or getattr(settings, "attention_chunk_size", None)
    return CacheGroup(
        group.layer_names, block_size, kinds - {"Attention"}, specs, is_sharded, lookup, window
    )


def kind_of(spec: Any) -> str:
    return type(spec).__name__.removesuffix("Spec")
