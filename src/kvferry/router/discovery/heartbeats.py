"""The ZeroMQ socket at which engines announce themselves."""

import asyncio
import logging
import math
import socket
import time
from contextlib import suppress

import zmq
import zmq.asyncio

from kvferry.errors import ConfigError
from kvferry.protocol.heartbeats import MAX_MESSAGE_BYTES, InvalidHeartbeat, join_host_port
from kvferry.router.discovery.roster import LIFETIME_S, Roster
from kvferry.router.health.engine import Role
from kvferry.router.scheduling.pool import Pool
from kvferry.transfer.secret import VARIABLE, Secret, load_secret

_TICK_S = 0.25
_AT_ONCE = 8
# A busy loop has few turns a second, and must still hear every engine before its time is up.
_TURNS_FOR_ALL = 8
_GATHER_S = 0.01  # Waking for each heartbeat of a large fleet costs more than reading it.
_COMPLAIN_EVERY_S = 60.0
_OPTIONS = {
    zmq.LINGER: 0,
    zmq.MAXMSGSIZE: MAX_MESSAGE_BYTES,  # ZeroMQ hangs up on a longer frame before it stores it.
    zmq.RCVHWM: 16,
    zmq.SNDHWM: 4,
    zmq.BACKLOG: 1024,
    # Else the connection of a host that vanished would stay for ever.
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 60,
}

logger = logging.getLogger(__name__)


class Heartbeats:
    """Lists the engines that send heartbeats. It holds its port until it is cancelled or closed."""

    def __init__(
        self,
        host: str,
        port: int,
        secret: str | bytes | None = None,
        allow_unsigned: bool = False,
        lifetime_s: float = LIFETIME_S,
    ) -> None:
        loaded = load_secret(secret)
        self._roster = Roster(loaded, allow_unsigned, lifetime_s)
        self._socket = _bind(host, port, loaded)
        self._at_once: zmq.Socket[bytes] = zmq.Socket.shadow(self._socket.underlying)
        self.port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._complained_at_s: dict[str, float] = {}  # by reason, of which there are few

    async def __call__(self, pool: Pool) -> None:
        declared: dict[str, Role] = {}
        try:
            while True:
                await self._listen(_TICK_S, max(_AT_ONCE, len(declared) // _TURNS_FOR_ALL))
                self._roster.tick(time.monotonic())
                if (members := self._roster.members()) != declared:
                    pool.sync("heartbeats", members)
                    declared = members
        finally:
            self.close()

    def close(self) -> None:
        self._socket.close()
        self._socket.context.term()

    async def _listen(self, period_s: float, at_once: int) -> None:
        until_s = time.monotonic() + period_s
        while (left_s := until_s - time.monotonic()) > 0:
            if await self._socket.poll(math.ceil(left_s * 1000)):
                # Few at a time, since a busy socket never yields and requests share this loop.
                with suppress(zmq.Again):
                    for _ in range(at_once):
                        await self._take_message()
                    await asyncio.sleep(0)
                    continue
                await asyncio.sleep(_GATHER_S)

    async def _take_message(self) -> None:
        sender = self._at_once.recv(zmq.DONTWAIT)
        frame = self._at_once.recv(copy=False)  # The frames of a message arrive together.
        try:
            if frame.more:
                await self._skip_rest()
                raise InvalidHeartbeat("it has several frames")
            reply = self._roster.hear(frame.bytes, time.monotonic())
        except InvalidHeartbeat as refusal:
            self._complain(str(refusal), frame)
        else:
            if reply is not None:  # A ROUTER socket drops what it cannot send; it never waits.
                self._at_once.send_multipart([sender, reply])

    async def _skip_rest(self) -> None:
        while self._at_once.recv(copy=False).more:
            await asyncio.sleep(0)

    def _complain(self, reason: str, frame: zmq.Frame) -> None:
        now_s = time.monotonic()
        if now_s - self._complained_at_s.get(reason, -math.inf) >= _COMPLAIN_EVERY_S:
            self._complained_at_s[reason] = now_s
            logger.warning("ignoring a heartbeat from %s: %s", _peer_of(frame), reason)


def _peer_of(frame: zmq.Frame) -> str:
    try:
        return ascii(frame.get("Peer-Address"))[:64]
    except (zmq.ZMQError, ValueError):
        return "an unknown address"


def _bind(host: str, port: int, secret: Secret) -> zmq.asyncio.Socket:
    failure = f"cannot listen for heartbeats on {host} port {port}"
    if not 0 <= port <= 65535:
        raise ConfigError(f"{failure}: a port is from 0 to 65535")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"{failure}: {getattr(error, 'strerror', error)}") from None
    # IPv4 first, because that is how engines dial a name.
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not secret.permits(str(address[0])):
        raise ConfigError(f"{failure}: an address beyond loopback needs {VARIABLE}")
    router = zmq.asyncio.Context().socket(zmq.ROUTER)
    try:
        for option, value in (_OPTIONS | {zmq.IPV6: family == socket.AF_INET6}).items():
            router.setsockopt(option, value)
        router.bind(f"tcp://{join_host_port(str(address[0]), port)}")
    except zmq.ZMQError as error:
        router.context.destroy()
        raise ConfigError(f"{failure}: {zmq.strerror(error.errno or 0)}") from None
    return router
