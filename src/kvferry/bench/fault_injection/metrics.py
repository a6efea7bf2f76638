"""What an engine counts of its transfers and its KV cache. No I/O."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from kvferry.utils.prometheus import read_samples

TIMEOUT_S = 10.0  # For reading them.

_COUNTERS = (
    *("kvferry_pulls_total", "kvferry_offers_total", "kvferry_pulled_bytes_total"),
    *("kvferry_fetches_total", "kvferry_prefix_offers_total", "kvferry_fetched_bytes_total"),
)


@dataclass
class HandoffCounts:
    """The pulls and offers of one or more engines, by outcome: for handoffs, or for fetches."""

    pulls: Counter[str] = field(default_factory=Counter)
    offers: Counter[str] = field(default_factory=Counter)
    pulled_bytes: int = 0

    def __add__(self, other: "HandoffCounts") -> "HandoffCounts":
        size_bytes = self.pulled_bytes + other.pulled_bytes
        return HandoffCounts(self.pulls + other.pulls, self.offers + other.offers, size_bytes)


@dataclass
class CacheMetrics:
    """What one engine's /metrics say of its handoffs and its KV cache, over all its ranks."""

    handoffs: HandoffCounts = field(default_factory=HandoffCounts)
    held_blocks: int = 0
    cache_usage: float = 0.0  # Also shows blocks that are pinned for a fetch, or have leaked.
    spilled_bytes: int = 0
    fetches: HandoffCounts = field(default_factory=HandoffCounts)

    @property
    def is_empty(self) -> bool:
        return not (self.held_blocks or self.cache_usage or self.spilled_bytes)

    @classmethod
    def parse(cls, text: str, usage_gauge: str = "", *more_gauges: str) -> Self:
        """Raises ValueError, also if a gauge is missing: that must not read as an empty cache."""
        gauges = {"kvferry_held_blocks", usage_gauge, *more_gauges} - {""}
        samples, metrics = list(read_samples(text, *gauges, *_COUNTERS)), cls()
        if missing := gauges - {sample.name for sample in samples}:
            raise ValueError(f"no {' and no '.join(sorted(missing))}")
        for name, labels, value in samples:
            counts = metrics.fetches if "fetch" in name or "prefix" in name else metrics.handoffs
            if name == "kvferry_held_blocks":
                metrics.held_blocks += int(value)
            elif name == usage_gauge:
                metrics.cache_usage = max(metrics.cache_usage, value)
            elif name == "kvferry_spilled_bytes":
                metrics.spilled_bytes += int(value)
            elif name.endswith("_bytes_total"):
                counts.pulled_bytes += int(value)
            elif name.endswith("_offers_total"):
                counts.offers[labels.get("outcome", "")] += int(value)
            else:
                counts.pulls[labels.get("outcome", "")] += int(value)
        return metrics
