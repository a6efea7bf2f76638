"""The router's recent history, and the percentiles in it."""

import asyncio
import math
import random
from types import SimpleNamespace

import msgspec
import pytest

from kvferry.router import Pool, Tenant
from kvferry.router.backends.sglang.backend import SGLANG
from kvferry.router.health.metrics import EngineMetrics
from kvferry.router.telemetry import history, metrics
from kvferry.router.telemetry.history import Gauges, History, Totals
from kvferry.router.telemetry.scaling import Histogram, ScalingMetrics, percentile_s
from kvferry.router.telemetry.status import HistoryReply
from tests.router.stubs import COMPLETIONS, END, QUICK_PROBES, TOKEN, stream, until, wait_for
from tests.router.workers.rig import WorkersRig
from tests.router.workers.test_sharing import ONE_AT_A_TIME

PATH = "/status/history"


@pytest.mark.parametrize("seed", range(20))
def test_a_percentile_is_within_a_tenth_of_the_true_one(seed):
    rng, histogram = random.Random(seed), Histogram()
    typical_s, count = 10 ** rng.uniform(-2.5, 2), rng.choice([1, 2, 7, 100, 3000])
    values = sorted(typical_s * rng.lognormvariate(0, 0.7) for _ in range(count))
    for value in values:
        histogram.observe(value)
    for percent in (50, 90, 99):
        true_s = values[math.ceil(count * percent / 100) - 1]
        assert percentile_s(histogram.counts, percent) == pytest.approx(true_s, rel=0.1)


def test_no_wait_is_zero_and_an_endless_one_is_over_an_hour():
    histogram = Histogram()
    for value in (0, 0, 1e6):
        histogram.observe(value)
    assert percentile_s(histogram.counts, 50) == 0 and percentile_s(histogram.counts, 99) > 3600


def test_prometheus_gets_exact_counts_in_its_own_buckets_also_from_a_worker():
    worker, main = (ScalingMetrics(Pool([]), SimpleNamespace(depths=dict)) for _ in range(2))
    values = [0, 0.005, 0.0051, 0.075, 0.0749, 1, 1.0001, 120, 121, 1e6]
    for value in values:
        worker.histogram("itl", None, "decode").observe(value)
        main.add_observations(worker.take_observations())
    assert worker.take_observations() == []
    (family,) = (one for one in main.collect() if one.name.endswith("itl_seconds"))
    buckets = {float(one.labels["le"]): one.value for one in family.samples if "le" in one.labels}
    assert len(buckets) == 16 and buckets == {le: sum(v <= le for v in values) for le in buckets}


def test_it_keeps_an_hour_and_the_last_minute_forgets_what_came_before():
    now = SimpleNamespace(s=0, requests=0, queued=0, ttft=Histogram())
    kept = History(
        lambda: now.s,
        lambda: Totals({"requests": now.requests}, {"ttft_ms": [*now.ttft.counts]}),
        lambda: Gauges(queued=now.queued),
    )

    def run(seconds, queued=0):
        for _ in range(seconds):
            now.s, now.requests, now.queued = now.s + 1, now.requests + 2, queued
            kept.look()

    assert kept.reply(b"").intervals == []
    run(3601)
    now.ttft.observe(2)
    run(1, queued=7)
    assert kept.reply(b"0").last_minute.queued == 7
    run(58)
    reply = kept.reply(b"60")
    minute, (burst, *later) = reply.last_minute, reply.intervals
    assert (minute.seconds, minute.requests, minute.queued) == (60, 120, 7)
    assert (burst.end_s, burst.seconds, burst.requests, burst.queued) == (3605, 5, 10, 7)
    assert burst.ttft_ms == minute.ttft_ms and burst.ttft_ms.p50 == pytest.approx(2000, rel=0.1)
    assert [(one.queued, one.ttft_ms) for one in later] == [(0, None)] * 11
    run(5)
    reply = kept.reply(b"999999999")
    assert (reply.last_minute.queued, reply.last_minute.ttft_ms) == (0, None)
    assert [one.end_s for one in reply.intervals] == [*range(70, 3666, 5)]


@pytest.mark.parametrize("look_s", [1.125, 1.5, 4.5, 20])
def test_a_router_that_looks_late_still_keeps_a_minute_and_an_hour(look_s):
    now = SimpleNamespace(s=0)
    kept = History(lambda: now.s, lambda: Totals({}, {}), Gauges)
    while now.s < 4000:
        now.s += look_s
        kept.look()
    reply = kept.reply(b"")
    step_s = reply.intervals[-1].seconds
    assert 60 <= reply.last_minute.seconds < 60 + step_s
    assert sum(one.seconds for one in reply.intervals) == pytest.approx(3600, abs=step_s)


async def test_it_needs_the_operators_key_and_a_number_of_seconds(rig):
    await rig.start(api_key="own", tenants=(Tenant("guest", "other"),))
    assert (await rig.get(PATH))[0] == 401
    rig.http.headers["X-Api-Key"] = "other"
    assert (await rig.get(PATH))[0] == 401
    rig.http.headers["X-Api-Key"] = "own"
    assert (await rig.get(PATH))[0] == 200
    for seconds in ("-1", "nan", "1.5", "%ff", "1%0a", "9" * 5000):
        status, body = await rig.get(f"{PATH}?seconds={seconds}")
        assert (status, body["error"]["code"]) == (400, "invalid_query")


@pytest.mark.slow
async def test_it_has_the_streams_the_queue_and_the_engines_of_all_workers(monkeypatch):
    monkeypatch.setattr(metrics, "LOOK_S", 0.02)
    monkeypatch.setattr(history, "STEP_S", 0.02)
    async with WorkersRig() as rig:

        async def history_once(condition):
            async with asyncio.timeout(20):
                while True:
                    intervals = msgspec.convert((await rig.get(PATH))[1], HistoryReply).intervals
                    if intervals and condition(intervals[-1]):
                        return intervals
                    await asyncio.sleep(0.02)

        await rig.start(probing=QUICK_PROBES)
        await rig.heard_core(rig.decode, occupancy=ONE_AT_A_TIME)
        steps = TOKEN, wait_for(go_on := asyncio.Event()), TOKEN, wait_for(end := asyncio.Event())
        rig.decode.script.append(stream(*steps, END))
        first = await rig.http.post(COMPLETIONS, json={"prompt": "a", "stream": True})
        second = await rig.queue(stream=True)
        assert rig.spread == [1, 1]
        await history_once(lambda last: (last.in_flight, last.queued) == (2, 1))
        go_on.set()
        await first.content.readexactly(2 * len(TOKEN))
        end.set()
        await asyncio.gather(first.read(), second)
        rig.prefill.metrics = (
            'kvferry_prefill_tokens_total{source="computed"} 10\n'
            'kvferry_prefill_tokens_total{source="local"} 30\n'
            "vllm:generation_tokens_total 4\n"
        )
        await until(lambda: rig.pool.engines[0].info.metrics.output_tokens)
        await rig.get(PATH)  # The workers have reported by the time it answers.
        await rig.prefill.stop()
        intervals = await history_once(lambda last: last.engines_down == 1)
        assert (await rig.get(f"{PATH}?seconds=x"))[0] == 400
    names = "requests", "errors", "prompt_tokens", "cached_tokens", "output_tokens"
    assert [sum(getattr(one, name) for one in intervals) for name in names] == [2, 0, 40, 30, 4]
    for name, count in {"ttft_ms": 2, "itl_ms": 1, "queue_wait_ms": 2}.items():
        seen = [latencies for one in intervals if (latencies := getattr(one, name))]
        assert sum(one.count for one in seen) == count and max(one.p99 for one in seen) > 0


@pytest.mark.parametrize(
    ("schedulers", "dp_size"),
    [
        (['pp_rank="0"', 'pp_rank="1"'], 1),
        # With --enable-metrics-for-all-schedulers.
        (['tp_rank="0"', 'tp_rank="1"'], 1),
        ([f'dp_rank="{rank // 2}",tp_rank="{rank}"' for rank in range(4)], 2),
    ],
)
def test_an_sglang_engines_hits_are_counted_once_whatever_its_ranks(schedulers, dp_size):
    text = "".join(
        f'sglang:prefill_effective_tokens_total{{mode="{mode}",{labels}}} {tokens}\n'
        for mode, tokens in {"input": 100, "device_hit": 20, "host_hit": 3}.items()
        for labels in schedulers
    )
    parsed = EngineMetrics.parse(text, SGLANG.metric_names)
    assert parsed.prefill_tokens == {"computed": 100 * dp_size, "local": 23 * dp_size}
    assert parsed.cache_usage is None
