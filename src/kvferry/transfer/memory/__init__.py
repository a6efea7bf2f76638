"""How a cache's blocks get onto a wire and off it: directly, or staged through host buffers."""

from kvferry.errors import ConfigError
from kvferry.layout import Cache
from kvferry.transfer.memory.base import Fences, Memory
from kvferry.transfer.memory.host import HostMemory

__all__ = ["Fences", "Memory", "memory_of"]


def memory_of(cache: Cache, device: str | None) -> Memory:
    """Naming a `device` type asks for the staged path, even if the type is `cpu`."""
    found = {view.device for view in cache.views}
    if device is None and found == {"cpu"}:
        return HostMemory()
    if device is not None and found != {device}:
        raise ConfigError(
            f"the layers should be on {device}, but are on {', '.join(sorted(found))}"
        )
    if not all(hasattr(view.array, "data_ptr") for view in cache.views):
        raise ConfigError("the device path needs every layer to be a torch tensor")
    from kvferry.transfer.memory.staged import StagedMemory

    return StagedMemory(cache)
