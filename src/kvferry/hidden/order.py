"""Which records a rank gets in an epoch, and in what order."""

from typing import Literal, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvferry.errors import UsageError

Uneven = Literal["exact", "pad", "drop"]


class Order(msgspec.Struct, frozen=True):
    records: int
    shuffle: bool
    seed: int
    rank: int
    world_size: int
    uneven: Uneven

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise UsageError(f"there is no rank {self.rank} in a world of {self.world_size}")
        if not 0 <= self.seed < 2**64:
            raise UsageError(f"seed must be from 0 to 2**64 - 1, not {self.seed}")
        if self.uneven not in get_args(Uneven):
            raise UsageError(f"uneven must be 'exact', 'pad' or 'drop', not {self.uneven!r}")
        if self._dealt() == 0:
            raise UsageError(f"{self.records} records leave nothing for an epoch")

    def size(self) -> int:
        return len(range(self.rank, self._dealt(), self.world_size))

    def share(self, epoch: int) -> NDArray[np.int64]:
        """The indices of this rank's records. None comes twice, padding included."""
        indices = np.arange(self.records, dtype=np.int64)
        if self.shuffle:
            # Saved states rely on this order, and NumPy keeps only RandomState's stream fixed.
            np.random.RandomState([*divmod(self.seed, 2**32), epoch]).shuffle(indices)
        return indices[np.arange(self.rank, self._dealt(), self.world_size) % self.records]

    def _dealt(self) -> int:
        if self.uneven == "pad":
            return self.records + -self.records % self.world_size
        if self.uneven == "drop":
            return self.records - self.records % self.world_size
        return self.records
