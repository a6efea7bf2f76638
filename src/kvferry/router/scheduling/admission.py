"""The queue in which new requests wait while the engines that they need are full.

A request that waits here has cost no engine anything, and can still be reordered or refused.
Lower `priority` values go first. Within a priority, tenants get tokens in proportion to their
weights, and each tenant's requests go in order of arrival.

That order is reversed for a tenant whose clients are giving up, in the queue or soon after it.
Under lasting overload the oldest request is the one whose client is about to give up, so serving it
first would waste the engines on answers that nobody reads, and make every answer late.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from kvferry.router.api.errors import ApiError, overloaded
from kvferry.router.health.engine import Role
from kvferry.router.scheduling.scheduler import Plan, Query, Scheduler
from kvferry.router.tenants import Tenant

RETRY_PRIORITY = -(2**64)  # Ahead of any client's. A retry is not shed either.
NEWEST_FIRST_S = 2.0  # After a tenant's request has left the queue unserved.
# A tenant that has more than its share fills engines only so far, so that others find room at once.
HEAVY_TENANT_SHARE = 0.9
_LONG_WAIT = 0.1  # Of a request's life. After a shorter one, a hang-up is not blamed on the queue.
_ACTIVE_S = 60.0  # For so long after its last request, a tenant has a share.

_LaneKey = tuple[str | None, ...]  # A kind of engine and its base model, which its adapters share.


@dataclass(eq=False, slots=True)
class Waiter:
    """One request's place in the queue."""

    query: Query
    tenant: Tenant
    priority: int
    # Called once, and must reserve a plan's room at once. None means that no engine is ready.
    on_done: Callable[[Plan | ApiError | None], None]
    since_s: float = 0.0
    waited_s: float = 0.0  # Until it was admitted.
    lacks: Role | None = None  # The role that was full as its wait ended. None if it had no wait.


@dataclass
class _Lane:
    """The waiters for the engines of one model, in start-time fair queueing."""

    queues: dict[tuple[int, Tenant], dict[Waiter, None]] = field(default_factory=dict)
    served: dict[Tenant, float] = field(default_factory=dict)  # Tokens, divided by weight.
    now: float = 0.0  # What the last admitted tenant had been served. Idleness earns no credit.
    size: int = 0
    lacks: Role = "decode"  # What the first in line waits for.

    def turn(self, tenant: Tenant) -> float:
        return max(self.served.get(tenant, 0), self.now)


class AdmissionQueue:
    """Gives each new request its first plan. Call `advance` whenever room may have appeared."""

    def __init__(self, scheduler: Scheduler, max_queued: int, timeout_s: float) -> None:
        self._scheduler, self._max_queued, self._timeout_s = scheduler, max_queued, timeout_s
        self._clock = scheduler.clock
        self._lanes: dict[_LaneKey, _Lane] = {}
        self._waiting: dict[Waiter, _LaneKey] = {}  # In order of arrival.
        self._queued: Counter[Tenant] = Counter()
        self._running: Counter[Tenant] = Counter()
        self._seen_s: dict[Tenant, float] = {}
        self._unserved_s: dict[Tenant, float] = {}

    @property
    def waiters(self) -> Collection[Waiter]:
        return self._waiting

    def depths(self) -> Counter[tuple[str | None, Role]]:
        """How many requests wait, by their model and the role that is full."""
        return Counter(
            (one.query.model, self._lanes[at].lacks) for one, at in self._waiting.items()
        )

    def submit(self, waiter: Waiter) -> None:
        scheduler, query, tenant = self._scheduler, waiter.query, waiter.tenant
        waiter.since_s = self._seen_s[tenant] = self._clock()
        key = query.kind, *(name for one in scheduler.ready(query)[:1] for name in one.models[:1])
        share, ahead = self.share(tenant), self._lanes.get(key)
        # A request that needs no prefill engine passes those that wait for one.
        is_next = not ahead or (
            ahead.lacks == "prefill" and scheduler.needs_no_prefill(query, share)
        )
        if is_next and not scheduler.full_role(query, share):
            self._admit(waiter)
            return
        lane = self._lanes.setdefault(key, _Lane())
        queue = lane.queues.setdefault((waiter.priority, tenant), {})
        queue[waiter] = None
        lane.size += 1
        self._waiting[waiter] = key
        self._queued[tenant] += 1
        if len(queue) == 1:  # Behind its own kind it has no better chance than they just had.
            self._advance(lane)
        if waiter not in self._waiting:
            waiter.lacks = None
            return
        waiter.lacks = lane.lacks
        if lane.size > scheduler.queue_places(query):
            self._shed([lane], "The engines' queues are full.")
        elif len(self._waiting) > self._max_queued:
            self._shed(self._lanes.values(), f"{self._max_queued} requests are waiting.")

    def withdraw(self, waiter: Waiter) -> None:
        """Its client has hung up."""
        if waiter in self._waiting:
            self._unserved_s[waiter.tenant] = self._clock()
            self._remove(waiter)

    def on_hang_up(self, waiter: Waiter) -> None:
        """Its client has hung up after it was admitted.

        Each such hang-up makes room for the next oldest, so none might ever give up in the queue.
        """
        if waiter.lacks:
            self.on_hang_up_after_wait(waiter.tenant, waiter.since_s, waiter.waited_s)

    def on_hang_up_after_wait(self, tenant: Tenant, since_s: float, waited_s: float) -> None:
        if waited_s > _LONG_WAIT * ((now_s := self._clock()) - since_s):
            self._unserved_s[tenant] = now_s

    def on_finished(self, tenant: Tenant) -> None:
        """A request that was given a plan has ended."""
        self._running[tenant] -= 1

    def advance(self) -> None:
        for lane in list(self._lanes.values()):
            self._advance(lane)
        too_old_s = self._clock() - self._timeout_s
        while (oldest := next(iter(self._waiting), None)) and oldest.since_s <= too_old_s:
            self.withdraw(oldest)
            message = f"No engine had room within {self._timeout_s:g} s."
            oldest.on_done(overloaded(message, "queue_timeout"))

    def share(self, tenant: Tenant) -> float:
        """How much of each limit the tenant may fill."""
        if len(self._seen_s) <= 1:
            return 1.0
        since_s = self._clock() - _ACTIVE_S
        others = sum(t.weight for t, s in self._seen_s.items() if s > since_s and t is not tenant)
        fair = self._running.total() * tenant.weight / (tenant.weight + others)
        return HEAVY_TENANT_SHARE if others and self._running[tenant] > fair else 1.0

    def make_way_for(self, tenant: Tenant) -> bool:
        """At a limit of the router's own, refuse a waiter of a tenant that has far more of them."""
        self._seen_s[tenant] = self._clock()
        heaviest = max(self._queued, key=lambda one: self._queued[one] / one.weight, default=tenant)
        if self._queued[heaviest] / heaviest.weight <= (self._queued[tenant] + 1) / tenant.weight:
            return False
        return self._shed(self._lanes.values(), "The router is full.")

    def _advance(self, lane: _Lane) -> None:
        while waiter := self._next(lane):
            tenant = waiter.tenant
            lane.now = lane.turn(tenant)
            lane.served[tenant] = lane.now + waiter.query.decode_size.tokens / tenant.weight
            self._remove(waiter)
            self._admit(waiter)

    def _next(self, lane: _Lane) -> Waiter | None:
        """The first in line, if it has room. Its tenant waits behind it, or it might starve."""
        held_back: set[Tenant] = set()  # Those with more than their share, which others may pass.
        while keys := [key for key in lane.queues if key[1] not in held_back]:
            priority, tenant = min(keys, key=lambda key: (key[0], lane.turn(key[1])))
            queue, share = lane.queues[priority, tenant], self.share(tenant)
            is_losing = self._clock() < self._unserved_s.get(tenant, -math.inf) + NEWEST_FIRST_S
            waiter = next(reversed(queue) if is_losing else iter(queue))
            if (lacks := self._scheduler.full_role(waiter.query, share)) is None:
                return waiter
            lane.lacks = lacks
            if share == 1:
                break
            held_back.add(tenant)
        return None

    def _admit(self, waiter: Waiter) -> None:
        waiter.waited_s = self._clock() - waiter.since_s
        plan = self._scheduler.plan(waiter.query)
        self._running[waiter.tenant] += plan is not None
        waiter.on_done(plan)

    def _shed(self, lanes: Iterable[_Lane], message: str) -> bool:
        """Refuse the newest, least urgent request of the tenant that has the most waiting."""
        queues = [(*key, queue) for lane in lanes for key, queue in lane.queues.items()]
        if not (queues := [one for one in queues if one[0] != RETRY_PRIORITY]):
            return False
        *_, queue = max(queues, key=lambda one: (self._queued[one[1]] / one[1].weight, one[0]))
        self._remove(waiter := next(reversed(queue)))
        waiter.on_done(overloaded(message))
        return True

    def _remove(self, waiter: Waiter) -> None:
        lane = self._lanes[name := self._waiting.pop(waiter)]
        queue = lane.queues[key := (waiter.priority, waiter.tenant)]
        del queue[waiter]
        lane.size -= 1
        waiter.lacks = lane.lacks
        self._queued[waiter.tenant] -= 1
        if not queue:
            del lane.queues[key]
        if not lane.size:
            del self._lanes[name]
