"""Monitors one engine core process through its status port.

Only this tells a dead engine from a busy one, so only this aborts requests early. A port that has
never answered proves nothing, since a firewall may be in the way.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import chain, islice

from kvferry.errors import Failure, TransferError
from kvferry.protocol.adapters import AdapterTable
from kvferry.protocol.ids import new_id
from kvferry.protocol.messages import (
    MAX_DEAD_SENDERS,
    EngineStatus,
    KeyChanges,
    Occupancy,
    Orders,
    SentKeys,
)
from kvferry.protocol.prefix_keys import pack_keys
from kvferry.protocol.tickets import Endpoint, Ticket
from kvferry.router.api.errors import is_exhaustion
from kvferry.router.health.caches import PrefixCache
from kvferry.router.health.engine import Engine
from kvferry.router.health.probing import ProbeSchedule
from kvferry.router.health.ranks import Rank
from kvferry.router.health.state import HealthEvent
from kvferry.router.upstream.status_port import StatusClient
from kvferry.router.upstream.timeout import stall_tolerant_timeout
from kvferry.transfer.secret import VARIABLE, Secret

_PERMANENT = (Failure.UNAUTHORIZED, Failure.VERSION)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CoreNews:
    """What the monitors of a fleet's cores tell each other, and the router."""

    on_unreached: Callable[[Engine, str], None]  # With the ticket of a pull that failed so.
    on_keys: Callable[[PrefixCache, KeyChanges], None] = lambda *_: None
    on_sent_keys: Callable[[Rank, KeyChanges], None] = lambda *_: None
    dead_senders: dict["CoreMonitor", list[str]] = field(default_factory=dict)  # Their epochs.
    adapters: AdapterTable = field(default_factory=AdapterTable)
    told: dict["CoreMonitor", set[str]] = field(default_factory=dict)  # The epochs that each holds.

    def dead_epochs(self) -> tuple[str, ...]:
        return tuple(islice(chain(*reversed(self.dead_senders.values())), MAX_DEAD_SENDERS))

    def is_believed_dead(self, status: EngineStatus) -> bool:
        """Whether a core would still fail its pulls from this one."""
        epochs = {sender.epoch for sender in status.senders}
        return any(not epochs.isdisjoint(told) for told in self.told.values())


class CoreMonitor:
    """Polls one status port, and marks the engine down or dead by what it hears."""

    def __init__(
        self,
        engine: Engine,
        address: Endpoint,
        secret: Secret,
        schedule: ProbeSchedule,
        news: CoreNews,
    ) -> None:
        self.status: EngineStatus | None = None  # The latest.
        self.answers = False  # Whether the last probe was answered.
        self.problem: str | None = "its core has not been asked yet"
        self.is_only_core = True  # Otherwise nobody knows beforehand which core gets a request.
        self._engine, self._address, self._secret = engine, address, secret
        self._schedule, self._probing = schedule, schedule.probing
        self._news = news
        self._client = StatusClient(address, secret.key)
        self._cause_of_timeout = ""
        self._has_exited = False  # Whether its port refused the last probe.
        self._warned = False
        self._cache: PrefixCache | None = None
        self._rank: Rank | None = None
        self._sent_version = 0  # Of the rank's keys, as far as the router has them.
        self._orders: Orders | None = None  # Those that the core is known to hold.
        self._adapters_digest: bytes | None = None  # Of its table. An old core has none.

    @property
    def holds_orders(self) -> bool:
        return self.answers and self._orders == self._engine.orders

    @property
    def holds_adapters(self) -> bool:
        return self.answers and self._adapters_digest == self._news.adapters.digest

    @property
    def has_work(self) -> bool:
        """From any router or client, as far as it can tell. A dead core's work will never end."""
        if not self.answers or (status := self.status) is None or status.is_stuck or status.stopped:
            return False
        is_behind = status.orders is not None and status.orders.drain != self._engine.orders.drain
        return bool(
            is_behind or status.busy_routers or (status.occupancy and status.occupancy.seqs)
        )

    async def deliver(self) -> None:
        """Exchange orders with the core now. If that fails, a later probe does it."""
        if not self.answers or self._orders is None:
            return
        # On a connection of its own, since a probe may be under way.
        client = StatusClient(self._address, self._secret.key)
        with closing(client), suppress(OSError, TransferError):
            async with stall_tolerant_timeout(self._probing.silence_s):
                adapters = self._news.adapters.for_peer(self._adapters_digest)
                self._take_orders(await client.ask(orders=self._engine.orders, adapters=adapters))

    async def run(self) -> None:
        """Runs until it is cancelled, or knows that the port will never answer."""
        try:
            if not self._secret.permits(self._address.host):
                raise TransferError(Failure.UNAUTHORIZED, f"dialling it needs {VARIABLE}")
            while True:
                await asyncio.sleep(await self._check())
        except TransferError as error:
            self._fall_back_to_http(error.detail)
        finally:
            self._client.close()
            self._drop_cache()
            self._news.dead_senders.pop(self, None)
            self._news.told.pop(self, None)
            self._report_load(None)

    async def _check(self) -> float:
        """Check the core once, and return the seconds until the next check."""
        try:
            async with stall_tolerant_timeout(self._probing.silence_s):
                status = await self._wait_until_running()
        except (OSError, TransferError) as error:
            if isinstance(error, OSError) and is_exhaustion(error):
                return self._probing.down_interval_s
            silent = isinstance(error, TimeoutError) and self._client.accepted
            if self._has_exited and self._engine.outstanding:
                # With no --shutdown-timeout, vLLM kills its core and leaves the requests open.
                # After a crash it would have failed them by now.
                self._engine.report(HealthEvent.STOPPING, self._cause_of_timeout)
            if self.status is not None or silent:
                self._mark_dead(self._cause_of_timeout)
                return 0
            if isinstance(error, TransferError) and error.code in _PERMANENT:
                raise
            self._fall_back_to_http(str(error) or "no answer")
            return self._probing.reading_interval_s
        if status.is_stuck:
            self._mark_dead(f"no step has ended in {status.step_timeout_s:g} s (step_timeout_s)")
            return self._schedule.core_s()
        self._news.dead_senders.pop(self, None)
        if status.stopping:
            self.problem = "it was told to stop"
            self._engine.report(HealthEvent.STOPPING, self.problem)
        elif status.quarantine_full:
            self.problem = "its quarantine is full"
            self._engine.mark_down(self.problem)
        elif self.problem and self._news.is_believed_dead(status):
            return self._probing.down_interval_s  # It stays down until their next probes.
        else:
            self.problem = None
        if self._engine.health.drain == "draining":  # An operator waits for it.
            return min(self._schedule.core_s(), self._probing.down_interval_s)
        return self._schedule.core_s()

    async def _wait_until_running(self) -> EngineStatus:
        self._cause_of_timeout = f"its core has been silent for {self._probing.silence_s:g} s"
        while True:
            try:
                self.status = status = await self._ask()
            except (OSError, TransferError) as error:
                if self.status is None or (isinstance(error, OSError) and is_exhaustion(error)):
                    raise
                self._has_exited = isinstance(error, ConnectionRefusedError)
                # Not dead yet: a core that has finished its work ends before its last bytes arrive.
                self._cause_of_timeout = self.problem = f"its core is gone: {error}"
                self._engine.mark_down(self.problem)
            else:
                self._has_exited = False
                if not status.stopped:
                    return status
                self._cause_of_timeout = "one of its processes is stopped"
            await asyncio.sleep(self._probing.down_interval_s)

    async def _ask(self) -> EngineStatus:
        engine, told = self._engine, self._news.told
        self._find_rank()
        dead = self._news.dead_epochs()
        told.setdefault(self, set()).update(dead)  # Until it answers, it may hold either list.
        try:
            status = await self._client.ask(
                dead,
                self._cache.version if self._cache else 0,
                engine.orders,
                engine.draining and engine.has_work,
                self._take_untold_keys(),
                self._news.adapters.for_peer(self._adapters_digest),
            )
        except BaseException:
            told.pop(self, None)
            self._drop_cache()
            self.answers = False
            self._engine.update(status=None)
            self._report_load(None)
            raise
        told[self] = set(dead)
        self.answers, layouts = True, status.layouts or self._engine.info.layouts
        self._engine.update(status=status if self.is_only_core else None, layouts=layouts)
        self._report_load(status.occupancy)
        self._take_orders(status)
        self._update_cache(status)
        if self._rank is not None and status.sent_keys is not None:
            self._sent_version = status.sent_keys.version
            self._news.on_sent_keys(self._rank, status.sent_keys)
        for ticket in status.unreached:
            if self.status is None or ticket not in self.status.unreached:
                self._news.on_unreached(self._engine, ticket)
        return status

    def _find_rank(self) -> None:
        ranks, number = self._engine.ranks, self._engine.info.metrics.dp_ranks.get(self._address)
        rank = ranks[number] if number is not None and number < len(ranks) else None
        if rank is not self._rank:
            self._rank, self._sent_version = rank, 0

    def _take_untold_keys(self) -> SentKeys | None:
        if (rank := self._rank) is None or not rank.caches_prefixes:
            return None
        added = pack_keys(rank.untold_keys)
        rank.untold_keys.clear()  # They are hints, so a probe that fails may lose them.
        return SentKeys(self._sent_version, added)

    def _report_load(self, occupancy: Occupancy | None) -> None:
        self._engine.load.on_report(self, occupancy)
        if self._rank is not None:
            self._rank.load.on_report(self, occupancy)

    def _take_orders(self, status: EngineStatus) -> None:
        if status.orders is not None:
            self._orders = status.orders.merge(self._orders)
            self._engine.obey(status.orders)
            self._adapters_digest = status.adapters.digest if status.adapters else b""
            self._news.adapters.merge(status.adapters.orders if status.adapters else ())

    def _update_cache(self, status: EngineStatus) -> None:
        if status.sharing is None or (keys := status.sharing.keys) is None:
            return
        if self._cache is None or keys.is_whole:
            self._drop_cache()
            ticket = self._secret.signer.sign(Ticket(new_id(), (self._address,), status.lease_s))
            self._cache = PrefixCache(self._engine, status.sharing.rank, ticket, status)
            self._engine.caches.append(self._cache)
            self._engine.caches.sort(key=lambda one: one.rank)
        self._cache.status, self._cache.version = status, keys.version
        self._news.on_keys(self._cache, keys)

    def _drop_cache(self) -> None:
        if self._cache is not None:
            self._engine.caches = [one for one in self._engine.caches if one is not self._cache]
            self._cache = None

    def _mark_dead(self, reason: str) -> None:
        if self._engine.state == "starting" and self.status is None and reason != self.problem:
            logger.warning("%s is not used: %s at %s", self._engine, reason, self._address)
        self.problem = reason
        self._engine.mark_dead(reason)
        if self.status is not None:
            self._news.dead_senders[self] = [sender.epoch for sender in self.status.senders]

    def _fall_back_to_http(self, reason: str) -> None:
        self.problem = None
        if not self._warned:
            self._warned = True
            logger.warning(
                "%s is watched by HTTP alone, as its status port %s cannot be used: %s",
                self._engine,
                self._address,
                ascii(reason)[1:-1],
            )
