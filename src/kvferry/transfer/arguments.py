"""Checks the arguments that `Sender` and `Receiver` share, and builds what follows from them."""

import numpy as np

from kvferry.errors import ConfigError, KVFerryError, UsageError
from kvferry.layout import Cache
from kvferry.protocol.messages import MAX_BINDING_BYTES
from kvferry.transfer.memory import HostMemory, Memory
from kvferry.transfer.secret import Secret
from kvferry.transport import Site

LEASE_S = 30.0
MAX_HOLD_S = 300.0
SPILL_AFTER_S = 0.5
EVICT_BYTES = 1 << 30  # an engine's default
PULL_TIMEOUT_S = 30.0

MAX_SECONDS = 7 * 24 * 3600
_MAX_COUNT = 2**30
_SEQUENCES = (list, tuple)
_INTEGERS = (int, np.integer)
_NUMBERS = (float, int, np.floating, np.integer)


def make_site(
    cache: Cache, host: object, secret: Secret, trusted_network: object, is_sender: bool
) -> Site:
    if not isinstance(trusted_network, bool):  # Text such as "false" would open ports.
        raise ConfigError(f"trusted_network must be True or False, not {trusted_network!r:.80}")
    if not isinstance(host, str) or not host:
        raise ConfigError(f"host must be a name or an address, not {host!r:.80}")
    first, accelerator = cache.views[0], None
    if first.device != "cpu":
        from kvferry.transport.accelerator import Accelerator

        accelerator = Accelerator(first.array.device)
    return Site(cache.views, host, secret.loopback_only, trusted_network, is_sender, accelerator)


def make_memory(cache: Cache, device: str | None) -> Memory:
    """Naming a `device` type asks for the staged path, even if the type is `cpu`."""
    found = {view.device for view in cache.views}
    if device is None and found == {"cpu"}:
        return HostMemory()
    if device is not None and found != {device}:
        actual = ", ".join(sorted(found))
        raise ConfigError(f"the layers should be on {device}, but are on {actual}")
    if not all(hasattr(view.array, "data_ptr") for view in cache.views):
        raise ConfigError("the device path needs every layer to be a torch tensor")
    from kvferry.transfer.staged_memory import StagedMemory

    return StagedMemory(cache)


def check_binding(binding: object) -> bytes:
    if not isinstance(binding, bytes) or not 0 < len(binding) <= MAX_BINDING_BYTES:
        raise UsageError(f"binding must be 1 to {MAX_BINDING_BYTES} bytes, such as a digest")
    return binding


def check_seconds(name: str, value: object, error: type[KVFerryError] = UsageError) -> float:
    if isinstance(value, bool) or not isinstance(value, _NUMBERS):
        raise error(f"{name} must be a number of seconds, not {value!r:.80}")
    if not 0 < value <= MAX_SECONDS:
        raise error(f"{name} must be above 0 and at most {MAX_SECONDS} (a week), not {value}")
    return float(value)


def check_count(name: str, value: object) -> int:
    if not isinstance(value, _INTEGERS) or not 0 <= int(value) <= _MAX_COUNT:
        raise UsageError(f"{name} must be an integer from 0 to {_MAX_COUNT}, not {value!r:.80}")
    return int(value)


def check_skip(skip: object, groups: int) -> tuple[int, ...]:
    if not isinstance(skip, _SEQUENCES):
        return (check_count("skip", skip),) * groups
    if len(skip) != groups:
        raise UsageError(f"skip has {len(skip)} numbers for {groups} cache groups")
    return tuple(check_count("skip", one) for one in skip)
