"""A worker's process: the router's application, on the connections that it is passed."""

import asyncio
import logging
import os
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import uvloop
from aiohttp import web
from aiohttp.typedefs import Handler

from kvferry.router import server
from kvferry.router.app import OwnRoute, Router
from kvferry.router.fleet import Fleet
from kvferry.router.limits import Hold, Slot
from kvferry.router.telemetry.request_log import MAX_TEXT_CHARS, RequestRecord
from kvferry.router.tenants import Tenant
from kvferry.router.workers import messages
from kvferry.router.workers.budget import SharedRetryBudget
from kvferry.router.workers.channel import Channel
from kvferry.router.workers.fleet import Link, WorkerFleet
from kvferry.utils.memfd import memfd_create


def main(channel: int, connections: int, budget: int) -> None:
    """The arguments are descriptors."""
    setup = msgspec.msgpack.decode(os.pread(0, os.fstat(0).st_size, 0), type=messages.Setup)

    async def run() -> None:
        worker = _Worker(setup, budget)
        await worker.run(socket.socket(fileno=channel), socket.socket(fileno=connections))

    uvloop.run(run())


class _Hold:
    """A `Hold` on the main process's budget."""

    def __init__(self, link: Link) -> None:
        self.size, self._link, self._id = 0, link, next(link.ids)

    async def grow(self, size: int) -> None:
        await self._link.call(messages.Grow(self._id, size))
        self.size = size

    def resize(self, size: int) -> None:
        self.size = size
        self._link.send(messages.Resize(self._id, size))

    def close(self) -> None:
        self._link.send(messages.End(self._id))


class _Slot(_Hold):
    """A `Slot` at the main process's gate."""

    def __init__(self, link: Link, record: RequestRecord) -> None:
        super().__init__(link)
        self._route, self._request_id = record.route, _sendable(record.request_id)

    async def admit(self, tenant: Tenant, size: int) -> None:
        number = self._link.tenants[tenant]
        await self._link.call(messages.Enter(self._id, self._route, number, size, self._request_id))
        self.size = size

    def leave(self, record: RequestRecord) -> None:
        for name in ("request_id", "traceparent", "model"):  # These are the client's own.
            setattr(record, name, _sendable(getattr(record, name)))
        self._link.send(messages.Leave(self._id, record))


def _sendable(text: str | None) -> str | None:
    return text and messages.encodable(text[:MAX_TEXT_CHARS])


class _WorkerRouter(Router):
    def __init__(self, link: Link, fleet: WorkerFleet) -> None:
        self._link, self._fleet = link, fleet
        super().__init__(fleet.pool, fleet.cancel, fleet.settings, probing=fleet.probing)
        link.tenants = {tenant: number for number, tenant in enumerate(self.keys.tenants)}
        link.mirror.probers = self._engine_backends

    async def answer(
        self, route: OwnRoute, body: bytes = b"", signed_s: float | None = None
    ) -> bytes:
        call = messages.AskOwnRoute(next(self._link.ids), route, body, signed_s)
        answer = await self._link.call(call)
        assert isinstance(answer, messages.Granted)
        return answer.body

    def _new_fleet(self, *_: object) -> Fleet:
        return self._fleet

    def _new_slot(self, record: RequestRecord) -> Slot:
        return _Slot(self._link, record)

    def _new_hold(self) -> Hold:
        return _Hold(self._link)


class _LogForwarder(logging.Handler):
    """Only the main process writes the log, so that no line is torn."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel, self._loop = channel, asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        message = messages.Log(record.name, record.levelno, messages.encodable(self.format(record)))
        if threading.current_thread() is threading.main_thread():
            self._channel.send(message)
        else:
            self._loop.call_soon_threadsafe(self._channel.send, message)


class _Worker:
    def __init__(self, setup: messages.Setup, budget: int) -> None:
        self._setup, self._loop = setup, asyncio.get_running_loop()
        self._stop, self._closed = asyncio.Event(), asyncio.Event()
        self._taken = self._flush = 0
        self._link = link = Link(lambda message: self._channel.send(message))
        self._fleet = fleet = WorkerFleet(link, setup.settings, setup.probing)
        self._budget = fleet.scheduler.retry_budget = SharedRetryBudget(budget, time.monotonic())
        router = _WorkerRouter(link, fleet)
        fleet.pool.awaits_generating_engines = setup.awaits_generating_engines
        router.app.middlewares.append(self._wait_for_channel)
        self._clients = clients = server.Clients(router, setup.tls and _load_tls(*setup.tls))
        answers = (messages.Granted, messages.Refused, messages.Holders, messages.Planned)
        handlers: dict[type[messages.Message], Callable[[Any], None]] = {
            **dict.fromkeys(answers, link.on_answer),
            messages.Waited: fleet.admission.on_waited,
            messages.EngineState: link.mirror.on_state,
            messages.Loads: link.mirror.on_loads,
            messages.EngineLeft: link.mirror.on_left,
            messages.AvoidPair: fleet.on_avoid_pair,
            messages.Crowded: lambda one: clients.set_crowded(one.is_crowded),
            messages.CloseIdle: lambda _: clients.close_idle(),
            messages.Flush: self._on_flush,
            messages.Stop: self._on_stop,
        }
        self._channel = Channel(handlers, lambda one: handlers[type(one)](one), self._on_closed)

    async def run(self, channel: socket.socket, connections: socket.socket) -> None:
        async with self._clients.served():
            await self._channel.connect(channel)
            forwarder = _LogForwarder(self._channel)
            logging.basicConfig(
                level=self._setup.log_level, format="%(message)s", handlers=[forwarder]
            )
            server.calm_garbage_collector()
            connections.setblocking(False)
            self._loop.add_reader(connections, self._take_connections, connections)
            ticking = asyncio.create_task(self._keep_ticking())
            await self._stop.wait()
            self._loop.remove_reader(connections)
        ticking.cancel()
        self._channel.close()
        await self._closed.wait()

    @web.middleware
    async def _wait_for_channel(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """A request with a wrong key awaits no answer, so such reports could pile up for ever."""
        await self._channel.has_room.wait()
        return await handler(request)

    def _take_connections(self, connections: socket.socket) -> None:
        """All that wait, since a busy worker's turns of the event loop are long."""
        with suppress(BlockingIOError, ConnectionError):
            while (received := socket.recv_fds(connections, 1, 1))[0]:
                self._taken += 1  # Also one that the kernel has closed, for lack of descriptors.
                for descriptor in received[1]:
                    self._clients.take(socket.socket(fileno=descriptor))

    async def _keep_ticking(self) -> None:
        while True:
            self._tick()
            self._budget.deposit()
            await asyncio.sleep(messages.TICK_S)

    def _tick(self) -> None:
        closed, replies = self._taken - self._clients.count(), self._link.mirror.take_replies()
        observations = self._fleet.telemetry.scaling.take_observations()
        self._channel.send(messages.Tick(closed, replies, observations, self._flush))

    def _on_flush(self, message: messages.Flush) -> None:
        self._flush = message.number
        self._tick()

    def _on_stop(self, _: messages.Stop) -> None:
        self._fleet.pool.close()
        self._stop.set()

    def _on_closed(self) -> None:
        if not self._stop.is_set():  # The main process is gone, and no request can do without it.
            os._exit(1)
        self._closed.set()


def _load_tls(certificate: bytes, key: bytes | None) -> ssl.SSLContext:
    """`ssl` loads only from a path."""
    with open(memfd_create("tls"), "wb", buffering=0) as file:
        file.write((key or b"") + b"\n" + certificate)
        return server.load_tls(Path(f"/proc/self/fd/{file.fileno()}"), None)
