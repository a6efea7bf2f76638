"""Which split to try next, and at which rate. No I/O.

Splits differ only near the rate that the best of them can just sustain. Below it several meet the
SLO, and above it none does. So the search moves the rate there.

SLO attainment rises with the number of prefill engines until decode is the bottleneck, and then
falls. So in a large fleet it is enough to look between the best split and its nearest neighbours.
"""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from kvferry.bench.sizing.report import SplitTrial, is_too_heavy, is_too_light

FIRST_SHARE = 0.7  # Of the throughput in a burst.
MAX_RATES = 5

_RATE_STEP = 1.5
_MAX_FALL = 6  # A trial takes so much longer, and an SLO that is missed then is too tight.
_GRID = 5  # So many ratios are tried at first. A fleet of six engines has no more.
_FINALISTS = 3
_RESOLUTION = 0.1  # Two splits are told apart until neither role differs by a larger share.


class InvalidTrial(Exception):
    """A trial did not run as it should, so no more of them can lead to a verdict."""


def first_splits(engines: int, current: int) -> list[int]:
    spread = (round(engines * (at + 1) / (_GRID + 1)) for at in range(_GRID))
    return sorted({0, current, *spread} - {engines})


@dataclass
class Search:
    """Collects the trials. `measure` takes a split, a rate and the round's number."""

    measure: Callable[[int, float, int], Awaitable[SplitTrial]]
    engines: int
    current: int
    splits: Sequence[int]  # Those to begin with.
    may_refine: bool
    rounds: int
    trials: list[SplitTrial] = field(default_factory=list)

    async def at_rates(self, rates: Sequence[float]) -> None:
        for rate in rates:
            await self._try(self.splits, rate, 0)
            await self._refine(rate)
            await self._repeat(rate)

    async def from_rate(self, rate: float) -> None:
        splits, rate = self.splits, _rounded(rate)
        lowest = rate / _MAX_FALL
        light, heavy = 0.0, math.inf  # The nearest rates that were too light and too heavy.
        for _ in range(MAX_RATES):
            await self._try(splits, rate, 0)
            if not is_too_light(self._attainments(rate)):
                await self._refine(rate)
                splits = self._contenders(rate)
            if is_too_light(self._attainments(rate)):
                light, rate = rate, min(rate * _RATE_STEP, math.sqrt(rate * heavy))
            elif is_too_heavy(self._attainments(rate)):
                heavy, rate = rate, max(rate / _RATE_STEP**2, math.sqrt(rate * light))
            else:
                return await self._repeat(rate)
            if self._ranked(rate := _rounded(rate)) or rate < lowest:
                break
        rate = max(self.trials, key=lambda trial: (trial.goodput, -trial.rate)).rate
        await self._refine(rate)
        return await self._repeat(rate)

    @property
    def _is_large(self) -> bool:
        return self.may_refine and self.engines > _GRID + 1

    async def _refine(self, rate: float) -> None:
        while self._is_large:
            tried = [trial.split for trial in self._ranked(rate) if trial.split]
            best, least_gap = tried[0], max(_RESOLUTION * min(tried[0], self.engines - tried[0]), 1)
            halfway = [
                (best + beside) // 2
                for beside in self._neighbours(best, tried)
                if abs(beside - best) > least_gap
            ]
            if not halfway:
                return
            await self._try(halfway, rate, 0)

    async def _repeat(self, rate: float) -> None:
        if not self._ranked(rate)[0].goodput:
            return  # More rounds would only take time.
        splits = [trial.split for trial in self._ranked(rate)]
        if self._is_large:
            splits = [*splits[:_FINALISTS], 0, self.current]
        for number in range(1, self.rounds):
            # Every other round runs backwards, so that a drift favours no split.
            await self._try(sorted(set(splits), reverse=bool(number % 2)), rate, number)

    def _contenders(self, rate: float) -> Sequence[int]:
        """The splits to try at the next rate: the best, and those that bound them."""
        if not self._is_large:
            return self.splits
        tried = [trial.split for trial in self._ranked(rate)]
        best = tried[:_FINALISTS]
        bounds = (beside for one in best for beside in self._neighbours(one, tried))
        return sorted({0, self.current, *best, *bounds} - {self.engines})

    def _neighbours(self, split: int, tried: Sequence[int]) -> tuple[int, int]:
        below = max((one for one in tried if one < split), default=0)
        return below, min((one for one in tried if one > split), default=self.engines)

    def _attainments(self, rate: float) -> list[float]:
        return [trial.slo_attainment for trial in self._ranked(rate)]

    def _ranked(self, rate: float) -> list[SplitTrial]:
        """Where no request met the SLO, the split that was done soonest is nearest to the best."""
        trials = (trial for trial in self.trials if trial.rate == rate)
        return sorted(trials, key=lambda trial: (-trial.slo_attainment, trial.span_s))

    async def _try(self, splits: Sequence[int], rate: float, number: int) -> None:
        for split in splits:
            self.trials.append(await self.measure(split, rate, number))
            if self.trials[-1].problems:
                raise InvalidTrial


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")
