"""The digest that kvferry 0.1 gave a record. Its capture folders and dataset states hold it.

It read fewer fields, so this is the only way to tell a stale sample from one of other data.
Nothing here may change.
"""

from collections.abc import Mapping
from typing import Any

from kvferry.hidden.data import records
from kvferry.hidden.data.values import as_list, as_text, plain, unquoted
from kvferry.hidden.errors import BadSample

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")
_ROLES |= {"human": "user", "observation": "tool"}
_TOKEN_FIELDS = ("input_ids", "loss_mask", "assistant_masks", "labels", "attention_mask")


def first_digest(value: Any) -> str | None:
    """None if that version refused the record."""
    try:
        return records.digest(_record(records.as_object(value)))
    except (BadSample, AttributeError, KeyError, TypeError, ValueError, RecursionError):
        return None


def _record(value: Mapping[str, Any]) -> records.Record:
    if value.get("input_ids") is not None:
        # To that version, NaN was a malformed mask and not an absent one.
        fields = {name: value.get(name) for name in _TOKEN_FIELDS}
        return records.parse({k: "NaN" if _is_nan(one) else one for k, one in fields.items()})
    for name in ("messages", "conversations"):
        if value.get(name) is not None:
            if not (turns := as_list(value[name], name)):
                raise KeyError(name)
            pairs = [(_message(turn), turn.get("weight") != 0) for turn in turns]
            tools = as_list(unquoted(value.get("tools"), "tools") or [], "tools")
            trained = [flag for message, flag in pairs if message["role"] == "assistant"]
            return records.Chat([message for message, _ in pairs], tools or None, trained)
    return records.parse(as_text(value["text"], "text"))


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and value != value


def _message(turn: Any) -> dict[str, Any]:
    role = _ROLES[(turn.get("role") or turn.get("from")).strip().lower()]
    calls = [] if turn.get("tool_calls") is None else as_list(turn["tool_calls"], "tool_calls")
    content = turn.get("value") if turn.get("content") is None else turn["content"]
    if content is None and calls:
        content = ""
    if not isinstance(content, str):
        content = "\n".join(part["text"] for part in as_list(plain(content), "content"))
    message = {"role": role, "content": content}
    extras = ("name", "tool_call_id", "thinking")
    message |= {name: turn[name] for name in extras if turn.get(name) is not None}
    if reasoning := turn.get("reasoning") or turn.get("reasoning_content"):
        message |= {"reasoning": reasoning, "reasoning_content": reasoning}
    return message | ({"tool_calls": [_tool_call(call) for call in calls]} if calls else {})


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call
    arguments = unquoted(function.get("arguments"), "arguments") or {}
    named = {"name": as_text(function["name"], "name"), "arguments": arguments}
    return {"id": call.get("id") or "", "type": "function", "function": named}
