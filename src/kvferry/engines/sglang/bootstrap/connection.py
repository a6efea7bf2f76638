"""A connection between a rank and a bootstrap server.

The server's address comes from a request, not from a ticket, so whoever answers there may pass the
handshake on to somebody else. Hence it has a key of its own, which opens no sender, and every
message is signed for its place in this connection.
"""

import hashlib
import hmac
import itertools
import os
import queue
import socket
import struct
import threading
from collections.abc import Callable, Iterator

import msgspec

from kvferry.engines.sglang.bootstrap.rooms import MAX_MEMBERS, BootstrapMessage
from kvferry.errors import Failure, TransferError
from kvferry.protocol import handshake
from kvferry.protocol.ids import new_id
from kvferry.protocol.messages import Challenge, Hello, Welcome
from kvferry.protocol.tickets import MAX_TICKET_CHARS
from kvferry.transfer.channel import Channel

_CLIENT, _SERVER = b"rank", b"lobby"  # Each direction's key is derived from its label.
_HEADER = struct.Struct("<I16s")  # the message's length and its signature
_MAX_MESSAGE_BYTES = 2 * MAX_TICKET_CHARS
_MAX_UNSENT = 4 * MAX_MEMBERS
_decoder: msgspec.msgpack.Decoder[BootstrapMessage] = msgspec.msgpack.Decoder(BootstrapMessage)


class BootstrapConnection:
    """One signed connection, at either end. `send` never blocks, and works before the handshake."""

    def __init__(self, secret: bytes) -> None:
        self._key = hmac.digest(secret, b"kvferry lobby", "sha256")
        self._outbox: queue.SimpleQueue[BootstrapMessage | None] = queue.SimpleQueue()
        self._channel: Channel | None = None

    def connect(self, channel: Channel) -> None:
        client = handshake.Client(self._key, challenge := channel.expect(Challenge))
        channel.send(client.hello)
        client.check(channel.expect(Welcome), epoch=None)
        self._open(channel, challenge.nonce + client.hello.nonce, _CLIENT, _SERVER)

    def accept(self, channel: Channel) -> None:
        channel.send(challenge := handshake.challenge(os.urandom(16)))
        hello = channel.expect(Hello)
        channel.send(handshake.welcome(self._key, challenge, hello, new_id(), b""))
        self._open(channel, challenge.nonce + hello.nonce, _SERVER, _CLIENT)

    def send(self, message: BootstrapMessage) -> None:
        if self._outbox.qsize() < _MAX_UNSENT:
            self._outbox.put(message)
        else:
            self.close()  # Its peer has stopped reading.

    def messages(self, on_wait: Callable[[], None] = lambda: None) -> Iterator[BootstrapMessage]:
        """Ends only by OSError or TransferError."""
        unread = bytearray()
        for count in itertools.count():
            size, signature = _HEADER.unpack(self._read_exactly(unread, _HEADER.size, on_wait))
            if size > _MAX_MESSAGE_BYTES:
                raise TransferError(Failure.PROTOCOL, f"a message of {size} bytes is too long")
            body = self._read_exactly(unread, size, on_wait)
            if not hmac.compare_digest(signature, _sign(self._their_key, count, body)):
                raise TransferError(Failure.UNAUTHORIZED, "a message has a wrong signature")
            try:
                message = _decoder.decode(body)
            except (ValueError, RecursionError) as error:
                raise TransferError(Failure.PROTOCOL, f"bad message: {error!r:.200}") from None
            yield message

    def close(self) -> None:
        self._outbox.put(None)
        if self._channel is not None:
            self._channel.interrupt()

    def _open(self, channel: Channel, nonces: bytes, own: bytes, theirs: bytes) -> None:
        channel.trust()
        self._channel = channel
        self._their_key = hmac.digest(self._key, theirs + nonces, "sha256")
        arguments = channel, hmac.digest(self._key, own + nonces, "sha256")
        threading.Thread(
            target=self._write, args=arguments, name="kvferry-bootstrap-out", daemon=True
        ).start()

    def _write(self, channel: Channel, key: bytes) -> None:
        try:
            for count, message in enumerate(iter(self._outbox.get, None)):
                body = msgspec.msgpack.encode(message)
                head = _HEADER.pack(len(body), _sign(key, count, body))
                channel.socket.sendall(head + body, socket.MSG_NOSIGNAL)
        except OSError:
            channel.interrupt()  # so that the reader notices

    def _read_exactly(self, unread: bytearray, size: int, on_wait: Callable[[], None]) -> bytes:
        assert self._channel is not None
        while len(unread) < size:
            try:
                data = self._channel.socket.recv(1 << 16)
            except BlockingIOError:
                on_wait()
                continue
            if not data:
                raise ConnectionResetError("the connection was closed")
            unread += data
        taken = bytes(unread[:size])
        del unread[:size]
        return taken


def _sign(key: bytes, count: int, body: bytes) -> bytes:
    return hashlib.blake2b(count.to_bytes(8) + body, key=key, digest_size=16).digest()
