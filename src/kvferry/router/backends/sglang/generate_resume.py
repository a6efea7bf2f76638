"""Resuming a stream of /generate, whose events have token ids. No I/O.

An event has the whole answer so far, or with --incremental-streaming-output only what is new.
"""

import copy
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import msgspec

from kvferry.router.api import sse
from kvferry.router.api.body import Body
from kvferry.router.backends.sglang.resume import Continuation
from kvferry.router.request.resume import BaseResumer, Diverged, bodies, chunks
from kvferry.router.request.resume.chunks import Json

T = TypeVar("T")

_MAX_UNREAD_BYTES = 32 << 10
# What grows with the answer: at an event's top, and in its `meta_info`.
_GROWING = ("text", "output_ids")
_GROWING_META = (
    *("output_token_logprobs", "output_top_logprobs"),
    *("output_token_sampling_mask", "output_token_sampling_logprobs"),
)
_COUNTS = ("completion_tokens", "output_token_logprobs_length")
_OF_THE_FIRST = ("id", "prompt_tokens", "cached_tokens", "cached_tokens_details")
# These treat a token alike whether it is in the prompt or in the output. That holds for `stop`,
# since SGLang sends nothing while the answer ends in the start of a stop string.
_STATELESS = frozenset(
    (
        *("text", "input_ids", "sampling_params", "stream", "rid", "model", "priority"),
        *("return_logprob", "logprob_start_len", "top_logprobs_num", "return_text_in_logprobs"),
        *("return_prompt_token_ids", "lora_path", "extra_key", "cache_salt", "routing_key"),
        *("session_id", "conversation_id", "log_metrics", "no_logs", "custom_labels"),
    )
)
_STATELESS_PARAMS = frozenset(
    (
        *("max_new_tokens", "min_new_tokens", "n", "temperature", "top_p", "top_k", "min_p"),
        *("sampling_seed", "logit_bias", "ignore_eos", "stop", "stop_token_ids", "no_stop_trim"),
        *("skip_special_tokens", "spaces_between_special_tokens", "stream_interval"),
    )
)
_LIMITS = ("max_new_tokens", "min_new_tokens")

_Answer = dict[str, Any]  # The text and the lists that grow, by name.


class _Ask(Protocol):
    async def __call__(
        self, path: str, fields: dict[str, object], name: str, kind: type[T]
    ) -> T | None: ...


class GenerateResumer(BaseResumer):
    """Continues from the tokens so far if nothing else has state, and otherwise replays."""

    def __init__(self, body: Body, ask: _Ask) -> None:
        self._body, self._ask = body, ask
        self._params = next(sse.decoded_whole(body.raw("sampling_params"), Json), Json())
        self.may_continue = _is_plain(body, self._params)
        self._is_incremental = False
        self._splice: _Splice | None = None
        # What the client has.
        self._answer: _Answer = {}
        self._first: Json = {}
        self._last: Json = {}  # Like `_first`, an event's `meta_info`.
        self._unread = bytearray()
        self._is_parsable, self._tokens = True, 0

    @property
    def is_spliced(self) -> bool:
        return self._splice is not None

    @property
    def only_records(self) -> bool:
        return self._splice is None

    def on_engine(self, is_incremental: bool) -> None:
        """Called before an engine's first event."""
        if self._first and is_incremental != self._is_incremental:
            raise Diverged("its --incremental-streaming-output differs from the first engine's")
        self._is_incremental = is_incremental

    def filter(self, data: bytes) -> bytes:
        if self._splice is not None:
            data = self._splice.feed(data)
        if not self._is_incremental and b"data: {" in data:
            self._unread.clear()  # The latest event has it all.
        self._unread += data
        if not self._first or (self._is_incremental and len(self._unread) > _MAX_UNREAD_BYTES):
            self._read()
        return data

    def has_grown(self) -> bool:
        self._read()
        before, self._tokens = self._tokens, len(self._answer.get("output_ids", ()))
        return self._tokens > before

    def can_resume(self) -> bool:
        self._read()
        return self._is_parsable and bool(self._first)

    def lacks_only_its_end(self) -> bool:
        return bool(self._last.get("finish_reason"))

    def change_strategy(self) -> bool:
        continued = self._splice is not None and self._splice.continues
        self.may_continue &= not continued
        return continued

    async def next_body(self) -> Body:
        """Begin a new attempt."""
        if continuation := await self.find_continuation():
            continuation.begin()
            return continuation.body
        self._begin(continues=False)()
        return self._body

    async def find_continuation(self) -> Continuation | None:
        if not (self.may_continue and self.can_resume()) or self.lacks_only_its_end():
            return None
        output, versions = self._answer.get("output_ids"), (self._first, self._last)
        if not output or len({one.get("weight_version") for one in versions}) > 1:
            return None  # The last event must tell which weights made which tokens.
        prompt = await self._find_prompt()
        if not prompt or len(prompt) != self._first.get("prompt_tokens"):
            return None
        if "text" in self._answer and not await self._has_all_text(output):
            return None
        given = {name: count for name in _LIMITS if (count := self._params.get(name))}
        params = self._params | {name: max(n - len(output), 0) for name, n in given.items()}
        fields = {"input_ids": prompt + output, "sampling_params": params}
        return Continuation(self._body.without("text").changed(fields), self._begin(True))

    def _begin(self, continues: bool) -> Callable[[], None]:
        def begin() -> None:
            self._splice = _Splice(self._answer, self._first, self._is_incremental, continues)

        return begin

    async def _find_prompt(self) -> list[int] | None:
        if self._body.has("input_ids"):
            return next(sse.decoded_whole(self._body.raw("input_ids"), list[int]), None)
        fields: dict[str, object] = {"prompt": msgspec.Raw(self._body.raw("text"))}
        return await self._ask("/tokenize", fields, "tokens", list[int])

    async def _has_all_text(self, output: list[int]) -> bool:
        """The client has not if the last token ends inside a character."""
        skips = self._params.get("skip_special_tokens") is not False
        fields = {"tokens": output, "skip_special_tokens": skips}
        text = await self._ask("/detokenize", fields, "text", str)
        return bodies.spells(self._answer["text"], text)

    def _read(self) -> None:
        data, self._unread = bytes(self._unread), bytearray()
        try:
            for event in chunks.parse(data):
                self._last = event["meta_info"]
                self._first = self._first or self._last
                self._answer = _extend(self._answer if self._is_incremental else {}, _parts(event))
        except chunks.MALFORMED:
            self._is_parsable = False


class _Splice:
    """Makes a new attempt's events follow those that the client has."""

    def __init__(self, sent: _Answer, first: Json, is_incremental: bool, continues: bool) -> None:
        self.continues = self._has_caught_up = continues
        self._sent, self._first, self._is_incremental = _extend({}, sent), first, is_incremental
        self._moved_tokens = len(sent["output_ids"]) if continues else 0
        self._replayed: _Answer = {}

    def feed(self, data: bytes) -> bytes:
        try:
            shown = [chunks.encode(event) for event in chunks.parse(data) if self._join(event)]
        except chunks.MALFORMED as error:
            raise Diverged(f"its stream cannot be read: {error!r}") from None
        return b"".join(shown) + (sse.DONE if data.endswith(sse.DONE) else b"")

    def _join(self, event: Json) -> bool:
        """Change the event for the client. False if it has nothing new."""
        meta, parts = event["meta_info"], _parts(event)
        if meta["prompt_tokens"] != self._first["prompt_tokens"] + self._moved_tokens:
            raise Diverged("it did not take the prompt that it was given")
        if self.continues:
            self._count_moved(event)
            parts = parts if self._is_incremental else _extend(_extend({}, self._sent), parts)
        elif not self._has_caught_up:
            made = _extend(self._replayed, parts) if self._is_incremental else parts
            if not self._catches_up(made, bool(meta["finish_reason"])):
                return False
            self._has_caught_up = True
            if self._is_incremental:
                parts = {name: one[len(self._sent.get(name, ())) :] for name, one in made.items()}
        for name, part in parts.items():
            (event if name in _GROWING else meta)[name] = part
        meta.update({name: self._first[name] for name in _OF_THE_FIRST if name in self._first})
        return True

    def _catches_up(self, made: _Answer, has_ended: bool) -> bool:
        pairs = [(made[name], self._sent[name]) for name in _GROWING if name in self._sent]
        if any(new[: len(old)] != old[: len(new)] for new, old in pairs):
            raise Diverged("its answer differs from what was sent")
        is_behind = any(len(new) < len(old) for new, old in pairs)
        if is_behind and has_ended:
            raise Diverged("it ended before what was sent")
        return not is_behind and (has_ended or any(len(new) > len(old) for new, old in pairs))

    def _count_moved(self, event: Json) -> None:
        """The engine counts as prompt what the client has as output."""
        meta, moved = event["meta_info"], self._moved_tokens
        meta.update({name: meta[name] + moved for name in _COUNTS if name in meta})
        if "length" in (finish := meta["finish_reason"] or {}):
            finish["length"] += moved
        if "prompt_token_ids" in event:
            del event["prompt_token_ids"][-moved:]
        if spans := meta.get("weight_versions"):
            for span in spans:
                span["start"], span["end"] = span["start"] + moved, span["end"] + moved
            if spans[0]["version"] == (version := self._first["weight_version"]):
                spans[0]["start"] = 0
            else:
                spans.insert(0, {"version": version, "start": 0, "end": moved})


def _parts(event: Json) -> _Answer:
    meta = event["meta_info"]
    found = {name: event.get(name) for name in _GROWING} | {n: meta.get(n) for n in _GROWING_META}
    return {name: part for name, part in found.items() if part is not None}


def _extend(answer: _Answer, more: _Answer) -> _Answer:
    for name, part in more.items():
        if name in answer:
            answer[name] += part
        else:
            answer[name] = copy.copy(part)
    return answer


def _is_plain(body: Body, params: Json) -> bool:
    """Whether nothing but the answer's tokens decides how it goes on."""
    others = {name: value for name, value in params.items() if name not in _STATELESS_PARAMS}
    return (
        body.has("text") != body.has("input_ids")
        and all(name in _STATELESS or not body.has(name) for name in body.names)
        and others.pop("repetition_penalty", 1) in (1, None)
        and not any(others.values())
        and "max_new_tokens" in params  # The default is the engine's, and would start anew.
        and all(isinstance(params.get(name), int | None) for name in _LIMITS)
    )
