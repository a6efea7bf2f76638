"""The real page beside a /status and a history that say whatever a test wants."""

import time

from aiohttp import web

from kvferry.router import listen, local_url
from kvferry.router.telemetry import page

REUSE = {
    "prefill_tokens": {"local": 6000, "computed": 2500, "fetched": 1500},
    "predicted_tokens": 7000,
    "fetches": {"ok": 12, "miss": 4, "busy": 3, "timeout": 1, "checksum": 0},
}


def engine(role, number=0, **fields):
    return {
        "url": f"http://{role}-{number}.test:8100",
        "role": role,
        "state": "ready",
        "models": ["tiny"],
        "outstanding": 2,
        "requests": 41,
        "failures": 0,
        "held_blocks": 7,
        "cache_usage": 0.12,
    } | fields


def interval(end_s, seconds=5, **fields):
    counts = dict.fromkeys(["in_flight", "queued", "engines_down", "requests", "errors"], 0)
    tokens = dict.fromkeys(["prompt_tokens", "cached_tokens", "output_tokens"], 0)
    latencies = dict.fromkeys(["ttft_ms", "itl_ms", "queue_wait_ms"])
    return {"end_s": end_s, "seconds": seconds} | counts | tokens | latencies | fields


def percentiles(p50, p90, p99):
    return {"count": 100, "p50": p50, "p90": p90, "p99": p99}


BUSY_MINUTE = interval(
    3000,
    60,
    in_flight=40,
    queued=9,
    requests=750,
    errors=6,
    prompt_tokens=120_000,
    cached_tokens=90_000,
    output_tokens=30_000,
    ttft_ms=percentiles(80.5, 240, 12_300),
    itl_ms=percentiles(11, 14.5, 60),
    queue_wait_ms=percentiles(0, 0, 950),
)


class ScriptedRouter:
    """It serves under a prefix, as behind a proxy, so an absolute URL in the page would fail."""

    def __init__(self):
        self.key = None
        self.instead = None  # A handler that answers /status in our place.
        self.status = {
            "state": "serving",
            "in_flight": 3,
            "queued": 0,
            "requests": 41,
            "handoffs": 39,
            "retries": 0,
            "resumes": 2,
            "moves": 4,
            "errors": 0,
            "engines": [engine("prefill"), engine("decode", held_blocks=None, cache_usage=None)],
            "first_token_ms": {"prefill": 60.1, "handoff": 4.2, "decode": 30.5},
            "pulls": {"ok": 38, "checksum": 1, "unneeded": 2},
            "faults": [{"age_s": 3.2, "engine": None, "text": "it closed the connection"}],
        }
        self.history = {"step_s": 5, "last_minute": interval(0, 0), "intervals": []}  # Or None.
        self.history_requests = 0
        self._port = 0

    async def start(self):
        routes = web.Application()
        routes.add_routes([*page.routes(), web.get("/status", self._status)])
        routes.add_routes([web.get("/status/history", self._history)])
        app = web.Application()
        app.add_subapp("/fleet", routes)
        listener = listen("127.0.0.1", self._port)
        self._port = listener.getsockname()[1]
        self.url = f"{local_url(listener)}/fleet/"
        self._started_s = time.monotonic()
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.SockSite(self._runner, listener).start()

    async def stop(self):
        if self._runner.sites:
            await self._runner.cleanup()

    async def _status(self, request):
        return await self._answer(request, self.status)

    async def _history(self, request):
        self.history_requests += 1
        if self.history is None:
            raise web.HTTPNotFound
        since_s = self._uptime_s() - int(request.query["seconds"])
        intervals = [one for one in self.history["intervals"] if one["end_s"] > since_s]
        return await self._answer(request, self.history | {"intervals": intervals})

    async def _answer(self, request, fields):
        if self.instead:
            return await self.instead(request)
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({}, status=401)
        return web.json_response({"uptime_s": self._uptime_s()} | fields)

    def _uptime_s(self):
        return self.status.get("uptime_s", time.monotonic() - self._started_s)
