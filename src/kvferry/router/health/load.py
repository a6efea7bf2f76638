"""How much an engine has to do, and whether it has room for more.

The router can only guess a request's tokens, and knows nothing of prefix hits or of other routers.
So it starts from the engine's latest report, and adds only what it has sent or finished since.
"""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Hashable, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from kvferry.protocol.messages import Occupancy
from kvferry.router.api.errors import EngineBusy

BUSY_S = 0.25  # How long an engine's 429 or 503 is believed, unless a request on it ends first.

_CACHE_SHARE = 0.9  # The rest is for running answers to grow into, so that few are preempted.
# A larger request waits for the rest of its room in one engine, and not at the head of the queue.
_MAX_REQUEST_SHARE = 0.25
_BACKLOG_STEPS = 2  # One that runs, and one that is ready when it ends.
# A step of this length uses an engine well. A longer one only delays whoever is behind it.
_MAX_STEP_S = 0.25
_HEAVY_TENANT_STEPS = 0.5


class Size(NamedTuple):
    """What a request takes of an engine. Each sample of each prompt is one sequence."""

    tokens: int
    seqs: int
    prefixes: Mapping[int, int] = {}  # The tokens of each prefix, by its key, shortest first.


class OpenRequest(Protocol):
    """An `asyncio.Timeout`, which aborts its request when it expires."""

    def reschedule(self, when: float | None) -> None: ...


class LoadSnapshot(NamedTuple):
    """What a copy of a `Load` needs in order to judge an engine's room."""

    work: float
    size: tuple[int, int]
    seen: tuple[float, float]
    cores: int
    occupancy: Occupancy | None
    busy: tuple[float, int, int, str]
    aborts: int


class Load:
    """The requests that this router has on one engine, and what the engine reports of all."""

    def __init__(self) -> None:
        self.work = 0.0  # The sum of the costs of reserved and open requests.
        self.tokens = self.seqs = 0  # The sum of their sizes.
        self.sent_tokens = self.sent_seqs = 0  # Of the open ones.
        self.requests = self.replies = 0  # Since the router started.
        self.error_replies = 0  # Since its last answer to this process.
        self.last_pick = 0  # The higher, the more recently it was picked.
        self.open: set[OpenRequest] = set()
        self.occupancy: Occupancy | None = None  # The sum over its cores.
        self.refusal = EngineBusy(503)  # Its latest.
        self.prefixes: Counter[int] = Counter()  # Of the reserved and open requests.
        self.stalled_until_s = -math.inf  # When its streams will have made up for local prefills.
        self._busy_until_s, self._refused_seqs = -math.inf, 0
        self._reports: dict[Hashable, Occupancy] = {}
        self._seen_tokens = self._seen_seqs = 0.0  # Our part of `occupancy`.
        self._cores, self._aborts = 1, 0

    @asynccontextmanager
    async def track(self, cost: float) -> AsyncIterator[None]:
        """Count the block as an open request. It raises TimeoutError if `abort` is called."""
        async with asyncio.timeout(None) as timeout:
            self.begin(timeout, cost)
            succeeded = False
            try:
                yield
                succeeded = True
            finally:
                self.end(timeout, cost, succeeded)

    def begin(self, request: OpenRequest, cost: float) -> None:
        self.requests += 1
        self.open.add(request)
        self.work += cost

    def end(self, request: OpenRequest, cost: float, succeeded: bool) -> None:
        if succeeded:
            self._busy_until_s = -math.inf
        self.open.discard(request)
        self.drop_work(cost)

    def abort(self) -> None:
        self._aborts += 1
        while self.open:
            self.open.pop().reschedule(0)

    def drop_work(self, cost: float) -> None:
        self.work = self.work - cost if self.open or self.seqs else 0.0  # No rounding error stays.

    def on_busy(self, refusal: EngineBusy, seqs: int, now_s: float) -> None:
        self.refusal, self._busy_until_s, self._refused_seqs = refusal, now_s + BUSY_S, seqs

    def is_busy(self, seqs: int, now_s: float) -> bool:
        """A batch may be too much for an engine that has room for smaller requests."""
        return now_s < self._busy_until_s and seqs >= self._refused_seqs

    def on_report(self, core: Hashable, report: Occupancy | None) -> None:
        self._reports.pop(core, None)
        if report is not None:
            self._reports[core] = report
        self._cores = len(self._reports) or 1
        self.occupancy = total = _sum(list(self._reports.values()))
        # Requests that it does not count yet are still on their way, or being tokenized.
        seen = min(total.seqs / self.sent_seqs, 1) if total and self.sent_seqs else 0
        self._seen_tokens, self._seen_seqs = seen * self.sent_tokens, seen * self.sent_seqs

    @property
    def others_seqs(self) -> float:
        """Those in its latest report that were not this router's."""
        return max(self.occupancy.seqs - self._seen_seqs, 0) if self.occupancy else 0

    def new_tokens(self, size: Size) -> int:
        """A prefix that another request has on this engine takes no more room."""
        shared = (size.prefixes[key] for key in reversed([*size.prefixes]) if key in self.prefixes)
        return size.tokens - next(shared, 0)

    def has_room(self, size: Size, share: float = 1.0, peer: Occupancy | None = None) -> bool:
        """Whether the request fits into `share` of it. An idle engine takes any request.

        An engine that reports nothing is taken to be as large as its `peer`.
        """
        if (report := self._report(peer)) is None or self.seqs < self._cores:
            return True
        max_seqs = min(report.max_seqs, report.max_queued_seqs or report.max_seqs)
        seqs = round(report.seqs + self.seqs - self._seen_seqs)
        if seqs + min(size.seqs, math.ceil(_MAX_REQUEST_SHARE * max_seqs)) > share * max_seqs:
            return False
        used = report.used_tokens + self.tokens - self._seen_tokens
        free = share * _CACHE_SHARE * report.cache_tokens - used
        enough = min(size.tokens, _MAX_REQUEST_SHARE * report.cache_tokens)
        return free >= enough or (free > 0 and free >= self.new_tokens(size))

    def has_backlog(self, size: Size, share: float = 1.0, peer: Occupancy | None = None) -> bool:
        """Whether it has so many prompts to compute that another would only wait there.

        A heavy tenant's new prompt counts too, since the next tenant's would wait behind it.
        """
        steps = _BACKLOG_STEPS if share == 1 else _HEAVY_TENANT_STEPS
        if (report := self._report(peer)) is None or self.seqs < math.ceil(steps) * self._cores:
            return False
        step_tokens = _step_tokens(report)
        # A long prompt may be nearly all cached, so it counts half a step until it is reported.
        at_most = (self.seqs - self._seen_seqs) * step_tokens / self._cores / 2
        unseen = min(self.tokens - self._seen_tokens, at_most)
        new = 0 if share == 1 else self.new_tokens(size)
        return report.prefill_tokens + unseen + new >= steps * step_tokens

    def snapshot(self) -> LoadSnapshot:
        size, seen = (self.tokens, self.seqs), (self._seen_tokens, self._seen_seqs)
        busy = self._busy_until_s, self._refused_seqs, self.refusal.status, self.refusal.retry_after
        return LoadSnapshot(self.work, size, seen, self._cores, self.occupancy, busy, self._aborts)

    def restore(self, other: LoadSnapshot) -> None:
        """Become a copy. If the original has been aborted since the last time, so is this."""
        self.work, self._cores, self.occupancy = other.work, other.cores, other.occupancy
        (self.tokens, self.seqs), (self._seen_tokens, self._seen_seqs) = other.size, other.seen
        self._busy_until_s, self._refused_seqs, status, retry_after = other.busy
        self.refusal = EngineBusy(status, retry_after)
        if other.aborts != self._aborts:
            self.abort()
            self._aborts = other.aborts

    def _report(self, peer: Occupancy | None) -> Occupancy | None:
        if self.occupancy is not None or peer is None:
            return self.occupancy
        return replace(peer, used_tokens=0, prefill_tokens=0, seqs=0)


class Reservation:
    """Room on an engine, from the plan that picked it until its request has ended."""

    def __init__(self, load: Load, size: Size, cost: float) -> None:
        size = size._replace(tokens=load.new_tokens(size))
        self._load, self._size, self._cost, self._is_sent = load, size, cost, False
        load.tokens += size.tokens
        load.seqs += size.seqs
        load.work += cost
        load.prefixes.update(size.prefixes.keys())

    def on_send(self) -> None:
        """From here on `Load.track` counts its cost."""
        load, self._is_sent = self._load, True
        load.sent_tokens += self._size.tokens
        load.sent_seqs += self._size.seqs
        load.drop_work(self._cost)

    def release(self) -> None:
        load = self._load
        load.tokens -= self._size.tokens
        load.seqs -= self._size.seqs
        for key in self._size.prefixes:
            if others := load.prefixes.pop(key) - 1:
                load.prefixes[key] = others
        if self._is_sent:
            load.sent_tokens -= self._size.tokens
            load.sent_seqs -= self._size.seqs
        load.drop_work(0 if self._is_sent else self._cost)


def _step_tokens(report: Occupancy) -> float:
    return min(report.batch_tokens, _MAX_STEP_S * (report.prefill_tokens_per_s or math.inf))


def _sum(reports: list[Occupancy]) -> Occupancy | None:
    if len(reports) <= 1:
        return reports[0] if reports else None
    speeds = [one.prefill_tokens_per_s for one in reports]
    return Occupancy(
        sum(one.cache_tokens for one in reports),
        # What one core has too much of takes no room on the others.
        sum(min(one.used_tokens, one.cache_tokens) for one in reports),
        sum(
            min(one.prefill_tokens, math.ceil(_BACKLOG_STEPS * _step_tokens(one)))
            for one in reports
        ),
        sum(one.seqs for one in reports),
        sum(one.max_seqs for one in reports),
        sum(one.batch_tokens for one in reports),
        reports[0].max_queued_seqs,  # It is the API server's, and so holds for all together.
        sum(speeds) if all(speeds) else 0,
    )
