"""On real engines a fault costs time, never the request or a block."""

import http.client
import json
import os
import signal

import pytest

from tests.engines.vllm.real.pair import BLOCK, CACHE_BLOCKS
from tests.support.handoffs import GIVEN_UP, Proxy, connector
from tests.support.waiting import wait_until


def test_a_flipped_bit_is_recomputed_and_not_cached(tcp_pair, fresh):
    pair, prompt = tcp_pair, fresh()
    expecting = pair.expecting(0, pulls={"checksum": 1}, offers={"declined": 1})
    with Proxy(pair.offer(prompt), flip=True) as proxy, expecting:
        pair.answer(proxy.params, prompt)
        pair.answer(None, prompt)


def test_a_client_hangs_up_during_the_pull(tcp_pair, fresh):
    pair, prompt = tcp_pair, fresh()
    # vLLM both aborts the request and reports it as rejected, and either may end the offer.
    expecting = pair.expecting(0, pulls={"cancelled": 1}, offers={GIVEN_UP: 1})
    with Proxy(pair.offer(prompt)) as proxy, expecting:
        before = pair.decode.metric("kvferry_pulls_total", outcome="cancelled")
        client = http.client.HTTPConnection("127.0.0.1", pair.decode.port)
        body = json.dumps({"prompt": prompt, "kv_transfer_params": proxy.params})
        client.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        wait_until(proxy.reached.is_set, "the pull to begin")
        client.close()
        pair.decode.wait_metric("kvferry_pulls_total", before + 1, outcome="cancelled")
        proxy.resume.set()
        pair.answer(None, prompt)


def test_a_request_that_decode_rejects_frees_prefill(pair, fresh):
    prompt = fresh()
    with pair.expecting(0, pulls={}, offers={"cancelled": 1}):
        body = {"prompt": prompt, "logprobs": 1000, "kv_transfer_params": pair.offer(prompt)}
        assert pair.decode.post("/v1/completions", body).status_code == 400


def test_a_batch_with_no_handoff_id_is_pulled_whole(pair, fresh):
    # As behind another router, which passes on only the first prompt's ticket.
    with pair.succeeding(39 + 299, count=2):
        pair.hand_off([fresh(40), fresh(300)])


@pytest.mark.slow
def test_offers_that_nobody_pulls_expire(start, pair_with, fresh):
    pair = pair_with(prefill=start(kv=connector(lease_s=4)))

    prompt = fresh()
    with pair.expecting(0, pulls={}, offers={"expired": 1}):
        params = pair.offer(prompt)
    for _ in range(2):  # Together they overwrite every block.
        pair.prefill.complete(fresh(BLOCK * CACHE_BLOCKS // 2), max_tokens=1)
    with pair.expecting(0, pulls={"no_offer": 1}, offers={}):
        pair.answer(params, prompt)


@pytest.mark.slow
def test_a_stopping_prefill_engine_serves_its_offer(start, pair_with, fresh):
    pair = pair_with(prefill=start("--shutdown-timeout", 120))
    prompt, source = fresh(100), {"source": "external_kv_transfer"}
    moved = pair.decode.metric("vllm:prompt_tokens_by_source_total", **source)
    params = pair.offer(prompt)
    os.kill(pair.prefill.pid, signal.SIGTERM)
    wait_until(lambda: "EngineCore: start mode=drain" in pair.prefill.log_tail(), "the drain")
    pair.answer(params, prompt)
    pair.decode.wait_metric("vllm:prompt_tokens_by_source_total", moved + 99, **source)
    wait_until(lambda: not pair.prefill.alive, "prefill to end once its offer is gone", 60)

    unreachable = pair.decode.metric("kvferry_pulls_total", outcome="unreachable")
    pair.answer(params, prompt)
    pair.decode.wait_metric("kvferry_pulls_total", unreachable + 1, outcome="unreachable")
    pair.decode.wait_metric("vllm:kv_cache_usage_perc", 0)
