"""The operator's orders, which an engine core holds for all of its routers."""

import logging
import threading
import time
from collections.abc import Callable, Hashable

from msgspec.structs import replace

from kvferry.protocol.adapters import AdapterTable
from kvferry.protocol.messages import AdapterOrders, EngineStatus, Orders, StatusRequest

# Several probe intervals. A router whose host has vanished never closes its connection.
ROUTER_SILENCE_S = 5.0

logger = logging.getLogger(__name__)


class OrderBook:
    """The latest orders that any router has brought, and which routers still use the engine.

    The engine itself obeys no order. Any thread may call this.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._orders, self._adapters = Orders(), AdapterTable()
        self._routers: dict[Hashable, tuple[Orders | None, bool, float]] = {}  # Their last probes.

    @property
    def is_draining(self) -> bool:
        return self._orders.drain.draining

    def on_probe(self, router: Hashable, request: StatusRequest) -> None:
        with self._lock:
            self._routers[router] = request.orders, request.has_work, self._clock()
            before, self._orders = self._orders, self._orders.merge(request.orders)
            if self._orders != before:
                logger.info("this engine now holds %s", self._orders)

    def exchange_adapters(self, request: StatusRequest) -> AdapterOrders | None:
        """Take the router's orders for adapters, and return what it is to be told of ours."""
        if request.orders is None:  # An old router would be sent the whole table each time.
            return None
        with self._lock:
            self._adapters.merge(request.adapters.orders if request.adapters else ())
            return self._adapters.for_peer(request.adapters.digest if request.adapters else b"")

    def on_closed(self, router: Hashable) -> None:
        with self._lock:
            self._routers.pop(router, None)

    def add_to(self, status: EngineStatus) -> EngineStatus:
        with self._lock:
            orders, probes = self._orders, list(self._routers.values())
        old, busy, since_s = 0, 0, self._clock() - ROUTER_SILENCE_S
        for known, has_work, at_s in probes:
            if at_s < since_s:
                continue
            if known is None:
                old += 1
            elif has_work or known.drain != orders.drain:
                busy += 1
        return replace(status, orders=orders, busy_routers=busy, old_routers=old)
