"""One request's way through the fleet.

An attempt is a prefill leg, if a handoff can serve the request, and then a leg that answers. Until
the client has been sent a byte, a failed attempt is followed by a new one with a new handoff. An
offer is cancelled unless the leg that was given its ticket ran to its end.

Only the client's own body can be refused. When an engine refuses one that we changed, the request
runs again without a handoff: the refusal then reads as one engine's would, and quotes no ticket.
"""

import time
from contextlib import suppress

from aiohttp import web

from kvferry.protocol.ids import new_id
from kvferry.router.bodies import Body, Offered
from kvferry.router.choice import prefix_keys
from kvferry.router.errors import ApiError, LegDropped, LegFailed
from kvferry.router.fleet import Fleet
from kvferry.router.legs import Call, Reply, open_leg
from kvferry.router.pool import Engine, Role
from kvferry.router.sight import Record

MAX_ATTEMPTS = 4
MAX_PREFILL_TRIES = 3

_TOKENS_PER_UNIT = 256  # A prefill of this many tokens counts as much work as one more request.
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def no_engine() -> ApiError:
    return ApiError(503, "no_engine", "No engine is ready. Try again shortly.")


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
        if isinstance(body, Body):
            record.model = body.model
            self._model = body.model or fleet.pool.default_model
            self._keys = prefix_keys(body.prompt, body.cache_scope)
        self._refused = False
        self._dropped: set[Engine] = set()
        self._avoided: set[Engine] = set()
        self._open_ticket: str | None = None
        self._stream: web.StreamResponse | None = None

    async def run(self) -> web.StreamResponse:
        attempts = 0
        while attempts < MAX_ATTEMPTS and self._candidates():
            try:
                return await self._attempt()
            except _AskAgain:
                pass
            except LegFailed:
                attempts += 1
            finally:
                self._cancel_offer()
            if self._stream is not None:
                return await self._end_with_error(self._stream)
        if not self._fleet.pool.ready(self._model):
            raise no_engine()
        raise ApiError(502, "engine_failed", "Every engine that was tried failed on this request.")

    def _candidates(self, role: Role | None = None) -> list[Engine]:
        ready = self._fleet.pool.ready(self._model)
        return [e for e in ready if role in (None, e.role) and e not in self._avoided]

    def _pick(self, role: Role, cost: float = 1) -> Engine | None:
        if not (engines := self._candidates(role)):
            return None
        trusted = [engine for engine in engines if not engine.shunned] or engines
        return self._fleet.policies[role].choose(trusted, self._keys, cost)

    async def _attempt(self) -> web.StreamResponse:
        body, record, offered = self._body, self._record, None
        record.handoff = record.prefill = None
        if isinstance(body, Body) and self._call.dialect.for_prefill:
            record.skipped = self._reason_to_skip(body)
            offered = None if record.skipped else await self._prefill(body)
        # Chosen only now, by the load as it is after the prefill.
        if (engine := self._pick("decode")) is None:
            self._cancel_offer()
            engine, offered = self._pick("prefill"), None
        if engine is None:
            raise LegFailed("no engine is left")
        if offered is None:
            record.handoff = None
        try:
            return await self._answer(engine, offered)
        except LegFailed as failure:
            self._note(engine, failure)
            raise

    def _reason_to_skip(self, body: Body) -> str | None:
        if self._refused:
            return "refused"
        if body.needs_one_engine:
            return "needs_one_engine"
        if body.tokens < self._fleet.settings.min_handoff_tokens:
            return "short_prompt"
        return None if self._candidates("decode") else "no_decode"

    async def _prefill(self, body: Body) -> Offered | None:
        """Have the prompt's cache offered. With None, the answering engine computes it itself."""
        record, cost = self._record, 1 + body.tokens / _TOKENS_PER_UNIT
        for _ in range(MAX_PREFILL_TRIES):
            if (engine := self._pick("prefill", cost)) is None:
                break
            began_s, handoff = time.monotonic(), new_id()
            sent = body.for_prefill(handoff)
            try:
                async with open_leg(
                    self._fleet.connections, engine, self._call, sent, cost
                ) as reply:
                    self._check_not_refused(reply)
                    offered = Offered.from_reply(reply.head)
            except LegFailed as failure:
                self._note(engine, failure)
                continue
            record.prefill, record.prefill_s = engine.url, time.monotonic() - began_s
            if offered is None:
                record.skipped = "no_ticket"
            else:
                record.handoff, self._open_ticket = handoff, offered.ticket
            return offered
        record.skipped = "no_prefill"
        return None

    async def _answer(self, engine: Engine, offered: Offered | None) -> web.StreamResponse:
        body, record, began_s = self._body, self._record, time.monotonic()
        sent = body.for_decode(offered) if isinstance(body, Body) else body or None
        record.decode = engine.url
        async with open_leg(self._fleet.connections, engine, self._call, sent, 1) as reply:
            if offered is not None:
                self._check_not_refused(reply)
                reply.correct_usage(offered.usage)
            if self._searches and reply.status == 404 and len(self._candidates()) > 1:
                self._avoided.add(engine)
                raise _AskAgain
            record.status = reply.status
            if reply.streamed:
                now_s = time.monotonic()
                record.decode_s, record.first_token_s = now_s - began_s, now_s - record.began_s
                return await self._relay(reply)
            self._open_ticket = None
            return web.Response(status=reply.status, body=reply.head, headers=reply.headers)

    def _check_not_refused(self, reply: Reply) -> None:
        if reply.refused:
            self._refused = True
            raise _AskAgain

    async def _relay(self, reply: Reply) -> web.StreamResponse:
        stream = self._stream = web.StreamResponse(headers=reply.headers | _STREAM_HEADERS)
        dialect, data = self._call.dialect, reply.head
        self._record.error = "client_gone"  # Until the end has been written.
        # Reading from the engine raises only LegFailed, so this is the client hanging up.
        with suppress(ConnectionError):
            await stream.prepare(self._request)
            if stream.headers.get("Transfer-Encoding") == "chunked":
                reply.short_cut(self._write_at_once)
            while True:
                if self._open_ticket is not None and dialect.has_error(data):
                    self._cancel_offer()
                if not data or dialect.ends_stream(data):
                    break
                await stream.write(data)
                data = await reply.read_events()
            self._open_ticket = self._record.error = None
            await stream.write_eof(data)
            await reply.read_end()
        return stream

    def _write_at_once(self, data: bytes) -> bool:
        """Spares each event a task switch. A client that lags gets the slow way, which waits."""
        transport = self._request.transport
        if transport is None or transport.is_closing() or transport.get_write_buffer_size():
            return False
        transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    async def _end_with_error(self, stream: web.StreamResponse) -> web.StreamResponse:
        error = ApiError(502, "stream_cut", "The answer was cut off by a server fault or stop.")
        self._record.error = error.code
        with suppress(ConnectionError):
            await stream.write_eof(self._call.dialect.error_events(error))
        return stream

    def _note(self, engine: Engine, failure: LegFailed) -> None:
        engine.count_failure(str(failure))
        self._record.retries += self._stream is None
        # One dropped connection says little about an engine, so it may have a second try.
        if isinstance(failure, LegDropped) and engine not in self._dropped:
            self._dropped.add(engine)
        else:
            self._avoided.add(engine)

    def _cancel_offer(self) -> None:
        if self._open_ticket is not None:
            self._fleet.cancel(self._open_ticket)
            self._open_ticket = None


class _AskAgain(Exception):
    """An engine refused a body that the router had changed, or lacks what another may have."""
