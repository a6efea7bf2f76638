"""The router's end of a connection to an engine's status port."""

import asyncio
from contextlib import suppress
from typing import TypeVar

from kvferry.errors import TransferError
from kvferry.protocol import frames, handshake
from kvferry.protocol.messages import (
    AdapterOrders,
    Challenge,
    EngineStatus,
    Message,
    Orders,
    SentKeys,
    StatusRequest,
    Welcome,
    expected,
)
from kvferry.protocol.tickets import Endpoint

M = TypeVar("M", bound=Message)


class StatusClient:
    """Asks one engine core for its status, on a kept connection. The caller sets the time limit."""

    def __init__(self, address: Endpoint, key: bytes) -> None:
        self.accepted = False  # Whether the last dial got through. A stopped process's does.
        self._address, self._key = address, key
        self._writer: asyncio.StreamWriter | None = None

    async def ask(
        self,
        dead_senders: tuple[str, ...] = (),
        keys_since: int | None = None,
        orders: Orders | None = None,
        has_work: bool = False,
        sent_keys: SentKeys | None = None,
        adapters: AdapterOrders | None = None,
    ) -> EngineStatus:
        """Raises OSError or TransferError."""
        request = StatusRequest(
            dead_senders, keys_since, orders or Orders(), has_work, sent_keys, adapters
        )
        if self._writer is not None:
            with suppress(OSError, TransferError):  # One dropped connection says nothing.
                return await self._ask(request)
        return await self._ask(request)

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.transport.abort()

    async def _ask(self, request: StatusRequest) -> EngineStatus:
        try:
            if self._writer is None:
                await self._dial()
            self._send(request)
            return await self._expect(EngineStatus)
        except BaseException:
            self.close()  # Else a late status would pass for the answer to the next probe.
            raise

    async def _dial(self) -> None:
        address, self.accepted = self._address, False
        self._reader, self._writer = await asyncio.open_connection(address.host, address.port)
        self._parser, self.accepted = frames.FrameParser(), True
        client = handshake.Client(self._key, await self._expect(Challenge))
        self._send(client.hello)
        client.check(await self._expect(Welcome), address.epoch)
        self._parser.limit_bytes = frames.MAX_FRAME_BYTES

    def _send(self, message: Message) -> None:
        assert self._writer is not None
        if self._writer.is_closing():  # uvloop would raise RuntimeError.
            raise ConnectionResetError("the connection was reset")
        self._writer.write(frames.encode(message))

    async def _expect(self, kind: type[M]) -> M:
        message = None
        while message is None:
            if not (data := await self._reader.read(self._parser.wanted_bytes)):
                raise ConnectionResetError("the connection was closed")
            message = self._parser.feed(data)
        return expected(message, kind)
