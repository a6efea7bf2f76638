"""Messages between two processes, over a socket pair."""

import asyncio
import functools
import logging
import operator
import socket
from collections.abc import Callable, Collection
from typing import Any, cast

import msgspec

from kvferry.router.workers.messages import Message

_LENGTH_BYTES = 4

encode = msgspec.msgpack.Encoder().encode

logger = logging.getLogger(__name__)


class Channel(asyncio.Protocol):
    """All that is sent in one turn of the event loop goes in one write, and is handled in one turn.

    `send` never waits. The supervisor ends a worker that stops reading, and a worker begins no
    request while `has_room` is clear.
    """

    def __init__(
        self,
        kinds: Collection[type[Message]],
        on_message: Callable[[Any], None],
        on_closed: Callable[[], None],
    ) -> None:
        union: Any = functools.reduce(operator.or_, kinds)
        self._decode = msgspec.msgpack.Decoder(list[union]).decode
        self._on_message, self._on_closed = on_message, on_closed
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._unsent: list[msgspec.Raw] = []
        self._unread = bytearray()
        self.has_room = asyncio.Event()
        self.has_room.set()

    async def connect(self, end: socket.socket) -> None:
        await self._loop.connect_accepted_socket(lambda: self, end)

    def send(self, message: Message) -> None:
        self.send_encoded(encode(message))

    def send_encoded(self, data: bytes) -> None:
        if not self._unsent:
            self._loop.call_soon(self.flush)
        self._unsent.append(msgspec.Raw(data))

    def flush(self) -> None:
        if self._transport is not None and self._unsent:
            data, self._unsent = encode(self._unsent), []
            if not self._transport.is_closing():
                self._transport.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    def close(self) -> None:
        """What is still unsent is written first."""
        self.flush()
        if self._transport is not None:
            self._transport.close()

    # Called by the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.flush()

    def pause_writing(self) -> None:
        self.has_room.clear()

    def resume_writing(self) -> None:
        self.has_room.set()

    def data_received(self, data: bytes) -> None:
        self._unread += data
        try:
            self._read()
        except Exception:
            # The event loop would close first, and a worker's log goes through this channel.
            logger.exception("a message between the router's processes could not be handled")
            self.close()

    def connection_lost(self, _: Exception | None) -> None:
        self._on_closed()

    def _read(self) -> None:
        unread = self._unread
        while len(unread) >= (end := _LENGTH_BYTES + int.from_bytes(unread[:_LENGTH_BYTES])):
            messages = self._decode(unread[_LENGTH_BYTES:end])
            del unread[:end]
            for message in messages:
                self._on_message(message)
