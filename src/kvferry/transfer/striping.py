"""Stripes a large read over several connections and threads, when that is faster.

One TCP stream, or one core's copy, can be far slower than the link. Each stripe is an ordinary
read of some of the layers, with its own segments, checksum and seal. To the reader table they are
one read, which succeeds when all have their proof and is quiet when all are.
"""

import contextlib
import functools
import os
import statistics
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable
from functools import partial

from msgspec.structs import replace

from kvferry.errors import Failure, TransferError
from kvferry.layout import Plan
from kvferry.protocol.messages import MAX_STRIPES, Read
from kvferry.protocol.proof import Seal
from kvferry.protocol.tickets import Endpoint
from kvferry.transfer.client_connection import ActiveRead, ClientConnection, ReadTarget
from kvferry.transfer.peer_workers import PeerWorkers
from kvferry.transport import Flow, Wire

MIN_STRIPE_BYTES = 4 << 20  # A smaller one takes about as long to start as to move.

# The transports that stripe: how many stripes they begin with, and the most. A stripe of `shm`
# keeps two of this host's cores busy.
FIRST_AND_MOST = {"tcp": (4, MAX_STRIPES), "shm": (1, len(os.sched_getaffinity(0)) // 2)}
_KEPT_TUNERS = 4096
_MAX_TRIAL_GAP = 128
_WINS_TO_CHANGE = 2
# Connections and threads cost something, so more must be clearly faster.
_MORE_MUST_REACH, _FEWER_MUST_REACH = 1.1, 0.95
# So slow a connection takes little CPU and is probably capped. At first, fewer are not tried.
_SLOW_BYTES_PER_S, _FIRST_READS = 200e6, 32
_MOSTLY_IDLE = 0.25


class StripeTuner:
    """Finds the fastest number of stripes, by now and then trying twice or half as many.

    Each trial that loses doubles the number of reads until the next.
    """

    def __init__(self, count: int, limit: int) -> None:
        self.count, self._limit = min(count, limit), limit
        self._speeds: deque[float] = deque(maxlen=3)  # with `count`
        self._tries_more, self._wins, self._reads = False, 0, 0
        self._gap = self._reads_until_trial = 1

    def choose(self, most: int) -> int:
        """For a read that can have at most so many."""
        if self._reads_until_trial > 0 or most < self.count:
            return min(self.count, most)
        fewer, more = self._neighbours()
        is_slow = statistics.median(self._speeds) < self.count * _SLOW_BYTES_PER_S
        seems_capped = is_slow and self._reads < _FIRST_READS
        may_try_fewer = fewer > 0 and not seems_capped
        if self.count < more <= most and (self._tries_more or not may_try_fewer):
            return more
        return fewer if may_try_fewer else self.count

    def on_read(self, count: int, bytes_per_s: float) -> None:
        if count == self.count:
            self._speeds.append(bytes_per_s)
            self._reads += 1
            self._reads_until_trial -= 1
        elif self._reads_until_trial <= 0 and count in self._neighbours():
            self._tries_more = count > self.count
            needed = _MORE_MUST_REACH if self._tries_more else _FEWER_MUST_REACH
            if bytes_per_s < needed * statistics.median(self._speeds):
                self._tries_more = not self._tries_more
                self._plan_trial(min(2 * self._gap, _MAX_TRIAL_GAP))
            elif (wins := self._wins + 1) < _WINS_TO_CHANGE:
                self._wins = wins
            else:
                self._change(count)

    def on_idle_read(self) -> None:
        """A read mostly waited for its offer to fill, so fewer connections would have kept up."""
        self._change(max(self.count // 2, 1))

    def _neighbours(self) -> tuple[int, int]:
        return self.count // 2, min(2 * self.count, self._limit)

    def _change(self, count: int) -> None:
        self.count = count
        self._speeds.clear()
        self._plan_trial(1)

    def _plan_trial(self, gap: int) -> None:
        self._gap = self._reads_until_trial = gap
        self._wins = 0


class Striper:
    """A receiver's extra connections for stripes, and what it has learned about each sender."""

    def __init__(self, connect: Callable[[Endpoint], ClientConnection], limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._in_use: Counter[Endpoint] = Counter()  # connections of large reads
        self._alone: dict[Endpoint, StripedRead] = {}  # no other large read has met it so far
        self._tuner = functools.lru_cache(_KEPT_TUNERS)(_new_tuner)
        self.workers: PeerWorkers[StripedRead] = PeerWorkers(
            "kvferry-stripe", MAX_STRIPES - 1, connect, lambda via, read: read.help(via)
        )

    def begin(
        self, connection: ClientConnection, read: Read, size_bytes: int, is_early: bool
    ) -> "ActiveRead | StripedRead":
        """The caller must `finish` it. Reads that overlap a prefill are tuned on their own."""
        sender, transport = connection.sender, connection.transport
        first, most = FIRST_AND_MOST.get(transport, (1, 1))
        limit = min(most, self._limit, connection.max_stripes)
        if size_bytes < 2 * MIN_STRIPE_BYTES or limit < 2:
            return ActiveRead(connection, read)
        with self._lock:
            tuner = self._tuner((sender, transport, is_early), first, limit)
            free = max(limit - self._in_use[sender], 1)
            count = tuner.choose(min(free, size_bytes // MIN_STRIPE_BYTES))
            striped = StripedRead(connection, read, count, self.workers, partial(self._end, tuner))
            self._alone.pop(sender, None)
            if not self._in_use[sender]:
                self._alone[sender] = striped
            self._in_use[sender] += count
        return striped

    def _end(self, tuner: StripeTuner, read: "StripedRead", meter: "_Meter | None") -> None:
        with self._lock:
            self._in_use -= Counter({read.sender: read.count})
            if self._alone.pop(read.sender, None) is not read or meter is None:
                return
            if meter.busy_s <= _MOSTLY_IDLE * (time.monotonic() - meter.began_s):
                tuner.on_idle_read()
            else:
                tuner.on_read(read.count, meter.size_bytes / meter.busy_s)


def _new_tuner(_key: Hashable, first: int, limit: int) -> StripeTuner:
    return StripeTuner(first, limit)


class _Meter:
    """The bytes that a read's stripes receive, and the time in which any of them does."""

    def __init__(self, receive: Callable[[Wire, Plan, Flow], Seal]) -> None:
        self.began_s = self._busy_since_s = time.monotonic()
        self.size_bytes, self.busy_s = 0, 0.0
        self._receive, self._receiving, self._lock = receive, 0, threading.Lock()

    def receive(self, wire: Wire, plan: Plan, flow: Flow) -> Seal:
        with self._lock:
            self.size_bytes += plan.size_bytes
            self._receiving += 1
            if self._receiving == 1:
                self._busy_since_s = time.monotonic()
        try:
            return self._receive(wire, plan, flow)
        finally:
            with self._lock:
                self._receiving -= 1
                if not self._receiving:
                    self.busy_s += time.monotonic() - self._busy_since_s


class StripedRead:
    """Like an `ActiveRead`, but other threads help over their own connections.

    The pull's own thread reads the first stripe, and then any that no helper has taken. So a helper
    that cannot connect costs only time.
    """

    quiet = None  # A stream's writes stop when its call returns.

    def __init__(
        self,
        connection: ClientConnection,
        read: Read,
        count: int,
        helpers: "PeerWorkers[StripedRead]",
        on_end: Callable[["StripedRead", _Meter | None], None],
    ) -> None:
        self.sender, self.count, self.size_bytes = connection.sender, count, 0
        self.planner, self.transport = connection.planner, connection.transport
        self._helpers, self._on_end = helpers, on_end
        self._untaken = deque(replace(read, stripe=at, stripes=count) for at in range(count))
        self._first = ActiveRead(connection, self._untaken.popleft())
        self._active = {self._first}
        self._changed = threading.Condition()
        self._failure: TransferError | None = None

    def send_request(self) -> None:
        self._first.send_request()

    def interrupt(self) -> None:
        self._fail(TransferError(Failure.INTERRUPTED, "the read was stopped"))

    def finish(self, target: ReadTarget) -> TransferError | None:
        meter = self._meter = _Meter(target.receive)
        self._target = target._replace(receive=meter.receive)
        for _ in range(self.count - 1):
            self._helpers.submit(self.sender, self)
        self._finish_stripe(self._first)
        self._read_untaken(self._first.connection)
        with self._changed:
            self._changed.wait_for(lambda: not self._active)
        self._on_end(self, None if self._failure else meter)
        return self._failure

    def help(self, connection: ClientConnection) -> None:
        if self._untaken:
            with contextlib.suppress(TransferError):
                connection.open()
                if connection.transport == self.transport:
                    self._read_untaken(connection)

    def _read_untaken(self, connection: ClientConnection) -> None:
        while True:
            with self._changed:
                if not self._untaken:
                    return
                read = self._untaken.popleft()
                if self._meter.size_bytes:  # An offer that is missing now is gone.
                    read = replace(read, early=False)
                self._active.add(stripe := ActiveRead(connection, read))
            stripe.send_request()
            self._finish_stripe(stripe)

    def _finish_stripe(self, stripe: ActiveRead) -> None:
        failure = stripe.finish(self._target)
        with self._changed:
            self._active.remove(stripe)
            self.size_bytes += stripe.size_bytes
            if failure is not None:
                self._fail(failure)
            self._changed.notify()

    def _fail(self, failure: TransferError) -> None:
        with self._changed:
            self._failure = self._failure or failure
            self._untaken.clear()
            for stripe in self._active:
                stripe.interrupt()
