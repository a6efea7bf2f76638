"""One connection's reads.

The sender says where the pieces lie, and sums them while the receiver reads and sums them too.
Only when the receiver has everything does it ask for the seal. So an offer that ends during the
read may still be read, but never with success.
"""

import time
from collections import deque
from concurrent.futures import Future
from functools import partial

import numpy as np

from kvferry.layout import Plan
from kvferry.layout.pieces import Integers, Pieces
from kvferry.protocol.messages import Sources, Taken
from kvferry.protocol.proof import Seal
from kvferry.transport.base import Flow, Unsettled
from kvferry.transport.one_sided.batches import batches, sources_of
from kvferry.transport.one_sided.library import Peer, Progress
from kvferry.transport.one_sided.strays import Flight, Strays
from kvferry.transport.one_sided.summer import Summer
from kvferry.transport.sums import Sums
from kvferry.transport.talk import Talk

_IN_FLIGHT = 2  # One keeps the library busy while the next is begun. More only crowd UCX's sockets.
_SUMMED_AT_ONCE = 1 << 30, 1 << 16  # bytes, pieces
_SIGN_OF_LIFE_S = 0.05


class SendingWire:
    in_place = True

    def __init__(self, talk: Talk, sums: Sums) -> None:
        self._talk, self._sums = talk, sums

    def send(self, head: bytes, plan: Plan, flow: Flow, seal: bool) -> None:
        self._talk.send(sources_of(plan), head=head)
        pieces = Pieces(plan)
        for first, end, _ in pieces.cuts(*_SUMMED_AT_ONCE):
            self._sums.add(pieces.take(first, end), flow)
        while not self._talk.expect(Taken, flow).all:
            pass
        self._talk.seal(flow)

    def receive(self, plan: Plan, flow: Flow, seal: bool) -> Seal:
        raise NotImplementedError

    def close(self) -> None:
        pass


class ReadingWire:
    in_place = True

    def __init__(self, talk: Talk, sums: Sums, peer: Peer, strays: Strays) -> None:
        self._talk, self._sums, self._strays = talk, sums, strays
        self._peer, self._owns_peer = peer, True
        self._flights: deque[tuple[Flight, Integers]] = deque()
        self._summer = Summer(sums)
        self._told_s = 0.0

    def probe(self, target: int, source: int, flow: Flow) -> None:
        """Read one byte, to learn that the two libraries reach each other."""
        try:
            self._begin(np.array([[target, source, 1]], np.int64), np.empty(0, np.int64))
            self._take_oldest(flow)
        except Exception:
            self._give_up()
            raise

    def send(self, head: bytes, plan: Plan, flow: Flow, seal: bool) -> None:
        raise NotImplementedError

    def receive(self, plan: Plan, flow: Flow, seal: bool) -> Seal:
        sources = self._talk.expect(Sources, flow)
        try:
            self._read(plan, sources, flow)
        except Exception as error:
            if (quiet := self._give_up()) is not None:
                raise Unsettled(error, quiet) from error
            raise
        finally:
            self._summer.settle()
        self._talk.send(Taken(all=True))
        return self._talk.expect_seal(flow)

    def close(self) -> None:
        self._summer.close()
        if self._owns_peer:
            self._owns_peer = False
            self._peer.close()

    def _read(self, plan: Plan, sources: Sources, flow: Flow) -> None:
        self._sums.enter()
        self._told_s = time.monotonic()
        for batch in batches(plan, sources, self._sums.batch_bytes, self._peer.most_copies):
            flow.raise_if_stopped()
            # One that has ended already is summed at once, while the CPU's caches have it.
            while len(self._flights) >= _IN_FLIGHT or self._oldest_has_ended():
                self._summer.begin(self._take_oldest(flow), flow)
            self._begin(batch.copies, batch.rows)
            self._show_life()
        while len(self._flights) > 1:
            self._summer.begin(self._take_oldest(flow), flow)
            self._show_life()
        if self._flights:
            self._summer.finish(self._take_oldest(flow), flow)

    def _begin(self, copies: Integers, rows: Integers) -> None:
        self._flights.append((Flight(self._peer.read(copies)), rows))

    def _oldest_has_ended(self) -> bool:
        return bool(self._flights) and self._flights[0][0].poll() is not Progress.MOVING

    def _take_oldest(self, flow: Flow) -> Integers:
        flight, rows = self._flights[0]
        self._talk.wait(flow, partial(_has_ended, flight))
        if flight.poll() is not Progress.DONE:
            raise OSError(flight.read.problem)
        self._flights.popleft()
        return rows

    def _show_life(self) -> None:
        """The sender cannot see the read, and would take a long one for a stall."""
        if (now_s := time.monotonic()) - self._told_s > _SIGN_OF_LIFE_S:
            self._talk.send(Taken(all=False))
            self._told_s = now_s

    def _give_up(self) -> Future[None] | None:
        flights, self._flights = self._flights, deque()
        if (quiet := self._strays.settle(flight for flight, _ in flights)) is not None:
            # Were the peer forgotten now, the library could no longer tell when they end.
            self._owns_peer = False
            quiet.add_done_callback(lambda _: self._peer.close())
        return quiet


def _has_ended(flight: Flight, nap_s: float) -> bool:
    if flight.poll() is Progress.MOVING:
        time.sleep(nap_s)
    return flight.poll() is not Progress.MOVING
