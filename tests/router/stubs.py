"""Engines on real sockets that misbehave on order, and a router in front of them."""

import asyncio
import json
from collections import deque
from contextlib import AsyncExitStack

import aiohttp
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from kvferry.protocol.journal import INFO_PATH
from kvferry.router import Engine, Pool, Probing, Router, Settings, listen, local_url, serving

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
DONE = b"data: [DONE]\n\n"
ROLE = b'data: {"choices":[{"delta":{"role":"assistant","content":""},"finish_reason":null}]}\n\n'
TOKEN = b'data: {"choices":[{"delta":{"content":"hi"},"finish_reason":null}]}\n\n'
ABORT = b'data: {"choices":[{"delta":{"content":""},"finish_reason":"abort"}]}\n\n'
FINISH = b'data: {"choices":[{"delta":{},"finish_reason":"length"}]}\n\n'
END = FINISH + DONE
# What makes an unstreamed reply a whole answer, in each of the APIs.
WHOLE = {
    "choices": [{"text": "hi", "finish_reason": "length"}],
    "status": "completed",
    "stop_reason": "max_tokens",
}
QUICK_PROBES = Probing(ready_interval_s=0.02, down_interval_s=0.02, reading_interval_s=0.02)


async def until(condition, timeout_s=20):
    async with asyncio.timeout(timeout_s):
        while not condition():
            await asyncio.sleep(0.005)


def answer(status, body):
    async def act(_):
        return web.json_response(body, status=status)

    return act


def stream(*steps):
    """Each step is bytes to write, or an act such as `drop` or `hang`."""

    async def act(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for step in steps:
            await (response.write(step) if isinstance(step, bytes) else step(request))
        return response

    return act


def wait_for(event):
    return lambda _: event.wait()


async def drop(request):
    request.transport.close()
    await hang(request)


async def hang(_):
    await asyncio.Event().wait()


class Stub:
    """Plays its script, one act for each request, and then behaves as vLLM does."""

    def __init__(self, host):
        self.script = deque()
        self.health = answer(200, {})
        self.fault_routes = answer(404, {})
        self.info = answer(200, {})  # As an engine that keeps no journal and stores no responses.
        self.models = ["stub"]
        self.metrics = ""
        self.raw_bodies = []
        self.headers = []
        self.tickets = []
        self.active = 0
        self._listener = listen(host, 0)
        self.address = self._listener.getsockname()[:2]
        self.url = local_url(self._listener)

    @property
    def bodies(self):
        return [json.loads(raw) for raw in self.raw_bodies]

    async def start(self):
        app = web.Application(client_max_size=1 << 30)
        app.router.add_get("/health", self._probe)
        app.router.add_get(INFO_PATH, self._show_info)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_get("/metrics", self._show_metrics)
        app.router.add_route("*", "/{version:(v1/)?}fault_tolerance/{verb}", self._fault_route)
        app.router.add_route("*", "/{path:.*}", self._generate)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.SockSite(self._runner, self._listener, backlog=1024).start()

    async def stop(self):
        if self._runner.sites:
            await self._runner.cleanup()

    async def restart(self):
        self._listener = listen(*self.address)
        await self.start()

    async def _probe(self, request):
        return await self.health(request)

    async def _show_info(self, request):
        return await self.info(request)

    async def _list_models(self, _):
        return web.json_response({"data": [{"id": model} for model in self.models]})

    async def _show_metrics(self, _):
        return web.Response(text=self.metrics)

    async def _fault_route(self, request):
        return await self.fault_routes(request)

    async def _generate(self, request):
        self.raw_bodies.append(await request.read())
        self.headers.append(request.headers)
        self.active += 1
        try:
            return await (self.script.popleft() if self.script else self.behave)(request)
        finally:
            self.active -= 1

    async def behave(self, request):
        body = json.loads(await request.read())
        if body.get("stream"):
            return await stream(ROLE, TOKEN, END)(request)
        reply = WHOLE | {"kv_transfer_params": None}
        if handoff := body.get("kv_transfer_params", {}).get("handoff"):
            self.tickets.append(f"ticket-{handoff}")
            reply["kv_transfer_params"] = {"do_remote_prefill": True, "ticket": self.tickets[-1]}
        return web.json_response(reply)


class Rig(AsyncExitStack):
    async def start(
        self, prefill=1, decode=1, host="127.0.0.1", grace_s=0, probing=None, **settings
    ):
        self.prefills = [await self.add_stub(host) for _ in range(prefill)]
        self.decodes = [await self.add_stub(host) for _ in range(decode)]
        self.prefill, self.decode = self.prefills[0], self.decodes[0]
        self.pool = Pool(
            [Engine(stub.url, "prefill") for stub in self.prefills]
            + [Engine(stub.url, "decode") for stub in self.decodes]
        )
        self.cancelled = []
        self.router = Router(
            self.pool, self.cancelled.append, Settings(**settings), probing=probing
        )
        listener = self.listener = self.enter_context(listen(host, 0))
        self.url = local_url(listener)
        self.server = await self.enter_async_context(AsyncExitStack())
        await self.server.enter_async_context(self.serving(listener, grace_s))
        session = aiohttp.ClientSession(self.url, connector=aiohttp.TCPConnector(limit=0))
        self.http = await self.enter_async_context(session)
        await until(lambda: len(self.pool.ready()) == prefill + decode)

    def serving(self, listener, grace_s):
        return serving(self.router, listener, grace_s)

    def new_stub(self, host):
        return Stub(host)

    async def add_stub(self, host="127.0.0.1"):
        stub = self.new_stub(host)
        await stub.start()
        self.push_async_callback(stub.stop)
        return stub

    async def ask(self, path=COMPLETIONS, headers=None, **fields):
        """Return the status and the whole body."""
        async with self.http.post(path, json={"prompt": "a"} | fields, headers=headers) as response:
            return response.status, await response.read()

    async def metrics(self):
        """Each sample's value, by its name without the prefix and its labels' values."""
        async with self.http.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return {
            (sample.name.removeprefix("kvferry_router_"), *sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
        }

    async def get(self, path):
        async with self.http.get(path) as response:
            return response.status, await response.json()
