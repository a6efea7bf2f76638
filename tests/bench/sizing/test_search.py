"""The search and the recommendation, on modelled fleets whose best split is known."""

import re
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from kvferry.bench.compare.fleet import PullCounts
from kvferry.bench.compare.load import RequestTiming
from kvferry.bench.compare.report import ServingMode, Slo, Trial
from kvferry.bench.sizing import plot
from kvferry.bench.sizing.report import SplitTrial, format_report, make_report
from kvferry.bench.sizing.search import FIRST_SHARE, Search, first_splits

SLO = Slo(ttft_s=1, itl_s=0.1)


def trial(split, met, rate=10, span_s=10):
    times_s = np.full(100, 0.05, np.float32)
    return SplitTrial(split, rate, 100, met, span_s, times_s, times_s, PullCounts(), 0, [])


def capacity(split, engines, best):
    return 100 * min(split / best, (engines - split) / (engines - best)) if split else 60


async def search(engines, best, throughput, current=1):
    async def measure(split, rate, _):
        most = capacity(split, engines, best)
        met = max(min(100, round(100 - 400 * (rate / most - 1))), 0)
        return trial(split, met, rate, 100 / min(rate, most))

    run = Search(measure, engines, current, first_splits(engines, current), True, rounds=3)
    await run.from_rate(FIRST_SHARE * throughput)
    return run.trials, make_report(run.trials, SLO, engines, current)


@pytest.mark.parametrize(("engines", "best"), [(2, 1), (4, 1), (4, 3), (6, 2), (6, 5)])
async def test_in_a_small_fleet_it_tries_every_split_and_finds_the_best(engines, best):
    for throughput in 50, 100, 200, 600:
        trials, report = await search(engines, best, throughput)
        assert report.recommended_prefill == best, format_report(report, None)
        assert {one.split for one in trials} == set(range(engines))


async def test_it_gives_up_on_an_slo_that_no_rate_meets():
    async def measure(split, rate, _):
        return trial(split, 0, rate)

    run = Search(measure, 2, 1, [0, 1], True, rounds=3)
    await run.from_rate(9)
    assert [one.rate for one in run.trials] == [9, 9, 4, 4, 1.8, 1.8]


@pytest.mark.parametrize("engines", [7, 16, 128])
async def test_in_a_large_fleet_it_comes_within_a_tenth_of_the_best_in_few_trials(engines):
    for best, throughput in product(range(1, engines, 1 + engines // 10), (60, 200)):
        trials, report = await search(engines, best, throughput)
        assert capacity(report.recommended_prefill, engines, best) >= 90, (best, throughput)
        assert len(trials) <= 80


@pytest.mark.parametrize(
    ("met", "recommended", "words"),
    [
        ({0: [50, 50], 1: [60, 60], 2: [95, 90]}, 2, "2 prefill and 1 decode.*led in every round"),
        ({0: [95, 90], 1: [60, 60], 2: [50, 50]}, 0, "no disaggregation"),
        ({0: [10, 10], 1: [80, 80], 2: [85, 85]}, 1, "as now.*from 2:1 is within noise"),
        ({0: [90, 40], 1: [10, 10], 2: [80, 80]}, 2, "from aggregated is within noise"),
        ({0: [99, 99], 1: [20, 20], 2: [95, 95]}, 0, "too light to tell aggregated and 2:1 apart"),
        ({0: [100, 100], 1: [90, 90], 2: [5, 5]}, 1, "as now.*too light"),
        ({0: [10, 10], 1: [20, 20], 2: [40, 40]}, 2, "too heavy"),
        ({0: [10], 1: [20], 2: [80]}, 2, "One round cannot"),
        ({0: [0, 0], 1: [0, 0], 2: [0, 0]}, None, "no request met the SLO"),
        ({0: [70, 70], 1: [10, 10], 2: [89]}, 0, "no disaggregation"),
        ({1: [95, 95]}, None, "best goodput is 9.5 req/s.*no higher rate"),
    ],
)
def test_the_recommendation(met, recommended, words):
    trials = [trial(split, one) for split, rounds in met.items() for one in rounds]
    report = make_report(trials, SLO, engines=3, current=1)
    assert report.recommended_prefill == recommended
    assert re.search(words, report.verdict), report.verdict


def test_a_split_does_not_win_by_ending_the_longest_answer_sooner():
    trials = 2 * [trial(0, 60, span_s=30), trial(1, 100, span_s=70)]
    report = make_report(trials, SLO, engines=2, current=0)
    assert report.recommended_prefill == 1 and "led in every round" in report.verdict


def test_a_lead_of_a_request_or_two_is_noise():
    trials = [replace(trial(split, met), requests=10) for split, met in 2 * [(0, 8), (1, 6)]]
    report = make_report(trials, SLO, engines=2, current=1)
    assert report.recommended_prefill == 1 and "within noise" in report.verdict


def test_trials_that_are_hardly_longer_than_an_answer_are_named():
    report = make_report([replace(trial(1, 95), itls_s=np.full(10_000, 0.05))], SLO, 2, 1)
    assert "raise --requests" in format_report(report, None)


@pytest.mark.parametrize(
    ("split", "pulls", "failed", "problem"),
    [
        (1, {"ok": 1}, RequestTiming(0, failure="late", is_overload=True), None),
        (1, {"ok": 1}, RequestTiming(0, failure="status 400"), "1 of 2 requests failed"),
        (1, {}, None, "only 0 of 1 requests were handed off"),
        (1, {"ok": 1, "checksum": 1}, None, "handoffs failed (1 checksum)"),
        (0, {"ok": 1}, None, "others are using these engines"),
    ],
)
def test_a_trial_that_did_not_run_as_its_split_gives_no_verdict(split, pulls, failed, problem):
    mode = ServingMode.DISAGGREGATED if split else ServingMode.AGGREGATED
    requests = [RequestTiming(0, [0.5, 0.55]), *filter(None, [failed])]
    counts = PullCounts(Counter(pulls), Counter(tcp=9))
    kept = SplitTrial.of(split, Trial(mode, 1, requests, counts, 1), SLO, least_handoffs=1)
    report = make_report([kept], SLO, 2, 1)
    assert report.rows[0].slo_attainment == 1 / len(requests)
    assert (problem in report.problems[0] and not report.verdict) if problem else report.verdict


def test_trials_that_are_too_short_to_build_a_queue_are_named():
    for rate, warns in (10, False), (50, True):
        report = make_report([trial(1, 50, rate)], SLO, 2, 1)
        assert ("raise --requests" in format_report(report, None)) == warns


def test_a_generator_that_fell_behind_says_so():
    for lag_s, warns in (0.01, False), (0.3, True):
        report = make_report([replace(trial(1, 50), lag_s=lag_s)], SLO, 2, 1)
        assert ("fell behind by up to" in format_report(report, None)) == warns


@pytest.mark.slow
@pytest.mark.parametrize(("splits", "label"), [([1], "request rate"), ([0, 1, 2], "recommended")])
def test_the_plot(tmp_path, splits, label):
    trials = [trial(split, 40 * split, rate) for split in splits for rate in (5, 10)]
    plot.draw(make_report(trials, SLO, 3, 1), "a $title$", path := tmp_path / "plot.svg")
    assert label in path.read_text() and "a $title$" in path.read_text()
