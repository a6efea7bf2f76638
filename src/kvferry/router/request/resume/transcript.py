"""What a client has been sent of a stream. No I/O."""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field

from kvferry.router.request.resume import chunks
from kvferry.router.request.resume.chunks import Channel, Json

# Most streams never need a resume, and most are shorter than this, so they are never parsed.
_MAX_UNREAD_BYTES = 32 << 10


@dataclass
class ChoiceTranscript:
    """What the client has of one choice."""

    # In UTF-8. To add to a str copies it, and one emoji makes it four times as large.
    encoded: defaultdict[Channel, bytearray] = field(default_factory=lambda: defaultdict(bytearray))
    tokens: "array[int]" = field(default_factory=lambda: array("I"))
    shown_tokens: int = 0  # Later ones have had no effect that the client could see.
    logprobs: int = 0
    named_calls: set[int] = field(default_factory=set)  # The tool calls that have their id.
    finished: bool = False

    def texts(self) -> dict[Channel, str]:
        return {channel: text.decode() for channel, text in self.encoded.items()}

    def add(self, choice: Json, ids_shown: bool) -> None:
        logprobs = chunks.count_logprobs(choice)
        shown = ids_shown or logprobs > 0
        for channel, holder, name in chunks.texts(choice):
            self.encoded[channel] += holder[name].encode()
            shown = True
        self.named_calls.update(one["index"] for one in chunks.tool_calls(choice) if one.get("id"))
        self.tokens.extend(choice.get("token_ids") or ())
        self.logprobs += logprobs
        self.finished |= bool(choice.get("finish_reason"))
        if shown or self.finished:
            self.shown_tokens = len(self.tokens)


class Transcript:
    """What the client has of a stream. Events are parsed lazily: `read` updates the fields."""

    def __init__(self, ids_shown: bool) -> None:
        self.choices: dict[int, ChoiceTranscript] = {}
        self.prompt = array("I")  # The first choice's.
        self.identity: Json = {}  # What all chunks of one stream have in common.
        self.has_usage = False
        self.parsable = True
        self._ids_shown = ids_shown
        self._unread = bytearray()

    def add(self, data: bytes) -> None:
        # Before adding, so that a long prompt's ids do not delay the first token.
        if len(self._unread) > _MAX_UNREAD_BYTES:
            self.read()
        self._unread += data

    def read(self) -> None:
        data, self._unread = bytes(self._unread), bytearray()
        try:
            for chunk in chunks.parse(data) if self.parsable else ():
                self._read_chunk(chunk)
        except chunks.MALFORMED:
            self.parsable = False

    def rewind(self) -> None:
        """Forget the tokens that the client saw nothing of, such as half of a character."""
        self.read()
        for seen in self.choices.values():
            del seen.tokens[seen.shown_tokens :]

    def size(self) -> int:
        """A number that grows whenever the client gets more of the answer."""
        self.read()
        return sum(
            seen.shown_tokens + seen.finished + sum(map(len, seen.encoded.values()))
            for seen in self.choices.values()
        )

    def has_finished(self, choices: int) -> bool:
        self.read()
        return sum(seen.finished for seen in self.choices.values()) >= choices

    def _read_chunk(self, chunk: Json) -> None:
        if not self.identity:
            self.identity = {name: chunk[name] for name in ("id", "created", "model")}
            self.prompt.extend(chunks.prompt_ids(chunk) or ())
        self.has_usage |= not chunk["choices"]
        for choice in chunk["choices"]:
            if (seen := self.choices.get(choice["index"])) is None:
                seen = self.choices[choice["index"]] = ChoiceTranscript()
            seen.add(choice, self._ids_shown)
