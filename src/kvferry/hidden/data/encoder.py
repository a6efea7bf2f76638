"""From a record to its token ids and loss mask."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from kvferry.errors import UsageError
from kvferry.hidden.client import HiddenStateClient
from kvferry.hidden.data.loss_mask import LossMasker, common_prefix_length
from kvferry.hidden.data.records import Chat, Completion, Record, Segments, Text, Tokens
from kvferry.hidden.data.template_check import TemplateCheck
from kvferry.hidden.data.tokenizers import EngineTokenizer, LocalTokenizer, Tokenizer
from kvferry.hidden.data.turns import with_call_ids
from kvferry.hidden.errors import BadSample

_MAX_TEMPLATES = 64
_MAX_ARGUMENTS = 100

logger = logging.getLogger(__name__)


class _Template(NamedTuple):
    """The chat template under one set of arguments."""

    tokenizer: Tokenizer
    check: TemplateCheck
    masker: LossMasker


class RecordEncoder:
    """Tokenizes records, and captures nothing. It is thread-safe and picklable."""

    def __init__(
        self,
        client: HiddenStateClient,
        *,
        tokenizer: Any = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        assistant_mask: bool = True,
        max_tokens: int | None = None,
        truncate: bool = False,
    ) -> None:
        if max_tokens is not None and max_tokens < 1:
            raise UsageError(f"max_tokens must be at least 1, not {max_tokens}")
        if isinstance(tokenizer, str):
            raise UsageError("tokenizer must be a loaded tokenizer, not its name")
        options = chat_template_kwargs or {}
        self.tokenizer: Tokenizer = (
            EngineTokenizer(client, options)
            if tokenizer is None
            else LocalTokenizer(tokenizer, options)
        )
        self._templates: dict[str, _Template] = {}
        self._warned: set[str] = set()
        self._tried_arguments: set[str] = set()
        self._masks = assistant_mask
        self._truncate = truncate
        longest = client.info().max_tokens
        self.max_tokens: int = min(longest, max_tokens or longest)

    def encode(self, record: Record) -> Tokens:
        tokens, limit = self._tokenize(record), self.max_tokens
        if len(tokens.ids) <= limit:
            return tokens
        if not self._truncate:
            raise BadSample(
                f"it has {len(tokens.ids)} tokens, the limit is {limit}, and truncation is off"
            )
        return Tokens(tokens.ids[:limit], tokens.loss_mask and tokens.loss_mask[:limit])

    def _tokenize(self, record: Record) -> Tokens:
        if isinstance(record, Tokens):
            return record
        if isinstance(record, Text):
            return Tokens(self.tokenizer.text(record.text))
        if isinstance(record, Chat):
            return self._chat(record)
        tokens = self._segments(record) if isinstance(record, Segments) else self._joined(record)
        return tokens if self._masks else Tokens(tokens.ids)

    def _chat(self, record: Chat) -> Tokens:
        chat = msgspec.structs.replace(record, messages=with_call_ids(record.messages))
        tokenizer, check, masker = self._template(chat)
        ids = tokenizer.chat(chat.messages, chat.tools)
        check.check(chat)
        self._name_unused_arguments(chat, ids)
        return Tokens(ids, masker.mask(chat, ids) if self._masks else None)

    def _name_unused_arguments(self, chat: Chat, ids: list[int]) -> None:
        """A record may hold its system prompt or tools there, for one model's template."""
        arguments, tried = chat.template_kwargs or {}, self._tried_arguments
        for name, value in arguments.items():
            is_content = isinstance(value, str | list | dict) and value
            if not is_content or name in tried or len(tried) >= _MAX_ARGUMENTS:
                continue
            tried.add(name)
            emptied = self.tokenizer.with_options(arguments | {name: type(value)()})
            with suppress(BadSample):
                if emptied.chat(chat.messages, chat.tools) == ids:
                    logger.warning("The chat template ignores %r in chat_template_kwargs.", name)

    def _joined(self, record: Completion) -> Tokens:
        """A token that spans both parts counts as the completion's."""
        ids = self.tokenizer.text(record.prompt + record.completion)
        prompt = self.tokenizer.text(record.prompt) if record.prompt else []
        start = common_prefix_length(ids, prompt)
        return Tokens(ids, [at >= start for at in range(len(ids))])

    def _segments(self, record: Segments) -> Tokens:
        ids: list[int] = []
        mask: list[bool] = []
        for text, trained in record.segments:
            ids += self.tokenizer.text(text, special_tokens=False)
            mask += [trained] * (len(ids) - len(mask))
        return Tokens(ids, mask)

    def _template(self, chat: Chat) -> _Template:
        key = json.dumps(chat.template_kwargs, sort_keys=True)
        if (template := self._templates.get(key)) is None:
            if len(self._templates) >= _MAX_TEMPLATES:
                self._templates.clear()
            tokenizer = self.tokenizer.with_options(chat.template_kwargs or {})
            check = TemplateCheck(tokenizer, self._warned)
            template = self._templates[key] = _Template(tokenizer, check, LossMasker(tokenizer))
        return template
