"""An engine's log: how far its start has come, and why it ended."""

import re
from pathlib import Path
from typing import BinaryIO

_TAIL_BYTES = 256 << 10
_CAUSE_LINES = 6
_LINE_CHARS = 600

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] ", of which either half may be absent.
_PREFIX = re.compile(r"(\(\w+ pid=\d+\) ?)*((?P<level>[A-Z]+) [\d-]+ [\d:]+ \[[^\]]*\] ?)?")
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception)(: |$)|[\w.-]+( serve)?: error: ")
# What the outer processes raise once an inner one has died.
_ECHO = re.compile(r"initialization failed|See (the )?(root cause|stack trace)|EngineDeadError")
_STAGES = {
    "non-default args": "reading the model's config",
    "Using max model len": "starting the engine core",
    "Initializing a V1 LLM engine": "loading weights",
    "Loading weights took": "warming up",
    "init engine": "starting the HTTP server",
    # SGLang's.
    "server_args=": "starting the scheduler",
    "Load weight begin": "loading weights",
    "Load weight end": "warming up",
}


class EngineLog:
    """One file for all lives of an engine. Only the latest life is read."""

    def __init__(self, path: Path, product: str = "vLLM") -> None:
        self.path, self._product = path, product
        self._start_bytes = 0

    def begin(self) -> BinaryIO:
        file = self.path.open("ab", buffering=0)
        self._start_bytes = file.tell()
        return file

    def stage(self) -> str:
        text = self._tail()
        reached = [stage for mark, stage in _STAGES.items() if mark in text]
        return reached[-1] if reached else f"importing {self._product}"

    def _tail(self) -> str:
        try:
            with self.path.open("rb") as file:
                file.seek(max(self._start_bytes, file.seek(0, 2) - _TAIL_BYTES))
                return file.read(_TAIL_BYTES).decode(errors="replace")
        except OSError:
            return ""

    def cause(self) -> list[str]:
        return find_cause(self._tail())


def find_cause(log: str) -> list[str]:
    """The lines that say what went wrong first; if none does, the log's last lines."""
    lines = [_split(line) for line in _COLOUR.sub("", log).splitlines()]
    raised = [
        index
        for index, (level, text) in enumerate(lines)
        if level in (None, "ERROR", "CRITICAL") and _EXCEPTION.match(text)
    ]
    ours = [index for index in raised if lines[index][1].startswith("kvferry.errors.")]
    original = [index for index in raised if not _ECHO.search(lines[index][1])]
    if best := ours or original or raised:
        cause = _message(lines[best[-1] :])
    else:
        cause = [text for _, text in lines if text.strip()][-_CAUSE_LINES:]
    return [text[:_LINE_CHARS] for text in cause]


def _split(line: str) -> tuple[str | None, str]:
    prefix = _PREFIX.match(line)
    assert prefix is not None  # All of it is optional.
    return prefix["level"], line[prefix.end() :].rstrip()


def _message(lines: list[tuple[str | None, str]]) -> list[str]:
    """The first line's exception, with the further lines of its message."""
    (first_level, first), *rest = lines[:_CAUSE_LINES]
    message = [first]
    for level, text in rest:
        if level != first_level or not text or text.startswith(("Traceback", "Process ", "[")):
            break
        message.append(text)
    return message
