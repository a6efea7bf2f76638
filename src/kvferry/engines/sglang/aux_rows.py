"""SGLang's auxiliary data: a row for each request, with its first token and its logprobs."""

from collections.abc import Sequence
from typing import Any

import torch


class AuxRows:
    """Packs SGLang's buffers into one layer beside the cache, which may be on another device.

    So SGLang also sees a first token only after it has been verified.
    """

    def __init__(self, buffers: Sequence[Any], device: Any) -> None:
        """Each of `buffers` is [rows, bytes], and `device` is the cache's."""
        self._buffers, self._sizes = buffers, [buffer.shape[1] for buffer in buffers]
        rows, size_bytes = len(buffers[0]), sum(self._sizes)
        layer = torch.zeros(rows, -(-size_bytes // 64) * 64, dtype=torch.uint8, device=device)
        self._packed = layer[:, :size_bytes]
        self.layer = layer.view(rows, 1, 1, 1, -1)

    def pack(self, row: int) -> None:
        self._packed[row].copy_(torch.cat([buffer[row] for buffer in self._buffers]))

    def unpack(self, row: int) -> None:
        parts = self._packed[row].to(self._buffers[0].device).split(self._sizes)
        torch._foreach_copy_([buffer[row] for buffer in self._buffers], parts)
