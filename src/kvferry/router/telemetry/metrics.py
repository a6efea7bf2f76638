"""The router's Prometheus metrics, and the figures of /status."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import Literal

import prometheus_client as prometheus
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)

from kvferry.router.health.engine import Engine
from kvferry.router.health.metrics import EngineMetrics
from kvferry.router.scheduling.admission import AdmissionQueue
from kvferry.router.scheduling.pool import Pool
from kvferry.router.telemetry.history import LOOK_S, Gauges, History, Totals
from kvferry.router.telemetry.mismatches import find_mismatches
from kvferry.router.telemetry.request_log import MAX_TEXT_CHARS, RequestRecord, log_request
from kvferry.router.telemetry.scaling import PREFIX, ScalingMetrics
from kvferry.router.telemetry.status import (
    HARMLESS_FETCHES,
    EngineSummary,
    RecentFault,
    RouterStatus,
)

logger = logging.getLogger(__name__)

_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_TOTALS = ("requests", "handoffs", "overlaps", "retries", "resumes", "moves", "errors")
_WINDOW_S = 60
_MAX_FAULTS = 20


class _Mean:
    """Over the last minute, in slots of a second."""

    def __init__(self) -> None:
        self._slots: deque[list[float]] = deque(maxlen=_WINDOW_S)

    def add(self, total: float, count: int = 1) -> None:
        second = time.monotonic() // 1
        if not self._slots or self._slots[-1][0] != second:
            self._slots.append([second, 0, 0])
        self._slots[-1][1] += total
        self._slots[-1][2] += count

    def ms(self) -> float | None:
        recent = [slot for slot in self._slots if slot[0] > time.monotonic() - _WINDOW_S]
        count = sum(slot[2] for slot in recent)
        return round(1000 * sum(slot[1] for slot in recent) / count, 2) if count else None


class Telemetry:
    """Counts requests, handoffs and faults as it is told of them."""

    def __init__(self, pool: Pool, admission: AdmissionQueue) -> None:
        self.scaling, self._waiters = ScalingMetrics(pool, admission), admission.waiters
        self.in_flight = 0
        self.totals = dict.fromkeys(_TOTALS, 0)
        self._pool, self._began_s = pool, time.monotonic()
        self._pulls: Counter[str] = Counter()
        self._pulled_bytes: Counter[str] = Counter()
        self._pull_seconds = 0.0
        self._fetches: Counter[str] = Counter()
        self._prefill_tokens: Counter[str] = Counter()
        self._predicted_tokens = self._output_tokens = 0
        self.history = History(lambda: time.monotonic() - self._began_s, self._totals, self._gauges)
        self._faults: deque[tuple[float, str | None, str]] = deque(maxlen=_MAX_FAULTS)
        self._means = {phase: _Mean() for phase in ("prefill", "handoff", "decode")}
        self._registry = prometheus.CollectorRegistry()
        self._registry.register(self)
        self._registry.register(self.scaling)
        self._errors = self._counter("errors", "Requests that failed or were shed.", "reason")
        self._requests = self._counter("requests", "Requests that ended.", "route", "status")
        self._retries = self._counter("retries", "Failed attempts that were retried.")
        self._resumes = self._counter("resumes", "Streams resumed after a failure.")
        self._moves = self._counter("moves", "Live migrations that ended.", "outcome")
        self._handoffs = self._counter("handoffs", "Handoffs that ended.", "outcome", "reason")
        self._overlaps = self._counter("overlaps", "Handoffs that overlapped their prefill.")
        self._first_token = self._histogram("first_token", "Time to first token (TTFT).")
        self._prefill = self._histogram("prefill", "The prefill request.")
        self._decode = self._histogram("decode", "The decode request to its first token.")

    async def keep_history(self) -> None:
        while True:
            await asyncio.sleep(LOOK_S)
            self.history.look()

    def on_request(self, record: RequestRecord) -> None:
        self._requests.labels(record.route, record.status).inc()
        self.totals["handoffs"] += record.handoff is not None
        if record.handoff and record.overlapped:
            self.totals["overlaps"] += 1
            self._overlaps.inc()
        if record.has_failed:
            self.totals["errors"] += 1
            self._errors.labels(record.error or "").inc()
        if record.retries:
            self.totals["retries"] += record.retries
            self._retries.inc(record.retries)
        if record.skipped:
            self._handoffs.labels("skipped", record.skipped).inc()
        if record.first_token_s is not None:
            self._first_token.observe(record.first_token_s)
        if record.handoff and record.prefill_s is not None:
            self._prefill.observe(record.prefill_s)
            self._means["prefill"].add(record.prefill_s)
        if record.handoff and record.decode_s is not None:
            self._decode.observe(record.decode_s)
            self._means["decode"].add(record.decode_s)
        log_request(record)

    def on_resume(self) -> None:
        self.totals["resumes"] += 1
        self._resumes.inc()

    def on_move(self, outcome: Literal["ok", "failed"]) -> None:
        self.totals["moves"] += outcome == "ok"
        self._moves.labels(outcome).inc()

    def on_scrape(self, engine: Engine, delta: EngineMetrics) -> None:
        """Only a decode engine knows how a pull ended, and how long it took."""
        self.scaling.on_scrape(engine, delta)
        self._output_tokens += delta.output_tokens
        self._count_reuse(engine, delta)
        # Failures that the router must retry have been counted by `on_failed_handoff`.
        pulls = delta.pulls if engine.info.kind.recomputes else Counter(ok=delta.pulls["ok"])
        self._pulls += pulls
        self._pulled_bytes += delta.pulled_bytes
        self._pull_seconds += delta.pull_seconds
        self._means["handoff"].add(delta.pull_seconds, delta.pulls["ok"])
        for code, count in pulls.items():
            if code == "ok":
                self._handoffs.labels("ok", "").inc(count)
            elif code in ("unneeded", "cancelled"):
                self._handoffs.labels("skipped", code).inc(count)
            elif count:
                self._handoffs.labels("failed", code).inc(count)
                self.on_fault(engine, f"recomputed {count} of its handoffs, which failed as {code}")

    def on_failed_handoff(self, code: str) -> None:
        """One that the router itself must retry."""
        self._pulls[code] += 1
        self._handoffs.labels("failed", code).inc()

    def on_fault(self, engine: Engine, text: str) -> None:
        logger.warning("%s %s", engine, ascii(text)[1:-1])
        self._faults.appendleft((time.monotonic(), engine.url, text[:MAX_TEXT_CHARS]))

    def on_own_fault(self, text: str) -> None:
        logger.warning("%s", text)
        self._faults.appendleft((time.monotonic(), None, text))

    def status(self, state: str) -> RouterStatus:
        now_s, split = time.monotonic(), {name: mean.ms() for name, mean in self._means.items()}
        if split["decode"] is not None:
            if split["handoff"] is not None:  # A pull beside the prefill lasts as long as that.
                split["handoff"] = min(split["handoff"], split["decode"])
            split["decode"] = round(max(split["decode"] - (split["handoff"] or 0), 0), 2)
        return RouterStatus(
            state=state,
            engines=[EngineSummary(**engine.status()) for engine in self._pool.engines],
            mismatches=find_mismatches(self._pool.engines),
            uptime_s=round(now_s - self._began_s, 1),
            in_flight=self.in_flight,
            queued=len(self._waiters),
            **self.totals,
            first_token_ms=split,
            pulls=dict(self._pulls),
            pulled_bytes=dict(self._pulled_bytes),
            fetches=dict(self._fetches),
            prefill_tokens=dict(self._prefill_tokens),
            predicted_tokens=self._predicted_tokens,
            faults=[
                RecentFault(age_s=round(now_s - at_s, 1), engine=url, text=text)
                for at_s, url, text in self._faults
            ],
        )

    def metrics(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(f"{PREFIX}in_flight", "Requests under way.", self.in_flight)
        yield SummaryMetricFamily(
            f"{PREFIX}handoff_seconds",
            "Successful pulls, as the decode engines timed them.",
            self._pulls["ok"],
            self._pull_seconds,
        )
        engines = GaugeMetricFamily(f"{PREFIX}engines", "Engines.", labels=["role", "state"])
        for labels, count in Counter((e.role, e.shown_state) for e in self._pool.engines).items():
            engines.add_metric(labels, count)
        yield engines
        for name, text, label, counts in (
            ("fetches", "Fetches of a cached prefix that ended.", "outcome", self._fetches),
            ("prefill_tokens", "Prompt tokens, by their source.", "source", self._prefill_tokens),
        ):
            family = CounterMetricFamily(PREFIX + name, text, labels=[label])
            for value, count in counts.items():
                family.add_metric([value], count)
            yield family
        text = "Prompt tokens that routers expected to be cached."
        yield CounterMetricFamily(f"{PREFIX}predicted_tokens", text, self._predicted_tokens)

    def _totals(self) -> Totals:
        prompt_tokens = self._prefill_tokens.total()
        counts = {
            "requests": self.totals["requests"],
            "errors": self.totals["errors"],
            "prompt_tokens": prompt_tokens,
            "cached_tokens": prompt_tokens - self._prefill_tokens["computed"],
            "output_tokens": self._output_tokens,
        }
        names = "ttft", "itl", "queue_wait"
        return Totals(counts, {f"{name}_ms": self.scaling.counts(name) for name in names})

    def _gauges(self) -> Gauges:
        down = sum(engine.shown_state == "down" for engine in self._pool.engines)
        return Gauges(self.in_flight, len(self._waiters), down)

    def _count_reuse(self, engine: Engine, delta: EngineMetrics) -> None:
        self._fetches += delta.fetches
        self._prefill_tokens += delta.prefill_tokens
        self._predicted_tokens += delta.predicted_tokens
        for code, count in delta.fetches.items():
            if count and code not in HARMLESS_FETCHES:
                self.on_fault(engine, f"recomputed {count} of its fetches, which failed as {code}")

    def _counter(self, name: str, text: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(PREFIX + name, text, labels, registry=self._registry)

    def _histogram(self, name: str, text: str) -> prometheus.Histogram:
        name = f"{PREFIX}{name}_seconds"
        return prometheus.Histogram(name, text, buckets=_BUCKETS_S, registry=self._registry)
