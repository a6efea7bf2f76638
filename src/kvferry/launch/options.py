"""The options of `kvferry up`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kvferry.router import Role

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class RayOptions:
    """Which Ray cluster the engines go to, and what each of them reserves there."""

    address: str = "auto"
    bundle: str = "{}"  # JSON that overrides each engine's default resources.
    wait_s: float = 30.0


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

    @property
    def counts(self) -> dict[Role, int]:
        return {"prefill": self.prefill, "decode": self.decode, "capture": self.capture}

    @property
    def engine_roles(self) -> dict[str, Role]:
        """Each engine's role, by the engine's name."""
        return {f"{role}-{i}": role for role, count in self.counts.items() for i in range(count)}
