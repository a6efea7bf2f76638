"""Where a prompt's prefix is cached, and how to use that: by a fetch, or by skipping the handoff.

All of it rests on what engines report and measure, and none of it on settings. A wrong guess costs
time: the engine that computes the prompt checks every block that it fetches.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kvferry.protocol.messages import KeyChanges, Occupancy
from kvferry.protocol.prefix_keys import MAX_KEYS, unpack_keys
from kvferry.router.health.caches import PrefixCache
from kvferry.router.health.engine import Engine
from kvferry.router.scheduling.links import BrokenLinks
from kvferry.router.scheduling.prefixes import MAX_INDEX_KEYS, MAX_PREFIXES, PrefixIndex
from kvferry.router.scheduling.scorers import MAX_IMBALANCE

# A prefill on a decode engine may hold up its streams for so many of their steps at once, and
# for this share of their time.
MAX_STALL_STEPS = 4
MAX_STALL_SHARE = 0.2
MAX_IDLE_PREFILL_S = 0.25  # With no streams, since the next request would still have to wait.

_LOOKUP_STEPS = 2  # of the holder, before a fetch can begin

Holders = Mapping[PrefixCache, int]  # About how many of a prompt's tokens each has, the most first.


class Reuse(NamedTuple):
    """How one engine gets the prefix of a prompt."""

    cache: PrefixCache | None = None  # The one that should get the request, if the router can say.
    local_tokens: int = 0
    source: PrefixCache | None = None  # To fetch from.
    tokens: int = 0  # With those that it fetches.

    @property
    def remote_source(self) -> PrefixCache | None:
        """The source, unless that is the cache which gets the request."""
        return None if self.source is self.cache else self.source


class ReusePlanner:
    """The index of the fleet's prefix caches, and the decisions that follow from it."""

    def __init__(self, links: BrokenLinks, may_fetch: bool = True) -> None:
        self.index: PrefixIndex[PrefixCache] = PrefixIndex()
        self._links, self._may_fetch = links, may_fetch

    def on_report(self, cache: PrefixCache, changes: KeyChanges, engines: int) -> None:
        self.index.max_keys = min(MAX_PREFIXES + engines * MAX_KEYS, MAX_INDEX_KEYS)
        self.index.remove(unpack_keys(changes.removed), cache)
        # A whole table has its newest keys last. With more than its share of each, a new router
        # would be left with the keys of only the last few engines to report.
        first = -(MAX_INDEX_KEYS // max(engines, 1)) if changes.is_whole else 0
        self.index.add(unpack_keys(changes.added)[first:], cache)

    def holders(self, prefixes: Mapping[int, int]) -> Holders:
        """`prefixes` has the tokens of each key."""
        found = self.index.longest_keys(prefixes).items()
        return {cache: prefixes[key] for cache, key in found if cache in cache.engine.caches}

    def plan(self, holders: Holders, engine: Engine, now_s: float) -> Reuse:
        cache = _pick_cache(holders, engine)
        local = holders.get(cache, 0) if cache else 0
        source = self._pick_source(holders, engine, now_s)
        if source is None or source is cache:
            # Not every API lets the router choose a rank. One that is named as its own source
            # takes no notice.
            return Reuse(cache, local, source if len(engine.caches) > 1 else None, local)
        # Keys cover only prompts, and the engine that answered also has the answer.
        has_answer = source.engine.role == "decode" and engine.role != "decode"
        if holders[source] > local or (holders[source] == local and has_answer):
            return Reuse(cache, local, source, holders[source])
        return Reuse(cache, local, None, local)

    def plan_move(self, holders: Holders, tokens: int, target: Engine, source: Engine) -> Reuse:
        """A rank is always named, since the target asks its core twice for the same blocks."""
        cache = _pick_cache(holders, target) or min(target.caches, key=lambda one: one.seqs)
        # Of the source's ranks, the one that has the prompt runs the request.
        running = max(source.caches, key=lambda one: holders.get(one, 0), default=None)
        if self._may_fetch and cache.can_fetch and running and running.status.senders:
            return Reuse(cache, 0, running, tokens)
        return Reuse(cache)

    def local_prefill_s(
        self,
        holders: Holders,
        tokens: int,
        decode: Engine,
        prefills: Sequence[Engine],
        now_s: float,
    ) -> float | None:
        """What `decode` would spend on the prompt. None if a handoff is the better way."""
        local = self.plan(holders, decode, now_s)
        if 2 * local.tokens < tokens or (report := _report(decode, local)) is None:
            return None
        if local.remote_source and _has_just_failed(local.remote_source, now_s):
            return None  # If it has died, the whole prompt is computed, which is a prefill's job.
        if decode.caches[0].has_state:
            return None  # Without the right state it would compute the whole prompt.
        if not (speed := _prefill_speed(decode, prefills)):
            return None
        stall_s = (report.prefill_tokens + tokens - local.tokens) / speed
        if not _spares_streams(decode, report, stall_s, now_s):
            return None
        handoff_s = _pull_s(tokens - local.local_tokens, report) + report.decode_step_s
        for prefill in prefills:
            remote = self.plan(holders, prefill, now_s)
            if (other := _report(prefill, remote)) is not None:
                work = other.prefill_tokens + tokens - remote.tokens
                remote_s = _fetch_s(remote, other) + work / (other.prefill_tokens_per_s or speed)
                if remote_s + handoff_s < _fetch_s(local, report) + stall_s:
                    return None
        return (tokens - local.tokens) / speed

    def on_local_prefill(self, decode: Engine, seconds: float, now_s: float) -> None:
        """Count it at once, since a burst can come between two of the engine's reports."""
        load, owed_s = decode.load, seconds / MAX_STALL_SHARE / len(decode.caches)
        load.stalled_until_s = max(load.stalled_until_s, now_s) + owed_s

    def _pick_source(self, holders: Holders, engine: Engine, now_s: float) -> PrefixCache | None:
        if not (self._may_fetch and engine.caches and engine.caches[0].can_fetch):
            return None
        report = engine.caches[0].status.occupancy
        if report and 0 < report.pull_tokens_per_s < report.prefill_tokens_per_s:
            return None
        usable = [
            cache
            for cache in holders
            if cache.can_offer and not self._links.is_broken(cache.engine, engine, now_s)
        ]

        def merit(cache: PrefixCache) -> tuple[int, bool, bool]:
            return holders[cache], not _has_just_failed(cache, now_s), cache.engine.role == "decode"

        return max(usable, key=merit, default=None)


def by_engine(holders: Holders) -> dict[Engine, int]:
    found: dict[Engine, int] = {}
    for cache, tokens in holders.items():
        found.setdefault(cache.engine, tokens)
    return found


def _has_just_failed(cache: PrefixCache, now_s: float) -> bool:
    """An engine's requests are retried before a probe has found it dead."""
    return cache.engine.health.cools_until_s > now_s


def _pick_cache(holders: Holders, engine: Engine) -> PrefixCache | None:
    """Of several data-parallel ranks, the one with the longest prefix. Otherwise vLLM balances."""
    if len(caches := engine.caches) <= 1:
        return caches[0] if caches else None
    limit = MAX_IMBALANCE * sum(cache.seqs for cache in caches) / len(caches) + 1
    return next((one for one in holders if one.engine is engine and one.seqs <= limit), None)


def _report(engine: Engine, reuse: Reuse) -> Occupancy | None:
    cache = reuse.cache or min(engine.caches, key=lambda one: one.seqs, default=None)
    return cache.status.occupancy if cache else None


def _prefill_speed(decode: Engine, prefills: Iterable[Engine]) -> int:
    """A decode engine's own short prefills understate its speed, and it may have had none."""
    reports = (cache.status.occupancy for one in (decode, *prefills) for cache in one.caches[:1])
    return max((report.prefill_tokens_per_s for report in reports if report), default=0)


def _spares_streams(decode: Engine, report: Occupancy, stall_s: float, now_s: float) -> bool:
    limit_s = MAX_STALL_STEPS * report.decode_step_s
    if not (report.seqs or decode.load.seqs):
        return stall_s <= max(limit_s, MAX_IDLE_PREFILL_S)
    owed_s = max(decode.load.stalled_until_s - now_s, 0) * MAX_STALL_SHARE
    return stall_s + owed_s <= limit_s and report.prefill_share <= MAX_STALL_SHARE


def _pull_s(tokens: int, receiver: Occupancy) -> float:
    return tokens / (receiver.pull_tokens_per_s or math.inf)


def _fetch_s(reuse: Reuse, receiver: Occupancy) -> float:
    if (source := reuse.remote_source) is None:
        return 0.0
    holder = source.status.occupancy
    lookup_s = _LOOKUP_STEPS * holder.decode_step_s if holder and holder.seqs else 0.0
    return lookup_s + _pull_s(reuse.tokens - reuse.local_tokens, receiver)
