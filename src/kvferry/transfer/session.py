"""The sender's end of one connection: the handshake, then one message after another."""

import os
import queue
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvferry.errors import Failure, TransferError
from kvferry.protocol import frames, handshake
from kvferry.protocol.messages import Cancel, Hello, Read, Refusal, Release, Renew, Use
from kvferry.protocol.offers import OfferTable, Refuse, Serve
from kvferry.protocol.proof import seed
from kvferry.transfer.channel import Channel
from kvferry.transfer.driver import Driver
from kvferry.transfer.memory import Memory
from kvferry.transport import TRANSPORTS, Flow, Wire

_HANG_UP_CHECK_S = 0.25


@dataclass(frozen=True)
class Source:
    """What all the sessions of one sender share."""

    key: bytes
    epoch: str
    layout: bytes
    memory: Memory
    stall_s: float
    table: "OfferTable[Any, Session]"
    driver: Driver[Any]


class Session:
    """A connection has one read at a time, so the session stands for that read in the table."""

    def __init__(self, channel: Channel, source: Source) -> None:
        self.mailbox: queue.SimpleQueue[Serve[Session, Any] | Refuse[Session]] = queue.SimpleQueue()
        self._channel, self._source = channel, source
        self._wire: Wire | None = None
        self._flow = Flow(0, source.stall_s)

    def run(self, recognize: Callable[[], None]) -> None:
        self._greet()
        recognize()
        try:
            while True:
                self._answer()
        finally:
            if self._wire is not None:
                self._wire.close()

    def interrupt(self) -> None:
        self._flow.stop()
        self._channel.interrupt()

    def _greet(self) -> None:
        source, asked = self._source, handshake.challenge(os.urandom(16))
        self._channel.send(asked)
        answer = self._channel.expect(Hello)
        welcome = handshake.welcome(source.key, asked, answer, source.epoch, source.layout)
        self._channel.send(welcome)
        self._channel.trust()

    def _answer(self) -> None:
        message = self._channel.receive()
        if isinstance(message, Read) and self._wire is not None:
            self._serve(message, self._wire)
        elif isinstance(message, Renew | Release | Cancel):
            with self._source.driver as now_s:
                self._source.table.on_notice(message, now_s)
        elif isinstance(message, Use) and self._wire is None:
            self._channel.send(self._agree(message))
        else:
            raise TransferError(Failure.PROTOCOL, f"unexpected {type(message).__name__}")

    def _agree(self, use: Use) -> Use | Refusal:
        if (transport := TRANSPORTS.get(use.transport)) is None:
            return Refusal(Failure.TRANSPORT.value, "the sender does not have it")
        try:
            self._wire, details = transport.accept(self._channel.socket, use.details)
        except OSError as error:
            return Refusal.of(TransferError(Failure.TRANSPORT, str(error)))
        return Use(use.transport, details)

    def _serve(self, read: Read, wire: Wire) -> None:
        source = self._source
        self._flow = Flow(seed(read), source.stall_s)
        with source.driver as now_s:
            source.table.on_read(self, read, now_s)
        while isinstance(order := self._next_order(), Serve):
            sealed = False
            try:
                head, after = frames.encode(order.segment), order.offer._fences
                source.memory.send(wire, head, order.blocks, self._flow, after)
                sealed = True
            finally:
                with source.driver as now_s:
                    source.table.on_sent(self, sealed, now_s)
            if order.segment.last:
                return
        self._channel.send(Refusal.of(order.error))

    def _next_order(self) -> "Serve[Session, Any] | Refuse[Session]":
        """The table always answers: at the latest when the read's wait is over, or at closing."""
        while True:
            try:
                return self.mailbox.get(timeout=_HANG_UP_CHECK_S)
            except queue.Empty:
                if self._channel.has_hung_up():
                    with self._source.driver:
                        self._source.table.on_hang_up(self)
