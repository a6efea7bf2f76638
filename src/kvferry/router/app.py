"""The routes. Nothing that is not listed here reaches an engine."""

import asyncio
import dataclasses
import logging
from collections.abc import AsyncIterator, Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from kvferry.router.bodies import Body
from kvferry.router.dispatch import Dispatch, Fleet, no_engine
from kvferry.router.errors import ApiError
from kvferry.router.health import Probing, watch
from kvferry.router.legs import open_session
from kvferry.router.pool import Pool

MAX_BODY_BYTES = 64 << 20
_BODY_TIMEOUT_S = 120.0
_CHAT_PATH = "/v1/chat/completions"

logger = logging.getLogger(__name__)


class Router:
    """`cancel` is given the ticket of each handoff that will not be pulled. It must not block."""

    def __init__(
        self,
        pool: Pool,
        cancel: Callable[[str], None],
        *,
        max_body_bytes: int = MAX_BODY_BYTES,
        probing: Probing | None = None,
    ) -> None:
        self.pool = pool
        self.accepting = True  # While false, all routes but /status answer 503.
        self._cancel = cancel
        self._probing = probing or Probing()
        self.app = web.Application(client_max_size=max_body_bytes, middlewares=[_shape_errors])
        self.app.cleanup_ctx.append(self._connect)
        self.app.add_routes(
            [
                web.post("/v1/completions", self._generate),
                web.post(_CHAT_PATH, self._generate),
                web.get("/v1/models", self._models, allow_head=False),
                web.get("/health", self._health),
                web.get("/status", self._status),
            ]
        )

    async def _connect(self, _: web.Application) -> AsyncIterator[None]:
        async with open_session() as session:
            self._fleet = Fleet(self.pool, session, self._cancel)
            probes = [
                asyncio.create_task(watch(engine, session, self._probing))
                for engine in self.pool.engines
            ]
            yield
            for probe in probes:
                probe.cancel()
            await asyncio.gather(*probes, return_exceptions=True)

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        body = Body(await _read_body(request), chat=request.path == _CHAT_PATH)
        self._check_accepting()
        return await Dispatch(self._fleet, request, body).run()

    async def _models(self, request: web.Request) -> web.StreamResponse:
        self._check_accepting()
        return await Dispatch(self._fleet, request, None).run()

    async def _health(self, _: web.Request) -> web.Response:
        self._check_accepting()
        if not self.pool.ready():
            raise no_engine()
        return web.json_response({"status": "ok"})

    async def _status(self, _: web.Request) -> web.Response:
        engines = [engine.status() for engine in self.pool.engines]
        return web.json_response({"engines": engines} | dataclasses.asdict(self._fleet.totals))

    def _check_accepting(self) -> None:
        if not self.accepting:
            raise ApiError(503, "starting", "The engines are starting. Try again shortly.")


async def _read_body(request: web.Request) -> bytes:
    limit_bytes = request.client_max_size
    try:
        if (request.content_length or 0) <= limit_bytes:
            async with asyncio.timeout(_BODY_TIMEOUT_S):
                return await request.read()
    except web.HTTPRequestEntityTooLarge:
        pass
    except TimeoutError:
        raise ApiError(408, "body_timeout", "The request body did not arrive in time.") from None
    except (web.RequestPayloadError, ConnectionError):
        raise ApiError(400, "invalid_body", "The request body could not be read.") from None
    raise ApiError(413, "body_too_large", f"The request body is over {limit_bytes} bytes.")


@web.middleware
async def _shape_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        return error.response()
    except web.HTTPClientError as error:
        code = error.reason.lower().replace(" ", "_")
        message = f"{error.reason}: {request.method} {request.rel_url.raw_path}"
        response = ApiError(error.status, code, message).response()
        if "Allow" in error.headers:
            response.headers["Allow"] = error.headers["Allow"]
        return response
    except Exception:
        if request.writer.output_size:
            raise  # Too late for a status: aiohttp logs it and breaks the connection.
        logger.exception("the router failed on %s", request.path)
        return ApiError(500, "internal_error", "The router failed on this request.").response()
