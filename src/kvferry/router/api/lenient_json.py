"""Reads a client's JSON as vLLM does, with Python's own parser, which takes more than msgspec.

That is half a surrogate pair, as in a string that JavaScript has cut inside an emoji, and `NaN` and
`Infinity`, which Python's clients write.
"""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

T = TypeVar("T")
Text = bytes | bytearray | memoryview | Raw

_VALUE_ENDS = rb"(?=\s*(?:[,\]}]|\Z))"
# Each stand-in is as long as what it stands for, and valid exactly where that is.
_STAND_INS = (
    (re.compile(rb"\\u[dD][89a-fA-F]"), rb"\\uff"),
    (re.compile(rb"\xed[\xa0-\xbf]"), b"\xef\xbf"),
    (re.compile(b"NaN" + _VALUE_ENDS), b"[ ]"),
    (re.compile(b"-Infinity" + _VALUE_ENDS), b"[       ]"),
    (re.compile(b"Infinity" + _VALUE_ENDS), b"[      ]"),
)


def decoder(kind: type[T]) -> Callable[[Text], T]:
    """What `kind` leaves raw keeps the client's bytes. A decoded string has the stand-ins."""
    strict = msgspec.json.Decoder(kind).decode

    def decode(text: Any) -> T:
        try:
            return strict(text)
        except msgspec.ValidationError:
            raise
        except ValueError:
            masked = text
        for pattern, stand_in in _STAND_INS:
            masked = pattern.sub(stand_in, masked)
        value = strict(buffer := bytearray(masked))
        memoryview(buffer)[:] = text  # A `Raw` is a view of the buffer.
        return value

    return decode


decode_fields = decoder(dict[str, Raw])
decode_items = decoder(list[Raw])
