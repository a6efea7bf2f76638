"""The figures of a run, and its verdict. No I/O."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from kvferry.bench.conductor import Strike
from kvferry.bench.load import Result
from kvferry.bench.readings import Handoffs, Reading
from kvferry.bench.schedule import KINDS

UNDISTURBED = "none"

_NOT_FAILURES = ("ok", "unneeded")
_ENOUGH_PULLS = 20  # Among fewer, it may be chance that none was overlapped or spilled.


@dataclass(frozen=True)
class Pauses:
    median_s: float
    p99_s: float
    max_s: float

    @classmethod
    def of(cls, times_s: Sequence[float]) -> Self | None:
        if not (ordered := sorted(times_s)):
            return None
        p99_s = ordered[math.ceil(0.99 * len(ordered)) - 1]
        return cls(*(round(s, 3) for s in (statistics.median(ordered), p99_s, ordered[-1])))


@dataclass(frozen=True)
class Row:
    """One kind of fault, and the streams that were exposed to it."""

    faults: int
    streams: int
    pauses: Pauses | None
    slowest_out_s: float | None
    never_out: int  # Engines that the router went on using.


@dataclass(frozen=True)
class Observed:
    """All that a run has seen."""

    seconds: float
    results: Sequence[Result]
    strikes: Sequence[Strike]
    handoffs: Handoffs
    relayed_bytes: int
    retries: int
    resumes: int
    last_readings: Mapping[str, Reading | None]  # By engine.
    crashes: Mapping[str, int] = field(default_factory=dict)
    problems: Sequence[str] = ()
    overlaps: int = 0
    must_overlap: bool = True
    must_spill: bool = True


@dataclass(frozen=True)
class Report:
    passed: bool
    problems: list[str]
    seconds: float
    requests: int
    right: int
    wrong: int
    failed: int
    faults: int
    retries: int
    resumes: int
    pulls: int
    pulled_bytes: int
    overlaps: int
    spills: int
    failed_pulls: dict[str, int]
    offers: dict[str, int]
    held_blocks: int
    spilled_bytes: int
    by_fault: dict[str, Row]


def make_report(seen: Observed) -> Report:
    verdicts, pulls = Counter(result.verdict for result in seen.results), seen.handoffs.pulls
    problems = [
        *(f"{verdicts[bad]} {bad}" for bad in ("wrong", "failed") if verdicts[bad]),
        *seen.problems,
        *_engine_problems(seen),
        *_handoff_problems(seen),
        *_untried_ways(seen),
    ]
    return Report(
        passed=not problems,
        problems=problems,
        seconds=round(seen.seconds, 1),
        requests=len(seen.results),
        right=verdicts["right"],
        wrong=verdicts["wrong"],
        failed=verdicts["failed"],
        faults=len(seen.strikes),
        retries=seen.retries,
        resumes=seen.resumes,
        pulls=pulls["ok"],
        pulled_bytes=seen.handoffs.pulled_bytes,
        overlaps=seen.overlaps,
        spills=seen.handoffs.offers["spilled"],
        failed_pulls={name: n for name, n in pulls.most_common() if name not in _NOT_FAILURES},
        offers=dict(seen.handoffs.offers.most_common()),
        held_blocks=sum(one.held_blocks for one in seen.last_readings.values() if one),
        spilled_bytes=sum(one.spilled_bytes for one in seen.last_readings.values() if one),
        by_fault=_rows(seen.results, seen.strikes),
    )


def _engine_problems(seen: Observed) -> Iterator[str]:
    for name, reading in seen.last_readings.items():
        if reading is None:
            yield f"{name} did not come back, or its metrics cannot be read"
        elif reading.held_blocks:
            yield f"{name} still holds {reading.held_blocks} blocks"
        elif reading.cache_usage:
            yield f"{name} still uses {reading.cache_usage:.2%} of its cache"
        elif reading.spilled_bytes:
            yield f"{name} still has {reading.spilled_bytes} spilled bytes"
    for name, count in seen.crashes.items():
        if count:
            yield f"{name} ended by itself ({count} times)"


def _handoff_problems(seen: Observed) -> Iterator[str]:
    """Recomputation gives right answers too, so those say nothing of the handoffs."""
    pulls, pulled_bytes = seen.handoffs.pulls, seen.handoffs.pulled_bytes
    if not (pulls["ok"] and pulled_bytes):
        yield "no handoff moved any bytes"
    elif pulls["ok"] < sum(n for name, n in pulls.items() if name not in _NOT_FAILURES):
        yield "most pulls failed"
    if seen.relayed_bytes < pulled_bytes:
        yield f"engines pulled {pulled_bytes} bytes, but the proxy saw {seen.relayed_bytes}"
    # One flipped bit seldom changes an answer.
    if pulls["checksum"] < (corrupted := sum(one.kind == "corrupt" for one in seen.strikes)):
        yield f"{corrupted} transfers were corrupted, but {pulls['checksum']} checksums failed"


def _untried_ways(seen: Observed) -> Iterator[str]:
    if seen.handoffs.pulls["ok"] < _ENOUGH_PULLS:
        return
    if seen.must_overlap and not seen.overlaps:
        yield "no handoff was overlapped"
    if seen.must_spill and not seen.handoffs.offers["spilled"]:
        yield "no offer was spilled"


def _rows(results: Sequence[Result], strikes: Sequence[Strike]) -> dict[str, Row]:
    """Only a stream shows a pause: another request is one long wait."""
    kinds = [UNDISTURBED, *(kind for kind in KINDS if any(s.kind == kind for s in strikes))]
    pauses_s: dict[str, list[float]] = {kind: [] for kind in kinds}
    for result in results:
        if result.streamed:
            pauses_s[_exposure(result, strikes)].append(result.pause_s)
    return {kind: _row([s for s in strikes if s.kind == kind], pauses_s[kind]) for kind in kinds}


def _exposure(result: Result, strikes: Sequence[Strike]) -> str:
    met = (s.kind for s in strikes if result.began_s <= s.until_s and s.at_s <= result.ended_s)
    return next(met, UNDISTURBED)


def _row(strikes: Sequence[Strike], pauses_s: Sequence[float]) -> Row:
    outs_s = [round(s.out_after_s, 3) for s in strikes if s.out_after_s is not None]
    never_out = sum(s.out_after_s is None and s.until_s > s.at_s for s in strikes)
    return Row(
        len(strikes), len(pauses_s), Pauses.of(pauses_s), max(outs_s, default=None), never_out
    )
