"""The faults of a run, from its seed."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from kvferry.router import Role

KINDS = ("kill", "terminate", "freeze", "freeze-core", "cut", "corrupt")
TRANSFER_KINDS = ("cut", "corrupt")

# Past the frame that comes before a transfer's bytes, and within any model's first blocks.
_OFFSETS_BYTES = range(4096, 32768)


@dataclass(frozen=True)
class Fault:
    kind: str
    role: Role  # Of the engine. A transfer is struck at whichever sender serves the next one.
    after_requests: int  # It waits until so many have been sent.
    choice: int  # Picks among the engines that are busy then.
    offset_bytes: int
    persistent: bool  # A reader tries a cut transfer once more. Is that cut too?


def make_schedule(seed: int, count: int, kinds: Sequence[str], requests: int) -> list[Fault]:
    """Every round has each kind once, and a kind changes sides from one round to the next."""
    rng = random.Random(f"faults {seed}")
    kinds = list(dict.fromkeys(kinds))
    faults: list[Fault] = []
    while len(faults) < count:
        turn = len(faults) // len(kinds)
        for kind in rng.sample(kinds, len(kinds)):
            even = (seed + turn + kinds.index(kind)) % 2 == 0
            faults.append(
                Fault(
                    kind,
                    role="decode" if even else "prefill",
                    after_requests=(len(faults) + 1) * requests // (count + 1),
                    choice=rng.getrandbits(16),
                    offset_bytes=rng.choice(_OFFSETS_BYTES),
                    persistent=even,
                )
            )
    return faults[:count]
