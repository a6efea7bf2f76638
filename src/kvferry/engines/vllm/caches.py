"""A rank's cache as kvferry declares it: the layers, and what their shapes do not tell."""

from typing import Any

from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank

from kvferry.engines.vllm.versions import Group, cache_groups
from kvferry.errors import ConfigError
from kvferry.layout import Cuts, Place

# In these dtypes a head's bytes stand alone. A per-tensor scale comes with the weights.
_PLAIN_DTYPES = ("auto", "float16", "bfloat16", "float32", "fp8", "fp8_e4m3", "fp8_e5m2")
# These backends keep a row for each token and head. The CPU's does not: it transposes K.
_BY_TOKEN = (
    *("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"),
    *("FLASH_ATTN_MLA", "FLASHINFER_MLA", "TRITON_MLA", "FLASHMLA", "CUTLASS_MLA"),
)


def own_place(config: Any) -> Place:
    parallel = config.parallel_config
    return Place(
        get_tensor_model_parallel_rank(),
        parallel.tensor_parallel_size,
        get_pp_group().rank_in_group,
        parallel.pipeline_parallel_size,
    )


def own_groups(cache_config: Any) -> list[int]:
    """A pipeline stage may have no layer of a group."""
    return [at for at, group in enumerate(cache_groups(cache_config)) if group.layers]


def describe(config: Any, cache_config: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """The arguments that `Sender` and `Receiver` have in common."""
    groups = [group for group in cache_groups(cache_config) if group.layers]
    # Layers that share another's cache are in `tensors` too. One copy of it is enough.
    layers: dict[str, Any] = {}
    cuts: dict[str, Cuts] = {}
    # vLLM zeroes no block that is pulled, and in these caches the rest of one could read as NaN.
    whole_blocks = cache_config.needs_kv_cache_zeroing
    for group in groups:
        seen: set[int] = set()  # Another group has other blocks, even of the same tensor.
        for name in sorted(group.layers):
            if id(tensors[name]) not in seen:
                seen.add(id(tensors[name]))
                layers[name] = _in_parts(name, tensors[name], group)
                cuts[name] = _cuts(config, name, group, layers[name].shape[2], whole_blocks)
    traits = {"engine": "vllm", "dtype": str(config.model_config.dtype).removeprefix("torch.")}
    names = [[name for name in group.layers if name in layers] for group in groups]
    place = own_place(config)
    return {"layers": layers, "groups": names, "traits": traits, "cuts": cuts, "place": place}


def _in_parts(name: str, tensor: Any, group: Group) -> Any:
    """A layer is [blocks, heads, tokens, content], in blocks of the size that its kernel wants."""
    tokens = 1 if group.is_state else group.block_size
    if tensor.dim() != 4 or tokens % tensor.shape[2]:
        raise ConfigError(
            f"KVFerryConnector does not support layer {name!r}: "
            f"its shape {tuple(tensor.shape)} is not blocks of {tokens} tokens"
        )
    return tensor.unflatten(0, (-1, tokens // tensor.shape[2]))


def _cuts(config: Any, name: str, group: Group, heads: int, whole_blocks: bool) -> Cuts:
    """How K and V lie in a block is up to the backend, and on a CPU to the instruction set."""
    layer = config.compilation_config.static_forward_context.get(name)
    backend = "undeclared" if layer is None else layer.get_attn_backend().get_name()
    if group.is_state:
        # Its parts are packed into one row, each with its own division among the ranks.
        return Cuts(f"{backend} {group.state_format}", is_state=True)
    dtype = config.cache_config.cache_dtype
    is_plain = dtype in _PLAIN_DTYPES and name not in group.slotted
    packing = [backend, getattr(layer, "isa", None), None if "float" in dtype else dtype]
    return Cuts(
        "/".join(word for word in packing if word not in (None, "auto")),
        # Latent attention has one head, whole on every rank, however that is packed.
        by_head=is_plain or (heads == 1 and "MLAAttention" in group.kinds),
        # A window's first block would be partly one that the other engine has dropped.
        by_token=is_plain and backend in _BY_TOKEN and not (group.is_window or whole_blocks),
    )
