"""A request for hidden states: one leg, whose reply tells the client where to pull them."""

from aiohttp import web

from kvferry.protocol.ids import new_id
from kvferry.router.attempts import Attempts
from kvferry.router.bodies import Body
from kvferry.router.choice import prefix_keys
from kvferry.router.dialects import Completions, Dialect
from kvferry.router.errors import ApiError, LegFailed, LegUnreachable
from kvferry.router.fleet import Fleet
from kvferry.router.legs import Call, open_leg
from kvferry.router.pool import Engine, Pool
from kvferry.router.sight import Record


def is_capture(pool: Pool, dialect: Dialect, body: Body) -> bool:
    """With only capture engines, all are: some trainers' clients can add no field of ours."""
    if not isinstance(dialect, Completions):
        return False
    return body.asks_for_capture or (
        bool(pool.engines) and all(engine.role == "capture" for engine in pool.engines)
    )


class Capture:
    def __init__(self, fleet: Fleet, call: Call, body: Body, record: Record) -> None:
        self._fleet, self._call, self._body, self._record = fleet, call, body, record
        self._attempts = Attempts(fleet.pool, fleet.settings, body.model, ("capture",))
        record.model = body.model

    async def run(self) -> web.Response:
        if self._body.streams:
            message = "A capture engine's reply cannot be streamed: it only names hidden states."
            raise ApiError(400, "capture_only", message)
        if not self._attempts.candidates():
            raise ApiError(503, "no_engine", "No capture engine is ready. Try again shortly.")
        while True:
            engine = self._pick()
            try:
                return await self._ask(engine)
            except LegFailed as failure:
                engine.count_failure(str(failure))
                self._record.retries += 1
                self._attempts.on_failure(engine, failure, was_prefill=False)
            await self._attempts.wait_for_next()

    def _pick(self) -> Engine:
        body, engines = self._body, self._attempts.candidates()
        trusted = [engine for engine in engines if not engine.shunned] or engines
        keys = prefix_keys(body.prompt, body.cache_scope)
        return self._fleet.policies["capture"].choose(trusted, keys, body.cost)

    async def _ask(self, engine: Engine) -> web.Response:
        fleet, body, handoff = self._fleet, self._body, new_id()
        self._record.capture, self._record.handoff = engine.url, handoff
        self._attempts.on_leg(engine)
        sent = body.for_capture(handoff)
        try:
            async with open_leg(fleet.connections, engine, self._call, sent, body.cost) as reply:
                if reply.refused:
                    self._record.handoff = None
                return web.Response(status=reply.status, body=reply.head, headers=reply.headers)
        except LegUnreachable:
            raise
        except BaseException:  # Also the client's hang-up.
            fleet.abandon(engine, handoff)
            raise
