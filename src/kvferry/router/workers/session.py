"""The main process's end of one worker's channel. It does for the worker what a request would."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kvferry.router.api.errors import ApiError, EngineBusy, internal_error
from kvferry.router.api.large_body import LARGE_BYTES
from kvferry.router.app import Router
from kvferry.router.health.engine import Engine
from kvferry.router.health.load import Reservation, Size
from kvferry.router.limits import BodyHold, GateSlot
from kvferry.router.scheduling.admission import Waiter
from kvferry.router.scheduling.reuse import Holders
from kvferry.router.scheduling.scheduler import DECODE_COST, Plan, Query
from kvferry.router.telemetry.request_log import RequestRecord
from kvferry.router.tenants import Tenant
from kvferry.router.workers import messages
from kvferry.router.workers.channel import Channel
from kvferry.router.workers.mirror import Publisher, find_cache

logger = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class _Open:
    """A worker's open request. The worker aborts it, when it gets the engine's next state."""

    engine: Engine
    cost: float

    def reschedule(self, when: float | None) -> None:
        pass


@dataclass
class _Holdings:
    """All that a worker has or waits for, by its ids."""

    slots: dict[int, tuple[GateSlot, RequestRecord]] = field(default_factory=dict)
    bodies: dict[int, BodyHold] = field(default_factory=dict)  # Of admin requests.
    tasks: dict[int, asyncio.Task[None]] = field(default_factory=dict)
    waiters: dict[int, Waiter] = field(default_factory=dict)
    reservations: dict[int, tuple[Engine, Reservation]] = field(default_factory=dict)
    # The tenants of the plans that the worker may yet withdraw from, by the decode engine's id.
    admitted: dict[int, Tenant] = field(default_factory=dict)
    open: dict[int, _Open] = field(default_factory=dict)
    running: Counter[Tenant] = field(default_factory=Counter)


class Session:
    """`catch_up` returns once every worker has reported all that it has done."""

    def __init__(
        self,
        router: Router,
        publisher: Publisher,
        catch_up: Callable[[], Awaitable[None]],
        on_tick: Callable[[messages.Tick], None],
        on_closed: Callable[[], None],
    ) -> None:
        self._router, self._fleet, self._tenants = router, router.gate.fleet, router.keys.tenants
        self._publisher, self._engines, self._catch_up = publisher, publisher.engines, catch_up
        self._on_worker_tick, self._held = on_tick, _Holdings()
        self._will_advance = False
        self._submitted: Waiter | None = None  # Until `submit` returns, its `lacks` may change.
        self._handlers: dict[type[messages.Message], Callable[[Any], None]] = {
            messages.Enter: self._on_enter,
            messages.Grow: self._on_grow,
            messages.Resize: lambda one: self._hold(one.id).resize(one.body_bytes),
            messages.Leave: lambda one: self._leave(one.id, one.record),
            messages.AskPlan: self._on_ask_plan,
            messages.Withdraw: self._on_withdraw,
            messages.Reserve: self._on_reserve,
            messages.Sent: self._on_sent,
            messages.Opened: self._on_opened,
            messages.End: lambda one: self._end(one.id, one.succeeded),
            messages.Finished: lambda one: self._finish(self._tenants[one.tenant]),
            messages.HungUp: self._on_hung_up,
            messages.FindHolders: self._on_find_holders,
            messages.TakeMoveSlot: lambda one: self._start(one.id, self._hold_move_slot(one.id)),
            messages.AskOwnRoute: lambda one: self._start(one.id, self._answer(one)),
            messages.Observed: self._on_observed,
            messages.Busy: self._on_busy,
            messages.Cached: self._on_cached,
            messages.AvoidPair: self._on_avoid_pair,
            messages.Cancel: lambda one: self._fleet.cancel(one.ticket),
            messages.Abandon: self._on_abandon,
            messages.Count: self._on_count,
            messages.Log: lambda one: logging.getLogger(one.logger).log(one.level, "%s", one.text),
            messages.Tick: self._on_tick,
        }
        self.channel = Channel(self._handlers, self._on_message, on_closed)
        self._send = self.channel.send

    def close(self) -> None:
        """Take back all that the worker held. Its requests are counted and logged as failed."""
        held = self._held
        for id in [*held.waiters, *held.tasks, *held.open, *held.reservations, *held.bodies]:
            self._end(id)
        for tenant in list(held.running.elements()):
            self._finish(tenant)
        for id, (_, record) in list(held.slots.items()):
            record.status, record.error = 500, "worker_died"
            self._leave(id, record)
        self.channel.close()

    def _on_message(self, message: messages.Message) -> None:
        try:
            self._handlers[type(message)](message)
        except Exception as error:
            self._on_error(message.id if isinstance(message, messages.Call) else None, error)

    def _on_error(self, id: int | None, error: BaseException) -> None:
        if not isinstance(error, ApiError):
            logger.error("the router failed on a worker's message", exc_info=error)
            error = internal_error()
        if id is not None:
            self._send(
                messages.Refused(id, error.status, error.code, messages.encodable(str(error)))
            )

    def _start(self, id: int, work: Coroutine[None, None, None]) -> None:
        """Run `work` until it or its id ends."""

        def on_done(task: asyncio.Task[None]) -> None:
            if self._held.tasks.get(id) is task:
                del self._held.tasks[id]
            if not task.cancelled() and (error := task.exception()) is not None:
                self._on_error(id, error)

        self._held.tasks[id] = task = asyncio.create_task(work)
        task.add_done_callback(on_done)

    def _end(self, id: int, succeeded: bool = False) -> None:
        held = self._held
        if opened := held.open.pop(id, None):
            engine = opened.engine
            if succeeded and engine.load.is_busy(1, time.monotonic()):
                self._publisher.on_write(engine)  # Or the workers would go on refusing requests.
            engine.load.end(opened, opened.cost, succeeded)
            self._publisher.on_load(engine)
        elif reserved := held.reservations.pop(id, None):
            held.admitted.pop(id, None)
            reserved[1].release()
            self._publisher.on_load(reserved[0])
            # Soon rather than now, so that the queue sees whether the engine was busy.
            if self._fleet.admission.waiters and not self._will_advance:
                self._will_advance = True
                asyncio.get_running_loop().call_soon(self._advance)
        elif waiter := held.waiters.pop(id, None):
            self._fleet.admission.withdraw(waiter)
        elif task := held.tasks.pop(id, None):
            task.cancel()
        if body := held.bodies.pop(id, None):
            body.close()

    def _advance(self) -> None:
        self._will_advance = False
        self._fleet.advance_queue()

    # The router's own limits.

    def _on_enter(self, message: messages.Enter) -> None:
        slot, tenant = GateSlot(self._router.gate), self._tenants[message.tenant]
        record = RequestRecord(message.route, time.monotonic(), message.request_id)
        record.tenant = tenant.name if self._fleet.settings.tenants else None
        self._held.slots[message.id] = slot, record
        slot.check_room(tenant)
        self._on_grow(message)

    def _on_grow(self, message: messages.Enter | messages.Grow) -> None:
        hold, size = self._hold(message.id), message.body_bytes

        async def wait_for_room() -> None:
            await hold.grow(size)
            self._send(messages.Granted(message.id))

        if size > LARGE_BYTES:
            self._start(message.id, wait_for_room())
        else:
            hold.grow_at_once(size)
            self._send(messages.Granted(message.id))

    def _hold(self, id: int) -> BodyHold:
        if entered := self._held.slots.get(id):
            return entered[0]
        return self._held.bodies.setdefault(id, BodyHold(self._router.gate.bodies))

    def _leave(self, id: int, record: RequestRecord) -> None:
        self._end(id)
        entered = self._held.slots.pop(id, None)  # One with a wrong key never did.
        (entered[0] if entered else GateSlot(self._router.gate)).leave(record)

    async def _hold_move_slot(self, id: int) -> None:
        async with self._fleet.move_slots:
            self._send(messages.Granted(id))
            await asyncio.Future()

    async def _answer(self, call: messages.AskOwnRoute) -> None:
        if call.route in ("status", "history", "metrics"):
            await self._catch_up()
        body = await self._router.answer(call.route, call.body, call.signed_s)
        self._publisher.flush()
        self._send(messages.Granted(call.id, body))

    # Plans and load.

    def _on_ask_plan(self, call: messages.AskPlan) -> None:
        fleet, query = self._fleet, self._query(call.query)
        if call.place is None:
            self._send_plan(call.id, query, fleet.scheduler.plan(query))
            return
        tenant, priority = self._tenants[call.place[0]], int(call.place[1], 16)
        waiter = Waiter(query, tenant, priority, partial(self._on_decision, call.id))
        self._held.waiters[call.id] = self._submitted = waiter
        try:
            fleet.admission.submit(waiter)
        except Exception:
            self._end(call.id)
            raise
        finally:
            self._submitted = None
        if waiter.lacks:
            self._send(messages.Waited(call.id, waiter.lacks))
            fleet.watch_queue()

    def _on_decision(self, id: int, outcome: Plan | ApiError | None) -> None:
        waiter = self._held.waiters.pop(id)
        if waiter.lacks and waiter is not self._submitted:
            self._send(messages.Waited(id, waiter.lacks))
        if isinstance(outcome, ApiError):
            self._on_error(id, outcome)
            return
        if outcome is not None:
            self._held.running[waiter.tenant] += 1
            self._held.admitted[id + 1] = waiter.tenant
        self._send_plan(id, waiter.query, outcome)

    def _send_plan(self, id: int, query: Query, plan: Plan | None) -> None:
        self._publisher.flush()
        if plan is None:
            self._send(messages.Planned(id, []))
            return
        for engine, reservation in self._fleet.scheduler.reserve(query, plan).items():
            self._held.reservations[id + (1 if engine is plan.decode else 2)] = engine, reservation
            self._publisher.on_load(engine)
        numbers, holders = self._publisher.numbers, self._numbered(query.holders)
        prefill, decode = numbers[plan.prefill] if plan.prefill else None, numbers[plan.decode]
        rest = plan.overlap, plan.skipped, plan.prefill_rank, plan.decode_rank
        self._send(messages.Planned(id, holders, prefill, decode, *rest))

    def _on_withdraw(self, message: messages.Withdraw) -> None:
        if tenant := self._held.admitted.get(message.id + 1):  # Its plan crossed this message.
            self._finish(tenant)
        for id in range(message.id, message.id + 3):
            self._end(id)

    def _finish(self, tenant: Tenant) -> None:
        self._held.running[tenant] -= 1
        self._fleet.admission.on_finished(tenant)

    def _on_hung_up(self, message: messages.HungUp) -> None:
        tenant = self._tenants[message.tenant]
        self._fleet.admission.on_hang_up_after_wait(tenant, message.since_s, message.waited_s)

    def _on_reserve(self, message: messages.Reserve) -> None:
        if engine := self._engines.get(message.engine):
            size = Size(message.tokens, message.seqs, message.prefixes)
            self._held.reservations[message.id] = (
                engine,
                Reservation(engine.load, size, DECODE_COST),
            )
            self._publisher.on_load(engine)

    def _on_sent(self, message: messages.Sent) -> None:
        if reserved := self._held.reservations.get(message.id):
            reserved[1].on_send()

    def _on_opened(self, message: messages.Opened) -> None:
        if engine := self._engines.get(message.engine):
            self._held.open[message.id] = opened = _Open(engine, message.cost)
            engine.load.begin(opened, message.cost)
            self._publisher.on_load(engine)

    def _on_find_holders(self, call: messages.FindHolders) -> None:
        self._publisher.flush()
        holders = self._fleet.scheduler.reuse.holders(call.prefixes)
        self._send(messages.Holders(call.id, self._numbered(holders)))

    def _numbered(self, holders: Holders) -> list[tuple[messages.CacheId, int]]:
        numbers = self._publisher.numbers
        known = ((cache, tokens) for cache, tokens in holders.items() if cache.engine in numbers)
        return [((numbers[cache.engine], cache.rank), tokens) for cache, tokens in known]

    def _query(self, fields: messages.QueryFields) -> Query:
        engines, preferred = self._engines, fields.preferred_prefill
        return Query(
            fields.model,
            fields.kind,
            fields.roles,
            fields.handoff,
            fields.prefixes,
            fields.tokens,
            fields.cost,
            fields.seqs,
            fields.kept_keys,
            skip_reason=fields.skip_reason,
            may_overlap=fields.may_overlap,
            preferred_prefill=None if preferred is None else engines.get(preferred),
            unsuited={engines[at] for at in fields.unsuited if at in engines},
            avoided={engines[at]: count for at, count in fields.avoided.items() if at in engines},
            busy={engines[at]: engines[at].load.refusal for at in fields.busy if at in engines},
            preferred_rank=fields.preferred_rank,
            avoided_ranks={
                engines[at]: n for at, n in fields.avoided_ranks.items() if at in engines
            },
        )

    # What requests have found out. The engine may have left since.

    def _on_observed(self, message: messages.Observed) -> None:
        if engine := self._engines.get(message.engine):
            engine.report(message.event, message.reason)

    def _on_busy(self, message: messages.Busy) -> None:
        if engine := self._engines.get(message.engine):
            refusal = EngineBusy(message.status, message.retry_after)
            engine.load.on_busy(refusal, message.seqs, time.monotonic())
            self._publisher.on_write(engine)

    def _on_cached(self, message: messages.Cached) -> None:
        number, rank = message.cache
        if cache := find_cache(self._engines.get(number), rank):
            self._fleet.scheduler.reuse.index.add(message.keys, cache)

    def _on_avoid_pair(self, message: messages.AvoidPair) -> None:
        sender, receiver = self._engines.get(message.sender), self._engines.get(message.receiver)
        if sender and receiver:
            self._fleet.avoid_pair(sender, receiver)

    def _on_abandon(self, message: messages.Abandon) -> None:
        if engine := self._engines.get(message.engine):
            self._fleet.abandon(engine, message.handoff)

    def _on_count(self, message: messages.Count) -> None:
        telemetry = self._fleet.telemetry
        if message.what == "resume":
            telemetry.on_resume()
        elif message.what == "failed_handoff":
            telemetry.on_failed_handoff(message.code)
        else:
            telemetry.on_move("ok" if message.what == "move" else "failed")

    def _on_tick(self, tick: messages.Tick) -> None:
        self._fleet.telemetry.scaling.add_observations(tick.observations)
        for number, count in tick.replies.items():
            if engine := self._engines.get(number):
                engine.load.replies += count
        self._on_worker_tick(tick)
