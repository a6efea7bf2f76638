"""The panels of every plot, and a comparison's plot. Only this imports the optional matplotlib."""

import importlib.util
import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvferry.bench.compare.report import ComparisonReport, Latency, ServingMode, Slo
from kvferry.bench.output import check_writable
from kvferry.errors import ConfigError
from kvferry.launch.display import Display

DEFAULT_PATH = Path("kvferry-bench.png")

_MISSING = "the plot needs matplotlib: pip install matplotlib, or kvferry's extra `plot`"
_SUFFIXES = (".png", ".svg", ".pdf")
_STYLES = {
    ServingMode.DISAGGREGATED: {"color": "#0072b2", "marker": "o"},
    ServingMode.AGGREGATED: {"color": "#d55e00", "marker": "s"},
}
_GUIDE = {"color": "gray", "linestyle": ":"}


def choose_path(requested: Path | None, display: Display) -> Path | None:
    """None if there can be no plot, and none was asked for."""
    if requested is not None and requested.suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"--plot must end in {', '.join(_SUFFIXES)}")
    if importlib.util.find_spec("matplotlib") is not None:
        check_writable("--plot", path := requested or DEFAULT_PATH)
        return path
    if requested is not None:
        raise ConfigError(_MISSING)
    display.say(f"There will be a table only, as {_MISSING}.")
    return None


@contextmanager
def three_panels(path: Path, slo: Slo, *headings: str) -> Iterator[tuple[Any, Any, Any]]:
    """Yield the axes for TTFT, ITL and goodput, and then save them."""
    from matplotlib.figure import Figure  # Not pyplot, which would look for a screen.

    figure = Figure(figsize=(13, 5), layout="constrained")
    ttft, itl, goodput = figure.subplots(1, 3)
    yield ttft, itl, goodput
    ttft.axhline(1000 * slo.ttft_s, label="SLO", **_GUIDE)
    itl.axhline(1000 * slo.itl_s, **_GUIDE)
    ttft.set(title="Time to first token (TTFT)", ylabel="ms")
    itl.set(title="Inter-token latency (ITL)", ylabel="ms")
    goodput.set(title="Goodput, with its range over the rounds", ylabel="req/s")
    for axes in (ttft, itl, goodput):
        axes.set(ylim=(0, 1.05 * axes.get_ylim()[1]))
        axes.grid(alpha=0.25)
    # Below the panels, where it can hide no line.
    figure.legend(handles=ttft.get_lines(), loc="outside lower center", ncols=5, frameon=False)
    lines = [line for one in headings for line in textwrap.wrap(one, 160, max_lines=2)]
    figure.suptitle("\n".join(lines), parse_math=False, fontsize="medium")
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise ConfigError(f"--plot: {error}") from None


def draw_latencies(
    axes: Any, xs: Sequence[float], latencies: Iterable[Latency | None], name: str, **style: object
) -> None:
    known = [one or Latency(math.nan, math.nan) for one in latencies]
    axes.plot(xs, [1000 * one.median_s for one in known], label=f"{name}, median", **style)
    tails = [1000 * one.p99_s for one in known]
    axes.plot(xs, tails, label=f"{name}, p99", linestyle="--", fillstyle="none", **style)


def draw(report: ComparisonReport, title: str, path: Path) -> None:
    verdict = report.verdict or f"FAILED: {report.problems[0]}"
    with three_panels(path, report.slo, title, verdict) as (ttft, itl, goodput):
        for mode in report.modes:
            rows, style = report.rows_of(mode), _STYLES[mode]
            rates = [row.rate for row in rows]
            draw_latencies(ttft, rates, (row.ttft for row in rows), str(mode), **style)
            draw_latencies(itl, rates, (row.itl for row in rows), str(mode), **style)
        _draw_goodput(goodput, report)
        goodput.legend(fontsize="small", loc="upper left")
        for axes in (ttft, itl, goodput):
            axes.set(xlabel="request rate, req/s", xlim=(0, None))


def _draw_goodput(axes: Any, report: ComparisonReport) -> None:
    for mode in report.modes:
        rows, style = report.rows_of(mode), _STYLES[mode]
        rates = [row.rate for row in rows]
        axes.plot(rates, [row.goodput for row in rows], label=str(mode), **style)
        lows, highs = ([end(row.goodput_by_round) for row in rows] for end in (min, max))
        axes.fill_between(rates, lows, highs, color=style["color"], alpha=0.15, linewidth=0)
    top = report.rows[-1].rate
    axes.plot((0, top), (0, top), label="100% SLO attainment", **_GUIDE)
