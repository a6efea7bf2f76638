"""One record of training data, in the shapes that people have it, as one of a few plain types."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from kvferry.hidden.data.turns import Conversation, Message, as_json, read_tools
from kvferry.hidden.data.values import Fields, as_list, as_text, is_empty, plain, shown, unquoted
from kvferry.hidden.errors import BadSample

_IGNORED_LABEL = -100
_TURNS = ("messages", "conversations")
_QUESTIONS = ("instruction", "question", "prompt", "query", "input")
_ANSWERS = ("output", "response", "answer")
_MEDIA = ("images", "videos", "audios", "image", "video", "audio")
# These would reach `apply_chat_template` itself, and not the template.
_NOT_FOR_TEMPLATES = re.compile(
    "self|conversation|messages|tools|chat_template|add_generation_prompt|continue_final_message"
    "|tokenize|tokenizer_kwargs|padding|truncation|max_length|return_.*"
)


# The tags and keys of these go into `digest`, which stored formats hold.
class Tokens(msgspec.Struct, frozen=True, tag="Tokens"):
    """A record that is already tokenized."""

    ids: list[int]
    loss_mask: list[bool] | None = None


class Text(msgspec.Struct, frozen=True, tag="Text"):
    """A record of plain text."""

    text: str


class Completion(msgspec.Struct, frozen=True, tag="Completion"):
    """Plain text whose second part is trained on."""

    prompt: str
    completion: str


class Segments(msgspec.Struct, frozen=True, tag="Segments"):
    """Texts that are tokenized one by one, and whether each is trained on."""

    segments: list[tuple[str, bool]]


class Chat(msgspec.Struct, frozen=True, tag="Chat", omit_defaults=True):
    """A conversation, in the form that chat templates take."""

    messages: list[Message]
    tools: list[Any] | None
    trained: list[bool]  # One for each of the assistant's turns.
    template_kwargs: dict[str, Any] | None = None
    no_mask: str = ""  # Why `trained` cannot say what the record asks for.


Record = Tokens | Text | Completion | Segments | Chat


def parse(value: Any) -> Record:
    """Raises BadSample if the value is not a record."""
    return parse_with_unused(value)[0]


def parse_with_unused(value: Any) -> tuple[Record, set[str]]:
    """The record, and the names of the fields that went into no part of it."""
    fields = Fields(as_object(value))
    record = _parse(fields, value)
    if not isinstance(record, Tokens):
        try:
            as_json(msgspec.structs.astuple(record)).encode()
            msgspec.json.encode(record, order="sorted")
        except UnicodeEncodeError:
            raise BadSample("the text holds half of a surrogate pair") from None
        except (TypeError, RecursionError) as error:
            raise BadSample(f"the conversation is not JSON: {error}") from None
    return record, fields.unused()


def digest(record: Record) -> str:
    """Equal for equal records, however they were spelled or stored. Stored formats hold it."""
    return hashlib.sha256(msgspec.json.encode(record, order="sorted")).hexdigest()


def as_object(value: Any) -> Mapping[str, Any]:
    if isinstance(value := plain(value), str):
        return {"text": value}
    if isinstance(value, list):
        return {"messages" if value and isinstance(value[0], Mapping) else "input_ids": value}
    if not isinstance(value, Mapping):
        raise BadSample(f"a record is an object, a text or a list, not {shown(value)}")
    return value


def _parse(record: Fields, value: Any) -> Record:
    if "input_ids" in record:
        return _tokens(record)
    if record.peek("text") not in (None, "") and not record.first(*_TURNS):
        return Text(as_text(record.take("text"), "text"))
    conversation = Conversation()
    if name := record.first(*_TURNS, "conversation"):
        conversation.add(record, name, record.take(name))
    elif "segments" in record:
        return _segments(record)
    elif "prompt" in record and "completion" in record:
        prompt, completion = record.take("prompt"), record.take("completion")
        if isinstance(prompt, str) and isinstance(completion, str):
            return _completion(record, prompt, completion)
        _add_completion(conversation, record, prompt, "completion")
    elif record.first(*_QUESTIONS) and (name := record.first(*_ANSWERS)):
        _add_history(conversation, record)
        _add_completion(conversation, record, _question(record), name)
    else:
        raise _unknown_shape(record, list(as_object(value)))
    return _chat(record, conversation)


def _unknown_shape(record: Fields, names: list[str]) -> BadSample:
    if record.first("chosen", "chosen_messages"):
        return _preference_pair()
    if "text" in record:
        return BadSample("the text is empty")
    if "completions" in record:
        return BadSample("it has labelled steps; join those to train on into one completion")
    return BadSample(
        "the record has no messages, conversations, instruction and output, prompt and completion, "
        f"segments, text or input_ids; its fields are {shown(names)}"
    )


def _preference_pair() -> BadSample:
    return BadSample(
        "it is a preference pair, and a sample has one answer; "
        "put the one to train on in messages, output or completion"
    )


def _chat(record: Fields, conversation: Conversation) -> Chat:
    if not conversation.messages:
        raise BadSample("the conversation is empty")
    if "chosen" in record and conversation.messages[-1]["role"] != "assistant":
        raise _preference_pair()
    _check_usable(record)
    conversation.set_system(record)
    options = unquoted(record.take("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(options, Mapping):
        raise BadSample(f"chat_template_kwargs must be an object, not {shown(options)}")
    if refused := [name for name in options if _NOT_FOR_TEMPLATES.fullmatch(str(name))]:
        raise BadSample(f"a record's chat_template_kwargs may not set {shown(refused[0])}")
    options = {name: option for name, option in options.items() if option is not None} or None
    tools = read_tools(record)
    return Chat(conversation.messages, tools, conversation.trained, options, conversation.no_mask)


def _check_usable(record: Fields) -> None:
    for name in _MEDIA:
        if not is_empty(record.take(name)):
            raise BadSample(f"it has {name}, and token ids cannot carry media")
    for name in ("kto_tag", "label"):
        if record.peek(name) is False:
            raise BadSample(
                f"its {name} is false, which marks an answer to avoid; "
                f"remove such records, or remove {name} to train on them"
            )


def _completion(record: Fields, prompt: str, completion: str) -> Completion:
    _check_usable(record)
    if not completion:
        raise BadSample("the completion is empty")
    for name in ("system", "system_prompt", "tools", "history"):
        if not is_empty(record.take(name)):
            raise BadSample(
                f"a plain prompt gets no chat template, so it has no place for {name}; "
                "rename prompt and completion to instruction and output"
            )
    return Completion(prompt, completion)


def _add_completion(conversation: Conversation, record: Fields, prompt: Any, name: str) -> None:
    """Either half may be a text or turns. Answers inside the prompt are not trained on."""
    if isinstance(prompt, str):
        conversation.say("user", prompt)
    else:
        conversation.add(record, "prompt", prompt, trained=False)
    if not conversation.messages or conversation.messages[-1]["role"] == "assistant":
        raise BadSample("the prompt is empty, or ends in the assistant's turn; write messages")
    if isinstance(answer := record.take(name), list):
        conversation.add(record, name, answer)
    else:
        conversation.say("assistant", as_text(answer, name))


def _question(record: Fields) -> Any:
    name = record.first(*_QUESTIONS)
    assert name is not None
    if name in ("prompt", "input") and isinstance(record.peek(name), list):
        return record.take(name)
    names = [one for one in dict.fromkeys((name, "input", "context")) if one in record]
    return "\n".join(filter(None, (as_text(record.take(one), one) for one in names)))


def _add_history(conversation: Conversation, record: Fields) -> None:
    for pair in as_list(unquoted(record.take("history"), "history") or [], "history"):
        if not isinstance(texts := plain(pair), list) or len(texts) != 2:
            raise BadSample(f"history holds pairs of a question and an answer, not {shown(pair)}")
        for role, text in zip(("user", "assistant"), texts, strict=True):
            conversation.say(role, as_text(text, "a turn of history"))


def _segments(record: Fields) -> Segments:
    segments = []
    for value in as_list(unquoted(record.take("segments"), "segments"), "segments"):
        segment = record.child(value, "segments", "a segment")
        if (label := segment.take("label")) not in (0, 1):
            raise BadSample(f"a segment's label must be true or false, not {shown(label)}")
        if text := as_text(segment.take("text"), "a segment's text"):
            segments.append((text, bool(label)))
    if not segments:
        raise BadSample("the text is empty")
    return Segments(segments)


def _tokens(record: Fields) -> Tokens:
    ids = _integers(record.take("input_ids"), "input_ids")
    if ids and not 0 <= min(ids) <= max(ids) < 2**63:
        raise BadSample("input_ids holds a number that is no token id")
    mask = _flags(record, "loss_mask", len(ids)) or _flags(record, "assistant_masks", len(ids))
    if mask is None and isinstance(labels := record.take("labels"), list):
        mask = [label != _IGNORED_LABEL for label in _column(labels, "labels", len(ids))]
    if completion := _flags(record, "completion_mask", len(ids)):
        mask = [one and other for one, other in zip(mask or completion, completion, strict=True)]
    if real := _flags(record, "attention_mask", len(ids)):
        # The engine would attend to padding.
        ids = [token for token, keep in zip(ids, real, strict=True) if keep]
        mask = mask and [flag for flag, keep in zip(mask, real, strict=True) if keep]
    if not ids:
        raise BadSample("there are no token ids")
    return Tokens(ids, mask)


def _flags(record: Fields, name: str, length: int) -> list[bool] | None:
    if name not in record:
        return None
    values = _column(record.take(name), name, length)
    if not all(value in (0, 1) for value in values):
        raise BadSample(f"{name} may hold only 0 and 1")
    return [bool(value) for value in values]


def _column(value: Any, name: str, length: int) -> list[Any]:
    values = as_list(value, name)
    if len(values) != length:
        raise BadSample(f"{name} has {len(values)} entries for {length} tokens")
    return values


def _integers(value: Any, name: str) -> list[int]:
    values = as_list(value, name)
    if set(map(type, values)) <= {int}:
        return values
    values = [plain(number) for number in values]
    for number in values:
        if type(number) is not int and not (type(number) is float and number.is_integer()):
            raise BadSample(f"{name} must hold whole numbers, not {shown(number)}")
    return [int(number) for number in values]
