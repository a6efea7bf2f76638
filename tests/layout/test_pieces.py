"""The copies of a one-sided read, beside a byte-by-byte walk of the two plans."""

import random

import numpy as np
import pytest

from kvferry.errors import TransferError
from kvferry.layout import Cache
from kvferry.layout.pieces import Pieces, regions_of
from kvferry.layout.plan import plan_of
from kvferry.protocol.messages import SourceAddresses
from kvferry.transport.one_sided import batches


def random_plan(rng, piece_sizes, counts):
    """Layers follow each other with no gap, and blocks often do."""
    spans, address = [], 1000
    for size, group in piece_sizes:
        runs = rng.choice([runs for runs in (1, 1, 2, 3, 4) if size % runs == 0])
        run_stride = size // runs + rng.choice((0, 5))
        spans.append((address, runs * run_stride, size // runs, runs, run_stride, group))
        address += 8 * runs * run_stride
    ids = [rng.choice([list(range(8))[:count], rng.sample(range(8), count)]) for count in counts]
    return plan_of(np.array(spans), ids)


def every_byte(plan):
    return [
        (layer, span.address + block * span.stride + run * span.run_stride + at)
        for layer, (span, (first, end)) in enumerate(plan.walk())
        for block in plan.blocks[first:end].tolist()
        for run in range(span.runs)
        for at in range(span.run_bytes)
    ]


def batches_of(plan, sources, *limits):
    return batches.batches(own := Pieces(plan), batches.read_sources(own, sources), *limits)


def test_batches_copy_each_byte_once_in_order_and_within_their_limits(monkeypatch):
    monkeypatch.setattr(batches, "_COPIES_AT_ONCE", 64)
    for seed in range(200):
        rng = random.Random(seed)
        counts = [rng.choice((0, 1, 5, 8)) for _ in range(2)]
        sizes = [(rng.choice((6, 12, 24)), rng.randrange(2)) for _ in range(rng.randint(1, 5))]
        own, theirs = random_plan(rng, sizes, counts), random_plan(rng, sizes, counts)
        limit_bytes, most = rng.choice((1, 30, 100, 1000)), rng.choice((8, 16, 64))
        left = list(zip(every_byte(own), every_byte(theirs), strict=True))
        for part, copies in batches_of(own, batches.sources_of(theirs), limit_bytes, most):
            assert len(copies) <= most and copies[:, 2].sum() == part.size_bytes
            assert Pieces(part).count == 1 or part.size_bytes <= limit_bytes
            filled = [address for (_, address), _ in left[: part.size_bytes]]
            assert [address for _, address in every_byte(part)] == filled
            for target, source, size in copies.tolist():
                layer = left[0][0][0]
                assert left[:size] == [
                    ((layer, target + i), (layer, source + i)) for i in range(size)
                ]
                del left[:size]
        assert not left, seed


def test_early_batches_are_larger_and_the_last_are_not():
    pieces = Pieces(plan_of(np.array([(0, 10, 10, 1, 0, 0)]), [list(range(64))]))
    sizes = [size_bytes for _, _, size_bytes in pieces.cuts(20, 1000, early_bytes=160)]
    assert sizes == [160, 160, 160, 80, 40, 20, 20]


@pytest.mark.parametrize("spoil", ["short", "fewer", "other sizes", "no such group"])
def test_sources_that_are_not_what_was_asked_for_are_refused(spoil):
    rng, sizes = random.Random(0), [(12, 0), (24, 0)]
    own = random_plan(rng, sizes, [3])
    sources = {
        "short": SourceAddresses(b"123", b""),
        "fewer": batches.sources_of(random_plan(rng, sizes, [2])),
        "other sizes": batches.sources_of(random_plan(rng, sizes[::-1], [3])),
        "no such group": batches.sources_of(random_plan(rng, [(12, 99)], [3])),
    }[spoil]
    with pytest.raises(TransferError, match="not those that were asked for"):
        next(batches_of(own, sources, 100, 16))


def test_layers_are_registered_together_only_if_they_overlap():
    pool = np.zeros((2, 4, 2, 8), np.uint8)
    layers = {"k": pool[0, :, 0], "v": pool[0, :, 1], "next": pool[1]}
    start = pool.ctypes.data
    assert regions_of(Cache(layers).views) == [(start, 64), (start + 64, 64)]
