"""The arithmetic and the verdict, from streams whose times are made up."""

from collections import Counter
from itertools import accumulate

import msgspec
import pytest

from kvferry.bench.compare import plot
from kvferry.bench.compare.fleet import PullCounts
from kvferry.bench.compare.load import RequestTiming, arrival_times
from kvferry.bench.compare.report import ServingMode, Slo, Trial, format_report, make_report

DISAGGREGATED, AGGREGATED = ServingMode
SLO = Slo(ttft_s=1, itl_s=0.1)


def stream(ttft_s=0.5, itls_s=(0.02, 0.02), failure=None):
    return RequestTiming(100, list(accumulate([100 + ttft_s, *itls_s])), failure)


def trial(mode, streams, rate=2, duration_s=0, pulls=None):
    outcomes = (
        Counter(ok=len(streams) * (mode == DISAGGREGATED)) if pulls is None else Counter(pulls)
    )
    return Trial(
        mode, rate, streams, PullCounts(outcomes, +Counter(tcp=outcomes["ok"] << 20)), duration_s
    )


def rounds(mode, *good, rate=2):
    """Each has ten requests, of which so many meet the SLO."""
    return [trial(mode, [stream()] * n + [stream(ttft_s=5)] * (10 - n), rate) for n in good]


def test_the_figures_and_their_table():
    streams = [
        stream(0.1, [0.01, 0.03]),
        stream(0.3, [0.02, 0.04]),
        stream(0.5, [0.01, 0.19]),  # Its mean ITL is at the limit, but it has stalled.
        stream(1.5, [0.05, 0.06]),
    ]
    report = make_report(
        [trial(DISAGGREGATED, streams, duration_s=4), *rounds(AGGREGATED, 10)], SLO
    )
    row = report.rows[0]
    assert (row.ttft.median_s, row.ttft.p99_s) == pytest.approx((0.4, 1.47))
    assert (row.itl.median_s, row.itl.p99_s) == pytest.approx((0.035, 0.1809))
    assert (row.slo_attainment, row.goodput) == (0.5, 0.5)
    lines = [" ".join(line.split()) for line in format_report(report).splitlines()]
    assert lines[2:4] == [
        "2 disaggregated 400.0 1,470.0 35.0 180.9 50% 0.5",
        "2 aggregated 500.0 500.0 20.0 20.0 100% 2",
    ]
    assert "4 handoffs moved 4.0 MiB over tcp." in lines


def test_the_json_keeps_its_released_keys_and_values():
    report = msgspec.to_builtins(
        make_report(rounds(DISAGGREGATED, 10) + rounds(AGGREGATED, 5), SLO)
    )
    assert list(report) == [
        "limits",
        "rows",
        "pulls",
        "pulled_bytes",
        "problems",
        "verdict",
        "lag_s",
    ]
    assert report["limits"] == {"first_token_s": 1, "gap_s": 0.1}
    assert report["rows"][0] == {
        "rate": 2,
        "side": "divided",
        "requests": 10,
        "failed": 0,
        "first_token": {"median_s": 0.5, "p99_s": 0.5},
        "gap": pytest.approx({"median_s": 0.02, "p99_s": 0.02}),
        "within_limits": 1,
        "goodput": 2,
        "goodput_by_round": [2],
    }


def test_goodput_is_neither_above_the_rate_nor_above_what_was_served():
    assert trial(DISAGGREGATED, [stream()] * 10, rate=1000, duration_s=2).goodput(SLO) == 5
    assert trial(DISAGGREGATED, [stream()] * 10, rate=1, duration_s=8).goodput(SLO) == 1


@pytest.mark.parametrize(
    ("disaggregated", "aggregated", "verdict"),
    [
        (
            (10, 9),
            (5, 6),
            "Disaggregated serving is faster for this workload: the best goodput is 1.9 req/s",
        ),
        ((5, 6), (10, 9), "Aggregated serving is faster"),
        ((10, 5), (5, 6), "The rounds disagree"),
        ((8, 7), (7, 7), "No clear difference"),
        ((10, 10), (9, 9), "raise --rates"),
        ((0, 0), (0, 0), "no request met the SLO"),
        ((10,), (5,), "One round cannot tell"),
    ],
)
def test_the_verdict(disaggregated, aggregated, verdict):
    trials = rounds(DISAGGREGATED, *disaggregated) + rounds(AGGREGATED, *aggregated)
    assert verdict in make_report(trials, SLO).verdict


@pytest.mark.parametrize(("good", "advises"), [(5, False), (10, True)])
def test_one_mode_alone_is_not_compared(good, advises):
    report = make_report(rounds(DISAGGREGATED, good, good), SLO)
    assert report.modes == [DISAGGREGATED] and ("raise --rates" in report.verdict) == advises
    assert report.verdict.startswith("No comparison") and f"{good / 5:g} req/s" in report.verdict


def test_each_mode_is_taken_at_its_best_rate():
    trials = rounds(DISAGGREGATED, 10, 10) + rounds(AGGREGATED, 10, 10)
    trials += rounds(DISAGGREGATED, 8, 8, rate=4) + rounds(AGGREGATED, 1, 1, rate=4)
    assert "3.2 req/s disaggregated, and 2 aggregated" in make_report(trials, SLO).verdict


@pytest.mark.parametrize(
    ("invalid", "problem"),
    [
        (
            trial(DISAGGREGATED, [stream()] * 2, pulls={"ok": 1, "checksum": 1}),
            "11 of 12 disaggregated",
        ),
        (
            trial(AGGREGATED, [stream()], pulls={"ok": 1}),
            "1 handoffs happened in aggregated rounds",
        ),
        (
            trial(DISAGGREGATED, [stream()], pulls={"ok": 1, "checksum": 1}),
            "handoffs failed and were retried (1 checksum)",
        ),
        (trial(AGGREGATED, [stream(failure="status 500")]), "1 of 11 aggregated requests failed"),
    ],
)
def test_an_invalid_run_has_no_verdict(invalid, problem):
    report = make_report([*rounds(DISAGGREGATED, 10), *rounds(AGGREGATED, 5), invalid], SLO)
    assert report.verdict is None and problem in format_report(report)


def test_arrivals_are_seeded_and_at_the_rate():
    times_s = arrival_times(1000, 50, "a")
    assert times_s == sorted(arrival_times(1000, 50, "a")) != arrival_times(1000, 50, "b")
    assert len(times_s) == 1000 and 19.8 < times_s[-1] <= 20


@pytest.mark.slow
def test_the_plot_shows_names_as_text_and_survives_a_mode_that_failed(tmp_path):
    failed = trial(DISAGGREGATED, [RequestTiming(0, failure="status 500")], pulls={})
    report = make_report([failed, *rounds(AGGREGATED, 5)], SLO)
    plot.draw(report, r"$\model$", path := tmp_path / "plot.svg")
    for text in (r"$\model$", "FAILED: 1 of 1", "Inter-token latency", "aggregated, p99"):
        assert text in path.read_text()
