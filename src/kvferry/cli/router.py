"""`kvferry router`: runs a router as its own process."""

import asyncio
import logging
import signal
import socket
from typing import Annotated

import typer
import uvloop

from kvferry.cli.config import Config
from kvferry.cli.flag_groups import with_flag_groups
from kvferry.cli.router_flags import RouterFlags
from kvferry.launch import RouterOptions
from kvferry.router import Engine, Pool, Role, Router, discovery, server, workers
from kvferry.router.fleet import Source
from kvferry.router.telemetry.request_log import log_requests_to
from kvferry.transfer import Canceller

logger = logging.getLogger(__name__)

Urls = Annotated[
    list[str] | None,
    typer.Option(
        metavar="URL...",
        help="The engines in this role. dns+http://NAME:PORT means every address of NAME.",
    ),
]


@with_flag_groups
def router(
    prefill: Urls = None,
    decode: Urls = None,
    capture: Urls = None,
    config: Config = None,
    *,
    flags: RouterFlags,
) -> None:
    """Run a router in front of engines that are already running.

    It serves the OpenAI and Anthropic APIs. Give it the same KVFERRY_SECRET as the engines, so that
    it can free the KV cache of abandoned requests.
    """
    if not (flags.discovery or capture or (prefill and decode)):
        raise typer.BadParameter("give --prefill and --decode, or --capture, or --discovery")
    options = flags.options()
    pool, sources = _engines(
        {"prefill": prefill or [], "decode": decode or [], "capture": capture or []}
    )
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    log_requests_to(logging.StreamHandler())
    with server.listen(flags.host, flags.port) as listener, Canceller() as canceller:
        app = options.make_router(pool, canceller.cancel, sources=sources)
        server.calm_garbage_collector()
        uvloop.run(_serve(app, listener, flags.workers, options))


def _engines(urls: dict[Role, list[str]]) -> tuple[Pool, list[Source]]:
    engines: list[Engine] = []
    sources: list[Source] = []
    for role, listed in urls.items():
        try:
            sources += [discovery.Dns(url, role) for url in listed if url.startswith("dns+")]
            engines += [Engine(url, role) for url in listed if not url.startswith("dns+")]
        except ValueError as error:
            raise typer.BadParameter(str(error), param_hint=f"--{role}") from None
    return Pool(engines), sources


async def _serve(app: Router, listener: socket.socket, count: int, options: RouterOptions) -> None:
    stop = asyncio.Event()
    server.on_stop_signals(stop.set)
    async with workers.serving(app, listener, count, stop.set, options.grace_s, options.tls):
        logger.info("serving at %s/v1", options.url(listener))
        await stop.wait()
        logger.info("stopping once requests in flight end; Ctrl-C again stops at once")
        signal.signal(signal.SIGINT, signal.SIG_DFL)
