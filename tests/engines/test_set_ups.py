"""Other ways to run a real engine either hand off, or are refused by name."""

import pytest

from tests.rigs.engines import EngineExited
from tests.rigs.handoffs import GIVEN_UP, connector


def test_fixed_roles(start, pair_with, fresh):
    producer, consumer = start(kv=connector("kv_producer")), start(kv=connector("kv_consumer"))
    pair = pair_with(prefill=producer, decode=consumer)
    with pair.succeeding(99):
        pair.hand_off(fresh(100))

    pair = pair_with(prefill=consumer)
    with pair.expecting(0, pulls={}, offers={}):
        assert pair.offer(fresh()) is None

    pair = pair_with(decode=producer)
    with pair.expecting(0, pulls={"role": 1}, offers={"cancelled": 1}):
        pair.hand_off(fresh())


@pytest.mark.slow
def test_tensor_parallel_engines_hand_off_to_their_like(start, pair_with, fresh):
    prefill, decode = (start("--tensor-parallel-size", 2) for _ in range(2))
    pair = pair_with(prefill=prefill, decode=decode)
    with pair.succeeding(299):
        pair.hand_off(fresh(300))

    pair = pair_with(decode=decode)
    with pair.expecting(0, pulls={"layout": 1}, offers={GIVEN_UP: 1}):
        pair.hand_off(fresh())
    assert "tensor_parallel_size is '1' at the sender and '2' here" in pair.decode.log_tail()

    pair = pair_with(prefill=prefill)
    with pair.expecting(0, pulls={"layout": 1}, offers={GIVEN_UP: 1}):
        pair.hand_off(fresh())
    assert "tensor_parallel_size is '2' at the sender and '1' here" in pair.decode.log_tail()


@pytest.mark.slow
def test_a_sliding_window_model_is_refused(start, models):
    flags = "--load-format", "dummy", "--max-model-len", 256
    engine = start(*flags, model=models.without_weights("swa"))
    with pytest.raises(EngineExited, match="does not support sliding-window attention"):
        engine.wait_ready()


@pytest.mark.slow
def test_pipeline_parallelism_is_refused(start):
    with pytest.raises(EngineExited):
        (engine := start("--pipeline-parallel-size", 2)).wait_ready()
    assert "does not support pipeline_parallel_size 2" in engine.log.read_text()


@pytest.mark.slow
def test_a_misspelt_setting_is_refused(start):
    with pytest.raises(EngineExited, match="unknown field `lease`"):
        start(kv=connector(lease=5)).wait_ready()
