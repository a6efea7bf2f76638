"""Monitors one engine over HTTP: whether it may get requests, and its models and metrics.

An engine is ready while /health passes, no fault has paused it, and none of its cores has a
problem. Each core and each scrape has a task of its own, so that a slow answer delays no other.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from kvferry.protocol.adapters import version_in
from kvferry.protocol.messages import AdapterOrder
from kvferry.protocol.tickets import Endpoint, Ticket
from kvferry.router.api.errors import is_exhaustion
from kvferry.router.health.abandoned import AbandonedHandoffs
from kvferry.router.health.adapters import LOAD_TIMEOUT_S, AdapterLoader, AdapterRefused, Listed
from kvferry.router.health.core import CoreMonitor, CoreNews
from kvferry.router.health.engine import Engine, EngineKind, Role
from kvferry.router.health.metrics import EngineMetrics
from kvferry.router.health.probing import ProbeSchedule
from kvferry.router.health.ranks import Rank
from kvferry.router.health.state import HealthEvent
from kvferry.router.upstream.probe import ProbeClient
from kvferry.router.upstream.timeout import stall_tolerant_timeout
from kvferry.transfer.secret import Secret

_LATE_FACTOR = 3  # A probe that takes up to so many time-outs still shows a live engine.
_Probe = asyncio.Task[tuple[int, bytes]]

logger = logging.getLogger(__name__)


class ModelCard(msgspec.Struct):
    id: str
    owned_by: object = None
    parent: object = None  # Only an adapter has one.
    root: object = None  # Its path.


class ModelList(msgspec.Struct):
    """The body of an engine's /v1/models."""

    data: list[ModelCard]

    @property
    def adapter_paths(self) -> dict[str, str]:
        return {one.id: str(one.root) for one in self.data if one.parent}


async def read_adapter_version(client: ProbeClient, name: str) -> int | None:
    """Asks the engine now. It is 0 if the engine lists no such adapter, and None with no list."""
    with suppress(OSError, ValueError, RecursionError):
        models = msgspec.json.decode((await client.ask("/v1/models"))[1], type=ModelList)
        return version_in(models.adapter_paths.get(name, ""))
    return None


class UnusableEngine(Exception):
    """The engine cannot play its role. The message says why."""


class RankChoice(NamedTuple):
    """The data-parallel ranks among which the router chooses. With none, the engine does."""

    ranks: int = 0
    caches_prefixes: bool = False


class Prober:
    """The part of probing that differs between kinds of engine. Engine backends implement it."""

    kind: EngineKind

    def detect(self, models: Sequence[ModelCard], metrics: str) -> bool:
        """Whether an engine is of this kind. Its metrics need no API key, and its models may."""
        name = self.kind.name
        return any(model.owned_by == name for model in models) or f"\n{name}:" in metrics

    async def describe(self, client: ProbeClient, role: Role) -> object:
        """Read `info.details`, each time that the engine comes up. May raise UnusableEngine."""
        return None

    def priority_sign(self, details: Any) -> int:
        """1 if the engine serves lower values of `priority` first, and -1 if higher ones."""
        return 1

    def rank_choice(self, details: Any) -> RankChoice:
        return RankChoice()

    def health_path(self, core_answers: bool) -> str:
        return "/health"

    async def find_fault(self, monitor: "EngineMonitor", was_ready: bool) -> str | None:
        """Why an engine that passes its health check still cannot serve."""
        return None

    async def send_adapter_order(
        self, client: ProbeClient, order: AdapterOrder, current: str | None
    ) -> None:
        """`current` is the adapter's path, if it is loaded. May raise AdapterRefused or OSError."""
        raise AdapterRefused(f"kvferry cannot load adapters on {self.kind.title} engines")

    async def has_saved_state(self, engine: Engine) -> bool:
        """For a draining engine that has no work. It is drained only once this is true."""
        return True


class EngineMonitor:
    """Probes one engine, and reports what it finds. The last of `probers` is the default."""

    def __init__(
        self,
        engine: Engine,
        client: ProbeClient,
        schedule: ProbeSchedule,
        probers: Sequence[Prober],
        secret: Secret | None,
        cancel: Callable[[str], None],
        on_scrape: Callable[[Engine, EngineMetrics], None],
        news: CoreNews,
    ) -> None:
        self.engine, self.client = engine, client
        self.abandoned = AbandonedHandoffs(engine, self._cancel_handoff)
        self.adapters = AdapterLoader(
            engine,
            news.adapters,
            self._read_adapters,
            self._send_adapter_order,
            self._publish_models,
        )
        self._schedule, self._probers, self._secret = schedule, probers, secret
        self._cancel, self._on_scrape, self._news = cancel, on_scrape, news
        self._cores: dict[Endpoint, tuple[CoreMonitor, asyncio.Task[None]]] = {}
        self._tasks = asyncio.TaskGroup()
        self._prober = self._detected = probers[-1]  # The first has been confirmed by `describe`.
        self._models: list[ModelCard] = []
        self._has_metrics = False
        self._scrape_after_s = -math.inf
        self._scraping = asyncio.Lock()  # Scrapes out of order would look like a restart.
        self._unusable = ""
        self._probes: set[_Probe] = set()
        self._silent_s = 0.0
        self._late_answer_s = -math.inf
        self._loading_since_s: float | None = None  # If its last probe lacked only adapters.

    @property
    def cores(self) -> list[CoreMonitor]:
        return [core for core, _ in self._cores.values()]

    async def run(self) -> None:
        """Runs until the engine is unlisted and idle."""
        try:
            async with self._tasks:
                await self._keep_probing()
                async with self._scraping:
                    self._set_cores(set())
        finally:
            self.abandoned.clear()
            for probe in self._probes:
                probe.cancel()

    async def _keep_probing(self) -> None:
        engine, probing = self.engine, self._schedule.probing
        while engine.listed or engine.outstanding:
            # Noted first, so that the metrics are from after the last request's offer was made.
            was_idle, drain = engine.draining and not self._has_work(), engine.orders.drain
            replies = engine.load.replies
            try:
                await self._probe()
                self._silent_s = 0
            except TimeoutError:
                self._on_silence(has_replied=engine.load.replies > replies)
            except OSError as error:
                if not is_exhaustion(error):
                    engine.mark_down(str(error) or type(error).__name__)
            was_idle = was_idle and await self._prober.has_saved_state(engine)
            is_ready, metrics = engine.state == "ready", engine.info.metrics
            holds_offers = is_ready and (metrics.held_blocks or metrics.spilled_bytes)
            is_busy = holds_offers or self._has_work() or drain != engine.orders.drain
            engine.report(HealthEvent.IDLE if was_idle and not is_busy else HealthEvent.BUSY)
            steady = is_ready and engine.health.drain != "draining"
            await asyncio.sleep(self._schedule.ready_s() if steady else probing.down_interval_s)

    def _has_work(self) -> bool:
        return self.engine.has_work or any(core.has_work for core in self.cores)

    def _on_silence(self, has_replied: bool) -> None:
        probing = self._schedule.probing
        self._silent_s = 0 if has_replied else self._silent_s + probing.timeout_s
        is_lost = self._silent_s >= probing.cut_after_s
        is_late = time.monotonic() < self._late_answer_s + _LATE_FACTOR * probing.timeout_s
        answers = has_replied or is_late or any(core.answers for core in self.cores)
        is_slow = answers and not is_lost and not self._has_core_problem()
        reason = f"no answer to a probe in {probing.timeout_s:g} s"
        self.engine.report(HealthEvent.SLOW if is_slow else HealthEvent.DOWN, reason)
        if is_lost:
            self.engine.report(HealthEvent.LOST)

    async def _ask_health(self, path: str) -> int:
        """A probe that times out goes on in the background, to tell slow from silent."""
        timeout_s = self.client.timeout_s
        patient = replace(self.client, timeout_s=_LATE_FACTOR * timeout_s)
        self._probes.add(probe := asyncio.create_task(patient.ask(path)))
        probe.add_done_callback(self._on_probe_done)
        try:
            async with stall_tolerant_timeout(timeout_s):
                return (await asyncio.shield(probe))[0]
        except TimeoutError:
            probe.add_done_callback(self._on_late_answer)
            raise

    def _on_probe_done(self, probe: _Probe) -> None:
        self._probes.discard(probe)
        _ = probe.cancelled() or probe.exception()  # Or asyncio would log it as unhandled.

    def _on_late_answer(self, probe: _Probe) -> None:
        if probe.cancelled() or probe.exception() or probe.result()[0] != 200:
            return
        self._late_answer_s, was_silent, self._silent_s = time.monotonic(), self._silent_s, 0
        if was_silent and self.engine.state == "down" and not self._has_core_problem():
            self.engine.report(HealthEvent.SLOW)

    async def _probe(self) -> None:
        engine = self.engine
        down_count, was_ready = engine.health.down_count, engine.state == "ready"
        loading_since_s, self._loading_since_s = self._loading_since_s, None
        path = self._prober.health_path(was_ready and any(core.answers for core in self.cores))
        if (status := await self._ask_health(path)) != 200:
            engine.mark_down(f"{path} answered {status}")
            return
        if not was_ready and loading_since_s is None:
            self.adapters.doubt()
        same_process = any(core.problem and core.answers for core in self.cores)
        if not (was_ready or same_process) or engine.health.drain == "draining":
            await self._scrape()  # Before it is ready: it may have come back with another model.
        elif time.monotonic() >= self._scrape_after_s and not self._scraping.locked():
            self._tasks.create_task(self._scrape())
        if (not was_ready or self._detected is not self._prober) and not await self._describe():
            return
        if self._has_core_problem():
            return
        if fault := await self._prober.find_fault(self, was_ready):
            engine.mark_dead(fault)  # A paused engine may keep its requests open.
            return
        if self.adapters.is_due:
            self._tasks.create_task(self.adapters.catch_up())
        if not was_ready and self.adapters.untried:  # It gets its adapters before any request.
            since_s = loading_since_s or time.monotonic()
            if time.monotonic() < since_s + LOAD_TIMEOUT_S:
                self._loading_since_s = since_s
                return
            self.adapters.stop_waiting()
        # What went wrong while we waited for these answers is newer than they are.
        if not (was_ready or engine.health.down_count > down_count or self._has_core_problem()):
            engine.mark_ready()
            self.abandoned.on_ready()

    def _has_core_problem(self) -> bool:
        return any(core.problem for core in self.cores)

    async def _describe(self) -> bool:
        """False if the engine cannot be used."""
        engine, prober = self.engine, self._detected
        # An order may have changed its role while its kind was not known.
        role = engine.key[1] if prober.kind.fixed_role else engine.role
        try:
            details = await prober.describe(self.client, role)
        except UnusableEngine as reason:
            if self._unusable != str(reason):
                engine.on_fault(engine, f"is not used: {reason}")
            self._unusable = str(reason)
            engine.mark_down(self._unusable)
            return False
        self._prober, self._unusable = prober, ""
        engine.update(
            kind=prober.kind, details=details, priority_sign=prober.priority_sign(details)
        )
        self._set_ranks(prober.rank_choice(details))
        return True

    def _set_ranks(self, choice: RankChoice) -> None:
        """They stay if they can, since an engine that was only slow has its requests and caches."""
        engine, (count, caches_prefixes) = self.engine, choice
        if [rank.caches_prefixes for rank in engine.ranks] != [caches_prefixes] * count:
            engine.ranks = [Rank(engine, number, caches_prefixes) for number in range(count)]
            # Asked anew, the cores tell of their ranks' keys before the engine is ready.
            self._set_cores(set())
            self._set_cores(engine.info.metrics.status_ports)

    async def _scrape(self) -> None:
        """Read /v1/models and /metrics. An engine that will not tell these can still serve."""
        async with self._scraping:
            self._scrape_after_s = time.monotonic() + self._schedule.metrics_s()
            for path, take in (("/v1/models", self._take_models), ("/metrics", self._take_metrics)):
                try:
                    status, body = await self.client.ask(path)
                    if status == 200:
                        take(body)
                    elif (path, status) == ("/metrics", 404):
                        self._detect("")
                        self._set_cores(set())
                except (OSError, ValueError, RecursionError) as error:
                    logger.debug("cannot read %s of %s: %s", path, self.engine, error)

    def _take_models(self, body: bytes) -> None:
        models = msgspec.json.decode(body, type=ModelList)
        self._models = models.data
        self.adapters.on_listed(models.adapter_paths)
        self._publish_models()
        if self.engine.state != "ready":  # Otherwise the metrics, which may know more, decide.
            self._detect("")

    def _publish_models(self) -> None:
        withheld = self.adapters.withheld
        hidden = withheld & self.adapters.listed.keys()
        self.engine.update(
            models=[model.id for model in self._models if model.id not in hidden],
            adapter_versions=self.adapters.versions,
            withheld=withheld,
        )

    async def _read_adapters(self) -> Listed:
        async with self._scraping:
            status, body = await self.client.ask("/v1/models")
            try:
                if status != 200:
                    raise ValueError(f"it answered {status}")
                self._take_models(body)
            except (ValueError, RecursionError) as error:
                raise AdapterRefused(f"its /v1/models cannot be read: {error}") from None
        return self.adapters.listed

    async def _send_adapter_order(self, order: AdapterOrder, current: str | None) -> None:
        patient = replace(self.client, timeout_s=LOAD_TIMEOUT_S)
        await self._prober.send_adapter_order(patient, order, current)

    def _take_metrics(self, body: bytes) -> None:
        self._detect(text := body.decode(errors="replace"))
        earlier = self.engine.info.metrics
        metrics = EngineMetrics.parse(text, self._detected.kind.metric_names)
        self.engine.update(metrics=metrics)
        self._set_cores(metrics.status_ports)
        if self._has_metrics:
            self._on_scrape(self.engine, metrics.since(earlier))
        self._has_metrics = True

    def _detect(self, metrics: str) -> None:
        found = (prober for prober in self._probers if prober.detect(self._models, metrics))
        self._detected = next(found, self._probers[-1])

    def _set_cores(self, addresses: set[Endpoint]) -> None:
        gone = self._cores.keys() - addresses
        if addresses - self._cores.keys():
            # Metrics that several processes share can go on naming a former core. A new monitor
            # has never had an answer, so it does not hold that core's absence against the engine.
            gone |= {address for address, (core, _) in self._cores.items() if not core.answers}
        for address in gone:
            self._cores.pop(address)[1].cancel()
        if gone and not self._cores:
            self.abandoned.clear()  # The offers have ended with their process.
            self.engine.update(status=None, layouts=())
        if self._secret is not None:
            for address in addresses - self._cores.keys():
                core = CoreMonitor(self.engine, address, self._secret, self._schedule, self._news)
                self._cores[address] = core, self._tasks.create_task(core.run())
        for core in self.cores:
            core.is_only_core = len(self._cores) == 1

    def _cancel_handoff(self, handoff: str) -> None:
        for core in self.cores:
            # Notices to a silent sender would only pile up.
            if self._secret and core.answers and core.status and core.status.senders:
                ticket = Ticket(handoff, core.status.senders, core.status.lease_s)
                self._cancel(self._secret.signer.sign(ticket))
