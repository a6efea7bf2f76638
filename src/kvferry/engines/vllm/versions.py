"""Everything that differs between the vLLM versions that the connector supports."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any


@dataclass(frozen=True)
class Group:
    layers: list[str]
    block_size: int
    kinds: set[str]  # vLLM's names for what the layers keep, such as SlidingWindow or Mamba
    slotted: set[str]  # layers whose second axis is not their heads
    state_format: str

    @property
    def is_state(self) -> bool:
        return "Mamba" in self.kinds

    @property
    def is_window(self) -> bool:
        return "SlidingWindow" in self.kinds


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
        specs, block_size = dict(group.kv_cache_specs), group.block_size
        kinds = {group.manager_cls.__name__.removesuffix("Manager"), *map(_kind, specs.values())}
    else:
        # 0.32: the spec says both. Layers of one kind but different sizes come in a wrapper.
        spec, block_size = group.kv_cache_spec, group.kv_cache_spec.block_size
        specs = getattr(spec, "kv_cache_specs", None) or dict.fromkeys(
            group.layer_names or [""], spec
        )
        kinds = set(map(_kind, specs.values()))
    if "Mamba" not in kinds and any(one.tokens_per_state != 1 for one in specs.values()):
        kinds.add("compressed")
    slotted = {name for name, one in specs.items() if getattr(one, "num_head_slots", None)}
    states = {f"{one.shapes} {one.dtypes}" for one in specs.values() if hasattr(one, "shapes")}
    return Group(
        group.layer_names, block_size, kinds - {"Attention"}, slotted, ", ".join(sorted(states))
    )


def _kind(spec: Any) -> str:
    return type(spec).__name__.removesuffix("Spec")
