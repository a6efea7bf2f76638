"""How a chaos run starts one kind of engine, reads its state, and what it may expect of it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from kvferry.bench.fault_injection.metrics import CacheMetrics
from kvferry.bench.fault_injection.plan import (
    FAULT_KINDS,
    NEED_A_SPARE,
    ChaosOptions,
    Fault,
    Feature,
    make_schedule,
)
from kvferry.bench.fault_injection.workload import AGENTS, Case, make_cases
from kvferry.errors import ConfigError
from kvferry.launch import DEFAULT_MODEL, ENGINES
from kvferry.launch.engines.base import EnginePlan
from kvferry.launch.engines.flags import EngineFlags
from kvferry.launch.machine import Machine
from kvferry.launch.options import UpOptions

SMALL_CACHE_TOKENS = 768  # Room for a few requests of the load.

_PROXY_SETTINGS = ("transport", "host", "port", "advertised_host", "advertised_port")


class EngineSetup(ABC):
    """One chaos run's engines, as planned for their kind. Bad options raise ConfigError here."""

    core_title: ClassVar[str]  # Part of the title of each process that schedules requests.
    serves_alone: ClassVar[bool]  # One engine of either role can, so roles can change too.
    agents: ClassVar[tuple[tuple[str, bool], ...]] = AGENTS  # A drain must be able to move them.
    # A small cache is not the default if the user gives any of these. The first is for its size.
    size_flags: ClassVar[tuple[str, ...]]

    def __init__(self, options: ChaosOptions, machine: Machine, env: Mapping[str, str]) -> None:
        self.options, self.machine, self._env = options, machine, env
        self.flags, self.settings = self._read_user_config()
        for key in _PROXY_SETTINGS:
            if key in self.settings:
                raise ConfigError(f"a chaos run sets the connector's {key} itself, for its proxy")
        self.schedule = self._make_schedule()
        # The reference engine gets an equal share of the hardware, and never the small cache.
        with_one_more = UpOptions(
            options.model,
            options.prefill,
            options.decode + 1,
            transport="tcp",  # A proxy cannot see into shared memory.
            engine_flags=options.engine_flags,
            engine=options.engine,
        )
        plan = ENGINES[options.engine].plan_engines
        flags = [*self.flags.missing(self._cache_defaults()), *options.engine_flags]
        self.engines = plan(replace(with_one_more, engine_flags=flags), machine, env)[:-1]
        # Without resumption, it does not get our logits processor.
        last = plan(replace(with_one_more, resume=False), machine, env)[-1]
        self.reference = replace(self._without_kvferry(last), name="reference")

    @property
    def api_key(self) -> str | None:
        return self.flags.value("--api-key")

    @property
    def features(self) -> frozenset[Feature]:
        """What the run must see at work beside handoffs, if it is long enough."""
        return frozenset()

    def make_cases(self) -> list[Case]:
        """The requests of the load, none of which a fault may end."""
        return make_cases(self.options.seed, self.options.requests)

    @abstractmethod
    def behind_proxy(self, plan: EnginePlan, port: int, proxy_port: int) -> EnginePlan:
        """The plan with its senders from `port` on, and their tickets naming the proxy."""

    @abstractmethod
    async def read_metrics(self, url: str) -> CacheMetrics:
        """Raises RequestFailed or ValueError."""

    @abstractmethod
    def _read_user_config(self) -> tuple[EngineFlags, dict[str, Any]]:
        """The user's engine flags, and their settings for kvferry in the engine."""

    @abstractmethod
    def _block_tokens(self) -> int: ...

    @abstractmethod
    def _cache_flags(self, blocks: int) -> dict[str, str | None]: ...

    @abstractmethod
    def _without_kvferry(self, plan: EnginePlan) -> EnginePlan: ...

    def _cache_defaults(self) -> dict[str, str | None]:
        """Unasked, only the default model's cache is small: another may not fit a request."""
        user, blocks = self.flags, self.options.cache_blocks
        if blocks and user.has(self.size_flags[0]):
            raise ConfigError(f"give --cache-blocks or {self.size_flags[0]}, and not both")
        is_default = self.options.model == DEFAULT_MODEL and not any(map(user.has, self.size_flags))
        if blocks is None and is_default:
            blocks = SMALL_CACHE_TOKENS // self._block_tokens()
        return self._cache_flags(blocks) if blocks else {}

    def _make_schedule(self) -> list[Fault]:
        options = self.options
        possible = [kind for kind in FAULT_KINDS if self.serves_alone or kind != "swap-roles"]
        kinds = options.kinds or possible
        if impossible := [kind for kind in kinds if kind not in possible]:
            raise ConfigError(f"--kinds: {impossible[0]} needs engines whose role is not fixed")
        schedule = make_schedule(options.seed, options.faults, kinds, options.requests)
        losses = [fault.kind for fault in schedule if fault.kind in NEED_A_SPARE]
        if losses and not self.serves_alone and min(options.prefill, options.decode) < 2:
            raise ConfigError(
                f"the fault {losses[0]} needs --prefill and --decode of 2 or more, "
                "because these engines serve only in pairs"
            )
        return schedule
