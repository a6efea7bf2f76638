"""What a user can set."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kvferry.bench.schedule import KINDS
from kvferry.errors import ConfigError
from kvferry.launch import DEFAULT_MODEL
from kvferry.transfer.arguments import check_seconds


@dataclass(frozen=True)
class Options:
    model: str = DEFAULT_MODEL
    prefill: int = 2
    decode: int = 2
    seed: int = 0
    requests: int = 500  # At least: the load goes on until the last fault is over.
    faults: int = 30
    kinds: Sequence[str] = KINDS
    concurrency: int = 8
    freeze_s: float = 8.0  # Longer than the router takes to notice, or a thaw would hide a hang.
    timeout_s: float = 120.0
    log_dir: Path | None = None
    json_path: Path | None = None
    engine_flags: Sequence[str] = ()

    def __post_init__(self) -> None:
        for kind in self.kinds or [""]:
            if kind not in KINDS:
                raise ConfigError(f"--kinds: {kind!r} is not one of {', '.join(KINDS)}")
        check_seconds("--freeze", self.freeze_s, ConfigError)
        check_seconds("--timeout", self.timeout_s, ConfigError)
