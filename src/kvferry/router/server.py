"""The router's socket, and the life of the process that serves it."""

import asyncio
import resource
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from kvferry.errors import ConfigError
from kvferry.router.app import Router

_STOP_GRACE_S = 30.0
_LAST_WRITE_S = 1.0
_BACKLOG = 2048
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def listen(host: str, port: int) -> socket.socket:
    """Take the port now, so that a busy one is reported before anything slow has started."""
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        # IPv4 first: a name such as `localhost` has both kinds, and more clients try IPv4.
        family, *_, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise ConfigError(
            f"cannot listen on {host} port {port}: {reason}. Choose another --host or --port."
        ) from None


def local_url(listener: socket.socket) -> str:
    """The URL by which a client on this machine reaches `listener`."""
    host, port = listener.getsockname()[:2]
    host = _LOOPBACK_OF_WILDCARD.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@asynccontextmanager
async def serving(
    router: Router, listener: socket.socket, grace_s: float = _STOP_GRACE_S
) -> AsyncIterator[None]:
    """Serve during the block. Requests in flight at its end get `grace_s`, then an error."""
    _raise_file_limit()
    runner = web.AppRunner(
        router.app,
        access_log=None,
        handler_cancellation=True,  # A client's hang-up cancels its handler, and so its legs.
        shutdown_timeout=grace_s + _LAST_WRITE_S,
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        yield
    finally:
        deadline = asyncio.get_running_loop().call_later(grace_s, router.pool.close)
        await runner.cleanup()
        deadline.cancel()


def on_stop_signals(stop: Callable[[], object]) -> None:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As `nohup` leaves it.
        numbers.append(signal.SIGHUP)
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, stop)


def _raise_file_limit() -> None:
    # Each stream holds two sockets, and the usual soft limit is 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
