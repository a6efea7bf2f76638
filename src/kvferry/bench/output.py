"""The tables and files that the benchmarks write."""

import io
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec
from rich.console import Console
from rich.table import Table

from kvferry.errors import ConfigError


def format_table(
    rows: Iterable[Sequence[str]], headers: Sequence[str] = (), left: Sequence[int] = (0,)
) -> str:
    """Columns are aligned right, except those in `left`. Cells are plain text, never markup."""
    table = Table(*headers, box=None, pad_edge=False, show_header=bool(headers))
    for row in rows:
        table.add_row(*row)
    for index, column in enumerate(table.columns):
        column.justify = "left" if index in left else "right"
    text = io.StringIO()
    # Wide enough that no figure is wrapped or cropped. As a dumb terminal, it would be 80 wide.
    Console(file=text, width=1000, force_terminal=False, markup=False, emoji=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def check_writable(flag: str, path: Path | None) -> None:
    """Fail now, rather than after a run of ten minutes."""
    if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
        raise ConfigError(f"{flag}: cannot write {path}")


def write_json(path: Path, settings: dict[str, object], report: msgspec.Struct) -> None:
    try:
        path.write_text(json.dumps(settings | msgspec.to_builtins(report), indent=2) + "\n")
    except OSError as error:
        raise ConfigError(f"--json: {error}") from None
