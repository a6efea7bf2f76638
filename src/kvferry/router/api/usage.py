"""A reply's token counts: reading them for the log, and correcting them for the client. No I/O.

vLLM carries `cached_tokens` across a handoff itself, if the prefill has replied before decode is
asked. But to a decode engine a pulled prompt was already in the cache, so it reports that nothing
was written there. So some counts are copied from the prefill engine's reply into the client's.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import msgspec
from msgspec import Raw

from kvferry.router.api import sse

Path = tuple[str, ...]  # Of names, within a reply's `usage`.

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_DATA = b"data: "
_COUNT = b't_tokens":'  # Of `prompt_`, `input_` or `output_tokens`. In a text, quotes are escaped.

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)] | None


class TokenCounts(NamedTuple):
    """What is known of one answer. The cached tokens are among the prompt's."""

    prompt: int | None = None
    completion: int | None = None
    cached: int | None = None
    id: str | None = None

    def filled_from(self, other: "TokenCounts") -> "TokenCounts":
        prompt, completion, cached, id = self
        return TokenCounts(
            other.prompt if prompt is None else prompt,
            other.completion if completion is None else completion,
            other.cached if cached is None else cached,
            id or other.id,
        )


class _Details(msgspec.Struct):
    cached_tokens: _Count = None


class _Usage(msgspec.Struct):
    """That of any of the APIs, or the `meta_info` of SGLang's /generate."""

    id: str | None = None
    prompt_tokens: _Count = None
    completion_tokens: _Count = None
    cached_tokens: _Count = None
    prompt_tokens_details: _Details | None = None
    input_tokens: _Count = None
    output_tokens: _Count = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: _Count = None
    cache_creation_input_tokens: _Count = None

    def counts(self, id: str | None) -> TokenCounts:
        details = self.prompt_tokens_details or self.input_tokens_details or self
        if self.prompt_tokens is not None:
            prompt, completion = self.prompt_tokens, self.completion_tokens
            return TokenCounts(prompt, completion, details.cached_tokens, id or self.id)
        # Anthropic's `input_tokens` leave out those that were read from the cache or written to it.
        read, written = self.cache_read_input_tokens, self.cache_creation_input_tokens
        total = (self.input_tokens or 0) + (read or 0) + (written or 0)
        cached = details.cached_tokens if read is None else read
        return TokenCounts(total or None, self.output_tokens, cached, id)


class _Reply(msgspec.Struct):
    id: str | None = None
    request_id: str | None = None  # In /inference/v1/generate.
    usage: _Usage | None = None
    meta_info: _Usage | None = None
    response: "_Reply | None" = None
    message: "_Reply | None" = None

    def counts(self) -> TokenCounts:
        if self.message is not None:  # It is only starting.
            return self.message.counts()._replace(completion=None)
        reply = self.response or self
        usage, id = reply.usage or reply.meta_info, reply.id or reply.request_id
        return usage.counts(id) if usage else TokenCounts(id=id)


_decode_reply = msgspec.json.Decoder(_Reply).decode


def read_counts(reply: bytes) -> TokenCounts:
    """Of a whole JSON reply, or of one event's data."""
    try:
        return _decode_reply(reply).counts()
    except (ValueError, RecursionError):
        return TokenCounts()


class StreamCounts:
    """Follows a client's stream. It parses only the first event, and the last that has counts."""

    def __init__(self) -> None:
        self._first: TokenCounts | None = None
        self._last = b""

    def add(self, events: bytes) -> None:
        if self._first is None and _DATA in events:
            self._first = read_counts(_line_after(events, events.index(_DATA)))
        if _COUNT in events:
            self._last = events

    def read(self) -> TokenCounts:
        first, events = self._first or TokenCounts(), self._last
        if not events:
            return first
        last = read_counts(_line_after(events, events.rfind(b"\n", 0, events.rindex(_COUNT)) + 1))
        return last.filled_from(first)


def _line_after(events: bytes, start: int) -> bytes:
    """The data of the line that begins there."""
    return events[start + len(_DATA) : events.find(b"\n", start)]


@dataclass(frozen=True)
class UsageCounts:
    """Values from the prefill engine's `usage`, to be written over the decode engine's."""

    values: dict[Path, bytes]
    mark: bytes  # Few events have it, and only those are parsed.

    @classmethod
    def from_usage(cls, usage: bytes, paths: tuple[Path, ...]) -> Self | None:
        """None unless the engine reported them all, which takes a flag."""
        try:
            values = {path: _get(usage, path) for path in paths}
        except (KeyError, ValueError):
            return None
        if not values or not all(value.isdigit() for value in values.values()):
            return None
        return cls(values, b'"%b"' % paths[0][-1].encode())

    def put_into(self, data: bytes) -> bytes:
        """`data` is a whole JSON reply, or whole events."""
        if self.mark not in data:
            return data
        if data.startswith(b"{"):
            return self._put(data)
        for payload in sse.payloads(data):
            if self.mark in payload:
                data = data.replace(_DATA + payload, _DATA + self._put(payload))
        return data

    def _put(self, reply: bytes) -> bytes:
        for place in (("usage",), ("response", "usage")):
            with suppress(KeyError, ValueError, RecursionError):
                changed = reply
                for path, value in self.values.items():
                    changed = _set(changed, place + path, value)
                return changed
        return reply


def _get(data: bytes, path: Path) -> bytes:
    for name in path:
        data = bytes(_decode_fields(data)[name])
    return data


def _set(data: bytes, path: Path, value: bytes) -> bytes:
    """Replaces a value that is there, and leaves all others as their bytes."""
    if not path:
        return value
    fields = _decode_fields(data)
    fields[path[0]] = Raw(_set(bytes(fields[path[0]]), path[1:], value))
    return msgspec.json.encode(fields)
