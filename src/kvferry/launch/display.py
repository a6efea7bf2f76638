"""Output to the terminal: lines, tables, and on a TTY one line of progress below them."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from rich.console import Console, RenderableType

from kvferry.errors import ConfigError

_PIPE_COLUMNS = 10_000  # So that a script gets each row of a table on one line.
_ERASE_LINE = "\r\x1b[K"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Display:
    """A text stream that strips control characters, and ignores a terminal that has closed.

    If the text `is_result` of a command, losing it raises ConfigError, unless its reader has left.
    """

    def __init__(self, file: TextIO, is_result: bool = False) -> None:
        self._file, self._is_result = file, is_result
        self.live = file.isatty() and os.environ.get("TERM") != "dumb"
        self._progress_shown = False

    def say(self, line: str = "") -> None:
        self.write(line + "\n")

    def write(self, text: str) -> None:
        self.end_progress()
        self._send(_CONTROL.sub("", text))

    def render(self, *parts: RenderableType) -> None:
        """Print rich tables or texts. Strings are not markup, but may still need `printable`."""
        console = Console(file=self._file, markup=False, emoji=False, highlight=False)
        if not console.is_terminal:
            console.width = _PIPE_COLUMNS
        self.end_progress()
        with self._writing():  # Even a capture flushes the file.
            with console.capture() as captured:
                for part in parts:
                    console.print(part)
            self._send(captured.get())

    def progress(self, line: str) -> None:
        # A line that wraps could not be erased.
        self._send(_ERASE_LINE + line[: shutil.get_terminal_size().columns - 1])
        self._progress_shown = True

    def end_progress(self) -> None:
        if self._progress_shown:
            self._send(_ERASE_LINE)
            self._progress_shown = False

    def _send(self, text: str) -> None:
        encoding = self._file.encoding or "utf-8"
        with self._writing():
            self._file.write(text.encode(encoding, "replace").decode(encoding))
            self._file.flush()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self._is_result and not isinstance(error, BrokenPipeError):
                raise ConfigError(f"cannot write the output: {error}") from None


def printable(text: str) -> str:
    """Spell out what a terminal would obey: escapes, line breaks, changes of direction."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
