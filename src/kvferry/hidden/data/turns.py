"""Turns and tools, as OpenAI, Anthropic and the trainers write them, in a chat template's form."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from kvferry.hidden.data.values import (
    Fields,
    as_list,
    as_text,
    is_empty,
    plain,
    shown,
    unquoted,
    unquoted_if_json,
)
from kvferry.hidden.errors import BadSample

Message = dict[str, Any]

_CALL = "function_call"
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", _CALL)},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
    "human": "user",
}
_TRAINING_FLAGS = ("weight", "loss_weight", "train", "training", "loss")
_TEXT_BLOCKS = (None, "text", "input_text", "output_text", "refusal")
_OTHER_BLOCKS = re.compile(
    r"((input|output)_)?(image|audio|video|file|document)(_url)?|resource(_link)?|search_result"
    r"|tool_\w+|(redacted_)?thinking|reasoning"
)
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


@dataclass
class _Content:
    """What a turn's blocks hold."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    weights: list[Any] = field(default_factory=list)  # One for each text; None if it has none.

    @property
    def text(self) -> str:
        # vLLM puts a line between parts. Axolotl, whose parts have flags, puts nothing.
        return ("\n" if set(self.weights) <= {None} else "").join(self.texts)


class Conversation:
    """Collects turns as messages."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.trained: list[bool] = []  # One for each of the assistant's turns.
        self.no_mask = ""  # Why a mask of whole assistant turns would be wrong.

    def add(self, record: Fields, name: str, turns: Any, *, trained: bool = True) -> None:
        for number, turn in enumerate(_as_turns(turns, name), 1):
            try:
                self._add_turn(record.child(turn, name, "a turn"), trained)
            except BadSample as error:
                raise BadSample(f"turn {number}: {error}") from None

    def say(self, role: str, text: str) -> None:
        self.messages.append({"role": role, "content": text})
        self.trained += [True] * (role == "assistant")

    def set_system(self, record: Fields) -> None:
        if (name := record.first("system", "system_prompt")) is None:
            return
        if not (text := _only_text(record, name)):
            return
        if self.messages[0]["role"] != "system":
            self.messages.insert(0, {"role": "system", "content": text})
        elif self.messages[0]["content"].strip() in ("", text.strip()):
            self.messages[0]["content"] = self.messages[0]["content"] or text
        else:
            raise BadSample(f"{name} differs from the system turn; remove one of the two")

    def _add_turn(self, turn: Fields, trained: bool) -> None:
        role = self._role(turn.take("role", "from"))
        source = turn.first("content", "value", "refusal")
        content = _Content() if source is None else _content(turn, source, role)
        if role == _CALL:
            role, content = "assistant", _call_turn(turn, content.text)
        for name in ("tool_calls", _CALL):
            content.calls += [_tool_call(turn, name, call) for call in _several(turn, name)]
        if source is None and not content.calls:
            raise BadSample("it has no content")
        self.messages += content.results
        if content.results and not (content.texts or content.calls or content.thoughts):
            return
        message: Message = {"role": role, "content": content.text}
        message |= {name: turn.take(name) for name in ("name", "tool_call_id") if name in turn}
        message |= _reasoning(turn, content)
        self.messages.append(message | ({"tool_calls": content.calls} if content.calls else {}))
        if role == "assistant":
            self.trained.append(self._is_trained(turn, content) and trained)
        elif turn.take("train", "training", "loss") or any(content.weights):
            self.no_mask = f"it asks for training on a {role} turn"
        turn.ignore(*_TRAINING_FLAGS)

    def _role(self, speaker: Any) -> str:
        name = speaker.strip().lower() if isinstance(speaker, str) else None
        if name not in _ROLES:
            raise BadSample(f"the role is {shown(speaker)}, not system, user, assistant or tool")
        if name == "function" and not any("tool_calls" in one for one in self.messages):
            raise BadSample("the role 'function' is ambiguous; write function_call or observation")
        return _ROLES[name]

    def _is_trained(self, turn: Fields, content: _Content) -> bool:
        whole = _weight(turn)
        default = 1 if whole is None else whole
        weights = {default if one is None else one for one in content.weights} or {default}
        if len(weights) > 1 or turn.take("train_detail"):
            self.no_mask = "it asks for training on a part of a turn"
        elif not weights <= {0, 1}:
            self.no_mask = f"a turn has the weight {min(weights)}, and a mask holds only 0 and 1"
        return weights != {0}


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Give an id to each call that has none, and pair results that have none with calls in order.

    ShareGPT has no ids. Mistral's templates want nine characters, and Gemma 4 finds calls by them.
    """
    linked, numbers = [], count()
    waiting: dict[str, None] = {}
    for message in messages:
        if "tool_calls" in message:
            calls = [
                call | {"id": call["id"] or f"call{next(numbers):05}"}
                for call in message["tool_calls"]
            ]
            message = message | {"tool_calls": calls}
            waiting = dict.fromkeys(str(call["id"]) for call in calls)
        elif message["role"] == "tool" and waiting:
            message = message | {"tool_call_id": message.get("tool_call_id") or next(iter(waiting))}
            waiting.pop(str(message["tool_call_id"]), None)
        linked.append(message)
    return linked


def read_tools(record: Fields) -> list[Any] | None:
    """OpenAI's form. ShareGPT and Anthropic leave out its outer object."""
    tools = []
    for value in _several(record, record.first("tools", "functions") or "tools"):
        tool = unquoted_if_json(value)
        is_wrapped = isinstance(tool, Mapping) and tool.get("function") is not None
        function = unquoted_if_json(tool["function"]) if is_wrapped else tool
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise BadSample(f"a tool is an object with a name, not {shown(value)}")
        if not is_wrapped:
            function, tool = _bare_function(function), {"type": "function"}
        if isinstance(schema := function.get("parameters"), str):
            function = {**function, "parameters": unquoted(schema, "a tool's parameters") or {}}
        tools.append({**tool, "function": function})
    return tools or None


def _bare_function(tool: Mapping[str, Any]) -> dict[str, Any]:
    if tool.get("type") not in (None, "function", "custom"):
        raise BadSample(
            f"the tool {shown(tool['name'])} is built into its provider; give it as a function"
        )
    return {
        "parameters" if name == "input_schema" else name: value
        for name, value in tool.items()
        if name not in ("type", "cache_control") and value is not None
    }


def _as_turns(value: Any, name: str) -> list[Any]:
    turns = unquoted_if_json(value)
    if isinstance(turns, Mapping):  # The `Sequence` of `datasets` stores a list for each field.
        columns = [plain(column) for column in turns.values()]
        if all(isinstance(one, list) and len(one) == len(columns[0]) for one in columns):
            return [dict(zip(turns, row, strict=True)) for row in zip(*columns, strict=True)]
    return as_list(value if turns is None else turns, name)


def _several(owner: Fields, name: str) -> list[Any]:
    value = unquoted(owner.take(name), name) or []
    return [value] if isinstance(value, Mapping) else as_list(value, name)


def _content(owner: Fields, name: str, role: str) -> _Content:
    value, content = owner.take(name), _Content()
    if role in ("tool", _CALL) and not isinstance(value, str) and not _has_blocks(value):
        value = as_json(value)
    if isinstance(value, str):
        return _Content([value], weights=[None])
    if not isinstance(value, list):
        raise BadSample(f"{name} must be a string, not {shown(value)}")
    for block in value:
        block = {"text": block} if isinstance(block, str) else block
        _add_block(content, owner.child(block, name, "a part"))
    return content


def _has_blocks(value: Any) -> bool:
    """A tool's own JSON may be a list of objects with a `type` too, such as places on a map."""
    if not (isinstance(value, list) and all(isinstance(one, Mapping) for one in value)):
        return False
    return all("type" in one or "text" in one for one in value) and (
        not value or any(map(_is_block, value))
    )


def _is_block(value: Mapping[str, Any]) -> bool:
    kind = value.get("type")
    return "text" in value or kind in _TEXT_BLOCKS or bool(_OTHER_BLOCKS.fullmatch(str(kind)))


def _add_block(content: _Content, block: Fields) -> None:
    kind = block.take("type")
    block.ignore("cache_control", "signature")  # They are for the provider, not the model.
    if kind in ("thinking", "reasoning"):
        content.thoughts.append(as_text(block.take(kind, "text", "value"), kind))
    elif kind == "tool_call":
        content.calls.append(_tool_call(block, "value", block.take("value")))
    elif kind == "redacted_thinking":
        pass  # It is encrypted. Its `data` is named among the unused fields.
    elif kind == "tool_use":
        content.calls.append(_call(block.take("id"), block))
    elif kind == "tool_result":
        text = _only_text(block, "content", "tool") if "content" in block else ""
        call = {"tool_call_id": block.take("tool_use_id")} if "tool_use_id" in block else {}
        content.results.append({"role": "tool", "content": text} | call)
    else:
        text = block.take("text", *("content", "value", "refusal") * (kind in _TEXT_BLOCKS))
        if not isinstance(text, str) or (kind not in _TEXT_BLOCKS and not text):
            raise BadSample(
                f"it has a part of type {shown(kind)}, and token ids cannot carry media or "
                "a provider's own blocks; replace it with text"
            )
        content.texts.append(text)
        content.weights.append(_weight(block))


def _only_text(owner: Fields, name: str, role: str = "") -> str:
    content = _content(owner, name, role)
    if content.calls or content.results or content.thoughts:
        raise BadSample(f"{name} may hold only text")
    return content.text


def _reasoning(turn: Fields, content: _Content) -> Message:
    names = ("reasoning", "reasoning_content", "thinking")
    given = [name for name in names if turn.peek(name) is not True]  # A flag stays unused.
    found = {name: _content(turn, name, "") for name in given if turn.take(name)}
    texts = {one.text for one in found.values()} | {"\n".join(content.thoughts)}
    if len(texts := texts - {""}) > 1:
        raise BadSample("it has two different texts of reasoning; remove one")
    if not texts:
        return {}
    content.weights += [weight for one in found.values() for weight in one.weights]
    # vLLM reads only the first name, most templates only the second, and gpt-oss the third.
    return dict.fromkeys(names if "thinking" in found else names[:2], texts.pop())


def _weight(owner: Fields) -> Any:
    flags = [owner.take(name) for name in _TRAINING_FLAGS if not is_empty(owner.peek(name))]
    for flag in flags:
        if not isinstance(flag, int | float):
            raise BadSample(f"a weight or flag is a number, true or false, not {shown(flag)}")
    return min(flags, default=None)


def _call_turn(turn: Fields, text: str) -> _Content:
    """ShareGPT's call is JSON, which may follow some reasoning or stand between tags."""
    said, *tagged = text.split("<tool_call>")
    if tagged and isinstance(unquoted_if_json(text), str):
        pieces = [piece.partition("</tool_call>") for piece in tagged]
        said, sources = said + "".join(one[2].strip() for one in pieces), [one[0] for one in pieces]
    else:
        said = thought[0] if (thought := _THOUGHT.match(text)) else ""
        sources = [text.removeprefix(said)]
    calls = []
    for source in sources:
        value = unquoted(source, "a function_call turn")
        calls += value if isinstance(value, list) and value else [value]
    return _Content([said.rstrip()], calls=[_tool_call(turn, "value", call) for call in calls])


def _tool_call(turn: Fields, name: str, value: Any) -> dict[str, Any]:
    call = turn.child(value, name, "a tool call")
    call.ignore("type", "index")
    function = call.take("function")
    return _call(call.take("id"), call.child(function, "function", "a call") if function else call)


def _call(call_id: Any, function: Fields) -> dict[str, Any]:
    if not isinstance(name := function.take("name"), str):
        raise BadSample("a tool call names no function")
    value = function.take("arguments", "input", "parameters", "args")
    # Some data sets have quoted them twice.
    arguments = unquoted_if_json(unquoted(value, "a tool call's arguments"))
    if not is_empty(arguments) and not isinstance(arguments, Mapping):
        # vLLM would render them as {}.
        raise BadSample(f"a tool call's arguments must be an object, not {shown(value)}")
    return {
        "id": call_id or "",
        "type": "function",
        "function": {"name": name, "arguments": arguments or {}},
    }


def as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadSample(
            f"the conversation is not JSON: {error}; in a table, store such values as strings"
        ) from None
