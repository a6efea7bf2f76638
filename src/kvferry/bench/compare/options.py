"""The options of `kvferry bench --url`, and their checks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kvferry.bench.traces.hashed import MOONCAKE_BLOCK_TOKENS
from kvferry.errors import ConfigError
from kvferry.router import Settings
from kvferry.transfer.arguments import check_seconds

REQUESTS_PER_ENGINE = 20
TRACE_REQUESTS_PER_ENGINE = 50  # Their lengths and gaps vary, so it takes more to be typical.

_MIN_RATE, _MAX_RATE = 0.001, 100_000
_MIN_FACTOR, _MAX_FACTOR = 0.0001, 10_000


@dataclass(frozen=True)
class TraceOptions:
    """Which part of a trace is replayed, and how it is scaled."""

    path: Path
    start_s: float = 0.0
    block_tokens: int = MOONCAKE_BLOCK_TOKENS
    speed: float | None = None  # Times the recorded rate.
    length_scale: float | None = None  # By default, what makes the longest request fit.
    output_scale: float | None = None  # By default, `length_scale`.

    def __post_init__(self) -> None:
        if not self.start_s >= 0:
            raise ConfigError(f"--trace-start must be 0 or more, not {self.start_s}")
        for name in ("speed", "length_scale", "output_scale"):
            if (factor := getattr(self, name)) is not None:
                _check_range(f"--{name.replace('_', '-')}", factor, _MIN_FACTOR, _MAX_FACTOR)


@dataclass(frozen=True)
class CompareOptions:
    """The options of `kvferry bench --url`."""

    url: str
    model: str | None = None
    rates: Sequence[float] = ()  # Requests per second. Without any, a burst finds suitable ones.
    requests: int | None = None  # For each rate, round and mode.
    rounds: int = 3
    prompt_tokens: int = 1024
    output_tokens: int = 64
    ttft_slo_s: float = 2.0
    itl_slo_s: float = 0.1
    seed: int = 0
    timeout_s: float = 120.0
    api_key: str | None = field(default=None, repr=False)
    engine_key: str | None = field(default=None, repr=False)
    plot_path: Path | None = None
    json_path: Path | None = None
    trace: TraceOptions | None = None  # In place of random prompts.
    find_split: bool = False
    splits: Sequence[int] = ()  # Numbers of prefill engines. Without any, it searches.

    def __post_init__(self) -> None:
        Settings(api_key=self.api_key, engine_key=self.engine_key)  # It refuses invalid keys.
        check_seconds("--timeout", self.timeout_s, ConfigError)
        check_seconds("--first-token-limit", self.ttft_slo_s, ConfigError)
        check_seconds("--gap-limit", self.itl_slo_s, ConfigError)
        for rate in self.rates:
            check_rate("--rates", rate)
        if self.rates and self.trace and self.trace.speed:
            raise ConfigError("give --rates or --speed, and not both")


def check_rate(name: str, rate: float) -> None:
    _check_range(name, rate, _MIN_RATE, _MAX_RATE)


def _check_range(flag: str, value: float, lowest: float, highest: float) -> None:
    if not lowest <= value <= highest:
        raise ConfigError(f"{flag} must be from {lowest} to {highest}, not {value}")
