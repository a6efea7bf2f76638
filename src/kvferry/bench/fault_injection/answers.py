"""Parses the answer that a client received, and compares it with the reference engine's.

This shares no code with the router, or a bug in that code could hide itself.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from kvferry.bench.client import RequestFailed, quote

# Batching moves float32 log-probabilities by far less, and a wrong cache by far more.
LOGPROB_TOLERANCE = 0.01

_USAGE = ("prompt_tokens", "completion_tokens", "total_tokens")
# /v1/messages splits a prompt's tokens by what was cached, which differs from the reference.
_INPUT_PARTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")


@dataclass
class _Choice:
    text: str = ""
    reasoning: str = ""
    roles: list[str] = field(default_factory=list)
    finish_reasons: list[str] = field(default_factory=list)
    stop_reasons: list[object] = field(default_factory=list)
    tokens: list[str] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def add(self, part: dict[str, Any]) -> bool:
        message = part.get("delta") or part.get("message") or {}
        # Where there are two names, the second is SGLang's.
        text = part.get("text") or message.get("content")
        reasoning = message.get("reasoning") or message.get("reasoning_content")
        self.text += text or ""
        self.reasoning += reasoning or ""
        self.roles += _as_list(message.get("role"))
        self.finish_reasons += _as_list(part.get("finish_reason"))
        self.stop_reasons += _as_list(part.get("stop_reason", part.get("matched_stop")))
        logprobs = part.get("logprobs") or {}
        chat_entries = logprobs.get("content") or []
        self.tokens += logprobs.get("tokens") or [entry["token"] for entry in chat_entries]
        self.logprobs += map(
            float, logprobs.get("token_logprobs") or [entry["logprob"] for entry in chat_entries]
        )
        return bool(text or reasoning)


@dataclass
class Answer:
    """The content of one response. Its lists keep every occurrence, so that a duplicate shows."""

    ids: list[str] = field(default_factory=list)
    choices: dict[int, _Choice] = field(default_factory=dict)
    usage: list[dict[str, int]] = field(default_factory=list)
    # The rest is for streams of /v1/messages and /v1/responses.
    events: list[str] = field(default_factory=list)  # With their indexes. Deltas in a row are one.
    sequence_numbers: list[int] = field(default_factory=list)
    item_ids: list[str] = field(default_factory=list)
    repeated_texts: list[str] = field(default_factory=list)  # From the events that close a part.

    @property
    def has_last_event(self) -> bool:
        return any(event in _LAST_EVENTS for event in self.events)

    @property
    def text(self) -> str:
        return self.choices[0].text if 0 in self.choices else ""

    def add(self, data: bytes) -> bool:
        """Add a whole response, or one event of a stream. Return whether it had any text."""
        try:
            return self._add(json.loads(data))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise RequestFailed(f"unreadable: {quote(data)}") from None

    def _add(self, response: dict[str, Any]) -> bool:
        kind = response.get("type", "")
        if kind == "error" or response.get("error") is not None:
            raise RequestFailed(f"error: {quote(response.get('error', response))}")
        if "meta_info" in response:
            return self._add_generated(response, response["meta_info"])
        if kind == "message":
            return self._add_message(response)
        if response.get("object") == "response":
            return self._add_response(response)
        if kind.startswith("response."):
            return self._add_response_event(kind, response)
        return self._add_message_event(kind, response) if kind else self._add_choices(response)

    def _add_choices(self, response: dict[str, Any]) -> bool:
        _number(self.ids, response["id"])
        self.usage += [
            {name: usage[name] for name in _USAGE} for usage in _as_list(response.get("usage"))
        ]
        had_text = False
        for part in response["choices"]:
            had_text |= self.choices.setdefault(int(part["index"]), _Choice()).add(part)
        return had_text

    def _add_generated(self, output: dict[str, Any], meta: dict[str, Any]) -> bool:
        """Each event of /generate has the whole answer so far."""
        _number(self.ids, meta["id"])
        choice, tokens = self.choices.setdefault(0, _Choice()), list(map(str, output["output_ids"]))
        if (
            not output["text"].startswith(choice.text)
            or tokens[: len(choice.tokens)] != choice.tokens
        ):
            raise RequestFailed(f"{quote(output['text'])} does not continue {quote(choice.text)}")
        choice.tokens = tokens
        choice.logprobs = [float(entry[0]) for entry in meta.get("output_token_logprobs") or []]
        if end := meta["finish_reason"] or {}:
            self.usage.append({name: meta[name] for name in ("prompt_tokens", "completion_tokens")})
        text = output["text"].removeprefix(choice.text)
        return self._add_output(text, finish_reason=end.get("type"), stop_reason=end.get("matched"))

    def _add_message(self, message: dict[str, Any]) -> bool:
        _number(self.ids, message["id"])
        self._add_output(role=message["role"])
        self._add_message_end(message, message["usage"])
        blocks = message["content"]
        return self._add_output(_join(blocks, "text"), _join(blocks, "thinking"))

    def _add_message_event(self, kind: str, event: dict[str, Any]) -> bool:
        self._add_event(kind, event.get("index"))
        if kind == "message_start":
            return self._add_message(event["message"])
        if kind == "message_delta":
            self._add_message_end(event["delta"], event["usage"])
        part = event.get("delta") or event.get("content_block") or {}
        return self._add_output(part.get("text"), part.get("thinking"))

    def _add_message_end(self, end: dict[str, Any], usage: dict[str, Any]) -> None:
        prompt_tokens = sum(usage.get(name) or 0 for name in _INPUT_PARTS)
        self.usage.append({"input_tokens": prompt_tokens, "output_tokens": usage["output_tokens"]})
        self._add_output(finish_reason=end.get("stop_reason"), stop_reason=end.get("stop_sequence"))

    def _add_response(self, response: dict[str, Any]) -> bool:
        self._add_response_state(response)
        return self._add_output(_output_text(response), _output_text(response, "reasoning"))

    def _add_response_event(self, kind: str, event: dict[str, Any]) -> bool:
        self.sequence_numbers.append(event["sequence_number"])
        item_id = event["item"]["id"] if "item" in event else event.get("item_id")
        item = None if item_id is None else f"item {_number(self.item_ids, item_id)}"
        self._add_event(kind, event.get("output_index"), event.get("content_index"), item)
        if "response" in event:
            self._add_response_state(event["response"])
            self.repeated_texts.append(_output_text(event["response"]))
        elif kind.endswith(".done"):
            parts = event.get("item", {}).get("content") or [event.get("part", event)]
            self.repeated_texts.append(_join(parts, "text"))
        if kind == "response.output_text.delta":
            return self._add_output(text=event["delta"])
        return self._add_output(reasoning=event.get("delta"))

    def _add_response_state(self, response: dict[str, Any]) -> None:
        if response.get("error") is not None:
            raise RequestFailed(f"error: {quote(response['error'])}")
        _number(self.ids, response["id"])
        names = "input_tokens", "output_tokens", "total_tokens"
        self.usage += [{name: one[name] for name in names} for one in _as_list(response["usage"])]
        details = response.get("incomplete_details")
        self._add_output(finish_reason=response["status"], stop_reason=details)

    def _add_event(self, kind: str, *indexes: object) -> None:
        event = " ".join([kind, *(str(index) for index in indexes if index is not None)])
        is_delta = kind == "content_block_delta" or kind.endswith(".delta")
        if not (is_delta and self.events[-1:] == [event]):
            self.events.append(event)

    def _add_output(
        self,
        text: str | None = None,
        reasoning: str | None = None,
        role: str | None = None,
        **ending: object,
    ) -> bool:
        """These two APIs have one choice, which is kept as a chat's would be."""
        delta = {"content": text, "reasoning": reasoning, "role": role}
        return self.choices.setdefault(0, _Choice()).add({"delta": delta, **ending})


def differences(got: Answer, expected: Answer) -> Iterator[str]:
    if len(got.ids) != 1:
        yield f"{len(got.ids)} ids: {quote(got.ids)}"
    for due, number in enumerate(got.sequence_numbers):
        if number != due:
            yield f"sequence number {number}, not {due}"
            break
    yield from _compare("events", got.events, expected.events)
    yield from _compare("usage", got.usage, expected.usage)
    yield from _compare("choices", sorted(got.choices), sorted(expected.choices))
    for index in sorted(got.choices.keys() & expected.choices.keys()):
        ours, theirs = got.choices[index], expected.choices[index]
        for name in ("text", "reasoning", "roles", "finish_reasons", "stop_reasons", "tokens"):
            yield from _compare(name, getattr(ours, name), getattr(theirs, name))
        if not _are_close(ours.logprobs, theirs.logprobs):
            yield from _compare("logprobs", ours.logprobs, theirs.logprobs)
    yield from _compare("repeated_texts", got.repeated_texts, expected.repeated_texts)


def _compare(name: str, got: object, expected: object) -> Iterator[str]:
    if got != expected:
        yield f"{name}: {quote(got)}, not {quote(expected)}"


def _are_close(got: list[float], expected: list[float]) -> bool:
    return len(got) == len(expected) and all(
        math.isclose(one, other, abs_tol=LOGPROB_TOLERANCE)
        for one, other in zip(got, expected, strict=True)
    )


def _number(ids: list[str], found: str) -> int:
    """Random ids are compared by the order in which they first appear."""
    if found not in ids:
        ids.append(found)
    return ids.index(found)


def _output_text(response: dict[str, Any], kind: str = "message") -> str:
    items = (item for item in response["output"] if item["type"] == kind)
    return "".join(_join(item["content"], "text") for item in items)


def _join(parts: list[dict[str, Any]], name: str) -> str:
    return "".join(part.get(name) or "" for part in parts)


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else [value]
