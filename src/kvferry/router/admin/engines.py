"""POST /control/engine, which drains an engine or changes its role.

The router obeys at once, and passes the order to the engine's cores, from which the other routers
learn it. Each probe repeats it, so it also reaches a core that was down or has restarted.
"""

import asyncio
import time
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from kvferry.protocol.messages import DrainOrder, Orders, RoleOrder
from kvferry.router.api.errors import ApiError
from kvferry.router.health.core import CoreMonitor
from kvferry.router.health.engine import Engine, Role
from kvferry.router.health.monitor import EngineMonitor
from kvferry.router.scheduling.pool import Pool
from kvferry.utils.urls import base_url

PATH = "/control/engine"
LISTED = "listed"  # In place of a role: the one under which each router lists the engine.


class EngineChange(msgspec.Struct, forbid_unknown_fields=True):
    """The route's body."""

    url: str
    draining: bool | None = None
    role: Role | Literal["listed"] | None = None
    move: bool = True  # Whether a drain moves running requests to other engines, or waits for them.


async def control(
    pool: Pool, monitors: Mapping[Engine, EngineMonitor], body: bytes
) -> list[dict[str, Any]]:
    """Return the engines at the URL. Requests under way keep the engines that they have."""
    change = _parse(body)
    engines = _find(pool, change)

    def cores(engine: Engine) -> list[CoreMonitor]:
        return monitors[engine].cores if engine in monitors else []

    # Twice if a core had a higher version, from a router whose clock is ahead of ours.
    for _ in range(2):
        if (orders := _give(engines, change)) == Orders():
            break
        await asyncio.gather(*(core.deliver() for engine in engines for core in cores(engine)))
        if all(orders.merge(_part(engine.orders, change)) == orders for engine in engines):
            break
    return [
        one.status() | _reach(cores(one)) | _size(cores(one)) | _recency(one) | _warning(one)
        for one in engines
    ]


def _parse(body: bytes) -> EngineChange:
    try:
        change = msgspec.json.decode(body, type=EngineChange)
        change.url = base_url(change.url)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, "invalid_order", f"The request is not valid: {error}.") from None
    return change


def _find(pool: Pool, change: EngineChange) -> list[Engine]:
    if not (engines := [engine for engine in pool.engines if engine.url == change.url]):
        raise ApiError(404, "unknown_engine", "The router has no engine at this URL.")
    for engine in engines:
        role = change.role
        if role not in (None, LISTED, engine.role) and (engine.has_fixed_role or role == "capture"):
            message = f"This {engine.info.kind.title} engine cannot become a {role} engine: "
            raise ApiError(400, "invalid_order", message + "that is set by how it was started.")
    return engines


def _give(engines: list[Engine], change: EngineChange) -> Orders:
    """The time orders what routers were told while they could not hear of each other."""
    known = max(max(one.orders.drain.version, one.orders.role.version) for one in engines)
    version = max(known + 1, time.time_ns() // 1_000_000)
    role = "" if change.role in (None, LISTED) else str(change.role)
    drain = DrainOrder(version, bool(change.draining), change.move)
    orders = _part(Orders(drain, RoleOrder(version, role)), change)
    for engine in engines:
        engine.obey(orders)
    return orders


def _part(orders: Orders, change: EngineChange) -> Orders:
    """Those of the orders that the change is about."""
    return Orders(
        DrainOrder() if change.draining is None else orders.drain,
        RoleOrder() if change.role is None else orders.role,
    )


def _reach(cores: list[CoreMonitor]) -> dict[str, Any]:
    """One core is enough, since every router probes them all."""
    old_routers = (core.status.old_routers for core in cores if core.status and core.answers)
    return {
        "holds_orders": any(core.holds_orders for core in cores),
        "old_routers": max(old_routers, default=0),
    }


def _size(cores: list[CoreMonitor]) -> dict[str, Any]:
    """Each rank has a sender, unless the engine only consumes."""
    senders = [len(core.status.senders) for core in cores if core.status]
    return {"kv_senders": sum(senders) if cores and len(senders) == len(cores) else None}


def _recency(engine: Engine) -> dict[str, Any]:
    shared = (cache.status.sharing for cache in engine.caches if cache.can_offer)
    ages_s = (one.since_answer_s for one in shared if one and one.since_answer_s is not None)
    return {"since_answer_s": min(ages_s, default=None)}


def _warning(engine: Engine) -> dict[str, Any]:
    return {"warning": engine.info.drain_warning if engine.health.drain == "drained" else None}
