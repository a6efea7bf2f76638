"""`kvferry router`: runs a router as its own process."""

import asyncio
import logging
import signal
import socket
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from kvferry.cli.options import HOST, PORT, ApiKey, EngineKey, Host, Port, Resume
from kvferry.errors import ConfigError
from kvferry.router import Engine, Pool, Probing, Role, Router, Settings, discovery, server, workers
from kvferry.router.fleet import Source
from kvferry.router.scheduling.registry import POLICIES
from kvferry.router.telemetry.request_log import log_requests_to
from kvferry.router.tenants import read_tenants
from kvferry.transfer import Canceller
from kvferry.transfer.secret import load_secret

logger = logging.getLogger(__name__)

_DEFAULTS = Settings()

Urls = Annotated[
    list[str] | None,
    typer.Option(
        metavar="URL...",
        help="The engines in this role. dns+http://NAME:PORT means every address of NAME.",
    ),
]
Discovery = Annotated[
    str | None,
    typer.Option(
        "--discovery",
        metavar="HOST:PORT",
        help="Listen here for the heartbeats of engines that register themselves.",
    ),
]
Unsigned = Annotated[
    bool,
    typer.Option(
        "--allow-unsigned-heartbeats",
        help="Accept unsigned heartbeats: anyone who can connect may add an engine.",
    ),
]
Policy = Annotated[str, typer.Option(metavar="|".join(POLICIES), help="The load balancing policy.")]
MinTokens = Annotated[
    int, typer.Option(min=0, help="Prompts shorter than this go straight to a decode engine.")
]
Overlap = Annotated[
    bool, typer.Option(help="Transfer the KV cache while a long prefill still runs.")
]
OverlapTokens = Annotated[
    int, typer.Option(min=0, help="The shortest prompt that --overlap is used for.")
]
Fetch = Annotated[bool, typer.Option(help="Let engines fetch cached prefixes from each other.")]
LocalPrefill = Annotated[
    bool,
    typer.Option(help="Skip the prefill engine when a decode engine lacks little of a prompt."),
]
Certificate = Annotated[Path | None, typer.Option(help="Serve HTTPS with this PEM chain.")]
CertificateKey = Annotated[Path | None, typer.Option(help="The private key, if not in --tls-cert.")]
BodyLimit = Annotated[int, typer.Option(min=1, help="Larger request bodies get HTTP 413.")]
InFlightLimit = Annotated[
    int, typer.Option(min=1, help="Concurrent requests beyond this get HTTP 503.")
]
BufferLimit = Annotated[
    int, typer.Option(min=1, help="The most bytes of request bodies that the router holds at once.")
]
QueueLimit = Annotated[
    int, typer.Option(min=0, help="How many requests may wait for an engine with room.")
]
QueueTimeout = Annotated[
    float, typer.Option(min=0, help="Seconds that a request may wait so, before it gets HTTP 503.")
]
Tenants = Annotated[
    Path | None, typer.Option(help="A TOML file of tenants: API keys, weights and priorities.")
]
Attempts = Annotated[
    int, typer.Option(min=1, help="How many attempts in a row may fail without a new token.")
]
Wait = Annotated[
    float, typer.Option(min=0, help="Seconds that a retried request waits for a ready engine.")
]
Silence = Annotated[
    float,
    typer.Option(
        min=0.5,
        max=3600,
        help="Seconds without a reply from an engine core until it counts as down.",
    ),
]
RetryFaults = Annotated[
    bool,
    typer.Option("--retry-faults", help="Resume engines that vLLM's fault tolerance has paused."),
]
Grace = Annotated[float, typer.Option(min=0, help="Seconds for requests to finish after SIGTERM.")]
Workers = Annotated[
    int,
    typer.Option(
        "--workers",
        min=1,
        max=workers.MAX_WORKERS,
        help="Serve clients in this many processes, to use more cores. Limits hold for their sum.",
    ),
]


def router(
    prefill: Urls = None,
    decode: Urls = None,
    capture: Urls = None,
    heartbeats: Discovery = None,
    unsigned: Unsigned = False,
    host: Host = HOST,
    port: Port = PORT,
    policy: Policy = _DEFAULTS.policy,
    min_handoff_tokens: MinTokens = _DEFAULTS.min_handoff_tokens,
    overlap: Overlap = True,
    overlap_tokens: OverlapTokens = _DEFAULTS.overlap_tokens or 0,
    api_key: ApiKey = None,
    engine_key: EngineKey = None,
    tls_cert: Certificate = None,
    tls_key: CertificateKey = None,
    max_body_bytes: BodyLimit = _DEFAULTS.max_body_bytes,
    max_in_flight: InFlightLimit = _DEFAULTS.max_in_flight,
    resume: Resume = _DEFAULTS.resume,
    max_attempts: Attempts = _DEFAULTS.max_attempts,
    engine_wait: Wait = _DEFAULTS.engine_wait_s,
    silence_timeout: Silence = Probing.silence_s,
    retry_faults: RetryFaults = _DEFAULTS.retry_faults,
    drain_timeout: Grace = server.STOP_GRACE_S,
    max_buffered_bytes: BufferLimit = _DEFAULTS.max_buffered_bytes,
    max_queued: QueueLimit = _DEFAULTS.max_queued,
    queue_timeout: QueueTimeout = _DEFAULTS.queue_timeout_s,
    tenants: Tenants = None,
    fetch: Fetch = _DEFAULTS.fetch,
    local_prefill: LocalPrefill = _DEFAULTS.local_prefill,
    worker_count: Workers = 1,
) -> None:
    """Run a router in front of engines that are already running.

    It serves the OpenAI and Anthropic APIs. Give it the same KVFERRY_SECRET as the engines, so that
    it can free the KV cache of abandoned requests.
    """
    if not (heartbeats or capture or (prefill and decode)):
        raise typer.BadParameter("give --prefill and --decode, or --capture, or --discovery")
    if tls_key and not tls_cert:
        raise typer.BadParameter("it needs --tls-cert", param_hint="--tls-key")
    secret = load_secret()
    settings = Settings(
        policy=policy,
        min_handoff_tokens=min_handoff_tokens,
        overlap_tokens=overlap_tokens if overlap else None,
        max_body_bytes=max_body_bytes,
        max_in_flight=max_in_flight,
        api_key=api_key,
        engine_key=engine_key,
        secret=secret.key,
        loopback_only=secret.loopback_only,
        resume=resume,
        max_attempts=max_attempts,
        engine_wait_s=engine_wait,
        retry_faults=retry_faults,
        max_queued=max_queued,
        queue_timeout_s=queue_timeout,
        max_buffered_bytes=max_buffered_bytes,
        tenants=read_tenants(tenants) if tenants else (),
        fetch=fetch,
        local_prefill=local_prefill,
    )
    probing = Probing(silence_s=silence_timeout)
    tls = (tls_cert, tls_key) if tls_cert else None
    pool, sources = _engines(
        {"prefill": prefill or [], "decode": decode or [], "capture": capture or []}
    )
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    log_requests_to(logging.StreamHandler())
    with server.listen(host, port) as listener, Canceller() as canceller:
        if heartbeats:
            sources.append(discovery.Heartbeats(*_address(heartbeats), allow_unsigned=unsigned))
        app = Router(pool, canceller.cancel, settings, sources=sources, probing=probing)
        server.calm_garbage_collector()
        uvloop.run(_serve(app, listener, worker_count, drain_timeout, tls))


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


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ConfigError(f"--discovery must be HOST:PORT, not {text!r}")
    return host.strip("[]"), int(port)


async def _serve(
    app: Router,
    listener: socket.socket,
    worker_count: int,
    grace_s: float,
    tls: tuple[Path, Path | None] | None,
) -> None:
    stop, url = asyncio.Event(), server.local_url(listener)
    server.on_stop_signals(stop.set)
    async with workers.serving(app, listener, worker_count, stop.set, grace_s, tls):
        logger.info("serving at %s/v1", url.replace("http", "https", 1) if tls else url)
        await stop.wait()
        logger.info("stopping once requests in flight end; Ctrl-C again stops at once")
        signal.signal(signal.SIGINT, signal.SIG_DFL)
