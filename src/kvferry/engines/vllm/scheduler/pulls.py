"""The decode half of the scheduler's hooks: pulls for `do_remote_prefill`, and for fetches."""

import logging
import time
from collections import deque
from typing import Any

from vllm.v1.request import RequestStatus

from kvferry.engines.vllm.capture import is_capture_engine
from kvferry.engines.vllm.scheduler.context import SchedulerContext
from kvferry.engines.vllm.scheduler.requests import inputs_of, narrow_forcing, transfer_params
from kvferry.engines.vllm.scheduler.spans import EndedSpan, TransferSpans
from kvferry.errors import Failure, TransferError
from kvferry.protocol.coordinator import (
    BindingInputs,
    HandoffResult,
    ReservePull,
    StartPull,
    WaitForOffer,
)
from kvferry.protocol.ledger import OK, Outcome
from kvferry.protocol.reachability import SenderWatch

UNNEEDED = "unneeded"  # the engine had the tokens already, or would not use ours
_LOST_PREFIX = Outcome("engine_fault", "a lost step may have been the one to write its prefix")

# After these no prompt of the handoff can be pulled here, and no release may have reached its
# offers: the sender has other ranks than we do, or we have no binding to release by.
_UNRELEASED = (Failure.LAYOUT, Failure.WEIGHTS)

# A client's hang-up also ends the offer, and news of that can overtake the request's abort.
_OFFER_ENDED = (Failure.NO_OFFER, Failure.INTERRUPTED)
_ABORT_GRACE_S = 1.0

_MIN_TIMED_TOKENS = 1024  # A shorter pull's time is mostly its fixed cost.
_SPEED_KEPT_S = 60.0  # A slow link keeps routers from asking for the fetches that would measure it.

logger = logging.getLogger(__name__)


class PullScheduler:
    """The pulls of one engine, from the arrival of a request's ticket until its load has ended."""

    def __init__(self, context: SchedulerContext) -> None:
        self.failed: set[str] = set()  # loads whose failure vLLM has not taken yet
        self.quarantine = Quarantine(context)
        self.watch: SenderWatch[Any] = SenderWatch(context.coordinator)
        self._context, self._spans = context, TransferSpans()
        self._uncounted: dict[Any, tuple[HandoffResult[Any], EndedSpan, float]] = {}  # until when
        self._local_tokens: dict[Any, int] = {}
        self._loading: dict[Any, int] = {}  # how many tokens
        self._prefix_tokens: dict[Any, int] = {}  # of the offer that each fetch has found
        self._fetched: dict[Any, int] = {}  # tokens, of requests that have not run since
        self._speeds: deque[tuple[float, float]] = deque(maxlen=8)  # when, and tokens a second
        self._early: set[Any] = set()
        self._on_prefix_hit: set[Any] = set()  # whose load continues a local prefix hit
        self._invalidated: set[Any] = set()  # those whose prefix a fault may have spoiled

    @property
    def is_loading(self) -> bool:
        return bool(self._loading)

    @property
    def tokens_per_s(self) -> int:
        """Any thread may ask."""
        since_s = time.monotonic() - _SPEED_KEPT_S
        return round(max((one for at_s, one in self._speeds.copy() if at_s > since_s), default=0))

    def on_new_request(self, request: Any) -> None:
        if not isinstance(request.kv_transfer_params, dict):
            # `extra_args` can carry anything here, and vLLM's scheduler is about to call `get`.
            request.kv_transfer_params = None
        narrow_forcing(request)
        params, context = transfer_params(request), self._context
        if not params.get("do_remote_prefill"):
            return
        ticket = params.get("ticket", "")
        try:
            parsed = context.secret.signer.verify(ticket)
        except TransferError as error:
            self.count_failure(request, error.code.value, error.detail)
            return
        config = context.config
        if request.abort_immediately:
            # The API server rejected the request. This stand-in has its ticket, not its prompt.
            if not params.get("router_cancels"):  # Such a router may try another decode engine.
                context.coordinator.cancel_handoff(ticket)
        elif not config.kv_transfer_config.is_kv_consumer or is_capture_engine(config):
            self.count_failure(request, "role", "this engine is a kv_producer, or captures")
            context.coordinator.cancel_handoff(ticket)
        elif self.quarantine.is_full:
            self.count_failure(request, "quarantine", "too many blocks are quarantined already")
            context.coordinator.cancel_handoff(ticket)
        elif context.coverage.tokens(request):
            context.coordinator.reserve_pull(
                request, ReservePull(ticket, inputs_of(request, config))
            )
            if parsed.early:
                self._early.add(request)
                context.coordinator.wait_for_offer(request, WaitForOffer(ticket))
            self.watch.on_reserved(request, parsed, time.monotonic())

    def reserve_fetch(self, request: Any, ticket: str, inputs: BindingInputs, tokens: int) -> None:
        """Another engine offers the request's first `tokens`. A bad ticket raises TransferError."""
        parsed = self._context.secret.signer.verify(ticket)
        self._prefix_tokens[request] = tokens
        self._context.coordinator.reserve_pull(request, ReservePull(ticket, inputs))
        self.watch.on_reserved(request, parsed, time.monotonic())

    def take_fetched_tokens(self, request: Any) -> int:
        return self._fetched.pop(request, 0)

    def on_step(self) -> None:
        self.watch.on_step(now_s := time.monotonic())
        for request, (ended, span, until_s) in list(self._uncounted.items()):
            if now_s < until_s:
                break
            del self._uncounted[request]
            self._count_failed_pull(ended, span)

    def match(self, request: Any, local_tokens: int) -> int | None:
        """How many tokens can be loaded beyond those that the engine has. None means not yet."""
        if not self._context.coordinator.can_start_pull(request):
            return 0
        if self._context.coordinator.is_waiting(request):
            return None
        self._local_tokens[request] = local_tokens
        offered = self._prefix_tokens.get(request) or self._context.coverage.tokens(request)
        return max(offered - local_tokens, 0)

    def on_allocated(self, request: Any, allocated: Any, external_tokens: int) -> None:
        context, local_tokens = self._context, self._local_tokens.pop(request, None)
        if local_tokens is None or not external_tokens:
            if context.coordinator.can_start_pull(request):
                context.coordinator.stop_pull(request)
            return
        tokens = local_tokens + external_tokens
        blocks, skip = context.coverage.missing(allocated, tokens, local_tokens)
        context.coordinator.start_pull(
            request, StartPull(blocks, skip, tokens, request in self._early)
        )
        self._loading[request] = external_tokens
        self._spans.on_started(request)
        if local_tokens:
            self._on_prefix_hit.add(request)

    def on_engine_fault(self) -> None:
        """vLLM may let a loading request keep its blocks. Only a failed load takes them away.

        A load that has ended is sound: its verdict came after the steps that wrote its prefix.
        """
        for request in self._on_prefix_hit:
            self._invalidated.add(request)
            self._context.coordinator.stop_pull(request)

    def on_finished(self, request: Any) -> None:
        self._local_tokens.pop(request, None)
        self._fetched.pop(request, None)
        self._context.coordinator.stop_pull(request)
        if (uncounted := self._uncounted.pop(request, None)) is not None:
            self._count_failed_pull(*uncounted[:2])

    def on_ended(self, ended: HandoffResult[Any]) -> bool:
        """True if vLLM can be told at once that the request's load is over."""
        request, cause, load = ended.request, ended.verdict.cause, ended.blocks
        if ended.verdict.quarantined and isinstance(load, StartPull):
            self.quarantine.hold(load)
        if request in self._invalidated and not request.is_finished():
            cause = _LOST_PREFIX
        self._on_prefix_hit.discard(request)
        self._invalidated.discard(request)
        self._early.discard(request)
        self._prefix_tokens.pop(request, None)
        self.watch.on_ended(ended)
        tokens = self._loading.pop(request, 0)
        span = self._spans.on_ended(request, ended.began.inputs.is_prefix)
        if cause.code == OK and isinstance(load, StartPull):
            self._count_success(ended, tokens)
            span.emit_success(tokens, ended.verdict.outcomes)
            return True
        if cause is _LOST_PREFIX:
            self._count_failure(request, cause.code, cause.detail, span)
        elif cause.code in _OFFER_ENDED and not request.is_finished():
            self._uncounted[request] = ended, span, time.monotonic() + _ABORT_GRACE_S
        else:
            self._count_failed_pull(ended, span)
        if isinstance(ended.began, ReservePull) and _needs_cancel(ended):
            self._context.coordinator.cancel_handoff(ended.began.ticket)
        if load is not None and not request.is_finished():
            self.failed.add(request.request_id)
            return False
        return load is not None

    def _count_success(self, ended: HandoffResult[Any], tokens: int) -> None:
        stats, outcomes = self._context.stats, ended.verdict.outcomes
        is_fetch, seconds = ended.began.inputs.is_prefix, max(one.seconds for one in outcomes)
        stats.count(_counter(is_fetch), OK)
        if not is_fetch:
            stats.add_pull(tokens, seconds)
        elif not ended.request.is_finished():
            self._fetched[ended.request] = tokens
        for outcome in outcomes:
            name = "fetched_bytes" if is_fetch else "pulled_bytes"
            stats.count(name, outcome.transport, outcome.size_bytes)
        is_overlapped = isinstance(ended.blocks, StartPull) and ended.blocks.awaited
        if tokens >= _MIN_TIMED_TOKENS and seconds and not is_overlapped:
            self._speeds.append((time.monotonic(), tokens / seconds))

    def _count_failed_pull(self, ended: HandoffResult[Any], span: EndedSpan) -> None:
        request, cause = ended.request, ended.verdict.cause
        was_aborted = request.status == RequestStatus.FINISHED_ABORTED
        if cause.code == Failure.CANCELLED or (was_aborted and cause.code in _OFFER_ENDED):
            outcome = UNNEEDED if ended.blocks is None else Failure.CANCELLED.value
            self._context.stats.count(_counter(span.is_fetch), outcome)
            span.emit(outcome)
            return
        self._count_failure(request, cause.code, cause.detail, span)
        assert isinstance(ended.began, ReservePull)
        self.watch.on_failed(ended, ended.began.ticket, time.monotonic())

    def count_failure(self, request: Any, code: str, detail: str, is_fetch: bool = False) -> None:
        """Of a pull that fails before the ranks have heard of it."""
        self._count_failure(request, code, detail, self._spans.on_ended(request, is_fetch))

    def _count_failure(self, request: Any, code: str, detail: str, span: EndedSpan) -> None:
        self._context.stats.count(_counter(span.is_fetch), code)
        span.emit(code, has_failed=True)
        logger.warning(
            "request %r is recomputed because its %s failed: %s: %s",
            request.request_id,
            "fetch" if span.is_fetch else "handoff",
            code,
            detail,
        )


def _needs_cancel(ended: HandoffResult[Any]) -> bool:
    """A release names the reader's own binding, and so misses an offer that has another.

    A cancel ends all of a handoff's offers, so no other reader may be able to use them.
    """
    code = ended.verdict.cause.code
    if code in _UNRELEASED:
        return True
    if ended.began.inputs.is_prefix:  # It has one reader, which may never have compared bindings.
        return code in (Failure.BINDING, Failure.CANCELLED)
    return code == Failure.BINDING and transfer_params(ended.request).get("only_prompt") is True


def _counter(is_fetch: bool) -> str:
    return "fetches" if is_fetch else "pulls"


class Quarantine:
    """Blocks that a failed pull may still write. No request gets them until no rank can."""

    def __init__(self, context: SchedulerContext) -> None:
        self.pool: Any = None  # vLLM's, once it has made one
        self._context = context
        self._count = 0

    @property
    def is_full(self) -> bool:
        """The engine then begins no pull, and tells routers that it is unhealthy."""
        share = self._context.settings.quarantine_share
        return self._count > 0 and self._count > share * self.pool.num_gpu_blocks

    def hold(self, load: StartPull) -> None:
        """Call it before vLLM learns of the failure and drops the request's own references."""
        self.pool.touch(blocks := self._blocks(load))
        self._add(len(blocks))
        logger.warning("%d blocks are quarantined: a failed pull may still write them", len(blocks))

    def release(self, load: StartPull) -> None:
        self.pool.free_blocks(blocks := self._blocks(load))
        self._add(-len(blocks))
        logger.info("%d quarantined blocks are free again: no pull can write them", len(blocks))

    def _blocks(self, load: StartPull) -> list[Any]:
        return [self.pool.blocks[id] for ids in load.blocks for id in ids]

    def _add(self, count: int) -> None:
        self._count += count
        self._context.stats.set_quarantined_blocks(self._count)
