"""A report as a picture. matplotlib is optional, and is imported only here."""

import importlib.util
import math
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvferry.bench.payoff.figures import DIVIDED, SIDES, UNDIVIDED, Report, Row, Spread

MISSING = "the plot needs matplotlib: pip install matplotlib, or kvferry's extra `plot`"
SUFFIXES = (".png", ".svg", ".pdf")

_STYLES = {
    DIVIDED: {"color": "#0072b2", "marker": "o"},
    UNDIVIDED: {"color": "#d55e00", "marker": "s"},
}
_GUIDE = {"color": "gray", "linestyle": ":"}


def can_draw() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def draw(report: Report, title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # Not pyplot, which would look for a screen.

    figure = Figure(figsize=(13, 5), layout="constrained")
    first, gap, goodput = figure.subplots(1, 3)
    limits = report.limits
    _times(first, "Time to first token", report, lambda row: row.first_token, limits.first_token_s)
    _times(gap, "Time between tokens", report, lambda row: row.gap, limits.gap_s)
    _goodput(goodput, report)
    for axes in (first, gap, goodput):
        axes.set(xlabel="offered requests a second", xlim=(0, None))
        axes.grid(alpha=0.25)
    # Below the panels, where it can hide no line.
    figure.legend(handles=first.get_lines(), loc="outside lower center", ncols=5, frameon=False)
    goodput.legend(fontsize="small", loc="upper left")
    verdict = report.verdict or f"FAILED: {report.problems[0]}"
    lines = [textwrap.shorten(line, 170) for line in (title, verdict)]
    figure.suptitle("\n".join(lines), parse_math=False, fontsize="medium")
    figure.savefig(path, dpi=120)


def _times(
    axes: Any, title: str, report: Report, of: Callable[[Row], Spread | None], limit_s: float
) -> None:
    for side in SIDES:
        rows = [row for row in report.rows if row.side == side]
        rates, style = [row.rate for row in rows], _STYLES[side]
        spreads = [of(row) or Spread(math.nan, math.nan) for row in rows]
        axes.plot(rates, [1000 * one.median_s for one in spreads], label=f"{side}, median", **style)
        tails = [1000 * one.p99_s for one in spreads]
        axes.plot(rates, tails, label=f"{side}, p99", linestyle="--", fillstyle="none", **style)
    axes.axhline(1000 * limit_s, label="limit", **_GUIDE)
    axes.set(title=title, ylabel="ms", ylim=(0, None))


def _goodput(axes: Any, report: Report) -> None:
    for side in SIDES:
        rows = [row for row in report.rows if row.side == side]
        rates, color = [row.rate for row in rows], _STYLES[side]["color"]
        axes.plot(rates, [row.goodput for row in rows], label=side, **_STYLES[side])
        lows, highs = ([end(row.goodput_by_round) for row in rows] for end in (min, max))
        axes.fill_between(rates, lows, highs, color=color, alpha=0.15, linewidth=0)
    top = report.rows[-1].rate
    axes.plot((0, top), (0, top), label="every request", **_GUIDE)
    axes.set(
        title="Goodput, with the range of its rounds", ylabel="requests a second", ylim=(0, None)
    )
