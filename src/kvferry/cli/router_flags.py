"""The router's options, declared once for `kvferry router` and `kvferry up`."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar

import typer
from typer import Option

from kvferry.cli.options import HOST, PORT, ApiKey, EngineKey
from kvferry.errors import ConfigError
from kvferry.launch import RouterOptions
from kvferry.router import Probing, Settings, server
from kvferry.router.scheduling.registry import POLICIES
from kvferry.router.tenants import read_tenants
from kvferry.router.workers import MAX_WORKERS


def _json_list(what: str) -> Any:
    return Option(metavar="JSON", help=f'{what}, as a JSON list. ["*"] means any.')


@dataclass(frozen=True, repr=False)
class RouterFlags:
    """Each field is a flag. One that is named as a field of `Settings` sets that field."""

    JSON_LISTS: ClassVar = ("allowed-origins", "allowed-methods", "allowed-headers")

    host: Annotated[str, Option(help="The address that the router listens on.")] = HOST
    port: Annotated[int, Option(min=0, max=65535, help="The router's port; 0 picks one.")] = PORT
    workers: Annotated[
        int,
        Option(
            "--workers",
            "--router-workers",
            min=1,
            max=MAX_WORKERS,
            help="Serve clients in this many processes, to use more cores. They share the limits.",
        ),
    ] = 1
    discovery: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT",
            help="Listen here for the heartbeats of engines that register themselves.",
        ),
    ] = None
    allow_unsigned_heartbeats: Annotated[
        bool,
        Option(
            "--allow-unsigned-heartbeats",
            help="Accept unsigned heartbeats: anyone who can connect may add an engine.",
        ),
    ] = False

    policy: Annotated[
        str, Option(metavar="|".join(POLICIES), help="The load balancing policy.")
    ] = Settings.policy
    min_handoff_tokens: Annotated[
        int, Option(min=0, help="Prompts shorter than this go straight to a decode engine.")
    ] = Settings.min_handoff_tokens
    overlap: Annotated[
        bool, Option(help="Transfer the KV cache while a long prefill still runs.")
    ] = True
    overlap_tokens: Annotated[
        int, Option(min=0, help="The shortest prompt that --overlap is used for.")
    ] = Settings.overlap_tokens or 0
    fetch: Annotated[bool, Option(help="Let engines fetch cached prefixes from each other.")] = (
        Settings.fetch
    )
    local_prefill: Annotated[
        bool, Option(help="Skip the prefill engine when a decode engine lacks little of a prompt.")
    ] = Settings.local_prefill

    api_key: ApiKey = None
    engine_key: EngineKey = None
    tenants: Annotated[
        Path | None, Option(help="A TOML file of tenants: API keys, weights and priorities.")
    ] = None
    tls_cert: Annotated[Path | None, Option(help="Serve HTTPS with this PEM chain.")] = None
    tls_key: Annotated[Path | None, Option(help="The private key, if not in --tls-cert.")] = None
    allowed_origins: Annotated[str, _json_list("CORS: the origins that may call")] = "[]"
    allowed_methods: Annotated[str, _json_list("CORS: the allowed methods")] = '["*"]'
    allowed_headers: Annotated[str, _json_list("CORS: the allowed headers")] = '["*"]'
    allow_credentials: Annotated[
        bool, Option(help="CORS: allow cookies and other credentials.")
    ] = Settings.allow_credentials

    max_body_bytes: Annotated[int, Option(min=1, help="Larger request bodies get HTTP 413.")] = (
        Settings.max_body_bytes
    )
    max_buffered_bytes: Annotated[
        int, Option(min=1, help="The most bytes of request bodies that the router holds at once.")
    ] = Settings.max_buffered_bytes
    max_in_flight: Annotated[
        int, Option(min=1, help="Concurrent requests beyond this get HTTP 503.")
    ] = Settings.max_in_flight
    max_queued: Annotated[
        int, Option(min=0, help="How many requests may wait for an engine with room.")
    ] = Settings.max_queued
    queue_timeout: Annotated[
        float, Option(min=0, help="Seconds that a request may be queued before it gets HTTP 503.")
    ] = Settings.queue_timeout_s
    sse_keep_alive_interval: Annotated[
        float,
        Option(
            min=0,
            help="Seconds after which an idle stream gets a keep-alive comment, also while it is "
            "queued or prefilled. 0 sends none.",
        ),
    ] = Settings.sse_keep_alive_interval_s

    resume: Annotated[bool, Option(help="Resume an interrupted stream on another engine.")] = (
        Settings.resume
    )
    max_attempts: Annotated[
        int, Option(min=1, help="How many attempts in a row may fail without a new token.")
    ] = Settings.max_attempts
    engine_wait: Annotated[
        float, Option(min=0, help="Seconds that a retried request waits for a ready engine.")
    ] = Settings.engine_wait_s
    silence_timeout: Annotated[
        float,
        Option(
            min=0.5,
            max=3600,
            help="Seconds without a reply from an engine core until it counts as down.",
        ),
    ] = Probing.silence_s
    retry_faults: Annotated[
        bool,
        Option("--retry-faults", help="Resume engines that vLLM's fault tolerance has paused."),
    ] = Settings.retry_faults
    drain_timeout: Annotated[
        float, Option(min=0, help="Seconds for requests to finish after SIGTERM.")
    ] = server.STOP_GRACE_S
    otlp_traces_endpoint: Annotated[
        str | None, Option(metavar="URL", help="Send OpenTelemetry traces to this OTLP endpoint.")
    ] = None

    def options(self) -> RouterOptions:
        if self.tls_key and not self.tls_cert:
            raise typer.BadParameter("it needs --tls-cert", param_hint="--tls-key")
        return RouterOptions(
            self._settings(),
            Probing(silence_s=self.silence_timeout),
            self.drain_timeout,
            (self.tls_cert, self.tls_key) if self.tls_cert else None,
            _address(self.discovery) if self.discovery else None,
            self.allow_unsigned_heartbeats,
        )

    def _settings(self) -> Settings:
        flags = vars(self)
        values = {
            one.name: flags[name]
            for one in fields(Settings)
            if (name := one.name.removesuffix("_s")) in flags  # A flag's name has no unit.
        }
        for name in (flag.replace("-", "_") for flag in self.JSON_LISTS):
            values[name] = _read_list(name, flags[name])
        values["overlap_tokens"] = self.overlap_tokens if self.overlap else None
        values["tenants"] = read_tenants(self.tenants) if self.tenants else ()
        return Settings(**values)


def _read_list(name: str, text: str) -> tuple[str, ...]:
    try:
        values = json.loads(text)
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, list):
        problem = f"""it must be a JSON list, such as '["*"]', not {text!r}"""
        raise typer.BadParameter(problem, param_hint=f"--{name.replace('_', '-')}")
    return tuple(values)


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ConfigError(f"--discovery must be HOST:PORT, not {text!r}")
    return host.strip("[]"), int(port)
