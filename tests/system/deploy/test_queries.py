"""The chart's alerts and autoscalers, evaluated by Prometheus on the router's own metrics."""

import math
from collections import Counter
from types import SimpleNamespace

import pytest
from prometheus_client import generate_latest

from kvferry.engines.sglang.metrics import SglangMetrics
from kvferry.router import Engine, Pool
from kvferry.router.health.metrics import EngineMetrics
from kvferry.router.health.state import HealthEvent
from kvferry.router.telemetry.metrics import Telemetry
from kvferry.router.telemetry.request_log import RequestRecord
from tests.system.deploy.programs import MONITORED, render
from tests.system.deploy.prometheus import STEP_S, prometheus_with

pytestmark = pytest.mark.slow

READY, DOWN, STARTING = HealthEvent.READY, HealthEvent.GAVE_UP, HealthEvent.RESTARTING


@pytest.fixture(scope="module")
def objects():
    alerts = {"enabled": True, "ttftSeconds": 2, "itlSeconds": 0.1}
    return render(
        **MONITORED | {"monitoring": MONITORED["monitoring"] | {"alerts": alerts}},
        engine={"autoscaling": {"enabled": True, "tokensPerSecond": 1000}},
        router={"autoscaling": {"enabled": True}},
    )


@pytest.fixture(scope="module")
def prometheus(objects, tmp_path_factory):
    rules = objects["PrometheusRule", "alerts"]["spec"]
    with prometheus_with(rules, tmp_path_factory.mktemp("prometheus")) as server:
        yield server


def serve(
    prometheus,
    minutes,
    *,
    release="llm",
    decode=(READY, READY),
    queued=0,
    errors=0,
    failed_pulls=0,
    quarantined=0,
    ttft_s=0.5,
    itl_s=0.02,
    cache_usage=0.2,
    tokens_per_s=100,
    in_flight=10,
):
    """Two routers each report this, after an hour of nothing. Counts are for each step."""
    engines = [Engine(f"http://decode{at}.invalid", "decode") for at in range(len(decode))]
    engines.append(Engine("http://prefill.invalid", "prefill"))
    for engine, event in zip(engines, (*decode, READY), strict=True):
        engine.update(models=["m"], metrics=EngineMetrics(cache_usage=cache_usage))
        engine.report(event)
    queue = SimpleNamespace(waiters=(), depths=lambda: Counter({("m", "decode"): queued}))
    router, engine = Telemetry(Pool(engines), queue), SglangMetrics(0, is_first=True)
    router.in_flight, tokens = in_flight, tokens_per_s * STEP_S
    engine.add_quarantined(quarantined)
    prometheus.now_s += 3600
    job = f"serving/{release}-kvferry"
    for _ in range(minutes * 60 // STEP_S):
        prometheus.now_s += STEP_S
        for status in [200] * 20 + [503] * errors:
            router.on_request(RequestRecord("/v1/completions", 0, status=status))
        pulls = Counter(ok=20, checksum=failed_pulls, cancelled=5)
        router.on_scrape(engines[0], EngineMetrics(pulls, output_tokens=tokens))
        router.on_scrape(engines[-1], EngineMetrics(prompt_tokens=2 * tokens))
        router.scaling.histogram("ttft", "m", "decode").observe(ttft_s)
        router.scaling.histogram("itl", "m", "decode").observe(itl_s)
        # The rest only cost time.
        lines = router.metrics().decode().splitlines()
        unread = tuple(f"kvferry_router_{name}_s" for name in ("first_token", "prefill", "decode"))
        text = "\n".join(line for line in lines if not line.startswith(unread))
        for instance in "ab":
            prometheus.scrape(text, job=f"{job}-router", instance=instance)
        prometheus.scrape(generate_latest(engine.registry).decode(), job=f"{job}-decode", pod="d")


@pytest.mark.parametrize(
    ("fleet", "alerts"),
    [
        ({}, {}),
        ({"release": "other", "errors": 9, "quarantined": 1}, {"NoRouter": None}),
        ({"decode": [STARTING]}, {"NoReadyEngine": "decode"}),
        ({"decode": [READY, DOWN], "errors": 1}, {"EngineDown": "decode", "RequestsFailing": None}),
        ({"failed_pulls": 1, "ttft_s": 3}, {"HandoffsFailing": None, "HighTTFT": None}),
        ({"queued": 1, "itl_s": 0.2}, {"RequestsQueueing": "decode", "HighITL": None}),
        ({"quarantined": 1}, {"BlocksQuarantined": None}),
    ],
)
def test_each_alert_fires_for_its_own_fault(prometheus, fleet, alerts):
    serve(prometheus, 16, **fleet)
    [group] = prometheus.get("rules")["groups"]
    firing = [
        (rule["name"].removeprefix("KVFerry"), (labels | rule["labels"]).get("role"))
        for rule in group["rules"]
        for labels, _ in prometheus.query(rule["query"], rule["duration"])
    ]
    assert sorted(firing) == sorted(alerts.items())


def wanted(objects, prometheus, role):
    """The replicas that each trigger asks for. With no data KEDA reports an error instead."""
    asked = {}
    for trigger in objects["ScaledObject", role]["spec"]["triggers"]:
        given = trigger["metadata"]
        assert (trigger["metricType"], given["ignoreNullValues"]) == ("AverageValue", "false")
        if found := prometheus.query(given["query"]):
            [(_, value)] = found
            asked[trigger["name"]] = math.ceil(value / float(given["threshold"]))
    return asked


def test_a_loaded_fleet_grows(objects, prometheus):
    serve(prometheus, 3, queued=12, cache_usage=0.9, tokens_per_s=3400, in_flight=700)
    assert {
        role: wanted(objects, prometheus, role) for role in ("prefill", "decode", "router")
    } == {
        "prefill": {"queue-depth": 0, "cache-usage": 2, "tokens-per-second": 7},
        "decode": {"queue-depth": 2 + 24 / 8, "cache-usage": 3, "tokens-per-second": 4},
        "router": {"in-flight": 3},
    }


def test_engines_that_are_loading_are_not_asked_for_again(objects, prometheus):
    serve(prometheus, 3, decode=[READY, READY, STARTING, STARTING, STARTING], queued=12)
    assert wanted(objects, prometheus, "decode")["queue-depth"] == 5


def test_an_idle_fleet_shrinks_and_one_without_metrics_does_not(objects, prometheus):
    serve(prometheus, 3, decode=[READY] * 4, cache_usage=0, tokens_per_s=0)
    assert list(wanted(objects, prometheus, "decode").values()) == [0, 0, 0]
    serve(prometheus, 3, release="other")
    assert wanted(objects, prometheus, "decode") == wanted(objects, prometheus, "router") == {}
