"""The benchmark on real vLLM engines, checked against their own counters."""

import asyncio
import json
from pathlib import Path

import httpx
import pytest

from kvferry.launch.control import send_order
from kvferry.router import admin
from tests.cli.running import between, run
from tests.router.real_fleet import ALWAYS_HAND_OFF, SECRET, router_before
from tests.support.handoffs import connector

PULLED = "kvferry_pulled_bytes_total"
WARM_UPS, REQUESTS, TRIALS = 4, 5, 2
LOAD = "--prompt-tokens", 300, "--output-tokens", 4, "--requests", REQUESTS, "--rounds", 2


@pytest.fixture(scope="module")
def pair(engines, models):
    kv = connector(host="127.0.0.1")
    started = [engines.start(models.llama(), kv=kv, env=SECRET) for _ in range(2)]
    yield [engine.wait_ready() for engine in started]
    for engine in started:
        engine.kill()


@pytest.mark.long
def test_only_the_disaggregated_mode_hands_off_and_no_prompt_is_cached(pair, tmp_path):
    prefill, decode = pair
    files = "--json", tmp_path / "report.json", "--plot", tmp_path / "plot.png"
    with router_before(prefill.url, decode.url, tmp_path) as router:
        for _ in range(2):  # Nor may a second run with the same seed find the first one's.
            status, output = run("bench", "--url", router.url, *LOAD, "--rates", 20, *files)
            assert status == 0, output
    report, per_mode = json.loads(files[1].read_text()), 2 * (WARM_UPS + TRIALS * REQUESTS)
    assert report["pulls"] == {"ok": TRIALS * REQUESTS}
    assert [(row["requests"], row["failed"]) for row in report["rows"]] == [(2 * REQUESTS, 0)] * 2
    assert files[3].read_bytes().startswith(b"\x89PNG")

    assert [engine.metric("kvferry_pulls_total") for engine in pair] == [0, per_mode]
    per_pull = decode.metric(PULLED) / per_mode
    assert per_pull and report["pulled_bytes"] == {"shm": per_pull * TRIALS * REQUESTS}
    # A disaggregated request runs on both engines, and the aggregated ones were spread over them.
    alone = [engine.metric("vllm:request_success_total") - per_mode for engine in pair]
    assert sum(alone) == per_mode and all(alone)
    for engine in pair:
        assert engine.metric("vllm:prefix_cache_queries_total") > 0
        assert engine.metric("vllm:prefix_cache_hits_total") == 0


@pytest.mark.slow
def test_the_doctor_passes_the_same_engines(pair, monkeypatch):
    """Here, so that CI starts one pair for both commands."""
    monkeypatch.setenv("KVFERRY_SECRET", SECRET["KVFERRY_SECRET"])
    before, found = pair[1].metric(PULLED), between(*pair)
    assert not found.troubles
    found.one("ok", f"{int(pair[1].metric(PULLED) - before):,} bytes moved over shm")


@pytest.mark.slow
def test_the_routers_own_log_is_replayed_on_each_split_from_equal_caches(
    pair, tmp_path, monkeypatch
):
    monkeypatch.setenv("KVFERRY_SECRET", SECRET["KVFERRY_SECRET"])
    monkeypatch.chdir(tmp_path)
    with router_before(*(one.url for one in pair), tmp_path, ALWAYS_HAND_OFF) as router:
        for turn in range(4):
            body = {"prompt": "A shared prefix. " * 150 + f"Turn {turn}. " * 9, "max_tokens": 3}
            httpx.post(f"{router.url}/v1/completions", json=body, timeout=120).raise_for_status()
        router.wait_for(r'(?s)("prefixes".*){4}')
        Path("router.log").write_text(router.output)
        flags = "--find-split", "--rates", 2, "--rounds", 1, "--json", "report.json"
        status, output = run("bench", "--url", router.url, "--trace", "router.log", *flags)
        assert status == 0 and "has 4 requests" in output, output
        for engine, role in zip(pair, ("prefill", "decode"), strict=True):
            reply = asyncio.run(send_order(router.url, admin.PATH, {"url": engine.url}, 60))
            assert {"role": role, "kv_senders": 1}.items() <= reply["engines"][0].items()
    aggregated, split = json.loads(Path("report.json").read_text())["rows"]
    assert (aggregated["handoffs"], split["handoffs"]) == (0, 4)
    # Three of the four can hit. With more, a split found the prompts of the one before.
    assert 0 < split["cache_hit_rate"] < 0.75 and aggregated["cache_hit_rate"] < 0.75
    assert pair[0].metric(PULLED) > 0  # In the warm-up, the two swapped roles.


@pytest.mark.long
def test_a_router_that_does_not_disaggregate_is_not_measured(pair, tmp_path, monkeypatch):
    monkeypatch.setattr("kvferry.bench.compare.fleet.METRICS_LAG_S", 0.5)
    monkeypatch.chdir(tmp_path)
    with router_before(*(one.url for one in pair), tmp_path, "--min-handoff-tokens", 999) as router:
        status, output = run("bench", "--url", router.url, *LOAD)
    assert status == 1 and "only 0 of 4 disaggregated requests were handed off" in output
    assert "--min-handoff-tokens" in output
