"""Watches one engine: its health, which alone makes it ready, and its models and metrics."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import aiohttp
import msgspec

from kvferry.router.pool import Engine
from kvferry.router.readings import Reading

_MAX_REPLY_BYTES = 16 << 20

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Probing:
    ready_interval_s: float = 1.0
    down_interval_s: float = 0.25
    # Rendering its metrics takes an engine milliseconds, on the thread that writes its streams.
    reading_interval_s: float = 5.0
    timeout_s: float = 5.0
    # Long, because cutting the requests of an engine that is merely overloaded adds to the load.
    cut_after_s: float = 30.0


def open_session() -> aiohttp.ClientSession:
    # Connections are kept for less than the 5 s after which uvicorn closes an idle one.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class Watch:
    def __init__(
        self,
        engine: Engine,
        session: aiohttp.ClientSession,
        headers: Mapping[str, str],
        probing: Probing,
        on_pulls: Callable[[Engine, Reading], None],
    ) -> None:
        self._engine, self._session, self._headers = engine, session, headers
        self._probing, self._on_pulls = probing, on_pulls
        self._reading: Reading | None = None
        self._read_at_s = -math.inf

    async def run(self) -> None:
        """Until the engine is unlisted and idle. Requests do not wait for ever on a silent one."""
        engine, probing, heard_at_s = self._engine, self._probing, time.monotonic()
        while engine.listed or engine.outstanding:
            # Noted first, so that the metrics are from after the last request's offer was made.
            idle = engine.draining and not engine.outstanding
            try:
                await self._probe()
                heard_at_s = time.monotonic()
            except TimeoutError:
                engine.mark_down(f"no answer to a probe in {probing.timeout_s:g} s")
                if time.monotonic() - heard_at_s >= probing.cut_after_s:
                    engine.cut_legs()
            holds_offers = engine.state == "ready" and engine.held_blocks
            engine.drained = idle and engine.draining and not (holds_offers or engine.outstanding)
            settled = engine.state == "ready" and engine.draining == engine.drained
            await asyncio.sleep(probing.ready_interval_s if settled else probing.down_interval_s)

    async def _probe(self) -> None:
        engine = self._engine
        try:
            status, _ = await self._get("/health")
        except TimeoutError:
            raise
        except (aiohttp.ClientError, OSError) as error:
            engine.mark_down(str(error) or type(error).__name__)
            return
        if status != 200:
            engine.mark_down(f"/health answered {status}")
            return
        due = time.monotonic() - self._read_at_s >= self._probing.reading_interval_s
        if due or engine.state != "ready" or engine.draining != engine.drained:
            await self._read()  # Before it is ready: it may have come back with another model.
        engine.mark_ready()

    async def _read(self) -> None:
        """An engine that will not tell these can still serve."""
        self._read_at_s = time.monotonic()
        for path, take in (("/v1/models", self._take_models), ("/metrics", self._take_metrics)):
            try:
                status, body = await self._get(path)
                if status == 200:
                    take(body)
            except (aiohttp.ClientError, OSError, ValueError, RecursionError) as error:
                logger.debug("cannot read %s of %s: %s", path, self._engine, error)

    def _take_models(self, body: bytes) -> None:
        self._engine.models = [model.id for model in msgspec.json.decode(body, type=_Models).data]

    def _take_metrics(self, body: bytes) -> None:
        earlier, reading = self._reading, Reading.parse(body.decode(errors="replace"))
        self._reading = reading
        self._engine.held_blocks, self._engine.cache_usage = (
            reading.held_blocks,
            reading.cache_usage,
        )
        if earlier is not None:
            self._on_pulls(self._engine, reading.since(earlier))

    async def _get(self, path: str) -> tuple[int, bytes]:
        url, body = self._engine.url + path, bytearray()
        async with (
            asyncio.timeout(self._probing.timeout_s),
            self._session.get(url, headers=self._headers, allow_redirects=False) as response,
        ):
            while len(body) < _MAX_REPLY_BYTES and (more := await response.content.readany()):
                body += more
            return response.status, bytes(body)
