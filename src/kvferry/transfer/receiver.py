"""`Receiver`: pulls offers into its own blocks."""

import contextlib
import operator
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from kvferry.errors import ConfigError, Failure, TransferError, UsageError
from kvferry.layout import Blocks, Cache, Cuts, Place, Plan
from kvferry.layout.matching import check_covered
from kvferry.protocol.ids import new_id
from kvferry.protocol.proof import Seal
from kvferry.protocol.readers import (
    Finish,
    PullRange,
    QuarantineBlocks,
    ReaderAction,
    ReaderTable,
    ScheduleRead,
    SendNotice,
)
from kvferry.protocol.tickets import Endpoint, Ticket
from kvferry.transfer import arguments, lifetime
from kvferry.transfer.client_connection import ActiveRead, ClientConnection, ReadTarget
from kvferry.transfer.driver import Deferred, TableDriver, TransferFuture
from kvferry.transfer.memory import Fences
from kvferry.transfer.notices import NoticeSender
from kvferry.transfer.offer_waiter import OfferWaiter, Wait
from kvferry.transfer.peer_workers import PeerWorkers
from kvferry.transfer.planners import ConvertingPlanner, Planner, SameLayoutPlanner, count_blocks
from kvferry.transfer.secret import load_secret
from kvferry.transfer.striping import StripedRead, Striper
from kvferry.transport import Flow, Transports, Wire

CONNECTIONS_PER_SENDER = 4


class Pulled(msgspec.Struct, frozen=True):
    """The result of a pull that succeeded."""

    size_bytes: int
    seconds: float
    transport: str


class Pull(TransferFuture[Pulled]):
    """The future of one pull. Once it is done, even by failure, nothing writes its blocks.

    Some transports cannot stop a read from a frozen sender. Then `quarantined` gets the error as
    its result, so that the caller can go on without these blocks. The pull is done only later.
    """

    def __init__(self, receiver: "Receiver") -> None:
        super().__init__()
        self.quarantined: futures.Future[TransferError] = TransferFuture()
        self._is_quarantined = False
        self._receiver = receiver
        self._parts: list[_PullPart] = []
        self._open_parts = 0
        self._error: TransferError | None = None
        self._blocks: list[list[int]] = []
        self._size_bytes = 0  # of those blocks
        self._fences: Fences = ()
        self._began_s = 0.0

    def into(
        self,
        blocks: Blocks,
        *,
        skip: int | Sequence[int] = 0,
        tokens: int | None = None,
        timeout_s: float = arguments.PULL_TIMEOUT_S,
        opened: bool = False,
        stall_s: float | None = None,
    ) -> None:
        """Begin a pull from `Receiver.reserve`. The arguments are those of `Receiver.pull`.

        Say `opened` after `Receiver.wait`. The pull then fails at once if the offer is gone again.
        With `stall_s` it fails after that long with neither blocks nor a `Sender.note_progress`.
        """
        receiver = self._receiver
        checked, wanted = receiver._check_range(
            blocks, skip, tokens, timeout_s, keep_if_unfit=False
        )
        if stall_s is not None:
            wanted = replace(wanted, stall_s=arguments.check_seconds("stall_s", stall_s))
        with receiver._driver as now_s:
            receiver._check_unused(checked)
            receiver._begin(self, checked, wanted, now_s, opened)

    def outcome(self) -> Pulled:
        """Like `result`, but a quarantined pull raises its error at once, before it is `done`."""
        ends: list[futures.Future[Any]] = [self, self.quarantined]
        futures.wait(ends, return_when=futures.FIRST_COMPLETED)
        if not self.done():
            raise self.quarantined.result()
        return self.result()

    def cancel(self) -> bool:
        """The pull fails as `cancelled` only once its writes stop, so this returns False."""
        self._receiver._fail(self, TransferError(Failure.CANCELLED, "the pull was cancelled"))
        return False


@dataclass(eq=False)
class _PullPart:
    """What a pull reads from one sender. To the table, it is a reader."""

    pull: Pull
    is_first: bool  # Whether its sender is the ticket's first.
    is_early: bool  # as its ticket is
    id: str = field(default_factory=new_id)
    active_read: ActiveRead | StripedRead | None = None


class Receiver(lifetime.Closable):
    """Fills the blocks of `layers` (name -> array or tensor whose first axis is the block)."""

    def __init__(
        self,
        layers: Mapping[str, Any],
        *,
        secret: str | bytes | None = None,
        transport: str = "auto",
        max_hold_s: float = arguments.MAX_HOLD_S,
        rank: int = 0,
        groups: Sequence[Sequence[str]] | None = None,
        traits: Mapping[str, object] | None = None,
        device: str | None = None,
        cuts: Mapping[str, Cuts] | None = None,
        place: Place | None = None,
        trusted_network: bool = False,
        host: str = "127.0.0.1",
    ) -> None:
        self._cache = Cache(layers, groups, traits, cuts, place)
        self._memory = arguments.make_memory(self._cache, device)
        self._cache.check_writable()
        self._zeroed = [
            (group, view)
            for group, views in enumerate(self._cache.groups)
            for view in views
            if view.layer.cuts and view.layer.cuts.needs_zeroing
        ]
        self._secret = load_secret(secret)
        self._rank = arguments.check_count("rank", rank)
        self._table = ReaderTable(arguments.check_seconds("max_hold_s", max_hold_s, ConfigError))
        site = arguments.make_site(
            self._cache, host, self._secret, trusted_network, is_sender=False
        )
        self._transports = Transports(transport, site)
        connect = partial(
            ClientConnection,
            secret=self._secret,
            make_planner=self._make_planner,
            transports=self._transports,
        )
        self._closed = False
        self._parts: dict[str, _PullPart] = {}
        self._in_use: list[set[int]] = [set() for _ in self._cache.groups]
        self._workers = PeerWorkers("kvferry-pull", CONNECTIONS_PER_SENDER, connect, self._run)
        self._striper = Striper(connect, self._memory.max_stripes)
        self._thread_state = threading.local()
        self._notices, self._offer_waiter = NoticeSender(self._secret), OfferWaiter(self._secret)
        self._driver = TableDriver(self._table, self._act, "kvferry-deadlines")
        lifetime.opened(self)

    def pull(
        self,
        ticket: str,
        blocks: Blocks,
        *,
        binding: bytes,
        timeout_s: float = arguments.PULL_TIMEOUT_S,
        skip: int | Sequence[int] = 0,
        tokens: int | None = None,
    ) -> Pull:
        """Copy an offer, less its first `skip` blocks, into `blocks`. It must fit exactly.

        Wrong arguments raise UsageError here. Everything else is the pull's TransferError.
        """
        checked, wanted = self._check_range(blocks, skip, tokens, timeout_s, keep_if_unfit=True)
        return self._reserve(ticket, binding, (checked, wanted))

    def reserve(self, ticket: str, *, binding: bytes) -> Pull:
        """Keep an offer's lease alive until there are blocks for it: see `Pull.into`."""
        return self._reserve(ticket, binding, None)

    def wait(
        self, ticket: str, *, timeout_s: float = arguments.MAX_HOLD_S, stall_s: float | None = None
    ) -> Wait:
        """A future that is done when an early ticket's handoff has an offer, for any binding.

        With `stall_s` it fails after that long with no `Sender.note_progress`.
        """
        if stall_s is not None:
            stall_s = arguments.check_seconds("stall_s", stall_s)
        timeout_s = arguments.check_seconds("timeout_s", timeout_s)
        return self._offer_waiter.wait(self._secret.signer.verify(ticket), timeout_s, stall_s)

    def close(self) -> None:
        """Cancel every pull. Returns when nothing writes the cache any more."""
        if self._driver.inherited:
            return
        with self._driver:
            self._closed = True
            pulls = [part.pull for part in self._parts.values()]
            self._table.close()
        for pull in pulls:
            with contextlib.suppress(TransferError):
                pull.outcome()
        self._workers.close()
        self._striper.workers.close()
        self._transports.close()  # which ends what is quarantined
        futures.wait(pulls)
        self._driver.close()
        self._notices.close()
        self._offer_waiter.close()
        lifetime.closed(self)

    def _check_range(
        self, blocks: Blocks, skip: Any, tokens: int | None, timeout_s: float, keep_if_unfit: bool
    ) -> tuple[list[list[int]], PullRange]:
        # At the end of a chunk, local attention needs none of its blocks.
        checked = self._cache.check(blocks, allow_empty=self._cache.has_cuts)
        start = arguments.check_skip(skip, len(checked))
        stop = tuple(map(operator.add, start, map(len, checked)))
        tokens = None if tokens is None else arguments.check_count("tokens", tokens)
        timeout_s = arguments.check_seconds("timeout_s", timeout_s)
        if self._cache.has_cuts:
            layers = [group[0] for group in self._cache.layout.groups]
            if tokens is None or stop != tuple(count_blocks(one, tokens) for one in layers):
                raise UsageError(f"a cache with cuts needs `tokens`, which {stop} blocks must hold")
        return checked, PullRange(start, stop, tokens, timeout_s, keep_if_unfit)

    def _reserve(
        self, ticket: str, binding: bytes, target: tuple[list[list[int]], PullRange] | None
    ) -> Pull:
        arguments.check_binding(binding)
        pull = Pull(self)
        try:
            parsed = self._secret.signer.verify(ticket)
        except TransferError as error:
            pull.set_exception(error)
            return pull
        with self._driver as now_s:
            if self._closed:
                raise UsageError("this receiver is closed")
            if target is not None:
                self._check_unused(target[0])
            for sender, share in self._shares(parsed):
                pull._parts.append(part := _PullPart(pull, sender == 0, parsed.early))
                self._parts[part.id] = part
                self._table.reserve(part.id, parsed, sender, binding, now_s, share)
            pull._open_parts = len(pull._parts)
            if target is not None:
                self._begin(pull, *target, now_s, opened=False)
        return pull

    def _shares(self, ticket: Ticket) -> list[tuple[int, tuple[int, int]]]:
        """Each sender to read from, and which of how many of its readers we are."""
        if not self._cache.has_cuts:
            return [(self._rank, (0, 1))]
        own, ranks = self._cache.layout.place, max(len(ticket.senders) // ticket.stages, 1)
        # Any of the ranks that share their heads' tokens may hold some of ours.
        shards = 1 if ranks % ticket.shards else ticket.shards
        groups, shares = own.peers(ranks // shards), []
        for rank in range(groups.start * shards, groups.stop * shards):
            readers = Place(rank, ranks).among_groups(shards).peers(own.ranks)
            share = own.stage * len(readers) + readers.index(own.rank), own.stages * len(readers)
            shares += [(sender, share) for sender in range(rank, len(ticket.senders), ranks)]
        return shares

    def _make_planner(self, senders: bytes) -> Planner:
        if self._cache.has_cuts:
            return ConvertingPlanner(self._cache, senders)
        self._cache.layout.check_senders(senders)
        return SameLayoutPlanner(self._cache)

    def _check_unused(self, blocks: list[list[int]]) -> None:
        for in_use, ids in zip(self._in_use, blocks, strict=True):
            if not in_use.isdisjoint(ids):
                block = min(in_use.intersection(ids))
                raise UsageError(f"block id {block} is the target of a pull that is not done")

    def _begin(
        self, pull: Pull, blocks: list[list[int]], wanted: PullRange, now_s: float, opened: bool
    ) -> None:
        if not pull._open_parts:
            return
        self._zero_last_blocks(blocks, wanted.tokens or 0)
        fence = self._memory.fence()  # work that is queued already may still use the blocks
        for part in pull._parts:
            # The other senders open their offers a moment later.
            seen = opened and part.is_first
            self._table.pull(part.id, replace(wanted, opened=True) if seen else wanted, now_s)
        pull._blocks, pull._fences, pull._began_s = blocks, (fence,), now_s
        pull._size_bytes = self._cache.size_bytes(blocks)
        for in_use, ids in zip(self._in_use, blocks, strict=True):
            in_use.update(ids)

    def _zero_last_blocks(self, blocks: list[list[int]], tokens: int) -> None:
        """A sender with other blocks fills only part of these, and we do not know it yet."""
        for group, view in self._zeroed:
            if blocks[group] and tokens % view.layer.block_tokens:
                view.zero(blocks[group][-1])

    def _fail(self, pull: Pull, error: TransferError) -> None:
        with self._driver:
            for part in pull._parts:
                self._table.fail(part.id, error)

    def _dispatch(self, part: _PullPart, sender: Endpoint) -> None:
        def send_if_connected(connection: ClientConnection) -> None:
            if connection.is_open:
                self._send_request(connection, part)

        if not self._workers.submit(sender, part, send_if_connected):
            self._fail(part.pull, TransferError(Failure.BUSY, f"too many pulls from {sender}"))

    def _send_request(self, connection: ClientConnection, part: _PullPart) -> None:
        with self._driver as now_s:
            if (read := self._table.start(part.id, now_s)) is None:
                return
            size_bytes = part.pull._size_bytes // len(part.pull._parts)
            active_read = self._striper.begin(connection, read, size_bytes, part.is_early)
            part.active_read = active_read
        active_read.send_request()

    def _run(self, connection: ClientConnection, part: _PullPart) -> None:
        if part.active_read is None and part.id in self._parts:
            try:
                connection.open()
            except TransferError as error:
                self._fail(part.pull, error)
            else:
                self._send_request(connection, part)
        if (active_read := part.active_read) is None:
            return
        on_wait = partial(self._workers.add_worker, connection.sender)
        pull, on_progress = part.pull, partial(self._on_progress, part)

        def receive(wire: Wire, plan: Plan, flow: Flow) -> Seal:
            return self._memory.receive(wire, plan, flow, pull._fences)

        failure = active_read.finish(ReadTarget(pull._blocks, receive, on_wait, on_progress))
        self._thread_state.connection = connection
        if active_read.quiet is None or failure is None:
            self._on_quiet(part, failure)
            return
        with self._driver:
            self._table.on_unsettled(part.id, failure)
        active_read.quiet.add_done_callback(lambda _: self._on_quiet(part, failure))

    def _on_progress(self, part: _PullPart) -> None:
        with self._driver as now_s:
            self._table.on_progress(part.id, now_s)

    def _on_quiet(self, part: _PullPart, failure: TransferError | None) -> None:
        with self._driver:
            self._table.on_quiet(part.id, failure)

    def _act(self, action: ReaderAction) -> Deferred | None:
        if isinstance(action, SendNotice):
            return partial(self._send_notice, action)
        if isinstance(action, Finish):
            return self._finish(self._parts.pop(action.reader).pull, action.error)
        part = self._parts[action.reader]
        if isinstance(action, QuarantineBlocks):
            was, part.pull._is_quarantined = part.pull._is_quarantined, True
            part.pull._error = error = part.pull._error or action.error
            return None if was else partial(self._quarantine, part.pull, error)
        if isinstance(action, ScheduleRead):
            part.active_read = None  # of an earlier try
            return partial(self._dispatch, part, action.sender)
        assert part.active_read is not None
        part.active_read.interrupt()
        return None

    def _quarantine(self, pull: Pull, error: TransferError) -> None:
        self._fail(pull, error)
        pull.quarantined.set_result(error)

    def _send_notice(self, action: SendNotice) -> None:
        notice = action.notice
        # A worker that has just read from this sender has a free connection to it at hand.
        connection: ClientConnection | None = getattr(self._thread_state, "connection", None)
        if not (connection and connection.sender == action.sender and connection.try_send(notice)):
            self._notices.submit(action.sender, notice)

    def _finish(self, pull: Pull, error: TransferError | None) -> Deferred | None:
        """One part has ended. The pull ends with the last, and a failure stops the others."""
        pull._open_parts -= 1
        pull._error = pull._error or error
        if pull._open_parts:
            return None if error is None else partial(self._fail, pull, error)
        for in_use, ids in zip(self._in_use, pull._blocks, strict=False):
            in_use.difference_update(ids)
        reads, pull._parts = [part.active_read for part in pull._parts if part.active_read], []
        if pull._error is not None:
            return partial(pull.set_exception, pull._error)
        return partial(self._succeed, pull, reads, time.monotonic() - pull._began_s)

    def _succeed(self, pull: Pull, reads: list[ActiveRead | StripedRead], seconds: float) -> None:
        size_bytes = pull._size_bytes
        if self._cache.has_cuts:
            size_bytes = sum(one.size_bytes for one in reads)
            matches = [r.planner.match for r in reads if isinstance(r.planner, ConvertingPlanner)]
            try:
                check_covered(self._cache.layout, matches)
            except TransferError as error:
                pull.set_exception(error)
                return
        pull.set_result(Pulled(size_bytes, seconds, reads[0].transport))
