"""Real engines whose CPU caches are staged as a GPU's would be."""

import pytest

from tests.engines.vllm.real.pair import BLOCK
from tests.support.handoffs import connector


def start_staged(start, *flags, **settings):
    return start(*flags, kv=connector(force_device_path=True, **settings))


def assert_staged(*engines):
    for engine in engines:
        assert "stage the cache on cpu through host buffers" in engine.log.read_text()


@pytest.mark.slow
def test_staged_engines_hand_off_to_their_like_and_to_direct_ones(start, pair_with, fresh):
    first, second = start_staged(start, transport="tcp"), start_staged(start, transport="shm")
    for roles in (
        {"prefill": first, "decode": second},
        {"prefill": second, "decode": first},
        {"prefill": first},
        {"decode": second},
    ):
        pair, prompt = pair_with(**roles), fresh(700)
        with pair.succeeding(699):
            pair.hand_off(prompt)
        with pair.succeeding(99 + 700 % BLOCK):
            pair.hand_off(prompt + fresh(100))
    assert_staged(first, second)


@pytest.mark.long
def test_staged_tensor_parallel_engines(start, pair_with, fresh):
    prefill, decode = (start_staged(start, "--tensor-parallel-size", 2) for _ in range(2))
    pair = pair_with(prefill=prefill, decode=decode)
    with pair.succeeding(699):
        pair.hand_off(fresh(700))
    assert_staged(prefill, decode)
