"""The ASGI middleware that gives each of a router's requests a journal, and adds our routes."""

from contextvars import ContextVar
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from kvferry.engines.vllm import patches
from kvferry.engines.vllm.frontend.adapters import AdapterRoute
from kvferry.engines.vllm.frontend.channel import JournalChannel
from kvferry.engines.vllm.frontend.journal import Outputs, RequestJournal
from kvferry.engines.vllm.frontend.store_routes import StoreRoutes
from kvferry.protocol import adapters, journal, responses

_HEADER = journal.HEADER.encode()
_MAX_LENGTH_DIGITS = 15

_current: ContextVar[RequestJournal | None] = ContextVar("journaled request", default=None)


class Middleware:
    """vLLM loads it by `--middleware`, which the plugin adds to an engine with our connector."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._generate: Any = None  # vLLM's own
        self._info = journal.ServerInfo(journal.VERSION)
        self._adapters = AdapterRoute()
        self._serve_http: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        if self._serve_http is None:
            self._serve_http = self._with_store(self._route, state := scope["app"].state)
            resolves = patches.resolves_adapters(state)
            self._info = msgspec.structs.replace(self._info, resolves_adapters=resolves)
        await self._serve_http(scope, receive, send)

    def _with_store(self, app: ASGIApp, state: Any) -> ASGIApp:
        if (serving := patches.response_server(state)) is None:
            return app
        servers = patches.count_api_servers(state.engine_client.vllm_config)
        # A router cannot choose among several processes behind one port.
        shares = servers == 1 and patches.can_share_responses(serving)
        self._info = journal.ServerInfo(journal.VERSION, True, servers, responses.VERSION * shares)
        return StoreRoutes(app, serving, state.engine_client) if shares else app

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        if _is_at(scope, journal.INFO_PATH):
            await JSONResponse(msgspec.to_builtins(self._info))(scope, receive, send)
        elif _is_at(scope, adapters.PATH):
            await (await self._adapters.answer(Request(scope, receive)))(scope, receive, send)
        elif (length := dict(scope["headers"]).get(_HEADER)) is None or _runs_tools(scope):
            await self._app(scope, receive, send)
        elif length.isdigit() and len(length) <= _MAX_LENGTH_DIGITS:
            await self._serve(scope, JournalChannel(receive, send, int(length)))
        else:
            error = {"message": f"{journal.HEADER} must be the length of the JSON body."}
            await JSONResponse({"error": error}, 400)(scope, receive, send)

    async def _serve(self, scope: Scope, channel: JournalChannel) -> None:
        engine = scope["app"].state.engine_client
        if self._generate is None:
            self._generate = self._intercept(engine)
        token = _current.set(RequestJournal(channel, self._generate, engine.vllm_config))
        try:
            await self._app(scope, channel.receive, channel.send)
        finally:
            _current.reset(token)
            channel.close()

    @staticmethod
    def _intercept(engine: Any) -> Any:
        """All four APIs call `generate`, and none of them passes it the HTTP request."""
        generate = engine.generate

        def generate_with_journal(*args: Any, **options: Any) -> Outputs:
            request = _current.get()
            return (generate if request is None else request.generate)(*args, **options)

        patches.restore_output_in_detokenizers(engine)
        engine.generate = generate_with_journal
        return generate


def _is_at(scope: Scope, path: str) -> bool:
    return scope["path"] in (path, scope.get("root_path", "") + path)


def _runs_tools(scope: Scope) -> bool:
    """A response for which vLLM itself calls tools is never replayed: they would run again."""
    return scope["path"].endswith("/responses") and bool(scope["app"].state.args.tool_server)
