"""One attempt on SGLang engines: a prefill and a decode request at once, for a new room.

Decode cannot recompute. So when either request fails before the answer has begun, both are closed.
"""

import asyncio
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NoReturn

from aiohttp import web

from kvferry.errors import Failure
from kvferry.router.api.body import Body
from kvferry.router.api.endpoints import Chat, Messages
from kvferry.router.api.errors import UpstreamError
from kvferry.router.api.generate import Generate
from kvferry.router.api.routes import PLAIN
from kvferry.router.api.usage import read_counts
from kvferry.router.backends.sglang.adapters import NOT_LOADED
from kvferry.router.backends.sglang.bodies import REQUEST_IDS, Room, without_room
from kvferry.router.backends.sglang.generate import wants_prompt_logprobs, with_prompt_logprobs
from kvferry.router.backends.sglang.generate_resume import GenerateResumer
from kvferry.router.backends.sglang.migration import StreamMigration
from kvferry.router.backends.sglang.request_ids import SglangReply, hide_id_suffix, with_id_suffix
from kvferry.router.backends.sglang.resume import ChatResumer, CompletionsResumer
from kvferry.router.health.engine import Engine
from kvferry.router.health.state import HealthEvent
from kvferry.router.request.loop import AttemptRunner, run_overlapped
from kvferry.router.request.resume import Diverged, Resumer
from kvferry.router.request.state import AttemptFailed, RequestState, TryAgain
from kvferry.router.scheduling.scheduler import Plan
from kvferry.router.upstream.reply import UpstreamReply

# SGLang's words, and then our plugin's.
_HANDOFF_FAILED = re.compile(r"(?:Decode|Prefill) (?:handshake|bootstrap|transfer) failed")
_REASON = re.compile(r"kvferry ([a-z_]+):")
# /v1/responses gives every failure of an unstreamed request the status 400, and this message.
_NO_REFUSAL = re.compile(rb'\{"error":\{"message":"5\d\d: ')
# A parser may say so of prefill's one token, which has been handed off by then.
_HARMLESS = re.compile(r'"(?:type|message)":"incomplete_tool_call"')
_PEER_ERROR_WAIT_S = 0.5


@dataclass
class PromptPlacement:
    """The prefill engine and rank of a prompt. Its samples share them, and so their cache."""

    engine: Engine | None = None
    rank: int | None = None
    prefilled: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Pair:
    """What the prefill and the decode request of one handoff share."""

    prefill: Engine
    decode: Engine
    room: Room
    body: Body
    id_suffix: str
    take_over: Callable[[], None] | None  # If it is to replace a stream that still runs.
    migration: StreamMigration | None = None
    is_answering: bool = False
    prefill_reply: asyncio.Future[bytes] = field(default_factory=asyncio.Future)


class _PrefillRefused(Exception):
    def __init__(self, reply: UpstreamReply) -> None:
        self.reply = reply


class SglangRunner(AttemptRunner):
    """Runs the attempts of one choice on SGLang engines."""

    def __init__(self, request: RequestState, placement: PromptPlacement) -> None:
        super().__init__(request)
        self._placement, self._is_retry, body = placement, False, request.body
        request.query.preferred_prefill = placement.engine
        request.query.preferred_rank = placement.rank
        if request.is_resumable and isinstance(body.api, Chat):
            request.resumer = ChatResumer(body, self._tokenize)
        elif request.is_resumable:
            request.resumer = CompletionsResumer(body, self._detokenize)
        elif isinstance(body.api, Generate) and body.streams and request.fleet.settings.resume:
            request.resumer = GenerateResumer(body, request.ask)

    async def next_body(self) -> Body:
        resumer, has_begun = self.request.resumer, self.request.relay is not None
        if isinstance(resumer, Resumer):
            return (
                await resumer.next_body(self._detokenize, {}) if has_begun else resumer.first_body
            )
        if isinstance(resumer, GenerateResumer) and has_begun:
            return await resumer.next_body()
        return self.request.body

    async def run(
        self, plan: Plan, body: Body, take_over: Callable[[], None] | None = None
    ) -> web.StreamResponse:
        assert plan.prefill is not None
        if isinstance(body.api, Messages) and not plan.decode.info.details.reports_aborted_messages:
            self.request.query.unsuited.add(plan.decode)  # It came up after the request did.
            raise TryAgain
        body, self._is_retry = body.without(*REQUEST_IDS) if self._is_retry else body, True
        body, id_suffix = with_id_suffix(body)
        self._placement.engine, self._placement.rank = plan.prefill, plan.prefill_rank
        self.request.query.preferred_prefill = None
        pair = _Pair(plan.prefill, plan.decode, Room.of(plan), body, id_suffix, take_over)
        resumer = self.request.resumer
        if isinstance(resumer, CompletionsResumer | GenerateResumer) and resumer.may_continue:
            pair.migration = StreamMigration(self.request, plan.decode, resumer, self.run)
            return await pair.migration.follow(self._run_pair(plan, pair))
        return await self._run_pair(plan, pair)

    async def _run_pair(self, plan: Plan, pair: _Pair) -> web.StreamResponse:
        prefill, decode = pair.prefill, pair.decode
        try:
            return await run_overlapped(self._decode(pair), self._prefill(pair))
        except _PrefillRefused as refusal:
            return refusal.reply.to_response()
        except AttemptFailed as failure:
            if _reason(failure) is Failure.UNREACHABLE:
                self.request.fleet.avoid_pair(prefill, decode)
            if _HANDOFF_FAILED.search(str(failure.cause)):  # One rank alone may be at fault.
                ranks = {prefill: plan.prefill_rank, decode: plan.decode_rank}
                self.request.query.avoided_ranks = {e: n for e, n in ranks.items() if n is not None}
            raise self._blame(failure, decode if failure.engine is prefill else prefill) from None

    async def _prefill(self, pair: _Pair) -> NoReturn:
        """This request ends when decode has the cache. Its reply is not the answer."""
        request, engine, began_s = self.request, pair.prefill, time.monotonic()
        sent = pair.room.prefill_body(pair.body)
        upstream = replace(request.upstream, api=PLAIN, new_reply=SglangReply)
        has_own_prompt = request.relay is None  # A continuation's has the answer so far in it.
        try:
            async with request.send(
                engine, sent, pair.body.cost, upstream=upstream, name="prefill"
            ) as reply:
                hide_id_suffix(reply, pair.id_suffix)
                _check_refusal(reply)
                if reply.refused and not pair.is_answering:
                    self._wait_if_between_loads(engine, reply)
                    self._check_fits_stream(reply)
                    raise _PrefillRefused(reply)
                if has_own_prompt and request.prefill_counts.prompt is None:
                    counts = read_counts(reply.head)
                    request.prefill_counts = counts._replace(completion=None, id=None)
                if _needs_prefill_reply(pair.body):
                    _check_generated(pair.body, reply)
                    pair.prefill_reply.set_result(reply.head)
        except AttemptFailed as failure:
            await _wait_for_peer_error(failure)
            if not pair.is_answering and not _HARMLESS.search(str(failure.cause)):
                raise
        request.record.prefill, request.record.prefill_s = engine.url, time.monotonic() - began_s
        self._placement.prefilled.set()
        never: asyncio.Future[NoReturn] = asyncio.Future()
        await never

    async def _decode(self, pair: _Pair) -> web.StreamResponse:
        request, record, began_s = self.request, self.request.record, time.monotonic()
        engine, sent, migration = pair.decode, pair.room.decode_body(pair.body), pair.migration
        new_reply = migration.new_reply if migration else SglangReply
        upstream = replace(request.upstream, new_reply=new_reply)
        if pair.take_over is None:
            record.decode = engine.url
        try:
            async with request.send(engine, sent, upstream=upstream) as reply:
                hide_id_suffix(reply, pair.id_suffix)
                _check_refusal(reply)
                self._wait_if_between_loads(engine, reply)
                if _needs_prefill_reply(pair.body) and not reply.refused:
                    prefill_reply = await asyncio.shield(pair.prefill_reply)
                    reply.head = with_prompt_logprobs(reply.head, prefill_reply)
                self._begin_answer(pair, reply)
                if reply.streamed:
                    waited_s = time.monotonic() - began_s
                    record.decode_s = waited_s - (record.prefill_s or waited_s)
                return await request.respond(engine, reply)
        except AttemptFailed as failure:
            await _wait_for_peer_error(failure)
            raise

    def _begin_answer(self, pair: _Pair, reply: UpstreamReply) -> None:
        request, pair.is_answering = self.request, True
        self._check_fits_stream(reply)
        if reply.refused:
            return
        if isinstance(request.resumer, GenerateResumer):
            request.resumer.on_engine(pair.decode.info.details.incremental_streaming_output)
        if pair.take_over is not None:
            pair.take_over()
        request.record.handoff, request.record.prefill = str(pair.room.number), pair.prefill.url
        if pair.migration is not None and reply.streamed:
            pair.migration.on_relayed()

    def _wait_if_between_loads(self, engine: Engine, reply: UpstreamReply) -> None:
        """SGLang lacks an adapter while it is replaced. Its 400 would tell clients not to retry."""
        request = self.request
        is_due = request.relay is None and request.adapter in engine.info.adapter_versions
        if is_due and reply.refused and NOT_LOADED.search(reply.head):
            request.retry.on_adapter_missing()
            raise TryAgain

    def _check_fits_stream(self, reply: UpstreamReply) -> None:
        """A stream that has begun can take no refusal."""
        if self.request.relay is not None and (reply.refused or not reply.streamed):
            raise Diverged(f"it was refused: {reply.head[:300]!r}")

    def _blame(self, failure: AttemptFailed, peer: Engine) -> AttemptFailed:
        """An engine that can report a failed handoff lives. Its peer may not, so that is blamed."""
        text, engine = str(failure.cause), failure.engine
        if isinstance(failure.cause, Diverged) or not _HANDOFF_FAILED.search(text):
            return failure
        self.request.fleet.telemetry.on_failed_handoff(reason := _reason(failure).value)
        self.request.spans.current.set({"kvferry.transfer.outcome": reason})
        engine.report(HealthEvent.SUSPECTED)
        cause = UpstreamError(f"its handoff failed as {reason}, says the {engine}: {text}")
        return AttemptFailed(peer, cause)

    async def _detokenize(self, tokens: list[int]) -> str | None:
        return await self.request.ask("/detokenize", {"tokens": tokens}, "text", str)

    async def _tokenize(self, fields: dict[str, object]) -> list[int] | None:
        engines = self.request.fleet.scheduler.candidates(self.request.query, "decode")
        if any(engine.info.details.reasoning_parser for engine in engines):
            return None  # A new parser may take the rest of the answer for reasoning.
        return await self.request.ask("/tokenize", fields, "tokens", list[int])


def _needs_prefill_reply(body: Body) -> bool:
    return isinstance(body.api, Generate) and wants_prompt_logprobs(body)


def _reason(failure: AttemptFailed) -> Failure:
    found = _REASON.search(str(failure.cause))
    return Failure(found[1]) if found else Failure.OTHER


async def _wait_for_peer_error(failure: AttemptFailed) -> None:
    """This engine only heard that its peer gave up. The peer knows why, so its error should win."""
    if _reason(failure) is Failure.CANCELLED:
        await asyncio.sleep(_PEER_ERROR_WAIT_S)


def _check_generated(body: Body, reply: UpstreamReply) -> None:
    if body.api.is_aborted(reply.head) or not body.api.is_whole(reply.head):
        raise UpstreamError(f"its reply is not a whole answer: {reply.head[:600]!r}")


def _check_refusal(reply: UpstreamReply) -> None:
    """Raise if it is a failure in disguise. Otherwise hide the room that a refusal may quote."""
    if reply.refused and _NO_REFUSAL.match(reply.head):
        raise UpstreamError(f"its response failed: {reply.head[:600]!r}")
    if reply.refused and not reply.streamed:
        reply.head = without_room(reply.head)
