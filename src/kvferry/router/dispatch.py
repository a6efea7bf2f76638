"""One request's way through the fleet.

An attempt is a prefill leg, if a handoff can serve the request, and then a leg that answers. For
a long prompt they overlap. A failed attempt is followed by a new one with a new handoff. Once a
stream has begun, that takes a journal, which makes the new attempt go on where the client is. An
offer is cancelled unless the leg that was given its ticket ran to its end.

Only the client's own body can be refused. When an engine refuses one that we changed, the request
runs again without a handoff: the refusal then reads as one engine's would, and quotes no ticket.
"""

import logging
import time
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import replace
from typing import NoReturn

import msgspec
from aiohttp import web

from kvferry.protocol.ids import new_id
from kvferry.router.attempts import Attempts, no_engine
from kvferry.router.bodies import Body, Offered
from kvferry.router.choice import prefix_keys
from kvferry.router.dialects import Chat, Completions
from kvferry.router.errors import ApiError, LegFailed, LegUnreachable
from kvferry.router.fleet import Fleet
from kvferry.router.legs import Call, Reply, open_leg
from kvferry.router.overlap import Early, beside
from kvferry.router.pool import Engine, Role
from kvferry.router.relay import Relay
from kvferry.router.resume import Diverged, Journal
from kvferry.router.routes import PLAIN
from kvferry.router.sight import Record

MAX_PREFILL_TRIES = 3

logger = logging.getLogger(__name__)


class Dispatch:
    """A body of plain bytes is passed on unread, to whichever engine does not answer 404."""

    def __init__(
        self, fleet: Fleet, request: web.Request, call: Call, body: Body | bytes, record: Record
    ) -> None:
        self._fleet, self._request, self._call = fleet, request, call
        self._body, self._record = body, record
        self._model: str | None = None
        self._keys: list[int] = []
        self._searches = not isinstance(body, Body) or body.follows_a_response
        self._journal: Journal | None = None
        if isinstance(body, Body):
            record.model = body.model
            self._model = body.model or fleet.pool.default_model
            self._keys = prefix_keys(body.prompt, body.cache_scope)
            if fleet.settings.resume and isinstance(call.dialect, Completions) and body.streams:
                self._journal = Journal(body, isinstance(call.dialect, Chat))
        # A capture engine would hold a generation's blocks for a trainer, but it can tokenize.
        others: tuple[Role, ...] = () if call.dialect.for_prefill else ("capture",)
        roles: tuple[Role, ...] = ("prefill", "decode", *others)
        self._attempts = Attempts(fleet.pool, fleet.settings, self._model, roles)
        self._refused = self._serial = False
        self._open_ticket: str | None = None
        self._first_offer: Offered | None = None
        self._relay: Relay | None = None

    async def run(self) -> web.StreamResponse:
        if not self._attempts.candidates():
            raise no_engine()
        try:
            return await self._run_attempts()
        except ApiError as error:
            if self._relay is None:
                raise
            return await self._end(self._relay, error if error.status < 500 else _cut())

    async def _run_attempts(self) -> web.StreamResponse:
        while True:
            try:
                return await self._attempt()
            except (_AskAgain, LegFailed):
                pass
            finally:
                self._cancel_offer()
            if (relay := self._relay) is not None:
                if relay.ended:
                    return relay.stream
                if self._journal is None or not self._journal.can_resume():
                    raise _cut()
                if self._journal.lacks_only_its_end():
                    return await self._end(relay, None)
            await self._attempts.wait_for_next()

    async def _attempt(self) -> web.StreamResponse:
        body, record, offered = await self._next_body(), self._record, None
        record.handoff = record.prefill = record.overlapped = None
        if isinstance(body, Body) and self._call.dialect.for_prefill:
            record.skipped = self._reason_to_skip(body)
            engine = None if record.skipped else self._pick("prefill", body.cost)
            if engine is not None and (early := self._early_ticket(engine, body)):
                return await self._overlap(body, early)
            offered = None if record.skipped else await self._prefill(engine, body)
        return await self._answer(body, offered)

    def _early_ticket(self, engine: Engine, body: Body) -> Early | None:
        """Not for several choices, which a prefill engine may schedule far apart."""
        tickets, shortest = self._fleet.early_tickets, self._fleet.settings.overlap_tokens
        if tickets is None or shortest is None or self._serial or body.tokens < shortest:
            return None
        return tickets.sign(engine) if body.samples == body.prompts == 1 else None

    async def _overlap(self, body: Body, early: Early) -> web.StreamResponse:
        self._open_ticket, self._record.overlapped = early.offered.ticket, True
        return await beside(
            self._answer(body, early.offered, early), self._prefill_early(body, early)
        )

    async def _prefill_early(self, body: Body, early: Early) -> NoReturn:
        try:
            offered = await self._prefill_on(early.engine, body, early.ticket.handoff, overlap=True)
        except LegFailed as failure:
            self._note(early.engine, failure, was_prefill=True)
            raise
        if offered is None:
            self._serial = True
            raise _AskAgain
        early.replied.set_result(offered)
        assert self._fleet.early_tickets is not None
        await self._fleet.early_tickets.settle(early)

    async def _next_body(self) -> Body | bytes:
        if self._journal is None:
            return self._body
        if self._relay is not None:
            details = self._first_offer.prompt_details if self._first_offer else {}
            return await self._journal.next_body(self._detokenize, details)
        return self._body if self._refused else self._journal.first_body

    async def _detokenize(self, tokens: list[int]) -> str | None:
        engine = min(self._attempts.candidates(), key=lambda one: (one.shunned, one.work))
        call = replace(self._call, path="/detokenize", dialect=PLAIN)
        asked = msgspec.json.encode({"model": self._model, "tokens": tokens})
        try:
            async with self._leg(engine, call, asked, 0) as reply:
                with suppress(ValueError, KeyError, TypeError):
                    return str(msgspec.json.decode(reply.head)["prompt"])
        except LegFailed as failure:
            self._note(engine, failure)
            raise
        return None

    def _reason_to_skip(self, body: Body) -> str | None:
        if self._refused:
            return "refused"
        if body.needs_one_engine:
            return "needs_one_engine"
        if body.tokens < self._fleet.settings.min_handoff_tokens:
            return "short_prompt"
        return None if self._attempts.candidates("decode") else "no_decode"

    async def _prefill(self, engine: Engine | None, body: Body) -> Offered | None:
        """Have the prompt's cache offered. With None, the answering engine computes it itself."""
        for tries_left in reversed(range(MAX_PREFILL_TRIES)):
            if engine is None:
                break
            try:
                return await self._prefill_on(engine, body, new_id())
            except LegFailed as failure:
                self._note(engine, failure, was_prefill=True)
            await self._attempts.check_poison()
            engine = self._pick("prefill", body.cost) if tries_left else None
        self._record.skipped = "no_prefill"
        return None

    async def _prefill_on(
        self, engine: Engine, body: Body, handoff: str, overlap: bool = False
    ) -> Offered | None:
        record, began_s, sent = self._record, time.monotonic(), body.for_prefill(handoff, overlap)
        try:
            async with self._leg(engine, self._call, sent, body.cost) as reply:
                self._check_not_refused(reply)
                offered = Offered.from_reply(reply.head)
        except LegUnreachable:
            raise
        except BaseException:  # Also the client's hang-up.
            self._fleet.abandon(engine, handoff)
            raise
        self._attempts.on_prefilled()
        record.prefill, record.prefill_s = engine.url, time.monotonic() - began_s
        if offered is None:
            record.skipped = "no_ticket"
            return None
        record.handoff, self._open_ticket = handoff, offered.ticket
        if self._first_offer is None and self._relay is None:
            self._first_offer = offered
        return offered.counted_as(self._first_offer or offered)

    async def _answer(
        self, body: Body | bytes, offered: Offered | None, early: Early | None = None
    ) -> web.StreamResponse:
        # Chosen only now, by the load as it is after a prefill that went first.
        if (engine := self._pick("decode")) is None:
            if early is not None:
                raise _AskAgain
            self._cancel_offer()
            engine, offered = self._pick("prefill") or self._pick("capture"), None
        if engine is None:
            raise _AskAgain
        if offered is None:
            self._record.handoff = None
        try:
            return await self._answer_on(engine, body, offered, early)
        except LegFailed as failure:
            self._note(engine, failure)
            raise
        except Diverged as reason:
            self._note_divergence(engine, reason)
            raise _AskAgain from None

    async def _answer_on(
        self, engine: Engine, body: Body | bytes, offered: Offered | None, early: Early | None
    ) -> web.StreamResponse:
        record, began_s = self._record, time.monotonic()
        sent = body.for_decode(offered) if isinstance(body, Body) else body or None
        record.decode = engine.url
        async with self._leg(engine, self._call, sent, 1) as reply:
            if self._relay is not None and (reply.refused or not reply.streamed):
                raise Diverged(f"it did not take the request: {reply.head[:300]!r}")
            if offered is not None or (body is not self._body and self._relay is None):
                self._check_not_refused(reply)
            if early is not None:
                offered = await early.replied
                began_s += record.prefill_s or 0  # Or the two legs' times would count it twice.
                self._cancel_offer()  # A prefill that was preempted has made another, for nobody.
            if offered is not None:
                reply.correct_usage(offered.usage, overlapped=early is not None)
            if self._searches and reply.status == 404 and len(self._attempts.candidates()) > 1:
                self._attempts.on_unsuited(engine)
                raise _AskAgain
            record.status = reply.status
            if reply.streamed:
                record.decode_s = max(time.monotonic() - began_s, 0.0)
                return await self._stream(reply)
            self._open_ticket = None
            return web.Response(status=reply.status, body=reply.head, headers=reply.headers)

    async def _stream(self, reply: Reply) -> web.StreamResponse:
        record = self._record
        if self._relay is None:
            if reply.refused:
                self._journal = None
            record.first_token_s = time.monotonic() - record.began_s
            record.error = "client_gone"  # Until the end has been written.
            self._relay = Relay(self._request, self._call.dialect, self._journal)
        await self._relay.carry(reply, self._on_stream_end)
        return self._relay.stream

    def _on_stream_end(self, is_sound: bool) -> None:
        self._record.error = None
        self._record.resumes += self._journal is not None and self._journal.is_spliced
        if is_sound:
            self._open_ticket = None

    async def _end(self, relay: Relay, error: ApiError | None) -> web.StreamResponse:
        self._record.error = None if error is None else error.code
        await relay.end(error)
        return relay.stream

    def _pick(self, role: Role, cost: float = 1) -> Engine | None:
        if not (engines := self._attempts.candidates(role)):
            return None
        trusted = [engine for engine in engines if not engine.shunned] or engines
        return self._fleet.policies[role].choose(trusted, self._keys, cost)

    def _leg(
        self, engine: Engine, call: Call, body: bytes | None, cost: float
    ) -> AbstractAsyncContextManager[Reply]:
        self._attempts.on_leg(engine)
        return open_leg(self._fleet.connections, engine, call, body, cost)

    def _check_not_refused(self, reply: Reply) -> None:
        if reply.refused:
            self._refused = True
            raise _AskAgain

    def _note(self, engine: Engine, failure: LegFailed, was_prefill: bool = False) -> None:
        engine.count_failure(str(failure))
        self._record.retries += self._relay is None
        gave_tokens = self._note_progress()
        self._attempts.on_failure(engine, failure, was_prefill=was_prefill, gave_tokens=gave_tokens)

    def _note_progress(self) -> bool:
        if self._journal is None or not self._journal.has_grown():
            return False
        self._record.resumes += self._journal.is_spliced
        self._attempts.on_progress()
        return True

    def _note_divergence(self, engine: Engine, reason: Diverged) -> None:
        logger.warning("%s did not resume a stream: %s", engine, reason)
        self._note_progress()
        if self._journal is not None and self._journal.continues:
            self._journal.stop_continuing()
        else:
            self._attempts.on_diverged(engine)

    def _cancel_offer(self) -> None:
        if self._open_ticket is not None:
            self._fleet.cancel(self._open_ticket)
            self._open_ticket = None


def _cut() -> ApiError:
    return ApiError(502, "stream_cut", "The answer was cut off by a server fault or stop.")


class _AskAgain(Exception):
    """The attempt came to nothing, through no fault of an engine."""
