"""One request's way through the fleet.

An attempt is a prefill leg, if a handoff can serve the request, and then a leg that answers. Until
the client has been sent a byte, a failed attempt is followed by a new one with a new handoff. An
offer is cancelled unless the leg that was given its ticket ran to its end.

Only the client's own body can be refused. When an engine refuses one that we changed, the request
runs again without a handoff: the refusal then reads as one engine's would, and quotes no ticket.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web

from kvferry.protocol.ids import new_id
from kvferry.router import events
from kvferry.router.bodies import Body, Offered
from kvferry.router.errors import ApiError, LegDropped, LegFailed
from kvferry.router.legs import Call, Reply, open_leg
from kvferry.router.pool import Engine, Pool

MAX_ATTEMPTS = 4
MAX_PREFILL_TRIES = 3

_CLIENT_HEADERS = ("Authorization", "X-Request-Id", "traceparent", "tracestate")
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

logger = logging.getLogger(__name__)


@dataclass
class Totals:
    requests: int = 0
    handoffs: int = 0
    retries: int = 0
    errors: int = 0


@dataclass(frozen=True)
class Fleet:
    """What all requests share."""

    pool: Pool
    session: aiohttp.ClientSession
    cancel: Callable[[str], None]
    totals: Totals = field(default_factory=Totals)


def no_engine() -> ApiError:
    return ApiError(503, "no_engine", "No engine is ready. Try again shortly.")


class Dispatch:
    def __init__(self, fleet: Fleet, request: web.Request, body: Body | None) -> None:
        self._fleet = fleet
        self._request = request
        self._body = body
        headers = {key: request.headers[key] for key in _CLIENT_HEADERS if key in request.headers}
        headers["Content-Type"] = "application/json"
        self._call = Call(request.method, request.path, headers)
        self._hand_off = body is not None and not body.needs_one_engine
        self._dropped: set[Engine] = set()
        self._failed: set[Engine] = set()
        self._open_ticket: str | None = None
        self._stream: web.StreamResponse | None = None

    async def run(self) -> web.StreamResponse:
        self._fleet.totals.requests += 1
        attempts = 0
        while attempts < MAX_ATTEMPTS and self._fleet.pool.ready(avoid=self._failed):
            try:
                return await self._attempt()
            except _Refused:
                self._hand_off = False
            except LegFailed:
                attempts += 1
            finally:
                self._cancel_offer()
            if self._stream is not None:
                return await self._end_with_error(self._stream)
        self._fleet.totals.errors += 1
        if not self._fleet.pool.ready():
            raise no_engine()
        raise ApiError(502, "engine_failed", "Every engine that was tried failed on this request.")

    async def _attempt(self) -> web.StreamResponse:
        pool = self._fleet.pool
        offered = None
        if self._body is not None and self._hand_off and pool.ready("decode", self._failed):
            offered = await self._prefill(self._body)
        # Chosen only now, by the load as it is after the prefill.
        engine = pool.pick("decode", self._failed)
        if engine is None:
            self._cancel_offer()
            offered = None
            engine = pool.pick("prefill", self._failed)
        if engine is None:
            raise LegFailed("no engine is left")
        try:
            return await self._answer(engine, offered)
        except LegFailed as failure:
            self._note(engine, failure)
            raise

    async def _prefill(self, body: Body) -> Offered | None:
        """Have the prompt's cache offered. With None, the answering engine computes it itself."""
        for _ in range(MAX_PREFILL_TRIES):
            engine = self._fleet.pool.pick("prefill", self._failed)
            if engine is None:
                break
            sent = body.for_prefill(new_id())
            try:
                async with open_leg(self._fleet.session, engine, self._call, sent) as reply:
                    if reply.refused:
                        raise _Refused
                    offered = Offered.from_reply(reply.head)
                    self._open_ticket = offered.ticket if offered else None
                    return offered
            except LegFailed as failure:
                self._note(engine, failure)
        return None

    async def _answer(self, engine: Engine, offered: Offered | None) -> web.StreamResponse:
        sent = None if self._body is None else self._body.for_decode(offered)
        async with open_leg(self._fleet.session, engine, self._call, sent) as reply:
            if offered is not None:
                if reply.refused:
                    raise _Refused
                self._fleet.totals.handoffs += 1
            if reply.streamed:
                return await self._relay(reply)
            self._open_ticket = None
            return web.Response(status=reply.status, body=reply.head, headers=reply.headers)

    async def _relay(self, reply: Reply) -> web.StreamResponse:
        stream = self._stream = web.StreamResponse(headers=reply.headers | _STREAM_HEADERS)
        # Reading from the engine raises only LegFailed, so this is the client hanging up.
        with suppress(ConnectionError):
            await stream.prepare(self._request)
            data = reply.head
            while True:
                if events.has_error(data):
                    self._cancel_offer()
                if data.endswith(events.DONE):
                    break
                await stream.write(data)
                data = await reply.read_events()
            self._open_ticket = None
            await stream.write_eof(data)
            await reply.read_end()
        return stream

    async def _end_with_error(self, stream: web.StreamResponse) -> web.StreamResponse:
        self._fleet.totals.errors += 1
        error = ApiError(502, "stream_cut", "The answer was cut off by a server fault or stop.")
        with suppress(ConnectionError):
            await stream.write_eof(events.error_events(error))
        return stream

    def _note(self, engine: Engine, failure: LegFailed) -> None:
        logger.warning("%s failed a request: %s", engine, failure)
        engine.count_failure()
        self._fleet.totals.retries += self._stream is None
        # One dropped connection says little about an engine, so it may have a second try.
        if isinstance(failure, LegDropped) and engine not in self._dropped:
            self._dropped.add(engine)
        else:
            self._failed.add(engine)

    def _cancel_offer(self) -> None:
        if self._open_ticket is not None:
            self._fleet.cancel(self._open_ticket)
            self._open_ticket = None


class _Refused(Exception):
    """An engine refused a body that the router had changed."""
