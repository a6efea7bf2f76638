"""Both views on the real router, so that they and its /status cannot drift apart."""

import asyncio
import json
from dataclasses import replace

import pytest

from kvferry.cli.status import show_status
from tests.released.test_docs import page
from tests.router.stubs import COMPLETIONS, QUICK_PROBES, Rig, drop

KEY = "clé"
MODEL = "<i>tiny</i>"
METRICS = """\
kvferry_pulls_total{outcome="ok"} 4
kvferry_pulls_total{outcome="checksum"} 1
kvferry_pull_seconds_sum 0.002
kvferry_held_blocks 7
kvferry_prefill_tokens_total{source="computed"} 100
kvferry_prefill_tokens_total{source="fetched"} 300
kvferry_predicted_tokens_total 200
kvferry_fetches_total{outcome="miss"} 2
vllm:kv_cache_usage_perc 0.25
"""


@pytest.fixture
async def rig():
    """A fleet that has retried one request, and whose decode engine reports a failed pull."""
    async with Rig() as rig:
        await rig.start(prefill=2, api_key=KEY, probing=replace(QUICK_PROBES, reading_interval_s=0))
        rig.http.headers["Authorization"] = f"Bearer {KEY}"
        rig.prefill.script.append(drop)
        for _ in range(2):
            assert (await rig.ask(COMPLETIONS, stream=True))[0] == 200
        rig.decode.models, rig.decode.metrics = [MODEL], METRICS
        async with asyncio.timeout(20):
            while not ((status := (await rig.get("/status"))[1])["pulls"] and MODEL in str(status)):
                await asyncio.sleep(0.02)
        yield rig


async def test_the_table(rig, capsys):
    await asyncio.to_thread(show_status, rig.url, KEY)
    output = " ".join(capsys.readouterr().out.split())
    split = (await rig.get("/status"))[1]["first_token_ms"]
    # A stub's whole request can be quicker than the 0.5 ms that it reports for its pull.
    assert split["handoff"] == 0.5 or 0 == split["decode"] < split["handoff"] < 0.5
    for text in (
        "3 of 3 engines ready",
        f"models: {MODEL}",
        f"decode {rig.decode.url} ready 0 25% 7 2 0",
        "requests: 2 handoffs: 2 retries: 1 resumes: 0 moves: 0 errors: 0",
        f"+ handoff {split['handoff']:.1f} + decode",
        "TTFT, last minute: p50 ",
        "ok 4, checksum 1",
        "prefix hits: 75%, predicted 50% fetches by outcome: miss 2",
        f"ago, {rig.prefill.url}: ",
    ):
        assert text in output


async def test_the_json_has_the_documented_fields(rig, capsys):
    await asyncio.to_thread(show_status, rig.url, KEY, as_json=True)
    shown, served = json.loads(capsys.readouterr().out), (await rig.get("/status"))[1]
    minute = shown.pop("last_minute")
    assert shown.keys() == served.keys() and shown["pulls"] == {"ok": 4, "checksum": 1}
    assert (minute["requests"], minute["ttft_ms"]["count"], minute["cached_tokens"]) == (2, 2, 300)
    manual = page("monitoring").partition("## Metrics")[0]
    names = *shown, *shown["engines"][0], *minute, *minute["ttft_ms"]
    assert [name for name in names if f"`{name}`" not in manual] == []


@pytest.mark.slow
async def test_the_page(tab, rig):
    await tab.open(rig.url)
    await tab.wait_for("#key-form")
    await tab.enter(KEY)
    await tab.wait_for("#state", "serving")
    assert await tab.texts(".totals dd") == ["3 of 3", "0", "0", "2", "2", "1", "0", "0", "0"]
    assert await tab.texts("#decode :is(.models, .cache, .held)") == [MODEL, "25%", "7"]
    assert await tab.texts("#outcomes .name") == ["ok", "checksum"]
    assert await tab.texts("#hits, #predicted, #fetches .name") == [
        "75%",
        ", predicted 50%",
        "miss",
    ]
    await tab.wait_for("#cache-hits b", "75%")
    assert [text[-1] for text in await tab.texts("#ttft b, #queue-wait")] == ["s"] * 4
    assert rig.prefill.url in await tab.texts("#faults .url")

    await rig.decode.stop()
    await tab.wait_for("#notice", "No decode engine is ready")
    await rig.router.drain()
    await tab.wait_for("#state", "draining")
    await rig.server.aclose()
    await tab.wait_for("#state", "unreachable")
