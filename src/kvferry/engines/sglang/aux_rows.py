"""SGLang's auxiliary data: a row for each request, with its first token and its logprobs."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kvferry.transport.accelerator import Accelerator


class AuxRows:
    """Packs SGLang's buffers into one layer beside the cache, which may be on another device.

    So SGLang also sees a first token only after it has been verified.
    """

    def __init__(self, buffers: Sequence[Any], device: Any) -> None:
        """Each of `buffers` is [rows, bytes], and `device` is the cache's."""
        self._buffers, self._sizes = buffers, [buffer.shape[1] for buffer in buffers]
        rows, size_bytes = len(buffers[0]), sum(self._sizes)
        self.accelerator = Accelerator(device)
        self._stream = self.accelerator.new_stream()
        with self._on_own_stream():
            layer = torch.zeros(rows, -(-size_bytes // 64) * 64, dtype=torch.uint8, device=device)
        self._packed = layer[:, :size_bytes]
        self.layer = layer.view(rows, 1, 1, 1, -1)

    def pack(self, row: int) -> None:
        with self._on_own_stream():
            self._packed[row].copy_(torch.cat([buffer[row] for buffer in self._buffers]))

    def unpack(self, row: int) -> None:
        with self._on_own_stream():
            parts = self._packed[row].cpu().split(self._sizes)
            torch._foreach_copy_([buffer[row] for buffer in self._buffers], parts)

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """On the scheduler's stream, a copy would wait for the forward pass that is running."""
        with self.accelerator.on(self._stream):
            yield
            self.accelerator.record(self._stream).synchronize()
