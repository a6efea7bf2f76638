"""The holder's half of a fetch: answers other engines' lookups with offers of cached prefixes."""

import time
from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from kvferry.engines.vllm.multi_connector import HeldBlocks
from kvferry.engines.vllm.patches import EngineCoreHooks
from kvferry.engines.vllm.scheduler.context import SchedulerContext
from kvferry.engines.vllm.scheduler.prefix_cache import CachedPrefix, PrefixCache
from kvferry.protocol.coordinator import BindingInputs, FillOffer, HandoffResult, OpenOffer
from kvferry.protocol.ids import new_id
from kvferry.protocol.messages import FindPrefix, KeyChanges, PrefixFound
from kvferry.protocol.offers import Ending
from kvferry.protocol.prefix_offers import PrefixOffers

MAX_WAIT_S = 10.0

_LOOKUPS_PER_STEP = 16  # One takes as long as the cache lookup of a new request.
_MISS, _BUSY = PrefixFound(), PrefixFound(is_busy=True)


@dataclass(eq=False)
class Lookup:
    """Another engine's question, which also stands for its offer as a request does for its own."""

    question: FindPrefix
    answer: Future[PrefixFound] = field(default_factory=Future)
    found: PrefixFound = _MISS


class PrefixServer:
    """The status port's threads call `find` and `key_changes`, and the engine's thread the rest."""

    def __init__(self, context: SchedulerContext, core: EngineCoreHooks) -> None:
        self.cache: PrefixCache | None = None  # unless this engine shares nothing
        self._context, self._core = context, core
        self._lookups: deque[Lookup] = deque()
        self._offers: PrefixOffers[Lookup] = PrefixOffers(context.coordinator)

    def __len__(self) -> int:
        return len(self._lookups) + len(self._offers)

    @property
    def has_lookups(self) -> bool:
        return bool(self._lookups)

    def bind(self, cache: PrefixCache, pool: Any) -> None:
        self._pool, self._pinned, self.cache = pool, HeldBlocks(pool), cache

    def key_changes(self, since: int) -> KeyChanges:
        assert self.cache is not None
        return self.cache.keys.changes(since)

    def find(self, question: FindPrefix) -> PrefixFound:
        """A miss is answered at once. A hit waits for the engine's next steps."""
        if not (self.cache is not None and self._context.senders):
            return _MISS
        if not question.running and self.cache.table.longest(question.names) is None:
            return _MISS
        # Either waits until the engine is idle. An offer puts that off, unless it moves a request.
        if self.cache.is_paused or (self._core.is_stopping and not question.running):
            return _BUSY
        self._lookups.append(lookup := Lookup(question))
        self._core.wake()
        with suppress(TimeoutError):
            return lookup.answer.result(min(question.wait_ms / 1000, MAX_WAIT_S))
        if not lookup.answer.cancel():
            return lookup.answer.result()
        with suppress(ValueError):  # Or lookups would pile up in an engine that is stuck.
            self._lookups.remove(lookup)
        return _BUSY

    def on_step(self, is_short_of_blocks: bool, requests: int) -> None:
        if is_short_of_blocks:
            self._offers.on_short_of_blocks(time.monotonic())
        for _ in range(min(len(self._lookups), _LOOKUPS_PER_STEP)):
            with suppress(IndexError):
                self._serve(self._lookups.popleft(), requests)

    def on_reports(self) -> None:
        for lookup in self._offers.take_opened(time.monotonic()):
            if not _answer(lookup, lookup.found):
                self._offers.cancel(lookup)

    def on_ended(self, ended: HandoffResult[Lookup]) -> None:
        self._context.stats.count_offer("prefix_offers", ended.verdict)
        if any(one.code == Ending.SPILLED for one in ended.verdict.outcomes):
            self.on_reports()  # It goes on from a copy, and a long step may have hidden its start.
        self._offers.on_ended(ended.request)
        self._pinned.release(ended.request)
        _answer(ended.request, _MISS)  # if the ranks refused to open it

    def close(self) -> None:
        for lookup in self._lookups.copy():
            _answer(lookup, _BUSY)

    def _serve(self, lookup: Lookup, requests: int) -> None:
        assert self.cache is not None
        if lookup.question.running:
            self.cache.list_running()
        hit = self.cache.find(lookup.question.names)
        if hit is None or hit.prefix.tokens <= lookup.question.known_tokens:
            _answer(lookup, _MISS)
            return
        live, skip = self._context.coverage.offered(hit.blocks, hit.prefix.tokens)
        idle = sum(not self._pool.blocks[id].ref_cnt for ids in live for id in ids)
        # Each request may need one more block in its next step, and would be preempted for it.
        if idle and self._pool.get_num_free_blocks() - idle < requests:
            _answer(lookup, _BUSY)
            return
        self._open(lookup, hit, FillOffer(live, hit.prefix.tokens, skip))

    def _open(self, lookup: Lookup, hit: CachedPrefix, fill: FillOffer) -> None:
        handoff, prefix = new_id(), hit.prefix
        lookup.found = PrefixFound(self._context.sign_ticket(handoff), prefix.tokens)
        self._pinned.hold(lookup, fill.blocks)
        inputs = BindingInputs(prefix.digest, prefix.adapter, is_prefix=True)
        self._offers.open(lookup, OpenOffer(handoff, inputs), fill)


def _answer(lookup: Lookup, found: PrefixFound) -> bool:
    """False if it has been answered, or nobody waits any more."""
    try:
        lookup.answer.set_result(found)
    except InvalidStateError:
        return False
    return True
