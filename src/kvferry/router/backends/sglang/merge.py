"""One answer from those of several choices, as one engine would give it. No I/O."""

from collections.abc import Sequence
from typing import Any, Protocol

import msgspec

from kvferry.router.request.resume import chunks
from kvferry.router.request.resume.chunks import Json

_OF_THE_PROMPT = ("prompt_tokens", "prompt_tokens_details")


class Merger(Protocol):
    """Makes the client's reply from those of its choices."""

    def whole(self, replies: Sequence[bytes]) -> bytes: ...
    def events(self, index: int, data: bytes) -> bytes: ...
    def last_events(self) -> bytes: ...


class ChoiceMerger:
    """Merges choices, which are numbered prompt by prompt. May raise `chunks.MALFORMED`."""

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._identity: Json = {}
        self._usages: dict[int, Json] = {}
        self._extras: dict[int, Json] = {}

    def whole(self, replies: Sequence[bytes]) -> bytes:
        parts = [msgspec.json.decode(reply, type=Json) for reply in replies]
        for index, part in enumerate(parts):
            self._take(index, part)
        choices = [choice for part in parts for choice in part["choices"]]
        return msgspec.json.encode(parts[0] | {"choices": choices} | self._extra() | self._usage())

    def events(self, index: int, data: bytes) -> bytes:
        """One choice's chunks for the client. What is about the whole answer waits for the end."""
        shown = []
        for chunk in chunks.parse(data):
            if not self._identity:
                names = ("id", "object", "created", "model")
                self._identity = {name: chunk[name] for name in names if name in chunk}
            if chunk["choices"]:
                _renumber(chunk, index)
                shown.append(chunks.encode(chunk | self._identity))
            else:
                self._take(index, chunk)
        return b"".join(shown)

    def last_events(self) -> bytes:
        head: Json = self._identity | {"choices": []}
        return b"".join(chunks.encode(head | one) for one in (self._extra(), self._usage()) if one)

    def _take(self, index: int, part: Json) -> None:
        _renumber(part, index)
        if part.get("usage"):
            self._usages[index] = part["usage"]
        if part.get("sglext"):
            self._extras[index] = self._extras.get(index, {}) | part["sglext"]

    def _usage(self) -> Json:
        total: Json = {}
        for index, usage in self._usages.items():
            repeats = _OF_THE_PROMPT if index % self._samples else ()
            total = _add(total, {name: one for name, one in usage.items() if name not in repeats})
        if not total:
            return {}
        total["total_tokens"] = total["prompt_tokens"] + total["completion_tokens"]
        return {"usage": total}

    def _extra(self) -> Json:
        """SGLang's own fields are the first choice's, but for two that list all samples."""
        if not (extras := [self._extras[index] for index in sorted(self._extras)]):
            return {}
        extra = dict(extras[0])
        if extra.get("output_ids"):
            extra["output_ids"] = [ids for one in extras for ids in one["output_ids"]]
        if extra.get("spec_tokens_details") and self._samples > 1:
            extra["spec_tokens_details"] = [one.get("spec_tokens_details") for one in extras]
        return {"sglext": extra}


def _renumber(part: Json, index: int) -> None:
    for choice in part["choices"]:
        choice["index"] = index


def _add(one: Any, other: Any) -> Any:
    if one is None or other is None:
        return other if one is None else one
    if isinstance(one, dict):
        return {name: _add(one.get(name), other.get(name)) for name in one | other}
    return one + other
