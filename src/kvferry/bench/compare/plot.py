"""Draws a comparison's report. matplotlib is optional, and is imported only here."""

import importlib.util
import math
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvferry.bench.compare.report import ComparisonReport, Latency, RateResult, ServingMode

MISSING = "the plot needs matplotlib: pip install matplotlib, or kvferry's extra `plot`"
SUFFIXES = (".png", ".svg", ".pdf")

_STYLES = {
    ServingMode.DISAGGREGATED: {"color": "#0072b2", "marker": "o"},
    ServingMode.AGGREGATED: {"color": "#d55e00", "marker": "s"},
}
_GUIDE = {"color": "gray", "linestyle": ":"}


def can_draw() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def draw(report: ComparisonReport, title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # Not pyplot, which would look for a screen.

    figure = Figure(figsize=(13, 5), layout="constrained")
    ttft, itl, goodput = figure.subplots(1, 3)
    _draw_latency(ttft, report, lambda row: row.ttft, report.slo.ttft_s)
    _draw_latency(itl, report, lambda row: row.itl, report.slo.itl_s)
    _draw_goodput(goodput, report)
    ttft.set(title="Time to first token (TTFT)", ylabel="ms")
    itl.set(title="Inter-token latency (ITL)", ylabel="ms")
    goodput.set(title="Goodput, with its range over the rounds", ylabel="req/s")
    for axes in (ttft, itl, goodput):
        axes.set(xlabel="request rate, req/s", xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.25)
    # Below the panels, where it can hide no line.
    figure.legend(handles=ttft.get_lines(), loc="outside lower center", ncols=5, frameon=False)
    goodput.legend(fontsize="small", loc="upper left")
    verdict = report.verdict or f"FAILED: {report.problems[0]}"
    lines = [textwrap.shorten(line, 170) for line in (title, verdict)]
    figure.suptitle("\n".join(lines), parse_math=False, fontsize="medium")
    figure.savefig(path, dpi=120)


def _draw_latency(
    axes: Any, report: ComparisonReport, of: Callable[[RateResult], Latency | None], slo_s: float
) -> None:
    for mode in report.modes:
        rows, style = report.rows_of(mode), _STYLES[mode]
        rates = [row.rate for row in rows]
        latencies = [of(row) or Latency(math.nan, math.nan) for row in rows]
        medians = [1000 * latency.median_s for latency in latencies]
        tails = [1000 * latency.p99_s for latency in latencies]
        axes.plot(rates, medians, label=f"{mode}, median", **style)
        axes.plot(rates, tails, label=f"{mode}, p99", linestyle="--", fillstyle="none", **style)
    axes.axhline(1000 * slo_s, label="SLO", **_GUIDE)


def _draw_goodput(axes: Any, report: ComparisonReport) -> None:
    for mode in report.modes:
        rows, style = report.rows_of(mode), _STYLES[mode]
        rates = [row.rate for row in rows]
        axes.plot(rates, [row.goodput for row in rows], label=str(mode), **style)
        lows, highs = ([end(row.goodput_by_round) for row in rows] for end in (min, max))
        axes.fill_between(rates, lows, highs, color=style["color"], alpha=0.15, linewidth=0)
    top = report.rows[-1].rate
    axes.plot((0, top), (0, top), label="100% SLO attainment", **_GUIDE)
