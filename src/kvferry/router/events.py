"""Server-sent events, as the completion routes write them. No I/O."""

import re
from typing import Literal

import msgspec

from kvferry.router.errors import ApiError, LegFailed

DONE = b"data: [DONE]\n\n"
_END = b"\n\n"

# A quote inside a JSON string is escaped, so no text of a user or a model can match these.
_ABORTED = re.compile(rb'"finish_reason": ?"abort"')
_ERROR = b'data: {"error"'

Opening = Literal["undecided", "answer", "refusal"]


class Splitter:
    """Holds back a partial event, so that an error can follow whatever a client has been sent."""

    def __init__(self, max_event_bytes: int) -> None:
        self._max_event_bytes = max_event_bytes
        self._partial = bytearray()

    def feed(self, data: bytes) -> bytes:
        """Return the events that `data` completes, joined."""
        if not self._partial and data.endswith(_END):
            return data
        searched = max(len(self._partial) - 1, 0)
        self._partial += data
        end = self._partial.rfind(_END, searched)
        size = 0 if end < 0 else end + len(_END)
        events = bytes(self._partial[:size])
        del self._partial[:size]
        if len(self._partial) > self._max_event_bytes:
            raise LegFailed(f"an event is longer than {self._max_event_bytes} bytes")
        return events


def is_aborted(data: bytes) -> bool:
    """Whether an engine gave the request up, which vLLM reports with status 200."""
    return _ABORTED.search(data) is not None


def has_error(events: bytes) -> bool:
    return _ERROR in events


def error_events(error: ApiError) -> bytes:
    return b"data: " + error.body() + _END + DONE


class _Delta(msgspec.Struct):
    role: str | None = None
    content: object = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def only_names_role(self) -> bool:
        delta = self.delta
        return bool(delta and delta.role and not delta.content and not self.finish_reason)


class _Error(msgspec.Struct):
    code: object = None
    message: object = None


class _Event(msgspec.Struct):
    choices: list[_Choice] = []
    error: _Error | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


def judge_opening(events: bytes) -> Opening:
    """Say what a stream's first events amount to; raise LegFailed for an engine's own fault.

    A chat stream names the role first, even when the next event aborts it, so that decides nothing.
    """
    for text in events.split(_END):
        if not text.startswith(b"data:"):
            continue
        try:
            event = _decode_event(text.removeprefix(b"data:"))
        except ValueError:
            return "answer"
        if event.error is not None:
            if event.error.code in range(400, 500):
                return "refusal"
            raise LegFailed(f"its stream began with an error: {event.error.message}")
        if not all(choice.only_names_role for choice in event.choices):
            return "answer"
    return "undecided"
