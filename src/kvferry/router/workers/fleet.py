"""A worker's `Fleet`, in which stand-ins ask the main process for all that requests share."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from kvferry.router.api.errors import ApiError
from kvferry.router.fleet import Fleet
from kvferry.router.health.caches import PrefixCache
from kvferry.router.health.engine import Engine
from kvferry.router.health.load import Reservation, Size
from kvferry.router.health.monitor import Prober
from kvferry.router.health.probing import Probing
from kvferry.router.scheduling.admission import AdmissionQueue, Waiter
from kvferry.router.scheduling.prefixes import PrefixIndex
from kvferry.router.scheduling.registry import find_policy
from kvferry.router.scheduling.scheduler import DECODE_COST, Plan, Query, Scheduler
from kvferry.router.settings import Settings
from kvferry.router.telemetry.metrics import Telemetry
from kvferry.router.tenants import Tenant
from kvferry.router.workers import messages
from kvferry.router.workers.messages import Answer, Call
from kvferry.router.workers.mirror import MAX_SEQS, Mirror, Send, find_cache, number_of

_MAX_TOKENS = 64 * MAX_SEQS

_OnPlan = Callable[[Plan | ApiError | None], None]


class Link:
    """A worker's line to the main process."""

    def __init__(self, send: Send) -> None:
        self.send, self.ids = send, itertools.count(step=3)  # A plan's room has the two between.
        self.mirror = Mirror(send, self.ids)
        self.tenants: dict[Tenant, int] = {}
        self.calls: dict[int, Callable[[Answer], None]] = {}  # Those that await their answer.

    async def call(self, call: Call) -> Answer:
        """Raises ApiError. If it is cancelled, the caller must still end what it asked to hold."""
        answered: asyncio.Future[Answer] = asyncio.Future()
        self.send(call)
        self.calls[call.id] = lambda one: None if answered.done() else answered.set_result(one)
        try:
            answer = await answered
        finally:
            self.calls.pop(call.id, None)
        if isinstance(answer, messages.Refused):
            raise _error(answer)
        return answer

    def on_answer(self, answer: Answer) -> None:
        if (on_answer := self.calls.pop(answer.id, None)) is not None:
            on_answer(answer)


def _error(refused: messages.Refused) -> ApiError:
    return ApiError(refused.status, refused.code, refused.message)


class _Reservation(Reservation):
    def __init__(self, link: Link, id: int) -> None:
        self._link, self._id = link, id

    def on_send(self) -> None:
        self._link.send(messages.Sent(self._id))

    def release(self) -> None:
        self._link.send(messages.End(self._id))


class _CacheIndex(PrefixIndex[PrefixCache]):
    """It stays empty, since each plan brings its prompt's holders along."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def add(self, keys: Iterable[int], holder: PrefixCache) -> None:
        self._link.send(messages.Cached((number_of(holder.engine), holder.rank), [*keys]))


class _Scheduler(Scheduler):
    """It picks only where nothing can wait: in place of a busy or lost engine, and for a move."""

    def __init__(self, link: Link, settings: Settings) -> None:
        policy = find_policy(settings.policy)
        least = settings.min_handoff_tokens
        super().__init__(link.mirror.pool, policy, time.monotonic, least, fetch=settings.fetch)
        self._link, self.reuse.index = link, _CacheIndex(link)
        self._granted: int | None = None  # While the main process's plan is being reserved.

    def ask_plan(self, query: Query, place: tuple[int, str] | None, on_done: _OnPlan) -> int:
        """`on_done` must reserve the plan's room at once."""
        link = self._link
        link.send(messages.AskPlan(id := next(link.ids), self._fields(query), place))
        link.calls[id] = lambda answer: self._on_answer(answer, query, on_done)
        return id

    def give_up(self, id: int) -> None:
        """The main process may have granted the plan already."""
        if self._link.calls.pop(id, None) is not None:
            self._link.send(messages.Withdraw(id))

    def find_holders(self, query: Query) -> None:
        """Those that the main process last named must do."""

    def take_holders(self, query: Query, answer: messages.Holders) -> None:
        engines = self._link.mirror.engines
        found = ((find_cache(engines.get(at), rank), n) for (at, rank), n in answer.tokens)
        query.holders = {cache: tokens for cache, tokens in found if cache is not None}

    def reserve(self, query: Query, plan: Plan) -> dict[Engine, Reservation]:
        if not query.seqs:
            return {}
        if self._granted is None:
            return {plan.decode: self._reserve(plan.decode, query.decode_size)}
        engines = enumerate(filter(None, (plan.decode, plan.prefill)), self._granted + 1)
        return {engine: _Reservation(self._link, id) for id, engine in engines}

    def _reserve(self, engine: Engine, size: Size) -> Reservation:
        id, seqs = next(self._link.ids), min(size.seqs, MAX_SEQS)
        tokens = min(size.tokens, _MAX_TOKENS)
        self._link.send(messages.Reserve(id, number_of(engine), tokens, seqs, {**size.prefixes}))
        # For this worker's next pick. The next tick overwrites it.
        engine.load.tokens += tokens
        engine.load.seqs += seqs
        engine.load.work += DECODE_COST
        return _Reservation(self._link, id)

    def _on_answer(self, answer: Answer, query: Query, on_done: _OnPlan) -> None:
        if isinstance(answer, messages.Refused):
            on_done(_error(answer))
            return
        assert isinstance(answer, messages.Planned)
        if answer.decode is None:
            on_done(None)
            return
        engines = self._link.mirror.engines
        prefill = None if answer.prefill is None else engines[answer.prefill]
        self.take_holders(query, answer)
        self._granted = answer.id
        try:
            ranks = answer.prefill_rank, answer.decode_rank
            on_done(Plan(prefill, engines[answer.decode], answer.overlap, answer.skipped, *ranks))
        finally:
            self._granted = None

    def _fields(self, query: Query) -> messages.QueryFields:
        return messages.QueryFields(
            query.model if query.model in self.pool.models else None,  # It means the same.
            query.kind,
            query.roles,
            query.handoff,
            {**query.prefixes},
            min(query.tokens, _MAX_TOKENS),
            query.cost,
            min(query.seqs, MAX_SEQS),
            {**query.kept_keys},
            query.skip_reason,
            query.may_overlap,
            number_of(query.preferred_prefill) if query.preferred_prefill else None,
            [*map(number_of, query.unsuited)],
            {number_of(engine): count for engine, count in query.avoided.items()},
            [*map(number_of, query.busy)],
            query.preferred_rank,
            {number_of(engine): rank for engine, rank in query.avoided_ranks.items()},
        )


class _Queue(AdmissionQueue):
    """Its waiters wait in the main process."""

    def __init__(self, link: Link, scheduler: _Scheduler) -> None:
        super().__init__(scheduler, 0, 0)
        self._link, self._planner = link, scheduler
        self._ids: dict[Waiter, int] = {}
        self._by_id: dict[int, Waiter] = {}

    def submit(self, waiter: Waiter) -> None:
        def on_done(outcome: Plan | ApiError | None) -> None:
            waiter.waited_s = self._clock() - waiter.since_s
            waiter.on_done(outcome)

        waiter.since_s = self._clock()
        place = self._link.tenants[waiter.tenant], hex(waiter.priority)
        self._ids[waiter] = id = self._planner.ask_plan(waiter.query, place, on_done)
        self._by_id[id] = waiter

    def withdraw(self, waiter: Waiter) -> None:
        del self._by_id[id := self._ids.pop(waiter)]
        self._planner.give_up(id)

    def on_hang_up_after_wait(self, tenant: Tenant, since_s: float, waited_s: float) -> None:
        self._link.send(messages.HungUp(self._link.tenants[tenant], since_s, waited_s))

    def on_finished(self, tenant: Tenant) -> None:
        self._link.send(messages.Finished(self._link.tenants[tenant]))

    def on_waited(self, message: messages.Waited) -> None:
        if waiter := self._by_id.get(message.id):
            waiter.lacks = message.lacks


class _MoveSlots(asyncio.Semaphore):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link, self._held = link, list[int]()

    async def acquire(self) -> Literal[True]:
        try:
            await self._link.call(messages.TakeMoveSlot(id := next(self._link.ids)))
        except asyncio.CancelledError:
            self._link.send(messages.End(id))
            raise
        self._held.append(id)
        return True

    def release(self) -> None:
        self._link.send(messages.End(self._held.pop()))


class _Telemetry(Telemetry):
    """Only the histograms of `scaling` are kept here, from one tick to the next."""

    def __init__(self, link: Link, admission: AdmissionQueue) -> None:
        super().__init__(link.mirror.pool, admission)
        self._link = link

    def on_resume(self) -> None:
        self._link.send(messages.Count("resume"))

    def on_move(self, outcome: Literal["ok", "failed"]) -> None:
        self._link.send(messages.Count("move" if outcome == "ok" else "failed_move"))

    def on_failed_handoff(self, code: str) -> None:
        self._link.send(messages.Count("failed_handoff", code))


class WorkerFleet(Fleet):
    """It monitors no engine. Its only own part is its connections to them."""

    scheduler: _Scheduler
    admission: _Queue

    def __init__(self, link: Link, settings: Settings, probing: Probing) -> None:
        super().__init__(link.mirror.pool, self._cancel, settings, probing)
        self._link = link
        self.scheduler = _Scheduler(link, settings)
        self.admission = _Queue(link, self.scheduler)
        self.telemetry = _Telemetry(link, self.admission)
        self.move_slots = _MoveSlots(link)

    async def plan_at_once(self, query: Query, reserve: Callable[[Plan], None]) -> Plan | None:
        planned: asyncio.Future[Plan | ApiError | None] = asyncio.Future()

        def on_done(outcome: Plan | ApiError | None) -> None:
            if isinstance(outcome, Plan):
                reserve(outcome)
            if not planned.done():
                planned.set_result(outcome)

        id = self.scheduler.ask_plan(query, None, on_done)
        try:
            if isinstance(outcome := await planned, ApiError):
                raise outcome
        finally:
            self.scheduler.give_up(id)
        return outcome

    async def find_holders(self, query: Query) -> None:
        if query.kept_keys:
            call = messages.FindHolders(next(self._link.ids), {**query.prefixes})
            answer = await self._link.call(call)
            assert isinstance(answer, messages.Holders)
            self.scheduler.take_holders(query, answer)

    def abandon(self, engine: Engine, handoff: str) -> None:
        self._link.send(messages.Abandon(number_of(engine), handoff))

    def avoid_pair(self, sender: Engine, receiver: Engine) -> None:
        self._link.send(messages.AvoidPair(number_of(sender), number_of(receiver)))

    def on_avoid_pair(self, message: messages.AvoidPair) -> None:
        engines = self._link.mirror.engines
        pair = engines[message.sender], engines[message.receiver]
        self.scheduler.links.add(*pair, time.monotonic())

    def _watch(self, probers: Sequence[Prober]) -> None:
        pass

    def _cancel(self, ticket: str) -> None:
        self._link.send(messages.Cancel(messages.encodable(ticket)))
