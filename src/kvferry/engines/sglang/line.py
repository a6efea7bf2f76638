"""A connection between a rank and a lobby.

The lobby's address comes from a request, not from a ticket, so whoever answers there may pass the
handshake on to somebody else. Hence it has a key of its own, which opens no sender, and every note
is signed for its place in this connection.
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

from kvferry.engines.sglang.rooms import MAX_PARTIES, Note
from kvferry.errors import Failure, TransferError
from kvferry.protocol import handshake
from kvferry.protocol.ids import new_id
from kvferry.protocol.messages import Challenge, Hello, Welcome
from kvferry.protocol.tickets import MAX_TICKET_CHARS
from kvferry.transfer.channel import Channel

_HEADER = struct.Struct("<I16s")  # the note's length and its signature
_MAX_NOTE_BYTES = 2 * MAX_TICKET_CHARS
_MAX_UNSENT = 4 * MAX_PARTIES
_decoder: msgspec.msgpack.Decoder[Note] = msgspec.msgpack.Decoder(Note)


class Line:
    """`send` never blocks, and works before `dial` or `answer` has."""

    def __init__(self, secret: bytes) -> None:
        self._key = hmac.digest(secret, b"kvferry lobby", "sha256")
        self._outbox: queue.SimpleQueue[Note | None] = queue.SimpleQueue()
        self._channel: Channel | None = None

    def dial(self, channel: Channel) -> None:
        asked = channel.expect(Challenge)
        channel.send(answer := handshake.hello(self._key, asked, os.urandom(16)))
        welcome = channel.expect(Welcome)
        handshake.check_welcome(self._key, asked, answer, welcome, welcome.epoch)
        self._open(channel, asked.nonce + answer.nonce, b"rank", b"lobby")

    def answer(self, channel: Channel) -> None:
        channel.send(asked := handshake.challenge(os.urandom(16)))
        answer = channel.expect(Hello)
        channel.send(handshake.welcome(self._key, asked, answer, new_id(), b""))
        self._open(channel, asked.nonce + answer.nonce, b"lobby", b"rank")

    def send(self, note: Note) -> None:
        if self._outbox.qsize() < _MAX_UNSENT:
            self._outbox.put(note)
        else:
            self.close()  # Its peer has stopped reading.

    def notes(self, on_wait: Callable[[], None] = lambda: None) -> Iterator[Note]:
        """Ends only by OSError or TransferError."""
        unread = bytearray()
        for count in itertools.count():
            size, signature = _HEADER.unpack(self._take(unread, _HEADER.size, on_wait))
            if size > _MAX_NOTE_BYTES:
                raise TransferError(Failure.PROTOCOL, f"a note of {size} bytes is over the limit")
            body = self._take(unread, size, on_wait)
            if not hmac.compare_digest(signature, _sign(self._their_key, count, body)):
                raise TransferError(Failure.UNAUTHORIZED, "a note has a wrong signature")
            try:
                note = _decoder.decode(body)
            except (ValueError, RecursionError) as error:
                raise TransferError(Failure.PROTOCOL, f"unreadable note: {error!r:.200}") from None
            yield note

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
            target=self._write, args=arguments, name="kvferry-lobby-out", daemon=True
        ).start()

    def _write(self, channel: Channel, key: bytes) -> None:
        try:
            for count, note in enumerate(iter(self._outbox.get, None)):
                body = msgspec.msgpack.encode(note)
                head = _HEADER.pack(len(body), _sign(key, count, body))
                channel.socket.sendall(head + body, socket.MSG_NOSIGNAL)
        except OSError:
            channel.interrupt()  # so that the reader notices

    def _take(self, unread: bytearray, size: int, on_wait: Callable[[], None]) -> bytes:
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
