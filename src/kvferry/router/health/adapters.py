"""Makes one engine have the LoRA adapters that the fleet's table lists.

Every router does so for every engine. What an engine has shows in its /v1/models, with the version,
so they need not know of each other.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from kvferry.protocol.adapters import AdapterTable, version_in
from kvferry.protocol.messages import MAX_DETAIL_CHARS, AdapterOrder
from kvferry.router.health.engine import Engine

LOAD_TIMEOUT_S = 120.0
FIRST_RETRY_S = 5.0
_MAX_RETRY_S = 300.0

Listed = Mapping[str, str]  # An engine's adapters, each with its path.


class AdapterRefused(Exception):
    """An engine did not carry out an order. The message says why."""


@dataclass(frozen=True)
class _Failure:
    reason: str
    pause_s: float
    retry_at_s: float


class AdapterLoader:
    """`read` fetches the engine's list. `send` gives it an order, and that name's path now.

    `publish` is called when `failed_names` may have changed.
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
        self._tried = self._wanted  # When all orders were last tried.
        # Not checked again while the engine is up, since SGLang evicts and reloads by itself.
        self._done: set[AdapterOrder] = set()
        self._failures: dict[AdapterOrder, _Failure] = {}

    @property
    def is_due(self) -> bool:
        is_behind = self._tried != self._wanted or any(map(self._may_retry, self._failures))
        return is_behind and not self._lock.locked()

    @property
    def failed_names(self) -> set[str]:
        """What the engine lists under these is not what was ordered."""
        return {order.name for order in self._failures}

    def has_done(self, order: AdapterOrder) -> bool:
        return order in self._done

    def failure(self, order: AdapterOrder) -> str | None:
        return failure.reason if (failure := self._failures.get(order)) else None

    async def catch_up(self, *, anew: bool = False) -> None:
        """Carry out the table's orders. `anew` is for an engine that may have lost its adapters."""
        async with self._lock:
            if anew:
                self._done.clear()
            await self._try_orders(anew)
            while self._tried != self._wanted:
                await self._try_orders(retry_now=False)

    async def adopt(self, order: AdapterOrder) -> None:
        """Put an order into the table only if this engine carries it out, or raise."""
        try:
            async with self._lock:
                await self._carry_out(order, None)
                self.table.merge([order])
        except AdapterRefused:
            await self.catch_up(anew=True)  # SGLang may have lost the adapter's earlier weights.
            raise

    async def _try_orders(self, retry_now: bool) -> None:
        wanted, orders = self._wanted, set(filter(self._applies, self.table))
        self._done &= orders
        self._failures = {order: one for order, one in self._failures.items() if order in orders}
        listed = None
        for order in sorted(orders - self._done, key=_unloads_first):
            if retry_now or self._may_retry(order):
                try:
                    listed = await self._carry_out(order, listed)
                except AdapterRefused as reason:
                    self._on_failure(order, str(reason))
                    listed = None
                else:
                    self._done.add(order)
                    self._failures.pop(order, None)
                self._publish()
        self._tried = wanted

    @property
    def _wanted(self) -> tuple[bytes, list[str]]:
        """It changes with the orders that apply. An engine's model may be learned late."""
        return self.table.digest, self._engine.models[:1]

    def _applies(self, order: AdapterOrder) -> bool:
        return order.model in self._engine.models[:1]

    def _may_retry(self, order: AdapterOrder) -> bool:
        return order not in self._failures or time.monotonic() >= self._failures[order].retry_at_s

    async def _carry_out(self, order: AdapterOrder, listed: Listed | None) -> Listed:
        """Return the engine's list afterwards."""
        refusal = "it does not list the result"
        try:
            if _has(listed := await self._read() if listed is None else listed, order):
                return listed
            try:
                await self._send(order, listed.get(order.name))
            except AdapterRefused as reason:  # Perhaps because another router was quicker.
                refusal = str(reason)
            if _has(listed := await self._read(), order):
                return listed
        except OSError as error:
            refusal = str(error) or "it did not answer in time"
        raise AdapterRefused(refusal[:MAX_DETAIL_CHARS])

    def _on_failure(self, order: AdapterOrder, reason: str) -> None:
        before = self._failures.get(order)
        pause_s = min(2 * before.pause_s, _MAX_RETRY_S) if before else FIRST_RETRY_S
        self._failures[order] = _Failure(reason, pause_s, time.monotonic() + pause_s)
        if before is None:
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
