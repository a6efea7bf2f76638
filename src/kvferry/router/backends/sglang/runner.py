"""One attempt on SGLang engines: a prefill and a decode request at once, for a new room.

Decode cannot recompute. So when either request fails before the answer has begun, both are closed.
"""

import asyncio
import re
import time
from dataclasses import dataclass, field, replace
from typing import NoReturn

from aiohttp import web

from kvferry.errors import Failure
from kvferry.router.api.body import Body
from kvferry.router.api.endpoints import Chat
from kvferry.router.api.errors import UpstreamError
from kvferry.router.api.routes import PLAIN
from kvferry.router.backends.sglang.bodies import REQUEST_IDS, Room, without_room
from kvferry.router.backends.sglang.resume import ChatResumer, CompletionsResumer
from kvferry.router.health.engine import Engine
from kvferry.router.health.state import HealthEvent
from kvferry.router.request.loop import AttemptRunner, run_overlapped
from kvferry.router.request.resume import Diverged, Resumer
from kvferry.router.request.state import AttemptFailed, RequestState
from kvferry.router.scheduling.scheduler import Plan
from kvferry.router.upstream.reply import UpstreamReply

# SGLang's words, and then our plugin's.
_HANDOFF_FAILED = re.compile(r"(?:Decode|Prefill) (?:handshake|bootstrap|transfer) failed")
_REASON = re.compile(r"kvferry ([a-z_]+):")
# /v1/responses gives every failure of an unstreamed request the status 400, and this message.
_NO_REFUSAL = re.compile(rb'\{"error":\{"message":"5\d\d: ')
# A parser may say so of prefill's one token, which has been handed off by then.
_HARMLESS = '"type":"incomplete_tool_call"'
_PEER_ERROR_WAIT_S = 0.5


@dataclass
class PromptPlacement:
    """The prefill engine and rank of a prompt. Its samples share them, and so their cache."""

    engine: Engine | None = None
    rank: int | None = None
    prefilled: asyncio.Event = field(default_factory=asyncio.Event)


class _PrefillRefused(Exception):
    def __init__(self, reply: UpstreamReply) -> None:
        self.reply = reply


class SglangRunner(AttemptRunner):
    """Runs the attempts of one choice on SGLang engines."""

    def __init__(self, request: RequestState, placement: PromptPlacement) -> None:
        super().__init__(request)
        self._placement = placement
        self._is_retry = self._answering = False
        request.query.preferred_prefill = placement.engine
        request.query.preferred_rank = placement.rank
        if request.is_resumable and isinstance(request.body.api, Chat):
            request.resumer = ChatResumer(request.body, self._tokenize)
        elif request.is_resumable:
            request.resumer = CompletionsResumer(request.body)

    async def next_body(self) -> Body:
        if not isinstance(resumer := self.request.resumer, Resumer):
            return self.request.body
        if self.request.relay is None:
            return resumer.first_body
        return await resumer.next_body(self._detokenize, {})

    async def run(self, plan: Plan, body: Body) -> web.StreamResponse:
        prefill, decode = plan.prefill, plan.decode
        assert prefill is not None
        body = body.without(*REQUEST_IDS) if self._is_retry else body
        self._is_retry, self._answering = True, False
        self._placement.engine, self._placement.rank = prefill, plan.prefill_rank
        room, query = Room.of(plan), self.request.query
        query.preferred_prefill = None
        try:
            return await run_overlapped(
                self._decode(decode, prefill, room, body), self._prefill(prefill, room, body)
            )
        except _PrefillRefused as refusal:
            return refusal.reply.to_response()
        except AttemptFailed as failure:
            if _reason(failure) is Failure.UNREACHABLE:
                self.request.fleet.avoid_pair(prefill, decode)
            if _HANDOFF_FAILED.search(str(failure.cause)):  # One rank alone may be at fault.
                ranks = {prefill: plan.prefill_rank, decode: plan.decode_rank}
                query.avoided_ranks = {one: at for one, at in ranks.items() if at is not None}
            raise self._blame(failure, decode if failure.engine is prefill else prefill) from None

    async def _prefill(self, engine: Engine, room: Room, body: Body) -> NoReturn:
        """This request ends when decode has the cache. Its reply is for nobody."""
        request, began_s = self.request, time.monotonic()
        sent, upstream = room.prefill_body(body), replace(request.upstream, api=PLAIN)
        try:
            async with request.send(engine, sent, body.cost, upstream=upstream) as reply:
                _check_refusal(reply)
                if reply.refused and not self._answering:
                    self._check_fits_stream(reply)
                    raise _PrefillRefused(reply)
        except AttemptFailed as failure:
            await _wait_for_peer_error(failure)
            if not self._answering and _HARMLESS not in str(failure.cause):
                raise
        request.record.prefill, request.record.prefill_s = engine.url, time.monotonic() - began_s
        self._placement.prefilled.set()
        never: asyncio.Future[NoReturn] = asyncio.Future()
        await never

    async def _decode(
        self, engine: Engine, prefill: Engine, room: Room, body: Body
    ) -> web.StreamResponse:
        request, record, began_s = self.request, self.request.record, time.monotonic()
        record.decode = engine.url
        try:
            async with request.send(engine, room.decode_body(body)) as reply:
                _check_refusal(reply)
                self._answering = True
                self._check_fits_stream(reply)
                if not reply.refused:
                    record.handoff, record.prefill = str(room.number), prefill.url
                if reply.streamed:
                    waited_s = time.monotonic() - began_s
                    record.decode_s = waited_s - (record.prefill_s or waited_s)
                return await request.respond(engine, reply)
        except AttemptFailed as failure:
            await _wait_for_peer_error(failure)
            raise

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


def _reason(failure: AttemptFailed) -> Failure:
    found = _REASON.search(str(failure.cause))
    return Failure(found[1]) if found else Failure.OTHER


async def _wait_for_peer_error(failure: AttemptFailed) -> None:
    """This engine only heard that its peer gave up. The peer knows why, so its error should win."""
    if _reason(failure) is Failure.CANCELLED:
        await asyncio.sleep(_PEER_ERROR_WAIT_S)


def _check_refusal(reply: UpstreamReply) -> None:
    """Raise if it is a failure in disguise. Otherwise hide the room that a refusal may quote."""
    if reply.refused and _NO_REFUSAL.match(reply.head):
        raise UpstreamError(f"its response failed: {reply.head[:600]!r}")
    if reply.refused and not reply.streamed:
        reply.head = without_room(reply.head)
