"""The few numbers that the router takes from an engine's /metrics. No I/O."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Self

_SAMPLE = re.compile(
    r"^(kvferry_pulls_total|kvferry_pull_seconds_sum|kvferry_held_blocks|vllm:kv_cache_usage_perc)"
    r"(\{.*\})? (\S+)$",
    re.MULTILINE,
)
_OUTCOME = re.compile(r'[{,]outcome="([a-z_]{1,32})"')
_MAX_OUTCOMES = 64


@dataclass
class Reading:
    pulls: Counter[str] = field(default_factory=Counter)
    pull_seconds: float = 0.0
    held_blocks: int | None = None
    cache_usage: float | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Data-parallel ranks each have a sample of their own. Raises ValueError."""
        reading = cls()
        for name, labels, number in _SAMPLE.findall(text):
            if not math.isfinite(value := float(number)):
                continue
            if name == "kvferry_held_blocks":
                reading.held_blocks = (reading.held_blocks or 0) + int(value)
            elif name == "kvferry_pull_seconds_sum":
                reading.pull_seconds += value
            elif name == "vllm:kv_cache_usage_perc":
                reading.cache_usage = max(reading.cache_usage or 0, value)
            elif (outcome := _OUTCOME.search(labels)) and len(reading.pulls) < _MAX_OUTCOMES:
                reading.pulls[outcome[1]] += int(value)
        return reading

    def since(self, earlier: "Reading") -> "Reading":
        if earlier.pulls - self.pulls:  # A counter went down, so the engine has restarted.
            return self
        return Reading(self.pulls - earlier.pulls, max(self.pull_seconds - earlier.pull_seconds, 0))
