"""The handoffs of one engine, as its scheduler sees them: which request waits for what.

An offer is opened when its request is first scheduled, so it exists on every rank before a ticket
can. It is filled with blocks only when the request has finished. Until then it holds nothing, so
preemption and lost steps cannot harm it. An offer that streams its blocks earlier is stopped on
preemption, and opened again. Its readers cannot succeed before it is filled.

A pull is reserved when its request arrives, which renews the lease while the request queues. With
an early ticket, it gets blocks only when the offer has been opened. It starts at most once: a
request that failed or was preempted recomputes. If a rank cannot stop a failed pull from writing,
the pull still ends, and a second job waits until its blocks can leave quarantine.

The caller identifies each request by any hashable key.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from kvferry.errors import Failure
from kvferry.protocol.ledger import Command, Outcome, RankReport, SchedulerLedger, Verdict

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True, slots=True)
class BindingInputs:
    """The scheduler's part of a binding. A rank adds the weights that it really has."""

    digest: bytes
    adapter: int | None = None
    is_prefix: bool = False  # The blocks are from the prefix cache, and may be older than weights.


@dataclass(frozen=True, slots=True)
class OpenOffer:
    """Open an offer that has no blocks yet."""

    handoff: str
    inputs: BindingInputs
    owner: str | None = None


@dataclass(frozen=True, slots=True)
class FillOffer:
    """Complete an offer with its request's blocks, which the engine then holds."""

    blocks: list[list[int]]
    tokens: int
    skip: list[int] | None = None


@dataclass(frozen=True, slots=True)
class EvictOffer:
    """Free the blocks of a filled offer that nobody reads: spill it, or else give it up."""

    may_give_up: bool


@dataclass(frozen=True, slots=True)
class RenewOffers:
    """Start the leases of this engine's offers for a handoff again."""

    handoff: str


@dataclass(frozen=True, slots=True)
class CancelOffers:
    """End this engine's offers for a handoff, spilled ones too."""

    handoff: str


@dataclass(frozen=True, slots=True)
class StreamBlocks:
    """The blocks of an offer that one step finishes, after the `first` of each group.

    Unlike a command, it is true only of its own step, so it is never repeated.
    """

    job: int
    first: list[int]
    blocks: list[list[int]]


@dataclass(frozen=True, slots=True)
class WaitForOffer:
    """Wait until the offer of an early ticket has been opened."""

    ticket: str


@dataclass(frozen=True, slots=True)
class ReservePull:
    """Renew an offer's lease until there are blocks to pull it into."""

    ticket: str
    inputs: BindingInputs


@dataclass(frozen=True, slots=True)
class StartPull:
    """Pull a reserved offer into these blocks, leaving out the first `skip` of each group."""

    blocks: list[list[int]]
    skip: list[int]
    tokens: int
    awaited: bool = False  # A `WaitForOffer` came first.


@dataclass(frozen=True, slots=True)
class CancelHandoff:
    """Cancel a whole handoff at its sender."""

    ticket: str


@dataclass(frozen=True, slots=True)
class WatchQuarantine:
    """Wait until nothing can write the quarantined blocks of this job's pull."""

    job: int


_OfferTask = OpenOffer | FillOffer | EvictOffer | RenewOffers | CancelOffers
Task = _OfferTask | WaitForOffer | ReservePull | StartPull | CancelHandoff | WatchQuarantine

# A wait that ends so would only be followed by a pull that holds blocks and ends the same way.
_SILENT = (Failure.UNREACHABLE, Failure.TIMEOUT)


@dataclass(frozen=True, slots=True)
class HandoffResult(Generic[K]):
    """How an offer or a pull ended. Unless `verdict.quarantined`, no rank touches its blocks."""

    request: K
    began: OpenOffer | ReservePull
    blocks: FillOffer | StartPull | None  # if set, the engine has been waiting for this end
    verdict: Verdict


@dataclass(slots=True)
class _OpenHandoff(Generic[K]):
    request: K
    began: OpenOffer | ReservePull
    blocks: FillOffer | StartPull | None = None
    cause: Outcome | None = None  # why the scheduler stopped it


class Coordinator(Generic[K]):
    """The offers and pulls of one engine: turns its requests into jobs for the ranks."""

    def __init__(self, ranks: int) -> None:
        self._ledger: SchedulerLedger[Task] = SchedulerLedger(ranks)
        self._handoffs: dict[int, _OpenHandoff[K]] = {}
        self._offers: dict[K, int] = {}
        self._filled: dict[K, int] = {}
        self._pulls: dict[K, int] = {}
        self._waits: dict[K, int] = {}
        self._waiting: dict[int, K] = {}
        self._quarantined: dict[int, StartPull] = {}
        self._unquarantined: list[StartPull] = []

    def __len__(self) -> int:
        jobs = len(self._ledger) + len(self._handoffs) + len(self._waiting) + len(self._quarantined)
        return jobs + sum(map(len, (self._offers, self._filled, self._pulls, self._waits)))

    @property
    def needs_steps(self) -> bool:
        """Whether an idle engine must go on stepping, since only steps carry commands."""
        if self._quarantined:
            return True
        return self._ledger.needs_steps or any(one.blocks for one in self._handoffs.values())

    @property
    def has_queued_pulls(self) -> bool:
        """Whether a request waits for blocks here, while another engine must hold its offer."""
        return any(
            self.can_start_pull(request) and request not in self._waits
            for request, job in self._pulls.items()
            if not self._handoffs[job].began.inputs.is_prefix
        )

    @property
    def last_command(self) -> int:
        return self._ledger.last_number

    @property
    def last_seen_command(self) -> int:
        """Every rank has run the commands up to this number."""
        return self._ledger.seen_by_all

    def commands(self) -> list[Command[Task]]:
        return self._ledger.commands()

    def unfilled_offers(self) -> dict[K, int]:
        """The job of each offer whose request is still running."""
        return self._offers

    def open_offer(self, request: K, task: OpenOffer) -> None:
        self._offers[request] = job = self._ledger.start(task)
        self._handoffs[job] = _OpenHandoff(request, task)

    def fill_offer(self, request: K, task: FillOffer) -> bool:
        """True if the blocks must now be held until the offer's `HandoffResult`."""
        if (job := self._offers.pop(request, None)) is not None:
            self._filled[request] = job
        return self._attach_blocks(job, task)

    def evict_offer(self, request: K, task: EvictOffer) -> None:
        self._ledger.extend(self._filled[request], task)

    def reserve_pull(self, request: K, task: ReservePull) -> None:
        self._pulls[request] = job = self._ledger.start(task, fail_fast=True)
        self._handoffs[job] = _OpenHandoff(request, task)

    def wait_for_offer(self, request: K, task: WaitForOffer) -> None:
        self._waits[request] = job = self._ledger.start(task)
        self._waiting[job] = request

    def is_waiting(self, request: K) -> bool:
        return request in self._waits

    def is_pulling(self, request: K) -> bool:
        return request in self._pulls and not self.can_start_pull(request)

    def is_offered(self, request: K) -> bool:
        """Whether the request has finished, and its offer holds its blocks."""
        return request in self._filled

    def can_start_pull(self, request: K) -> bool:
        job = self._pulls.get(request)
        return job is not None and self._handoffs[job].blocks is None

    def start_pull(self, request: K, task: StartPull) -> None:
        """The blocks belong to the ranks until the pull's `HandoffResult`."""
        assert self.can_start_pull(request)
        self._attach_blocks(self._pulls[request], task)

    def stop_offer(self, request: K) -> None:
        if (job := self._offers.pop(request, None)) is not None:
            self._ledger.stop(job)

    def stop_pull(self, request: K, cause: Outcome | None = None) -> None:
        """Unless it has ended by itself, its verdict names `cause`, or else `cancelled`."""
        if (job := self._pulls.get(request)) is not None:
            self._handoffs[job].cause = cause
        for jobs in (self._pulls, self._waits):
            if (job := jobs.pop(request, None)) is not None:
                self._ledger.stop(job)

    def cancel_handoff(self, ticket: str) -> None:
        self.notify(CancelHandoff(ticket))

    def notify(self, task: CancelHandoff | RenewOffers | CancelOffers) -> None:
        # Stopped at once, since only that keeps an idle engine stepping until the ranks report.
        self._ledger.stop(self._ledger.start(task))

    def on_reports(self, reports: Iterable[RankReport]) -> list[HandoffResult[K]]:
        ended = []
        for verdict in self._ledger.on_reports(reports):
            if (waited := self._waiting.pop(verdict.job, None)) is not None:
                self._on_wait_ended(waited, verdict.cause)
            if (pull := self._quarantined.pop(verdict.job, None)) is not None:
                self._unquarantined.append(pull)
            if (handoff := self._handoffs.pop(verdict.job, None)) is None:
                continue
            jobs = self._offers if isinstance(handoff.began, OpenOffer) else self._pulls
            if jobs.get(handoff.request) == verdict.job:  # and not the request's later offer
                del jobs[handoff.request]
            if isinstance(handoff.blocks, FillOffer):
                del self._filled[handoff.request]
            if isinstance(handoff.began, ReservePull):
                self.stop_pull(handoff.request)
            if verdict.quarantined and isinstance(handoff.blocks, StartPull):
                self._quarantined[self._ledger.start(WatchQuarantine(verdict.job))] = handoff.blocks
            verdict = _with_cause(verdict, handoff.cause)
            ended.append(HandoffResult(handoff.request, handoff.began, handoff.blocks, verdict))
        return ended

    def take_unquarantined(self) -> list[StartPull]:
        """The quarantined pulls whose blocks no rank can write any more."""
        pulls, self._unquarantined = self._unquarantined, []
        return pulls

    def _on_wait_ended(self, request: K, cause: Outcome) -> None:
        """After any other failure, the pull will fail and say why."""
        self._waits.pop(request, None)
        if cause.code in _SILENT:
            self.stop_pull(request, Outcome(Failure.UNREACHABLE.value, cause.detail))

    def _attach_blocks(self, job: int | None, task: FillOffer | StartPull) -> bool:
        if job is None:
            return False
        self._handoffs[job].blocks = task
        self._ledger.extend(job, task)
        return True


def _with_cause(verdict: Verdict, cause: Outcome | None) -> Verdict:
    if cause is None:
        return verdict
    outcomes = (
        replace(cause, quarantined=one.quarantined) if one.code == Failure.CANCELLED else one
        for one in verdict.outcomes
    )
    return Verdict(verdict.job, tuple(outcomes))
