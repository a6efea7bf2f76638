"""From timed streams to figures and a verdict. No I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kvferry.bench.payoff.client import Stream
from kvferry.bench.payoff.target import Pulls

DIVIDED, UNDIVIDED = SIDES = "divided", "undivided"
MARGIN = 1.1  # A side must lead by this factor, and in every round.
EASY_SHARE = 0.9  # With this much within the limits, a side is not yet at its own.


@dataclass(frozen=True)
class Limits:
    first_token_s: float
    gap_s: float  # On each request's own 99th percentile, so that a stall is not averaged away.

    def are_kept_by(self, stream: Stream) -> bool:
        if stream.failure or stream.first_token_s > self.first_token_s:
            return False
        return not (gaps_s := stream.gaps_s) or float(np.percentile(gaps_s, 99)) <= self.gap_s


@dataclass(frozen=True)
class Trial:
    """One side at one rate, in one round."""

    side: str
    rate: float
    streams: list[Stream]
    pulls: Pulls
    took_s: float  # Until the last answer had ended.

    def goodput(self, limits: Limits) -> float:
        """Over the time that it took, or a short burst would pass for a rate that can be kept."""
        span_s = max(self.took_s, len(self.streams) / self.rate)
        return sum(map(limits.are_kept_by, self.streams)) / span_s


@dataclass(frozen=True)
class Spread:
    median_s: float
    p99_s: float


@dataclass(frozen=True)
class Row:
    rate: float
    side: str
    requests: int
    failed: int
    first_token: Spread | None
    gap: Spread | None
    within_limits: float  # A share of the requests.
    goodput: float  # Those, in a second.
    goodput_by_round: list[float]


@dataclass(frozen=True)
class Report:
    limits: Limits
    rows: list[Row]
    pulls: dict[str, int]
    pulled_bytes: dict[str, int]
    problems: list[str]  # With any, the figures do not show what they are meant to.
    verdict: str | None


def summarize(trials: Sequence[Trial], limits: Limits) -> Report:
    rows = [
        _row([one for one in trials if (one.rate, one.side) == (rate, side)], limits)
        for rate in sorted({one.rate for one in trials})
        for side in SIDES
    ]
    pulls = _pulls_of(DIVIDED, trials)
    problems = list(find_problems(trials))
    verdict = None if problems else _verdict(rows)
    return Report(limits, rows, dict(pulls.outcomes), dict(pulls.size_bytes), problems, verdict)


def find_problems(trials: Sequence[Trial]) -> Iterator[str]:
    streams = {
        side: [s for one in trials if one.side == side for s in one.streams] for side in SIDES
    }
    for side, sent in streams.items():
        if failures := [stream.failure for stream in sent if stream.failure]:
            yield f"{len(failures)} of {len(sent)} {side} requests failed, first at {failures[0]}"
    pulls = _pulls_of(DIVIDED, trials)
    answered = sum(not stream.failure for stream in streams[DIVIDED])
    if (done := pulls.outcomes["ok"] if pulls.size_bytes else 0) < answered:
        others = [f"{count} {code}" for code, count in pulls.outcomes.items() if code != "ok"]
        why = ", ".join(others) or "is the router's --min-handoff-tokens above --prompt-tokens?"
        yield f"only {done} of {answered} divided requests were handed off ({why})"
    if strays := _pulls_of(UNDIVIDED, trials).outcomes.total():
        yield f"{strays} handoffs came in undivided rounds, so others are using these engines"


def _pulls_of(side: str, trials: Sequence[Trial]) -> Pulls:
    pulls = Pulls()
    for one in trials:
        if one.side == side:
            pulls.add(one.pulls.outcomes, one.pulls.size_bytes)
    return pulls


def _row(rounds: Sequence[Trial], limits: Limits) -> Row:
    rate, streams = rounds[0].rate, [stream for one in rounds for stream in one.streams]
    whole = [stream for stream in streams if not stream.failure]
    goodputs = [one.goodput(limits) for one in rounds]
    return Row(
        rate,
        rounds[0].side,
        len(streams),
        len(streams) - len(whole),
        _spread([stream.first_token_s for stream in whole]),
        _spread([gap_s for stream in whole for gap_s in stream.gaps_s]),
        sum(map(limits.are_kept_by, streams)) / len(streams),
        sum(goodputs) / len(goodputs),
        goodputs,
    )


def _spread(times_s: list[float]) -> Spread | None:
    return Spread(*map(float, np.percentile(times_s, (50, 99)))) if times_s else None


def _verdict(rows: Sequence[Row]) -> str:
    divided, undivided = (
        max((row for row in rows if row.side == side), key=lambda row: row.goodput)
        for side in SIDES
    )
    if not divided.goodput and not undivided.goodput:
        return "Undecided: no request kept the limits. Loosen them, or lower --rates."
    best = (
        f"the best goodput is {divided.goodput:.3g} requests a second divided, "
        f"and {undivided.goodput:.3g} undivided."
    )
    if all(row.within_limits >= EASY_SHARE for row in rows[-len(SIDES) :]):
        advice = "Both kept the limits at the highest rate, so raise --rates and --requests."
        return f"Undecided: {best} {advice}"
    if len(divided.goodput_by_round) < 2:
        return f"Undecided: {best} One round cannot tell that from noise."
    if _leads(divided, undivided):
        return f"Dividing pays for this load: {best}"
    if _leads(undivided, divided):
        return f"Dividing does not pay for this load: {best}"
    if max(divided.goodput, undivided.goodput) >= MARGIN * min(divided.goodput, undivided.goodput):
        return f"Undecided: {best} The rounds disagree, so raise --requests."
    return f"No clear difference: {best}"


def _leads(one: Row, other: Row) -> bool:
    rounds = zip(one.goodput_by_round, other.goodput_by_round, strict=True)
    return one.goodput >= MARGIN * other.goodput and all(mine > theirs for mine, theirs in rounds)
