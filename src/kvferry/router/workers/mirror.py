"""Keeps the workers' copies of the engines up to date.

The main process sends an engine's state whenever it changes, and always before a plan that names
the engine. Loads follow with each tick. A worker applies what its own requests observe at once, and
reports it, so the next state from the main process includes it.
"""

import asyncio
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, get_type_hints

import msgspec
from msgspec.structs import replace as replace_fields

from kvferry.protocol.messages import EngineStatus
from kvferry.router.api.errors import EngineBusy
from kvferry.router.health.caches import PrefixCache
from kvferry.router.health.engine import Engine, Role
from kvferry.router.health.load import Load, OpenRequest
from kvferry.router.health.metrics import EngineMetrics
from kvferry.router.health.monitor import Prober
from kvferry.router.health.state import HealthEvent
from kvferry.router.scheduling.pool import Pool
from kvferry.router.workers import messages
from kvferry.router.workers.messages import EngineFacts, EngineState, Message

MAX_SEQS = 1 << 31  # A client may ask for any number of samples.

Send = Callable[[Message], None]

logger = logging.getLogger(__name__)


class Publisher:
    """The main process's half. It numbers the engines, and sends their changes to every worker."""

    def __init__(self, pool: Pool, broadcast: Send) -> None:
        self.engines: dict[int, Engine] = {}
        self.numbers: dict[Engine, int] = {}
        self._broadcast, self._next_number = broadcast, itertools.count()
        self._facts: dict[Engine, EngineFacts] = {}  # As the workers have them.
        self._changed: dict[Engine, None] = {}
        self._loaded: set[Engine] = set()
        self._loop = asyncio.get_running_loop()
        pool.watchers.append(self._on_membership)
        for engine in pool.engines:
            self._on_membership(engine, True)

    def states(self) -> Iterator[EngineState]:
        """For a new worker."""
        return (self._state(engine, _facts(engine)) for engine in self.numbers)

    def on_load(self, engine: Engine) -> None:
        self._loaded.add(engine)

    def on_write(self, engine: Engine) -> None:
        if not self._changed:
            self._loop.call_soon(self.flush)
        self._changed[engine] = None

    def flush(self) -> None:
        if not self._changed:
            return
        changed, self._changed = self._changed, {}
        for engine in filter(self.numbers.__contains__, changed):
            is_same = (facts := _facts(engine)) == self._facts.get(engine)
            self._facts[engine] = facts
            self._broadcast(self._state(engine, None if is_same else facts))

    def tick(self) -> None:
        self.flush()  # A load may abort requests, whose retries must know why.
        loaded, self._loaded = self._loaded & self.numbers.keys(), set()
        if loaded:
            loads = {self.numbers[engine]: engine.load.snapshot() for engine in loaded}
            self._broadcast(messages.Loads(loads))

    def _on_membership(self, engine: Engine, has_joined: bool) -> None:
        if has_joined:
            self.numbers[engine] = number = next(self._next_number)
            self.engines[number], engine.on_write = engine, self.on_write
            return
        del self.engines[number := self.numbers.pop(engine)]
        self._facts.pop(engine, None)
        self._broadcast(messages.EngineLeft(number))

    def _state(self, engine: Engine, facts: EngineFacts | None) -> EngineState:
        if facts is not None:
            facts = replace_fields(facts, details=_plain_details(engine))
        return EngineState(
            self.numbers[engine],
            facts,
            engine.role,
            engine.listed,
            replace(engine.health, down_reason=""),
            engine.orders,
            engine.info.status and _brief(engine.info.status),
            [(cache.rank, cache.ticket, _brief(cache.status)) for cache in engine.caches],
            engine.load.snapshot(),
        )


def _facts(engine: Engine) -> EngineFacts:
    info = engine.info
    return EngineFacts(
        *engine.key,
        info.kind.name,
        info.details,
        info.priority_sign,
        info.models,
        info.metrics.status_ports,
        info.layouts,
        info.store_answers,
        info.adapter_versions,
        info.withheld,
    )


def _plain_details(engine: Engine) -> object:
    try:
        return msgspec.to_builtins(engine.info.details)
    except TypeError as error:
        logger.error("workers cannot be told what `describe` found of %s: %s", engine, error)
        return None


def _typed_details(engine: Engine, prober: Prober, plain: object) -> object:
    """One backend's wrong annotation must not end every worker."""
    if plain is None:
        return None
    try:
        return msgspec.convert(plain, get_type_hints(prober.describe).get("return", Any))
    except (NameError, TypeError, ValueError) as error:
        logger.error("what `describe` found of %s is not of its return type: %s", engine, error)
        return None


def _brief(status: EngineStatus) -> EngineStatus:
    sharing = status.sharing and replace_fields(status.sharing, keys=None)
    return replace_fields(status, layouts=(), unreached=(), sharing=sharing, sent_keys=None)


class MirroredLoad(Load):
    """All workers' load on an engine as of the last tick, and this worker's since."""

    def __init__(self, number: int, send: Send, ids: Iterator[int]) -> None:
        super().__init__()
        self._number, self._send, self._ids = number, send, ids
        self._held: dict[OpenRequest, int] = {}
        self._has_left = False

    def on_left(self) -> None:
        """The main process knew of no request on it. Nothing would notice if one now hung."""
        self._has_left = True
        self.abort()

    def begin(self, request: OpenRequest, cost: float) -> None:
        super().begin(request, cost)
        self._held[request] = id = next(self._ids)
        self._send(messages.Opened(id, self._number, cost))
        if self._has_left:
            self.abort()

    def end(self, request: OpenRequest, cost: float, succeeded: bool) -> None:
        super().end(request, cost, succeeded)
        self._send(messages.End(self._held.pop(request), succeeded))

    def on_busy(self, refusal: EngineBusy, seqs: int, now_s: float) -> None:
        super().on_busy(refusal, seqs := min(seqs, MAX_SEQS), now_s)
        self._send(messages.Busy(self._number, seqs, refusal.status, refusal.retry_after))


class MirroredEngine(Engine):
    """A worker's copy of an engine."""

    load: MirroredLoad

    def __init__(self, url: str, role: Role, number: int, send: Send, ids: Iterator[int]) -> None:
        super().__init__(url, role)
        self.number, self._send = number, send
        self.load = MirroredLoad(number, send, ids)

    def report(self, event: HealthEvent, reason: str = "", now_s: float | None = None) -> None:
        super().report(event, reason, now_s)
        self._send(messages.Observed(self.number, event, messages.encodable(reason)))


def number_of(engine: Engine) -> int:
    assert isinstance(engine, MirroredEngine)
    return engine.number


class Mirror:
    """A worker's half."""

    def __init__(self, send: Send, ids: Iterator[int]) -> None:
        self.pool = Pool()
        self.engines: dict[int, MirroredEngine] = {}
        self.probers: Iterable[Prober] = ()
        self._send, self._ids = send, ids

    def on_state(self, state: EngineState) -> None:
        if (engine := self.engines.get(state.engine)) is None:
            assert state.facts is not None
            key = state.facts.url, state.facts.listed_role
            engine = MirroredEngine(*key, state.engine, self._send, self._ids)
            self.engines[state.engine] = engine
            self.pool.add(engine)
        if state.facts is not None:
            self._take_facts(engine, state.facts)
        # The last one stays, since a plan that was made with it may not have started yet.
        if state.status is not None:
            engine.update(status=state.status)
        engine.role, engine.listed = state.role, state.listed
        if (state.health, state.orders) != (engine.health, engine.orders):
            engine.health, engine.orders = state.health, state.orders
            engine.on_change()
        known = {cache.ticket: cache for cache in engine.caches}
        engine.caches = []
        for rank, ticket, status in state.caches:
            engine.caches.append(known.get(ticket) or PrefixCache(engine, rank, ticket, status))
            engine.caches[-1].status = status
        engine.load.restore(state.load)

    def on_loads(self, message: messages.Loads) -> None:
        for number, load in message.loads.items():
            self.engines[number].load.restore(load)

    def on_left(self, message: messages.EngineLeft) -> None:
        if engine := self.engines.pop(message.engine, None):
            self.pool.discard(engine)
            engine.load.on_left()

    def take_replies(self) -> dict[int, int]:
        replies = {number: n for number, one in self.engines.items() if (n := one.load.replies)}
        for number in replies:
            self.engines[number].load.replies = 0
        return replies

    def _take_facts(self, engine: Engine, facts: EngineFacts) -> None:
        prober = next(one for one in self.probers if one.kind.name == facts.kind)
        engine.update(
            kind=prober.kind,
            details=_typed_details(engine, prober, facts.details),
            priority_sign=facts.priority_sign,
            models=facts.models,
            metrics=EngineMetrics(status_ports=facts.status_ports),
            layouts=facts.layouts,
            store_answers=facts.store_answers,
            adapter_versions=facts.adapter_versions,
            withheld=facts.withheld,
        )


def find_cache(engine: Engine | None, rank: int) -> PrefixCache | None:
    return next((one for one in engine.caches if one.rank == rank), None) if engine else None
