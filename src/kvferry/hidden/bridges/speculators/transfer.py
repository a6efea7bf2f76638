"""Hand `speculators`' dataset the hidden states of its rows."""

from collections.abc import Sequence
from typing import Any

import torch
from datasets import load_from_disk
from hs_connectors import HiddenStatesTransfer
from speculators.train.data import build_client_item

from kvferry.hidden.bridges.planes import select_planes
from kvferry.hidden.client import HiddenStateClient
from kvferry.hidden.errors import BadSample, CaptureError
from kvferry.hidden.sample import Sample


class KVFerryTransfer(HiddenStatesTransfer):
    """Serves every row of the prepared dataset at `data_path` as if it were cached.

    When the trainer asks an engine itself, it catches any failure and trains on without the sample.
    Its look into the cache comes first and has no such net. So the fetch is made there, where the
    client's retries apply and a sample that cannot be had stops the run.
    """

    def __init__(self, client: HiddenStateClient, data_path: str, layer_ids: Sequence[int]) -> None:
        self._client = client
        self._rows = load_from_disk(data_path).with_format("torch")
        self._data_path = data_path
        self._layer_ids = tuple(layer_ids)

    def get_cached(self, file_idx: int) -> dict[str, torch.Tensor]:
        request = build_client_item(self._rows[file_idx])
        try:
            if "messages" in request:
                raise BadSample("it has media, which its token ids do not carry")
            return self._payload(self._client.fetch(request["input_ids"]))
        except (BadSample, CaptureError) as error:
            raise type(error)(f"row {file_idx} of {self._data_path}: {error}") from error

    def get_generated(self, hs_transfer_params: dict[str, Any]) -> dict[str, torch.Tensor]:
        """For a caller that sent the request itself."""
        return self._payload(self._client.pull(hs_transfer_params["handle"]))

    def delete(self, handle: str) -> None:
        self._client.release(handle)

    def _payload(self, sample: Sample) -> dict[str, torch.Tensor]:
        return {
            "token_ids": sample.token_ids,
            "hidden_states": select_planes(sample, self._layer_ids),
        }
