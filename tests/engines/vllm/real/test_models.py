"""Every kind of cache is handed off, between engines of like and unlike parallelism."""

import functools

import pytest
import torch

from tests.engines.vllm.real.conftest import start_on
from tests.engines.vllm.real.kinds import Fleet
from tests.engines.vllm.real.pair import call_workers, tokens
from tests.support.handoffs import prefill_params

slow, long = pytest.mark.slow, pytest.mark.long


@pytest.fixture(scope="module")
def fleet(engines, models):
    fleet = Fleet(functools.partial(start_on, engines, models), models)
    yield fleet
    fleet.close()


def case(kind, first, second, mark=long):
    return pytest.param(kind, first, second, marks=mark)


# Those of a kind are together, and share their engines.
@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        case("swa", "one", "tp2"),
        case("swa", "one", "pp2", slow),
        case("swa", "tp2", "tp2"),
        case("eagle", "one", "one"),
        case("chunked", "one", "tp2"),
        case("mamba-prefixes", "one", "tp2"),
        case("mamba-by-channel", "one", "tp2"),
        case("mamba-one-group", "one", "tp2"),
        case("conv", "one", "tp2"),
        case("gdn-prefixes", "one", "tp2"),
        case("mqa", "one", "tp2"),
        case("mqa", "tp2", "tp2"),
        case("mla", "one", "tp2", slow),
        case("mla", "tp2", "tp2"),
        case("llama", "one", "tp2"),
        case("llama", "one", "pp2"),
        case("llama", "pp2", "tp2"),
        case("ngram", "one", "one"),
        case("fp8", "one", "tp2"),
        case("gdn", "one", "pp2"),
        case("gdn", "tp2", "tp2"),
        case("mamba", "tp2", "tp2"),
        case("draft", "one", "one", slow),  # Last, since the next test uses its engines.
    ],
)
def test_there_and_back(fleet, fresh, kind, first, second):
    if kind == "fp8" and not torch.cpu._is_avx512_supported():
        pytest.skip("vLLM's fp8 cache needs AVX-512 on a CPU")
    there, back = fleet.ways(kind, first, second, fresh)
    there.check_all()
    if first != second:
        back.check_all()


@slow
def test_decode_drafts_from_the_drafts_cache_that_it_pulled(fleet, fresh):
    """No answer shows a draft's cache. How many of its guesses are right does."""
    pair = fleet.ways("draft", "one", "one", fresh)[0].pair

    def accepted():
        name = "vllm:spec_decode_num_accepted_tokens_total"
        before = pair.decode.metric(name)
        with pair.succeeding(299):
            pair.hand_off(fresh(300))
        return pair.decode.metric(name) - before

    assert accepted() >= 10
    call_workers(pair.prefill, "spoil_next_offer", "draft")
    assert accepted() < 5


@long
def test_a_window_with_options_that_count_tokens(fleet, fresh):
    pair, prompt = fleet.ways("swa", "one", "one", fresh)[0].pair, fresh(100)
    fields = {"max_tokens": 4, "min_tokens": 4}
    reply = pair.prefill.complete(prompt, kv_transfer_params=prefill_params(), **fields)
    got = tokens(pair.decode, prompt, kv_transfer_params=reply["kv_transfer_params"])
    assert got == tokens(pair.plain, prompt)

    prompt, fields = fresh(100), {"max_tokens": 1, "echo": True, "logprobs": 1}
    with pair.expecting(0, pulls={"unneeded": 1}, offers={}):
        reply = pair.prefill.complete(prompt, kv_transfer_params=prefill_params(), **fields)
        pair.answer(reply["kv_transfer_params"], prompt, **fields)
    assert len(reply["choices"][0]["logprobs"]["tokens"]) == 101
