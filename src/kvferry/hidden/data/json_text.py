"""Cuts JSON Lines, a JSON array, or indented objects into the texts of their records."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

MAX_RECORD_CHARS = 64 << 20
# A byte-order mark turns up in mid-file where files were joined, and Ctrl-Z ends a DOS file.
BLANK = " \t\r\n\ufeff\x1a\xa0"
DECODER = json.JSONDecoder(strict=False)  # A bare tab in a string can mean only a tab.
_CHUNK_CHARS = 1 << 20
_GAP = re.compile(f"[{BLANK},]*")


class DocumentError(Exception):
    """After a syntax error in a JSON document, nothing says where the next record starts."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(f"line {line}: not JSON: {reason}")


def is_document(file: TextIO) -> bool:
    """Whether records may span lines. It reads the start of the file."""
    first, *rest = re.split("[\r\n]", file.read(_CHUNK_CHARS).lstrip(BLANK), maxsplit=1)
    first, more = first.strip(BLANK), "".join(rest).strip(BLANK)
    if first.startswith("["):
        return not (more and first.endswith("]") and is_json(first))
    if not first.startswith("{") and re.match(r"\[ *[\r\n]", more):
        # Read as JSON Lines, it would give an error for each line and none that names the cause.
        raise DocumentError(1, "a comment or other text comes before the array")
    return first.startswith("{") and first.endswith(("{", "["))


def is_json(text: str) -> bool:
    try:
        DECODER.decode(text.strip(BLANK))
    except (ValueError, RecursionError):
        return False
    return True


def lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """Each line with its number. One that is too long comes in pieces with the same number."""
    number = 1
    while text := file.readline(MAX_RECORD_CHARS):
        yield number, text
        number += text.endswith(("\n", "\r"))


def values(file: TextIO) -> Iterator[tuple[int, str]]:
    """Each record of a document, with the number of its first line."""
    text, at, line = "", 0, 1
    bracket, in_array = "[", False  # `bracket` is the array's own, if it may come next.
    while True:
        start = _GAP.match(text, at).end()  # type: ignore[union-attr]
        is_bracket, error = text[start : start + 1] == bracket != "", None
        try:
            end = start + 1 if is_bracket else DECODER.raw_decode(text, start)[1]
        except json.JSONDecodeError as found:
            end, error = len(text), found
        except (ValueError, RecursionError):
            raise DocumentError(line, "nested too deeply, or an enormous number") from None
        may_go_on = end == len(text) and end - at <= MAX_RECORD_CHARS
        if may_go_on and (more := file.read(max(_CHUNK_CHARS, end - at))):
            text, at = text[at:] + more, 0
            continue
        line += _line_ends(text[at:start])
        if start == len(text):
            if bracket == "]":
                raise DocumentError(line, "the file ends inside the array")
            return
        if in_array and not bracket:
            raise DocumentError(line, "there is more after the end of the records")
        if error:
            raise DocumentError(line + _line_ends(text[start : error.pos]), error.msg)
        if is_bracket:
            bracket, in_array = "" if in_array else "]", True
        else:
            yield line, text[start:end]
            bracket = "]" if in_array else ""
        line, at = line + _line_ends(text[start:end]), end


def _line_ends(text: str) -> int:
    return text.count("\n") or text.count("\r")
