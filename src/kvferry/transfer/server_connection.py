"""The sender's end of one connection: the handshake, then one message after another."""

import os
import queue
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from msgspec.structs import replace

from kvferry.errors import Failure, TransferError
from kvferry.layout import Cache
from kvferry.protocol import frames, handshake
from kvferry.protocol.messages import (
    Details,
    Hello,
    KeepAlive,
    Notice,
    OfferOpened,
    Own,
    Read,
    Refusal,
    UseTransport,
)
from kvferry.protocol.offers import AnswerPeek, OfferTable, Refuse, Serve
from kvferry.protocol.proof import seed
from kvferry.transfer.channel import Channel
from kvferry.transfer.driver import TableDriver
from kvferry.transfer.memory import Memory
from kvferry.transfer.planners import Planner, SameLayoutPlanner, SelectionPlanner
from kvferry.transport import Flow, Transports, Wire
from kvferry.transport.stream import StreamWire

_HANG_UP_CHECK_S = 0.25
_CACHED_PLANNERS = 32
_Action = Serve[Any, Any] | AnswerPeek[Any] | Refuse[Any]


class BlockStore:
    """Where an offer's blocks lie: in the sender's cache, or in a copy."""

    def __init__(self, cache: Cache, memory: Memory) -> None:
        self.cache, self.memory = cache, memory
        self.planner = lru_cache(_CACHED_PLANNERS)(partial(_make_planner, cache))


def _make_planner(cache: Cache, select: bytes) -> Planner:
    return SelectionPlanner.for_sender(cache, select) if select else SameLayoutPlanner(cache)


@dataclass(frozen=True)
class SenderContext:
    """What all the connections of one sender share."""

    key: bytes
    epoch: str
    layout: bytes
    stall_s: float
    table: "OfferTable[Any, ServerConnection]"
    driver: TableDriver[Any]
    transports: Transports
    store: BlockStore  # the one that the transports know
    steps: Callable[[], int]  # a count that grows while the sender's owner makes progress


class ServerConnection:
    """A connection from one receiver. It has one read at a time, and is its key in the table."""

    def __init__(self, channel: Channel, context: SenderContext) -> None:
        self.mailbox: queue.SimpleQueue[_Action] = queue.SimpleQueue()
        self._channel, self._context = channel, context
        self._wire: Wire | None = None
        self._owner: str | None = None
        self._flow = Flow(0, context.stall_s)

    def run(self, on_authenticated: Callable[[], None]) -> None:
        self._handshake()
        on_authenticated()
        self._context.transports.site.enter()
        try:
            while True:
                self._handle_message()
        finally:
            if self._owner is not None:
                with self._context.driver:
                    self._context.table.on_owner_disconnected(self._owner)
            if self._wire is not None:
                self._wire.close()

    def interrupt(self) -> None:
        self._flow.stop()
        self._channel.interrupt()

    def _handshake(self) -> None:
        context, challenge = self._context, handshake.challenge(os.urandom(16))
        self._channel.send(challenge)
        answer = self._channel.expect(Hello)
        welcome = handshake.welcome(context.key, challenge, answer, context.epoch, context.layout)
        self._channel.send(replace(welcome, max_stripes=context.store.memory.max_stripes))
        self._channel.trust()

    def _handle_message(self) -> None:
        message = self._channel.receive()
        if isinstance(message, Read) and (message.peek or self._wire is not None):
            self._serve(message)
        elif isinstance(message, Notice):
            with self._context.driver as now_s:
                self._context.table.on_notice(message, now_s)
        elif isinstance(message, Own) and self._owner is None:
            self._owner = message.owner
            with self._context.driver:
                self._context.table.on_owner_connected(message.owner)
        elif isinstance(message, UseTransport) and self._wire is None:
            self._accept_transport(message)
        else:
            raise TransferError(Failure.PROTOCOL, f"unexpected {type(message).__name__}")

    def _accept_transport(self, use: UseTransport) -> None:
        name, transports, answered = use.transport, self._context.transports, False

        def answer(details: Details) -> None:
            nonlocal answered
            answered = True
            self._channel.send(UseTransport(name, details))

        try:
            if name not in transports.opened:
                why = transports.absent.get(name, "it is not installed")
                raise OSError(f"the sender does not have it: {why}")
            self._wire = transports.opened[name].accept(self._channel.socket, use.details, answer)
        except OSError as error:
            if answered:  # The receiver's next message is then unpredictable.
                raise
            self._channel.send(Refusal.of(TransferError(Failure.TRANSPORT, str(error))))

    def _serve(self, read: Read) -> None:
        context = self._context
        self._flow = Flow(seed(read), context.stall_s)
        with context.driver as now_s:
            context.table.on_read(self, read, now_s)
        while isinstance(action := self._next_action(read), Serve):
            sealed = False
            try:
                self._send(read, action)
                sealed = True
            finally:
                with context.driver as now_s:
                    context.table.on_sent(self, sealed, now_s)
            if action.segment.last:
                return
        answer = OfferOpened() if isinstance(action, AnswerPeek) else Refusal.of(action.error)
        self._channel.send(answer)

    def _send(self, read: Read, action: Serve["ServerConnection", Any]) -> None:
        if self._wire is None:
            raise TransferError(Failure.PROTOCOL, "a read with no transport")
        store, segment, before = action.offer._store, action.segment, action.before
        plan = store.planner(read.select).plan(read, before, segment, action.blocks, before)
        after = (*action.offer._fences, *action.offer._layer_fences)
        wire = self._wire
        if wire.in_place and store is not self._context.store:
            wire, segment = StreamWire(self._channel.socket), replace(segment, inline=True)
        store.memory.send(wire, frames.encode(segment), plan, self._flow, after)

    def _next_action(self, read: Read) -> _Action:
        """The table always answers: at the latest when the read's wait is over, or at closing."""
        if not self.mailbox.empty():
            return self.mailbox.get()
        context, period_s = self._context, read.keep_alive_ms / 1000
        told_steps, told_s = context.steps(), time.monotonic()
        while True:
            with suppress(queue.Empty):
                return self.mailbox.get(timeout=_HANG_UP_CHECK_S)
            if self._channel.has_hung_up():
                with context.driver:
                    context.table.on_hang_up(self)
            elif 0 < period_s <= time.monotonic() - told_s and context.steps() != told_steps:
                told_steps, told_s = context.steps(), time.monotonic()
                with suppress(OSError):  # The next round sees the hang-up.
                    self._channel.send(KeepAlive())
