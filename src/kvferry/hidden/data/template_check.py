"""Finds the parts of a conversation that a chat template leaves out.

Templates ignore what they do not know, and escape or trim what they do. So the conversation is
rendered with a marker in place of each part, and each marker must be in the result.
"""

import logging
import re
from typing import Any

from kvferry.hidden.data.records import Chat
from kvferry.hidden.data.tokenizers import Tokenizer
from kvferry.hidden.data.turns import Message
from kvferry.hidden.errors import BadSample

_MAX_SHAPES = 4096
_PARTS = {
    "system": "system prompt",
    "developer": "developer prompt",
    "user": "user's turns",
    "assistant": "assistant's turns",
    "tool": "tool results",
}
# Good templates leave these out on purpose, as they do when the model is served.
_REASONING, _LAST_REASONING, _BESIDE_CALLS = _OPTIONAL = (
    "reasoning in some turns",
    "reasoning of the last answer, so it is not trained on",
    "text beside a tool call in some turns",
)

logger = logging.getLogger(__name__)


class TemplateCheck:
    """Checks conversations against one chat template. Those of one shape cost one rendering."""

    def __init__(self, tokenizer: Tokenizer, warned: set[str]) -> None:
        self._tokenizer = tokenizer
        self._warned = warned
        self._missing: dict[int, list[str]] = {}

    def check(self, chat: Chat) -> None:
        marked = _Marked(chat)
        if (missing := self._missing.get(marked.shape)) is None:
            text = self._tokenizer.decode(self._tokenizer.chat(marked.messages, marked.tools))
            found = set(re.findall(r"marker\d+x", text))
            parts = [part for marker, part in marked.parts.items() if marker not in found]
            if len(self._missing) >= _MAX_SHAPES:
                self._missing.clear()
            missing = self._missing[marked.shape] = list(dict.fromkeys(parts))
        if needed := [part for part in missing if part not in _OPTIONAL]:
            raise BadSample(
                f"the chat template leaves out the record's {' and '.join(needed)}. Use a template "
                "that renders them (the engine's --chat-template), or write them into the text "
                "of other turns"
            )
        for part in missing:
            if part not in self._warned:
                self._warned.add(part)
                logger.warning("The chat template leaves out the %s.", part)


class _Marked:
    """A conversation with markers in place of its parts."""

    def __init__(self, chat: Chat) -> None:
        self.parts: dict[str, str] = {}
        self.tools = [self._tool(tool) for tool in chat.tools] if chat.tools else None
        self.messages = [self._message(message, _REASONING) for message in chat.messages[:-1]]
        self.messages.append(self._message(chat.messages[-1], _LAST_REASONING))
        turns = ((one["role"], one["content"], *one) for one in self.messages)
        self.shape = hash((*self.parts.values(), *turns))

    def _marker(self, part: str) -> str:
        self.parts[marker := f"marker{len(self.parts)}x"] = part
        return marker

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        return tool | {"function": {**tool["function"], "name": self._marker("tools")}}

    def _message(self, message: Message, reasoning: str) -> Message:
        marked = dict(message)
        thought, _, said = message["content"].rpartition("</think>")
        if message["role"] != "assistant":
            thought, said = "", message["content"]
        marked["content"] = f"<think>{self._marker(reasoning)}</think>" if thought else ""
        if said.strip():
            part = _BESIDE_CALLS if "tool_calls" in message else _PARTS[message["role"]]
            marked["content"] += self._marker(part)
        if names := message.keys() & {"reasoning", "reasoning_content", "thinking"}:
            marked |= dict.fromkeys(names, self._marker(reasoning))
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        return marked

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        name, arguments = self._marker("tool calls"), {}
        if call["function"]["arguments"]:
            arguments = {"key": self._marker("tool calls")}
        return call | {"function": {"name": name, "arguments": arguments}}
