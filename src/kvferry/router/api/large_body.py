"""Splits a large JSON object into its fields, a little at a time.

A JSON parser holds the GIL until it has finished, which for 60 MiB would stall every stream. This
finds only the top level's commas and colons, and returns to the event loop after each window. Large
values are neither copied nor validated: if one is malformed, the engine says so.
"""

import asyncio
import codecs
import json
from collections.abc import AsyncIterator
from typing import NamedTuple

import numpy as np
from msgspec import Raw

from kvferry.router.api import lenient_json

LARGE_BYTES = 2 << 20
MAX_DEPTH = 128
MAX_FIELDS = 4096

_WINDOW_BYTES = 128 << 10
_SPACE = b" \t\r\n"
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_decode_raw, _decode_name = lenient_json.decoder(Raw), lenient_json.decoder(str)


class NotAnObject(ValueError):
    """The body may be valid JSON, but it has no fields."""


class Fields(NamedTuple):
    """The top level of a JSON object."""

    values: dict[str, Raw]
    items: dict[str, int]  # How many each value has, if it is a large array.


async def split_fields(data: bytearray) -> Fields:
    """Raises ValueError, or RecursionError if it is nested too deeply."""
    text = await _trimmed(await _as_utf8(data))
    if bytes(text[:1]) != b"{":
        raise NotAnObject
    fields, marks = Fields({}, {}), await _find_marks(text)
    found = bytes(text[at] for at, _ in marks)
    if found == b"{}" and not await _trimmed(text[1:-1]):
        return fields
    if found != b"{" + b":," * (len(marks) // 2 - 1) + b":}" or marks[-1][0] != len(text) - 1:
        raise ValueError("its top level is not one whole object")
    for (start, _), (colon, _), (end, commas) in zip(
        marks[::2], marks[1::2], marks[2::2], strict=False
    ):
        key, value = await _trimmed(text[start + 1 : colon]), await _trimmed(text[colon + 1 : end])
        if len(key) > LARGE_BYTES:
            raise ValueError(f"a field's name is longer than {LARGE_BYTES} bytes")
        name = _decode_name(key)
        fields.values[name] = Raw(value) if len(value) > LARGE_BYTES else _decode_raw(value)
        fields.items[name] = commas + 1
    return fields


async def _windows(text: memoryview) -> AsyncIterator[bytes]:
    for at in range(0, len(text), _WINDOW_BYTES):
        yield bytes(text[at : at + _WINDOW_BYTES])
        await asyncio.sleep(0)


async def _as_utf8(data: bytearray) -> memoryview:
    encoding = json.detect_encoding(bytes(data[:4]))
    decoder, recoded = codecs.getincrementaldecoder(encoding)("surrogatepass"), bytearray()
    async for window in _windows(memoryview(data)):
        text = decoder.decode(window)
        if encoding != "utf-8":
            recoded += text.encode(errors="surrogatepass")
    decoder.decode(b"", final=True)
    if encoding != "utf-8":
        data.clear()
    return memoryview(data or recoded)


async def _trimmed(text: memoryview) -> memoryview:
    while text and text[0] in _SPACE:
        window = bytes(text[:_WINDOW_BYTES])
        text = text[len(window) - len(window.lstrip(_SPACE)) :]
        await asyncio.sleep(0)
    while text and text[-1] in _SPACE:
        window = bytes(text[-_WINDOW_BYTES:])
        text = text[: len(text) - len(window) + len(window.rstrip(_SPACE))]
        await asyncio.sleep(0)
    await asyncio.sleep(0)
    return text


async def _find_marks(text: memoryview) -> list[tuple[int, int]]:
    """The top level's braces, colons and commas: where each is, and the inner commas before it."""
    marks: list[tuple[int, int]] = []
    offset = depth = commas = 0
    in_string = is_escaped = False
    async for window in _windows(text):
        start, offset = offset, offset + len(window)
        if is_escaped or b"\\" in window:
            window = b"_" + window[1:] if is_escaped else window
            window = window.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            is_escaped = window.endswith(b"\\")
        if in_string and b'"' not in window:
            continue
        chars = np.frombuffer(window, np.uint8)
        outside = np.logical_xor.accumulate(chars == ord('"')) == in_string
        steps = _STEPS[chars] * outside
        depths = depth + steps.cumsum(dtype=np.int32)
        if depths.max() > MAX_DEPTH:
            raise RecursionError
        is_comma = (chars == ord(",")) & outside
        is_mark = (is_comma | (chars == ord(":")) & outside | (steps > 0)) & (depths == 1)
        places = np.flatnonzero(is_mark | (steps < 0) & (depths < 1))
        if len(marks) + len(places) > 2 * MAX_FIELDS + 1:
            raise ValueError(f"it has more than {MAX_FIELDS} fields, the limit for its size")
        inner, before = np.flatnonzero(is_comma & (depths == 2)), 0
        for at, count in zip(places.tolist(), np.searchsorted(inner, places).tolist(), strict=True):
            marks.append((start + at, commas + count - before))
            commas, before = 0, count
        commas += len(inner) - before
        depth, in_string = int(depths[-1]), not outside[-1]
    return marks
