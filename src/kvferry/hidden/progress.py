"""How far a rank's trainer has come, and the stored form of that."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from kvferry.errors import UsageError
from kvferry.hidden.order import Order

STATE_VERSION = 1
_EPOCH, _STARTED = range(2)

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class _State(msgspec.Struct):
    version: int
    of: dict[str, Any]
    epoch: _Count
    consumed: list[tuple[_Count, _Count]]  # Half-open ranges of places in the rank's share.


class Progress:
    """The trainer writes it and DataLoader workers read it.

    It lies in shared memory, because persistent workers get the dataset only once.
    """

    def __init__(self, order: Order) -> None:
        self._order = order
        self._header = torch.zeros(2, dtype=torch.int64).share_memory_()
        self._consumed = torch.zeros(order.records, dtype=torch.bool).share_memory_()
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
        share = self._order.share(self.epoch)
        consumed = self._consumed.numpy()[share]
        if worker == 0:
            # One empty pass is right, after a state that was saved at the end of its epoch.
            if self._header[_STARTED] and len(share) and consumed.all():
                raise UsageError(f"epoch {self.epoch} is consumed; call set_epoch for the next")
            self._header[_STARTED] = 1
        # Dealt before it is filtered: the trainer may mark one worker's samples while another
        # is still starting, and that must not shift the other's.
        left: NDArray[np.int64] = share[worker::workers][~consumed[worker::workers]]
        return left

    def mark(self, indices: NDArray[np.int64]) -> None:
        if ((indices < 0) | (indices >= self._order.records)).any():
            raise UsageError("these samples did not come from this dataset")
        self._consumed.numpy()[indices] = True
        self._ever_marked = True

    def save(self, identity: Mapping[str, Any]) -> dict[str, Any]:
        consumed = self._consumed.numpy()[self._order.share(self.epoch)]
        if self._header[_STARTED] and not self._ever_marked and not consumed.all():
            raise UsageError(
                "samples were delivered but none was marked, so the state would repeat them; "
                "call mark_consumed(batch) after each step"
            )
        edges = np.flatnonzero(np.diff(consumed, prepend=False, append=False))
        ranges = [(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]
        return _plain(_State(STATE_VERSION, self._of(identity), self.epoch, ranges))

    def load(self, stored: Any, identity: Mapping[str, Any]) -> None:
        state = _read(stored)
        for name, ours in self._of(identity).items():
            if (theirs := state.of.get(name)) != ours:
                raise UsageError(f"the state has {name} {theirs!r}, and this dataset has {ours!r}")
        share = self._order.share(state.epoch)
        if not all(start < stop <= len(share) for start, stop in state.consumed):
            raise UsageError("the state is damaged: it has consumed samples that do not exist")
        self._reset(state.epoch)
        for start, stop in state.consumed:
            self._consumed.numpy()[share[start:stop]] = True

    def _of(self, identity: Mapping[str, Any]) -> dict[str, Any]:
        return _plain(self._order) | _plain(identity)

    def _reset(self, epoch: int) -> None:
        self._consumed.numpy()[:] = False
        self._header.numpy()[:] = (epoch, 0)


def _read(stored: Any) -> _State:
    version = stored.get("version") if isinstance(stored, Mapping) else None
    if version is not None and version != STATE_VERSION:
        raise UsageError(f"the state has version {version!r}; this kvferry reads {STATE_VERSION}")
    try:
        return msgspec.convert(stored, _State)
    except msgspec.ValidationError as error:
        raise UsageError(f"this is not a HiddenStateDataset's state: {error}") from None


def _plain(value: Any) -> dict[str, Any]:
    """As it comes back from JSON."""
    return dict(msgspec.json.decode(msgspec.json.encode(value)))
