"""The router's last hour, for /status/history. No I/O.

Requests and tokens never touch it. It reads the counters and histograms that the metrics keep
anyway, and each interval is the difference between two readings.
"""

import re
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from kvferry.router.api.errors import ApiError
from kvferry.router.telemetry.scaling import percentile_s
from kvferry.router.telemetry.status import HistoryReply, Interval, Percentiles

LOOK_S = 1.0  # How often `look` is to be called.
STEP_S = 5  # Engines' metrics and streams' gaps arrive no more often.
_MINUTE_S, _HOUR_S = 60, 3600


class Gauges(NamedTuple):
    """What goes up and down. An interval keeps the highest of each."""

    in_flight: int = 0
    queued: int = 0
    engines_down: int = 0

    def highest(self, *others: "Gauges") -> "Gauges":
        return Gauges(*map(max, zip(self, *others, strict=True)))


class Totals(NamedTuple):
    """What only grows. The names are those of `Interval`'s fields."""

    counts: dict[str, int]
    latencies: dict[str, list[int]]  # A histogram's counts.


class _Reading(NamedTuple):
    at_s: float
    totals: Totals
    peaks: Gauges  # Since the reading before.


class History:
    """`clock` gives the router's uptime."""

    def __init__(
        self, clock: Callable[[], float], totals: Callable[[], Totals], gauges: Callable[[], Gauges]
    ) -> None:
        self._clock, self._totals, self._gauges = clock, totals, gauges
        self._peaks = Gauges()
        self._readings = deque([self._read()])
        self._intervals: deque[Interval] = deque()

    def look(self) -> None:
        self._peaks = self._peaks.highest(self._gauges())
        if self._clock() - self._readings[-1].at_s > STEP_S - LOOK_S / 2:
            self._intervals.append(_between(self._readings[-1], reading := self._read()))
            self._readings.append(reading)
            self._peaks = Gauges()
            self._forget(reading.at_s)

    def reply(self, seconds: bytes) -> HistoryReply:
        """With the intervals of the last `seconds`, a query's value. Raises ApiError."""
        if not re.fullmatch(rb"[0-9]{0,9}", seconds):
            message = "`seconds` must be a whole number of at most nine digits."
            raise ApiError(400, "invalid_query", message)
        now = self._read()
        self._forget(now.at_s)
        first, *later = self._readings
        peaks = now.peaks.highest(self._gauges(), *(one.peaks for one in later))
        since_s = now.at_s - int(seconds) if seconds else 0
        return HistoryReply(
            uptime_s=now.at_s,
            step_s=STEP_S,
            last_minute=_between(first, now._replace(peaks=peaks)),
            intervals=[one for one in self._intervals if one.end_s > since_s],
        )

    def _forget(self, now_s: float) -> None:
        """By age, not by number: a busy router looks late, so its intervals differ in length."""
        while len(self._readings) > 1 and self._readings[1].at_s <= now_s - _MINUTE_S:
            self._readings.popleft()
        while self._intervals and self._intervals[0].end_s <= now_s - _HOUR_S:
            self._intervals.popleft()

    def _read(self) -> _Reading:
        return _Reading(round(self._clock(), 3), self._totals(), self._peaks)


def _between(start: _Reading, end: _Reading) -> Interval:
    interval = Interval(end.at_s, round(end.at_s - start.at_s, 3), *end.peaks)
    for name, count in end.totals.counts.items():
        setattr(interval, name, count - start.totals.counts[name])
    for name, counts in end.totals.latencies.items():
        pairs = zip(counts, start.totals.latencies[name], strict=True)
        setattr(interval, name, _percentiles([now - before for now, before in pairs]))
    return interval


def _percentiles(counts: list[int]) -> Percentiles | None:
    if not any(counts):
        return None
    values_ms = (float(f"{1000 * percentile_s(counts, one):.3g}") for one in (50, 90, 99))
    return Percentiles(sum(counts), *values_ms)
