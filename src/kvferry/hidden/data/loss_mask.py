"""Loss masks: which tokens of a conversation the assistant wrote.

Tokenizing a conversation turn by turn gives wrong places under templates that rewrite earlier
turns, as those do that drop old reasoning or move the system prompt. So the whole conversation is
rendered again with a placeholder for each of the assistant's turns. What surrounds them are the
frames, which the assistant did not write. These must be found in the real rendering, in order and
in exactly one way, and what lies between them is the assistant's. Anything else is an error.

Token ids are held as the characters of a string here, for its fast searches.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from kvferry.hidden.data.records import Chat
from kvferry.hidden.data.tokenizers import Tokenizer
from kvferry.hidden.data.turns import Message
from kvferry.hidden.errors import BadSample

# Digits are one token in any vocabulary, and do not merge with their neighbours.
_PLACEHOLDERS = ("7", "8")


@dataclass(frozen=True)
class _Frame:
    """White space at its edges may merge with the assistant's text, so only `core` must match."""

    before: str
    core: str
    after: str


@dataclass(frozen=True)
class _TemplateTraits:
    opening: str  # What the template puts between the generation prompt and an answer.
    closes: bool  # Whether a token ends the assistant's turn.


class LossMasker:
    """Derives the loss masks of conversations under one chat template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._blank: dict[str, bool] = {}  # At most one entry for each token of the vocabulary.
        self._traits: _TemplateTraits | None = None

    def mask(self, chat: Chat, ids: list[int]) -> list[bool]:
        """True from after each generation prompt up to and including the end-of-turn token."""
        if not chat.trained:
            raise _no_mask("the conversation has no turn of the assistant")
        if chat.no_mask:
            raise _no_mask(chat.no_mask)
        traits = self._traits = self._traits or self._probe_template()
        *leading, last = self._between_placeholders(chat.messages, chat.tools, "assistant")
        self._check_tool_results_are_framed(chat)
        texts = [text.removesuffix(traits.opening) for text in leading] + [last]
        frames = [self._frame(text) for text in texts]
        spans = _spans(_as_text(ids), frames, traits.closes)
        mask = [False] * len(ids)
        for (start, stop), trained in zip(spans, chat.trained, strict=True):
            mask[start:stop] = [trained] * (stop - start)
        return mask

    def _probe_template(self) -> _TemplateTraits:
        question = [{"role": "user", "content": "Which digit?"}]
        prompt = _as_text(self._tokenizer.chat(question, prompt=True))
        head, tail = self._between_placeholders(
            [*question, {"role": "assistant"}], None, "assistant"
        )
        shared = common_prefix_length(head, prompt)
        opening = head[shared:]
        if self._frame(prompt[shared:]).before:
            # The prompt's own white space, split otherwise now that something follows it.
            opening = opening.removeprefix(self._frame(opening).before)
        return _TemplateTraits(opening, closes=bool(self._frame(tail).core))

    def _between_placeholders(
        self, messages: list[Message], tools: list[Any] | None, role: str
    ) -> list[str]:
        """Two renderings that differ only in the placeholders show where those are."""
        try:
            one, other = (
                _as_text(self._tokenizer.chat(_with_placeholders(messages, role, text), tools))
                for text in _PLACEHOLDERS
            )
        except BadSample as error:
            raise _no_mask(f"the {role} turns cannot be replaced ({error})") from None
        places = [at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b]
        turns = sum(message["role"] == role for message in messages)
        if len(one) != len(other) or len(places) != turns:
            raise _no_mask(f"the chat template does not show each {role} turn once")
        return [one[a + 1 : b] for a, b in zip([-1, *places], [*places, len(one)], strict=True)]

    def _check_tool_results_are_framed(self, chat: Chat) -> None:
        """A template that shows a result only beside its call would pass it off as an answer."""
        if any(message["role"] == "tool" for message in chat.messages):
            without_calls = _with_placeholders(chat.messages, "assistant", _PLACEHOLDERS[0])
            self._between_placeholders(without_calls, chat.tools, "tool")

    def _frame(self, text: str) -> _Frame:
        start, stop = 0, len(text)
        while start < stop and self._is_blank(text[start]):
            start += 1
        while start < stop and self._is_blank(text[stop - 1]):
            stop -= 1
        return _Frame(text[:start], text[start:stop], text[stop:])

    def _is_blank(self, token: str) -> bool:
        if token not in self._blank:
            self._blank[token] = not self._tokenizer.decode([ord(token)]).strip()
        return self._blank[token]


def _with_placeholders(messages: list[Message], role: str, text: str) -> list[Message]:
    kept = ("role", "name", "tool_call_id")
    return [
        {name: message[name] for name in kept if name in message} | {"content": text}
        if message["role"] == role
        else message
        for message in messages
    ]


def _spans(text: str, frames: list[_Frame], closes: bool) -> list[tuple[int, int]]:
    places = _locate(text, frames)
    spans = []
    for turn, (left, right) in enumerate(pairwise(frames)):
        start, stop = places[turn] + len(left.core), places[turn + 1]
        start += common_prefix_length(text[start:stop], left.after)
        if closes and right.core:
            stop += 1
        else:
            stop -= common_prefix_length(text[start:stop][::-1], right.before[::-1])
        spans.append((start, stop))
    return spans


def _locate(text: str, frames: list[_Frame]) -> list[int]:
    """Where each frame's core starts. The earliest and the latest fit must be the same."""
    first, *middle, last = frames
    head, tail = first.before + first.core, last.core + last.after
    start, stop = len(head), len(text) - len(tail)
    cores = [frame.core for frame in middle]
    earliest = _earliest(text[start:stop], cores)
    if not (text.startswith(head) and text.endswith(tail)) or start > stop or earliest is None:
        raise _no_mask("the chat template lets the assistant's turns change the other turns")
    mirrored = _earliest(text[start:stop][::-1], [core[::-1] for core in reversed(cores)]) or []
    latest = [stop - start - at - len(core) for at, core in zip(mirrored[::-1], cores, strict=True)]
    if earliest != latest:
        raise _no_mask("it is ambiguous where one of the assistant's turns ends")
    return [len(first.before), *(start + at for at in earliest), stop]


def _earliest(text: str, parts: list[str]) -> list[int] | None:
    places, at = [], 0
    for part in parts:
        at = text.find(part, at)
        if at < 0:
            return None
        places.append(at)
        at += len(part)
    return places


def _as_text(ids: list[int]) -> str:
    return "".join(map(chr, ids))


def common_prefix_length(one: Sequence[object], other: Sequence[object]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _no_mask(reason: str) -> BadSample:
    return BadSample(
        f"no loss mask can be derived: {reason}. "
        "Give input_ids with a loss_mask, or turn the assistant's mask off"
    )
