"""A report as text."""

from collections.abc import Iterator, Mapping, Sequence

from kvferry.bench.report import UNDISTURBED, Report, Row

_HEADS = ("fault", "applied", "engine out", "streams", "pause: median", "p99", "max")


def render(report: Report) -> str:
    totals = {
        "requests": f"{report.requests} in {report.seconds:.0f} s",
        "right": report.right,
        "wrong": report.wrong,
        "failed": report.failed,
        "faults": report.faults,
        "retries": report.retries,
        "resumes": report.resumes,
        "pulls": f"{report.pulls}, of {report.pulled_bytes / 2**20:,.0f} MiB",
        "overlaps": report.overlaps,
        "spills": report.spills,
        "failed pulls": _counts(report.failed_pulls),
        "offers": _counts(report.offers),
        "blocks held": report.held_blocks,
        "still spilled": f"{report.spilled_bytes} bytes",
    }
    rows = [_HEADS, *(_cells(kind, row) for kind, row in report.by_fault.items())]
    verdict = [f"FAILED: {problem}" for problem in report.problems] or ["PASSED"]
    lines = [f"{name:<14}{value}" for name, value in totals.items()]
    return "\n".join([*lines, "", *_align(rows), "", *verdict])


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.items()) or "0"


def _cells(kind: str, row: Row) -> Sequence[str]:
    pauses = row.pauses
    times_s = (pauses.median_s, pauses.p99_s, pauses.max_s) if pauses else (None,) * 3
    out = f"{row.never_out} never" if row.never_out else _seconds(row.slowest_out_s)
    applied = "-" if kind == UNDISTURBED else str(row.faults)
    return kind, applied, out, str(row.streams), *map(_seconds, times_s)


def _seconds(time_s: float | None) -> str:
    return "-" if time_s is None else f"{time_s:.2f} s"


def _align(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    first_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for first, *cells in rows:
        yield "  ".join([first.ljust(first_width), *map(str.rjust, cells, widths)])
