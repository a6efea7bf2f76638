"""CRC32C in Triton: one program for each piece, with the host's result.

A CRC is linear. So each lane takes every LANES-th unit of the piece, which keeps loads coalesced,
and carries its sum over the other lanes' units as if they were zeros. At the end each lane's sum
is carried on to the end of the piece, and the lanes are XORed. Zeros before a piece change nothing,
so that is where it is padded; its seed is XORed into its first unit.
"""

import functools

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from kvferry.transport.base import crc32c_from

LANES = 256


@functools.cache
def tables(unit_bytes: int) -> NDArray[np.int32]:
    """What a round's zeros make of each byte of a sum; then, by lane, the last ones of each bit."""
    zeros = bytes(LANES * unit_bytes)
    rounds = [crc32c_from(byte << shift, zeros) for shift in (0, 8, 16, 24) for byte in range(256)]
    ends = [
        crc32c_from(1 << bit, zeros[lane * unit_bytes :])
        for bit in range(32)
        for lane in range(LANES)
    ]
    return np.array(rounds + ends, np.uint32).view(np.int32)


@triton.jit
def walk(
    rows: tl.tensor,
    table: tl.tensor,
    sums: tl.tensor,
    UNIT: tl.constexpr,
    COPY: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A row is: address, packed address, seed, and in units the size, a run and its stride."""
    row = rows + tl.program_id(0).to(tl.int64) * 6
    piece = tl.load(row).to(tl.pointer_type(UNIT))
    packed = tl.load(row + 1).to(tl.pointer_type(UNIT))
    seed = tl.load(row + 2).to(tl.int32)
    units = tl.load(row + 3).to(tl.int32)
    run_units = tl.load(row + 4).to(tl.int32)
    run_stride = tl.load(row + 5)

    lane = tl.arange(0, LANES)
    state = tl.zeros([LANES], tl.int32)
    at = units - (units + LANES - 1) // LANES * LANES
    while at < units:
        index = at + lane
        real = index >= 0
        place = piece + (index // run_units).to(tl.int64) * run_stride + index % run_units
        if COPY == 2:
            unit = tl.load(packed + index, mask=real, other=0)
            tl.store(place, unit, mask=real)
        else:
            unit = tl.load(place, mask=real, other=0)
        if COPY == 1:
            tl.store(packed + index, unit, mask=real)
        carried = unit.to(tl.int32) ^ tl.where(index == 0, seed, 0)
        for byte in tl.static_range(4):
            carried ^= tl.load(table + 256 * byte + ((state >> (8 * byte)) & 255))
        state = carried
        at += LANES

    ended = tl.zeros([LANES], tl.int32)
    for bit in tl.static_range(32):
        ended ^= tl.load(table + 1024 + bit * LANES + lane) * ((state >> bit) & 1)
    tl.store(sums + tl.program_id(0), tl.xor_sum(ended, 0))
