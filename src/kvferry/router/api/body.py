"""A client's JSON body, from which the bodies for the engines are made.

Only the top level is parsed. Values stay raw bytes, so fields that we do not know arrive exactly as
sent, and a long prompt is never turned into Python objects.
"""

import copy
import json
import re
from collections.abc import Collection, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Self

import msgspec
from msgspec import Raw

from kvferry.protocol.capture import CAPTURE
from kvferry.router._native import is_utf8, json_depth
from kvferry.router.api import lenient_json
from kvferry.router.api.endpoints import Api, is_set
from kvferry.router.api.errors import ApiError
from kvferry.router.api.large_body import LARGE_BYTES, MAX_DEPTH, Fields, NotAnObject, split_fields

TRANSFER_PARAMS = "kv_transfer_params"

# A large body is sent in parts, so that its values are never copied.
Payload = bytes | list[bytes | memoryview]

_MAX_COPIED_BYTES = 32 << 10
_BYTES_PER_TOKEN = 4
_MEDIA_BYTES_PER_TOKEN = 1024
# The start of a data URL's content, or of the data of Anthropic's image source.
_MEDIA = re.compile(rb'base64(?:,|".{1,80}?")[A-Za-z0-9+/\\]{64}')
_TOKENS_PER_UNIT = 256  # A prefill of this many tokens counts as much work as one more request.
_TOKEN_IDS = re.compile(rb"\[[\s\[]*\d")
_BATCH = re.compile(rb'\[\s*[\["]')
_TOO_DEEP = f"The request body is nested too deeply: the limit is {MAX_DEPTH} levels."
_TRUE = Raw(b"true")
_Fields = dict[str, Raw]
_MEANS_TRUE = re.compile(rb'true|1(\.0+)?|"(1|on|t|true|y|yes)"', re.IGNORECASE)
_decode_text = lenient_json.decoder(str)
_decode_integer = msgspec.json.Decoder(int, strict=False).decode


class Body:
    """A request body. A client's own `kv_transfer_params` are dropped. Changes make copies."""

    def __init__(self, data: bytes | bytearray | Fields, api: Api) -> None:
        self.api = api
        self._fields, self._items = data if isinstance(data, Fields) else (_parse(data), {})
        parsed = ("model", "vllm_xargs", TRANSFER_PARAMS, api.sampling_field)
        for name in parsed if self._items else ():
            if len(self._fields.get(name, b"")) > LARGE_BYTES:
                raise ApiError(413, "body_too_large", f"`{name}` is over {LARGE_BYTES} bytes.")
        given = bytes(self._fields.pop(TRANSFER_PARAMS, b""))
        self.asks_for_capture = given.startswith(b"{") and _parse(given).get(CAPTURE) == _TRUE
        self.transfer_params: Mapping[str, object] = {}  # Ours, for prefill and decode alike.
        # vLLM merges these into the dictionary from which a connector reads its params.
        _drop_transfer_params(self._fields, "vllm_xargs")
        self._sampling: _Fields | None = None
        if api.sampling_field and (params := self.raw(api.sampling_field)).startswith(b"{"):
            self._sampling = _parse(params)
            _drop_transfer_params(self._sampling, "extra_args")
            self._fields[api.sampling_field] = Raw(msgspec.json.encode(self._sampling))

        model = self.raw("model")
        self.model: str | None = _decode_text(model) if model.startswith(b'"') else None
        self._count_prompt()

    @classmethod
    async def parse(cls, data: bytearray, api: Api) -> Self:
        """Like the constructor, but a large body does not stall other requests."""
        if len(data) <= LARGE_BYTES:
            return cls(data, api)
        with _refusing_invalid_json():
            return cls(await split_fields(data), api)

    def _count_prompt(self) -> None:
        """Exact for token ids. For text and media it is a guess, as the router has no tokenizer."""
        head, fields = self.prompt_head(LARGE_BYTES), self._fields
        size = self.prompt_bytes = sum(len(fields.get(n, b"")) for n in self.api.prompt_fields)
        tokens = head.count(b",") + 1 if _TOKEN_IDS.match(head) else _guess_tokens(head)
        if head and self.api.prompt_fields[0] == "prompt" and "prompt" not in fields:
            tokens = len(head) // _MEDIA_BYTES_PER_TOKEN  # Embeddings.
        self.tokens = tokens * size // len(head) if head else 0
        self.prompts = max(self._count("prompt") + self._count("prompt_embeds"), 1)

    def _count(self, name: str) -> int:
        is_batch = _BATCH.match(self._fields.get(name, b""))
        return self.count_entries(name) if is_batch else self.has(name)

    def count_entries(self, name: str) -> int:
        """Of a list. A large one is not parsed for it."""
        if len(self._fields[name]) > LARGE_BYTES and name in self._items:
            return self._items[name]
        return len(self.entries(name))

    def entries(self, name: str) -> list[Raw]:
        with _refusing_invalid_json():
            return lenient_json.decode_items(self._fields[name])

    def prompt_head(self, limit_bytes: int) -> bytes:
        """The raw prompt, or the start of a large one."""
        parts = []
        for name in self.api.prompt_fields:
            parts.append(memoryview(self._fields.get(name, b""))[:limit_bytes])
            limit_bytes -= len(parts[-1])
        return b"".join(parts)

    @property
    def cache_scope(self) -> bytes:
        return self.raw("model") + self.raw("cache_salt")

    @property
    def needs_one_engine(self) -> bool:
        return self.api.needs_one_engine(self.raw)

    @property
    def follows_a_response(self) -> bool:
        return self.has("previous_response_id")

    @property
    def streams(self) -> bool:
        return means_true(self.raw("stream"))

    @property
    def samples(self) -> int:
        return max(_integer(self._sampling or self._fields, "n") or 1, 1)

    @property
    def names(self) -> Collection[str]:
        return self._fields

    @property
    def cost(self) -> float:
        """The work of its prefill."""
        return prefill_cost(self.tokens)

    def encoded(self, more: Mapping[str, object], without: Container[str] = ()) -> Payload:
        kept = {name: raw for name, raw in self._fields.items() if name not in without}
        large = [name for name, raw in kept.items() if len(raw) > _MAX_COPIED_BYTES]
        if not large:
            return msgspec.json.encode({**kept, **more})
        parts: list[bytes | memoryview] = []
        for name in large:
            if name not in more:
                parts += b",%b:" % msgspec.json.encode(name), memoryview(kept.pop(name))
        rest = msgspec.json.encode({**kept, **more})
        if rest == b"{}":
            return [b"{" + bytes(parts[0][1:]), *parts[1:], b"}"]
        return [rest[:-1], *parts, b"}"]

    def changed(
        self, fields: Mapping[str, object], params: Mapping[str, object] | None = None
    ) -> Self:
        """A copy with other fields, and with these among its `kv_transfer_params`."""
        other = copy.copy(self)
        encoded = {name: Raw(msgspec.json.encode(value)) for name, value in fields.items()}
        other._fields, other.transfer_params = self._fields | encoded, params or {}
        return other

    def without(self, *names: str) -> Self:
        other = copy.copy(self)
        other._fields = {name: raw for name, raw in self._fields.items() if name not in names}
        return other

    def with_prompt(self, fields: Mapping[str, object]) -> Self:
        """Like `changed`, for one prompt of a batch."""
        other = self.changed(fields)
        other._items = {n: c for n, c in self._items.items() if n not in fields}
        other._count_prompt()
        return other

    def raw(self, name: str) -> bytes:
        return bytes(self._fields.get(name, b"null"))

    def has(self, name: str) -> bool:
        value = self._fields.get(name)
        return value is not None and (len(value) > len(b"false") or is_set(bytes(value)))

    def integer(self, name: str) -> int | None:
        return _integer(self._fields, name)


def means_true(value: bytes) -> bool:
    """To pydantic, and so to an engine."""
    return value == b"true" or _MEANS_TRUE.fullmatch(value) is not None


def prefill_cost(tokens: int) -> float:
    return 1 + tokens / _TOKENS_PER_UNIT


def payload_parts(payload: Payload) -> list[bytes | memoryview]:
    return [payload] if isinstance(payload, bytes) else payload


def payload_bytes(payload: Payload) -> int:
    return len(payload) if isinstance(payload, bytes) else sum(map(len, payload))


def is_too_deep(text: bytes | bytearray) -> bool:
    """For valid JSON. An engine's parser would overflow its stack, and answer 500."""
    return json_depth(text) > MAX_DEPTH


def _integer(fields: _Fields, name: str) -> int | None:
    """As vLLM reads it, which also takes `2.0` and `"2"`."""
    try:
        return _decode_integer(fields[name]) if name in fields else None
    except ValueError:
        return None


def _drop_transfer_params(fields: _Fields, name: str) -> None:
    if (extras := bytes(fields.get(name, b""))).startswith(b"{"):
        kept = {key: value for key, value in _parse(extras).items() if key != TRANSFER_PARAMS}
        fields[name] = Raw(msgspec.json.encode(kept))


def _guess_tokens(prompt: bytes) -> int:
    media, end = 0, prompt.find(b"base64") % (len(prompt) + 1)  # Much faster than the pattern.
    while found := _MEDIA.search(prompt, end):
        end = prompt.find(b'"', found.end()) % (len(prompt) + 1)
        media += end - found.start()
    return (len(prompt) - media) // _BYTES_PER_TOKEN + media // _MEDIA_BYTES_PER_TOKEN


def _parse(data: bytes | bytearray) -> _Fields:
    with _refusing_invalid_json():
        # An engine also takes a byte-order mark or UTF-16, which Windows tools write. And msgspec
        # does not check the encoding of what it leaves raw.
        text, encoding = data, json.detect_encoding(data)
        if encoding != "utf-8" or not is_utf8(data):
            text = str(data, encoding, "surrogatepass").encode(errors="surrogatepass")
        fields = lenient_json.decode_fields(text)
        if is_too_deep(text):
            raise RecursionError
        return fields


@contextmanager
def _refusing_invalid_json() -> Iterator[None]:
    try:
        yield
        return
    except (msgspec.ValidationError, NotAnObject):
        message = "The request body must be a JSON object."
    except RecursionError:
        message = _TOO_DEEP
    except ValueError as error:
        message = f"The request body is not valid JSON: {error}."
    raise ApiError(400, "invalid_json", message)
