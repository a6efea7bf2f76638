"""The limits by which the router protects itself: on requests, body bytes and descriptors."""

import asyncio
import math
import resource
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

from aiohttp import web

from kvferry.router.api.errors import ApiError, overloaded
from kvferry.router.api.large_body import LARGE_BYTES
from kvferry.router.fleet import Fleet
from kvferry.router.telemetry.request_log import RequestRecord
from kvferry.router.tenants import Tenant

_BODY_TIMEOUT_S = 120.0
_BODIES_FULL = "The router holds too many request bodies."
_LARGE_SHARE = 0.75  # Of the buffered bytes. The rest is kept for ordinary requests.
_OVERDRAFT = 1.05  # A request that made way frees its bytes a moment later, and maybe fewer.
_OWN_FILES, _FILES_PER_ENGINE = 48, 3  # Logs and listeners; probes and status ports.


def spare_files(engines: int) -> int:
    """The descriptors that are left for requests. Each needs one, and up to two to engines."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(limit - _OWN_FILES - _FILES_PER_ENGINE * engines, limit // 4)


def raise_file_limit() -> None:
    # The usual soft limit is 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class BodyBudget:
    """The bytes of all request bodies. Each is kept until its request ends, for retries."""

    def __init__(self, limit_bytes: int, wait_s: float) -> None:
        self.limit_bytes, self.wait_s = limit_bytes, wait_s
        self.used_bytes = self.large_bytes = 0
        self.freed, self.line = asyncio.Event(), asyncio.Lock()

    def fits_large(self, size: int) -> bool:
        fits_share = self.large_bytes + size <= _LARGE_SHARE * self.limit_bytes
        return not self.large_bytes or (fits_share and self.used_bytes + size <= self.limit_bytes)


class Hold(Protocol):
    """The bytes that one request's body has of the budget."""

    size: int

    async def grow(self, size: int) -> None:
        """Raises ApiError if the budget has no room."""

    def resize(self, size: int) -> None: ...

    def close(self) -> None: ...


class Slot(Hold, Protocol):
    """All that one client request has of the limits, from its arrival until it leaves."""

    async def admit(self, tenant: Tenant, size: int) -> None:
        """Raises ApiError if the request, or so many bytes of its body, would be too much."""

    def leave(self, record: RequestRecord) -> None:
        """Give everything back, and count and log the request."""


class BodyHold:
    """A large body waits its turn unread, which slows its client down.

    An ordinary one that does not fit is refused, unless another can be refused in its place.
    """

    def __init__(self, budget: BodyBudget) -> None:
        self.size, self._budget, self._share = 0, budget, 1.0
        self._make_way: Callable[[], bool] = lambda: True

    async def grow(self, size: int) -> None:
        if size <= LARGE_BYTES:
            self.grow_at_once(size)
            return
        budget = self._budget
        try:
            async with asyncio.timeout(budget.wait_s), budget.line:
                while not budget.fits_large(size):
                    budget.freed.clear()
                    await budget.freed.wait()
        except TimeoutError:
            raise overloaded(_BODIES_FULL) from None
        self.resize(size)

    def grow_at_once(self, size: int) -> None:
        """For an ordinary body."""
        used_bytes, limit = self._budget.used_bytes - self.size + size, self._budget.limit_bytes
        fits = used_bytes <= self._share * limit or not size
        if not (fits or (used_bytes <= _OVERDRAFT * limit and self._make_way())):
            raise overloaded(_BODIES_FULL)
        self.resize(size)

    def resize(self, size: int) -> None:
        budget, before, self.size = self._budget, self.size, size
        budget.used_bytes += size - before
        budget.large_bytes += size * (size > LARGE_BYTES) - before * (before > LARGE_BYTES)
        if size < before:
            budget.freed.set()

    def close(self) -> None:
        self.resize(0)


class Gate:
    """The limits that every client request passes. `check_accepting` may raise ApiError."""

    def __init__(self, fleet: Fleet, check_accepting: Callable[[], None]) -> None:
        self.fleet, self.check_accepting = fleet, check_accepting
        self.bodies = BodyBudget(fleet.settings.max_buffered_bytes, fleet.settings.queue_timeout_s)
        self.emptied = asyncio.Event()  # Set whenever the last request in flight leaves.


class GateSlot(BodyHold):
    """A `Slot` at a gate in this process."""

    def __init__(self, gate: Gate) -> None:
        super().__init__(gate.bodies)
        self._gate, self._telemetry = gate, gate.fleet.telemetry
        self._telemetry.totals["requests"] += 1
        self._telemetry.in_flight += 1

    async def admit(self, tenant: Tenant, size: int) -> None:
        self.check_room(tenant)
        await self.grow(size)

    def check_room(self, tenant: Tenant) -> None:
        self._gate.check_accepting()
        fleet = self._gate.fleet
        self._make_way = partial(fleet.admission.make_way_for, tenant)
        self._share = fleet.admission.share(tenant)
        limit = min(fleet.settings.max_in_flight, spare_files(len(fleet.pool.engines)) // 3)
        if self._telemetry.in_flight > math.ceil(self._share * limit) and not self._make_way():
            raise overloaded(f"{limit} requests are in flight.")

    def leave(self, record: RequestRecord) -> None:
        self.resize(0)
        self._telemetry.in_flight -= 1
        self._telemetry.on_request(record)
        if not self._telemetry.in_flight:
            self._gate.emptied.set()


def expected_bytes(request: web.Request) -> int:
    """What can be held for a body before it is read."""
    declared = request.content_length or 0
    is_known = declared <= request.client_max_size and "Content-Encoding" not in request.headers
    return declared if is_known else 0


async def read_body(request: web.Request, hold: Hold) -> bytearray:
    """Read a request's body within the budget."""
    _check_size(request, request.content_length or 0)
    data = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S) as timeout:
            while chunk := await request.content.readany():
                data += chunk
                if len(data) > hold.size:  # It is chunked or compressed.
                    await _grow_unknown(request, hold, len(data), timeout)
    except TimeoutError:
        raise ApiError(408, "body_timeout", "The request body did not arrive in time.") from None
    except (web.RequestPayloadError, ConnectionError):
        raise ApiError(400, "invalid_body", "The request body could not be read.") from None
    if len(data) < hold.size:
        hold.resize(len(data))
    return data


async def _grow_unknown(
    request: web.Request, hold: Hold, size: int, timeout: asyncio.Timeout
) -> None:
    _check_size(request, size)
    if size <= LARGE_BYTES:
        await hold.grow(size)
        return
    # Room for the largest body, since two that each wait for more could wait for each other.
    timeout.reschedule(None)
    await hold.grow(request.client_max_size)
    timeout.reschedule(asyncio.get_running_loop().time() + _BODY_TIMEOUT_S)


def _check_size(request: web.Request, size: int) -> None:
    if size > (limit_bytes := request.client_max_size):
        raise ApiError(413, "body_too_large", f"The request body is over {limit_bytes} bytes.")
