"""How the pipeline stages of a prefill engine agree on the state of a handoff.

SGLang's first stage decides for all when a request may start and when its pages are free. So each
rank of a later stage reports its handoffs' polls to the same rank of the first. SGLang's own store
for this has an open port that anyone could write to.
"""

import contextlib
import socket
import threading
from collections.abc import Callable
from typing import Protocol

from kvferry.engines.sglang.bootstrap.connection import BootstrapConnection
from kvferry.engines.sglang.bootstrap.rooms import Polled
from kvferry.errors import TransferError
from kvferry.transfer.channel import HANDSHAKE_S, Channel
from kvferry.transfer.listener import Listener

_BOOTSTRAPPING = 1
_RECONNECT_S = 0.2


class StageHandoff(Protocol):
    """One request's handoff on one stage. Its id is the same on all."""

    id: str

    @property
    def is_closed(self) -> bool: ...
    def poll(self) -> int: ...


class FirstStage:
    """Collects the later stages' polls. The scheduler's thread makes all calls."""

    def __init__(self, host: str, key: bytes, stages: int, on_report: Callable[[], None]) -> None:
        self._key, self._stages, self._on_report = key, stages, on_report
        self._open: dict[str, tuple[StageHandoff, dict[int, int]]] = {}
        self._listener = Listener(host, 0, self._serve)
        self.address = host, self._listener.port
        self._listener.start()

    def add(self, handoff: StageHandoff) -> None:
        self._open[handoff.id] = handoff, dict.fromkeys(range(1, self._stages), _BOOTSTRAPPING)

    def lowest_poll(self, handoff: StageHandoff) -> int:
        _, later = self._open.get(handoff.id, (handoff, {}))
        return min([handoff.poll(), *later.values()])

    def on_step(self) -> None:
        for handoff, _ in list(self._open.values()):
            if handoff.is_closed:
                del self._open[handoff.id]

    def close(self) -> None:
        self._listener.close()

    def _serve(self, channel: Channel, recognize: Callable[[], None]) -> None:
        with contextlib.closing(BootstrapConnection(self._key)) as connection:
            connection.accept(channel)
            recognize()
            for report in connection.messages():
                if isinstance(report, Polled) and (found := self._open.get(report.member)):
                    if report.stage in found[1]:
                        found[1][report.stage] = report.poll
                    self._on_report()


class LaterStage:
    """Reports each change of a poll. The scheduler's thread makes all calls, and none waits."""

    def __init__(self, first: tuple[str, int], key: bytes, stage: int) -> None:
        self._first, self._key, self._stage = first, key, stage
        self._connection = BootstrapConnection(key)
        self._reported: dict[StageHandoff, tuple[BootstrapConnection, int] | None] = {}
        self._closed = threading.Event()
        threading.Thread(target=self._stay_connected, name="kvferry-stage", daemon=True).start()

    def add(self, handoff: StageHandoff) -> None:
        self._reported[handoff] = None

    def on_step(self) -> None:
        connection = self._connection  # A new one is told everything again.
        for handoff, reported in list(self._reported.items()):
            poll = int(handoff.poll())
            if reported != (connection, poll):
                connection.send(Polled(handoff.id, self._stage, poll))
                self._reported[handoff] = connection, poll
            if handoff.is_closed:
                del self._reported[handoff]

    def close(self) -> None:
        self._closed.set()
        self._connection.close()

    def _stay_connected(self) -> None:
        while not self._closed.is_set():
            with (
                contextlib.suppress(OSError, TransferError),
                contextlib.closing(self._connection) as connection,
                contextlib.closing(
                    Channel(socket.create_connection(self._first, HANDSHAKE_S))
                ) as channel,
            ):
                connection.connect(channel)
                if not self._closed.is_set():
                    next(connection.messages())  # The first stage sends none.
            self._connection = BootstrapConnection(self._key)
            self._closed.wait(_RECONNECT_S)
