"""Ranks, admission and drains on real SGLang engines, behind a router with two workers."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.engines.sglang.routed import (
    COMPLETIONS,
    GENERATE,
    GREEDY,
    MESSAGES,
    PULLED,
    SECRET,
    STREAM,
    chat,
    chunks_of,
    generated,
    generated_by,
    gist,
    gist_of,
    routed,
    sampled,
)
from tests.engines.sglang.test_real_set_ups import LATENT_ON_CPU
from tests.launch.command import Command
from tests.support.models import random_prompt
from tests.support.waiting import wait_until

ADMIN_KEY = "the-tests-own-admin-key"
MAX_SEQS = 3
LONG = {"max_new_tokens": 64}


def uncached():
    """Usage counts cached tokens, and the plain engine has seen other prompts than a rank has."""
    return {"cache_salt": os.environ["PYTEST_CURRENT_TEST"]}


@pytest.fixture(scope="module")
def start(sglang_engines, models):
    def start(role, *flags, **options):
        flags = ("--served-model-name", "tiny", "--enable-cache-report", *flags)
        flags += ("--admin-api-key", ADMIN_KEY)
        return sglang_engines.start(models.llama(), role, *flags, env=SECRET, **options)

    return start


@pytest.fixture(scope="module")
def plain(start):
    return start(None)


@pytest.fixture(scope="module")
def router(start, plain, tmp_path_factory):
    prefill = start("prefill", "--dp-size", 2)
    decodes = [start("decode", "--max-running-requests", MAX_SEQS) for _ in range(2)]
    folder = tmp_path_factory.mktemp("router")
    with routed(plain, [prefill], decodes, folder, "--workers", 2) as router:
        router.prefill, router.decodes = prefill, decodes
        yield router


def drain(router, engine, draining=True):
    order, key = {"url": engine.url, "draining": draining}, SECRET["KVFERRY_SECRET"]
    headers = {"Authorization": f"Bearer {key}"}
    router.http.post("/control/engine", json=order, headers=headers).raise_for_status()


def administer(engine, path, **fields):
    engine.post(path, fields, headers={"Authorization": f"Bearer {ADMIN_KEY}"}).raise_for_status()


@contextmanager
def slowed(engine):
    administer(engine, "/slow_down", forward_sleep_time=0.25)
    try:
        yield
    finally:
        with suppress(httpx.TransportError):  # The test may have ended it.
            administer(engine, "/slow_down", forward_sleep_time=None)


@contextmanager
def streaming_on(router, source, other, path, body):
    """A stream that `source` has begun and is slow to finish. The rest comes after the block."""
    drain(router, other)
    with slowed(source), router.http.stream("POST", path, json=body) as reply:
        chunks = chunks_of(reply.iter_lines())
        everything = [next(chunks) for _ in range(3)]
        drain(router, other, False)
        yield everything
        everything += chunks


def next_turn(router, tokens, seed):
    """Adds a turn to a conversation. Returns how much of it was cached, and the decode rank."""
    tokens += random_prompt(100, seed)
    # On a connection of its own, which may go to another worker.
    url, body = f"{router.http.base_url}{GENERATE}", sampled() | {"input_ids": tokens}
    reply = httpx.post(url, json=body, timeout=120, trust_env=False).json()
    tokens += reply["output_ids"]
    return reply["meta_info"]["cached_tokens"], reply["meta_info"]["dp_rank"]


def check_conversations(router, prefill, seed, cached_of_answer=0, count=5):
    """Each later turn finds all of the one before. Returns the decode ranks of each turn."""
    before = [prefill.metric("kvferry_offers_total", dp_rank=rank) for rank in "01"]
    conversations, ranks = [[] for _ in range(count)], []
    for turn in range(3):
        seeds = range(seed + turn * count, seed + (turn + 1) * count)
        results = [next_turn(router, *one) for one in zip(conversations, seeds, strict=True)]
        expected = turn and 108 * turn - 8 + cached_of_answer
        assert [cached for cached, _ in results] == [expected] * count
        ranks.append([rank for _, rank in results])
    prefill.wait_metric("kvferry_offers_total", sum(before) + 3 * count)
    for rank, earlier in zip("01", before, strict=True):
        assert prefill.metric("kvferry_offers_total", dp_rank=rank) > earlier
    return ranks


def test_a_conversations_later_turns_hit_their_prefill_ranks_cache(router):
    check_conversations(router, router.prefill, 100)


def test_so_do_those_of_the_anthropic_client(router):
    import anthropic

    url = str(router.http.base_url)
    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as client:
        messages, last = [], 0
        for turn in range(4):
            messages += chat(f"Tell me of ferry {turn}, its crew and its harbour. " * 8)["messages"]
            usage = client.messages.create(model="tiny", max_tokens=4, messages=messages).usage
            messages.append({"role": "assistant", "content": "Aye."})
            cached = usage.cache_read_input_tokens or 0
            assert cached >= last
            last = cached + usage.input_tokens


def test_a_prompts_samples_find_one_prefill_ranks_cache_warm(router):
    body = sampled(n=4) | {"input_ids": random_prompt(40, 1)}  # Too short to have keys.
    replies = router.http.post(GENERATE, json=body).json()
    assert [reply["meta_info"]["cached_tokens"] for reply in replies] == [0, 39, 39, 39]


def test_requests_wait_in_the_router_while_the_engines_are_full(router):
    def queued():
        lines = router.http.get("/metrics").text.splitlines()
        return sum(float(one.split()[-1]) for one in lines if "_queue_depth{" in one)

    bodies = [sampled(**LONG) | {"input_ids": random_prompt(20, 20 + n)} for n in range(8)]
    with ThreadPoolExecutor(len(bodies)) as pool:
        with slowed(router.decodes[0]), slowed(router.decodes[1]):
            asks = [pool.submit(router.http.post, GENERATE, json=body) for body in bodies]

            def is_full():
                loads = [engine["outstanding"] for engine in router.status()["engines"][1:]]
                assert max(loads) <= MAX_SEQS
                return loads == [MAX_SEQS] * 2 and queued() == len(bodies) - 2 * MAX_SEQS

            wait_until(is_full, "both engines to be full, and the rest to wait", 30, 0.05)
        assert all(generated_by(ask.result())[None]["completion_tokens"] == 64 for ask in asks)


@pytest.mark.parametrize("path", [GENERATE, pytest.param(COMPLETIONS, marks=pytest.mark.long)])
def test_a_drain_moves_a_stream(router, path, tmp_path):
    (source, target), text = router.decodes, f"The ferry left for {path} at dawn, and"
    body = sampled(**LONG) | {"text": text, "stream": True, "return_logprob": True}
    body = body if path == GENERATE else GREEDY | STREAM | {"prompt": text, "max_tokens": 64}
    body |= uncached()
    before, pulled = router.status(), target.metric(PULLED)
    with streaming_on(router, source, target, path, body) as chunks:
        words = ["drain", source.url, "--url", router.http.base_url]
        drain(router, source)
        with Command(words, tmp_path, SECRET) as command:
            assert command.wait_exit() == 0, command.output
    drain(router, source, False)
    expected = router.plain.post(path, body)
    if path == GENERATE:
        assert generated(chunks) == generated_by(expected)
    else:
        assert gist(chunks) == gist_of(expected)
    assert len({chunk.get("meta_info", chunk)["id"] for chunk in chunks}) == 1
    after = router.status()
    changes = [after[name] - before[name] for name in ("moves", "resumes", "retries", "errors")]
    assert changes == [1, 0, 0, 0] and target.metric(PULLED) > pulled


@pytest.mark.long
@pytest.mark.parametrize("streams", [False, True])
def test_an_aborted_message_is_no_finished_turn(router, streams):
    source, other = router.decodes
    body = chat("Ahoy") | {"model": "tiny", "max_tokens": 48, "temperature": 0, "stream": streams}
    drain(router, other)
    with ThreadPoolExecutor() as pool, slowed(source):
        pulled = source.metric(PULLED)
        asking = pool.submit(router.http.post, MESSAGES, json=body)
        wait_until(lambda: source.metric(PULLED) > pulled, "the handoff")
        drain(router, other, False)
        administer(source, "/abort_request", abort_all=True)
        reply = asking.result()
    assert "end_turn" not in reply.text
    assert '"stop_reason":"max_tokens"' in reply.text or (streams and "stream_cut" in reply.text)


@pytest.mark.long
def test_a_second_router_finds_the_rank_too(router, tmp_path):
    conversations = [[] for _ in range(6)]
    for seed, tokens in enumerate(conversations, 200):
        next_turn(router, tokens, seed)
    with routed(router.plain, [router.prefill], router.decodes, tmp_path) as second:
        # Not in the first router's order, in which taking turns would also find them.
        for seed in (1, 3, 5, 0, 2, 4):
            assert next_turn(second, conversations[seed], 210 + seed)[0] == 100


@pytest.mark.long
def test_a_conversation_keeps_to_a_decode_rank_that_has_a_cache(plain, start, tmp_path):
    flags = "--dp-size", 2
    prefill = start("prefill", *flags)
    decode = start("decode", *flags, "--disaggregation-decode-enable-radix-cache")
    with routed(plain, [prefill], [decode], tmp_path) as own:
        first, *later = check_conversations(own, prefill, 300, cached_of_answer=7)
        assert set(first) == {0, 1} and later == [first] * 2
    prefill.kill()
    decode.kill()


@pytest.mark.long
def test_later_turns_hit_the_cache_with_dp_attention(own_sglang_engines, models, tmp_path):
    # On a CPU, SGLang's Llama cannot run an idle rank, and the all-to-all has no kernel.
    flags = "--tp-size", 2, "--attn-dp-size", 2, "--no-enable-tp-lm-head-all-to-all"
    flags += "--json-model-override-args", json.dumps(LATENT_ON_CPU)
    prefill, decode = (
        own_sglang_engines.start(models.seeded("mla"), role, *flags, env=SECRET)
        for role in ("prefill", "decode")
    )
    with routed(prefill, [prefill], [decode], tmp_path) as own:  # Nothing asks a plain engine.
        assert set(check_conversations(own, prefill, 300, count=3)[0]) == {0, 1}


@pytest.mark.long
@pytest.mark.parametrize("is_incremental", [False, True])
@pytest.mark.parametrize("params", [{}, {"frequency_penalty": 0.5}], ids=["continued", "replayed"])
def test_generate_goes_on_when_decode_is_killed(router, start, is_incremental, params, tmp_path):
    flags = ["--incremental-streaming-output"] * is_incremental
    source, other = (start("decode", *flags) for _ in range(2))
    body = sampled(**LONG, **params) | {"text": "A ferry", "stream": True, "return_logprob": True}
    with routed(router.plain, [router.prefill], [source, other], tmp_path) as own:
        with streaming_on(own, source, other, GENERATE, body) as events:
            source.kill()
        expected = generated_by(router.plain.post(GENERATE, body))
        assert generated(events, is_incremental) == expected and own.status()["resumes"] == 1
        assert (other.metric(PULLED) > expected[None]["prompt_tokens"]) == (not params)
    other.kill()


@pytest.mark.long
def test_an_engine_that_gets_sigterm_finishes_its_streams(router, start, tmp_path):
    source, other = start("decode"), router.decodes[0]
    body = GREEDY | STREAM | chat("Describe a ferry.") | uncached() | {"max_tokens": 32}
    with routed(router.plain, [router.prefill], [source, other], tmp_path) as own:
        with streaming_on(own, source, other, "/v1/chat/completions", body) as chunks:
            os.kill(source.pid, signal.SIGTERM)
            own.wait_states("ready", "down", "ready")
            own.check(COMPLETIONS, GREEDY | {"prompt": random_prompt(50, 2)})
        assert gist(chunks) == gist_of(router.plain.post("/v1/chat/completions", body))
        assert [own.status()[name] for name in ("resumes", "retries", "errors")] == [0, 0, 0]
