"""Picks an engine's data-parallel rank as the default policy picks engines.

These engines do not report what they have cached. So a rank is taken to have the prompts that any
router has sent it, and its status port passes their keys from router to router.
"""

from collections.abc import Collection, Mapping

from kvferry.protocol.messages import KeyChanges
from kvferry.protocol.prefix_keys import MAX_KEYS, unpack_keys
from kvferry.router.health.engine import Engine, Role
from kvferry.router.health.load import Size
from kvferry.router.health.ranks import Rank
from kvferry.router.scheduling.policy import Job, next_pick
from kvferry.router.scheduling.prefixes import MAX_INDEX_KEYS, MAX_PREFIXES, PrefixIndex
from kvferry.router.scheduling.scorers import prefix_scores


class RankPicker:
    """The index of what ranks were sent, and the choice that follows from it."""

    def __init__(self) -> None:
        self._sent: dict[Role, PrefixIndex[Rank]] = {}

    def on_report(self, rank: Rank, changes: KeyChanges, engines: int) -> None:
        index, ranks = self._index(rank), max(engines * len(rank.engine.ranks), 1)
        index.max_keys = max(index.max_keys, min(MAX_PREFIXES + ranks * MAX_KEYS, MAX_INDEX_KEYS))
        index.remove(unpack_keys(changes.removed), rank)
        index.add(unpack_keys(changes.added)[-(MAX_INDEX_KEYS // ranks) :], rank)

    def holders(self, prefixes: Mapping[int, int], role: Role) -> dict[Rank, int]:
        """About how many of a prompt's tokens each rank has, the most first."""
        found = self._sent[role].longest_keys(prefixes) if role in self._sent else {}
        return {rank: prefixes[key] for rank, key in found.items() if rank in rank.engine.ranks}

    def pick(self, engine: Engine, job: Job, size: Size, avoided: int | None) -> Rank:
        ranks = [rank for rank in engine.ranks if rank.number != avoided] or engine.ranks
        ranks = [rank for rank in ranks if rank.load.has_room(size)] or ranks
        if len(ranks) == 1:
            return ranks[0]
        held = self.holders(job.prefixes, engine.role)
        scores = prefix_scores([(held.get(rank, 0), rank.work) for rank in ranks], job)
        score = dict(zip(ranks, scores, strict=True))
        return min(ranks, key=lambda rank: (-score[rank], rank.work, rank.load.last_pick))

    def on_pick(self, rank: Rank, keys: Collection[int]) -> None:
        rank.load.last_pick = next_pick()
        if rank.caches_prefixes:
            self._index(rank).add(keys, rank)
            rank.untold_keys.extend(keys)

    def _index(self, rank: Rank) -> PrefixIndex[Rank]:
        if (role := rank.engine.role) not in self._sent:
            self._sent[role] = PrefixIndex()
        return self._sent[role]
