"""A rank's client of bootstrap servers. No call waits for the network."""

import ipaddress
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress

from kvferry.engines.sglang.bootstrap import rooms
from kvferry.engines.sglang.bootstrap.connection import BootstrapConnection
from kvferry.engines.sglang.bootstrap.rooms import BootstrapMessage
from kvferry.errors import Failure, TransferError
from kvferry.protocol.heartbeats import join_host_port
from kvferry.protocol.messages import Refusal
from kvferry.transfer.channel import HANDSHAKE_S, Channel
from kvferry.transfer.secret import VARIABLE, Secret

MAX_SERVERS = 1024
IDLE_S = 60.0

Address = tuple[str, int]
OnFailure = Callable[[TransferError], None]


class RoomEntry:
    """One request's entry in a room. Its futures only ever succeed; errors go to `on_failure`."""

    def __init__(self, member: str, server: "_Server", on_failure: OnFailure) -> None:
        self.ticket: str | None = None  # while it has a partner
        self.lacks_draft = False  # whether that ticket's engine has no draft model
        self.cached_tokens: Future[int] = Future()  # on prefill, when decode has pages
        self.started: Future[None] = Future()  # on decode, when prefill computes
        self.on_failure = on_failure
        self._member, self._server = member, server

    def when_connected(self, call: Callable[[int], object]) -> None:
        """`call` gets the port of the prefill engine's HTTP server."""
        self._server.http_port.add_done_callback(lambda port: call(port.result()))

    def send_ready(self, cached_tokens: int) -> None:
        self._server.connection.send(rooms.Ready(self._member, cached_tokens))

    def send_started(self) -> None:
        self._end_with(rooms.Started(self._member))

    def leave(self, error: TransferError) -> None:
        self._end_with(rooms.Left(self._member, Refusal.of(error), self.ticket is not None))

    def on_message(self, message: BootstrapMessage) -> None:
        if isinstance(message, rooms.Matched):
            self.lacks_draft, self.ticket = message.lacks_draft, message.ticket
        elif isinstance(message, rooms.Ready):
            self.cached_tokens.set_result(message.cached_tokens)
        elif self._server.entries.pop(self._member, None):
            if isinstance(message, rooms.Left):
                self.on_failure(message.reason.error())
            else:
                self.started.set_result(None)

    def _end_with(self, message: BootstrapMessage) -> None:
        if self._server.entries.pop(self._member, None):
            self._server.connection.send(message)


class _Server:
    def __init__(self, key: bytes) -> None:
        self.connection = BootstrapConnection(key)
        self.entries: dict[str, RoomEntry] = {}
        self.http_port: Future[int] = Future()


class BootstrapClient:
    """One rank's connections to bootstrap servers, each opened on demand and closed when idle."""

    def __init__(
        self,
        secret: Secret,
        hosts: Sequence[str] | None = None,
        on_message: Callable[[], None] = lambda: None,
    ) -> None:
        self._secret, self._hosts, self._on_message = secret, hosts, on_message
        self._lock = threading.Lock()
        self._servers: dict[Address, _Server] = {}

    def __len__(self) -> int:
        with self._lock:
            return sum(len(server.entries) for server in self._servers.values())

    def enter(self, address: Address, message: rooms.Enter, on_failure: OnFailure) -> RoomEntry:
        """Raises TransferError if the address is invalid or not allowed."""
        with self._lock:
            server = self._servers.get(address) or self._open(address)
            entry = server.entries[message.member] = RoomEntry(message.member, server, on_failure)
            server.connection.send(message)
        return entry

    def close(self) -> None:
        with self._lock:
            for server in self._servers.values():
                server.connection.close()

    def _open(self, address: Address) -> _Server:
        host, port = address
        if not isinstance(host, str) or not isinstance(port, int) or not 0 < port < 1 << 16:
            raise TransferError(Failure.UNREACHABLE, f"{address!r:.300} is not a host and port")
        if not self._secret.permits(host):
            detail = f"connecting to {host!r:.300} needs a secret: set {VARIABLE}"
            raise TransferError(Failure.UNAUTHORIZED, detail)
        if self._hosts is not None and not any(_is_among(host, one) for one in self._hosts):
            raise TransferError(Failure.UNAUTHORIZED, f"{host!r:.300} is not in prefill_hosts")
        if len(self._servers) >= MAX_SERVERS:
            raise TransferError(Failure.BUSY, f"{MAX_SERVERS} bootstrap servers are in use already")
        server = _Server(self._secret.key)
        threading.Thread(
            target=self._run, args=(address, server), name="kvferry-bootstrap-in", daemon=True
        ).start()
        self._servers[address] = server
        return server

    def _run(self, address: Address, server: _Server) -> None:
        where = f"the prefill engine's bootstrap server at {join_host_port(*address)!r:.300}"
        error = TransferError(Failure.OTHER, f"the connection to {where} failed")
        try:
            self._listen(address, server)
        except TransferError as refusal:
            error = TransferError(refusal.code, f"{where}: {refusal.detail}")
        except (OSError, ValueError) as cause:
            code = Failure.INTERRUPTED if server.http_port.done() else Failure.UNREACHABLE
            error = TransferError(code, f"{where}: {cause}")
        finally:
            with self._lock:
                self._forget(address, server)
            server.connection.close()
            for member in list(server.entries):
                if entry := server.entries.pop(member, None):
                    entry.on_failure(error)

    def _listen(self, address: Address, server: _Server) -> None:
        def close_if_idle() -> None:
            with self._lock:
                if not server.entries:
                    self._forget(address, server)
                    server.connection.close()

        with closing(Channel(socket.create_connection(address, HANDSHAKE_S))) as channel:
            server.connection.connect(channel)
            channel.wake_every(IDLE_S)
            for message in server.connection.messages(close_if_idle):
                if isinstance(message, rooms.Greeting):
                    server.http_port.set_result(message.http_port)
                elif entry := server.entries.get(message.member):
                    entry.on_message(message)
                    self._on_message()

    def _forget(self, address: Address, server: _Server) -> None:
        if self._servers.get(address) is server:
            del self._servers[address]


def _is_among(host: str, name_or_network: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(name_or_network, strict=False)
    return host == name_or_network
