"""The data-parallel ranks of an engine, where it is the router that chooses among them."""

from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvferry.protocol.prefix_keys import MAX_KEYS
from kvferry.router.health.load import Load, Reservation, Size

if TYPE_CHECKING:
    from kvferry.router.health.engine import Engine


@dataclass(eq=False)
class Rank:
    """One rank, which has a queue and a KV cache of its own."""

    engine: "Engine"
    number: int
    caches_prefixes: bool
    load: Load = field(default_factory=Load)
    # Of the prompts that it was picked for. Its status port gets them, for the other routers.
    untold_keys: deque[int] = field(default_factory=lambda: deque(maxlen=MAX_KEYS))

    @property
    def work(self) -> float:
        return self.load.work + self.load.others_seqs


class RankReservation(Reservation):
    """Room on an engine, and on the rank of it that gets the request."""

    def __init__(self, rank: Rank, size: Size, cost: float) -> None:
        super().__init__(rank.engine.load, size, cost)
        self._rank_load, self._on_rank = rank.load, Reservation(rank.load, size, 0)
        rank.load.work += cost  # To the end, since a rank's open requests are not tracked.

    def on_send(self) -> None:
        super().on_send()
        self._on_rank.on_send()

    def release(self) -> None:
        super().release()
        self._on_rank.release()
        self._rank_load.drop_work(self._cost)
