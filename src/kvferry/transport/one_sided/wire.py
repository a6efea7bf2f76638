"""The two ends of one connection's one-sided reads.

The sender says where the pieces lie, and the receiver chooses how to read them. Large ones it
reads in place, while both ends checksum them. The sender packs many small ones, and the receiver
reads whole staging buffers into its own. It gets the seal only when it has everything. So an offer
that ends during the read may still be read, but never with success.
"""

import itertools
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

import numpy as np

from kvferry.layout import Plan
from kvferry.layout.pieces import Integers, Pieces, plan_over
from kvferry.protocol.messages import BufferUnpacked, PackRequest, ReadProgress, SourceAddresses
from kvferry.protocol.proof import Seal
from kvferry.transport.base import Flow, OneWayWire, Unsettled
from kvferry.transport.checksums import MAX_PIECES, Checksummer, Copy
from kvferry.transport.control_channel import ControlChannel
from kvferry.transport.one_sided.batches import batches, read_sources, sources_of
from kvferry.transport.one_sided.library import OrphanedReads, ReadState, RemotePeer, TrackedRead
from kvferry.transport.staging.packing import PackedParts, send_packed
from kvferry.transport.staging.pool import BufferPair, StagingPool

_IN_FLIGHT = 2  # One keeps the library busy while the next is begun. More only crowd UCX's sockets.
_CHECKSUM_BATCH_BYTES = 1 << 30
# A library that copies in the calling thread is idle between batches, so it gets fewer. The last
# stay small, because nothing hides their checksums.
_EARLY_BATCHES_JOINED = 8
_KEEP_ALIVE_S = 0.05


class ChecksumWorker:
    """A thread that checksums what has arrived while the next reads are started.

    A library that copies in the calling thread, as UCX does without RDMA, would otherwise be idle
    for as long as the checksums take.
    """

    def __init__(self, checksummer: Checksummer) -> None:
        self._checksummer = checksummer
        self._thread = ThreadPoolExecutor(1, "kvferry-checksums")
        self._begun: list[Future[None]] = []

    def begin(self, part: Plan, flow: Flow) -> None:
        try:
            self._begun.append(self._thread.submit(self._checksummer.add, part, flow))
        except RuntimeError:  # Executors refuse work once the main thread has ended.
            self.finish(part, flow)

    def finish(self, part: Plan, flow: Flow) -> None:
        """Checksum the last part here, so that a short read needs no other thread."""
        for one in self._begun:
            one.result()
        self._checksummer.add(part, flow)

    def settle(self) -> None:
        """Returns when nothing reads the blocks any more."""
        wait(self._begun)
        self._begun.clear()

    def close(self) -> None:
        self._thread.shutdown(wait=False)


class SendingWire(OneWayWire):
    """The sender's wire. `receiver` is None if the peer is too old to ask for packing."""

    def __init__(self, control: ControlChannel, staging: StagingPool, receiver: str | None) -> None:
        self._control, self._staging, self._receiver = control, staging, receiver

    def send(self, head: bytes, plan: Plan, flow: Flow, seal: bool) -> None:
        control = self._control
        control.send(sources_of(plan), head=head)
        limit_bytes = control.expect(PackRequest, flow).limit_bytes if self._receiver else 0
        if limit_bytes:
            send_packed(control, self._staging, self._receiver, plan, flow, limit_bytes)
        else:
            pieces = Pieces(plan)
            for first, end, _ in pieces.cuts(_CHECKSUM_BATCH_BYTES, MAX_PIECES):
                self._staging.checksummer.add(pieces.part(first, end), flow)
            while not control.expect(ReadProgress, flow).all:
                pass
        control.seal(flow)


class ReadingWire(OneWayWire):
    """The receiver's wire. `theirs` is the address and size of the sender's staging buffers."""

    def __init__(
        self,
        control: ControlChannel,
        staging: StagingPool,
        peer: RemotePeer,
        orphans: OrphanedReads,
        theirs: tuple[int, int] | None,
    ) -> None:
        self._control, self._staging = control, staging
        self._orphans, self._theirs = orphans, theirs
        self._checksummer, self._sender = staging.checksummer, control.socket.getpeername()
        self._peer, self._owns_peer = peer, True
        self._reads: deque[tuple[TrackedRead, Plan]] = deque()
        self._checksum_worker = ChecksumWorker(self._checksummer)
        self._reported_s = 0.0
        self._ends_at_once = False  # whether the last read did

    def probe(self, copies: list[tuple[int, int, int]], flow: Flow) -> None:
        """Make these copies, given as target, source and size. None is into the cache."""
        try:
            self._begin(np.array(copies, np.int64), plan_over([]))
            self._take_oldest(flow)
        except Exception:
            self._give_up()
            raise

    def receive(self, plan: Plan, flow: Flow, seal: bool) -> Seal:
        own = Pieces(plan)
        theirs = read_sources(own, self._control.expect(SourceAddresses, flow))
        if self._theirs is not None:
            if self._peer.prefers_packed(max(own.runs, theirs.runs), own.size_bytes):
                with self._staging.borrow(self._sender, self._control, flow) as buffers:
                    if buffers is not None:
                        return self._receive_packed(plan, flow, buffers, *self._theirs)
            self._control.send(PackRequest(0))
        return self._receive_in_place(own, theirs, flow)

    def close(self) -> None:
        self._checksum_worker.close()
        if self._owns_peer:
            self._owns_peer = False
            self._peer.close()

    def _receive_packed(
        self, plan: Plan, flow: Flow, buffers: BufferPair, source: int, source_bytes: int
    ) -> Seal:
        """A read that cannot be stopped writes only our buffers, so no block is quarantined."""
        limit_bytes = self._staging.buffer_bytes
        targets = [self._staging.address + offset for offset in buffers.offsets]
        to_fill, to_empty = itertools.cycle(targets), itertools.cycle(targets)

        def unpack_oldest() -> None:
            part = self._take_oldest(flow)
            self._control.send(BufferUnpacked())
            self._checksummer.add(part, flow, Copy.SCATTER, next(to_empty))

        self._control.send(PackRequest(limit_bytes))
        parts = PackedParts(source_bytes, limit_bytes)
        try:
            for part, offset, size in parts.of(self._control, plan, flow):
                self._begin(np.array([[next(to_fill), source + offset, size]], np.int64), part)
                if len(self._reads) == len(targets):
                    unpack_oldest()
            while self._reads:
                unpack_oldest()
        except Exception:
            buffers.quiet = self._give_up()
            raise
        return self._control.expect_seal(flow)

    def _receive_in_place(self, own: Pieces, theirs: Pieces, flow: Flow) -> Seal:
        try:
            self._read(own, theirs, flow)
        except Exception as error:
            if (quiet := self._give_up()) is not None:
                raise Unsettled(error, quiet) from error
            raise
        finally:
            self._checksum_worker.settle()
        self._control.send(ReadProgress(all=True))
        return self._control.expect_seal(flow)

    def _read(self, own: Pieces, theirs: Pieces, flow: Flow) -> None:
        self._reported_s = time.monotonic()
        limit_bytes = self._checksummer.batch_bytes
        early_bytes = _EARLY_BATCHES_JOINED * limit_bytes if self._ends_at_once else 0
        for batch in batches(own, theirs, limit_bytes, self._peer.max_copies, early_bytes):
            flow.raise_if_stopped()
            # One that has ended already is checksummed now, while the CPU's caches have it.
            while len(self._reads) >= _IN_FLIGHT or self._oldest_has_ended():
                self._checksum_worker.begin(self._take_oldest(flow), flow)
            self._begin(batch.copies, batch.part)
            self._report_progress()
        while len(self._reads) > 1:
            self._checksum_worker.begin(self._take_oldest(flow), flow)
            self._report_progress()
        if self._reads:
            self._checksum_worker.finish(self._take_oldest(flow), flow)

    def _begin(self, copies: Integers, part: Plan) -> None:
        self._reads.append((tracked := TrackedRead(self._peer.read(copies)), part))
        self._ends_at_once = tracked.poll() is ReadState.DONE

    def _oldest_has_ended(self) -> bool:
        return bool(self._reads) and self._reads[0][0].poll() is not ReadState.IN_PROGRESS

    def _take_oldest(self, flow: Flow) -> Plan:
        tracked, part = self._reads[0]
        self._control.wait(flow, partial(_has_ended, tracked))
        if tracked.poll() is not ReadState.DONE:
            raise OSError(tracked.read.problem)
        self._reads.popleft()
        return part

    def _report_progress(self) -> None:
        """The sender cannot see the read, and would take a long one for a stall."""
        if (now_s := time.monotonic()) - self._reported_s > _KEEP_ALIVE_S:
            self._control.send(ReadProgress(all=False))
            self._reported_s = now_s

    def _give_up(self) -> Future[None] | None:
        reads, self._reads = self._reads, deque()
        if (quiet := self._orphans.settle(tracked for tracked, _ in reads)) is not None:
            # If the peer were closed now, the library could not tell when the reads end.
            self._owns_peer = False
            quiet.add_done_callback(lambda _: self._peer.close())
        return quiet


def _has_ended(tracked: TrackedRead, sleep_s: float) -> bool:
    if tracked.poll() is ReadState.IN_PROGRESS:
        time.sleep(sleep_s)
    return tracked.poll() is not ReadState.IN_PROGRESS
