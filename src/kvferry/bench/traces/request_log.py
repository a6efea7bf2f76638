"""The router's request log, also among other lines and behind prefixes such as kubectl's."""

import re
from collections.abc import Iterator
from typing import Annotated, TextIO

import msgspec

from kvferry.bench.traces.records import Time, Tokens, TraceReader, convert, decode
from kvferry.bench.traces.trace import Prompt, TraceRequest
from kvferry.hidden.data import json_text
from kvferry.router.api.routes import GENERATING, SGLANG_ONLY

# Either field will do, so that a line that has lost its start or its end is noticed.
REQUEST_LINE = re.compile(r'\{ ?"time": ?\d+(\.\d+)?, ?"route"|"total_ms" ?:')

_MAX_EPOCH_S = 1e11  # Beyond it, a tool has turned the seconds into milliseconds.
_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]")


class _Logged(msgspec.Struct):
    time: Annotated[float, msgspec.Meta(ge=0, le=_MAX_EPOCH_S)]  # When the request ended.
    total_ms: Time
    route: str
    model: str | None = None
    prompt_tokens: Tokens | None = None
    completion_tokens: Tokens | None = None
    prefixes: dict[str, Tokens] | None = None  # About how many tokens each key stands for.

    @property
    def began_s(self) -> float:
        return self.time - self.total_ms / 1e3


class RequestLogReader(TraceReader):
    """Lines are in the order in which requests ended, so prefixes are matched only at the end."""

    title = "request log"

    def __init__(self) -> None:
        super().__init__()
        self._logged: list[_Logged] = []
        self._notes: list[str] = []

    def read(self, file: TextIO, is_document: bool) -> int:
        records = 0
        for line, text in json_text.values(file) if is_document else self._request_lines(file):
            logged, records = convert(line, decode(line, text), _Logged), records + 1
            if logged.route in GENERATING or logged.route in SGLANG_ONLY:
                self._logged.append(logged)
        return records

    def _request_lines(self, file: TextIO) -> Iterator[tuple[int, str]]:
        for line, text in json_text.lines(file):
            if not REQUEST_LINE.search(text := _COLOURS.sub("", text)):
                continue
            record = text[max(text.find("{"), 0) :].strip(json_text.BLANK)
            if text.endswith(("\n", "\r")) or json_text.is_json(record):
                yield line, record
            else:  # It was copied while the router wrote it.
                self._notes.append(f"Line {line} is left out, since the log ends inside it.")

    def finish(self) -> tuple[list[TraceRequest], list[str]]:
        owners: dict[str, tuple[Prompt, int]] = {}
        for one in sorted(self._logged, key=lambda one: one.began_s):
            if one.prompt_tokens is None or one.completion_tokens is None:
                continue
            prefixes = one.prefixes or {}
            known = (owners[key] for key in prefixes if key in owners)
            longest = max(known, key=lambda owner: owner[1], default=(None, 0))
            prompt = Prompt(one.prompt_tokens, *longest)
            for key, tokens in prefixes.items():
                owners.setdefault(key, (prompt, tokens))
            self._requests.append(TraceRequest(one.began_s, prompt, one.completion_tokens))
        if uncounted := len(self._logged) - len(self._requests):
            self._notes.append(
                f"{uncounted:,} requests are left out, since they have no token counts: they "
                "failed, their engine reported none, or an older router logged them."
            )
        if len(models := {one.model for one in self._logged if one.prompt_tokens} - {None}) > 1:
            self._notes.append(f"Its requests for {len(models)} models all go to one.")
        return self._requests, self._notes
