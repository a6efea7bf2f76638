"""A cache is handed only to a request with the very same inputs, on the very same weights."""

import dataclasses

import pytest
import torch
from vllm.config.multimodal import MultiModalConfig
from vllm.multimodal.inputs import MultiModalBatchedField, MultiModalFieldElem, MultiModalKwargsItem

import kvferry
from tests.engines.vllm.scheduler.pair import MOVED, PROMPT
from tests.support.handoffs import GIVEN_UP, connector
from tests.support.models import HIDDEN
from tests.support.scheduler import fake_image


def embeddings(last_row=0.0):
    rows = torch.randn((len(PROMPT), HIDDEN), generator=torch.Generator().manual_seed(0))
    rows[-2] = last_row
    return {"prompt": None, "prompt_embeds": rows}


def image(*args, **place):
    return {"mm_features": [fake_image(*args, **place)]}


def numbered_image(number, brightness):
    pixels = MultiModalFieldElem(torch.full((3, 4, 4), brightness), MultiModalBatchedField())
    # The fake model sees the identifier, so that follows the pixels.
    feature = fake_image(f"brightness {brightness}")
    data = MultiModalKwargsItem({"pixel_values": pixels})
    return {"mm_features": [dataclasses.replace(feature, data=data, mm_hash=f"{number}-image-0")]}


def check_only_the_same_inputs_pull(pair, offered, other, same):
    params = pair.offer(**offered)
    assert pair.answer(params, **other).external_tokens == 0
    assert pair.decode.scheduler.reset_prefix_cache()
    assert pair.answer(params, **same).external_tokens == MOVED
    pair.settle(pulls={"binding": 1, "ok": 1}, offers={"pulled": 1})


DIFFERENCES = {
    "first token": ({}, {"prompt": [7, *PROMPT[1:]]}),
    "last token": ({}, {"prompt": [*PROMPT[:-1], 7]}),
    "shorter": ({}, {"prompt": PROMPT[:20]}),
    "longer": ({}, {"prompt": PROMPT * 2}),
    "salt": ({"cache_salt": "ours"}, {"cache_salt": "theirs"}),
    "no salt": ({"cache_salt": "ours"}, {}),
    "image": (image("cat"), image("dog")),
    "no image": (image("cat"), {}),
    "image's place": (image("cat"), image("cat", offset=1)),
    "embeddings": (embeddings(), embeddings(1.0)),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_other_inputs_are_recomputed_and_leave_the_offer_alone(pair, difference):
    offered, other = DIFFERENCES[difference]
    check_only_the_same_inputs_pull(pair, offered, other, same=offered)


def test_images_named_by_a_counter_are_bound_by_their_pixels(make_pair):
    pair = make_pair(prefix_caching=False)
    for engine in (pair.prefill, pair.decode):
        engine.config.model_config.multimodal_config = MultiModalConfig(mm_processor_cache_gb=0)
    offered, other, same = numbered_image(1, 0.5), numbered_image(1, 0.6), numbered_image(2, 0.5)
    check_only_the_same_inputs_pull(pair, offered, other, same)


def check_refused_by_binding(pair):
    params = pair.offer()
    assert pair.answer(params).external_tokens == 0
    with kvferry.Canceller() as canceller:
        canceller.cancel(params["ticket"])
        pair.settle(pulls={"binding": 1}, offers={"cancelled": 1})


def test_other_weights_are_refused(make_pair, models):
    check_refused_by_binding(make_pair({"model": models.llama(seed=1)}))


def test_other_inputs_end_the_offer_if_the_router_says_that_no_other_prompt_reads_it(pair):
    params = pair.offer() | {"only_prompt": True}
    assert pair.answer(params, cache_salt="theirs").external_tokens == 0
    pair.settle(pulls={"binding": 1}, offers={"cancelled": 1})


def test_other_config_overrides_are_refused(make_pair):
    check_refused_by_binding(make_pair({"hf_overrides": {"rms_norm_eps": 1e-3}}))


def test_another_weights_id_is_refused(make_pair):
    named = [{"kv": connector(weights_id=name)} for name in ("step 1", "step 2")]
    check_refused_by_binding(make_pair(*named))


def test_a_weight_update_stops_handoffs_until_the_weights_are_named(make_pair):
    pair = make_pair(tp=2, prefix_caching=False)
    engines, stale = (pair.prefill, pair.decode), pair.offer()
    pair.prefill.core.collective_rpc("reload_weights")  # It reaches every engine of a process.
    pair.run_until(lambda: not pair.prefill.held_blocks)
    assert pair.answer(stale).external_tokens == 0
    assert pair.answer(pair.offer()).external_tokens == 0
    for engine in engines:
        engine.core.collective_rpc("kvferry_set_weights_id", args=("step 2",))
    assert pair.answer(stale).external_tokens == 0
    assert pair.answer(pair.offer()).external_tokens == MOVED
    pair.settle(pulls={"weights": 2, "no_offer": 1, "ok": 1}, offers={"weights": 2, "pulled": 1})


def test_a_decode_engine_with_unnamed_weights_frees_the_offer(pair):
    pair.decode.workers[0].connector._worker._weights.set_id(None)
    assert pair.answer(pair.offer()).external_tokens == 0
    pair.settle(pulls={"weights": 1}, offers={"cancelled": 1})


def test_another_dtype_is_refused_by_name(make_pair, caplog):
    pair = make_pair({"dtype": "bfloat16"})
    assert pair.answer(pair.offer()).external_tokens == 0
    assert "dtype is 'bfloat16' at the sender and 'float32' here" in caplog.text
    pair.settle(pulls={"layout": 1}, offers={GIVEN_UP: 1})
