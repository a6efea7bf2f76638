"""The transfers of one worker rank.

Only the engine's own thread calls into this module, and no call waits for a peer or raises.
"""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from kvferry.errors import Failure, TransferError, UsageError
from kvferry.protocol.coordinator import (
    BindingInputs,
    CancelHandoff,
    CancelOffers,
    EvictOffer,
    FillOffer,
    OpenOffer,
    RenewOffers,
    ReservePull,
    StartPull,
    StreamBlocks,
    Task,
    WaitForOffer,
    WatchQuarantine,
)
from kvferry.protocol.ledger import OK, Command, Outcome, RankLedger, RankReport, Stop
from kvferry.protocol.offers import Ending
from kvferry.transfer import Canceller, Offer, Pull, Pulled, Receiver, Sender, Wait
from kvferry.transfer.arguments import MAX_HOLD_S

T = TypeVar("T")

logger = logging.getLogger(__name__)


@dataclass
class _Job:
    handle: Offer | Pull | Wait
    inputs: BindingInputs
    cause: Outcome | None = None  # why we stopped it ourselves
    written: Any = None  # a fence after the last step that wrote its blocks
    streamed: list[list[int]] | None = None


class RankTransfers:
    """The offers and pulls of one rank: runs the scheduler's tasks, and reports how they ended."""

    def __init__(
        self,
        rank: int,
        sender: Sender | None,
        receiver: Receiver | None,
        canceller: Canceller,
        bind: Callable[[BindingInputs], bytes],
        pull_timeout_s: float,
        max_hold_s: float = MAX_HOLD_S,
        groups: Sequence[int] = (0,),
        check_cached: Callable[[BindingInputs], None] = lambda _: None,
        on_job_ended: Callable[[], None] = lambda: None,
    ) -> None:
        """`groups` are the indices of the KV cache groups in which this rank has layers.

        `check_cached` raises a TransferError for a prefix that other weights may have computed.
        Any thread may call `on_job_ended`, once the next report is sure to have the outcome.
        """
        self._check_cached, self._on_job_ended = check_cached, on_job_ended
        self._is_first, self._max_hold_s, self._groups = rank == 0, max_hold_s, groups
        self._streaming: dict[int, Offer] = {}  # whose blocks the present step writes
        self._layers_written: set[str] = set()
        self.sender, self._receiver, self._canceller = sender, receiver, canceller
        self._bind, self._pull_timeout_s = bind, pull_timeout_s
        self._ledger: RankLedger[Task] = RankLedger(rank)
        self._jobs: dict[int, _Job] = {}
        self._quarantined: dict[int, Pull] = {}  # by the job that has been reported
        self._ended: deque[tuple[int, Future[Any]]] = deque()  # filled by the transfer threads

    def __len__(self) -> int:
        return len(self._jobs) + len(self._ledger) + len(self._quarantined)

    @property
    def has_ended_jobs(self) -> bool:
        """Whether a job has ended since the last report."""
        return bool(self._ended)

    def execute(self, commands: list[Command[Task]]) -> None:
        for job, task in self._ledger.take(commands):
            self._guarded(job, partial(self._run_task, job, task))

    def stream(self, streams: list[StreamBlocks]) -> None:
        """Begin a step. Whatever the last one was to write is written."""
        if self.sender is not None:
            self.sender.note_progress()
        for offer in self._streaming.values():
            if not offer.released.done():
                with suppress(UsageError):  # It may have been filled just now.
                    offer.fill([], last=False)
        self._streaming, self._layers_written = {}, set()
        for stream in streams:
            state = self._jobs.get(stream.job)
            if state is not None and isinstance(state.handle, Offer):
                self._guarded(stream.job, partial(self._stream, state, state.handle, stream))

    def on_layer(self, name: str) -> bool:
        """The step's work on this layer has been queued on the device.

        False if the layer has run before in this step. It may then have been read too early,
        so the offers that were being written have been withdrawn.
        """
        if not self._streaming or self.sender is None:
            return True
        if name in self._layers_written:
            for job in self._streaming:
                self._fail(job, Outcome(Ending.WITHDRAWN.value, f"{name} was written again"))
            return False
        self._layers_written.add(name)
        fence = self.sender.fence()
        for offer in self._streaming.values():
            with suppress(UsageError):  # It may be a layer that shares another's cache.
                offer.add_layer(name, after=fence)
        return True

    def mark_written(self, jobs: list[int]) -> None:
        """The last step that was queued on the device writes these offers' blocks.

        By the time they are filled, a later and perhaps long step is queued too. A fence from now
        spares their readers the wait for it.
        """
        states = [self._jobs[job] for job in jobs if job in self._jobs]
        if states and self.sender is not None:
            fence = self.sender.fence()
            for state in states:
                state.written = fence

    def report(self) -> RankReport | None:
        while self._ended:
            job, future = self._ended.popleft()
            if (state := self._jobs.pop(job, None)) is None:
                continue  # It was reported when it was quarantined.
            if isinstance(pull := state.handle, Pull) and future is pull.quarantined:
                self._quarantined[job] = pull
                outcome = replace(state.cause or _failure(future.result()), quarantined=True)
            else:
                outcome = state.cause or _outcome(future)
            self._ledger.finish(job, outcome)
        return self._ledger.report()

    def drop_stale(self, adapter: int | None) -> None:
        """End the jobs that use this adapter, or with None all jobs: their weights are changing."""
        for job, state in self._jobs.items():
            if adapter in (None, state.inputs.adapter):
                self._fail(job, Outcome(Failure.WEIGHTS.value, "the weights changed meanwhile"))

    def close(self) -> None:
        for resource in (self.sender, self._receiver, self._canceller):
            if resource is not None:
                resource.close()

    def _guarded(self, job: int, work: Callable[[], None]) -> None:
        try:
            work()
        except TransferError as error:
            self._fail(job, _failure(error))
        except Exception as error:
            logger.exception("cannot run a transfer task from the scheduler")
            self._fail(job, _failure(error))

    def _run_task(self, job: int, task: Task | Stop) -> None:
        handle = state.handle if (state := self._jobs.get(job)) else None
        match task, handle:
            case OpenOffer(), _ if self.sender is None:  # another rank offers for all
                self._ledger.finish(job, Outcome(Ending.PULLED.value))
            case OpenOffer(handoff, inputs, owner), _:
                assert self.sender is not None
                if inputs.is_prefix:
                    self._check_cached(inputs)
                offer = self.sender.open(binding=self._bind(inputs), handoff=handoff, owner=owner)
                self._track(job, _Job(offer, inputs), offer.released)
            case ReservePull(ticket, inputs), _:
                assert self._receiver is not None
                pull = self._receiver.reserve(ticket, binding=self._bind(inputs))
                self._track(job, _Job(pull, inputs), pull, pull.quarantined)
            case WatchQuarantine(watched), _ if watched in self._quarantined:
                pull = self._quarantined.pop(watched)
                self._track(job, _Job(pull, BindingInputs(b"")), pull)
            case WaitForOffer(ticket), _ if self._is_first:
                assert self._receiver is not None
                wait = self._receiver.wait(
                    ticket, timeout_s=self._max_hold_s, stall_s=self._pull_timeout_s
                )
                self._track(job, _Job(wait, BindingInputs(b"")), wait)
            case WaitForOffer() | WatchQuarantine(), _:
                self._ledger.finish(job, Outcome(OK))
            case FillOffer() as fill, Offer() as offer:
                self._fill(self._jobs[job], offer, fill)
            case EvictOffer(may_give_up), Offer() as offer:
                offer.evict(may_give_up=may_give_up)
            case RenewOffers(handoff) | CancelOffers(handoff), _:
                if (sender := self.sender) is not None:
                    (sender.renew if isinstance(task, RenewOffers) else sender.cancel)(handoff)
                self._ledger.finish(job, Outcome(OK))
            case StartPull() as start, Pull() as pull:
                self._start(pull, start)
            case Stop(), Offer() | Pull() | Wait() as handle:
                _stop(handle)
            case CancelHandoff(ticket), _:
                self._canceller.cancel(ticket)
                self._ledger.finish(job, Outcome(OK))

    def _start(self, pull: Pull, start: StartPull) -> None:
        # A pull beside the prefill takes as long as that does, so the limit is on its pauses.
        pull.into(
            self._own_groups(start.blocks),
            skip=self._own_groups(start.skip),
            tokens=start.tokens,
            timeout_s=self._max_hold_s if start.awaited else self._pull_timeout_s,
            opened=start.awaited,
            stall_s=self._pull_timeout_s if start.awaited else None,
        )

    def _stream(self, state: _Job, offer: Offer, stream: StreamBlocks) -> None:
        streamed = state.streamed = state.streamed or [[] for _ in self._groups]
        if list(map(len, streamed)) != self._own_groups(stream.first):
            raise TransferError(Failure.CANCELLED, "a step that wrote the offer's blocks was lost")
        offer.fill_by_layer(blocks := self._own_groups(stream.blocks))
        for ids, more in zip(streamed, blocks, strict=True):
            ids += more
        self._streaming[stream.job] = offer

    def _fill(self, state: _Job, offer: Offer, fill: FillOffer) -> None:
        blocks, skip = (
            self._own_groups(fill.blocks),
            self._own_groups(fill.skip) if fill.skip else 0,
        )
        if state.streamed is not None:
            pairs = list(zip(blocks, state.streamed, strict=True))
            if any(ids[: len(sent)] != sent for ids, sent in pairs):
                raise TransferError(Failure.CANCELLED, "the request's blocks have changed")
            blocks = [ids[len(sent) :] for ids, sent in pairs]
        offer.fill(blocks, tokens=fill.tokens, after=state.written, skip=skip)

    def _own_groups(self, by_group: list[T]) -> list[T]:
        return [by_group[group] for group in self._groups]

    def _track(self, job: int, state: _Job, *futures: Future[Any]) -> None:
        self._jobs[job] = state
        for future in futures:
            future.add_done_callback(partial(self._on_done, job))

    def _on_done(self, job: int, future: Future[Any]) -> None:
        self._ended.append((job, future))
        self._on_job_ended()

    def _fail(self, job: int, cause: Outcome) -> None:
        if (state := self._jobs.get(job)) is None:
            self._ledger.finish(job, cause)
            return
        state.cause = state.cause or cause  # reported only when nothing uses the job's blocks
        _stop(state.handle)


def _stop(handle: Offer | Pull | Wait) -> None:
    if isinstance(handle, Offer):
        handle.withdraw()
    else:
        handle.cancel()


def _outcome(future: Future[Any]) -> Outcome:
    if (error := future.exception()) is not None:
        return _failure(error)
    result = future.result()
    if isinstance(result, Pulled):
        return Outcome(OK, "", result.size_bytes, result.seconds, result.transport)
    return Outcome(OK if result is None else result.value)


def _failure(error: BaseException) -> Outcome:
    if isinstance(error, TransferError):
        return Outcome(error.code.value, error.detail)
    return Outcome(Failure.OTHER.value, repr(error))
