"""What an operator can set."""

import math
from dataclasses import dataclass, field

from kvferry.errors import ConfigError
from kvferry.router.scheduling.registry import find_policy
from kvferry.router.tenants import Tenant, check_key


@dataclass(frozen=True)
class Settings:
    """The settings of a router. `kvferry router` has a flag for most of them."""

    policy: str = "affinity"
    min_handoff_tokens: int = 0
    overlap_tokens: int | None = 2048  # From this length on, prefill and decode are sent at once.
    max_body_bytes: int = 64 << 20
    max_in_flight: int = 4096
    api_key: str | None = field(default=None, repr=False)
    engine_key: str | None = field(default=None, repr=False)
    secret: bytes | None = field(default=None, repr=False)  # With none, nobody has control.
    resume: bool = True
    max_attempts: int = 5  # Failed attempts in a row that brought no new token.
    engine_wait_s: float = 60.0  # For an engine after one was lost, or for an adapter's next load.
    retry_faults: bool = False
    loopback_only: bool = False  # The secret is the key file's, so nothing else may be dialled.
    max_queued: int = 4096  # Requests that wait for an engine with room.
    queue_timeout_s: float = 120.0
    max_buffered_bytes: int = 512 << 20  # Of all request bodies together.
    tenants: tuple[Tenant, ...] = ()  # Further API keys.
    fetch: bool = True  # Engines may fetch cached prefixes from each other.
    local_prefill: bool = True  # A decode engine that lacks little of a prompt may compute that.
    allowed_origins: tuple[str, ...] = ()  # Whose pages may call the router. "*" is any.
    allowed_methods: tuple[str, ...] = ("*",)
    allowed_headers: tuple[str, ...] = ("*",)
    allow_credentials: bool = False
    sse_keep_alive_interval_s: float = 0.0  # With 0, an idle stream gets no comments.
    otlp_traces_endpoint: str | None = None  # With None, nothing is traced.

    def __post_init__(self) -> None:
        find_policy(self.policy)
        check_key("the API key", self.api_key)
        check_key("the engine key", self.engine_key)
        for name in ("allowed_origins", "allowed_methods", "allowed_headers"):
            _check_names(name, getattr(self, name))
        if not 0 <= self.sse_keep_alive_interval_s < math.inf:
            raise ConfigError("--sse-keep-alive-interval must be 0, or a number of seconds")
        owners = {self.api_key: "the router's own API key"}
        for tenant in self.tenants:
            if tenant.key is None:
                raise ConfigError(f"tenant {tenant.name!r} has no key")
            if tenant.key in owners:
                raise ConfigError(f"the key of tenant {tenant.name!r} is {owners[tenant.key]}")
            owners[tenant.key] = f"also that of tenant {tenant.name!r}"


def _check_names(setting: str, names: object) -> None:
    """They go into headers. And a bare string would allow each of its substrings."""
    is_list = isinstance(names, tuple | list) and all(
        isinstance(one, str) and one.isascii() and one.isprintable() for one in names
    )
    if not is_list:
        flag = setting.replace("_", "-")
        raise ConfigError(f"--{flag} must be a list of ASCII strings, not {names!r}")
