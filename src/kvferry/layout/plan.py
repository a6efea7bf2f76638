"""A plan: the ordered pieces of a transfer, in a form whose size is layers plus blocks.

A piece is one block of one layer. Pieces go layer by layer, and within a layer in the order of
the block list, so two ends agree on the stream even if their memory is laid out differently.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# The columns of a span. It stands for one piece for each of blocks[FIRST : FIRST + COUNT], which
# begins at ADDRESS + block * STRIDE and is RUNS stretches of RUN_BYTES, RUN_STRIDE apart.
ADDRESS, STRIDE, RUN_BYTES, RUNS, RUN_STRIDE, FIRST, COUNT = range(7)


@dataclass(frozen=True, slots=True)
class Plan:
    spans: NDArray[np.int64]
    blocks: NDArray[np.int64]
    size_bytes: int
