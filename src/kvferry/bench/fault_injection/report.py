"""The figures of a chaos run, its verdict, and their table. No I/O.

The structs are the `--json` output, whose released keys are pinned with `field(name=...)`.
"""

import dataclasses
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from msgspec import Struct, field

from kvferry.bench.fault_injection.injector import InjectedFault
from kvferry.bench.fault_injection.load import RequestResult
from kvferry.bench.fault_injection.metrics import CacheMetrics, HandoffCounts
from kvferry.bench.fault_injection.plan import ENGINE_FAULTS, FAULT_KINDS, FEATURES, Feature
from kvferry.bench.output import format_table
from kvferry.router.telemetry.status import HARMLESS_FETCHES, HARMLESS_PULLS

_NO_FAULT = "none"
_ENOUGH_FOLLOW_UPS = 100  # With small caches and two engines, only about one in 15 can fetch.
_ENOUGH_PULLS = 20  # Among fewer, it may be chance that none was overlapped or spilled.
_ENOUGH_MOVABLE = 20  # Under the whole load, few find room elsewhere before their answers end.
_HEADERS = ("fault", "injected", "detected in", "streams", "stall: median", "p99", "max")


@dataclasses.dataclass(frozen=True)
class Observations:
    """The raw data of one chaos run, from its clients, engines, proxy and router."""

    seconds: float
    results: Sequence[RequestResult]
    faults: Sequence[InjectedFault]
    handoffs: HandoffCounts
    relayed_bytes: int
    retries: int
    resumes: int
    final_metrics: Mapping[str, CacheMetrics | None]  # By engine.
    crashes: Mapping[str, int]
    problems: Sequence[str] = ()
    overlaps: int = 0
    features: frozenset[Feature] = FEATURES  # Those that the engines have, and that are on.
    fetches: HandoffCounts = dataclasses.field(default_factory=HandoffCounts)
    skipped_prefills: int = 0
    moves: int = 0
    failed_moves: int = 0
    abandoned: int = 0

    @property
    def follow_ups(self) -> int:
        return sum(result.is_follow_up for result in self.results)

    @property
    def movable(self) -> int:
        return sum(fault.movable for fault in self.faults)


class Stalls(Struct, frozen=True):
    """Percentiles over streams of each one's longest wait for text."""

    median_s: float
    p99_s: float
    max_s: float

    @classmethod
    def of(cls, times_s: Sequence[float]) -> Self | None:
        if not (ordered := sorted(times_s)):
            return None
        p99_s = ordered[math.ceil(0.99 * len(ordered)) - 1]
        return cls(*(round(s, 3) for s in (statistics.median(ordered), p99_s, ordered[-1])))


class FaultImpact(Struct, frozen=True):
    """The effect of one kind of fault on the router and on the streams that were exposed to it."""

    faults: int
    streams: int
    stalls: Stalls | None = field(name="pauses")
    max_detection_s: float | None = field(name="slowest_out_s")
    undetected: int = field(name="never_out")  # Broken engines that the router went on using.


class ChaosReport(Struct, frozen=True):
    """The results of one `kvferry bench --chaos`."""

    passed: bool
    problems: list[str]
    seconds: float
    requests: int
    right: int
    wrong: int
    failed: int
    abandoned: int  # By the fault `hang-up`. They do not count as requests.
    faults: int
    retries: int
    resumes: int
    movable: int
    moves: int
    failed_moves: int
    pulls: int
    pulled_bytes: int
    overlaps: int
    spills: int
    failed_pulls: dict[str, int]
    offers: dict[str, int]
    follow_ups: int
    skipped_prefills: int
    fetches: dict[str, int]
    fetched_bytes: int
    prefix_offers: dict[str, int]
    held_blocks: int
    cache_usage: float  # Of the fullest engine. Only this shows blocks that are pinned for a fetch.
    spilled_bytes: int
    by_fault: dict[str, FaultImpact]


def make_report(run: Observations) -> ChaosReport:
    verdicts, pulls = Counter(result.verdict for result in run.results), run.handoffs.pulls
    problems = [
        *(f"{verdicts[bad]} {bad}" for bad in ("wrong", "failed") if verdicts[bad]),
        *run.problems,
        *_engine_problems(run),
        *_handoff_problems(run),
        *_fetch_problems(run),
        *_move_problems(run),
        *_coverage_problems(run),
    ]
    return ChaosReport(
        passed=not problems,
        problems=problems,
        seconds=round(run.seconds, 1),
        requests=len(run.results),
        right=verdicts["right"],
        wrong=verdicts["wrong"],
        failed=verdicts["failed"],
        abandoned=run.abandoned,
        faults=len(run.faults),
        retries=run.retries,
        resumes=run.resumes,
        movable=run.movable,
        moves=run.moves,
        failed_moves=run.failed_moves,
        pulls=pulls["ok"],
        pulled_bytes=run.handoffs.pulled_bytes,
        overlaps=run.overlaps,
        spills=run.handoffs.offers["spilled"],
        failed_pulls={name: n for name, n in pulls.most_common() if name not in HARMLESS_PULLS},
        offers=dict(run.handoffs.offers.most_common()),
        follow_ups=run.follow_ups,
        skipped_prefills=run.skipped_prefills,
        fetches=dict(run.fetches.pulls.most_common()),
        fetched_bytes=run.fetches.pulled_bytes,
        prefix_offers=dict(run.fetches.offers.most_common()),
        cache_usage=max((m.cache_usage for m in run.final_metrics.values() if m), default=0),
        held_blocks=sum(metrics.held_blocks for metrics in run.final_metrics.values() if metrics),
        spilled_bytes=sum(m.spilled_bytes for m in run.final_metrics.values() if m),
        by_fault=_impact_by_kind(run.results, run.faults),
    )


def _engine_problems(run: Observations) -> Iterator[str]:
    for name, metrics in run.final_metrics.items():
        if metrics is None:
            yield f"{name} did not recover, or its metrics cannot be read"
        elif metrics.held_blocks:
            yield f"{name} still holds {metrics.held_blocks} blocks"
        elif metrics.cache_usage:
            yield f"{name} still uses {metrics.cache_usage:.2%} of its KV cache"
        elif metrics.spilled_bytes:
            yield f"{name} still has {metrics.spilled_bytes} spilled bytes"
    for name, count in run.crashes.items():
        if count:
            yield f"{name} crashed with no fault injected ({count} times)"


def _handoff_problems(run: Observations) -> Iterator[str]:
    """Recomputation gives right answers too, so those say nothing of the handoffs."""
    pulls, pulled_bytes = run.handoffs.pulls, run.handoffs.pulled_bytes
    if not (pulls["ok"] and pulled_bytes):
        yield "no handoff moved any bytes"
    elif pulls["ok"] < sum(n for name, n in pulls.items() if name not in HARMLESS_PULLS):
        yield "most pulls failed"
    # Fetches pass the same proxy, and a fault may hit one of them.
    both = run.handoffs + run.fetches
    if run.relayed_bytes < both.pulled_bytes:
        yield f"engines pulled {both.pulled_bytes} bytes, but the proxy saw {run.relayed_bytes}"
    # One flipped bit seldom changes an answer.
    corrupted, caught = sum(fault.kind == "corrupt" for fault in run.faults), both.pulls["checksum"]
    if caught < corrupted:
        yield f"{corrupted} transfers were corrupted, but {caught} checksums failed"


def _fetch_problems(run: Observations) -> Iterator[str]:
    if not run.handoffs.pulled_bytes:
        return  # The run has failed already, and for the same cause.
    fetches = run.fetches.pulls
    failed = sum(n for name, n in fetches.items() if name not in HARMLESS_FETCHES)
    has_moved = fetches["ok"] and run.fetches.pulled_bytes
    if "fetch" in run.features and run.follow_ups >= _ENOUGH_FOLLOW_UPS and not has_moved:
        yield f"no fetch moved any bytes, in {run.follow_ups} follow-up turns"
    elif fetches["ok"] < failed and fetches["ok"] + failed >= _ENOUGH_PULLS:
        yield "most fetches failed"


def _move_problems(run: Observations) -> Iterator[str]:
    """A request that stays where it is gets the right answer too."""
    met_agents = any(fault.movable for fault in run.faults if fault.kind == "rolling-restart")
    # Without journals, only a few kinds of request can move.
    must_move = met_agents or ("journal" in run.features and run.movable >= _ENOUGH_MOVABLE)
    if must_move and run.handoffs.pulled_bytes and not run.moves:
        yield f"drains, role swaps and SIGTERMs met {run.movable} running requests, but none moved"


def _coverage_problems(run: Observations) -> Iterator[str]:
    if run.handoffs.pulls["ok"] < _ENOUGH_PULLS:
        return
    if "overlap" in run.features and not run.overlaps:
        yield "no handoff was overlapped"
    if "spill" in run.features and not run.handoffs.offers["spilled"]:
        yield "no offer was spilled"


def _impact_by_kind(
    results: Sequence[RequestResult], faults: Sequence[InjectedFault]
) -> dict[str, FaultImpact]:
    """Only a stream shows a stall: any other request is one long wait."""
    kinds = [_NO_FAULT, *(kind for kind in FAULT_KINDS if any(f.kind == kind for f in faults))]
    stalls_s: dict[str, list[float]] = {kind: [] for kind in kinds}
    for result in results:
        if result.streamed:
            stalls_s[_exposed_to(result, faults)].append(result.stall_s)
    return {kind: _impact([f for f in faults if f.kind == kind], stalls_s[kind]) for kind in kinds}


def _exposed_to(result: RequestResult, faults: Sequence[InjectedFault]) -> str:
    kinds = (f.kind for f in faults if result.began_s <= f.until_s and f.at_s <= result.ended_s)
    return next(kinds, _NO_FAULT)


def _impact(faults: Sequence[InjectedFault], stalls_s: Sequence[float]) -> FaultImpact:
    detections_s = [round(f.detection_s, 3) for f in faults if f.detection_s is not None]
    undetected = sum(f.detection_s is None and f.kind in ENGINE_FAULTS for f in faults)
    slowest_s = max(detections_s, default=None)
    return FaultImpact(len(faults), len(stalls_s), Stalls.of(stalls_s), slowest_s, undetected)


def format_report(report: ChaosReport, features: frozenset[Feature] = FEATURES) -> str:
    """A feature that the engines lack has no rows, unless it was seen all the same."""
    totals: dict[str, object] = {
        "requests": f"{report.requests} in {report.seconds:.0f} s",
        "right": report.right,
        "wrong": report.wrong,
        "failed": report.failed,
        "abandoned": report.abandoned,
        "faults": report.faults,
        "retries": report.retries,
        "resumes": report.resumes,
        "moves": f"{report.moves}, for {report.movable} running requests",
        "failed moves": report.failed_moves,
        "pulls": f"{report.pulls}, of {report.pulled_bytes / 2**20:,.0f} MiB",
    }
    if "overlap" in features or report.overlaps:
        totals["overlaps"] = report.overlaps
    totals["failed pulls"] = _counts(report.failed_pulls)
    totals["offers"] = _counts(report.offers)
    totals["follow-up turns"] = report.follow_ups
    if "fetch" in features or report.fetches or report.skipped_prefills:
        totals["skipped prefills"] = report.skipped_prefills
        totals["fetches"] = _counts(report.fetches)
        totals["fetched"] = f"{report.fetched_bytes / 2**20:,.0f} MiB"
        totals["prefix offers"] = _counts(report.prefix_offers)
    if "spill" in features or report.spills or report.spilled_bytes:
        totals["spills"] = report.spills
        totals["still spilled"] = f"{report.spilled_bytes} bytes"
    totals["blocks held"] = report.held_blocks
    totals["cache in use"] = f"{report.cache_usage:.0%}"
    return "\n\n".join(
        [
            format_table(((name, str(value)) for name, value in totals.items()), left=[0, 1]),
            format_table((_cells(*item) for item in report.by_fault.items()), _HEADERS),
            "\n".join(f"FAILED: {problem}" for problem in report.problems) or "PASSED",
        ]
    )


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.items()) or "0"


def _cells(kind: str, row: FaultImpact) -> Sequence[str]:
    stalls = row.stalls
    times_s = (stalls.median_s, stalls.p99_s, stalls.max_s) if stalls else (None,) * 3
    detection = f"{row.undetected} never" if row.undetected else _seconds(row.max_detection_s)
    injected = "-" if kind == _NO_FAULT else str(row.faults)
    return kind, injected, detection, str(row.streams), *map(_seconds, times_s)


def _seconds(time_s: float | None) -> str:
    return "-" if time_s is None else f"{time_s:.2f} s"
