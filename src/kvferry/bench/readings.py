"""What an engine's /metrics say of its handoffs and its blocks. No I/O."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from prometheus_client.parser import text_string_to_metric_families

_HELD = "kvferry_held_blocks"
_SPILLED = "kvferry_spilled_bytes"
_USAGE = "vllm:kv_cache_usage_perc"
_WANTED = ("kvferry_", _USAGE)


@dataclass
class Handoffs:
    pulls: Counter[str] = field(default_factory=Counter)
    offers: Counter[str] = field(default_factory=Counter)
    pulled_bytes: int = 0

    def __add__(self, other: "Handoffs") -> "Handoffs":
        size_bytes = self.pulled_bytes + other.pulled_bytes
        return Handoffs(self.pulls + other.pulls, self.offers + other.offers, size_bytes)


@dataclass
class Reading:
    handoffs: Handoffs = field(default_factory=Handoffs)
    held_blocks: int = 0
    cache_usage: float = 0.0  # Also shows blocks that were lost outside any offer.
    spilled_bytes: int = 0

    @property
    def is_empty(self) -> bool:
        return not (self.held_blocks or self.cache_usage or self.spilled_bytes)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError, also if a gauge is missing: that must not read as an empty cache."""
        lines = "\n".join(line for line in text.splitlines() if line.startswith(_WANTED))
        samples = [s for family in text_string_to_metric_families(lines) for s in family.samples]
        if missing := {_HELD, _SPILLED, _USAGE} - {sample.name for sample in samples}:
            raise ValueError(f"no {' and no '.join(sorted(missing))}")
        reading = cls()
        for sample in samples:
            reading._add(sample.name, sample.labels.get("outcome", ""), sample.value)
        return reading

    def _add(self, name: str, outcome: str, value: float) -> None:
        if name == _HELD:
            self.held_blocks += int(value)
        elif name == _SPILLED:
            self.spilled_bytes += int(value)
        elif name == _USAGE:
            self.cache_usage = max(self.cache_usage, value)
        elif name == "kvferry_pulls_total":
            self.handoffs.pulls[outcome] += int(value)
        elif name == "kvferry_offers_total":
            self.handoffs.offers[outcome] += int(value)
        elif name == "kvferry_pulled_bytes_total":
            self.handoffs.pulled_bytes += int(value)
