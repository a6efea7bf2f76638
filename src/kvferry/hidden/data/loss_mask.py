"""Loss masks: which tokens of a conversation the assistant wrote.

Tokenizing a conversation turn by turn gives wrong places under templates that rewrite earlier
turns, as those do that drop old reasoning or move the system prompt. So the whole conversation is
rendered again with a placeholder for each of the assistant's turns. What surrounds them are the
frames, which the assistant did not write. These must be found in the real rendering, in order and
in exactly one way, and what lies between them is the assistant's. Anything else is an error.

Some templates show a tool's result only after its call. There a turn keeps its calls, with
placeholders for their arguments, and is rendered once alone to learn where it starts and ends.

Token ids are held as the characters of a string here, for its fast searches.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

from kvferry.hidden.data.records import Chat
from kvferry.hidden.data.tokenizers import Tokenizer
from kvferry.hidden.data.turns import Message
from kvferry.hidden.errors import BadSample

# Digits are one token in any vocabulary, and do not merge with their neighbours.
_PLACEHOLDERS = ("7", "8")
_QUESTION = {"role": "user", "content": "Which digit?"}
_CALL = {"id": "call00000", "type": "function", "function": {"name": "count", "arguments": {}}}
_TOOL_USE: list[Message] = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "Nine", "tool_call_id": _CALL["id"]},
    {"role": "assistant", "content": "Nine."},
]


@dataclass(frozen=True)
class _Frame:
    """White space at its edges may merge with the assistant's text, so only `core` must match."""

    before: str
    core: str
    after: str


@dataclass(frozen=True)
class _TemplateTraits:
    prompt: str  # `_QUESTION` and the generation prompt.
    opening: str  # What the template puts between the generation prompt and an answer.
    closes: bool  # Whether a token ends the assistant's turn.


class LossMasker:
    """Derives the loss masks of conversations under one chat template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._blank: dict[str, bool] = {}  # At most one entry for each token of the vocabulary.
        # Not `cached_property`, whose lock in Python 3.11 a forked worker could inherit as held.
        self._known_traits: _TemplateTraits | None = None
        self._known_need: bool | None = None

    def mask(self, chat: Chat, ids: list[int]) -> list[bool]:
        """True from after each generation prompt up to and including the end-of-turn token."""
        if not chat.trained:
            raise _no_mask("the conversation has no turn of the assistant")
        if chat.no_mask:
            raise _no_mask(chat.no_mask)
        keep_calls = any("tool_calls" in one for one in chat.messages) and self._needs_calls()
        if keep_calls:
            _check_text_beside_calls(chat)
        spans = self._find_turns(chat.messages, chat.tools, ids, keep_calls)
        mask = [False] * len(ids)
        for (start, stop), trained in zip(spans, chat.trained, strict=True):
            mask[start:stop] = [trained] * (stop - start)
        return mask

    def _find_turns(
        self, messages: list[Message], tools: list[Any] | None, ids: list[int], keep_calls: bool
    ) -> list[tuple[int, int]]:
        *leading, last = self._between_placeholders(messages, tools, "assistant", keep_calls)
        if any(message["role"] == "tool" for message in messages):
            # A result that is not in a frame would pass for the assistant's.
            outline = _with_placeholders(messages, "assistant", _PLACEHOLDERS[0], keep_calls)
            self._between_placeholders(outline, tools, "tool")
        texts = [text.removesuffix(self._traits.opening) for text in leading] + [last]
        return _spans(_as_text(ids), [self._frame(text) for text in texts], self._traits.closes)

    @property
    def _traits(self) -> _TemplateTraits:
        self._known_traits = self._known_traits or self._probe_template()
        return self._known_traits

    def _probe_template(self) -> _TemplateTraits:
        prompt = _as_text(self._tokenizer.chat([_QUESTION], prompt=True))
        head, tail = self._between_placeholders(
            [_QUESTION, {"role": "assistant"}], None, "assistant"
        )
        shared = common_prefix_length(head, prompt)
        opening = head[shared:]
        if self._frame(prompt[shared:]).before:
            # The prompt's own white space, split otherwise now that something follows it.
            opening = opening.removeprefix(self._frame(opening).before)
        return _TemplateTraits(prompt, opening, closes=bool(self._frame(tail).core))

    def _needs_calls(self) -> bool:
        """Whether the frames are lost when text takes the place of a call."""
        if self._known_need is None:
            try:
                self._find_turns(_TOOL_USE, None, self._tokenizer.chat(_TOOL_USE), keep_calls=False)
                self._known_need = False
            except BadSample:
                self._known_need = True
        return self._known_need

    def _between_placeholders(
        self, messages: list[Message], tools: list[Any] | None, role: str, keep_calls: bool = False
    ) -> list[str]:
        """Two renderings that differ only in the placeholders show where those are."""
        outlines = [_with_placeholders(messages, role, text, keep_calls) for text in _PLACEHOLDERS]
        try:
            one, other = (_as_text(self._tokenizer.chat(outline, tools)) for outline in outlines)
        except BadSample as error:
            raise _no_mask(f"the {role} turns cannot be replaced ({error})") from None
        places = [at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b]
        turns = [message for message in outlines[0] if message["role"] == role]
        counts = [len(turn.get("tool_calls", ())) or 1 for turn in turns]
        if len(one) != len(other) or len(places) != sum(counts):
            raise _no_mask(f"the chat template does not show each {role} turn once")
        texts, stop, remaining = [], 0, iter(places)
        for turn, count in zip(turns, counts, strict=True):
            own = list(islice(remaining, count))
            body = self._calls_alone(turn) if "tool_calls" in turn else one[own[0]]
            start = one.find(body, max(stop, own[-1] + 1 - len(body)), own[0] + len(body))
            if start < 0:
                raise _no_mask("the chat template lets the other turns change a tool call")
            texts.append(one[stop:start])
            stop = start + len(body)
        return [*texts, one[stop:]]

    def _calls_alone(self, turn: Message) -> str:
        """What the assistant writes for a turn of calls, without the token that ends the turn."""
        traits, text = self._traits, _as_text(self._tokenizer.chat([_QUESTION, turn]))
        written = text[common_prefix_length(text, traits.prompt) :].removeprefix(traits.opening)
        core = self._frame(written).core
        return core[:-1] if traits.closes else core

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


def _with_placeholders(
    messages: list[Message], role: str, text: str, keep_calls: bool
) -> list[Message]:
    def replaced(message: Message) -> Message:
        kept = {name: message[name] for name in ("role", "name", "tool_call_id") if name in message}
        if not (keep_calls and "tool_calls" in message):
            return kept | {"content": text}
        calls = [
            call | {"function": call["function"] | {"arguments": {"digit": text}}}
            for call in message["tool_calls"]
        ]
        return kept | {"content": "", "tool_calls": calls}

    return [replaced(message) if message["role"] == role else message for message in messages]


def _check_text_beside_calls(chat: Chat) -> None:
    """Gemma 4 puts that text after the results, where it counts as the next answer's."""
    answers = [message for message in chat.messages if message["role"] == "assistant"]
    for answer, (trained, following) in zip(answers, pairwise(chat.trained), strict=False):
        if "tool_calls" in answer and answer["content"].strip() and trained != following:
            raise _no_mask("text beside a tool call has another weight than the next answer")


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
