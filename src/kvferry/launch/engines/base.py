"""What vLLM and SGLang share: the plan of one engine, and the division of GPUs among engines."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from kvferry.errors import ConfigError
from kvferry.launch.machine import ENGINE_HOST, Machine
from kvferry.launch.options import UpOptions
from kvferry.router import Role

# With buffered output, a crash would lose the end of the log.
COMMON_ENV = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"}


@dataclass(frozen=True)
class EnginePlan(ABC):
    """How to start one engine: all but its ports, which the launcher chooses."""

    name: str
    role: Role
    flags: list[str]
    env: dict[str, str] = field(repr=False)
    # Engines on one GPU start in successive waves, or each would count the other's memory.
    wave: int = 0
    host: str = ENGINE_HOST
    ranks: int = 1
    kind_name: ClassVar[str]  # As messages spell it.
    ports: ClassVar[int] = 1  # How many `command` takes. The first is for HTTP.

    @abstractmethod
    def command(self, port: int, *more_ports: int) -> list[str]: ...

    def _python(self, code: str, port: int, *more_flags: str) -> list[str]:
        # -P: a directory named `vllm` in the working directory must not hide the package.
        address = ["--host", self.host, "--port", str(port)]
        return [sys.executable, "-P", "-c", code, *self.flags, *more_flags, *address]


class EngineKind(NamedTuple):
    """The functions that `up` needs for a kind of engine. All take the environment."""

    inspect_machine: Callable[[Mapping[str, str]], Machine]
    plan_engines: Callable[[UpOptions, Machine, Mapping[str, str]], list[EnginePlan]]
    # The engines' `transport` and `trusted_network`, which the user's own settings override.
    chosen_transport: Callable[[UpOptions, Mapping[str, str]], tuple[str, bool]]


class Placement(NamedTuple):
    """The default flags, the environment and the wave that fit an engine to its hardware."""

    defaults: Mapping[str, str | None]
    env: dict[str, str]
    wave: int = 0


def place_on_gpus(
    engines: int,
    gpus: Sequence[str],
    ranks: int,
    env: Mapping[str, str],
    share_flags: Callable[[int, int], dict[str, str]],
) -> list[Placement]:
    """Divide the GPUs. Engines that must share theirs get `share_flags(sharers, wave)`."""
    groups = len(gpus) // ranks
    if groups == 0:
        raise ConfigError(f"the parallel sizes need {ranks} GPUs, and {len(gpus)} can be used")
    placements = []
    for index in range(engines):
        wave, group = divmod(index, groups)
        devices = {"CUDA_VISIBLE_DEVICES": ",".join(gpus[group * ranks : (group + 1) * ranks])}
        sharers = len(range(group, engines, groups))
        share = share_flags(sharers, wave) if sharers > 1 else {}
        placements.append(Placement(share, {**env, **devices}, wave))
    return placements
