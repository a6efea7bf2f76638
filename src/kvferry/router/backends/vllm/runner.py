"""One attempt on vLLM engines: a prefill request, if the plan has one, and a decode request.

For a long prompt the two overlap. Each attempt has a new handoff, whose offer is cancelled unless
it is one prompt's, and the decode request that got its ticket ran to its end.

Only the client's own body can be refused. When an engine refuses one that we changed, the request
runs again without a handoff. The refusal then reads as one engine's would, and quotes no ticket.
"""

import time
from collections.abc import Awaitable
from typing import Literal, NamedTuple, NoReturn

from aiohttp import web

from kvferry.protocol.ids import new_id
from kvferry.router.api.body import Body, Payload
from kvferry.router.api.endpoints import Chat
from kvferry.router.api.errors import EngineBusy
from kvferry.router.backends.vllm.bodies import PrefillResult, decode_body, prefill_body
from kvferry.router.backends.vllm.early_tickets import EarlyTicket, EarlyTickets
from kvferry.router.backends.vllm.hints import HintedRequest
from kvferry.router.backends.vllm.migration import Migration
from kvferry.router.backends.vllm.response_turn import ResponseTurn
from kvferry.router.health.engine import Engine
from kvferry.router.request.journal.journal import Journal
from kvferry.router.request.journal.reply import JournaledReply, JournaledRequest
from kvferry.router.request.loop import AttemptRunner, run_overlapped
from kvferry.router.request.resume import Diverged, Resumer
from kvferry.router.request.state import AttemptFailed, RequestState, TryAgain
from kvferry.router.scheduling.scheduler import Plan
from kvferry.router.upstream.reply import UpstreamReply


class _Decode(NamedTuple):
    """One decode request."""

    engine: Engine
    hinted: HintedRequest
    prefill: PrefillResult | None
    early: EarlyTicket | None
    journaled: JournaledRequest | None = None


class VllmRunner(AttemptRunner):
    """Runs the attempts of one request on vLLM engines."""

    def __init__(
        self, request: RequestState, early_tickets: EarlyTickets | None, turn: ResponseTurn
    ) -> None:
        super().__init__(request)
        self._early_tickets, self._turn = early_tickets, turn
        self._first_prefill: PrefillResult | None = None  # Its counts are the client's usage.
        body, query = request.body, request.query
        needs_one_engine = body.needs_one_engine or turn.needs_its_holder
        query.skip_reason = "needs_one_engine" if needs_one_engine else None
        # A prefill engine may schedule several choices far apart.
        query.may_overlap = early_tickets is not None and body.samples == body.prompts == 1
        self._journal: Journal | None = None
        self._resumer: Resumer | None = None  # For fleets in which an engine keeps no journal.
        # Of the attempt that began the journal.
        self._first_handoff: Literal["serial", "overlapped"] | None = None
        has_journals = (
            request.fleet.settings.resume and request.fleet.scheduler.ready(query).keep_journals
        )
        if has_journals and body.api.can_replay(body.raw):
            request.resumer = self._journal = Journal()
        elif request.is_resumable:
            request.resumer = self._resumer = Resumer(body, isinstance(body.api, Chat))

    @property
    def _is_resuming(self) -> bool:
        return self.request.relay is not None or bool(self._journal and self._journal.can_resume())

    async def next_body(self) -> Body:
        request = self.request
        self._turn.rule_out_engines()
        if self._journal and self._journal.can_resume() and request.engines_with_other_weights():
            self._journal.change_strategy()  # If the client has nothing yet, it starts again.
        if self._journal is not None and self._journal.can_resume():
            query, ready = request.query, request.fleet.scheduler.ready(request.query)
            query.unsuited.update(one for one in ready if not one.info.keeps_journals)
            if query.seqs > 1:  # Those that have ended would leave their claims on the offer.
                query.skip_reason = query.skip_reason or "resumed"
            return self._replay_body(self._journal)
        if self._resumer is None:
            return request.body
        if request.relay is not None:
            details = self._first_prefill.prompt_details if self._first_prefill else {}
            return await self._resumer.next_body(self._detokenize, details)
        was_refused = request.query.skip_reason == "refused"
        return request.body if was_refused else self._resumer.first_body

    def _replay_body(self, journal: Journal) -> Body:
        body = self.request.body
        return body.changed(body.api.replay_fields(journal.events.read_piece(0)))

    async def run(self, plan: Plan, body: Body) -> web.StreamResponse:
        if plan.prefill is None:
            return await self._decode(plan, body, None)
        if not plan.overlap:
            return await self._run_serial(plan, plan.prefill, body)
        assert self._early_tickets is not None
        early = self._early_tickets.sign(plan.prefill.info)
        self.request.ticket, self.request.record.overlapped = early.stand_in.ticket, True
        return await run_overlapped(
            self._decode(plan, body, early.stand_in, early),
            self._prefill_overlapped(plan.prefill, body, early, self._early_tickets),
        )

    async def _run_serial(self, plan: Plan, prefill: Engine, body: Body) -> web.StreamResponse:
        request, scheduler = self.request, self.request.fleet.scheduler
        result = await self._prefill(prefill, body, new_id())
        is_lost = plan.decode not in scheduler.candidates(request.query, "decode")
        if is_lost or scheduler.is_busy(request.query, plan.decode):
            if (other := request.replace_decode(plan)) is None and is_lost:
                raise TryAgain
            plan = other or plan
        return await self._decode(plan, body, result)

    async def _prefill_overlapped(
        self, engine: Engine, body: Body, early: EarlyTicket, tickets: EarlyTickets
    ) -> NoReturn:
        result = await self._prefill(engine, body, early.ticket.handoff, overlap=True)
        if result is None:
            self.request.query.may_overlap = False
            raise TryAgain
        early.result.set_result(result)
        await tickets.settle(early)

    async def _prefill(
        self, engine: Engine, body: Body, handoff: str, overlap: bool = False
    ) -> PrefillResult | None:
        request, record, began_s = self.request, self.request.record, time.monotonic()
        hinted = HintedRequest(request, engine, computes_prompt=True)
        sent = prefill_body(body, handoff, overlap, hinted.params)
        upstream, sent = self._turn.lend(engine, hinted.upstream, sent)
        async with request.send(
            engine,
            sent,
            request.query.cost,
            upstream=upstream,
            stage="optional",
            handoff=handoff,
            name="prefill",
        ) as reply:
            request.try_elsewhere_if_model_not_found(engine, reply)
            self._check_not_refused(reply)
            hinted.on_answered()
            result = PrefillResult.parse(reply.head)
        request.retry.on_prefilled()
        record.prefill, record.prefill_s = engine.url, time.monotonic() - began_s
        if result is None:
            record.skipped = "no_ticket"
            return None
        record.handoff, request.ticket = handoff, result.ticket
        if self._first_prefill is None and not self._is_resuming:
            self._first_prefill, request.prefill_counts = result, result.counts
        return result.counted_as(self._first_prefill or result)

    async def _decode(
        self,
        plan: Plan,
        body: Body,
        prefill: PrefillResult | None,
        early: EarlyTicket | None = None,
    ) -> web.StreamResponse:
        """A busy engine is passed over within the attempt, so that the prefill is not repeated."""
        while True:
            try:
                return await self._decode_on(plan.decode, body, prefill, early)
            except AttemptFailed as failure:
                if not isinstance(failure.cause, EngineBusy):
                    raise
                self.request.retry.on_busy(failure.engine, failure.cause)
                if (other := self.request.replace_decode(plan)) is None:
                    raise
                plan = other

    async def _decode_on(
        self,
        engine: Engine,
        body: Body,
        prefill: PrefillResult | None = None,
        early: EarlyTicket | None = None,
        move: Migration | None = None,
    ) -> web.StreamResponse:
        """A request with a journal may end on another engine than the one that it is sent to."""
        request = self.request
        hinted = HintedRequest(request, engine, prefill is None, move.source if move else None)
        # Its status port proves that the router has the fleet's secret, which a cancel needs.
        can_cancel = engine.load.occupancy is not None
        sent = decode_body(self._turn.named(engine, body), prefill, can_cancel, hinted.params)
        if move is None:
            request.record.decode = engine.url
        if self._journal is None:
            return await self._answer(_Decode(engine, hinted, prefill, early), body, sent)
        running = JournaledRequest(self._journal, move)
        hinted.upstream, sent = running.wrap(hinted.upstream, sent)
        if not running.is_replay:
            self._first_handoff = "overlapped" if early else "serial" if prefill else None
        migration = Migration(request, engine, running, self._move)

        def on_output() -> None:
            if early is None or early.result.done():  # A target's usage needs the prefill's.
                migration.start_if_due()

        running.on_output = on_output
        decode = _Decode(engine, hinted, prefill, early, running)
        try:
            return await migration.follow(self._answer(decode, body, sent))
        finally:  # In a cycle, the body and the journal would wait for the garbage collector.
            running.on_output = lambda: None

    def _move(self, target: Engine, move: Migration) -> Awaitable[web.StreamResponse]:
        assert self._journal is not None
        return self._decode_on(target, self._replay_body(self._journal), move=move)

    async def _answer(self, decode: _Decode, body: Body, sent: Payload) -> web.StreamResponse:
        request, record, began_s = self.request, self.request.record, time.monotonic()
        engine, hinted, prefill, early, journaled = decode
        is_replay = journaled is not None and journaled.is_replay
        upstream, sent = self._turn.lend(engine, hinted.upstream, sent)
        async with request.send(engine, sent, upstream=upstream) as reply:
            if request.relay is not None and (reply.refused or not reply.streamed):
                raise Diverged(f"it did not take the request: {reply.head[:300]!r}")
            request.try_elsewhere_if_model_not_found(engine, reply)
            is_changed = bool(hinted.params) or body is not request.body
            if prefill is not None or (is_changed and request.relay is None):
                self._check_not_refused(reply)
            hinted.on_answered()
            if early is not None:
                prefill = await early.result
                began_s += record.prefill_s or 0  # Or the two times would count it twice.
                request.cancel_offer()  # A prefill that was preempted has made another, for nobody.
            if is_replay:
                request.cancel_offer()  # An answer that had ended has pulled nothing.
                assert isinstance(reply, JournaledReply)
                await self._turn.on_taken_over(engine, reply.first_values)
                if self._first_handoff and self._first_prefill:
                    is_overlapped = self._first_handoff == "overlapped"
                    reply.correct_usage(self._first_prefill.usage, is_overlapped)
            elif prefill is not None:
                reply.correct_usage(prefill.usage, overlapped=early is not None)
            if body.follows_a_response:
                request.try_elsewhere_if_not_found(engine, reply)
            if reply.streamed and not is_replay:
                record.decode_s = max(time.monotonic() - began_s, 0.0)
            if journaled is not None:  # A move may have begun its cutover during the waits above.
                await journaled.flows.wait()
            return await request.respond(engine, reply)

    def _check_not_refused(self, reply: UpstreamReply) -> None:
        if reply.refused:
            self.request.query.skip_reason = "refused"
            raise TryAgain

    async def _detokenize(self, tokens: list[int]) -> str | None:
        return await self.request.ask("/detokenize", {"tokens": tokens}, "prompt", str)
