"""Real engines refuse a cache that other inputs, weights or layouts made, and recompute."""

import dataclasses

import pytest

import kvferry
from tests.engines.vllm.real.pair import Pair, call_workers
from tests.support.handoffs import GIVEN_UP


@pytest.fixture
def cancel():
    """A reader with another binding has no claim to release, so its router cancels."""
    with kvferry.Canceller() as canceller:
        yield lambda params: canceller.cancel(params["ticket"])


@pytest.mark.parametrize("length", [5, 100, 400])
def test_another_prompt_is_recomputed_and_leaves_the_offer_alone(pair, fresh, length):
    prompt = fresh(100)
    with pair.expecting(99, pulls={"binding": 1, "ok": 1}, offers={"pulled": 1}):
        params = pair.offer(prompt)
        pair.answer(params, fresh(length))
        pair.answer(params, prompt)


def test_only_the_same_cache_salt_pulls(pair, fresh):
    prompt = fresh(100)
    with pair.expecting(99, pulls={"binding": 2, "ok": 1}, offers={"pulled": 1}):
        params = pair.offer(prompt, cache_salt="ours")
        for salt in ("theirs", None, "ours"):
            pair.answer(params, prompt, cache_salt=salt)


@pytest.mark.slow
def test_other_weights_under_the_same_name(start, pair_with, models, fresh, cancel):
    pair, prompt = pair_with(prefill=start(model=models.llama(seed=1))), fresh()
    with pair.expecting(0, pulls={"binding": 1}, offers={"cancelled": 1}):
        pair.answer(params := pair.offer(prompt), prompt)
        cancel(params)


@pytest.mark.slow
def test_an_adapter_is_known_by_its_weights_not_its_name(start, models, fresh, cancel):
    def serving(**seeds):
        modules = [f"{name}={models.lora(seed)}" for name, seed in seeds.items()]
        return "--enable-lora", "--max-loras", 2, "--lora-modules", *modules

    # In another order, so that the engines also number the adapters differently.
    theirs, ours = serving(same=0, other=0), serving(other=1, same=0)
    started = start(*theirs), start(*ours), start(*ours, kv=None)
    pair = Pair(*(engine.wait_ready() for engine in started))
    with pair.succeeding(99):
        pair.hand_off(fresh(100), model="same")
    for offered, asked in (("other", "other"), ("same", "tiny"), ("tiny", "same")):
        prompt = fresh()
        with pair.expecting(0, pulls={"binding": 1}, offers={"cancelled": 1}):
            pair.answer(params := pair.offer(prompt, model=offered), prompt, model=asked)
            cancel(params)


@pytest.mark.long
def test_an_adapter_replaced_while_an_offer_is_out(start, models, fresh):
    def load(engine, seed):
        body = {"lora_name": "tuned", "lora_path": str(models.lora(seed)), "load_inplace": True}
        engine.post("/v1/load_lora_adapter", body).raise_for_status()

    flags = "--enable-lora", "--no-enable-prefix-caching"
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    started = start(*flags, env=env), start(*flags, env=env), start(*flags, env=env, kv=None)
    pair, prompt = Pair(*(engine.wait_ready() for engine in started)), fresh(100)
    for engine in started:
        load(engine, seed=0)
    with pair.expecting(0, pulls={"no_offer": 1}, offers={"weights": 1}):
        stale = pair.offer(prompt, model="tuned")
        for engine in started:
            load(engine, seed=1)
        pair.answer(stale, prompt, model="tuned")
    with pair.succeeding(99):
        pair.hand_off(prompt, model="tuned")


@pytest.mark.long
def test_weights_reloaded_while_an_offer_is_out(start, models, fresh):
    flags, updated = ("--no-enable-prefix-caching",), models.llama(seed=1)
    started = start(*flags), start(*flags), start(kv=None), start(kv=None, model=updated)
    prefill, decode, old_plain, new_plain = (engine.wait_ready() for engine in started)
    pair, prompt = Pair(prefill, decode, old_plain), fresh(100)

    with pair.expecting(0, pulls={"no_offer": 1}, offers={"weights": 1}):
        stale = pair.offer(prompt)
        call_workers(prefill, "reload_weights", weights_path=str(updated))
        pair.answer(stale, prompt)
    with pair.expecting(0, pulls={"no_offer": 1}, offers={"weights": 1}):
        pair.hand_off(prompt)

    call_workers(prefill, "kvferry_set_weights_id", "step 2")
    call_workers(decode, "reload_weights", weights_path=str(updated))
    pair = dataclasses.replace(pair, plain=new_plain)
    with pair.expecting(0, pulls={"weights": 1}, offers={"cancelled": 1}):
        pair.hand_off(prompt)

    call_workers(decode, "kvferry_set_weights_id", "step 2")
    with pair.succeeding(99):
        pair.hand_off(prompt)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--block-size", 64), "block_size is 64 at the sender and 32 here"),
        (("--dtype", "bfloat16"), "dtype is 'bfloat16' at the sender and 'float32' here"),
    ],
    ids=["block size", "dtype"],
)
def test_another_layout_is_refused_by_name(start, pair_with, fresh, flags, message):
    pair = pair_with(prefill=start(*flags))
    with pair.expecting(0, pulls={"layout": 1}, offers={GIVEN_UP: 1}):
        pair.hand_off(fresh())
    assert message in pair.decode.log_tail()
