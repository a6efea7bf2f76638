"""One rank of an engine: carries out the scheduler's orders, and reports what has ended.

Only the engine's own thread calls it, and no call waits for a peer or raises.
"""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from kvferry.errors import Failure, TransferError
from kvferry.protocol.coordinator import Abandon, Announce, Fill, Inputs, Load, Reserve, Task
from kvferry.protocol.ledger import OK, Desk, Order, Outcome, Report, Stop
from kvferry.protocol.offers import Ending
from kvferry.transfer import Canceller, Offer, Pull, Pulled, Receiver, Sender

logger = logging.getLogger(__name__)


@dataclass
class _Job:
    handle: Offer | Pull
    inputs: Inputs
    cause: Outcome | None = None  # why we stopped it ourselves
    written: Any = None  # a fence after the last step that wrote its blocks


class Rank:
    def __init__(
        self,
        rank: int,
        sender: Sender | None,
        receiver: Receiver | None,
        canceller: Canceller,
        bind: Callable[[Inputs], bytes],
        pull_timeout_s: float,
    ) -> None:
        self.sender, self._receiver, self._canceller = sender, receiver, canceller
        self._bind, self._pull_timeout_s = bind, pull_timeout_s
        self._desk: Desk[Task] = Desk(rank)
        self._jobs: dict[int, _Job] = {}
        self._ended: deque[tuple[int, Future[Any]]] = deque()  # filled by the transfer threads

    def __len__(self) -> int:
        return len(self._jobs) + len(self._desk)

    def take(self, orders: list[Order[Task]]) -> None:
        for job, task in self._desk.take(orders):
            try:
                self._carry_out(job, task)
            except TransferError as error:
                self._fail(job, _failure(error))
            except Exception as error:
                logger.exception("cannot carry out %s", type(task).__name__)
                self._fail(job, _failure(error))

    def mark_written(self, jobs: list[int]) -> None:
        """The step that was just queued on the device writes these exports' blocks.

        By the time they are filled, a later and perhaps long step is queued too. A fence from now
        spares their readers the wait for it.
        """
        states = [self._jobs[job] for job in jobs if job in self._jobs]
        if states and self.sender is not None:
            fence = self.sender.fence()
            for state in states:
                state.written = fence

    def report(self) -> Report | None:
        while self._ended:
            job, future = self._ended.popleft()
            self._desk.finish(job, self._jobs.pop(job).cause or _outcome(future))
        return self._desk.report()

    def drop_stale(self, adapter: int | None) -> None:
        """End the jobs that use this adapter, or with None all jobs: their weights are changing."""
        for job, state in self._jobs.items():
            if adapter in (None, state.inputs.adapter):
                self._fail(job, Outcome(Failure.WEIGHTS.value, "the weights changed meanwhile"))

    def close(self) -> None:
        for end in (self.sender, self._receiver, self._canceller):
            if end is not None:
                end.close()

    def _carry_out(self, job: int, task: Task | Stop) -> None:
        handle = state.handle if (state := self._jobs.get(job)) else None
        match task, handle:
            case Announce(), _ if self.sender is None:  # another rank offers for all
                self._desk.finish(job, Outcome(Ending.PULLED.value))
            case Announce(handoff, inputs), _:
                assert self.sender is not None
                offer = self.sender.open(binding=self._bind(inputs), handoff=handoff)
                self._track(job, _Job(offer, inputs), offer.released)
            case Reserve(ticket, inputs), _:
                assert self._receiver is not None
                pull = self._receiver.reserve(ticket, binding=self._bind(inputs))
                self._track(job, _Job(pull, inputs), pull)
            case Fill(blocks, tokens), Offer() as offer:
                offer.fill(blocks, tokens=tokens, after=self._jobs[job].written)
            case Load(blocks, skip, tokens), Pull() as pull:
                pull.into(blocks, skip=skip, tokens=tokens, timeout_s=self._pull_timeout_s)
            case Stop(), Offer() | Pull() as handle:
                _stop(handle)
            case Abandon(ticket), _:
                self._canceller.cancel(ticket)
                self._desk.finish(job, Outcome(OK))

    def _track(self, job: int, state: _Job, future: Future[Any]) -> None:
        self._jobs[job] = state
        future.add_done_callback(lambda _: self._ended.append((job, future)))

    def _fail(self, job: int, cause: Outcome) -> None:
        if (state := self._jobs.get(job)) is None:
            self._desk.finish(job, cause)
            return
        state.cause = state.cause or cause  # reported when the job is quiet, not before
        _stop(state.handle)


def _stop(handle: Offer | Pull) -> None:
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
    return Outcome(result.value)


def _failure(error: BaseException) -> Outcome:
    if isinstance(error, TransferError):
        return Outcome(error.code.value, error.detail)
    return Outcome(Failure.OTHER.value, repr(error))
