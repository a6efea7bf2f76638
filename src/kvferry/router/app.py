"""The router's web application, which admits and parses each request and gives it to a backend."""

import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import msgspec
import prometheus_client
from aiohttp import web

from kvferry.router import admin, guards, limits
from kvferry.router.api import routes
from kvferry.router.api.body import Body, Payload
from kvferry.router.api.endpoints import Api
from kvferry.router.api.error_handler import error_handler
from kvferry.router.api.errors import ApiError, internal_error, no_engine
from kvferry.router.backends.base import EngineBackend
from kvferry.router.backends.passthrough import list_models
from kvferry.router.backends.registry import backend_classes
from kvferry.router.fleet import Fleet, Source
from kvferry.router.health.probing import Probing
from kvferry.router.request.relay import KeepAlive
from kvferry.router.request.state import ClientRequest
from kvferry.router.scheduling.pool import Pool
from kvferry.router.settings import Settings
from kvferry.router.telemetry import page
from kvferry.router.telemetry.request_log import RequestRecord
from kvferry.router.telemetry.tracing import Span, new_tracer
from kvferry.router.tenants import Tenant

_JSON = "application/json"

OwnRoute = Literal["health", "status", "history", "metrics", "control", "adapters"]


class _Call(NamedTuple):
    """A client's request that has passed the guards."""

    http: web.Request
    record: RequestRecord
    tenant: Tenant
    slot: limits.Slot
    span: Span


_ClientHandler = Callable[[_Call], Awaitable[web.StreamResponse]]


class Router:
    """An aiohttp application, `app`, that serves the OpenAI and Anthropic APIs from `pool`.

    `cancel` is given the ticket of each handoff that will not be pulled. It must not block.
    """

    def __init__(
        self,
        pool: Pool,
        cancel: Callable[[str], None],
        settings: Settings | None = None,
        *,
        sources: Sequence[Source] = (),
        probing: Probing | None = None,
    ) -> None:
        self.pool = pool
        self.accepting = True  # While false, requests get 503.
        self._settings = settings or Settings()
        self._tracer = new_tracer(self._settings.otlp_traces_endpoint)
        self._fleet = self._new_fleet(pool, cancel, self._settings, probing or Probing())
        self._telemetry, self._sources = self._fleet.telemetry, sources
        self._backends = [backend(self._fleet) for backend in backend_classes()]
        self._engine_backends = [one for one in self._backends if isinstance(one, EngineBackend)]
        self.keys = guards.ApiKeys(self._settings.api_key, self._settings.tenants)
        self.gate = limits.Gate(self._fleet, self._check_accepting)
        pool.awaits_generating_engines = any(getattr(s, "role", "") != "capture" for s in sources)
        self._draining = False
        self._orders = guards.RecentOrders()
        limit_bytes = self._settings.max_body_bytes
        own = self._own_routes()
        cors = guards.Cors(self._settings, {one.path for one in own} - {"/health"})
        self.app = web.Application(
            client_max_size=limit_bytes, middlewares=[error_handler(cors.preflight)]
        )
        self.app.cleanup_ctx.append(self._run_with_app)
        self.app.add_routes([*self._client_routes(), *own, *page.routes()])
        if self._settings.allowed_origins:
            self.app.on_response_prepare.append(cors.add_headers)

    async def drain(self) -> None:
        """Refuse new requests, fail /health, and return when the last request has ended."""
        self._draining = True
        if self._telemetry.in_flight:
            self.gate.emptied.clear()
            await self.gate.emptied.wait()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Monitor and discover engines during the block. Serving `app` does this too."""
        async with self._fleet.running(self._sources, self._engine_backends):
            with ExitStack() as started:
                for backend in self._backends:
                    started.callback(backend.close)
                    backend.start()
                yield

    async def answer(
        self, route: OwnRoute, body: bytes = b"", signed_s: float | None = None
    ) -> bytes:
        """The reply on one of the router's own routes, to a caller who has passed the guards."""
        if route in ("control", "adapters"):
            self._orders.admit(body, signed_s)
        if route == "metrics":
            return self._telemetry.metrics()
        if route == "history":
            return msgspec.json.encode(self._telemetry.history.reply(body))
        if route == "status":
            state = "draining" if self._draining else "serving" if self.accepting else "starting"
            fields = msgspec.to_builtins(self._telemetry.status(state))
        elif route == "control":
            fields = {"engines": await admin.control(self.pool, self._fleet.monitors, body)}
        elif route == "adapters":
            fields = await admin.control_adapters(self._fleet.monitors, body)
        else:
            self._check_health()
            fields = {"status": "ok"}
        return json.dumps(fields).encode()

    def _new_fleet(
        self, pool: Pool, cancel: Callable[[str], None], settings: Settings, probing: Probing
    ) -> Fleet:
        return Fleet(pool, cancel, settings, probing)

    def _new_slot(self, record: RequestRecord) -> limits.Slot:
        return limits.GateSlot(self.gate)

    def _new_hold(self) -> limits.Hold:
        return limits.BodyHold(self.gate.bodies)

    def _client_routes(self) -> list[web.RouteDef]:
        takes_json = {path: partial(self._json, api) for path, api in routes.WITH_JSON.items()}
        work: dict[tuple[str, str], _ClientHandler] = {
            ("GET", "/v1/models"): self._models,
            ("GET", "/v1/models/{model:.+}"): self._models,
            **{("POST", path): one for path, one in takes_json.items()},
            **{("PUT", path): takes_json[path] for path in routes.ALSO_BY_PUT},
            **dict.fromkeys(routes.OPAQUE, self._opaque),
        }
        get_only = {"allow_head": False}  # As on an engine.
        return [
            web.route(
                method, path, partial(self._serve, one), **get_only if method == "GET" else {}
            )
            for (method, path), one in work.items()
        ]

    def _own_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/status", self._status),
            web.get("/status/history", self._history),
            web.get("/metrics", self._metrics),
            web.post(admin.PATH, partial(self._control, "control")),
            web.post(admin.ADAPTERS_PATH, partial(self._control, "adapters")),
        ]

    async def _run_with_app(self, _: web.Application) -> AsyncIterator[None]:
        async with self._tracer.running(), self.running():
            yield

    async def _serve(self, work: _ClientHandler, request: web.Request) -> web.StreamResponse:
        """What every client's request passes: the guards, the count and the log."""
        header, resource = request.headers.get, request.match_info.route.resource
        route = resource.canonical if resource else ""
        record = RequestRecord(
            route, time.monotonic(), header("X-Request-Id"), header("traceparent")
        )
        slot, span = self._new_slot(record), self._tracer.begin(request, record)
        try:
            tenant = self.keys.identify(request)
            record.tenant = tenant.name if self._settings.tenants else None
            await slot.admit(tenant, limits.expected_bytes(request))
            response = await work(_Call(request, record, tenant, slot, span))
            record.status = response.status
            return response
        except Exception as error:
            known = error if isinstance(error, ApiError) else internal_error()
            record.status, record.error = known.status, known.code
            raise
        finally:
            slot.leave(record)
            span.end_request(record)

    def _check_accepting(self) -> None:
        if self._draining:
            raise ApiError(503, "draining", "This router is stopping. Try again shortly.")
        if not self.accepting:
            raise ApiError(503, "starting", "The engines are starting. Try again shortly.")

    async def _json(self, api: Api, call: _Call) -> web.StreamResponse:
        guards.check_content_type(call.http)
        body = await Body.parse(await limits.read_body(call.http, call.slot), api)
        call.record.model = body.model
        return await self._dispatch(call, body, _JSON, None)

    async def _opaque(self, call: _Call) -> web.StreamResponse:
        data = memoryview(await limits.read_body(call.http, call.slot))
        empty = Body(b"{}", routes.PLAIN)
        content_type = call.http.headers.get("Content-Type", _JSON)
        return await self._dispatch(call, empty, content_type, [data])

    def _dispatch(
        self, call: _Call, body: Body, content_type: str, opaque: Payload | None
    ) -> Awaitable[web.StreamResponse]:
        upstream = self._fleet.upstream_request(call.http, body.api, content_type)
        if upstream.method == "PUT":  # The router's own questions to engines share the method.
            upstream = replace(upstream, method="POST")
        request = ClientRequest(call.http, upstream, body, call.record, call.tenant, opaque)
        request.span = call.span
        backend = next(one for one in self._backends if one.accepts(request))
        interval_s = self._settings.sse_keep_alive_interval_s
        if not (interval_s and body.api.can_stream and body.streams):
            return backend.serve(request)
        request.keep_alive = KeepAlive(call.http, interval_s)
        return request.keep_alive.during(backend.serve(request))

    async def _models(self, call: _Call) -> web.StreamResponse:
        upstream = call.span.parent_of(self._fleet.upstream_request(call.http, routes.PLAIN, _JSON))
        return await list_models(self._fleet, upstream, call.http.match_info.get("model"))

    def _check_health(self) -> None:
        self._check_accepting()
        captures = self.pool.only_captures and self.pool.ready()
        if not (captures or any(backend.can_serve(None) for backend in self._engine_backends)):
            raise no_engine()

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response(text=(await self.answer("health")).decode())

    async def _status(self, request: web.Request) -> web.Response:
        self.keys.check_operator(request)
        return web.json_response(text=(await self.answer("status")).decode())

    async def _history(self, request: web.Request) -> web.Response:
        self.keys.check_operator(request)
        seconds = request.query.get("seconds", "").encode(errors="replace")
        return web.json_response(text=(await self.answer("history", seconds)).decode())

    async def _metrics(self, request: web.Request) -> web.Response:
        self.keys.check_operator(request)
        headers = {"Content-Type": prometheus_client.CONTENT_TYPE_LATEST}
        return web.Response(body=await self.answer("metrics"), headers=headers)

    async def _control(self, route: OwnRoute, request: web.Request) -> web.Response:
        signed = guards.check_control(request, self._settings.secret)
        with closing(self._new_hold()) as hold:
            body = bytes(await limits.read_body(request, hold))
        guards.check_signed_body(signed, body)
        reply = await self.answer(route, body, signed.time_s if signed else None)
        return web.json_response(text=reply.decode())
