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
from contextlib import suppress
from dataclasses import replace

import msgspec
from aiohttp import web

from kvferry.router.attempts import no_engine
from kvferry.router.bodies import Body, Offered
from kvferry.router.errors import ApiError, LegFailed
from kvferry.router.fleet import Fleet
from kvferry.router.legs import Call, Reply
from kvferry.router.overlap import Early, beside
from kvferry.router.pool import Engine
from kvferry.router.prefills import Prefills
from kvferry.router.relay import Relay
from kvferry.router.resume import Diverged
from kvferry.router.routes import PLAIN
from kvferry.router.sight import Record
from kvferry.router.trip import AskAgain, Trip

logger = logging.getLogger(__name__)


class Dispatch:
    """A body of plain bytes is passed on unread, to whichever engine does not answer 404."""

    def __init__(
        self, fleet: Fleet, request: web.Request, call: Call, body: Body | bytes, record: Record
    ) -> None:
        self._request, self._call, self._body, self._record = request, call, body, record
        self._searches = not isinstance(body, Body) or body.follows_a_response
        self._trip = Trip(fleet, call, body, record)
        self._attempts, self._prefills = self._trip.attempts, Prefills(self._trip)

    async def run(self) -> web.StreamResponse:
        if not self._attempts.candidates():
            raise no_engine()
        try:
            return await self._run_attempts()
        except ApiError as error:
            if self._trip.relay is None:
                raise
            return await self._end(self._trip.relay, error if error.status < 500 else _cut())

    async def _run_attempts(self) -> web.StreamResponse:
        while True:
            try:
                return await self._attempt()
            except (AskAgain, LegFailed):
                pass
            finally:
                self._trip.cancel_offer()
            if (relay := self._trip.relay) is not None:
                if relay.ended:
                    return relay.stream
                if self._trip.journal is None or not self._trip.journal.can_resume():
                    raise _cut()
                if self._trip.journal.lacks_only_its_end():
                    return await self._end(relay, None)
            await self._attempts.wait_for_next()

    async def _attempt(self) -> web.StreamResponse:
        body, record, offered = await self._next_body(), self._record, None
        record.handoff = record.prefill = record.overlapped = None
        if isinstance(body, Body) and self._call.dialect.for_prefill:
            record.skipped = self._prefills.reason_to_skip(body)
            engine = None if record.skipped else self._trip.pick("prefill", body.cost)
            if engine is not None and (early := self._prefills.early_ticket(engine, body)):
                return await self._overlap(body, early)
            offered = None if record.skipped else await self._prefills.run_first(engine, body)
        return await self._answer(body, offered)

    async def _overlap(self, body: Body, early: Early) -> web.StreamResponse:
        self._trip.open_ticket, self._record.overlapped = early.offered.ticket, True
        return await beside(
            self._answer(body, early.offered, early), self._prefills.run_beside(early, body)
        )

    async def _next_body(self) -> Body | bytes:
        if self._trip.journal is None:
            return self._body
        if self._trip.relay is not None:
            first = self._prefills.first_offer
            details = first.prompt_details if first else {}
            return await self._trip.journal.next_body(self._detokenize, details)
        return self._body if self._trip.refused else self._trip.journal.first_body

    async def _detokenize(self, tokens: list[int]) -> str | None:
        engine = min(self._attempts.candidates(), key=lambda one: (one.shunned, one.work))
        call = replace(self._call, path="/detokenize", dialect=PLAIN)
        asked = msgspec.json.encode({"model": self._trip.model, "tokens": tokens})
        try:
            async with self._trip.leg(engine, call, asked, 0) as reply:
                with suppress(ValueError, KeyError, TypeError):
                    return str(msgspec.json.decode(reply.head)["prompt"])
        except LegFailed as failure:
            self._trip.note_failure(engine, failure)
            raise
        return None

    async def _answer(
        self, body: Body | bytes, offered: Offered | None, early: Early | None = None
    ) -> web.StreamResponse:
        # Chosen only now, by the load as it is after a prefill that went first.
        if (engine := self._trip.pick("decode")) is None:
            if early is not None:
                raise AskAgain
            self._trip.cancel_offer()
            engine, offered = self._trip.pick("prefill") or self._trip.pick("capture"), None
        if engine is None:
            raise AskAgain
        if offered is None:
            self._record.handoff = None
        try:
            return await self._answer_on(engine, body, offered, early)
        except LegFailed as failure:
            self._trip.note_failure(engine, failure)
            raise
        except Diverged as reason:
            self._note_divergence(engine, reason)
            raise AskAgain from None

    async def _answer_on(
        self, engine: Engine, body: Body | bytes, offered: Offered | None, early: Early | None
    ) -> web.StreamResponse:
        record, began_s = self._record, time.monotonic()
        sent = body.for_decode(offered) if isinstance(body, Body) else body or None
        record.decode = engine.url
        async with self._trip.leg(engine, self._call, sent, 1) as reply:
            if self._trip.relay is not None and (reply.refused or not reply.streamed):
                raise Diverged(f"it did not take the request: {reply.head[:300]!r}")
            if offered is not None or (body is not self._body and self._trip.relay is None):
                self._trip.check_not_refused(reply)
            if early is not None:
                offered = await early.replied
                began_s += record.prefill_s or 0  # Or the two legs' times would count it twice.
                # A prefill that was preempted has made another, for nobody.
                self._trip.cancel_offer()
            if offered is not None:
                reply.correct_usage(offered.usage, overlapped=early is not None)
            if self._searches and reply.status == 404 and len(self._attempts.candidates()) > 1:
                self._attempts.on_unsuited(engine)
                raise AskAgain
            record.status = reply.status
            if reply.streamed:
                record.decode_s = max(time.monotonic() - began_s, 0.0)
                return await self._stream(reply)
            self._trip.open_ticket = None
            return web.Response(status=reply.status, body=reply.head, headers=reply.headers)

    async def _stream(self, reply: Reply) -> web.StreamResponse:
        record = self._record
        if self._trip.relay is None:
            if reply.refused:
                self._trip.journal = None
            record.first_token_s = time.monotonic() - record.began_s
            record.error = "client_gone"  # Until the end has been written.
            self._trip.relay = Relay(self._request, self._call.dialect, self._trip.journal)
        await self._trip.relay.carry(reply, self._on_stream_end)
        return self._trip.relay.stream

    def _on_stream_end(self, is_sound: bool) -> None:
        self._record.error = None
        self._record.resumes += self._trip.journal is not None and self._trip.journal.is_spliced
        if is_sound:
            self._trip.open_ticket = None

    async def _end(self, relay: Relay, error: ApiError | None) -> web.StreamResponse:
        self._record.error = None if error is None else error.code
        await relay.end(error)
        return relay.stream

    def _note_divergence(self, engine: Engine, reason: Diverged) -> None:
        logger.warning("%s did not resume a stream: %s", engine, reason)
        self._trip.note_progress()
        if self._trip.journal is not None and self._trip.journal.continues:
            self._trip.journal.stop_continuing()
        else:
            self._attempts.on_diverged(engine)


def _cut() -> ApiError:
    return ApiError(502, "stream_cut", "The answer was cut off by a server fault or stop.")
