"""The one retry loop: plan, run an attempt, and on failure plan again.

`RetryPolicy` decides whether and when another attempt follows. The scheduler decides where. A
backend's `AttemptRunner` talks to the engines.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from itertools import chain
from typing import NoReturn, TypeVar

from aiohttp import web

from kvferry.router.api.body import Body
from kvferry.router.api.errors import (
    ApiError,
    EngineAborted,
    EngineBusy,
    ErrorReply,
    RouterExhausted,
    stream_cut,
)
from kvferry.router.health.state import HealthEvent
from kvferry.router.request.relay import Relay
from kvferry.router.request.resume import Diverged, OtherWeights
from kvferry.router.request.state import AttemptFailed, RequestState, TryAgain
from kvferry.router.scheduling.scheduler import Plan

T = TypeVar("T")

logger = logging.getLogger(__name__)


class AttemptRunner(ABC):
    """Carries out the plans for one request, on one kind of engine. It never retries."""

    def __init__(self, request: RequestState) -> None:
        self.request = request

    async def next_body(self) -> Body:
        """The body for the next attempt. After a stream broke, it is one that resumes it."""
        return self.request.body

    @abstractmethod
    async def run(self, plan: Plan, body: Body) -> web.StreamResponse:
        """Answer the client, or raise AttemptFailed or TryAgain."""


async def run_attempts(runner: AttemptRunner, may_wait: bool = False) -> web.StreamResponse:
    """A new request fails at once if it has no engine. With `may_wait`, it waits like a retry."""
    request = runner.request
    try:
        if may_wait:
            request.retry.may_shed = False
            await _wait_for_engines(request)
        else:
            request.retry.check_start()
        while (response := await _attempt(runner)) is None:
            if (relay := request.relay) is not None:  # The client has part of its answer.
                if relay.ended:
                    return relay.stream
                if request.resumer is None or not request.resumer.can_resume():
                    raise stream_cut()
                if request.resumer.lacks_only_its_end():
                    return await _end_stream(request, relay, None)
            await _wait_for_engines(request)
        return response
    except ApiError as error:
        if request.relay is None:
            raise
        return await _end_stream(request, request.relay, error.for_stream())
    finally:
        request.close()


async def run_overlapped(decode: Awaitable[T], prefill: Awaitable[NoReturn]) -> T:
    """The result of `decode`, unless `prefill` fails first. Neither outlives the call."""
    main, other = asyncio.ensure_future(decode), asyncio.ensure_future(prefill)
    try:
        await asyncio.wait((main, other), return_when=asyncio.FIRST_COMPLETED)
        return main.result() if main.done() else other.result()
    finally:
        for task in (main, other):
            task.cancel()
        await asyncio.gather(main, other, return_exceptions=True)


async def _attempt(runner: AttemptRunner) -> web.StreamResponse | None:
    request, record = runner.request, runner.request.record
    spans = request.spans
    spans.begin_attempt()
    try:
        body = await runner.next_body()
        if (plan := await request.plan()) is None:
            raise TryAgain
        record.handoff = record.prefill = record.prefill_s = record.overlapped = None
        record.skipped, record.source = plan.skipped, None
        spans.attempt.set({"kvferry.skipped": plan.skipped, "kvferry.overlapped": plan.overlap})
        return await runner.run(plan, body)
    except AttemptFailed as failure:
        spans.attempt.set({"kvferry.failed_engine": failure.engine.url})
        spans.end_attempt(failure.cause)
        _record_failure(request, failure)
    except TryAgain:
        request.retry.on_try_again()
    except BaseException as error:
        spans.end_attempt(error)
        if isinstance(error, asyncio.CancelledError):
            request.on_hang_up()
        raise
    finally:
        spans.end_attempt()
        request.end_attempt()
    return None


def _record_failure(request: RequestState, failure: AttemptFailed) -> None:
    engine, cause, resumer = failure.engine, failure.cause, request.resumer
    made_progress = False
    if resumer is not None and (made_progress := resumer.has_grown()):
        request.retry.on_progress(resumer.grew_slightly)
    if isinstance(cause, EngineBusy):
        request.retry.on_busy(engine, cause)
    elif isinstance(cause, RouterExhausted):
        request.retry.on_exhausted()
    elif isinstance(cause, Diverged):
        logger.warning("%s did not resume a stream: %s", engine, cause)
        if resumer is not None and resumer.change_strategy():
            request.retry.on_try_again()
        else:
            request.retry.on_diverged(engine, is_counted=not isinstance(cause, OtherWeights))
    else:
        if isinstance(cause, EngineAborted) or engine.health.is_stopping:
            logger.info("%s gave up a request, as it does when it stops: %s", engine, cause)
            engine.report(HealthEvent.SUSPECTED)
        elif isinstance(cause, ErrorReply):
            engine.count_error_reply(str(cause))
        else:
            engine.count_failure(str(cause))
        request.record.retries += request.relay is None
        request.retry.on_failure(engine, cause, failure.stage, made_progress)


async def _wait_for_engines(request: RequestState) -> None:
    pauses = iter(request.retry.pauses_or_error())
    if (first_s := next(pauses, None)) is None:
        return
    with request.spans.root.child("backoff"):
        for pause_s in chain([first_s], pauses):
            await asyncio.sleep(pause_s)


async def _end_stream(
    request: RequestState, relay: Relay, error: ApiError | None
) -> web.StreamResponse:
    request.record.error = None if error is None else error.code
    await relay.end(error)
    return relay.stream
