"""The handoffs of one engine, as its scheduler sees them: which request waits for what.

An export is announced when its request is first scheduled, so the offer exists on every rank
before a ticket can. Its blocks are named only when the request has finished. Until then
preemption and lost steps cannot harm it, because it holds nothing. One that streams its blocks
earlier is stopped instead, and announced anew. Its readers cannot succeed before it is filled.

An import is reserved when its request arrives, which keeps the lease alive while the request
queues. With an early ticket, it is given blocks only when the offer has been opened. It is loaded
at most once: a request that failed or was preempted recomputes. If a rank cannot stop a failed load
from writing, the import ends all the same, and a second job waits until its blocks are quiet.

Requests are named by tokens of the caller's choosing.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from kvferry.protocol.ledger import Ledger, Order, Report, Verdict

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True, slots=True)
class Inputs:
    """The scheduler's part of a binding. A rank adds the weights that it really has."""

    digest: bytes
    adapter: int | None = None


@dataclass(frozen=True, slots=True)
class Announce:
    handoff: str
    inputs: Inputs


@dataclass(frozen=True, slots=True)
class Fill:
    blocks: list[list[int]]
    tokens: int
    skip: list[int] | None = None


@dataclass(frozen=True, slots=True)
class Stream:
    """Blocks of an export that one step finishes, after `first` of each group.

    It is no order: it is true only of its own step, so it is never repeated.
    """

    job: int
    first: list[int]
    blocks: list[list[int]]


@dataclass(frozen=True, slots=True)
class Await:
    """Wait until the offer of an early ticket has been opened."""

    ticket: str


@dataclass(frozen=True, slots=True)
class Reserve:
    ticket: str
    inputs: Inputs


@dataclass(frozen=True, slots=True)
class Load:
    blocks: list[list[int]]
    skip: list[int]
    tokens: int
    awaited: bool = False


@dataclass(frozen=True, slots=True)
class Abandon:
    """Cancel a whole handoff at its sender."""

    ticket: str


@dataclass(frozen=True, slots=True)
class Watch:
    """Wait until the quarantined blocks of an import's job are quiet."""

    job: int


Task = Announce | Fill | Await | Reserve | Load | Abandon | Watch


@dataclass(frozen=True, slots=True)
class Ended(Generic[K]):
    """An export or import is over, and quiet on every rank unless it is `verdict.quarantined`."""

    request: K
    began: Announce | Reserve
    blocks: Fill | Load | None  # if set, the engine has been waiting for this end
    verdict: Verdict


@dataclass(slots=True)
class _Handoff(Generic[K]):
    request: K
    began: Announce | Reserve
    blocks: Fill | Load | None = None


class Coordinator(Generic[K]):
    def __init__(self, ranks: int) -> None:
        self._ledger: Ledger[Task] = Ledger(ranks)
        self._handoffs: dict[int, _Handoff[K]] = {}
        self._exports: dict[K, int] = {}
        self._imports: dict[K, int] = {}
        self._waits: dict[K, int] = {}
        self._waiting: dict[int, K] = {}
        self._quarantined: dict[int, Load] = {}
        self._cleared: list[Load] = []

    def __len__(self) -> int:
        by_job = (
            len(self._ledger) + len(self._handoffs) + len(self._waiting) + len(self._quarantined)
        )
        return by_job + len(self._exports) + len(self._imports) + len(self._waits)

    @property
    def needs_steps(self) -> bool:
        """Whether an idle engine must go on stepping, since only steps carry orders and reports."""
        if self._quarantined:
            return True
        return self._ledger.needs_steps or any(one.blocks for one in self._handoffs.values())

    def orders(self) -> list[Order[Task]]:
        return self._ledger.orders()

    def unfilled(self) -> dict[K, int]:
        """The job of each export whose request is still running."""
        return self._exports

    def announce(self, request: K, task: Announce) -> None:
        self._exports[request] = job = self._ledger.start(task)
        self._handoffs[job] = _Handoff(request, task)

    def fill(self, request: K, task: Fill) -> bool:
        """True if the blocks must now be held until the export has `Ended`."""
        return self._name_blocks(self._exports.pop(request, None), task)

    def reserve(self, request: K, task: Reserve) -> None:
        self._imports[request] = job = self._ledger.start(task, fail_fast=True)
        self._handoffs[job] = _Handoff(request, task)

    def wait(self, request: K, task: Await) -> None:
        self._waits[request] = job = self._ledger.start(task)
        self._waiting[job] = request

    def is_waiting(self, request: K) -> bool:
        return request in self._waits

    def can_load(self, request: K) -> bool:
        job = self._imports.get(request)
        return job is not None and self._handoffs[job].blocks is None

    def load(self, request: K, task: Load) -> None:
        """The blocks belong to the ranks until the import has `Ended`."""
        assert self.can_load(request)
        self._name_blocks(self._imports[request], task)

    def stop_export(self, request: K) -> None:
        if (job := self._exports.pop(request, None)) is not None:
            self._ledger.stop(job)

    def stop_import(self, request: K) -> None:
        for jobs in (self._imports, self._waits):
            if (job := jobs.pop(request, None)) is not None:
                self._ledger.stop(job)

    def abandon(self, ticket: str) -> None:
        # Stopped at once, since only that keeps an idle engine stepping until the ranks report.
        self._ledger.stop(self._ledger.start(Abandon(ticket)))

    def on_reports(self, reports: Iterable[Report]) -> list[Ended[K]]:
        ended = []
        for verdict in self._ledger.on_reports(reports):
            if (waited := self._waiting.pop(verdict.job, None)) is not None:
                self._waits.pop(waited, None)  # If it failed, the load will fail and say why.
            if (load := self._quarantined.pop(verdict.job, None)) is not None:
                self._cleared.append(load)
            if (handoff := self._handoffs.pop(verdict.job, None)) is None:
                continue
            jobs = self._exports if isinstance(handoff.began, Announce) else self._imports
            if jobs.get(handoff.request) == verdict.job:  # and not a later export of it
                del jobs[handoff.request]
            if isinstance(handoff.began, Reserve):
                self.stop_import(handoff.request)
            if verdict.quarantined and isinstance(handoff.blocks, Load):
                self._quarantined[self._ledger.start(Watch(verdict.job))] = handoff.blocks
            ended.append(Ended(handoff.request, handoff.began, handoff.blocks, verdict))
        return ended

    def take_cleared(self) -> list[Load]:
        """The quarantined loads that have become quiet on every rank."""
        cleared, self._cleared = self._cleared, []
        return cleared

    def _name_blocks(self, job: int | None, task: Fill | Load) -> bool:
        if job is None:
            return False
        self._handoffs[job].blocks = task
        self._ledger.extend(job, task)
        return True
