"""A client's body, and the bodies of its legs.

Only the top level is parsed. Values stay raw bytes, so fields that we do not know arrive exactly as
sent, and a long prompt is never turned into Python objects.
"""

import json
import re
from dataclasses import dataclass
from typing import Self

import msgspec
from msgspec import Raw

from kvferry.router.dialects import Dialect, is_set
from kvferry.router.errors import ApiError, LegFailed
from kvferry.router.guards import MAX_DEPTH, is_too_deep

_PARAMS = "kv_transfer_params"
_BYTES_PER_TOKEN = 4
_TOKEN_IDS = re.compile(rb"\[[\s\[]*\d")
_TOO_DEEP = f"The request body is nested too deeply: the limit is {MAX_DEPTH} levels."
_Fields = dict[str, Raw]
_decode_fields = msgspec.json.Decoder(_Fields).decode

# These conflict with one unstreamed token, or make work for a reply that nobody reads. Tools and
# `tool_choice` stay, because a chat template may put them into the prompt.
_NOT_FOR_PREFILL = frozenset(
    {
        "stream",
        "stream_options",
        "min_tokens",
        "max_completion_tokens",
        "echo",
        "logprobs",
        "top_logprobs",
        "logprob_token_ids",
    }
)


@dataclass(frozen=True)
class Offered:
    """What a prefill engine's reply says about its offer."""

    params: Raw
    ticket: str | None
    usage: bytes

    @classmethod
    def from_reply(cls, reply: bytes) -> Self | None:
        try:
            fields = _decode_fields(reply)
            params = fields.get(_PARAMS, Raw(b"null"))
            values = msgspec.json.decode(params, type=dict[str, object] | None)
        except (ValueError, RecursionError) as error:
            raise LegFailed(f"its reply is malformed: {error}") from None
        if not values:
            return None
        ticket, usage = values.get("ticket"), bytes(fields.get("usage", b"null"))
        return cls(params, ticket if isinstance(ticket, str) else None, usage)


class Body:
    def __init__(self, data: bytes, dialect: Dialect) -> None:
        self._dialect = dialect
        self._fields = _parse(data)
        self._fields.pop(_PARAMS, None)
        # vLLM merges `vllm_xargs` into the dictionary from which a connector reads its params.
        extras = self._raw("vllm_xargs")
        if extras.startswith(b"{"):
            kept = {name: value for name, value in _parse(extras).items() if name != _PARAMS}
            self._fields["vllm_xargs"] = Raw(msgspec.json.encode(kept))

        model = self._raw("model")
        self.model: str | None = json.loads(model) if model.startswith(b'"') else None
        self.prompt = b"".join(self._fields.get(name, b"") for name in dialect.prompt_fields)
        self.cache_scope = model + self._raw("cache_salt")

    @property
    def needs_one_engine(self) -> bool:
        return self._dialect.needs_one_engine(self._raw)

    @property
    def follows_a_response(self) -> bool:
        return is_set(self._raw("previous_response_id"))

    @property
    def tokens(self) -> int:
        """Exact for token ids. For text it is a guess, since the router has no tokenizer."""
        if _TOKEN_IDS.match(self.prompt):
            return self.prompt.count(b",") + 1
        return len(self.prompt) // _BYTES_PER_TOKEN

    def for_prefill(self, handoff: str) -> bytes:
        fields: dict[str, object] = {
            name: value for name, value in self._fields.items() if name not in _NOT_FOR_PREFILL
        }
        fields.update(self._dialect.prefill_fields(self._raw))
        fields[_PARAMS] = {"do_remote_decode": True, "handoff": handoff}
        return msgspec.json.encode(fields)

    def for_decode(self, offered: Offered | None) -> bytes:
        params = {} if offered is None else {_PARAMS: offered.params}
        return msgspec.json.encode(self._fields | params)

    def _raw(self, name: str) -> bytes:
        return bytes(self._fields.get(name, b"null"))


def _parse(data: bytes) -> _Fields:
    try:
        # Through str, because msgspec does not check the encoding of what it leaves raw. An engine
        # also takes a byte-order mark or UTF-16, which Windows tools write.
        text = str(data, json.detect_encoding(data)).encode()
        fields = _decode_fields(text)
        if not is_too_deep(text):
            return fields
        message = _TOO_DEEP
    except msgspec.ValidationError:
        message = "The request body must be a JSON object."
    except RecursionError:
        message = _TOO_DEEP
    except ValueError as error:
        message = f"The request body is not valid JSON: {error}."
    raise ApiError(400, "invalid_json", message)
