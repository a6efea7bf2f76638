"""The bodies of vLLM's prefill and decode requests, and what passes between them. No I/O."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import msgspec
from msgspec import Raw

from kvferry.router.api.body import TRANSFER_PARAMS, Body, Payload
from kvferry.router.api.errors import UpstreamError
from kvferry.router.api.usage import TokenCounts, read_counts

Params = Mapping[str, object]

_NONE: Params = {}
_CACHED = "remote_prefill_cached_tokens"
# These conflict with one unstreamed token, or make work for a reply that nobody reads. Tools and
# `tool_choice` stay, because a chat template may put them into the prompt.
_NOT_FOR_PREFILL = (
    *("stream", "stream_options", "min_tokens", "max_completion_tokens", "echo"),
    *("logprobs", "top_logprobs", "logprob_token_ids", "return_token_ids"),
)
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_params = msgspec.json.Decoder(dict[str, object] | None).decode


@dataclass(frozen=True)
class PrefillResult:
    """What a prefill engine's reply says about its offer."""

    params: Params  # The `kv_transfer_params` for the decode request.
    ticket: str | None
    usage: bytes

    @classmethod
    def parse(cls, reply: bytes) -> Self | None:
        """None if the engine made no offer."""
        try:
            fields = _decode_fields(reply)
            params = fields.get(TRANSFER_PARAMS, Raw(b"null"))
            values = _decode_params(params)
        except (ValueError, RecursionError) as error:
            raise UpstreamError(f"its reply is malformed: {error}") from None
        if not values:
            return None
        ticket, usage = values.get("ticket"), bytes(fields.get("usage", b"null"))
        return cls(values, ticket if isinstance(ticket, str) else None, usage)

    def counted_as(self, first: Self) -> Self:
        """A retry finds the cache that the first attempt left, which saved the client nothing."""
        if first is self:
            return self
        cached = {name: value for name, value in first.params.items() if name == _CACHED}
        return replace(self, params={**self.params, **cached}, usage=first.usage)

    @property
    def counts(self) -> TokenCounts:
        """Its params have the cached tokens even if the engine's flags keep them out of `usage`."""
        counts, cached = read_counts(b'{"usage":%b}' % self.usage), self.params.get(_CACHED)
        return TokenCounts(counts.prompt, None, cached if type(cached) is int else counts.cached)

    @property
    def prompt_details(self) -> dict[str, object]:
        """What the `prompt_tokens_details` of a stream with this handoff would be."""
        details: dict[str, object] = {}
        with suppress(ValueError, TypeError, KeyError):
            details.update(msgspec.json.decode(self.usage)["prompt_tokens_details"])
        # Of a batch, the prefill's usage counts the last prompt, and a stream the first.
        details["cached_tokens"] = self.params.get(_CACHED)
        return {name: count for name, count in details.items() if count is not None}


def prefill_body(
    body: Body, handoff: str, overlap: bool = False, hints: Params = _NONE, **more: object
) -> Payload:
    params = {"do_remote_decode": True, "handoff": handoff, **hints, **body.transfer_params}
    if overlap:
        params["overlap"] = True
    fields = {**body.api.prefill_fields(body.raw), TRANSFER_PARAMS: params, **more}
    return body.encoded(fields, without=_NOT_FOR_PREFILL)


def capture_body(body: Body, handoff: str) -> Payload:
    """The reply is the client's, which may have asked for the prompt's ids."""
    if body.has("return_token_ids"):
        return prefill_body(body, handoff, return_token_ids=True)
    return prefill_body(body, handoff)


def decode_body(
    body: Body, prefill: PrefillResult | None, can_cancel: bool = False, hints: Params = _NONE
) -> Payload:
    params = {**(prefill.params if prefill else {}), **hints, **body.transfer_params}
    if prefill and can_cancel:
        params["router_cancels"] = True  # So a busy engine leaves the offer for the next one.
        params["only_prompt"] = body.prompts == 1
    return body.encoded({TRANSFER_PARAMS: params} if params else {})
