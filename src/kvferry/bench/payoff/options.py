"""What a user can set."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kvferry.errors import ConfigError
from kvferry.router import Settings
from kvferry.transfer.arguments import check_seconds

REQUESTS_PER_ENGINE = 20
DEFAULT_PLOT = Path("kvferry-bench.png")

_RATES = 0.001, 100_000


@dataclass(frozen=True)
class Options:
    url: str
    model: str | None = None
    rates: Sequence[float] = ()  # Requests a second. Without any, a burst finds fitting ones.
    requests: int | None = None  # For each rate, round and side.
    rounds: int = 3
    prompt_tokens: int = 1024
    output_tokens: int = 64
    first_token_s: float = 2.0
    gap_s: float = 0.1
    seed: int = 0
    timeout_s: float = 120.0
    api_key: str | None = field(default=None, repr=False)
    engine_key: str | None = field(default=None, repr=False)
    plot_path: Path | None = None
    json_path: Path | None = None

    def __post_init__(self) -> None:
        Settings(api_key=self.api_key, engine_key=self.engine_key)  # It refuses unfit keys.
        check_seconds("--timeout", self.timeout_s, ConfigError)
        check_seconds("--first-token-limit", self.first_token_s, ConfigError)
        check_seconds("--gap-limit", self.gap_s, ConfigError)
        for rate in self.rates:
            if not _RATES[0] <= rate <= _RATES[1]:
                raise ConfigError(f"--rates must be from {_RATES[0]} to {_RATES[1]}, not {rate}")
