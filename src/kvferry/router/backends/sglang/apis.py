"""Where SGLang's replies differ from vLLM's in the same API, and what it cannot hand off."""

import re

from kvferry.router.api.body import Body
from kvferry.router.api.endpoints import Api, Messages, Opening, Responses
from kvferry.router.api.errors import EngineBusy, ErrorReply, UpstreamError
from kvferry.router.api.generate import Generate
from kvferry.router.backends.sglang.generate import wants_prompt_logprobs

_FAILURE = re.compile(rb'"error": ?\{"code": ?"server_error", ?"message": ?"(.{0,500})')
_ERROR_EVENT = re.compile(rb'event: error\ndata: .*?"error": ?\{"type": ?"(\w+)"(.{0,600})')
_BUSY_TYPES = {b"rate_limit_error": 429, b"overloaded_error": 503}
# A session lives on one engine. Of the others, a decode engine lacks the prompt's part or the first
# token's, and would not say so.
_NOT_IN_GENERATE = (
    *("session_params", "return_hidden_states", "return_routed_experts", "return_indexer_topk"),
    *("token_ids_logprob", "token_ids_logprob_rows"),
)


class _SglangResponses(Responses):
    """SGLang reports a failed handoff as a response that has failed, with status 200."""

    def is_aborted(self, data: bytes) -> bool:
        return b'"server_error"' in data and _FAILURE.search(data) is not None

    def abort_error(self, data: bytes) -> UpstreamError:
        return ErrorReply(f"its response failed: {_FAILURE.findall(data)[0]!r}")


class _SglangMessages(Messages):
    """SGLang begins a stream before it has checked the request, so a refusal is an event too."""

    def classify_opening(self, data: bytes) -> Opening:
        if (error := _ERROR_EVENT.search(data)) is None:
            return super().classify_opening(data)
        if error[1] in _BUSY_TYPES:
            raise EngineBusy(_BUSY_TYPES[error[1]])
        if self.blames_client(data):
            return "refusal"
        raise ErrorReply(f"its stream began with an error: {error[2]!r}")

    def blames_client(self, data: bytes) -> bool:
        error = _ERROR_EVENT.search(data)
        return error is not None and error[1] not in (b"api_error", *_BUSY_TYPES)


def as_sglang_has(api: Api) -> Api:
    if isinstance(api, Responses):
        return _SglangResponses()
    return _SglangMessages() if isinstance(api, Messages) else api


def find_unsupported(body: Body) -> str | None:
    """Of a request with one prompt."""
    if isinstance(body.api, Responses):
        return _first_given(body, "previous_response_id", "background")
    if isinstance(body.api, Generate):
        if body.streams and wants_prompt_logprobs(body):
            return "`logprob_start_len` with `stream`"
        return _first_given(body, *_NOT_IN_GENERATE)
    # Decode would answer without the prompt's logprobs, and not say so.
    lacks = body.has("prompt") and body.has("echo") and body.integer("logprobs")
    return "`echo` with `logprobs`" if lacks else None


def _first_given(body: Body, *names: str) -> str | None:
    return next((f"`{n}`" for n in names if body.has(n) and body.raw(n) != b"[]"), None)
