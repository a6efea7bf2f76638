"""A trial's figures and problems, the recommended split, and their table. No I/O.

The structs are the `--json` output.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from statistics import fmean

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from kvferry.bench.compare.fleet import PullCounts
from kvferry.bench.compare.report import (
    FIGURES,
    UNSATURATED,
    Latency,
    ServingMode,
    Slo,
    Trial,
    footnotes,
    latency_cells,
    latency_of,
    leads,
)
from kvferry.bench.output import format_table

_OVERLOADED = 0.5  # With a lower SLO attainment, goodput shows only how soon the queue grew.
_MIN_ARRIVALS = 5  # Times the limit on TTFT.
_MIN_TURNOVERS = 3  # Of the running requests. The engines fill up only during the first.
_MIN_ERRORS = 2  # Standard errors, by which one SLO attainment must be above another.
_HEADERS = ("\nreq/s", "prefill:\ndecode", "\nrounds", "handed\noff", "cache\nhits", "\nfailed")


@dataclass(frozen=True)
class SplitTrial:
    """What is kept of one split at one rate in one round. A long search has millions of ITLs."""

    split: int
    rate: float
    requests: int
    met_slo: int
    span_s: float
    ttfts_s: NDArray[np.float32]  # Of the requests that did not fail.
    itls_s: NDArray[np.float32]
    pulls: PullCounts
    lag_s: float
    problems: list[str]

    @classmethod
    def of(cls, split: int, trial: Trial, slo: Slo, least_handoffs: int) -> "SplitTrial":
        completed = [one for one in trial.requests if not one.failure]
        return cls(
            split,
            trial.rate,
            len(trial.requests),
            sum(map(slo.is_met_by, completed)),
            trial.span_s,
            np.fromiter((one.ttft_s for one in completed), np.float32),
            np.fromiter((itl_s for one in completed for itl_s in one.itls_s), np.float32),
            trial.pulls,
            max(one.lag_s for one in trial.requests),
            list(_problems(trial, least_handoffs)),
        )

    @property
    def goodput(self) -> float:
        return self.met_slo / self.span_s

    @property
    def slo_attainment(self) -> float:
        return self.met_slo / self.requests


def _problems(trial: Trial, least_handoffs: int) -> Iterator[str]:
    """A poor split is overloaded, so a request that is refused or late only misses the SLO."""
    pulls, sent = trial.pulls, trial.requests
    if failures := [one.failure for one in sent if one.failure and not one.is_overload]:
        yield f"{len(failures)} of {len(sent)} requests failed, first at {failures[0]}"
    if pulls.failures:
        yield f"handoffs failed ({pulls.failures})"
    elif trial.mode is ServingMode.AGGREGATED and pulls.handoffs:
        yield f"{pulls.handoffs} handoffs happened, so others are using these engines"
    elif trial.mode is ServingMode.DISAGGREGATED and pulls.handoffs < least_handoffs:
        yield (
            f"only {pulls.handoffs} of {len(sent)} requests were handed off; is the router's "
            "--min-handoff-tokens above their length?"
        )


class SplitResult(Struct, frozen=True, kw_only=True):
    """The results of one split at one request rate, over its rounds."""

    rate: float
    prefill: int
    decode: int
    requests: int
    failed: int
    handoffs: int
    cache_hit_rate: float | None  # Of prompt tokens, if the engines count them.
    ttft: Latency | None
    itl: Latency | None
    answer_s: float  # The mean time from a first token to the last.
    slo_attainment: float
    slo_attainment_by_round: list[float]
    goodput: float
    goodput_by_round: list[float]

    @property
    def name(self) -> str:
        return split_name(self.prefill, self.prefill + self.decode)


class SizingReport(Struct, frozen=True, kw_only=True):
    """The results of one `kvferry bench --trace` or `--find-split`."""

    slo: Slo
    rows: list[SplitResult]
    pulls: dict[str, int]
    pulled_bytes: dict[str, int]
    lag_s: float  # The most by which a request was sent late.
    problems: list[str]  # Any of them makes the run invalid.
    recommended_prefill: int | None
    verdict: str | None


def split_name(prefills: int, engines: int) -> str:
    return f"{prefills}:{engines - prefills}" if 0 < prefills < engines else "aggregated"


def is_too_light(attainments: Sequence[float]) -> bool:
    """Whether the two best splits both meet the SLO, or the only one does."""
    return sorted(attainments, reverse=True)[:2][-1] >= UNSATURATED


def is_too_heavy(attainments: Sequence[float]) -> bool:
    return max(attainments) < _OVERLOADED


def make_report(trials: Sequence[SplitTrial], slo: Slo, engines: int, current: int) -> SizingReport:
    key = attrgetter("rate", "split")
    rows = [_result(list(rounds), engines) for _, rounds in groupby(sorted(trials, key=key), key)]
    problems = [
        f"with {split_name(trial.split, engines)} at {trial.rate:.4g} req/s, {problem}"
        for trial in trials
        for problem in trial.problems
    ]
    recommended, verdict = (None, None) if problems else _judge(rows, current)
    pulls = sum((trial.pulls for trial in trials), PullCounts())
    return SizingReport(
        slo=slo,
        rows=rows,
        pulls=dict(pulls.by_outcome),
        pulled_bytes=dict(pulls.bytes_by_transport),
        lag_s=max(trial.lag_s for trial in trials),
        problems=problems,
        recommended_prefill=recommended,
        verdict=verdict,
    )


def _result(rounds: Sequence[SplitTrial], engines: int) -> SplitResult:
    pulls = sum((trial.pulls for trial in rounds), PullCounts())
    requests, tokens = sum(trial.requests for trial in rounds), pulls.prompt_tokens
    ttfts_s = np.concatenate([trial.ttfts_s for trial in rounds])
    itls_s = np.concatenate([trial.itls_s for trial in rounds])
    return SplitResult(
        rate=rounds[0].rate,
        prefill=rounds[0].split,
        decode=engines - rounds[0].split,
        requests=requests,
        failed=requests - len(ttfts_s),
        handoffs=pulls.handoffs,
        cache_hit_rate=1 - tokens["computed"] / tokens.total() if tokens else None,
        ttft=latency_of(ttfts_s),
        itl=latency_of(itls_s),
        answer_s=float(itls_s.sum()) / max(len(ttfts_s), 1),
        slo_attainment=sum(trial.met_slo for trial in rounds) / requests,
        slo_attainment_by_round=[trial.slo_attainment for trial in rounds],
        goodput=fmean(trial.goodput for trial in rounds),
        goodput_by_round=[trial.goodput for trial in rounds],
    )


def finalists(rows: Sequence[SplitResult]) -> list[SplitResult]:
    """Those that ran in every round. A lucky single round must not outrank the mean of several."""
    rounds = max(len(row.goodput_by_round) for row in rows)
    return [row for row in rows if len(row.goodput_by_round) == rounds]


def _judge(rows: Sequence[SplitResult], current: int) -> tuple[int | None, str]:
    if not any(row.goodput for row in finalists(rows)):
        return None, "Inconclusive: no request met the SLO. Loosen it, or lower --rates."
    if len({row.prefill for row in rows}) == 1:
        return None, _capacity(rows)
    by_rate = (list(splits) for _, splits in groupby(finalists(rows), attrgetter("rate")))
    return _recommend(max(by_rate, key=_merit), current)


def _merit(rows: Sequence[SplitResult]) -> tuple[bool, float]:
    """Of a rate: whether it tells the splits apart, and its best goodput."""
    attainments = [row.slo_attainment for row in rows]
    tells = not (is_too_light(attainments) or is_too_heavy(attainments))
    return tells, max(row.goodput for row in rows)


def _capacity(rows: Sequence[SplitResult]) -> str:
    best = f"The best goodput is {max(row.goodput for row in rows):.3g} req/s."
    if not (met := [row.rate for row in rows if row.slo_attainment >= UNSATURATED]):
        return f"{best} At no rate did {UNSATURATED:.0%} of requests meet the SLO."
    more = ", and no higher rate was tried" if met[-1] == rows[-1].rate else ""
    return (
        f"{best} At {met[-1]:.4g} req/s, {UNSATURATED:.0%} of requests or more met the SLO{more}."
    )


def _recommend(rows: Sequence[SplitResult], current: int) -> tuple[int, str]:
    """Of the splits that are about as good as the best, the fleet's own needs no change.

    Not by goodput, whose time includes the wait for a trial's longest answer. That would put a
    split that ends one answer sooner above a split under which more requests meet the SLO.
    """
    best, *others = sorted(rows, key=lambda row: (-row.slo_attainment, -row.goodput))
    close = [best, *(one for one in others if not _leads(best, one))]
    if is_too_light(attainments := [row.slo_attainment for row in rows]):
        close = [row for row in (best, *others) if row.slo_attainment >= UNSATURATED]
    chosen = next((row for row in close if row.prefill == current), close[0])
    what = f"{chosen.prefill} prefill and {chosen.decode} decode engines"
    text = (
        f"Recommended: {what if chosen.prefill else 'no disaggregation'}"
        f"{', as now' if chosen.prefill == current else ''}, with which "
        f"{chosen.slo_attainment:.0%} of requests met the SLO at {chosen.rate:.4g} req/s."
    )
    if is_too_light(attainments):
        doubt = (
            f"This load is too light to tell {_names(close)} apart, so raise --rates or --requests."
        )
    elif is_too_heavy(attainments):
        doubt = (
            "Under every split most requests missed the SLO, so this load is too heavy to tell "
            "them apart. Lower --rates, loosen the SLO, or add engines."
        )
    elif len(best.goodput_by_round) < 2:
        doubt = "One round cannot tell a lead from noise, so raise --rounds."
    elif rivals := [row for row in close if row is not chosen]:
        doubt = f"The difference from {_names(rivals)} is within noise, so raise --requests."
    else:
        second = others[0]
        doubt = f"It led in every round. Next is {second.name}, with {second.slo_attainment:.0%}."
    return chosen.prefill, f"{text} {doubt}"


def _leads(one: SplitResult, other: SplitResult) -> bool:
    """In short trials, a request or two are a lead of 10%, and chance repeats that."""
    share = (one.slo_attainment + other.slo_attainment) / 2
    error = math.sqrt(share * (1 - share) * (1 / one.requests + 1 / other.requests))
    is_beyond_chance = one.slo_attainment - other.slo_attainment > _MIN_ERRORS * error
    return is_beyond_chance and leads(one.slo_attainment_by_round, other.slo_attainment_by_round)


def _names(rows: Sequence[SplitResult]) -> str:
    *first, last = (row.name for row in rows)
    return f"{', '.join(first)} and {last}" if first else last


def format_report(report: SizingReport, recorded_rate: float | None) -> str:
    """With a trace, each rate is also given as a multiple of the recorded one."""
    headers, rows = [*_HEADERS, *FIGURES], [_cells(row) for row in report.rows]
    if recorded_rate:
        headers.insert(1, "\nspeed")
        for cells, row in zip(rows, report.rows, strict=True):
            cells.insert(1, f"{row.rate / recorded_rate:.3g}x")
    return "\n".join(
        [
            format_table(rows, headers, left=[]),
            "",
            *footnotes(report.slo, report.pulls, report.pulled_bytes, report.lag_s),
            *_if_too_short(report),
            *(f"FAILED: {problem}" for problem in report.problems),
            report.verdict or "There is no verdict. `kvferry doctor --url` may find the cause.",
        ]
    )


def _if_too_short(report: SizingReport) -> Iterator[str]:
    arrivals_s = min(row.requests / len(row.goodput_by_round) / row.rate for row in report.rows)
    answer_s = max(row.answer_s for row in report.rows)
    if arrivals_s < max(_MIN_ARRIVALS * report.slo.ttft_s, _MIN_TURNOVERS * answer_s):
        yield (
            f"Requests arrived for as little as {arrivals_s:.3g} s, in which a fleet can absorb "
            "a rate that it could not sustain. For a sustained rate, raise --requests."
        )


def _cells(row: SplitResult) -> list[str]:
    return [
        f"{row.rate:.4g}",
        row.name,
        str(len(row.goodput_by_round)),
        f"{row.handoffs / row.requests:.0%}",
        "-" if row.cache_hit_rate is None else f"{row.cache_hit_rate:.0%}",
        str(row.failed),
        *latency_cells(row.ttft),
        *latency_cells(row.itl),
        f"{row.slo_attainment:.0%}",
        f"{row.goodput:.3g}",
    ]
