"""The metrics by which to scale a fleet, for each model and role."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from statistics import fmean

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from kvferry.router.health.engine import Engine
from kvferry.router.health.metrics import EngineMetrics
from kvferry.router.scheduling.admission import AdmissionQueue
from kvferry.router.scheduling.pool import Pool

PREFIX = "kvferry_router_"

_LABELS = ("model", "role")
_BOUNDS_S = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
# Those are too coarse for a percentile, so these are counted: a tenth apart, up to an hour.
_FINE_BOUNDS_S = sorted({0.0, *map(float, _BOUNDS_S), *(1e-4 * 1.1**step for step in range(184))})
_EXPORTED = [*map(_FINE_BOUNDS_S.index, _BOUNDS_S), len(_FINE_BOUNDS_S)]
_HISTOGRAMS = {
    "queue_wait": "The wait for an engine with room, by the role that was full.",
    "ttft": "Time to first token, by the role that answered.",
    "itl": "Inter-token latency: the gaps between a stream's events.",
}

_Key = tuple[str, str]
Observations = tuple[str, _Key, list[int], float]  # A histogram's name, labels, counts and sum.


class Histogram:
    """It takes a tenth of the time of prometheus_client's, which counts for every token."""

    __slots__ = ("counts", "sum")

    def __init__(self) -> None:
        self.counts, self.sum = [0] * (len(_FINE_BOUNDS_S) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_FINE_BOUNDS_S, seconds)] += 1
        self.sum += seconds


def percentile_s(counts: list[int], percent: int) -> float:
    """From a `Histogram`'s counts, which may not all be zero."""
    totals = [*accumulate(counts)]
    rank = -(-totals[-1] * percent // 100)
    at = bisect_left(totals, rank)
    bounds_s = _FINE_BOUNDS_S[max(at - 1, 0) : at + 1]  # The first and last bucket have only one.
    return bounds_s[-1] - (bounds_s[-1] - bounds_s[0]) * (totals[at] - rank + 0.5) / counts[at]


class ScalingMetrics:
    """A Prometheus collector. A model that no engine serves is labelled with an empty name."""

    def __init__(self, pool: Pool, admission: AdmissionQueue) -> None:
        self._pool, self._admission = pool, admission
        self._histograms: dict[str, defaultdict[_Key, Histogram]]
        self._histograms = {name: defaultdict(Histogram) for name in _HISTOGRAMS}
        self._prompt_tokens: Counter[_Key] = Counter()
        self._output_tokens: Counter[_Key] = Counter()

    def histogram(self, name: str, model: str | None, role: str) -> Histogram:
        return self._histograms[name][self._key(model, role)]

    def counts(self, name: str) -> list[int]:
        """Of one histogram, over all models and roles."""
        histograms = Histogram(), *self._histograms[name].values()
        return [*map(sum, zip(*(one.counts for one in histograms), strict=True))]

    def take_observations(self) -> list[Observations]:
        """Empty the histograms, for another process to `add_observations` to its own."""
        taken = []
        for name, histograms in self._histograms.items():
            for key, one in histograms.items():
                if one.sum or one.counts[0]:  # Only the first bucket adds nothing to the sum.
                    taken.append((name, key, [*one.counts], one.sum))
                    one.counts[:], one.sum = [0] * len(one.counts), 0.0
        return taken

    def add_observations(self, observations: Iterable[Observations]) -> None:
        for name, key, counts, total in observations:
            one = self._histograms[name][key]
            one.counts[:] = map(sum, zip(one.counts, counts, strict=True))
            one.sum += total

    def on_scrape(self, engine: Engine, delta: EngineMetrics) -> None:
        self._prompt_tokens[_key_of(engine)] += delta.prompt_tokens
        self._output_tokens[_key_of(engine)] += delta.output_tokens

    def collect(self) -> Iterator[Metric]:
        depths = Counter(dict.fromkeys(map(_key_of, self._pool.engines), 0))
        for (model, role), count in self._admission.depths().items():
            depths[self._key(model, role)] += count
        usages: defaultdict[_Key, list[float]] = defaultdict(list)
        for engine in self._pool.ready():
            if (usage := engine.info.metrics.cache_usage) is not None:
                usages[_key_of(engine)].append(usage)
        means = {key: fmean(values) for key, values in usages.items()}
        for kind, name, text, values in (
            (GaugeMetricFamily, "queue_depth", "Requests that wait for room in a role.", depths),
            (GaugeMetricFamily, "cache_usage", "The mean share of the KV cache in use.", means),
            (CounterMetricFamily, "prompt_tokens", "As the engines count.", self._prompt_tokens),
            (CounterMetricFamily, "output_tokens", "As the engines count.", self._output_tokens),
        ):
            family = kind(PREFIX + name, text, labels=_LABELS)
            for key, value in values.items():
                family.add_metric(key, value)
            yield family
        bounds = [*map(str, map(float, _BOUNDS_S)), "+Inf"]
        for name, text in _HISTOGRAMS.items():
            histograms = HistogramMetricFamily(f"{PREFIX}{name}_seconds", text, labels=_LABELS)
            for key, one in self._histograms[name].items():
                totals = [*accumulate(one.counts)]
                buckets = [(bound, totals[at]) for bound, at in zip(bounds, _EXPORTED, strict=True)]
                histograms.add_metric(key, buckets, one.sum)
            yield histograms

    def _key(self, model: str | None, role: str) -> _Key:
        return (model if model in self._pool.models else None) or "", role


def _key_of(engine: Engine) -> _Key:
    return next(iter(engine.models), ""), engine.role  # Its adapters come after its model.
