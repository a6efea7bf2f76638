"""The verdict and the figures, from made-up observations."""

from collections import Counter
from dataclasses import replace

import msgspec
import pytest

from kvferry.bench.fault_injection.injector import InjectedFault
from kvferry.bench.fault_injection.load import RequestResult
from kvferry.bench.fault_injection.metrics import CacheMetrics, HandoffCounts
from kvferry.bench.fault_injection.report import Observations, Stalls, format_report, make_report

GOOD = Observations(
    seconds=60,
    results=[RequestResult("right", True, 0, 1, 0.1)],
    faults=[InjectedFault("corrupt", "handoff", 30, 30)],
    handoffs=HandoffCounts(
        Counter(ok=9, unneeded=20, cancelled=20, checksum=1), Counter(pulled=9), 1000
    ),
    relayed_bytes=1200,
    retries=0,
    resumes=0,
    final_metrics={"prefill-0": CacheMetrics()},
    crashes={"prefill-0": 0},
)
MANY = HandoffCounts(Counter(ok=20, checksum=1), Counter(spilled=3), 1000)
FOLLOW_UPS = [RequestResult("right", True, 0, 1, 0.1, is_follow_up=True)] * 100
FETCHED = HandoffCounts(Counter(ok=2, miss=30, busy=9), Counter(pulled=2), 200)
RESTART = InjectedFault("rolling-restart", "4 engines", 1, 9, movable=1)
SWAP = InjectedFault("swap-roles", "p and d", 1, 9, movable=10)
GAUGES = "vllm:kv_cache_usage_perc", "kvferry_spilled_bytes"
METRICS = """\
kvferry_spilled_bytes{engine="0"} 5.0
kvferry_held_blocks{engine="0"} 2.0
kvferry_held_blocks{engine="1"} 1.0
vllm:kv_cache_usage_perc{engine="0"} 0.25
kvferry_pulls_total{engine="0",outcome="ok"} 4.0
kvferry_pulls_created{engine="0",outcome="ok"} 1.7e+09
kvferry_offers_total{engine="0",outcome="expired"} 1.0
kvferry_pulled_bytes_total{engine="0",transport="tcp"} 1.2e+06
kvferry_fetches_total{engine="0",outcome="miss"} 2.0
kvferry_prefix_offers_total{engine="0",outcome="evicted"} 3.0
kvferry_fetched_bytes_total{engine="0",transport="tcp"} 7.0
"""


def test_a_good_run_passes():
    report = make_report(GOOD)
    assert report.passed and report.failed_pulls == {"checksum": 1}
    assert format_report(report).endswith("\nPASSED")


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"results": [RequestResult("wrong", False, 0, 1, 1)]}, "1 wrong"),
        ({"results": [RequestResult("failed", True, 0, 1, 1)]}, "1 failed"),
        ({"final_metrics": {"p": CacheMetrics(held_blocks=2)}}, "p still holds 2 blocks"),
        (
            {"final_metrics": {"p": CacheMetrics(cache_usage=0.01)}},
            "p still uses 1.00% of its KV cache",
        ),
        ({"final_metrics": {"p": None}}, "p did not recover"),
        ({"final_metrics": {"p": CacheMetrics(spilled_bytes=7)}}, "p still has 7 spilled bytes"),
        ({"handoffs": MANY}, "no handoff was overlapped"),
        ({"handoffs": replace(MANY, offers=Counter()), "overlaps": 1}, "no offer was spilled"),
        ({"crashes": {"p": 1}}, "p crashed with no fault injected"),
        ({"problems": ["fault 1 was not injected"]}, "fault 1 was not injected"),
        ({"handoffs": HandoffCounts(Counter(checksum=1))}, "no handoff moved any bytes"),
        ({"handoffs": HandoffCounts(Counter(ok=1, checksum=2), Counter(), 9)}, "most pulls failed"),
        (
            {"handoffs": HandoffCounts(Counter(ok=9), Counter(), 9)},
            "1 transfers were corrupted, but 0",
        ),
        ({"relayed_bytes": 999}, "engines pulled 1000 bytes, but the proxy saw 999"),
        ({"fetches": FETCHED, "relayed_bytes": 1199}, "engines pulled 1200 bytes"),
        ({"results": FOLLOW_UPS}, "no fetch moved any bytes, in 100 follow-up turns"),
        ({"results": FOLLOW_UPS, "fetches": replace(FETCHED, pulled_bytes=0)}, "no fetch moved"),
        ({"fetches": replace(FETCHED, pulls=Counter(ok=9, binding=11))}, "most fetches failed"),
        ({"faults": [RESTART]}, "drains, role swaps and SIGTERMs met 1 running requests, but none"),
        ({"faults": [SWAP, SWAP], "failed_moves": 3}, "drains, role swaps and SIGTERMs met 20"),
    ],
)
def test_one_problem_fails_it(change, problem):
    report = make_report(replace(GOOD, **change))
    assert not report.passed and len(report.problems) == 1
    assert f"\nFAILED: {problem}" in format_report(report)


def test_what_the_engines_flags_rule_out_is_not_missed():
    seen = replace(GOOD, handoffs=replace(MANY, offers=Counter()))
    seen = replace(seen, results=FOLLOW_UPS, faults=[SWAP, SWAP], features=frozenset())
    assert (report := make_report(seen)).passed
    for row in ("overlaps", "spills", "fetches"):
        assert row in format_report(report) and row not in format_report(report, seen.features)


def test_fetches_are_shown_by_outcome_and_a_miss_is_no_failure():
    report = make_report(replace(GOOD, results=FOLLOW_UPS, fetches=FETCHED))
    assert report.passed and "miss 30, busy 9, ok 2" in format_report(report)


def test_one_move_is_enough_and_a_few_short_answers_need_none():
    report = make_report(replace(GOOD, faults=[RESTART, SWAP], moves=1))
    assert report.passed and "1, for 11 running requests" in format_report(report)
    assert make_report(replace(GOOD, faults=[SWAP, replace(RESTART, movable=0)])).passed


def test_the_corrupted_transfer_may_be_a_fetch():
    handoffs = replace(GOOD.handoffs, pulls=Counter(ok=9))
    fetches = HandoffCounts(Counter(checksum=1))
    assert make_report(replace(GOOD, handoffs=handoffs, fetches=fetches)).passed


def test_a_stall_counts_for_the_fault_that_its_stream_met():
    faults = [InjectedFault("kill", "p", 10, 11, 1), InjectedFault("freeze", "d", 20, 28, None)]
    results = [
        *(RequestResult("right", True, 0, 9, n / 1000) for n in range(1, 201)),
        RequestResult("right", True, 9, 12, 2),
        RequestResult("right", True, 10.5, 14, 3),
        RequestResult("right", True, 11.5, 14, 0.05),
        RequestResult("right", False, 9, 19, 10),
    ]
    report = make_report(replace(GOOD, faults=faults, results=results))
    assert report.by_fault["none"].stalls == Stalls(0.1, 0.198, 0.2)
    assert [line.split() for line in format_report(report).splitlines()[-4:-2]] == [
        ["kill", "1", "1.00", "s", "2", "2.50", "s", "3.00", "s", "3.00", "s"],
        ["freeze", "1", "1", "never", "0", "-", "-", "-"],
    ]


def test_the_json_keeps_its_released_keys():
    assert msgspec.to_builtins(make_report(GOOD))["by_fault"]["none"] == {
        "faults": 0,
        "streams": 1,
        "pauses": {"median_s": 0.1, "p99_s": 0.1, "max_s": 0.1},
        "slowest_out_s": None,
        "never_out": 0,
    }


def test_metrics_are_added_over_ranks():
    handoffs = HandoffCounts(Counter(ok=4), Counter(expired=1), 1_200_000)
    fetches = HandoffCounts(Counter(miss=2), Counter(evicted=3), 7)
    assert CacheMetrics.parse(METRICS, *GAUGES) == CacheMetrics(
        handoffs, held_blocks=3, cache_usage=0.25, spilled_bytes=5, fetches=fetches
    )


def test_a_missing_gauge_is_not_an_empty_cache():
    with pytest.raises(ValueError, match="no kvferry_held_blocks"):
        CacheMetrics.parse(METRICS.replace("held_blocks", "other"), *GAUGES)
