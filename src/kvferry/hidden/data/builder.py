"""From a record to a sample: its tokens and loss mask, and then their hidden states."""

import dataclasses
from typing import Any

import torch

from kvferry.hidden.client import HiddenStateClient
from kvferry.hidden.data.encoder import RecordEncoder
from kvferry.hidden.data.records import Record
from kvferry.hidden.sample import Sample


class SampleBuilder:
    """Turns records into samples. It is thread-safe and picklable.

    Its constructor takes the options of `RecordEncoder`, and calls an engine, so that wrong
    settings fail early.
    """

    def __init__(self, client: HiddenStateClient, **options: Any) -> None:
        self._client = client
        self.encoder = RecordEncoder(client, **options)
        # Pinned before there are copies in other processes, which would each pin their own.
        if client.source is None:
            client.fetch([0])
        assert client.source is not None
        self.source = client.source

    def sample(self, record: Record, index: int) -> Sample:
        tokens = self.encoder.encode(record)
        mask = None if tokens.loss_mask is None else torch.tensor(tokens.loss_mask)
        return dataclasses.replace(self._client.fetch(tokens.ids), loss_mask=mask, index=index)
