"""Sends notices to senders in the background. If one is lost, the offer's lease expires.

A router may have notices for thousands of ranks, so one thread serves them all, with a bounded
number of connections. A sender that is dead or frozen holds up only its own notices. The thread
exits once it has been idle for a while.
"""

import asyncio
import ipaddress
import logging
import os
import socket
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from kvferry.errors import Failure, TransferError
from kvferry.protocol import frames, handshake
from kvferry.protocol.messages import Cancel, Challenge, Message, Notice, Welcome, expected
from kvferry.protocol.tickets import Endpoint
from kvferry.transfer import channel, peer_workers
from kvferry.transfer.driver import join
from kvferry.transfer.lifetime import Closable
from kvferry.transfer.secret import VARIABLE, Secret, load_secret

logger = logging.getLogger(__name__)

MAX_DIALS = 256  # at a time
MAX_REDIALS = 32  # beside those, to senders that did not answer the last one
MAX_KEPT = 256  # open connections that wait for more notices
MAX_SENDERS = 1 << 16
_RESOLVER_THREADS = 4  # only for senders that have a host name
_CLOSING_S = 2.0


@dataclass(eq=False)
class _Peer:
    backlog: list[Notice] = field(default_factory=list)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    is_silent: bool = False


class NoticeSender:
    """Sends notices over connections of its own, so that they never wait behind a pull."""

    def __init__(self, secret: Secret) -> None:
        self._secret, self._lock = secret, threading.Lock()
        self._peers: dict[Endpoint, _Peer] = {}
        self._loop: _NoticeLoop | None = None  # while there are peers
        self._closed = False
        self._pid = os.getpid()

    def submit(self, sender: Endpoint, notice: Notice) -> bool:
        """Never blocks. False if there is no room for the notice."""
        with self._lock:
            if self._closed:
                return False
            peer = self._peers.get(sender) or self._add_peer(sender)
            if peer is None or len(peer.backlog) >= peer_workers.MAX_BACKLOG:
                return False
            peer.backlog.append(notice)
            if len(peer.backlog) == 1 and self._loop is not None:
                self._loop.call_soon_threadsafe(peer.has_news.set)
        return True

    def close(self) -> None:
        """Give the notices that are left a moment, then cut their connections."""
        if self._pid != os.getpid():
            return  # a forked child would cut its parent's connections
        with self._lock:
            self._closed = True
            if (loop := self._loop) is None:
                return
            for peer in self._peers.values():
                loop.call_soon_threadsafe(peer.has_news.set)
            loop.call_soon_threadsafe(loop.call_later, _CLOSING_S, loop.cancel_tasks)
        join([loop.thread], 2 * _CLOSING_S)

    def _add_peer(self, sender: Endpoint) -> _Peer | None:
        if len(self._peers) >= MAX_SENDERS:
            return None
        try:
            loop = self._loop = self._loop or _NoticeLoop()
        except (OSError, RuntimeError):  # the process is out of files or threads
            return None
        peer = self._peers[sender] = _Peer()
        loop.call_soon_threadsafe(loop.start_task, self._serve(loop, sender, peer))
        return peer

    async def _serve(self, loop: "_NoticeLoop", sender: Endpoint, peer: _Peer) -> None:
        connection = _Connection(loop, sender, self._secret)
        try:
            while self._is_needed(sender, peer, loop):
                await self._deliver(loop, connection, peer)
                if connection.is_kept or peer.is_silent:  # Else there is nothing to remember.
                    await self._wait_for_news(peer)
        finally:
            connection.close()
            with self._lock:
                self._forget(sender, peer, loop)

    async def _wait_for_news(self, peer: _Peer) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(peer_workers.IDLE_S):
                while not (self._closed or peer.backlog):
                    await peer.has_news.wait()
                    peer.has_news.clear()

    async def _deliver(self, loop: "_NoticeLoop", connection: "_Connection", peer: _Peer) -> None:
        """Notices that come during a failed attempt get the next one."""
        try:
            if connection.is_open:
                await connection.send(self._take_backlog(peer))
                return
            connection.close()
            async with loop.redials if peer.is_silent else loop.dials:
                notices = self._take_backlog(peer)
                await connection.open()
                await connection.send(notices)
                connection.keep_or_close()
            peer.is_silent = False
        except (OSError, UnicodeError, RuntimeError, TransferError) as error:
            connection.close()
            peer.is_silent = isinstance(error, TimeoutError)
            logger.debug("notices to %s were lost: %r", connection.sender, error)

    def _take_backlog(self, peer: _Peer) -> list[Notice]:
        with self._lock:
            notices, peer.backlog = peer.backlog, []
        return notices

    def _is_needed(self, sender: Endpoint, peer: _Peer, loop: "_NoticeLoop") -> bool:
        """If not, the sender's next notice starts another task."""
        with self._lock:
            if not peer.backlog:
                self._forget(sender, peer, loop)
            return bool(peer.backlog)

    def _forget(self, sender: Endpoint, peer: _Peer, loop: "_NoticeLoop") -> None:
        if self._peers.get(sender) is peer:
            del self._peers[sender]
            if not self._peers:
                self._loop = None
                loop.stop()


class _NoticeLoop(asyncio.SelectorEventLoop):
    """An event loop on a thread of its own, and what its connections share."""

    def __init__(self) -> None:
        super().__init__()
        self.dials, self.redials = asyncio.Semaphore(MAX_DIALS), asyncio.Semaphore(MAX_REDIALS)
        self.kept: set[_Connection] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._lookups: dict[str, asyncio.Future[Any]] = {}
        self.set_default_executor(ThreadPoolExecutor(_RESOLVER_THREADS, "kvferry-resolve"))
        self.thread = threading.Thread(target=self._run, name="kvferry-notices", daemon=True)
        try:
            self.thread.start()
        except RuntimeError:
            self.close()
            raise

    def start_task(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := self.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def resolve(self, host: str) -> list[str]:
        """An engine's ranks share one lookup, so a name that hangs takes only one thread."""
        with suppress(ValueError):
            ipaddress.ip_address(host)
            return [host]
        if (lookup := self._lookups.get(host)) is None:
            lookup = self._lookups[host] = self.run_in_executor(None, _addresses_of, host)
            lookup.add_done_callback(lambda _: self._lookups.pop(host))
        addresses: list[str] = await asyncio.shield(lookup)
        return addresses

    def _run(self) -> None:
        try:
            self.run_forever()
        finally:
            self.close()


def _addresses_of(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [str(address[0]) for *_, address in found]


class _Connection:
    """A connection to one sender that carries only notices. Every wait has a time limit."""

    def __init__(self, loop: _NoticeLoop, sender: Endpoint, secret: Secret) -> None:
        self.sender, self._loop, self._secret = sender, loop, secret
        self._channel: channel.Channel | None = None

    @property
    def is_open(self) -> bool:
        return self._channel is not None and not self._channel.has_hung_up()

    @property
    def is_kept(self) -> bool:
        return self in self._loop.kept

    async def open(self) -> None:
        if not self._secret.permits(self.sender.host):
            detail = f"connecting to {self.sender} needs a secret: set {VARIABLE}"
            raise TransferError(Failure.UNAUTHORIZED, detail)
        async with asyncio.timeout(channel.HANDSHAKE_S):
            sock = await self._connect()
            challenge = expected(await self._receive(sock, frames.FrameParser()), Challenge)
            client = handshake.Client(self._secret.key, challenge)
            await self._loop.sock_sendall(sock, frames.encode(client.hello))
            welcome = await self._receive(sock, frames.FrameParser(frames.MAX_FRAME_BYTES))
        client.check(expected(welcome, Welcome), self.sender.epoch)

    async def send(self, notices: list[Notice]) -> None:
        assert self._channel is not None
        async with asyncio.timeout(channel.HANDSHAKE_S):
            data = b"".join(map(frames.encode, notices))
            await self._loop.sock_sendall(self._channel.socket, data)

    def keep_or_close(self) -> None:
        if len(self._loop.kept) < MAX_KEPT:
            self._loop.kept.add(self)
        else:
            self.close()

    def close(self) -> None:
        self._loop.kept.discard(self)
        opened, self._channel = self._channel, None
        if opened is not None:
            opened.close()

    async def _connect(self) -> socket.socket:
        failure = OSError(f"{self.sender.host} has no address")
        for address in await self._loop.resolve(self.sender.host):
            try:
                sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
                sock.setblocking(False)
                self._channel = channel.Channel(sock)
                await self._loop.sock_connect(sock, (address, self.sender.port))
            except OSError as error:
                self.close()
                failure = error
            else:
                return sock
        raise failure

    async def _receive(self, sock: socket.socket, parser: frames.FrameParser) -> Message:
        while data := await self._loop.sock_recv(sock, parser.wanted_bytes):
            if (message := parser.feed(data)) is not None:
                return message
        raise ConnectionResetError("the peer closed the connection")


class Canceller(Closable):
    """Cancels handoffs. It needs no cache, so a router can have one."""

    def __init__(self, secret: str | bytes | None = None) -> None:
        self._secret = load_secret(secret)
        self._notices = NoticeSender(self._secret)

    def cancel(self, ticket: str) -> None:
        """Drop every claim of the ticket's handoff. Never blocks, never raises."""
        try:
            parsed = self._secret.signer.verify(ticket)
        except TransferError as error:
            logger.warning("cannot cancel a handoff: %s", error)
            return
        for sender in parsed.senders:
            self._notices.submit(sender, Cancel(parsed.handoff))

    def close(self) -> None:
        self._notices.close()
