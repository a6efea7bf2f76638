"""`HiddenStateDataset`: the samples of a sequence of records, shared among ranks and workers."""

import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from kvferry.errors import UsageError
from kvferry.hidden.client import HiddenStateClient
from kvferry.hidden.data.builder import SampleBuilder
from kvferry.hidden.data.files import RecordFile
from kvferry.hidden.data.prefetch import prefetched
from kvferry.hidden.data.source import RecordSource
from kvferry.hidden.dataset.state import ResumeState, Sharding, Uneven
from kvferry.hidden.errors import BadSample
from kvferry.hidden.sample import Sample
from kvferry.transfer.lifetime import Closable

MAX_PREFETCH = 256


class HiddenStateDataset(IterableDataset, Closable):  # type: ignore[misc]
    """Yields a `Sample` for each record of `data`, once an epoch across all workers and ranks.

    `data` is a sequence of records, or the path of a file, a folder or a glob, as described in
    docs/training-data.md. Nothing is ever skipped: an engine's fault is retried until `timeout_s`,
    and a record that cannot work raises `BadSample`. docs/hidden-states.md describes every option.
    """

    def __init__(
        self,
        data: Any,
        url: str,
        *,
        tokenizer: Any = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        assistant_mask: bool = True,
        max_tokens: int | None = None,
        truncate: bool = False,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        uneven: Uneven | None = None,
        prefetch: int = 4,
        data_id: str | None = None,
        model: str | None = None,
        secret: str | None = None,
        api_key: str | None = None,
        transport: str = "auto",
        trusted_network: bool = False,
        timeout_s: float = 300,
    ) -> None:
        if not 1 <= prefetch <= MAX_PREFETCH:
            raise UsageError(f"prefetch must be from 1 to {MAX_PREFETCH}, not {prefetch}")
        self._data = RecordSource(_as_sequence(data))
        self._data_id = data_id
        self._prefetch = prefetch
        rank, world_size = _rank_and_world_size(rank, world_size)
        count = len(self._data)
        split = uneven or "exact"
        self._sharding = Sharding(count, bool(shuffle), int(seed), rank, world_size, split)
        if uneven is None and count % world_size:
            warnings.warn(
                f"{count} records do not divide among {world_size} ranks, and ranks that step "
                "together hang if one has a batch more. Choose uneven='pad', 'drop' or 'exact'.",
                stacklevel=2,
            )
        self._state = ResumeState(self._sharding)
        self._client = HiddenStateClient(
            url,
            model=model,
            secret=secret,
            api_key=api_key,
            transport=transport,
            trusted_network=trusted_network,
            timeout_s=timeout_s,
        )
        try:
            self._builder = SampleBuilder(
                self._client,
                tokenizer=tokenizer,
                chat_template_kwargs=chat_template_kwargs,
                assistant_mask=assistant_mask,
                max_tokens=max_tokens,
                truncate=truncate,
            )
        except BaseException:
            self.close()
            raise
        self.source = self._builder.source

    def __len__(self) -> int:
        """How many samples this rank gets in a whole epoch."""
        return self._sharding.size()

    def __iter__(self) -> Iterator[Sample]:
        worker = get_worker_info()
        left = self._state.start(*((worker.id, worker.num_workers) if worker else (0, 1)))
        yield from prefetched(self._sample, map(int, left), self._prefetch)

    @property
    def epoch(self) -> int:
        return self._state.epoch

    def set_epoch(self, epoch: int) -> None:
        """Call it before each pass. Naming the current epoch keeps what was consumed of it."""
        self._state.set_epoch(epoch)

    def mark_consumed(self, batch: Any) -> None:
        """Note that the trainer has used a batch from `collate`, samples, or their indices.

        Only the trainer can know: what the dataset has yielded may still lie in a worker's queue.
        """
        self._state.mark(np.array(_indices(batch), dtype=np.int64))

    def state_dict(self) -> dict[str, Any]:
        """This rank's epoch and what was marked consumed of it. It is small and JSON-safe."""
        return self._state.save(self._identity())

    def load_state_dict(self, state: Mapping[str, Any], *, redo_stale: bool = False) -> list[int]:
        """Resume from a state, which must be of the same data, order, rank and source.

        Returns the consumed records that were read differently when the state was saved. With
        `redo_stale`, they come again.
        """
        return self._state.load_any_reading(state, self._identity(), self._data, redo_stale)

    def close(self) -> None:
        self._client.close()

    def _sample(self, index: int) -> Sample:
        try:
            return self._builder.sample(self._data[index], index)
        except BadSample as error:
            raise BadSample(f"{self._data.place(index)}: {error}") from None

    def _identity(self) -> dict[str, Any]:
        if self._data_id is None:
            self._data_id = self._data.data_id()
        return {"data_id": self._data_id, **msgspec.to_builtins(self.source)}


def _as_sequence(data: Any) -> Any:
    if isinstance(data, str | os.PathLike):
        return RecordFile(data)
    if isinstance(data, Mapping):
        raise UsageError("data is a mapping; pass one of its splits or columns")
    if hasattr(data, "iloc"):
        raise UsageError("data is indexed by label; pass frame.to_dict('records') or a list")
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise UsageError(
            f"data must be a path, or have a length and be indexable; a {type(data).__name__} "
            "can be neither shared among ranks nor resumed"
        )
    return data


def _rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is not None and world_size is not None:
        return int(rank), int(world_size)
    if rank is not None or world_size is not None:
        raise UsageError("give both rank and world_size, or neither")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    if os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
        # Every rank would silently train on all the data.
        raise UsageError(
            "WORLD_SIZE is set but torch.distributed is not initialized; "
            "initialize it first, or give rank and world_size"
        )
    return 0, 1


def _indices(batch: Any) -> list[int]:
    if isinstance(batch, Mapping):
        batch = batch.get("index")
    elif isinstance(batch, Sample):
        batch = batch.index
    if hasattr(batch, "tolist"):
        batch = batch.tolist()
    if isinstance(batch, list | tuple):
        return [index for item in batch for index in _indices(item)]
    if type(batch) is not int:
        raise UsageError("mark_consumed takes a batch with an 'index', samples, or their indices")
    return [batch]
