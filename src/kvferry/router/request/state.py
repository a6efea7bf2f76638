"""One client request, and what its attempts share."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import msgspec
from aiohttp import web

from kvferry.router.api.body import Body, Payload
from kvferry.router.api.endpoints import Completions
from kvferry.router.api.errors import (
    ApiError,
    EngineBusy,
    EngineUnreachable,
    UpstreamError,
    no_engine,
)
from kvferry.router.api.routes import PLAIN
from kvferry.router.api.usage import TokenCounts, read_counts
from kvferry.router.fleet import Fleet
from kvferry.router.health.engine import Engine
from kvferry.router.health.load import Reservation
from kvferry.router.health.monitor import read_adapter_version
from kvferry.router.request.relay import KeepAlive, Relay
from kvferry.router.request.resume import BaseResumer, Diverged
from kvferry.router.request.retry import RetryPolicy, Stage
from kvferry.router.scheduling.admission import RETRY_PRIORITY, Waiter
from kvferry.router.scheduling.scheduler import DECODE_COST, Plan, Query
from kvferry.router.telemetry.request_log import RequestRecord, hash_prefixes
from kvferry.router.telemetry.tracing import NO_SPAN, AttemptSpans, Span
from kvferry.router.tenants import Tenant
from kvferry.router.upstream.reply import UpstreamReply, UpstreamRequest

T = TypeVar("T")

_PRIORITY_HEADER = "x-vllm-priority"  # vLLM prefers it to the body's field.
# So that an abort or a release arrives first, and no engine counts a failed handoff.
_CANCEL_DELAY_S = 0.25


class AttemptFailed(Exception):
    """An engine failed the attempt, or could not continue the stream."""

    def __init__(self, engine: Engine, cause: UpstreamError | Diverged, stage: Stage = "required"):
        self.engine, self.cause, self.stage = engine, cause, stage


class TryAgain(Exception):
    """The attempt came to nothing, through no fault of an engine."""


def _ignore(_: object) -> None:
    pass


@dataclass(slots=True)
class ClientRequest:
    """A request as it was parsed, before any backend has seen it."""

    http: web.Request
    upstream: UpstreamRequest
    body: Body
    record: RequestRecord
    tenant: Tenant
    opaque: Payload | None = None  # The body on a route that is not parsed. `body` is then empty.
    priority: int = 0  # Lower goes first.
    keep_alive: KeepAlive | None = None
    span: Span = NO_SPAN  # The root of its trace.

    def settle_priority(self, engines: Sequence[Engine]) -> None:
        """Read its priority as `engines` would, and lower it to what its tenant may have."""
        sign = engines[0].info.priority_sign if engines else 1
        headers, highest = dict(self.upstream.headers), self.tenant.highest_priority
        asked = in_body = self.body.integer("priority") if self.body.has("priority") else 0
        if _PRIORITY_HEADER in headers:
            with suppress(ValueError):
                asked = int(headers.pop(_PRIORITY_HEADER))
        self.priority = max(sign * (asked or 0), RETRY_PRIORITY + 1)
        if highest is None:
            return
        if in_body is None:
            raise ApiError(400, "invalid_body", "`priority` must be an integer.")
        self.priority = max(self.priority, highest)
        self.upstream = replace(self.upstream, headers=headers)
        if sign * self.priority != in_body:
            self.body = self.body.changed({"priority": sign * self.priority})


class RequestState:
    """What the attempts of one request share, and their means to reach engines and the client."""

    def __init__(self, fleet: Fleet, request: ClientRequest, query: Query) -> None:
        self.fleet, self.query = fleet, query
        self.upstream, self.body, self.record = request.upstream, request.body, request.record
        self.retry = RetryPolicy(fleet.scheduler, fleet.settings, query)
        self.adapter = query.model  # The name of its LoRA adapter, or of a base model.
        self.ticket: str | None = None  # Cancelled when the attempt ends, unless it was used up.
        self.resumer: BaseResumer | None = None  # Set by a backend that can resume the answer.
        self.relay: Relay | None = None  # Once the client's stream has begun.
        self.new_relay: Callable[[BaseResumer | None], Relay]
        self.new_relay = partial(
            Relay, request.http, self.upstream.api, keep_alive=request.keep_alive
        )
        self.spans = AttemptSpans(request.span)
        self.prefill_counts = TokenCounts()  # What its first prefill said of the prompt.
        self._whole_counts = TokenCounts()  # Those of a reply that is not streamed.
        self._is_counted = request.opaque is None  # Not a stored response that is read again.
        self._tenant, self._priority = request.tenant, request.priority
        self._is_admitted = False
        self._waiter: Waiter | None = None
        self._reservations: dict[Engine, Reservation] = {}
        self._is_resuming = self._has_moved = False
        self._last_output_s: float | None = None
        self._adapter_version: int | None = 0  # As probed on the engine that began the answer.

    @property
    def is_resumable(self) -> bool:
        is_stream = isinstance(self.upstream.api, Completions) and self.body.streams
        return is_stream and self.fleet.settings.resume

    def engines_with_other_weights(self) -> set[Engine]:
        """Those that cannot continue the answer, since its adapter has been replaced."""
        ready, version = self.fleet.scheduler.ready(self.query), self._adapter_version
        if (recorded := self._recorded_version) is not None:
            # An older version may be only a late probe, and the engine will check for itself.
            return {one for one in ready if (self._version_on(one) or 0) > recorded}
        return {one for one in ready if version is None or self._version_on(one) != version}

    def _version_on(self, engine: Engine) -> int | None:
        return engine.info.adapter_versions.get(self.adapter or "", 0)

    @property
    def _recorded_version(self) -> int | None:
        return None if self.resumer is None else self.resumer.adapter_version

    async def _check_weights(self, engine: Engine) -> None:
        """Probes tell late of another router's order, so ask the engine that has the request now.

        Versions only grow. If the engine still has the old one, it gave the request that one.
        """
        name, version = self.adapter, self._adapter_version
        if name is None or name in engine.models[:1] or self._recorded_version is not None:
            return
        latest = await read_adapter_version(self.fleet.probe_client(engine), name)
        if latest is None and name in engine.info.adapter_versions:
            raise UpstreamError("it does not tell the version of the request's adapter")
        if version is None or (latest or 0) > version:
            self._adapter_version = None
            raise Diverged("the request's adapter has been replaced")

    async def plan(self) -> Plan | None:
        """Plan the next attempt, and reserve its room. A stream that has begun does not queue."""
        if self.relay is not None:
            self.query.unsuited |= self.engines_with_other_weights()
        fleet, query = self.fleet, self.retry.next_query()
        if self.relay is not None or not query.seqs:
            return await fleet.plan_at_once(query, self._reserve)
        with self.spans.current.child("queue") as span:
            return await self._queue(query, span)

    async def _queue(self, query: Query, span: Span) -> Plan | None:
        fleet = self.fleet
        decision: asyncio.Future[Plan | ApiError | None] = asyncio.Future()
        is_retry = self._is_admitted
        self._leave_admission()
        priority = RETRY_PRIORITY if is_retry else self._priority
        waiter = Waiter(query, self._tenant, priority, partial(self._on_decision, decision))
        self._waiter = waiter
        fleet.admission.submit(waiter)
        try:
            fleet.watch_queue()
            outcome = await decision
        finally:
            fleet.admission.withdraw(waiter)
            waiter.on_done = _ignore  # In a cycle, the body would wait for the garbage collector.
            span.set({"kvferry.queue.full_role": waiter.lacks})
            if waiter.lacks or not is_retry:
                self._record_wait(waiter)
        if isinstance(outcome, ApiError):
            raise outcome
        return outcome

    def replace_decode(self, plan: Plan) -> Plan | None:
        """The plan with another decode engine, unless none is left that is not busy."""
        scheduler = self.fleet.scheduler
        if (engine := scheduler.replace_decode(self.query, plan)) is None:
            return None
        self._release(plan.decode)
        self._reservations |= scheduler.reserve(self.query, Plan(None, engine))
        return plan._replace(decode=engine)

    def plan_move(self, query: Query, source: Engine) -> Engine | None:
        """Pick an engine for the running request, and reserve room on it for the next `send`."""
        scheduler = self.fleet.scheduler
        query.unsuited |= self.engines_with_other_weights()
        if (target := scheduler.pick_move_target(query, source)) is not None:
            self._reservations |= scheduler.reserve(query, Plan(None, target))
        return target

    def on_moved(self, target: Engine) -> None:
        self.record.decode, self._has_moved = target.url, True
        self.record.moves += 1
        self.fleet.telemetry.on_move("ok")
        self.spans.end_move()

    def on_move_failed(self, failure: Exception) -> None:
        self.fleet.telemetry.on_move("failed")
        self.spans.end_move(failure.cause if isinstance(failure, AttemptFailed) else failure)

    @asynccontextmanager
    async def send(
        self,
        engine: Engine,
        body: Payload,
        cost: float = DECODE_COST,
        *,
        upstream: UpstreamRequest | None = None,
        stage: Stage = "required",
        handoff: str | None = None,
        name: str | None = None,
    ) -> AsyncIterator[UpstreamReply]:
        """Send a request to an engine. Any failure of the engine raises AttemptFailed.

        `handoff` names the offer that it makes, which is cancelled unless the block ends normally.
        `name` is that of its span.
        """
        self.retry.on_send(engine)
        if not (has_begun := self.relay is not None) and stage == "required":
            self._adapter_version = self._version_on(engine)
        if reservation := self._reservations.pop(engine, None):
            reservation.on_send()
        upstream = upstream or self.upstream
        name = name or ("decode" if upstream.api.has_last_event else "forward")
        span = self.spans.current.child(name, engine.url)
        try:
            async with self.fleet.send(engine, span.parent_of(upstream), body, cost) as reply:
                span.on_reply(reply.status)
                if has_begun and name == "decode":
                    await self._check_weights(engine)
                yield reply
        except BaseException as error:  # Also the client's hang-up.
            span.end(error)
            is_turned_away = isinstance(error, EngineBusy) and self.query.seqs == 1
            if handoff is not None and not (is_turned_away or isinstance(error, EngineUnreachable)):
                self.fleet.abandon(engine, handoff)
            if isinstance(error, UpstreamError | Diverged):
                raise AttemptFailed(engine, error, stage) from None
            raise
        finally:
            span.end()
            if reservation:
                reservation.release()
                # Soon rather than now, so that the queue sees whether the engine was busy.
                self._advance_soon()

    async def ask(self, path: str, fields: dict[str, object], name: str, kind: type[T]) -> T | None:
        """One field of any engine's reply to a question of the router's own."""
        if (engine := self.fleet.scheduler.pick_least_loaded(self.query)) is None:
            raise TryAgain
        model = {"model": self.query.model} if self.query.model else {}
        asked, upstream = (
            msgspec.json.encode(fields | model),
            replace(self.upstream, path=path, api=PLAIN),
        )
        async with self.send(engine, asked, 0, upstream=upstream) as reply:
            with suppress(ValueError, KeyError, TypeError):
                return msgspec.convert(msgspec.json.decode(reply.head)[name], kind)
        return None

    def try_elsewhere_if_not_found(self, engine: Engine, reply: UpstreamReply) -> None:
        """For what only one engine has stored. The last engine's 404 is the answer."""
        if reply.status == 404 and len(self.fleet.scheduler.candidates(self.query)) > 1:
            self.query.unsuited.add(engine)
            raise TryAgain

    def try_elsewhere_if_model_not_found(self, engine: Engine, reply: UpstreamReply) -> None:
        """For an adapter that the engine was to load on demand. Others may have it or find it."""
        query, pool = self.query, self.fleet.pool
        if reply.status != 404 or query.model is None or query.model in engine.models:
            return
        lacking = pool.lacking_too(query.model, engine) | {engine}
        if not lacking.issuperset(self.fleet.scheduler.candidates(query)):
            query.unsuited |= lacking
            raise TryAgain
        if any(query.model in one.models for one in pool.engines):
            raise no_engine()

    async def respond(self, engine: Engine, reply: UpstreamReply) -> web.StreamResponse:
        """Answer the client with this reply, inside `send`. A stream is relayed to its end."""
        record, scaling = self.record, self.fleet.telemetry.scaling
        if not reply.streamed:
            reply.check_whole()
            self._on_answered()
            if self._is_counted:
                self._whole_counts = read_counts(reply.head)
            return reply.to_response()
        self._is_resuming = self.relay is not None and not self._has_moved
        if self.relay is None:
            if reply.refused:
                self.resumer = None
            record.status, record.first_token_s = reply.status, time.monotonic() - record.began_s
            scaling.histogram("ttft", self.query.model, engine.role).observe(record.first_token_s)
            record.error = "client_gone"  # Until the end has been written.
            self.relay, self.retry.may_shed = self.new_relay(self.resumer), False
        self._itl = scaling.histogram("itl", self.query.model, engine.role)
        on_end = partial(self._on_stream_end, "refused" if reply.refused else "stream_error")
        await self.relay.forward(reply, self._on_output, on_end)
        return self.relay.stream

    def cancel_offer(self) -> None:
        if self.ticket is not None:
            self.fleet.cancel(self.ticket)
            self.ticket = None

    def on_hang_up(self) -> None:
        is_answered = self.relay is not None and self.record.error is None
        if self._waiter is not None and not is_answered:
            self.fleet.admission.on_hang_up(self._waiter)
        if self.record.decode is not None:
            self._cancel_offer_soon()

    def _on_answered(self) -> None:
        """A decode engine cannot end the offer of one prompt of a batch if the bindings differ."""
        if self.body.prompts > 1:
            self._cancel_offer_soon()
        self.ticket = None

    def _cancel_offer_soon(self) -> None:
        if self.ticket is not None:
            asyncio.get_running_loop().call_later(_CANCEL_DELAY_S, self.fleet.cancel, self.ticket)
            self.ticket = None

    def end_attempt(self) -> None:
        self._has_moved = False
        self.cancel_offer()
        for engine in list(self._reservations):
            self._release(engine)

    def close(self) -> None:
        self._leave_admission()
        self._record_counts()

    def _record_counts(self) -> None:
        """What the client was told comes first. Many clients ask for no usage."""
        counts, query = self._whole_counts, self.query
        if self.relay is not None and self._is_counted:
            counts = self.relay.counts.read()
        counts = counts.filled_from(self.prefill_counts)
        if self.resumer is not None:
            counts = self.resumer.fill_counts(counts)
        self.record.set_counts(counts)
        if query.kept_keys and (secret := self.fleet.settings.secret):
            tokens = counts.prompt or query.tokens
            self.record.prefixes = hash_prefixes(query.kept_keys, tokens, secret)

    def _leave_admission(self) -> None:
        if self._is_admitted:
            self.fleet.admission.on_finished(self._tenant)
            self._is_admitted = False

    def _reserve(self, plan: Plan) -> None:
        self._reservations = self.fleet.scheduler.reserve(self.query, plan)

    def _on_decision(
        self, decision: asyncio.Future[Plan | ApiError | None], outcome: Plan | ApiError | None
    ) -> None:
        if isinstance(outcome, Plan):
            self._reserve(outcome)
            self._is_admitted = True
        if not decision.cancelled():
            decision.set_result(outcome)

    def _record_wait(self, waiter: Waiter) -> None:
        waited_s, scaling = 0.0, self.fleet.telemetry.scaling
        if waiter.lacks:
            waited_s = time.monotonic() - waiter.since_s
            self.record.queue_s = (self.record.queue_s or 0) + waited_s
        scaling.histogram("queue_wait", self.query.model, waiter.lacks or "decode").observe(
            waited_s
        )

    def _release(self, engine: Engine) -> None:
        if reservation := self._reservations.pop(engine, None):
            reservation.release()
            self._advance_soon()

    def _advance_soon(self) -> None:
        if self.fleet.admission.waiters:
            asyncio.get_running_loop().call_soon(self.fleet.advance_queue)

    def _on_output(self, now_s: float) -> None:
        if self._last_output_s is not None:
            self._itl.observe(now_s - self._last_output_s)
        self._last_output_s = now_s
        if self._is_resuming:
            self._count_resume()

    def _on_stream_end(self, error: str, succeeded: bool) -> None:
        self.record.error = None if succeeded else error
        if self._is_resuming:
            self._count_resume()
        if succeeded:
            self._on_answered()

    def _count_resume(self) -> None:
        self._is_resuming = False
        self.record.resumes += 1
        self.fleet.telemetry.on_resume()
