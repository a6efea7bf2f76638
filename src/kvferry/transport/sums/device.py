"""Checksums over a device's memory, on a stream of their own. Only the sums reach the host."""

from typing import Any

import numpy as np
import torch
import triton.language as tl

from kvferry.layout.pieces import Integers, sizes_of
from kvferry.transport.base import Flow, crc32c_from
from kvferry.transport.sums import kernel
from kvferry.transport.sums.base import Copy

_UNITS = {4: tl.int32, 1: tl.uint8}


class DeviceSums:
    batch_bytes = 64 << 20

    def __init__(self, device: Any) -> None:
        self.device, self.index = device, device.index or 0
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream(device)
        with self._module.stream(self._stream):
            self._tables = {size: torch.tensor(kernel.tables(size)).to(device) for size in _UNITS}
        self._check()

    def add(self, rows: Integers, flow: Flow, copy: Copy = Copy.NONE, packed: int = 0) -> None:
        flow.raise_if_stopped()
        address, _, run_bytes, _, run_stride, _ = rows.T
        unit = 1 if ((address | run_bytes | run_stride | packed) & 3).any() else 4
        sizes, (seed, step) = sizes_of(rows), flow.next_seeds()
        seeds = (seed + np.arange(len(rows)) * step).astype(np.int32)
        places = address, packed + np.cumsum(sizes) - sizes, seeds
        table = np.stack([*places, sizes // unit, run_bytes // unit, run_stride // unit], axis=1)
        self.enter()
        with self._module.stream(self._stream):
            sums = torch.empty(len(rows), dtype=torch.int32, device=self.device)
            arguments = torch.from_numpy(table).to(self.device), self._tables[unit], sums
            kernel.walk[(len(rows),)](*arguments, _UNITS[unit], int(copy), kernel.LANES)
            flow.add_sums(sums.cpu().numpy().tobytes())  # The copy waits for this stream alone.

    def enter(self) -> None:
        self._module.set_device(self.device)

    def scratch(self, size_bytes: int) -> tuple[Any, int]:
        # From this stream's pool, where no queued work of the engine's can have a claim on it.
        with self._module.stream(self._stream):
            memory = torch.empty(size_bytes, dtype=torch.uint8, device=self.device)
        return memory, memory.data_ptr()

    def _check(self) -> None:
        """Compile the kernel now and not in a pull, and see that this device gets it right."""
        data = np.random.default_rng(0).integers(256, size=5000, dtype=np.uint8)
        expected = Flow(7, 1)
        expected.add_sums(np.uint32(crc32c_from(7, data.tobytes())).tobytes())
        with self._module.stream(self._stream):
            piece, packed = (torch.tensor(data).to(self.device) for _ in range(2))
        rows = np.array([[piece.data_ptr(), 0, len(data), 1, 0, 0]], np.int64)
        for copy in Copy:
            try:
                self.add(rows, flow := Flow(7, 1), copy, packed.data_ptr())
            except Exception as error:  # Triton has no common base for its errors.
                raise OSError(f"Triton cannot run on {self.device}: {error!r:.300}") from error
            if flow.seal != expected.seal:
                raise OSError(f"the checksum kernel gives wrong results on {self.device}")
