"""From timed requests to TTFT, ITL, goodput and a verdict, and their table. No I/O.

The structs are the `--json` output, whose released keys are pinned with `field(name=...)`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np
from msgspec import Struct, field

from kvferry.bench.compare.fleet import PullCounts
from kvferry.bench.compare.load import RequestTiming
from kvferry.bench.output import format_table
from kvferry.router.telemetry.status import HARMLESS_PULLS

_MIN_LEAD = 1.1  # A mode must lead by this factor to win, and must lead in every round.
_UNSATURATED = 0.9  # With this SLO attainment, a mode has not yet reached its highest goodput.
_HEADERS = (
    *("\nreq/s", "\nmode", "TTFT, ms\nmedian", "\np99", "ITL, ms\nmedian", "\np99"),
    *("SLO\nattainment", "goodput\nreq/s"),
)


class ServingMode(Enum):
    """The two ways to serve that are compared. The values are those of `--json`."""

    DISAGGREGATED = "divided"  # Through the router.
    AGGREGATED = "undivided"  # Straight to the same engines, each doing prefill and decode.

    def __str__(self) -> str:
        return self.name.lower()


class Slo(Struct, frozen=True):
    """The latency limits that a request must meet to count towards goodput."""

    ttft_s: float = field(name="first_token_s")
    itl_s: float = field(name="gap_s")  # On each request's own p99, so that a stall counts.

    def is_met_by(self, request: RequestTiming) -> bool:
        if request.failure or request.ttft_s > self.ttft_s:
            return False
        return not (itls_s := request.itls_s) or float(np.percentile(itls_s, 99)) <= self.itl_s


@dataclass(frozen=True)
class Trial:
    """The measurements of one mode at one request rate, in one round."""

    mode: ServingMode
    rate: float
    requests: list[RequestTiming]
    pulls: PullCounts
    duration_s: float  # Until the last response had ended.

    def goodput(self, slo: Slo) -> float:
        """Over the whole duration, or a short burst would pass for a sustainable rate."""
        span_s = max(self.duration_s, len(self.requests) / self.rate)
        return sum(map(slo.is_met_by, self.requests)) / span_s


class Latency(Struct, frozen=True):
    """The median and p99 of a TTFT or an ITL."""

    median_s: float
    p99_s: float


class RateResult(Struct, frozen=True, kw_only=True):
    """The results of one mode at one request rate, over all rounds."""

    rate: float
    mode: ServingMode = field(name="side")
    requests: int
    failed: int
    ttft: Latency | None = field(name="first_token")
    itl: Latency | None = field(name="gap")
    slo_attainment: float = field(name="within_limits")  # The share of requests that met the SLO.
    goodput: float  # Those requests, per second.
    goodput_by_round: list[float]


class ComparisonReport(Struct, frozen=True):
    """The results of one `kvferry bench --url`."""

    slo: Slo = field(name="limits")
    rows: list[RateResult]
    pulls: dict[str, int]
    pulled_bytes: dict[str, int]
    problems: list[str]  # Any of them makes the comparison invalid.
    verdict: str | None

    @property
    def modes(self) -> list[ServingMode]:
        """Those that were measured."""
        return list(dict.fromkeys(row.mode for row in self.rows))

    def rows_of(self, mode: ServingMode) -> list[RateResult]:
        return [row for row in self.rows if row.mode is mode]


def make_report(trials: Sequence[Trial], slo: Slo) -> ComparisonReport:
    rows = [
        _rate_result([trial for trial in trials if (trial.rate, trial.mode) == (rate, mode)], slo)
        for rate in sorted({trial.rate for trial in trials})
        for mode in ServingMode
        if any(trial.mode is mode for trial in trials)
    ]
    pulls = _pulls_of(ServingMode.DISAGGREGATED, trials)
    outcomes, pulled_bytes = dict(pulls.by_outcome), dict(pulls.bytes_by_transport)
    problems = list(find_problems(trials))
    verdict = None if problems else _verdict(rows)
    return ComparisonReport(slo, rows, outcomes, pulled_bytes, problems, verdict)


def find_problems(trials: Sequence[Trial]) -> Iterator[str]:
    requests = {
        mode: [request for trial in trials if trial.mode is mode for request in trial.requests]
        for mode in ServingMode
    }
    for mode, sent in requests.items():
        if failures := [request.failure for request in sent if request.failure]:
            yield f"{len(failures)} of {len(sent)} {mode} requests failed, first at {failures[0]}"
    pulls = _pulls_of(ServingMode.DISAGGREGATED, trials)
    answered = sum(not request.failure for request in requests[ServingMode.DISAGGREGATED])
    if (done := pulls.by_outcome["ok"] if pulls.bytes_by_transport else 0) < answered:
        others = [f"{count} {code}" for code, count in pulls.by_outcome.items() if code != "ok"]
        why = ", ".join(others) or "is the router's --min-handoff-tokens above --prompt-tokens?"
        yield f"only {done} of {answered} disaggregated requests were handed off ({why})"
    elif failed := [
        f"{n} {code}" for code, n in pulls.by_outcome.items() if code not in HARMLESS_PULLS
    ]:
        yield f"handoffs failed and were retried ({', '.join(failed)})"
    if count := _pulls_of(ServingMode.AGGREGATED, trials).by_outcome.total():
        yield f"{count} handoffs happened in aggregated rounds, so others are using these engines"


def _pulls_of(mode: ServingMode, trials: Sequence[Trial]) -> PullCounts:
    return sum((trial.pulls for trial in trials if trial.mode is mode), PullCounts())


def _rate_result(rounds: Sequence[Trial], slo: Slo) -> RateResult:
    requests = [request for trial in rounds for request in trial.requests]
    completed = [request for request in requests if not request.failure]
    goodputs = [trial.goodput(slo) for trial in rounds]
    return RateResult(
        rate=rounds[0].rate,
        mode=rounds[0].mode,
        requests=len(requests),
        failed=len(requests) - len(completed),
        ttft=_latency([request.ttft_s for request in completed]),
        itl=_latency([itl_s for request in completed for itl_s in request.itls_s]),
        slo_attainment=sum(map(slo.is_met_by, requests)) / len(requests),
        goodput=sum(goodputs) / len(goodputs),
        goodput_by_round=goodputs,
    )


def _latency(times_s: list[float]) -> Latency | None:
    return Latency(*map(float, np.percentile(times_s, (50, 99)))) if times_s else None


def _verdict(rows: Sequence[RateResult]) -> str:
    """Each mode is judged at the rate where its goodput is highest."""
    if not any(row.goodput for row in rows):
        return "Inconclusive: no request met the SLO. Loosen it, or lower --rates."
    if all(row.mode is ServingMode.DISAGGREGATED for row in rows):
        return _summary_of_one_mode(rows)
    disaggregated, aggregated = (
        max((row for row in rows if row.mode is mode), key=lambda row: row.goodput)
        for mode in ServingMode
    )
    lower, higher = sorted((disaggregated.goodput, aggregated.goodput))
    best = (
        f"the best goodput is {disaggregated.goodput:.3g} req/s disaggregated, "
        f"and {aggregated.goodput:.3g} aggregated."
    )
    if all(row.slo_attainment >= _UNSATURATED for row in rows[-len(ServingMode) :]):
        advice = "Both met the SLO at the highest rate, so raise --rates and --requests."
        return f"Inconclusive: {best} {advice}"
    if len(disaggregated.goodput_by_round) < 2:
        return f"Inconclusive: {best} One round cannot tell that from noise."
    if _leads(disaggregated, aggregated):
        return f"Disaggregated serving is faster for this workload: {best}"
    if _leads(aggregated, disaggregated):
        return f"Aggregated serving is faster for this workload: {best}"
    if higher >= _MIN_LEAD * lower:
        return f"Inconclusive: {best} The rounds disagree, so raise --requests."
    return f"No clear difference: {best}"


def _summary_of_one_mode(rows: Sequence[RateResult]) -> str:
    best = (
        "No comparison, as these engines cannot serve alone: the best goodput is "
        f"{max(row.goodput for row in rows):.3g} req/s disaggregated."
    )
    if rows[-1].slo_attainment >= _UNSATURATED:
        return f"{best} The highest rate met the SLO, so raise --rates and --requests."
    return best


def _leads(one: RateResult, other: RateResult) -> bool:
    rounds = zip(one.goodput_by_round, other.goodput_by_round, strict=True)
    return one.goodput >= _MIN_LEAD * other.goodput and all(a > b for a, b in rounds)


def format_report(report: ComparisonReport) -> str:
    moved = [f"{size / 2**20:,.1f} MiB over {name}" for name, size in report.pulled_bytes.items()]
    return "\n".join(
        [
            format_table(map(_cells, report.rows), _HEADERS, left=[1]),
            "",
            f"Goodput counts the requests that met the SLO: a TTFT within "
            f"{1000 * report.slo.ttft_s:g} ms and a p99 ITL within {1000 * report.slo.itl_s:g} ms.",
            f"{report.pulls.get('ok', 0)} handoffs moved {', '.join(moved) or 'nothing'}.",
            *(f"FAILED: {problem}" for problem in report.problems),
            report.verdict or "There is no verdict. `kvferry doctor --url` may find the cause.",
        ]
    )


def _cells(row: RateResult) -> Sequence[str]:
    latencies = *_ms(row.ttft), *_ms(row.itl)
    attainment = f"{row.slo_attainment:.0%}"
    return f"{row.rate:g}", str(row.mode), *latencies, attainment, f"{row.goodput:.3g}"


def _ms(latency: Latency | None) -> tuple[str, str]:
    if latency is None:
        return "-", "-"
    return f"{1000 * latency.median_s:,.1f}", f"{1000 * latency.p99_s:,.1f}"
