"""What vLLM and SGLang share: the plan of one engine, and the division of GPUs among engines."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from kvferry.errors import ConfigError
from kvferry.launch.engines.flags import EngineFlags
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
    """The functions that `up` needs for a kind of engine."""

    inspect_machine: Callable[[Mapping[str, str]], Machine]
    plan_engines: Callable[[UpOptions, Machine, Mapping[str, str]], list[EnginePlan]]
    # The engines' `transport` and `trusted_network`, which the user's own settings override.
    chosen_transport: Callable[[UpOptions, Mapping[str, str]], tuple[str, bool]]
    read_flags: Callable[[Sequence[str]], EngineFlags]


class Placement(NamedTuple):
    """The default flags, the environment and the wave that fit an engine to its hardware."""

    defaults: Mapping[str, str | None]
    env: dict[str, str]
    wave: int = 0


def flags_by_role(
    options: UpOptions, read: Callable[[Sequence[str]], EngineFlags]
) -> dict[Role, EngineFlags]:
    """The user's flags for each role that has engines. Those for one role come last, and win."""
    return {
        # Read by themselves first, or a stray word would pass for a value of the flag before it.
        role: read([*options.engine_flags, *read(options.role_flags.get(role, ())).words()])
        for role, count in options.counts.items()
        if count
    }


def place_on_gpus(
    ranks: Sequence[int],
    gpus: Sequence[str],
    env: Mapping[str, str],
    share_flags: Callable[[float, float], dict[str, str]],
) -> list[Placement]:
    """Give each engine as many neighbouring GPUs as it has ranks.

    Engines that must share theirs get `share_flags(its part, the parts of those before it)`.
    """
    if max(ranks, default=0) > len(gpus):
        raise ConfigError(f"the parallel sizes need {max(ranks)} GPUs, and {len(gpus)} can be used")
    users: list[list[int]] = [[] for _ in gpus]  # Each GPU's engines, in the order of their start.
    spans: dict[int, slice] = {}

    def count_sharers(span: slice) -> int:
        return max(map(len, users[span]))

    # The largest first, so that on the usual boards no engine straddles two groups of GPUs.
    for engine in sorted(range(len(ranks)), key=lambda one: -ranks[one]):
        choices = (slice(at, at + ranks[engine]) for at in range(len(gpus) - ranks[engine] + 1))
        spans[engine] = min(choices, key=count_sharers)
        for listed in users[spans[engine]]:
            listed.append(engine)
    parts = {engine: 1 / count_sharers(span) for engine, span in spans.items()}
    placed: dict[int, Placement] = {}
    for engine, span in spans.items():
        earlier = [listed[: listed.index(engine)] for listed in users[span]]
        wave = max((placed[one].wave + 1 for listed in earlier for one in listed), default=0)
        taken = max(sum(parts[one] for one in listed) for listed in earlier)
        share = share_flags(parts[engine], taken) if parts[engine] < 1 else {}
        devices = {"CUDA_VISIBLE_DEVICES": ",".join(gpus[span])}
        placed[engine] = Placement(share, {**env, **devices}, wave)
    return [placed[engine] for engine in range(len(ranks))]
