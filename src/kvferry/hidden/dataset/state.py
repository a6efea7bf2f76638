"""Which records a rank gets in an epoch, and which of them its trainer has consumed."""

import warnings
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from kvferry.errors import UsageError
from kvferry.hidden.data.source import RecordSource

Uneven = Literal["exact", "pad", "drop"]


class Sharding(msgspec.Struct, frozen=True):
    """One rank's share of the records, in each epoch's order. Saved states hold its fields."""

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
        if self._epoch_size() == 0:
            raise UsageError(f"{self.records} records leave nothing for an epoch")

    def size(self) -> int:
        return len(range(self.rank, self._epoch_size(), self.world_size))

    def share(self, epoch: int) -> NDArray[np.int64]:
        """The indices of this rank's records. None comes twice, padding included."""
        indices = np.arange(self.records, dtype=np.int64)
        if self.shuffle:
            # Saved states rely on this order, and NumPy keeps only RandomState's stream fixed.
            np.random.RandomState([*divmod(self.seed, 2**32), epoch]).shuffle(indices)
        return indices[np.arange(self.rank, self._epoch_size(), self.world_size) % self.records]

    def _epoch_size(self) -> int:
        if self.uneven == "pad":
            return self.records + -self.records % self.world_size
        if self.uneven == "drop":
            return self.records - self.records % self.world_size
        return self.records


STATE_VERSION = 1
_EPOCH, _STARTED = range(2)

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class _StoredState(msgspec.Struct):
    version: int
    of: dict[str, Any]
    epoch: _Count
    consumed: list[tuple[_Count, _Count]]  # Half-open ranges of places in the rank's share.


class ResumeState:
    """The epoch and the consumed samples of one rank. The trainer writes it; workers read it.

    It is in shared memory, because persistent DataLoader workers get the dataset only once.
    """

    def __init__(self, sharding: Sharding) -> None:
        self._sharding = sharding
        self._header = torch.zeros(2, dtype=torch.int64).share_memory_()
        self._consumed = torch.zeros(sharding.records, dtype=torch.bool).share_memory_()
        self._ever_marked = False

    @property
    def epoch(self) -> int:
        return int(self._header[_EPOCH])

    def set_epoch(self, epoch: int) -> None:
        if not 0 <= epoch < 2**32:
            raise UsageError(f"there is no epoch {epoch}")
        if epoch != self.epoch:
            self._reset(epoch)

    def start(self, worker: int, workers: int) -> NDArray[np.int64]:
        """What a worker has left to deliver."""
        share = self._sharding.share(self.epoch)
        consumed = self._consumed.numpy()[share]
        if worker == 0:
            # One empty pass is right, after a state that was saved at the end of its epoch.
            if self._header[_STARTED] and len(share) and consumed.all():
                raise UsageError(f"epoch {self.epoch} is consumed; call set_epoch for the next")
            self._header[_STARTED] = 1
        # Split among workers, then filtered: the trainer may mark one worker's samples while
        # another is still starting, and that must not shift the other's.
        left: NDArray[np.int64] = share[worker::workers][~consumed[worker::workers]]
        return left

    def mark(self, indices: NDArray[np.int64]) -> None:
        if ((indices < 0) | (indices >= self._sharding.records)).any():
            raise UsageError("these samples did not come from this dataset")
        self._consumed.numpy()[indices] = True
        self._ever_marked = True

    def save(self, identity: Mapping[str, Any]) -> dict[str, Any]:
        consumed = self._consumed.numpy()[self._sharding.share(self.epoch)]
        if self._header[_STARTED] and not self._ever_marked and not consumed.all():
            raise UsageError(
                "samples were delivered but none was marked, so the state would repeat them; "
                "call mark_consumed(batch) after each step"
            )
        edges = np.flatnonzero(np.diff(consumed, prepend=False, append=False))
        ranges = [(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]
        return _plain(_StoredState(STATE_VERSION, self._of(identity), self.epoch, ranges))

    def load(self, stored: Any, identity: Mapping[str, Any]) -> None:
        state = _read(stored)
        for name, ours in self._of(identity).items():
            if (theirs := state.of.get(name)) != ours:
                raise UsageError(f"the state has {name} {theirs!r}, and this dataset has {ours!r}")
        share = self._sharding.share(state.epoch)
        if not all(start < stop <= len(share) for start, stop in state.consumed):
            raise UsageError("the state is damaged: it has consumed samples that do not exist")
        self._reset(state.epoch)
        for start, stop in state.consumed:
            self._consumed.numpy()[share[start:stop]] = True

    def load_any_reading(
        self, stored: Any, identity: Mapping[str, Any], records: RecordSource, redo_stale: bool
    ) -> list[int]:
        """Like `load`, but also takes a state whose `data_id` is of kvferry 0.1's reading.

        Returns the records that were consumed in that reading and are read differently now.
        """
        data_id = _read(stored).of.get("data_id")
        if data_id == identity["data_id"] or data_id != records.first_data_id():
            self.load(stored, identity)
            return []
        self.load(stored, {**identity, "data_id": data_id})
        stale = records.read_differently(map(int, np.flatnonzero(self._consumed.numpy())))
        if redo_stale:
            self._consumed.numpy()[stale] = False
        elif stale:
            warnings.warn(
                f"{len(stale)} of this epoch's consumed records are read differently than when the "
                f"state was saved, starting with {stale[:10]}. To get just those again, pass "
                "redo_stale=True to load_state_dict.",
                stacklevel=3,
            )
        return stale

    def _of(self, identity: Mapping[str, Any]) -> dict[str, Any]:
        return _plain(self._sharding) | _plain(identity)

    def _reset(self, epoch: int) -> None:
        self._consumed.numpy()[:] = False
        self._header.numpy()[:] = (epoch, 0)


def _read(stored: Any) -> _StoredState:
    version = stored.get("version") if isinstance(stored, Mapping) else None
    if version is not None and version != STATE_VERSION:
        raise UsageError(f"the state has version {version!r}; this kvferry reads {STATE_VERSION}")
    try:
        return msgspec.convert(stored, _StoredState)
    except msgspec.ValidationError as error:
        raise UsageError(f"this is not a HiddenStateDataset's state: {error}") from None


def _plain(value: Any) -> dict[str, Any]:
    """As it comes back from JSON."""
    return dict(msgspec.json.decode(msgspec.json.encode(value)))
