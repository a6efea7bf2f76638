"""The router's resident memory over many requests, and with clients that stop reading."""

import asyncio
import itertools
import random
import time

from benchmarks.report import row, table
from benchmarks.router import client, routers, stubs

PAIRS = 2
CONNECTIONS = 32
PROMPT_CHARS = 2048
MARKS_PERCENT = (0, 1, 10, 25, 50, 75, 100)
STALLED_CLIENTS = (1, 16)
STALL_MARKS_S = (0, 2, 4, 6)
ENDLESS_TOKENS = 10**9


async def run(requests):
    with stubs.running(PAIRS, stubs.Behaviour()) as fleet:
        with routers.kvferry(fleet) as router:
            await _many_requests(router, requests)
        assert fleet.total("decode", "handoffs") == requests
        table("Clients that read nothing", "After", "Router's RSS", "The engines could send")
        for clients in STALLED_CLIENTS:
            # A fresh router has no freed memory in which growth could hide.
            with routers.kvferry(fleet) as router:
                await _stall(router, fleet, clients)


async def _many_requests(router, requests):
    table("Requests, each a new prompt", "Router's RSS", "Open files", "Requests per second")
    row("0", f"{router.rss_mib():.1f} MiB", str(router.process.num_fds()), "-")
    marks = sorted({requests * percent // 100 for percent in MARKS_PERCENT})
    async with client.connected([router.url], CONNECTIONS) as connections:
        for done, mark in itertools.pairwise(marks):
            started_at_s, queue = time.monotonic(), iter(range(done, mark))
            await asyncio.gather(*(_work_off(queue, connection) for connection in connections))
            rate = (mark - done) / (time.monotonic() - started_at_s)
            files = router.process.num_fds()
            row(f"{mark:,}", f"{router.rss_mib():.1f} MiB", str(files), f"{rate:,.0f}")


async def _work_off(queue, connection):
    for _ in queue:
        await connection.chat([client.message("user", random, PROMPT_CHARS)], tokens=2)


async def _stall(router, fleet, clients):
    """What the engines send must stop growing, once the kernel's socket buffers are full."""
    before_bytes = fleet.total("decode", "streamed_bytes")
    async with client.connected([router.url], clients) as connections:
        row(str(clients), "0 s", f"{router.rss_mib():.1f} MiB", "0.0 MiB")
        for connection in connections:
            connection.transport.pause_reading()
            connection.send([client.message("user", random, PROMPT_CHARS)], ENDLESS_TOKENS)
        for last_s, mark_s in itertools.pairwise(STALL_MARKS_S):
            await asyncio.sleep(mark_s - last_s)
            sent_mib = (fleet.total("decode", "streamed_bytes") - before_bytes) / 2**20
            row(str(clients), f"{mark_s} s", f"{router.rss_mib():.1f} MiB", f"{sent_mib:.1f} MiB")
        assert not any(connection.events for connection in connections), "a client did read"
