"""Requests that generate nothing, such as /tokenize and /v1/models. Any kind of engine serves."""

import asyncio
import time
from dataclasses import replace

import msgspec
from aiohttp import web

from kvferry.router.api.body import Body, Payload, means_true
from kvferry.router.api.errors import (
    EngineBusy,
    RouterExhausted,
    UpstreamError,
    model_not_found,
    no_engine,
)
from kvferry.router.backends.base import Backend
from kvferry.router.backends.sglang.backend import SGLANG
from kvferry.router.backends.sglang.bodies import without_routing
from kvferry.router.backends.sglang.models import check_model, listed_name
from kvferry.router.backends.sglang.request_ids import SglangReply, hide_id_suffix, with_id_suffix
from kvferry.router.backends.vllm.response_store import FoundResponse, find_response
from kvferry.router.fleet import Fleet
from kvferry.router.health.engine import ROLES, Engine
from kvferry.router.request.loop import AttemptRunner, run_attempts
from kvferry.router.request.state import ClientRequest, RequestState
from kvferry.router.scheduling.scheduler import Plan, Query
from kvferry.router.upstream.reply import UpstreamReply, UpstreamRequest


class PassthroughBackend(Backend):
    """Forwards a request to one engine."""

    def accepts(self, request: ClientRequest) -> bool:
        return True

    async def serve(self, request: ClientRequest) -> web.StreamResponse:
        is_parsed = request.opaque is None
        pool = self.fleet.pool
        model = (request.body.model or pool.default_model()) if is_parsed else None
        if model not in pool.models and pool.ready(kind=SGLANG.name):
            check_model(pool, model := listed_name(pool, model))
        request.settle_priority(pool.ready(model))
        state = RequestState(self.fleet, request, Query(model, None, ROLES, "never"))
        http, stored = request.http, None
        streams = means_true(b'"%b"' % http.query.get("stream", "").encode(errors="replace"))
        # Only the engine that ran a background response has its events.
        if http.method == "GET" and "id" in http.match_info and not streams:
            stored = await find_response(self.fleet, http.match_info["id"])
        return await run_attempts(_PassthroughRunner(state, request.opaque, stored))


class _PassthroughRunner(AttemptRunner):
    def __init__(
        self, request: RequestState, opaque: Payload | None, stored: FoundResponse | None
    ) -> None:
        super().__init__(request)
        self._opaque, self._stored = opaque, stored

    async def run(self, plan: Plan, body: Body) -> web.StreamResponse:
        request, began_s = self.request, time.monotonic()
        request.record.decode = plan.decode.url
        upstream, suffix = request.upstream, ""
        if plan.decode.kind == SGLANG.name:
            headers = without_routing(upstream.headers)
            upstream = replace(upstream, headers=headers, new_reply=SglangReply)
            body, suffix = with_id_suffix(body)
        sent = body.encoded({}) if self._opaque is None else self._opaque
        if self._stored is not None:
            upstream, sent = self._stored.lend(plan.decode, upstream, sent)
        async with request.send(plan.decode, sent, upstream=upstream) as reply:
            hide_id_suffix(reply, suffix)
            request.try_elsewhere_if_model_not_found(plan.decode, reply)
            if self._opaque is not None or body.follows_a_response:
                request.try_elsewhere_if_not_found(plan.decode, reply)
            if reply.streamed:
                request.record.decode_s = time.monotonic() - began_s
            return await request.respond(plan.decode, reply)


class _Listing(msgspec.Struct):
    data: list[dict[str, object]]
    object: str = "list"


async def list_models(fleet: Fleet, request: UpstreamRequest, only: str | None) -> web.Response:
    """Merges the engines' /v1/models. It asks afresh, since they may check the client's key."""
    request = request if only is None else replace(request, path="/v1/models")
    alike: dict[frozenset[str], list[Engine]] = {}
    for engine in fleet.pool.ready():
        alike.setdefault(frozenset(engine.models), []).append(engine)
    answers = await asyncio.gather(*(_ask_any(fleet, request, one) for one in alike.values()))
    if not (replies := [reply for reply in answers if reply is not None]):
        raise no_engine()
    if not (listings := [reply.head for reply in replies if not reply.refused]):
        return replies[0].to_response()
    cards = [card for one in listings for card in msgspec.json.decode(one, type=_Listing).data]
    by_name = {str(card.get("id")): card for card in cards}
    if only is not None and only not in by_name:
        raise model_not_found(only)
    merged = _Listing(list(by_name.values())) if only is None else by_name[only]
    return web.Response(body=msgspec.json.encode(merged), content_type="application/json")


async def _ask_any(
    fleet: Fleet, request: UpstreamRequest, engines: list[Engine]
) -> UpstreamReply | None:
    for engine in engines:
        try:
            async with fleet.send(engine, request, b"", 0) as reply:
                return reply
        except (EngineBusy, RouterExhausted):
            continue
        except UpstreamError as error:
            engine.count_failure(str(error))
    return None
