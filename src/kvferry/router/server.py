"""The router's socket, and the life of the process that serves it."""

import asyncio
import gc
import logging
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Coroutine, Sized
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Protocol

from aiohttp import web
from aiohttp.typedefs import Handler

from kvferry.errors import ConfigError
from kvferry.router import limits
from kvferry.router.api.error_handler import error_response, from_aiohttp
from kvferry.router.api.errors import ApiError, internal_error
from kvferry.router.app import Router

STOP_GRACE_S = 30.0
_LAST_WRITE_S = 1.0
_BACKLOG = 2048
_ACCEPT_PAUSE_S = 0.02
_CROWDED_SHARE = 0.75
_IDLE_S = 2.0  # While clients wait to be accepted, a connection may be idle for so long.
_STALLED_CLIENT_MS = 120_000
# An engine's reply may repeat a header, and must still fit the router's own limit on that.
_MAX_LINE_BYTES, _MAX_HEADERS = 32 << 10, 256
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}

logger = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    """Take the port now, so that a busy one is reported before anything slow has started."""
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        # IPv4 first: a name such as `localhost` has both kinds, and more clients try IPv4.
        family, *_, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise ConfigError(
            f"cannot listen on {host} port {port}: {reason}. Choose another --host or --port."
        ) from None
    # Connections inherit this. A client that stops reading would else hold its engine for ever.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_CLIENT_MS)
    return listener


def load_tls(certificate: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")  # Never ask on the terminal.
    except OSError as error:
        raise ConfigError(
            f"cannot load the TLS certificate {certificate} and its key: {error}"
        ) from None
    return context


def local_url(listener: socket.socket) -> str:
    """The URL by which a client on this machine reaches `listener`."""
    host, port = listener.getsockname()[:2]
    host = _LOOPBACK_OF_WILDCARD.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@asynccontextmanager
async def serving(
    router: Router,
    listener: socket.socket,
    grace_s: float = STOP_GRACE_S,
    tls: ssl.SSLContext | None = None,
) -> AsyncIterator[None]:
    """Serve during the block. Requests in flight at its end get `grace_s`, then an error."""
    limits.raise_file_limit()
    async with (
        Clients(router, tls).served() as clients,
        accepting(router, listener, clients, grace_s),
    ):
        yield


@asynccontextmanager
async def accepting(
    router: Router, listener: socket.socket, clients: "ClientSink", grace_s: float
) -> AsyncIterator[None]:
    """Give new connections to `clients` during the block, and while the router then drains."""
    acceptor = _Acceptor(listener, router.pool.engines, clients)
    try:
        yield
    finally:
        with suppress(TimeoutError):
            await asyncio.wait_for(router.drain(), grace_s)
        router.pool.close()
        acceptor.close()


def calm_garbage_collector() -> None:
    """Otherwise it rescans the start-up heap, which stalls streams."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def on_stop_signals(stop: Callable[[], object]) -> None:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As `nohup` leaves it.
        numbers.append(signal.SIGHUP)
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, stop)


class ClientSink(Protocol):
    """Whatever serves the connections that are accepted."""

    def count(self) -> int: ...

    def take(self, client: socket.socket) -> None: ...

    def set_crowded(self, is_crowded: bool) -> None:
        """While it is true, each connection is closed after its response."""

    def close_idle(self) -> None:
        """Called again and again while clients wait to be accepted."""


class _Acceptor:
    """Accepts clients only while descriptors are left. The others wait in the listen backlog.

    The event loop's own server would accept them all, and drop those beyond the limit unanswered.
    """

    def __init__(self, listener: socket.socket, engines: Sized, clients: ClientSink) -> None:
        self._listener, self._engines, self._clients = listener, engines, clients
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._resume()

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        if self._timer is not None:
            self._timer.cancel()

    def _resume(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        limit, connected = limits.spare_files(len(self._engines)) // 2, self._clients.count()
        try:
            while connected < limit:
                self._clients.take(self._listener.accept()[0])
                connected += 1
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            logger.debug("cannot accept a client: %s", error)
        finally:
            self._clients.set_crowded(connected > _CROWDED_SHARE * limit)
        self._loop.remove_reader(self._listener.fileno())
        self._timer = self._loop.call_later(_ACCEPT_PAUSE_S, self._resume)
        self._clients.close_idle()


class _ClientConnection(web.RequestHandler):
    """Gives JSON also for what aiohttp refuses before any handler runs."""

    __slots__ = ()

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        error = ApiError(status, "invalid_http", f"The request cannot be read: {message}")
        if status >= 500:
            super().handle_error(request, status, exc, message)  # It raises if a stream has begun.
            error = internal_error()
        response = error_response(request, error)
        response.force_close()
        return response

    def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> Coroutine[None, None, tuple[web.StreamResponse, bool]]:
        if isinstance(resp, web.HTTPClientError):  # For an Expect header that it does not know.
            resp = error_response(request, from_aiohttp(request, resp))
        return super().finish_response(request, resp, start_time)


class Clients:
    """The `ClientSink` that serves a router's application in this process."""

    def __init__(self, router: Router, tls: ssl.SSLContext | None) -> None:
        self._app, self._tls = router.app, tls
        self._loop = asyncio.get_running_loop()
        self._handshakes: set[asyncio.Task[None]] = set()
        self._is_crowded = False
        self._active: set[web.RequestHandler] = set()
        self._idle: set[web.RequestHandler] = set()  # Since the last sweep.
        self._sweep_s = 0.0
        router.app.middlewares.insert(0, self._track)
        router.app.on_response_prepare.append(self._on_response)

    @asynccontextmanager
    async def served(self) -> AsyncIterator["Clients"]:
        runner = web.AppRunner(
            self._app,
            # A client's hang-up cancels its handler, and so its requests.
            handler_cancellation=True,
            shutdown_timeout=_LAST_WRITE_S,
        )
        await runner.setup()
        try:
            assert runner.server is not None
            self._server = runner.server
            self._new_connection = partial(
                _ClientConnection,
                self._server,
                loop=self._loop,
                access_log=None,  # type: ignore[arg-type]
                max_line_size=_MAX_LINE_BYTES,
                max_field_size=_MAX_LINE_BYTES,
                max_headers=_MAX_HEADERS,
            )
            yield self
        finally:
            for task in self._handshakes:
                task.cancel()
            await runner.cleanup()

    def count(self) -> int:
        return len(self._server.connections) + len(self._handshakes)

    def take(self, client: socket.socket) -> None:
        self._handshakes.add(task := self._loop.create_task(self._connect(client)))
        task.add_done_callback(self._handshakes.discard)

    def set_crowded(self, is_crowded: bool) -> None:
        self._is_crowded = is_crowded

    def close_idle(self) -> None:
        if (now_s := self._loop.time()) >= self._sweep_s:
            for connection in self._idle:
                connection.force_close()
            self._idle = set(self._server.connections) - self._active - self._idle
            self._sweep_s = now_s + _IDLE_S

    @web.middleware
    async def _track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._idle.discard(connection := request.protocol)
        self._active.add(connection)
        try:
            return await handler(request)
        finally:
            self._active.discard(connection)

    async def _connect(self, client: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._new_connection, client, ssl=self._tls)
        except OSError:  # It has gone, or does not speak TLS.
            client.close()

    async def _on_response(self, _: web.Request, response: web.StreamResponse) -> None:
        if self._is_crowded:  # Idle connections would keep new clients out.
            response.force_close()
            response.headers["Connection"] = "close"
