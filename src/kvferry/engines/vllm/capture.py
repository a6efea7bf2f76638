"""The cache in which vLLM's `extract_hidden_states` leaves hidden states, as kvferry declares it.

A *plane* holds the hidden states of one captured layer.
"""

from collections.abc import Sequence
from typing import Any

from kvferry.engines.vllm.compat import cache_groups, declared_plane_axis
from kvferry.errors import ConfigError

METHOD = "extract_hidden_states"
_LAYER = "cache_only_layers."
_IDS = "eagle_aux_hidden_state_layer_ids"


def is_capture_engine(config: Any) -> bool:
    return config.speculative_config is not None and config.speculative_config.method == METHOD


def hidden_layer_ids(config: Any) -> tuple[int, ...]:
    """In the order of the planes, which is the model's own, however the ids were listed."""
    ids = list(getattr(config.speculative_config.draft_model_config.hf_config, _IDS, None) or ())
    last = config.model_config.get_total_num_hidden_layers()
    if not ids or len(set(ids)) < len(ids) or not all(id in range(last + 1) for id in ids):
        raise ConfigError(f"{_IDS} must be different numbers from 0 to {last}, not {ids}")
    return tuple(sorted(ids))


def find_hidden_layer(cache_config: Any) -> tuple[str, int]:
    """The name of the layer with the hidden states, and the index of its cache group."""
    groups = enumerate(cache_groups(cache_config))
    found = [(name, at) for at, group in groups for name in group.layers if _LAYER in name]
    if len(found) != 1:
        raise ConfigError(f"expected one cache layer with hidden states, and found {len(found)}")
    return found[0]


def hidden_states_view(config: Any, cache_config: Any, tensors: dict[str, Any]) -> Any:
    """A view of [blocks, tokens, planes, hidden]."""
    name, group = find_hidden_layer(cache_config)
    tensor, planes = tensors[name], len(hidden_layer_ids(config))
    view = tensor.movedim(plane_axis(tensor.shape, planes, declared_plane_axis()), 2)
    # The group's block size, which need not be the configured one.
    wanted = cache_groups(cache_config)[group].block_size, config.model_config.get_hidden_size()
    if (view.shape[1], view.shape[3]) != wanted:
        raise ConfigError(
            f"the hidden states' cache has shape {tuple(tensor.shape)}, "
            f"which is not blocks of {wanted[0]} tokens with {wanted[1]} values each"
        )
    return view


def plane_axis(shape: Sequence[int], planes: int, declared: int | None) -> int:
    """A block is [planes, tokens, hidden] or, up to vLLM 0.28, [tokens, planes, hidden]."""
    axes = (1, 2) if declared is None else (declared,)
    fitting = [axis for axis in axes if len(shape) == 4 and shape[axis] == planes]
    if len(fitting) == 1:
        return fitting[0]
    problem = (
        "either middle axis could be the planes, and the engine does not declare which. "
        "Choose another block size or number of layers"
        if fitting
        else f"axis {' or '.join(map(str, axes))} of four should be the {planes} planes"
    )
    raise ConfigError(f"the hidden states' cache has shape {tuple(shape)}: {problem}")
