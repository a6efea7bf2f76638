"""One engine as the router knows it: its health, what it says of itself, and its load."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Literal

from kvferry.protocol import responses
from kvferry.protocol.journal import VERSION, ServerInfo
from kvferry.protocol.messages import EngineStatus, Orders
from kvferry.router.health.caches import PrefixCache
from kvferry.router.health.load import Load
from kvferry.router.health.metrics import EngineMetrics, MetricNames
from kvferry.router.health.ranks import Rank
from kvferry.router.health.state import (
    ABORTS,
    ERROR_REPLIES_TO_COOL,
    FAILURES,
    Health,
    HealthEvent,
    State,
)
from kvferry.utils.urls import base_url

Role = Literal["prefill", "decode", "capture"]
ROLES: tuple[Role, ...] = ("prefill", "decode", "capture")

_SWITCHABLE: dict[str, Role] = {"prefill": "prefill", "decode": "decode"}
_EVENT_FOR: dict[State, HealthEvent] = {
    "starting": HealthEvent.RESTARTING,
    "ready": HealthEvent.READY,
    "down": HealthEvent.GAVE_UP,
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineKind:
    """The software that an engine runs. Engines of different kinds are never paired."""

    name: str
    title: str  # For messages.
    metric_names: MetricNames
    fixed_role: bool = False  # Its role is set when it starts.
    recomputes: bool = True  # After a failed handoff. Otherwise the router retries and counts it.


# An engine that no backend recognizes is taken for vLLM.
DEFAULT_KIND = EngineKind(
    "vllm",
    "vLLM",
    MetricNames(
        "vllm:kv_cache_usage_perc", "vllm:prompt_tokens_total", "vllm:generation_tokens_total"
    ),
)


@dataclass(frozen=True)
class EngineInfo:
    """A snapshot of what an engine has told its monitors."""

    kind: EngineKind = DEFAULT_KIND
    details: Any = None  # What its backend's `describe` returned.
    priority_sign: int = 1  # -1 if it serves higher values of `priority` first.
    models: list[str] = field(default_factory=list)
    # Of the orders that loaded its adapters, or 0. None while one is being loaded or replaced.
    adapter_versions: dict[str, int | None] = field(default_factory=dict)
    withheld: frozenset[str] = frozenset()  # Adapters that it must not be asked for.
    metrics: EngineMetrics = field(default_factory=EngineMetrics)
    status: EngineStatus | None = None  # If it has one core, and that answers.
    layouts: tuple[bytes, ...] = ()
    store_answers: bool = True  # Whether its stored responses can be read while it is down.
    drain_warning: str | None = None  # What will be lost when it stops, once it is drained.

    @property
    def shares_responses(self) -> bool:
        return isinstance(self.details, ServerInfo) and self.details.responses == responses.VERSION

    @property
    def resolves_adapters(self) -> bool:
        return isinstance(self.details, ServerInfo) and self.details.resolves_adapters

    @property
    def keeps_journals(self) -> bool:
        return isinstance(self.details, ServerInfo) and self.details.journal == VERSION


class Engine:
    """One engine's HTTP server in one role. `report` writes `health`; `update` writes `info`."""

    def __init__(self, url: str, role: Role) -> None:
        self.on_write: Callable[[Engine], None] = lambda _: None  # A field has a new value.
        self.on_change: Callable[[], None] = lambda: None  # It may now get other requests.
        self.watchers: set[Callable[[], None]] = set()  # Of its health, orders and role.
        self.on_fault: Callable[[Engine, str], None] = lambda *_: None
        self.url = base_url(url)
        self.key = self.url, role  # As it was declared. An operator may change `role`.
        self.role = role
        self.orders = Orders()  # The latest that this router has heard of. `obey` writes them.
        self.listed = True  # By the command line or by discovery.
        self.health, self.info, self.load = Health(), EngineInfo(), Load()
        self.caches: list[PrefixCache] = []  # Of the cores that share prefixes, by rank.
        self.ranks: list[Rank] = []  # If the router chooses among them. Workers have none.

    def __setattr__(self, name: str, value: object) -> None:
        before = getattr(self, name, None)
        super().__setattr__(name, value)
        if before is not value:
            self.on_write(self)
        if name in ("role", "listed") and before != value:
            self.on_change()
        if name in ("health", "orders", "role") and before != value:
            for watcher in self.watchers:
                watcher()

    def __str__(self) -> str:
        return f"{self.role} engine {self.url}"

    def report(self, event: HealthEvent, reason: str = "", now_s: float | None = None) -> None:
        """Apply an event by the tables of `health.state`, and carry out what follows from it."""
        before, moved_requests = self.health, self.moves_requests
        self.health = before.after(event, reason, time.monotonic() if now_s is None else now_s)
        if event in FAILURES:
            self.on_fault(self, f"failed a request: {reason}")
        elif self.health.down_count > before.down_count and reason:
            self.on_fault(self, f"is down: {reason}")
        elif self.health.state == "ready" != before.state:
            logger.info("%s is ready", self)
        if event in ABORTS:
            self.load.abort()
        usable = attrgetter("takes_requests", "is_last_resort")
        if usable(self.health) != usable(before) or self.moves_requests != moved_requests:
            self.on_change()

    def update(self, **info: Any) -> None:
        before, self.info = self.info, replace(self.info, **info)
        if before.kind != self.info.kind and self.orders.role.version:
            self._take_role()
        grouping = attrgetter("kind", "models", "withheld", "resolves_adapters")
        if grouping(before) != grouping(self.info):
            self.on_change()

    def obey(self, orders: Orders) -> None:
        """Carry out those of the orders that are later than the ones it has."""
        before, moved_requests = self.orders, self.moves_requests
        self.orders = before.merge(orders)
        if self.orders.role != before.role:
            self._take_role()
        if (drain := self.orders.drain) != before.drain:
            if drain.draining != self.draining:
                logger.info("%s %s", self, "drains" if drain.draining else "serves again")
            self.draining = drain.draining
            self.report(HealthEvent.BUSY)  # It may have served since the drain that we knew of.
            if self.moves_requests != moved_requests:
                self.on_change()

    def _take_role(self) -> None:
        ordered = None if self.has_fixed_role else _SWITCHABLE.get(self.orders.role.role)
        if (role := ordered or self.key[1]) != self.role:
            logger.info("%s becomes a %s engine", self, role)
            self.role = role

    @property
    def has_fixed_role(self) -> bool:
        return self.info.kind.fixed_role or self.role == "capture"

    @property
    def has_work(self) -> bool:
        """Whether this router has requests on it, or has picked it for some."""
        return bool(self.outstanding or self.load.seqs)

    @property
    def is_known(self) -> bool:
        """Until it has been ready, its kind is a guess."""
        return self.health.state == "ready" or self.health.down_count > 0

    @property
    def moves_requests(self) -> bool:
        """Whether its running requests should move to other engines."""
        return self.draining and self.orders.drain.move

    @property
    def outstanding(self) -> int:
        return len(self.load.open)

    @property
    def shown_state(self) -> str:
        if self.health.drain != "serving":
            return self.health.drain
        return self.health.state if self.listed else "draining"

    def status(self) -> dict[str, Any]:
        """Its entry in /status."""
        metrics = self.info.metrics
        return {
            "url": self.url,
            "role": self.role,
            "state": self.shown_state,
            "kind": self.kind if self.is_known else None,
            "models": self.models,
            "outstanding": self.outstanding,
            "requests": self.load.requests,
            "failures": self.health.failures,
            "held_blocks": metrics.held_blocks,
            "quarantined_blocks": metrics.quarantined_blocks,
            "spilled_bytes": metrics.spilled_bytes,
            "cache_usage": metrics.cache_usage,
        }

    # Shorthands for `health`, `info`, `report` and `update`.

    @property
    def kind(self) -> str:
        return self.info.kind.name

    @property
    def state(self) -> State:
        return self.health.state

    @state.setter
    def state(self, state: State) -> None:
        self.report(_EVENT_FOR[state])

    @property
    def draining(self) -> bool:
        return self.health.drain != "serving"

    @draining.setter
    def draining(self, draining: bool) -> None:
        self.report(HealthEvent.DRAIN if draining else HealthEvent.UNDRAIN)

    @property
    def models(self) -> list[str]:
        return self.info.models

    @models.setter
    def models(self, models: list[str]) -> None:
        self.update(models=models)

    def mark_ready(self) -> None:
        self.report(HealthEvent.READY)

    def mark_down(self, reason: str) -> None:
        self.report(HealthEvent.DOWN, reason)

    def mark_dead(self, reason: str) -> None:
        self.report(HealthEvent.DEAD, reason)

    def count_failure(self, reason: str) -> None:
        self.report(HealthEvent.REQUEST_FAILED, reason)

    def count_error_reply(self, reason: str) -> None:
        self.load.error_replies += 1
        is_broken = self.load.error_replies >= ERROR_REPLIES_TO_COOL
        self.report(HealthEvent.REQUEST_FAILED if is_broken else HealthEvent.ERROR_REPLY, reason)

    # Names of the first release, kept for its users.

    card = property(attrgetter("info.status"))
    layouts = property(attrgetter("info.layouts"))
    sglang = property(lambda self: self.info.details if self.kind == "sglang" else None)
    held_blocks = property(attrgetter("info.metrics.held_blocks"))
    quarantined_blocks = property(attrgetter("info.metrics.quarantined_blocks"))
    spilled_bytes = property(attrgetter("info.metrics.spilled_bytes"))
    cache_usage = property(attrgetter("info.metrics.cache_usage"))
    failures = property(attrgetter("health.failures"))
    falls = property(attrgetter("health.down_count"))
    trouble = property(attrgetter("health.down_reason"))
    drained = property(lambda self: self.health.drain == "drained")
    shunned = property(lambda self: time.monotonic() < self.health.cools_until_s)
    shun = property(lambda self: lambda: self.report(HealthEvent.SUSPECTED))
    requests = property(attrgetter("load.requests"))
    work = property(attrgetter("load.work"))
    leg = property(attrgetter("load.track"))
    cut_legs = property(attrgetter("load.abort"))
