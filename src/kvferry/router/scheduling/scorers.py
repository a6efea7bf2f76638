"""The scorers of the built-in policies."""

from collections.abc import Sequence

from kvferry.router.health.engine import Engine
from kvferry.router.scheduling.policy import Job, Scorer
from kvferry.router.scheduling.prefixes import PrefixIndex

# An engine is preferred for its cache only while it has at most this multiple of the mean load.
MAX_IMBALANCE = 1.25
# A shorter prefix, such as a system prompt that all requests have, would draw them to the few
# engines that got it first. The rest of each would flush those caches, while others stay empty.
MIN_PREFIX_SHARE = 0.125


class LoadScorer(Scorer):
    """Prefers the engine with the least open work from this router."""

    def score(self, engines: Sequence[Engine], job: Job) -> Sequence[float]:
        return [-engine.load.work for engine in engines]


class PrefixScorer(Scorer):
    """Prefers the engines with the longest prefix of the prompt, unless they are busy.

    Not every engine reports its cache, and none before it has computed a prompt. So what an engine
    was sent counts too.
    """

    def __init__(self, sent: PrefixIndex[Engine]) -> None:
        self._sent = sent

    def score(self, engines: Sequence[Engine], job: Job) -> Sequence[float]:
        sent = self._sent.longest_keys(job.prefixes)

        def tokens(engine: Engine) -> int:
            own = job.prefixes[sent[engine]] if engine in sent else 0
            return max(own, job.cached.get(engine, 0))

        return prefix_scores([(tokens(engine), engine.load.work) for engine in engines], job)

    def on_pick(self, engine: Engine, job: Job) -> None:
        self._sent.add(job.prefixes, engine)


def prefix_scores(holders: Sequence[tuple[int, float]], job: Job) -> list[int]:
    """From each holder's cached tokens and its work: those tokens, or 0 if they should not draw."""
    mean = sum(work for _, work in holders) / len(holders)
    # With room for one request more, so that a nearly idle fleet does not scatter a prefix.
    limit = MAX_IMBALANCE * mean + job.cost
    least = MIN_PREFIX_SHARE * max(job.prefixes.values(), default=0)
    return [tokens if tokens >= least and work <= limit else 0 for tokens, work in holders]
