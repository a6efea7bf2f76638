"""`kvferry router`: a router as a process of its own."""

import asyncio
import logging
import signal
import socket

import uvloop

from kvferry.router import Pool, Router, listen, local_url, on_stop_signals, serving
from kvferry.transfer import Canceller

logger = logging.getLogger(__name__)


def run_router(pool: Pool, host: str, port: int) -> None:
    with listen(host, port) as listener, Canceller() as canceller:
        uvloop.run(_serve(Router(pool, canceller.cancel), listener))


async def _serve(router: Router, listener: socket.socket) -> None:
    stop = asyncio.Event()
    on_stop_signals(stop.set)
    async with serving(router, listener):
        logger.info("serving at %s/v1", local_url(listener))
        await stop.wait()
        logger.info("stopping once requests in flight end; Ctrl-C again stops at once")
        signal.signal(signal.SIGINT, signal.SIG_DFL)
