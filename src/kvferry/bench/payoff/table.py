"""A report as text."""

from kvferry.bench.payoff.figures import Limits, Report, Row, Spread

_COLUMNS = "{:>8}  {:<9}{:>10}{:>9}{:>10}{:>9}{:>9}{:>9}"
_HEADS = (
    f"{'':<19}{'first token, ms':>19}{'token gap, ms':>19}{'within':>9}",
    _COLUMNS.format("rate, /s", "side", "median", "p99", "median", "p99", "limits", "goodput"),
)


def render(report: Report) -> str:
    ways = [f"{size / 2**20:,.1f} MiB over {name}" for name, size in report.pulled_bytes.items()]
    return "\n".join(
        [
            *_HEADS,
            *map(_line, report.rows),
            "",
            f"Goodput is the requests a second with {_describe(report.limits)}.",
            f"Divided, {report.pulls.get('ok', 0)} handoffs moved {', '.join(ways) or 'nothing'}.",
            *(f"FAILED: {problem}" for problem in report.problems),
            report.verdict or "There is no verdict. `kvferry doctor --url` may find the cause.",
        ]
    )


def _describe(limits: Limits) -> str:
    return (
        f"a first token within {1000 * limits.first_token_s:g} ms "
        f"and a p99 gap within {1000 * limits.gap_s:g} ms"
    )


def _line(row: Row) -> str:
    times = *_ms(row.first_token), *_ms(row.gap)
    share = f"{row.within_limits:.0%}"
    return _COLUMNS.format(f"{row.rate:g}", row.side, *times, share, f"{row.goodput:.3g}")


def _ms(spread: Spread | None) -> tuple[str, str]:
    if spread is None:
        return "-", "-"
    return f"{1000 * spread.median_s:,.1f}", f"{1000 * spread.p99_s:,.1f}"
