"""The options of `kvferry up`."""

import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kvferry.router import Pool, Probing, Role, Router, Settings, discovery, server
from kvferry.router.fleet import Source
from kvferry.transfer.secret import load_secret

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class RayOptions:
    """Which Ray cluster the engines go to, and what each of them reserves there."""

    address: str = "auto"
    bundle: str = "{}"  # JSON that overrides each engine's default resources.
    wait_s: float = 30.0


@dataclass(frozen=True)
class RouterOptions:
    """How a router runs, under `up` or by itself."""

    settings: Settings = field(default_factory=Settings)
    probing: Probing = field(default_factory=Probing)
    grace_s: float = server.STOP_GRACE_S
    tls: tuple[Path, Path | None] | None = None  # A certificate and its key.
    heartbeats: tuple[str, int] | None = None  # Where it listens for them.
    allow_unsigned: bool = False

    def make_router(
        self,
        pool: Pool,
        cancel: Callable[[str], None],
        secret: str | None = None,
        sources: Sequence[Source] = (),
    ) -> Router:
        loaded = load_secret(secret)
        settings = replace(self.settings, secret=loaded.key, loopback_only=loaded.loopback_only)
        if self.heartbeats:
            heartbeats = discovery.Heartbeats(*self.heartbeats, secret, self.allow_unsigned)
            sources = [*sources, heartbeats]
        return Router(pool, cancel, settings, sources=sources, probing=self.probing)

    def url(self, listener: socket.socket) -> str:
        url = server.local_url(listener)
        return url.replace("http", "https", 1) if self.tls else url


@dataclass(frozen=True)
class UpOptions:
    """What `up` starts. The fields are the command's flags."""

    model: str = DEFAULT_MODEL
    prefill: int = 1
    decode: int = 1
    host: str = "127.0.0.1"
    port: int = 8000
    transport: str = "auto"
    log_dir: Path | None = None
    demo: bool = False
    engine_flags: Sequence[str] = ()
    resume: bool = True
    capture: int = 0
    layers: str | None = None
    engine: str = "vllm"
    trusted_network: bool = False
    ray: RayOptions | None = None
    router_workers: int = 1
    role_flags: Mapping[Role, Sequence[str]] = field(default_factory=dict)  # After `engine_flags`.
    router: RouterOptions = field(default_factory=RouterOptions)
    otlp_traces_endpoint: str | None = None  # The engines'. The router's is in its settings.

    @property
    def counts(self) -> dict[Role, int]:
        return {"prefill": self.prefill, "decode": self.decode, "capture": self.capture}

    @property
    def engine_roles(self) -> dict[str, Role]:
        """Each engine's role, by the engine's name."""
        return {f"{role}-{i}": role for role, count in self.counts.items() for i in range(count)}
