"""Draws latency and goodput over the splits, or over the rates if only one split was measured."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

from kvferry.bench.compare.plot import draw_latencies, three_panels
from kvferry.bench.sizing.report import SizingReport, SplitResult, finalists

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MAX_LEVEL_TICKS = 6

_Panels = tuple[Any, Any, Any]


def draw(report: SizingReport, title: str, path: Path) -> None:
    verdict = report.verdict or f"FAILED: {report.problems[0]}"
    with three_panels(path, report.slo, title, verdict) as panels:
        if len({row.prefill for row in report.rows}) > 1:
            _draw_splits(panels, report)
        else:
            rows = report.rows
            _draw_series(panels, [row.rate for row in rows], rows, rows[0].name, _COLOURS[0])
            for axes in panels:
                axes.set(xlabel="request rate, req/s", xlim=(0, None))


def _draw_splits(panels: _Panels, report: SizingReport) -> None:
    """Leaves out the rates that were tried only on the way to the right one."""
    rates = sorted({row.rate for row in finalists(report.rows)})
    names = dict(sorted((row.prefill, row.name) for row in report.rows if row.rate in rates))
    places = {split: at for at, split in enumerate(names)}
    for rate, colour in zip(rates, cycle(_COLOURS)):
        rows = [row for row in report.rows if row.rate == rate]
        _draw_series(
            panels, [places[row.prefill] for row in rows], rows, f"{rate:.4g} req/s", colour
        )
    for axes in panels:
        axes.set_xticks(
            range(len(names)), names.values(), rotation=45 * (len(names) > _MAX_LEVEL_TICKS)
        )
        axes.set(xlabel="prefill : decode engines", xlim=(-0.5, len(names) - 0.5))
    if report.recommended_prefill is not None:
        at, goodput = places[report.recommended_prefill], panels[2]
        band = goodput.axvspan(at - 0.25, at + 0.25, color="gray", alpha=0.15, linewidth=0)
        goodput.legend([band], ["recommended"], fontsize="small")


def _draw_series(
    panels: _Panels, xs: Sequence[float], rows: Sequence[SplitResult], name: str, colour: str
) -> None:
    (ttft, itl, goodput), style = panels, {"color": colour, "marker": "o"}
    draw_latencies(ttft, xs, (row.ttft for row in rows), name, **style)
    draw_latencies(itl, xs, (row.itl for row in rows), name, **style)
    goodput.plot(xs, [row.goodput for row in rows], **style)
    lows, highs = ([end(row.goodput_by_round) for row in rows] for end in (min, max))
    goodput.vlines(xs, lows, highs, color=colour, alpha=0.4, linewidth=4)
