"""From timed requests to TTFT, ITL, goodput and a verdict, and their table. No I/O.

The structs are the `--json` output, whose released keys are pinned with `field(name=...)`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np
from msgspec import Struct, field
from numpy.typing import ArrayLike

from kvferry.bench.compare.fleet import PullCounts
from kvferry.bench.compare.load import RequestTiming
from kvferry.bench.output import format_table

_MIN_LEAD = 1.1  # A mode must lead by this factor to win, and must lead in every round.
UNSATURATED = 0.9  # With this SLO attainment, a mode has not yet reached its highest goodput.
_MAX_LAG = 0.05  # Of the limit on TTFT.
FIGURES = (
    *("TTFT, ms\nmedian", "\np99", "ITL, ms\nmedian", "\np99"),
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

    @property
    def span_s(self) -> float:
        """The whole duration, or a short burst would pass for a sustainable rate."""
        return max(self.duration_s, len(self.requests) / self.rate)

    def goodput(self, slo: Slo) -> float:
        return sum(map(slo.is_met_by, self.requests)) / self.span_s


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
    lag_s: float  # The most by which a request was sent late.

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
    lag_s = max((one.lag_s for trial in trials for one in trial.requests), default=0)
    return ComparisonReport(slo, rows, outcomes, pulled_bytes, problems, verdict, lag_s)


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
    if (done := pulls.handoffs) < answered:
        others = [f"{count} {code}" for code, count in pulls.by_outcome.items() if code != "ok"]
        why = ", ".join(others) or "is the router's --min-handoff-tokens above --prompt-tokens?"
        yield f"only {done} of {answered} disaggregated requests were handed off ({why})"
    elif pulls.failures:
        yield f"handoffs failed and were retried ({pulls.failures})"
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
        ttft=latency_of([request.ttft_s for request in completed]),
        itl=latency_of([itl_s for request in completed for itl_s in request.itls_s]),
        slo_attainment=sum(map(slo.is_met_by, requests)) / len(requests),
        goodput=sum(goodputs) / len(goodputs),
        goodput_by_round=goodputs,
    )


def latency_of(times_s: ArrayLike) -> Latency | None:
    values = np.asarray(times_s)
    return Latency(*map(float, np.percentile(values, (50, 99)))) if values.size else None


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
    if all(row.slo_attainment >= UNSATURATED for row in rows[-len(ServingMode) :]):
        advice = "Both met the SLO at the highest rate, so raise --rates and --requests."
        return f"Inconclusive: {best} {advice}"
    if len(disaggregated.goodput_by_round) < 2:
        return f"Inconclusive: {best} One round cannot tell that from noise."
    if leads(disaggregated.goodput_by_round, aggregated.goodput_by_round):
        return f"Disaggregated serving is faster for this workload: {best}"
    if leads(aggregated.goodput_by_round, disaggregated.goodput_by_round):
        return f"Aggregated serving is faster for this workload: {best}"
    if higher >= _MIN_LEAD * lower:
        return f"Inconclusive: {best} The rounds disagree, so raise --requests."
    return f"No clear difference: {best}"


def _summary_of_one_mode(rows: Sequence[RateResult]) -> str:
    best = (
        "No comparison, as these engines cannot serve alone: the best goodput is "
        f"{max(row.goodput for row in rows):.3g} req/s disaggregated."
    )
    if rows[-1].slo_attainment >= UNSATURATED:
        return f"{best} The highest rate met the SLO, so raise --rates and --requests."
    return best


def leads(one: Sequence[float], other: Sequence[float]) -> bool:
    """Whether one goodput is clearly above another, given that of each round."""
    rounds = zip(one, other, strict=True)
    return sum(one) >= _MIN_LEAD * sum(other) and all(a > b for a, b in rounds)


def format_report(report: ComparisonReport) -> str:
    return "\n".join(
        [
            format_table(map(_cells, report.rows), ("\nreq/s", "\nmode", *FIGURES), left=[1]),
            "",
            *footnotes(report.slo, report.pulls, report.pulled_bytes, report.lag_s),
            *(f"FAILED: {problem}" for problem in report.problems),
            report.verdict or "There is no verdict. `kvferry doctor --url` may find the cause.",
        ]
    )


def footnotes(
    slo: Slo, pulls: Mapping[str, int], pulled_bytes: Mapping[str, int], lag_s: float
) -> Iterator[str]:
    yield (
        f"Goodput counts the requests that met the SLO: a TTFT within "
        f"{1000 * slo.ttft_s:g} ms and a p99 ITL within {1000 * slo.itl_s:g} ms."
    )
    moved = [f"{size / 2**20:,.1f} MiB over {name}" for name, size in pulled_bytes.items()]
    yield f"{pulls.get('ok', 0)} handoffs moved {', '.join(moved) or 'nothing'}."
    if lag_s > min(_MAX_LAG * slo.ttft_s, slo.itl_s):
        yield (
            f"WARNING: the load generator fell behind by up to {1000 * lag_s:,.0f} ms, which "
            "counts as the engines' latency. Give it a core of its own."
        )


def _cells(row: RateResult) -> Sequence[str]:
    latencies = *latency_cells(row.ttft), *latency_cells(row.itl)
    attainment = f"{row.slo_attainment:.0%}"
    return f"{row.rate:g}", str(row.mode), *latencies, attainment, f"{row.goodput:.3g}"


def latency_cells(latency: Latency | None) -> tuple[str, str]:
    if latency is None:
        return "-", "-"
    return f"{1000 * latency.median_s:,.1f}", f"{1000 * latency.p99_s:,.1f}"
