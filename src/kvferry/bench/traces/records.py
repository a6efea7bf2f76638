"""What the formats' readers share: their interface, and JSON records whose errors name a line."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Annotated, ClassVar, TextIO, TypeVar

import msgspec

from kvferry.bench.traces.trace import TraceRequest
from kvferry.hidden.data import json_text

T = TypeVar("T")

MAX_TOKENS = 1 << 26

Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
Time = Annotated[float, msgspec.Meta(ge=0, le=1e15)]


class BadLine(Exception):
    """A line of a trace cannot be read."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(f"line {line}: {reason}")


class TraceReader(ABC):
    """Reads the files of one trace in one format."""

    title: ClassVar[str]

    def __init__(self) -> None:
        self._requests: list[TraceRequest] = []

    @abstractmethod
    def read(self, file: TextIO, is_document: bool) -> int:
        """Return how many records it had. In a JSON document, records may span lines."""

    def finish(self) -> tuple[list[TraceRequest], list[str]]:
        """The requests in any order, and notes on what was left out or changed."""
        return self._requests, []


def json_records(file: TextIO, is_document: bool, kind: type[T]) -> Iterator[tuple[int, T]]:
    for line, text in json_text.values(file) if is_document else json_text.lines(file):
        if text := text.strip(json_text.BLANK):
            yield line, convert(line, decode(line, text), kind)


def decode(line: int, text: str) -> object:
    try:
        return json_text.DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise BadLine(line, f"not JSON: {error.msg} (column {error.colno})") from None
    except (ValueError, RecursionError):
        raise BadLine(line, "the JSON is nested too deeply, or has an enormous number") from None


def convert(line: int, value: object, kind: type[T]) -> T:
    """Not strict, since a detour through a table turns 12 into 12.0 or "12"."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, RecursionError, UnicodeError) as error:
        raise BadLine(line, str(error)) from None
