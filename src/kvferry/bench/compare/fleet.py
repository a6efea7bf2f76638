"""Finds the engines behind a router, and reads from their metrics what they have pulled."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from kvferry.bench.client import RequestFailed, get
from kvferry.errors import ConfigError
from kvferry.router.backends.sglang.backend import SGLANG
from kvferry.router.health.metrics import EngineMetrics
from kvferry.router.telemetry.status import HARMLESS_PULLS, EngineSummary, RouterStatus
from kvferry.utils.prometheus import read_samples

T = TypeVar("T")

METRICS_LAG_S = 5.0

_TIMEOUT_S = 30
_POLL_S = 0.05
_REQUEST_GAUGES = (
    *("vllm:num_requests_running", "vllm:num_requests_waiting"),
    *("sglang:num_running_reqs", "sglang:num_queue_reqs"),
)
_UNAUTHORIZED = "its key is missing or wrong; a router's goes in --api-key"


@dataclass(frozen=True)
class RunningFleet:
    """The ready engines that a router has for one model, as URLs."""

    model: str
    prefills: list[str]
    decodes: list[str]
    can_aggregate: bool  # Whether each of them can serve a request alone.

    @property
    def urls(self) -> list[str]:
        return list(dict.fromkeys([*self.prefills, *self.decodes]))


@dataclass
class PullCounts:
    """The pulls of a fleet's engines over some time."""

    by_outcome: Counter[str] = field(default_factory=Counter)
    bytes_by_transport: Counter[str] = field(default_factory=Counter)
    prompt_tokens: Counter[str] = field(default_factory=Counter)  # Computed, local or fetched.

    def __add__(self, other: "PullCounts") -> "PullCounts":
        size_bytes = self.bytes_by_transport + other.bytes_by_transport
        tokens = self.prompt_tokens + other.prompt_tokens
        return PullCounts(self.by_outcome + other.by_outcome, size_bytes, tokens)

    @property
    def handoffs(self) -> int:
        """Those that succeeded, if any bytes moved."""
        return self.by_outcome["ok"] if self.bytes_by_transport else 0

    @property
    def failures(self) -> str:
        return ", ".join(
            f"{n} {code}" for code, n in self.by_outcome.items() if code not in HARMLESS_PULLS
        )


class _ModelCard(msgspec.Struct):
    id: str
    max_model_len: int | None = None
    parent: str | None = None  # Of an adapter.


class _ModelList(msgspec.Struct):
    data: list[_ModelCard]


async def find_fleet(
    url: str, key: str | None, model: str | None, needs_both_roles: bool = True
) -> RunningFleet:
    listed = await _read_engines(url, key)
    ready = [one for one in listed if one.state == "ready" and one.role != "capture" and one.models]
    if model is None and len(names := sorted({one.models[0] for one in ready})) > 1:
        raise ConfigError(f"the router has several models, so name one: {', '.join(names)}")
    model = model or (ready[0].models[0] if ready else "any model")
    serving = [one for one in ready if model in _names_in_requests(one)]
    urls = {role: [e.url for e in serving if e.role == role] for role in ("prefill", "decode")}
    if (missing := [role for role in urls if not urls[role]]) and (needs_both_roles or not serving):
        problem = f"the router has no ready {' or '.join(missing)} engine for {model}"
        others = sorted({name for one in ready for name in _names_in_requests(one)})
        hint = f", only for {', '.join(others)}" if others and not serving else ""
        raise ConfigError(problem + hint)
    can_aggregate = all(one.kind != SGLANG.name for one in serving)
    return RunningFleet(model, urls["prefill"], urls["decode"], can_aggregate)


def _names_in_requests(engine: EngineSummary) -> list[str]:
    """SGLang applies an adapter only under the name `base:adapter`."""
    base, *others = engine.models
    prefix = f"{base}:" if engine.kind == SGLANG.name else ""
    return [base, *(prefix + name for name in others)]


async def is_busy(url: str, key: str | None, fleet: RunningFleet, engine_key: str | None) -> bool:
    """Whether one of the fleet's engines has a request, from this router or from elsewhere."""
    urls = set(fleet.urls)
    if any(one.outstanding for one in await _read_engines(url, key) if one.url in urls):
        return True
    return any(await _scrape(fleet, engine_key, _has_requests))


def _has_requests(metrics: str) -> bool:
    return any(one.value for one in read_samples(metrics, *_REQUEST_GAUGES))


async def _read_engines(url: str, key: str | None) -> list[EngineSummary]:
    try:
        return msgspec.json.decode(await _get(f"{url}/status", key), type=RouterStatus).engines
    except ValueError as error:
        raise ConfigError(f"cannot read the status of a router at {url}: {error}") from None


async def read_context(url: str, key: str | None, model: str) -> int | None:
    """The most tokens that a request may have, if the engines tell."""
    try:
        cards = msgspec.json.decode(await _get(f"{url}/v1/models", key), type=_ModelList).data
    except ValueError as error:
        raise ConfigError(f"cannot list the models of the router at {url}: {error}") from None
    names = {model, *(one.parent for one in cards if model in (one.id, f"{one.parent}:{one.id}"))}
    return min(filter(None, (one.max_model_len for one in cards if one.id in names)), default=None)


async def read_metrics(fleet: RunningFleet, key: str | None) -> list[EngineMetrics]:
    return await _scrape(fleet, key, EngineMetrics.parse)


async def _scrape(fleet: RunningFleet, key: str | None, parse: Callable[[str], T]) -> list[T]:
    async def read(url: str) -> T:
        try:
            return parse((await _get(f"{url}/metrics", key)).decode(errors="replace"))
        except ValueError as error:
            advice = "Handoffs are counted by the engines, so all must be reachable from here."
            raise ConfigError(f"cannot read the metrics of {url}: {error}. {advice}") from None

    return await asyncio.gather(*map(read, fleet.urls))


async def pulls_since(
    fleet: RunningFleet, key: str | None, before: list[EngineMetrics], expected: int
) -> PullCounts:
    """Wait a little for `expected` pulls, since metrics lag behind the responses."""
    deadline_s = time.monotonic() + METRICS_LAG_S
    while True:
        pulls = PullCounts()
        for now, earlier in zip(await read_metrics(fleet, key), before, strict=True):
            added = now.since(earlier)
            pulls += PullCounts(added.pulls, added.pulled_bytes, added.prefill_tokens)
        if pulls.by_outcome.total() >= expected or time.monotonic() > deadline_s:
            return pulls
        await asyncio.sleep(_POLL_S)


async def _get(url: str, key: str | None) -> bytes:
    try:
        return await get(url, key, _TIMEOUT_S)
    except RequestFailed as error:
        raise ValueError(_UNAUTHORIZED if error.status == 401 else error) from None
