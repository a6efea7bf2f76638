"""What a chaos run decides before it starts anything: its options and its faults."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from kvferry.errors import ConfigError
from kvferry.launch import DEFAULT_MODEL, ENGINES
from kvferry.router import Role
from kvferry.transfer.arguments import check_seconds

# The router must detect these.
ENGINE_FAULTS = ("kill", "terminate", "freeze", "freeze-core", "kill-core", "freeze-server")
FAULT_KINDS = (
    *ENGINE_FAULTS,
    *("cut", "corrupt", "cut-link", "swap-roles", "rolling-restart", "drain", "hang-up"),
)
NEED_A_SPARE = (*ENGINE_FAULTS, "cut-link", "rolling-restart", "drain")

# What a fleet may do beside plain handoffs.
Feature = Literal["overlap", "spill", "fetch", "journal"]
FEATURES: frozenset[Feature] = frozenset(get_args(Feature))

# Past the frame that comes before a transfer's bytes, and within any model's first blocks.
_OFFSETS_BYTES = range(4096, 32768)


@dataclass(frozen=True)
class ChaosOptions:
    """The options of `kvferry bench --chaos`."""

    model: str = DEFAULT_MODEL
    prefill: int = 2
    decode: int = 2
    seed: int = 0
    requests: int = 500  # At least: the load goes on until the last fault is over.
    faults: int = 30
    kinds: Sequence[str] | None = None  # With None, all that apply to the engine.
    concurrency: int = 8
    freeze_s: float = 8.0  # Longer than the router takes to notice, or a thaw would hide a hang.
    timeout_s: float = 120.0
    log_dir: Path | None = None
    json_path: Path | None = None
    engine_flags: Sequence[str] = ()
    cache_blocks: int | None = None  # With 0, the engine's own size. With None, often small.
    cut_link_s: float = 8.0
    engine: str = "vllm"

    def __post_init__(self) -> None:
        if self.engine not in ENGINES:
            raise ConfigError(f"--engine: {self.engine!r} is not one of {', '.join(ENGINES)}")
        for kind in [] if self.kinds is None else self.kinds or [""]:
            if kind not in FAULT_KINDS:
                raise ConfigError(f"--kinds: {kind!r} is not one of {', '.join(FAULT_KINDS)}")
        check_seconds("--freeze", self.freeze_s, ConfigError)
        check_seconds("--cut-link", self.cut_link_s, ConfigError)
        check_seconds("--timeout", self.timeout_s, ConfigError)


@dataclass(frozen=True)
class Fault:
    """One scheduled fault: what to break, and when."""

    kind: str
    role: Role  # Of the engine. A cut or a corruption hits the next transfer, from any sender.
    after_requests: int  # It waits until so many have been sent.
    choice: int  # Picks among the engines that are busy then.
    offset_bytes: int  # Where in the transfer it cuts or corrupts.
    persistent: bool  # Whether the receiver's one retry of a cut transfer is cut too.
    silent: bool = False  # Whether a cut link drops packets, or else closes connections.


def make_schedule(seed: int, count: int, kinds: Sequence[str], requests: int) -> list[Fault]:
    """Every round has each kind once, and a kind alternates between the roles.

    A rolling restart outlasts a whole round of the others, so among them it has only one turn.
    """
    rng = random.Random(f"faults {seed}")
    kinds = list(dict.fromkeys(kinds))
    faults: list[Fault] = []
    for round_number in range(count):
        for kind in rng.sample(kinds, len(kinds)):
            if kind == "rolling-restart" and round_number and len(kinds) > 1:
                continue
            even = (seed + round_number + kinds.index(kind)) % 2 == 0
            faults.append(
                Fault(
                    kind,
                    role="decode" if even else "prefill",
                    after_requests=(len(faults) + 1) * requests // (count + 1),
                    choice=rng.getrandbits(16),
                    offset_bytes=rng.choice(_OFFSETS_BYTES),
                    persistent=even,
                    silent=not even,
                )
            )
        if len(faults) >= count:
            break
    return faults[:count]
