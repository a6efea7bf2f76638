"""On real engines, a handoff gives one plain engine's answer from exactly the tokens it moved."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import kvferry
from tests.engines.vllm.real.pair import BLOCK, Pair, call_workers, tokens
from tests.support.handoffs import prefill_params
from tests.support.models import KV_WIDTH, LAYERS, REAL_MODEL

BLOCK_BYTES = BLOCK * LAYERS * 2 * KV_WIDTH * 4


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_each_transport_moves_the_prompts_blocks(pair, tcp_pair, fresh, transport):
    pair, prompt = {"shm": pair, "tcp": tcp_pair}[transport], fresh(100)
    size_bytes = pair.decode.metric("kvferry_pulled_bytes_total", transport=transport)
    pulled = pair.decode.metric("kvferry_pulled_tokens_total")
    with pair.succeeding(99):
        params = pair.offer(prompt)
        pair.prefill.wait_metric("kvferry_held_blocks", 4)
        pair.answer(params, prompt)
    size_bytes += 4 * BLOCK_BYTES
    assert pair.decode.metric("kvferry_pulled_bytes_total", transport=transport) == size_bytes
    assert pair.decode.metric("kvferry_pulled_tokens_total") == pulled + 99


def test_the_comparison_fails_when_the_offered_cache_is_spoiled(pair, fresh):
    """The negative control: decode really answers from what prefill holds."""
    prompt = fresh(100)
    with pair.succeeding(99):
        params = pair.offer(prompt)
        call_workers(pair.prefill, "spoil_cache")
        with pytest.raises(AssertionError, match=r"assert \[\["):
            pair.answer(params, prompt)


@pytest.mark.slow
def test_a_real_model_chats_as_one_engine_does(start):
    started = [start(model=REAL_MODEL), start(model=REAL_MODEL), start(model=REAL_MODEL, kv=None)]
    pair = Pair(*(engine.wait_ready() for engine in started))
    messages = [{"role": "user", "content": "The ferry is called Marigold. What is it called?"}]

    def chat(engine, **fields):
        body = {"messages": messages, "temperature": 0, "max_tokens": 16} | fields
        return engine.post("/v1/chat/completions", body).raise_for_status().json()

    expected = chat(pair.plain)
    with pair.succeeding(expected["usage"]["prompt_tokens"] - 1):
        reply = chat(pair.prefill, max_tokens=1, kv_transfer_params=prefill_params())
        answer = chat(pair.decode, kv_transfer_params=reply["kv_transfer_params"])
    assert answer["choices"][0]["message"] == expected["choices"][0]["message"]
    assert "Marigold" in answer["choices"][0]["message"]["content"]


@pytest.mark.parametrize("length", [2, BLOCK - 1, BLOCK, BLOCK + 1, BLOCK + 2, 2 * BLOCK + 1])
def test_prompt_lengths_around_a_block(pair, fresh, length):
    with pair.succeeding(length - 1):
        pair.hand_off(fresh(length))


def test_a_prompt_of_one_token_moves_nothing(pair, fresh):
    with pair.expecting(0, pulls={}, offers={}):
        pair.hand_off(fresh(1))


def test_a_prompt_of_several_chunks(pair, fresh):
    with pair.succeeding(899):
        pair.hand_off(fresh(900))


def test_prefill_that_ends_on_eos(pair, fresh):
    prompt, eos = fresh(100), 2
    with pair.succeeding(99):
        reply = pair.prefill.complete(
            prompt, allowed_token_ids=[eos], kv_transfer_params=prefill_params()
        )
        assert reply["choices"][0]["finish_reason"] == "stop"
        pair.answer(reply["kv_transfer_params"], prompt)


@pytest.mark.parametrize("lengths", [(100, 100), (5, 300), (300, 5), (1, 40, 70)])
def test_each_prompt_of_a_batch_gets_its_own_cache(pair, fresh, lengths):
    with pair.succeeding(sum(lengths) - len(lengths), sum(length > 1 for length in lengths)):
        pair.hand_off([fresh(length) for length in lengths], kvferry.new_id())


@pytest.mark.parametrize("named", [True, False])
def test_every_samples_blocks_come_back(pair, fresh, named):
    # Shorter than a block, so that neither sample can take it from the other's prefix cache.
    # vLLM refuses n > 1 at temperature 0; top_k keeps it greedy.
    with pair.succeeding(2 * (BLOCK - 2), 2):
        handoff = kvferry.new_id() if named else None
        pair.hand_off(fresh(BLOCK - 1), handoff, n=2, temperature=1, top_k=1)


def test_a_partial_prefix_hit_pulls_only_the_rest(pair, fresh):
    head = fresh(2 * BLOCK)
    pair.answer(None, [*head, 7])
    with pair.succeeding(20 * 39, 20):
        for _ in range(20):
            pair.hand_off(head + fresh(40), max_tokens=4)


def test_a_whole_prefix_hit_pulls_nothing_and_frees_the_offer(pair, fresh):
    prompt = fresh(2 * BLOCK + 1)
    with pair.succeeding(2 * BLOCK):
        pair.hand_off(prompt)
    with pair.expecting(0, pulls={"unneeded": 20}, offers={"declined": 20}):
        for _ in range(20):
            pair.hand_off(prompt, max_tokens=4)


def test_prompt_logprobs_come_from_decode_and_free_the_offer(pair, fresh):
    prompt = fresh(100)
    with pair.expecting(0, pulls={"unneeded": 1}, offers={"declined": 1}):
        pair.answer(pair.offer(prompt), prompt, prompt_logprobs=1)


def test_concurrent_handoffs_that_do_not_all_fit(pair, fresh):
    with pair.succeeding(8 * 249, 8), ThreadPoolExecutor(8) as pool:
        list(pool.map(pair.hand_off, [fresh(250) for _ in range(8)]))


def test_decode_preempted_after_its_pull(pair, fresh):
    # The three prompts fit decode's cache together, and their answers do not.
    prompts, preemptions = [fresh(380) for _ in range(3)], "vllm:num_preemptions_total"
    before = pair.decode.metric(preemptions)
    with pair.succeeding(3 * 379, 3):
        params = pair.offer(prompts, kvferry.new_id())
        got = tokens(pair.decode, prompts, kv_transfer_params=params, max_tokens=80)
    assert pair.decode.metric(preemptions) > before
    assert got == [tokens(pair.plain, prompt, max_tokens=80)[0] for prompt in prompts]


def test_the_layout_names_backend_and_instruction_set(pair):
    (packings,) = call_workers(pair.prefill, "declared_packings")
    (packing,) = set(packings)
    backend, _, instruction_set = packing.partition("/")
    assert backend == "CPU_ATTN"
    assert instruction_set in ("vec", "vec16", "amx", "neon", "rvv", "vxe", "vsx")
