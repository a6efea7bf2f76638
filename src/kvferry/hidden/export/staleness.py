"""Whether a saved sample is still what its record gives.

The reading of records may have changed since kvferry 0.1, and so may the engine's chat template.
"""

import hashlib
import re
from functools import cached_property
from itertools import compress

from kvferry.hidden.data import records
from kvferry.hidden.data.encoder import RecordEncoder
from kvferry.hidden.data.records import Tokens
from kvferry.hidden.data.source import RecordSource
from kvferry.hidden.data.turns import with_call_ids
from kvferry.hidden.errors import BadSample
from kvferry.hidden.export.folder import OutputFolder

_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
# Llama 3.2, gpt-oss and others put today's date into each conversation.
_DATE = re.compile(
    rf"\d{{4}}-\d\d-\d\d|\d\d-\d\d-\d{{4}}|(?:\d\d? {_MONTH}|{_MONTH} \d\d?,) \d{{4}}"
)
_ASK, _ANSWER = {"role": "user", "content": " Rain? "}, {"role": "assistant", "content": " No. "}
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
_PROBES = (
    [_ASK, _ANSWER | {"content": "<think>Hm.</think>No."}] * 2,
    {"system": "Be brief.", "messages": [_ASK, _ANSWER | {"thinking": "Hm."}] * 2},
    {
        "tools": [{"name": "weather", "description": "Look outside.", "parameters": _SCHEMA}],
        "messages": [
            _ASK,
            _ANSWER | {"tool_calls": [{"name": "weather", "arguments": {"city": "Tromsø"}}]},
            {"role": "tool", "content": "Dry."},
            _ANSWER,
        ],
    },
)


class Staleness:
    """Compares a folder's samples with what their records give now."""

    def __init__(self, source: RecordSource, encoder: RecordEncoder, folder: OutputFolder) -> None:
        self._source = source
        self._encoder = encoder
        self._folder = folder

    @cached_property
    def template_digest(self) -> str:
        """An engine does not give out its template, so this digests what it makes of `_PROBES`."""
        digest, tokenizer = hashlib.sha256(), self._encoder.tokenizer
        for probe in map(records.parse, _PROBES):
            assert isinstance(probe, records.Chat)
            try:
                text = self._undated(tokenizer.chat(with_call_ids(probe.messages), probe.tools))
            except BadSample:
                text = ""
            digest.update(text.encode() + b"\0")
        return digest.hexdigest()

    def reason(self, index: int) -> str:
        """How the sample differs. It is empty if the sample is good."""
        try:
            record = self._source[index]
            is_chat = isinstance(record, records.Chat)
            if not is_chat and records.digest(record) == self._source.first_digest(index):
                return ""
            now, saved = self._encoder.encode(record), self._folder.tokens(index)
            if now.ids != saved.ids:
                if is_chat and self._texts(now) == self._texts(saved):
                    return ""
                return "the record now gives other tokens"
        except BadSample as error:
            return f"the record is now refused, because {error}"
        return "" if now == saved else "the record now gives another loss mask"

    def _texts(self, tokens: Tokens) -> tuple[str, str]:
        trained = list(compress(tokens.ids, tokens.loss_mask or ()))
        return self._undated(tokens.ids), self._undated(trained)

    def _undated(self, ids: list[int]) -> str:
        return _DATE.sub("", self._encoder.tokenizer.decode(ids))
