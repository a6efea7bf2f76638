"""POST /control/adapters, which loads or unloads a LoRA adapter on every engine of a model.

One engine tries a load first, so that a wrong path changes nothing. The order then goes into the
table that the engines' cores hold, from which other routers and later engines get it.
"""

import asyncio
import posixpath
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from kvferry.protocol.adapters import MAX_LOADED, MAX_ORDER_BYTES, AdapterTable
from kvferry.protocol.messages import AdapterOrder
from kvferry.router.api.errors import ApiError, no_engine
from kvferry.router.health.adapters import AdapterRefused, AdapterUnanswered
from kvferry.router.health.engine import Engine
from kvferry.router.health.monitor import EngineMonitor

ADAPTERS_PATH = "/control/adapters"

_MAX_TRIALS = 2  # One engine's trouble does not stop an order, and a bad one is not tried on all.
_REFRESH_S = 2.0  # Enough to read an engine's list. A listing does not wait for a load.


class AdapterChange(msgspec.Struct, forbid_unknown_fields=True):
    """The route's body. Without a name it changes nothing."""

    name: str | None = None
    path: str | None = None
    unload: bool = False
    model: str | None = None  # The base model, if the fleet has several.


async def control_adapters(monitors: Mapping[Engine, EngineMonitor], body: bytes) -> dict[str, Any]:
    """Return the order that was given, or else all, once the ready engines have tried it."""
    change = _parse(body)
    listed = [monitor for engine, monitor in monitors.items() if engine.listed]
    if not listed:
        raise no_engine()
    if change.name is None:
        await _refresh(listed)
        table = listed[0].adapters.table
        return {"adapters": [_report(order, listed) for order in table if order.path]}
    # A hang-up must not leave one engine with an order that is in no table.
    order = await asyncio.shield(_give(change, change.name, listed))
    is_held = any(core.holds_adapters for monitor in listed for core in monitor.cores)
    return {"adapters": [_report(order, listed)], "holds_orders": is_held}


def _parse(body: bytes) -> AdapterChange:
    try:
        change = msgspec.json.decode(body, type=AdapterChange)
    except (ValueError, RecursionError) as error:
        raise _invalid(f"The request is not valid: {error}.") from None
    if change == AdapterChange():
        return change
    if not (change.name and change.name.isprintable()):
        raise _invalid("The adapter needs a name of printable characters.")
    if change.unload == (change.path is not None):
        raise _invalid("Give either `path` or `unload`.")
    if change.path is not None:
        change.path = posixpath.normpath(change.path)
        if not (change.path.startswith("/") and change.path.strip("/") and "\0" not in change.path):
            raise _invalid("The path must be that of a directory, and absolute.")
    return change


async def _give(change: AdapterChange, name: str, monitors: list[EngineMonitor]) -> AdapterOrder:
    table, model = monitors[0].adapters.table, _base_model(change, name, monitors)
    await _share(monitors)  # Another router's clock may be ahead, and its order must not win.
    known = table.get(model, name)
    version = max(known.version + 1 if known else 0, time.time_ns() // 1_000_000)
    order = AdapterOrder(version, model, name, change.path or "")
    if len(msgspec.msgpack.encode(order)) > MAX_ORDER_BYTES:
        raise _invalid("The adapter's name and path are too long.")
    if order.path:
        _check_room(table, known)
        _check_name(order, monitors)
        await _try_first(order, _ready(model, monitors))
    elif known or any(name in one.adapters.listed for one in _of_model(model, monitors)):
        table.merge([order])
    else:
        raise ApiError(404, "unknown_adapter", "No engine has an adapter of this name.")
    await _share(monitors)
    await asyncio.gather(*(one.adapters.catch_up() for one in _ready(model, monitors)))
    return order


def _base_model(change: AdapterChange, name: str, monitors: list[EngineMonitor]) -> str:
    """An engine lists its base model first, and then its aliases and adapters."""
    lists = [one.engine.models for one in monitors if one.engine.models]
    if not lists:
        raise _invalid("The router knows no engine's models. Is one ready, and --engine-key right?")
    if any(models[0] == name for models in lists):
        raise _invalid("That is the name of a base model.")
    bases = {models[0] for models in lists if change.model in (None, *models)}
    if len(bases) != 1:
        served = ", ".join(sorted({models[0] for models in lists}))
        raise _invalid(f"Name the adapter's base model with --model, as one of: {served}.")
    return bases.pop()


def _of_model(model: str, monitors: list[EngineMonitor]) -> list[EngineMonitor]:
    return [one for one in monitors if model in one.engine.models[:1]]


def _ready(model: str, monitors: list[EngineMonitor]) -> list[EngineMonitor]:
    return [one for one in _of_model(model, monitors) if one.engine.state == "ready"]


def _check_room(table: AdapterTable, known: AdapterOrder | None) -> None:
    if sum(bool(one.path) for one in table if one != known) >= MAX_LOADED:
        raise _invalid(f"{MAX_LOADED} adapters are loaded, which is the limit. Unload one first.")


def _check_name(order: AdapterOrder, monitors: list[EngineMonitor]) -> None:
    """Requests under a shared name would be spread over both models."""
    for models in (one.engine.models for one in monitors):
        if order.name in models and models[0] != order.model:
            raise _invalid(f"The engines of {models[0]} already serve a model of this name.")


async def _try_first(order: AdapterOrder, ready: list[EngineMonitor]) -> None:
    if not ready:
        raise no_engine()
    reasons = []
    for monitor in ready[:_MAX_TRIALS]:
        try:
            return await monitor.adapters.adopt(order)
        except AdapterUnanswered as reason:  # It could stall or crash the next one too.
            message = (
                f"The order is not given, because {monitor.engine} failed while trying it: "
                f"{reason}. That engine may still load it, so load or unload the adapter again."
            )
            raise ApiError(504, "adapter_unanswered", message) from None
        except AdapterRefused as reason:
            reasons.append(f"{monitor.engine} says: {reason}")
    raise ApiError(400, "adapter_refused", f"Nothing has changed, because {reasons[0]}")


async def _share(monitors: list[EngineMonitor]) -> None:
    await asyncio.gather(*(core.deliver() for monitor in monitors for core in monitor.cores))


async def _refresh(monitors: list[EngineMonitor]) -> None:
    """Behind a load balancer, the last order may have gone to another router a moment ago."""
    await _share(monitors)
    behind = [one for one in monitors if one.engine.state == "ready" and one.adapters.untried]
    catching_up = asyncio.gather(*(one.adapters.catch_up() for one in behind))
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.shield(catching_up), _REFRESH_S)


def _report(order: AdapterOrder, monitors: list[EngineMonitor]) -> dict[str, Any]:
    def entry(monitor: EngineMonitor) -> dict[str, Any]:
        engine, error = monitor.engine, monitor.adapters.failure(order)
        is_done = engine.state == "ready" and monitor.adapters.has_done(order)
        state = "done" if is_done else "failed" if error else "pending"
        return {"url": engine.url, "role": engine.role, "state": state, "error": error}

    unknown = [one for one in monitors if not one.engine.models]
    engines = [entry(one) for one in (*_of_model(order.model, monitors), *unknown)]
    return {"name": order.name, "model": order.model, "path": order.path, "engines": engines}


def _invalid(message: str) -> ApiError:
    return ApiError(400, "invalid_order", message)
