"""A rank's cache as kvferry declares it: the layers, and the traits that shapes do not tell."""

from typing import Any

from vllm.distributed import get_tensor_model_parallel_rank

from kvferry.engines.vllm.versions import cache_groups
from kvferry.errors import ConfigError


def describe(config: Any, cache_config: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """The arguments that `Sender` and `Receiver` have in common."""
    groups = cache_groups(cache_config)
    # Layers that share another's cache are in `tensors` too. One copy of it is enough.
    layers: dict[str, Any] = {}
    seen: set[int] = set()
    for group in groups:
        for name in sorted(group.layers):
            if id(tensors[name]) not in seen:
                seen.add(id(tensors[name]))
                layers[name] = _by_block(name, tensors[name], group.block_size)
    traits = {
        "engine": "vllm",
        "tensor_parallel_size": config.parallel_config.tensor_parallel_size,
        "tensor_parallel_rank": get_tensor_model_parallel_rank(),
        "block_size": ",".join(str(group.block_size) for group in groups),
        "dtype": str(config.model_config.dtype).removeprefix("torch."),
        "packing": ",".join(sorted({_packing(config, name) for name in layers})),
    }
    names = [[name for name in group.layers if name in layers] for group in groups]
    return {"layers": layers, "groups": names, "traits": traits}


def _by_block(name: str, tensor: Any, block_size: int) -> Any:
    """A layer is [blocks, heads, tokens, content], in blocks of the size that its kernel wants."""
    if tensor.dim() != 4 or block_size % tensor.shape[2]:
        raise ConfigError(
            f"KVFerryConnector does not support layer {name!r}: "
            f"its shape {tuple(tensor.shape)} is not blocks of {block_size} tokens"
        )
    parts = block_size // tensor.shape[2]
    return tensor if parts == 1 else tensor.unflatten(0, (-1, parts))


def _packing(config: Any, name: str) -> str:
    """How K and V lie in a block is up to the backend, and on a CPU to the instruction set."""
    if (layer := config.compilation_config.static_forward_context.get(name)) is None:
        return "undeclared"
    backend: str = layer.get_attn_backend().get_name()
    return f"{backend}/{layer.isa}" if hasattr(layer, "isa") else backend
