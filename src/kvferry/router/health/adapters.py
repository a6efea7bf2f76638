"""Makes one engine have the LoRA adapters that the fleet's table lists.

Every router does so for every engine. What an engine has shows in its /v1/models, with the version,
so they need not know of each other.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from kvferry.protocol.adapters import AdapterTable, version_in
from kvferry.protocol.messages import MAX_DETAIL_CHARS, AdapterOrder
from kvferry.router.health.engine import Engine

LOAD_TIMEOUT_S = 120.0
FIRST_RETRY_S = 5.0
# An engine may list an order's weights so long before a probe brings the order.
ORDER_DELAY_S = 4.0
_MAX_RETRY_S = 300.0
_AHEAD = "it has the weights of a load that never completed, so load or unload the adapter again"

Listed = Mapping[str, str]  # An engine's adapters, each with its path.


class AdapterRefused(Exception):
    """An engine did not carry out an order. The message says why."""


class AdapterUnanswered(AdapterRefused):
    """The order may have stalled or crashed the engine, and may yet take effect."""


@dataclass(frozen=True)
class _Failure:
    reason: str
    pause_s: float
    retry_at_s: float
    was_answered: bool


class AdapterLoader:
    """`read` fetches the engine's list. `send` gives it an order, and that name's path now.

    `publish` is called when `withheld` or `versions` may have changed.
    """

    def __init__(
        self,
        engine: Engine,
        table: AdapterTable,
        read: Callable[[], Awaitable[Listed]],
        send: Callable[[AdapterOrder, str | None], Awaitable[None]],
        publish: Callable[[], None],
    ) -> None:
        self.table = table
        self._engine, self._read, self._send, self._publish = engine, read, send, publish
        self._lock = asyncio.Lock()
        self.listed: Listed = {}
        self._loading: str | None = None  # The adapter that it is being told to load.
        self._listed_at_s: dict[str, float] = {}  # When each of its paths first was.
        self._given_up_version = 0  # Of the last trial here that failed.
        self._is_in_doubt = False
        self._tried: object = self._wanted  # When all orders were last tried.
        # Not checked again while the engine is up, since SGLang evicts and reloads by itself.
        self._done: set[AdapterOrder] = set()
        self._failures: dict[AdapterOrder, _Failure] = {}

    @property
    def is_due(self) -> bool:
        is_behind = self._tried != self._wanted or any(map(self._may_retry, self._failures))
        return is_behind and not self._lock.locked()

    @property
    def untried(self) -> set[AdapterOrder]:
        return self._orders() - self._done - self._failures.keys()

    @property
    def versions(self) -> dict[str, int | None]:
        """Of the adapters that the engine has and is to keep. None for those yet to come."""
        found: dict[str, int | None] = {name: version_in(at) for name, at in self.listed.items()}
        for order in self._orders():
            if order.path:
                found.setdefault(order.name, None)
            else:
                found.pop(order.name, None)
        return found if self._loading is None else found | {self._loading: None}

    @property
    def withheld(self) -> frozenset[str]:
        """Under these names the engine would answer with other weights than were ordered."""
        ahead = filter(self._is_ahead, self.listed)
        return frozenset((*ahead, *(order.name for order in self._failures)))

    def has_done(self, order: AdapterOrder) -> bool:
        return order in self._done and not self._is_ahead(order.name)

    def failure(self, order: AdapterOrder) -> str | None:
        if failure := self._failures.get(order):
            return failure.reason
        return _AHEAD if self._is_ahead(order.name) else None

    def doubt(self) -> None:
        """The engine may have lost its adapters. Its next list will tell."""
        self._is_in_doubt = True

    def on_listed(self, listed: Listed) -> None:
        self.listed, now_s = listed, time.monotonic()
        self._listed_at_s = {path: self._listed_at_s.get(path, now_s) for path in listed.values()}
        if self._is_in_doubt:
            self._is_in_doubt, self._tried = False, None
            self._done = {order for order in self._orders() if _has(listed, order)}
            # A restart may have cured a refusal. What stalled or crashed it keeps its pause.
            self._failures = {
                order: replace(one, retry_at_s=0) if one.was_answered else one
                for order, one in self._failures.items()
                if order not in self._done
            }

    def stop_waiting(self) -> None:
        """Withhold what the engine has yet to load, so that it can serve its other models."""
        for order in self.untried:
            self._on_failure(order, AdapterRefused("it is taking long to load its adapters"))
        self._publish()

    async def catch_up(self) -> None:
        """Carry out the table's orders."""
        async with self._lock:
            await self._try_orders()
            while self._tried != self._wanted:
                await self._try_orders()

    async def adopt(self, order: AdapterOrder) -> None:
        """Put an order into the table only if this engine carries it out, or raise."""
        try:
            async with self._lock:
                await self._carry_out(order, None)
                self.table.merge([order])
                self._publish()
        except AdapterRefused:
            self._given_up_version = order.version
            self._publish()
            self.doubt()  # SGLang may have lost the adapter's earlier weights.
            with suppress(AdapterRefused, OSError):
                await self._read()
                await self.catch_up()
            raise

    async def _try_orders(self) -> None:
        self._tried, orders = self._wanted, self._orders()
        self._done &= orders
        # An engine that has failed an earlier order has the wrong weights until it obeys this one.
        failed = {order.name: one for order, one in self._failures.items()}
        self._failures = {
            order: self._failures.get(order) or replace(failed[order.name], pause_s=0, retry_at_s=0)
            for order in orders - self._done
            if order.name in failed
        }
        listed = None
        for order in sorted(orders - self._done, key=_unloads_first):
            if self._may_retry(order):
                try:
                    listed = await self._carry_out(order, listed)
                except AdapterRefused as reason:
                    self._on_failure(order, reason)
                    listed = None
                else:
                    self._done.add(order)
                    self._failures.pop(order, None)
                self._publish()
        if orders or failed:  # The table may have caught up with the engine.
            self._publish()

    @property
    def _wanted(self) -> tuple[bytes, list[str]]:
        """It changes with the orders that apply. An engine's model may be learned late."""
        return self.table.digest, self._engine.models[:1]

    def _orders(self) -> set[AdapterOrder]:
        return {order for order in self.table if order.model in self._engine.models[:1]}

    def _is_ahead(self, name: str) -> bool:
        """Its trial of an order ended after the router had given up, or had died."""
        order = self.table.get(next(iter(self._engine.models), ""), name)
        if order is None or version_in(path := self.listed.get(name, "")) <= order.version:
            return False
        is_overdue = time.monotonic() >= self._listed_at_s[path] + ORDER_DELAY_S
        return is_overdue or version_in(path) == self._given_up_version

    def _may_retry(self, order: AdapterOrder) -> bool:
        return order not in self._failures or time.monotonic() >= self._failures[order].retry_at_s

    async def _carry_out(self, order: AdapterOrder, listed: Listed | None) -> Listed:
        """Return the engine's list afterwards."""
        refusal = "it does not list the result"
        try:
            if _has(listed := await self._read() if listed is None else listed, order):
                return listed
            self._loading = order.name if order.path else None
            self._publish()
            try:
                await self._send(order, listed.get(order.name))
            except AdapterRefused as reason:  # Perhaps because another router was quicker.
                refusal = str(reason)
            if _has(listed := await self._read(), order):
                return listed
        except OSError as error:
            raise AdapterUnanswered(str(error) or "it did not answer in time") from None
        finally:
            self._loading = None
        raise AdapterRefused(refusal[:MAX_DETAIL_CHARS])

    def _on_failure(self, order: AdapterOrder, reason: AdapterRefused) -> None:
        before_s = self._failures[order].pause_s if order in self._failures else 0
        pause_s = min(2 * before_s, _MAX_RETRY_S) or FIRST_RETRY_S
        is_answer = not isinstance(reason, AdapterUnanswered)
        self._failures[order] = _Failure(
            str(reason), pause_s, time.monotonic() + pause_s, is_answer
        )
        if not before_s:
            verb = "load" if order.path else "unload"
            self._engine.on_fault(self._engine, f"cannot {verb} adapter {order.name!r}: {reason}")


def _has(listed: Listed, order: AdapterOrder) -> bool:
    """A later version comes from an order that this router has yet to hear of."""
    if order.name not in listed:
        return not order.path
    return version_in(listed[order.name]) >= order.version


def _unloads_first(order: AdapterOrder) -> tuple[bool, AdapterOrder]:
    """They make room."""
    return bool(order.path), order
