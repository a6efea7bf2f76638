"""A model's tokenizer and chat template: the engine's, or a local one."""

import copy
import json
from collections.abc import Mapping
from typing import Any, Protocol, Self

from kvferry.hidden.client import HiddenStateClient
from kvferry.hidden.data.turns import Message
from kvferry.hidden.errors import BadSample


class Tokenizer(Protocol):
    """What building samples needs of a tokenizer."""

    def text(self, text: str, *, special_tokens: bool = True) -> list[int]: ...

    def chat(
        self, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool = False
    ) -> list[int]:
        """With `prompt`, the result ends where the assistant would start to write."""

    def decode(self, ids: list[int]) -> str: ...

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """A copy that passes these to the chat template too."""


class _WithOptions:
    _options: dict[str, Any]

    def with_options(self, options: Mapping[str, Any]) -> Self:
        other = copy.copy(self)
        other._options = {**self._options, **options}
        return other


class EngineTokenizer(_WithOptions):
    """Tokenizes by the engine's /tokenize route."""

    def __init__(self, client: HiddenStateClient, template_options: Mapping[str, Any]) -> None:
        self._client = client
        self._options = dict(template_options)

    def text(self, text: str, *, special_tokens: bool = True) -> list[int]:
        body = {"prompt": text, "add_special_tokens": special_tokens}
        return list(self._client.post("/tokenize", body)["tokens"])

    def chat(
        self, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool = False
    ) -> list[int]:
        # vLLM reorders the keys of `tools`, adds nulls and drops what it does not know. The
        # template's arguments take their place, and reach it as they are.
        options = self._options | ({"tools": tools} if tools else {})
        body = {
            "messages": [_for_the_api(message) for message in messages],
            "tools": tools,
            "add_generation_prompt": prompt,
            "chat_template_kwargs": options or None,
        }
        try:
            return list(self._client.post("/tokenize", body)["tokens"])
        except BadSample as error:
            raise _refused(error) from None

    def decode(self, ids: list[int]) -> str:
        return str(self._client.post("/detokenize", {"tokens": ids})["prompt"])


class LocalTokenizer(_WithOptions):
    """Wraps a tokenizer of Transformers."""

    def __init__(self, tokenizer: Any, template_options: Mapping[str, Any]) -> None:
        # The first call changes a fast tokenizer's settings, which threads must not do at once.
        tokenizer.encode("")
        self._tokenizer = tokenizer
        self._options = dict(template_options)

    def text(self, text: str, *, special_tokens: bool = True) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=special_tokens))

    def chat(
        self, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool = False
    ) -> list[int]:
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=prompt, tokenize=False, **self._options
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise _refused(error) from error
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids))


def _refused(error: Exception) -> BadSample:
    return BadSample(f"the chat template refused the conversation: {error}")


def _for_the_api(message: Message) -> Message:
    """Templates take a tool call's arguments as an object, and the API as a string."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"])
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}
