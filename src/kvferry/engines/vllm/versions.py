"""Everything that differs between the vLLM versions that the connector supports."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

FULL_ATTENTION = "FullAttention"


@dataclass(frozen=True)
class Group:
    layers: list[str]
    block_size: int
    kinds: set[str]  # vLLM's names for what the layers keep, such as SlidingWindow or Mamba


def cache_groups(cache_config: Any) -> list[Group]:
    return [_describe(group) for group in cache_config.kv_cache_groups]


def reads_every_reply() -> bool:
    """Whether the executor reads the other ranks' replies after a failure. 0.32 does not."""
    from vllm.v1.executor.multiproc_executor import WorkerProc

    return hasattr(WorkerProc.ResponseStatus, "FAILURE_WITH_KV_OUTPUT")


def declared_plane_axis() -> int | None:
    """This module makes every layer [blocks, heads, tokens, content], and planes count as heads."""
    return 1 if find_spec("vllm.v1.kv_cache_layout") else None


def _describe(group: Any) -> Group:
    if hasattr(group, "manager_cls"):
        # 0.35: the manager says which tokens are kept, and the spec what is kept of each.
        managed = group.manager_cls.__name__.removesuffix("Manager")
        specs = {_kind(spec) for spec in group.kv_cache_specs.values()} - {"Attention"}
        return Group(group.layer_names, group.block_size, {managed, *specs})
    # 0.32: the spec says both. Layers of one kind but different sizes come in a wrapper.
    spec = group.kv_cache_spec
    inner = getattr(spec, "kv_cache_specs", {"": spec}).values()
    return Group(group.layer_names, spec.block_size, set(map(_kind, inner)))


def _kind(spec: Any) -> str:
    return type(spec).__name__.removesuffix("Spec")
