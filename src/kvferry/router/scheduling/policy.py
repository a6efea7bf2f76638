"""Picking one of several engines: filters narrow them down, and scorers rank the rest."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvferry.router.health.engine import Engine

next_pick = itertools.count(1).__next__


class Job(NamedTuple):
    """The prefill or decode request for which an engine is picked."""

    prefixes: Mapping[int, int]  # The tokens of each of its prefix keys, shortest first.
    cost: float  # What it adds to an engine's `load.work`.
    now_s: float
    cached: Mapping[Engine, int] = {}  # About how many of its tokens each engine says that it has.


# Returns the engines to keep. If it keeps none, it is ignored: a request must go somewhere.
Filter = Callable[[Sequence[Engine], Job], Sequence[Engine]]


class Scorer(ABC):
    """Ranks engines by one criterion."""

    @abstractmethod
    def score(self, engines: Sequence[Engine], job: Job) -> Sequence[float]:
        """One score for each engine. The highest wins."""

    def on_pick(self, engine: Engine, job: Job) -> None:  # noqa: B027
        """Called with the winner, if there was a choice."""


@dataclass(frozen=True)
class Policy:
    """The picker. Each scorer breaks the ties of the one before it."""

    filters: Sequence[Filter]
    scorers: Sequence[Scorer]

    def pick(
        self, engines: Sequence[Engine], job: Job, needs: Sequence[Callable[[Engine], bool]] = ()
    ) -> Engine:
        """`needs` are the scheduler's own conditions, most important first. They beat filters."""
        everyone = engines
        for keep in self.filters:
            engines = keep(engines, job) or engines
        # Tried on the filters' few engines first, so that a pick seldom walks a large fleet.
        if fitting := [one for one in engines if all(need(one) for need in needs)]:
            engines = fitting
        elif len(everyone) > 1:
            for need in needs:
                everyone = [one for one in everyone if need(one)] or everyone
            return self.pick(everyone, job)
        engine = engines[0] if len(engines) == 1 else self._best(engines, job)
        engine.load.last_pick = next_pick()
        return engine

    def _best(self, engines: Sequence[Engine], job: Job) -> Engine:
        for scorer in self.scorers:
            best = max(scores := scorer.score(engines, job))
            engines = [one for one, score in zip(engines, scores, strict=True) if score == best]
        # The least recently picked, so that neither concurrency nor a change of engines skews.
        engine = min(engines, key=lambda engine: engine.load.last_pick)
        for scorer in self.scorers:
            scorer.on_pick(engine, job)
        return engine
