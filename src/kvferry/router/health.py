"""Probes of each engine's /health, which alone make an engine ready."""

import asyncio
import time
from dataclasses import dataclass

import aiohttp

from kvferry.router.pool import Engine


@dataclass(frozen=True)
class Probing:
    ready_interval_s: float = 1.0
    down_interval_s: float = 0.25
    timeout_s: float = 5.0
    # Long, because cutting the requests of an engine that is merely overloaded adds to the load.
    cut_after_s: float = 30.0


async def watch(engine: Engine, session: aiohttp.ClientSession, probing: Probing) -> None:
    """Probe until cancelled. Requests wait on a silent engine no longer than `cut_after_s`."""
    heard_at_s = time.monotonic()
    while True:
        try:
            async with asyncio.timeout(probing.timeout_s):
                await _probe(engine, session)
            heard_at_s = time.monotonic()
        except TimeoutError:
            engine.mark_down(f"no answer to a probe in {probing.timeout_s:g} s")
            if time.monotonic() - heard_at_s >= probing.cut_after_s:
                engine.cut_legs()
        ready = engine.state == "ready"
        await asyncio.sleep(probing.ready_interval_s if ready else probing.down_interval_s)


async def _probe(engine: Engine, session: aiohttp.ClientSession) -> None:
    try:
        async with session.get(f"{engine.url}/health", allow_redirects=False) as response:
            status = response.status
    except TimeoutError:
        raise
    except (aiohttp.ClientError, OSError) as error:
        engine.mark_down(str(error) or type(error).__name__)
        return
    if status == 200:
        engine.mark_ready()
    else:
        engine.mark_down(f"/health answered {status}")
