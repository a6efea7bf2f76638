"""Whether a request gets another attempt, when, and on which engines. No I/O.

Every limit on retries is here or in Settings. Each counts from the last time that the client got
more of its answer, so a long stream can outlive any number of engines. A busy engine, a planned
stop and the router's own exhaustion count against none of them. Only the engines that a request may
have crashed are not forgotten for a few tokens.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from kvferry.router.api.errors import (
    ApiError,
    ConnectionDropped,
    EngineAborted,
    EngineBusy,
    EngineUnreachable,
    UpstreamError,
    no_engine,
    overloaded,
)
from kvferry.router.health.engine import Engine, Role
from kvferry.router.health.state import HealthEvent
from kvferry.router.scheduling.scheduler import Query, Scheduler
from kvferry.router.settings import Settings

MAX_PREFILL_TRIES = 3  # Then the decode engine computes the prompt itself.
POISON_DEATHS = 3  # A request on which so many engines died in a row is not tried again.
NOTICE_S = 2.0  # After a failure, the time that a probe gets to find the engine dead.
BACK_OFF_S = 0.25  # Before engines that failed are asked again. It doubles each time.

_MAX_BACK_OFF_S = 4.0
_POLL_S = 0.05

# Only the failure of a required request counts against `max_attempts`. An optional one is a prefill
# request that the decode engine can do without.
Stage = Literal["required", "optional"]


class _Failure(NamedTuple):
    """An attempt on which an engine failed."""

    engine: Engine
    down_count: int  # When the request was sent.
    stage: Stage
    was_aborted: bool
    failed_at_s: float
    was_stopping: bool  # Noted then, since the engine's health tells only of its latest stop.

    @property
    def went_down(self) -> bool:
        return self.engine.health.down_count > self.down_count

    @property
    def was_planned(self) -> bool:
        """The engine was told to stop. It may be gone before it can say so, but it aborts first."""
        event = self.engine.health.down_event
        is_orderly = self.was_aborted and event is not HealthEvent.DEAD
        was_told = self.was_stopping or event is HealthEvent.STOPPING
        return self.went_down and (is_orderly or was_told)


class RetryPolicy:
    """One request's retries. The retry loop tells it what happened, and asks what follows."""

    def __init__(self, scheduler: Scheduler, settings: Settings, query: Query) -> None:
        self._scheduler, self._settings, self._query = scheduler, settings, query
        self._clock = scheduler.clock
        # An attempt needs an engine of each of these roles. None stands for any role.
        self._needs: tuple[Role | None, ...] = (
            query.roles if query.handoff == "required" else (None,)
        )
        self._down_counts: dict[Engine, int] = {}  # When each was last sent this request.
        self._exhausted = self._awaits_adapter = False
        self._failures: list[_Failure] = []
        self.on_progress()
        # Only a new request may be shed. One that has lost its engine waits for another.
        self.may_shed = True
        scheduler.retry_budget.on_request()

    def check_start(self) -> None:
        """Raise the client's error if a new request cannot be served at all."""
        if self._lacking_roles():
            raise no_engine()
        if refusal := self._refusal():
            raise refusal

    def next_query(self) -> Query:
        if self._prefill_failures < MAX_PREFILL_TRIES:
            return self._query
        return replace(self._query, skip_reason="no_prefill")

    def pauses_or_error(self) -> Iterator[float]:
        """Yield seconds to sleep until the next attempt can start. Raise ApiError if none may."""
        yield from self._check_poison()
        counted = sum(one.stage == "required" and not one.was_planned for one in self._failures)
        if counted + self._divergences >= self._settings.max_attempts:
            raise _all_failed()
        while (wait := self._next_wait()) is not None:
            (pause_s, error), began_s = wait, self._clock()
            if self._scheduler.pool.closed or self._waited_s >= self._settings.engine_wait_s:
                raise error
            yield pause_s
            self._waited_s += self._clock() - began_s

    def on_send(self, engine: Engine) -> None:
        self._down_counts[engine] = engine.health.down_count

    def on_progress(self, is_slight: bool = False) -> None:
        """The client got more of its answer, so every count starts again."""
        # Those that only a few tokens have followed. They still count as signs of poison.
        self._earlier: list[_Failure] = [*self._earlier, *self._failures] if is_slight else []
        self._failures, self._progress_was_slight = [], is_slight
        self._unpaid: _Failure | None = None  # Its retry has not been taken from the budget yet.
        self._divergences = self._prefill_failures = self._back_offs = 0
        self._waited_s = 0.0
        self._dropped: set[Engine] = set()
        self._query.avoided.clear()

    def on_prefilled(self) -> None:
        self._failures = [one for one in self._failures if one.stage == "required"]

    def on_try_again(self) -> None:
        """The attempt ended through no fault of an engine, which costs nothing."""
        self._prefill_failures = 0

    def on_busy(self, engine: Engine, refusal: EngineBusy) -> None:
        self._query.busy[engine] = refusal
        engine.load.on_busy(refusal, self._query.seqs, self._clock())

    def on_exhausted(self) -> None:
        self._exhausted = True

    def on_adapter_missing(self) -> None:
        """An engine refused the request between unloading its adapter and loading the next."""
        self._awaits_adapter, self.may_shed = True, False

    def on_diverged(self, engine: Engine, is_counted: bool = True) -> None:
        """The engine could not continue the stream that the client has."""
        self._query.unsuited.add(engine)
        self._divergences += is_counted
        self._prefill_failures = 0

    def on_failure(
        self, engine: Engine, error: UpstreamError, stage: Stage, made_progress: bool
    ) -> None:
        down_count, self.may_shed = self._down_counts[engine], False
        self._prefill_failures = 0 if stage == "required" else self._prefill_failures + 1
        # One dropped connection says little about an engine, so it may have a second try.
        if isinstance(error, ConnectionDropped) and engine not in self._dropped:
            self._dropped.add(engine)
        else:
            self._query.avoided[engine] = down_count
        was_aborted, is_stopping = isinstance(error, EngineAborted), engine.health.is_stopping
        failure = _Failure(engine, down_count, stage, was_aborted, self._clock(), is_stopping)
        if not (made_progress or isinstance(error, EngineUnreachable)):
            self._unpaid = failure
            self._failures.append(failure)
        elif made_progress and self._progress_was_slight and not (was_aborted or is_stopping):
            self._earlier.append(failure)

    def _next_wait(self) -> tuple[float, ApiError] | None:
        """How long to pause, and the error if the request has waited too long already."""
        if self._unpaid and self._unpaid.was_planned:
            self._waited_s, self._unpaid = 0.0, None
        if self._awaits_adapter:
            self._awaits_adapter = False
            return self._back_off_s(), no_engine("The request's adapter is being replaced.")
        if lacking := self._lacking_roles():
            if not (ready := set(self._scheduler.ready(self._query, lacking[0]))):
                return _POLL_S, no_engine()
            if ready <= self._query.unsuited:
                raise _all_failed()
            self._query.avoided.clear()  # Only engines that have failed are left.
            return self._back_off_s(), _all_failed()
        if refusal := self._refusal():
            if self.may_shed:
                raise refusal
            self._query.busy.clear()
            self._exhausted = False
            return self._back_off_s(), refusal
        # An engine that went down has each of its requests retried once, which multiplies nothing.
        is_free = self._unpaid is None or self._unpaid.went_down
        if not (is_free or self._scheduler.retry_budget.take(self._clock())):
            return BACK_OFF_S, _all_failed()
        self._unpaid = None
        return None

    def _back_off_s(self) -> float:
        self._back_offs += 1
        return min(BACK_OFF_S * 2.0 ** min(self._back_offs - 1, 16), _MAX_BACK_OFF_S)

    def _refusal(self) -> ApiError | None:
        if self._exhausted:
            return overloaded("The router has run out of connections.")
        busy = self._scheduler.refusal(self._query)
        return busy.for_client() if busy else None

    def _lacking_roles(self) -> list[Role | None]:
        return [role for role in self._needs if not self._scheduler.candidates(self._query, role)]

    def _check_poison(self) -> Iterator[float]:
        """Stop a request that seems to crash the engines that it is sent to."""
        lives: dict[tuple[Engine, int], _Failure] = {}
        for one in [*self._earlier, *self._failures]:
            lives.setdefault((one.engine, one.down_count), one)
        last = list(lives.values())[-POISON_DEATHS:]
        if len(last) < POISON_DEATHS:
            return
        for failure in last:
            while not failure.went_down:
                if self._clock() >= failure.failed_at_s + NOTICE_S:
                    return
                yield _POLL_S
        crashes = [one for one in lives.values() if one.went_down and not one.was_planned]
        if len(crashes) >= POISON_DEATHS:
            message = (
                f"{POISON_DEATHS} engines in a row died on this request, so it is not tried again."
            )
            raise ApiError(422, "poisonous", message)  # Clients and proxies would retry a 5xx.


def _all_failed() -> ApiError:
    return ApiError(502, "engine_failed", "Every engine that was tried failed on this request.")
