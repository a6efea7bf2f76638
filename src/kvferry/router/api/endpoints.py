"""How the generation APIs differ in their prompts, prefill requests, streams and errors."""

import re
from collections.abc import Callable, Mapping
from typing import ClassVar, Literal

import msgspec

from kvferry.router.api import sse
from kvferry.router.api.errors import (
    BUSY_STATUSES,
    ApiError,
    EngineAborted,
    EngineBusy,
    ErrorReply,
    UpstreamError,
)
from kvferry.router.api.usage import Path

Opening = Literal["undecided", "answer", "refusal"]
Field = Callable[[str], bytes]  # A field's raw JSON, which is `null` if it is absent.


def is_set(value: bytes) -> bool:
    return value not in (b"null", b"false")


class Api:
    """The format of a route's requests and replies. This base class only passes them through.

    Subclasses search raw bytes. A quote inside a JSON string is escaped and a line break cannot be
    in one, so no text of a user or a model matches what they search for.
    """

    prompt_fields: ClassVar[tuple[str, ...]] = ()  # In the order in which they enter the prompt.
    for_prefill: ClassVar[Mapping[str, object]] = {}
    cached_tokens: ClassVar[Path] = ()  # In `usage`. A late ticket's params carry it to decode.
    sampling_field = ""  # The object with `n` and the like, if they are not at the top level.
    can_stream = has_last_event = False
    # Events that have none of these are only tokens: no finish, abort, error or end.
    notable: ClassVar[tuple[bytes, ...]] = ()

    @property
    def generates(self) -> bool:
        return bool(self.for_prefill)

    def needs_one_engine(self, field: Field) -> bool:
        """Whether the answer needs more of the prompt's forward pass than its cache."""
        return True

    def can_replay(self, field: Field) -> bool:
        """Whether a journal would hold all that the answer is made from."""
        return True

    def replay_fields(self, sent: bytes) -> Mapping[str, object]:
        """What a replay has in place of the client's own. `sent` begins the client's stream."""
        return {}

    def prefill_fields(self, field: Field) -> Mapping[str, object]:
        """What the prefill request has in place of the client's own."""
        return self.for_prefill

    def counted_by_prefill(self, streamed: bool) -> tuple[Path, ...]:
        """The parts of `usage` that a decode engine would get wrong."""
        return ()

    def classify_opening(self, data: bytes) -> Opening:
        """What a stream's first events amount to. An engine's own fault raises UpstreamError."""
        return "answer"

    def is_whole(self, reply: bytes) -> bool:
        """Whether an unstreamed reply with status 200 is a finished answer."""
        return True

    def has_finish(self, data: bytes) -> bool:
        """Whether these events say why the answer ended. A stream without that is not whole."""
        return self.ends_stream(data)

    def is_aborted(self, data: bytes) -> bool:
        """Whether an engine gave the request up, which vLLM reports with status 200."""
        return False

    def abort_error(self, data: bytes) -> UpstreamError:
        return EngineAborted("it aborted the request")

    def has_error(self, data: bytes) -> bool:
        return False

    def blames_client(self, data: bytes) -> bool:
        """Whether the error in these events is one that any engine would give."""
        return False

    def ends_stream(self, data: bytes) -> bool:
        return False

    def error_body(self, error: ApiError) -> bytes:
        return msgspec.json.encode({"error": error.fields()})

    def error_events(self, error: ApiError) -> bytes:
        return b"data: " + self.error_body(error) + sse.END


class Cohere(Api):
    """/cohere/v2/chat, which is passed through."""

    can_stream = True

    def error_body(self, error: ApiError) -> bytes:
        return msgspec.json.encode({"message": str(error), "error": error.fields()})

    def error_events(self, error: ApiError) -> bytes:
        event = {"type": "message-end", "delta": {"error": str(error), "finish_reason": "ERROR"}}
        return b"data: " + msgspec.json.encode(event) + sse.END + sse.DONE


class _Delta(msgspec.Struct):
    role: str | None = None
    content: object = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def only_names_role(self) -> bool:
        delta = self.delta
        return bool(delta and delta.role and not delta.content and not self.finish_reason)


class _Error(msgspec.Struct):
    code: object = None
    message: object = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    error: _Error | None = None


class ChoicesApi(Api):
    """The APIs whose replies and events have `choices`."""

    cached_tokens = ("prompt_tokens_details", "cached_tokens")
    can_stream = has_last_event = True
    notable = (b'reason":"', b'reason": "', b'data: {"error"', sse.DONE)

    _ABORTED = re.compile(rb'"finish_reason": ?"abort"')
    _FINISHED = re.compile(rb'"finish_reason": ?"')
    _decoder = msgspec.json.Decoder(_Chunk)

    def classify_opening(self, data: bytes) -> Opening:
        # A chat stream names the role first, even when the next event aborts it.
        for payload in sse.payloads(data):
            if payload == b"[DONE]":
                # vLLM leaves out an abort's event too, if no token came before it.
                raise EngineAborted("its stream ended before a token")
            try:
                chunk = self._decoder.decode(payload)
            except ValueError:
                return "answer"
            if chunk.error is not None:
                if isinstance(code := chunk.error.code, int) and code in BUSY_STATUSES:
                    raise EngineBusy(code)
                if code in range(400, 500):
                    return "refusal"
                raise ErrorReply(f"its stream began with an error: {chunk.error.message}")
            if not all(choice.only_names_role for choice in chunk.choices):
                return "answer"
        return "undecided"

    def is_whole(self, reply: bytes) -> bool:
        choices = [one for chunk in sse.decoded_whole(reply, _Chunk) for one in chunk.choices]
        return bool(choices) and all(choice.finish_reason for choice in choices)

    def has_finish(self, data: bytes) -> bool:
        return self._FINISHED.search(data) is not None

    def is_aborted(self, data: bytes) -> bool:
        return b'"abort"' in data and self._ABORTED.search(data) is not None

    def has_error(self, data: bytes) -> bool:
        return b'data: {"error"' in data

    def blames_client(self, data: bytes) -> bool:
        errors = [chunk.error for chunk in sse.decoded(data, _Chunk)]
        return any(error and error.code in range(400, 500) for error in errors)

    def ends_stream(self, data: bytes) -> bool:
        return data.endswith(sse.DONE)

    def error_events(self, error: ApiError) -> bytes:
        return super().error_events(error) + sse.DONE


class Completions(ChoicesApi):
    """/v1/completions."""

    prompt_fields: ClassVar[tuple[str, ...]] = ("prompt", "prompt_embeds")
    for_prefill: ClassVar[Mapping[str, object]] = {"max_tokens": 1}

    def needs_one_engine(self, field: Field) -> bool:
        return (
            (is_set(field("echo")) and is_set(field("logprobs")))
            or any(is_set(field(name)) for name in ("prompt_logprobs", "prompt_logprob_token_ids"))
            or is_set(field("use_beam_search"))
            # The cut then depends on `max_tokens`, so the two engines would see different prompts.
            or field("truncate_prompt_tokens") == b"-1"
        )

    def can_replay(self, field: Field) -> bool:
        return not (is_set(field("use_beam_search")) or is_set(field("prompt_logprob_token_ids")))

    def counted_by_prefill(self, streamed: bool) -> tuple[Path, ...]:
        # Of a batch, a whole reply has the last prompt's count, and decode is told the first's.
        return () if streamed else (("prompt_tokens_details", "cached_tokens"),)


class Chat(Completions):
    """/v1/chat/completions."""

    prompt_fields = ("tools", "messages")
    for_prefill: ClassVar[Mapping[str, object]] = {"max_tokens": 1, "max_completion_tokens": 1}

    def needs_one_engine(self, field: Field) -> bool:
        # Here `echo` alone makes vLLM compute the prompt's logprobs.
        return is_set(field("echo")) or super().needs_one_engine(field)

    def counted_by_prefill(self, streamed: bool) -> tuple[Path, ...]:
        return (("prompt_tokens_details", "created_cache_tokens"),)


class _NamedEventsApi(Api):
    """The two APIs whose events have names."""

    can_stream = has_last_event = True
    last_events: ClassVar[tuple[bytes, ...]]
    early_events: ClassVar[tuple[bytes, ...]]  # They say nothing of whether an answer will come.

    # These events have no status, so only vLLM's words tell that its queue is full.
    _BUSY = re.compile(rb"try again later or on a different instance")

    def classify_opening(self, data: bytes) -> Opening:
        later = [name for name in sse.names(data) if name not in self.early_events]
        if later[:1] == [b"error"]:
            if self._BUSY.search(data):
                raise EngineBusy(503)
            raise ErrorReply(f"its stream began with an error: {data[-200:]!r}")
        return "answer" if later else "undecided"

    def has_error(self, data: bytes) -> bool:
        return b"event: error\n" in data

    def ends_stream(self, data: bytes) -> bool:
        return sse.last_name(data) in self.last_events


class _Usage(msgspec.Struct):
    output_tokens: int = 1


class _Response(msgspec.Struct):
    id: object = None
    status: object = None
    usage: _Usage | None = None
    response: "_Response | None" = None

    @property
    def is_aborted(self) -> bool:
        # For most models vLLM calls it completed. But even an empty answer has its last token.
        no_token = self.usage is not None and not self.usage.output_tokens
        return no_token or self.status == "cancelled"


class Responses(_NamedEventsApi):
    """/v1/responses."""

    prompt_fields = ("instructions", "tools", "input")
    for_prefill: ClassVar[Mapping[str, object]] = {"max_output_tokens": 1, "store": False}
    cached_tokens = ("input_tokens_details", "cached_tokens")
    last_events = (b"response.completed", b"response.incomplete", b"response.failed", b"error")
    notable = (b'"usage"', *(name + b"\n" for name in last_events))
    early_events = (b"response.created", b"response.in_progress")

    def needs_one_engine(self, field: Field) -> bool:
        return is_set(field("background")) or field("truncation") == b'"auto"'

    def can_replay(self, field: Field) -> bool:
        return not is_set(field("background"))

    def replay_fields(self, sent: bytes) -> Mapping[str, object]:
        # So that the engine stores the response under the id that the client has.
        first = next(sse.decoded(sent, _Response), None)
        return {"request_id": first.response.id} if first and first.response else {}

    def counted_by_prefill(self, streamed: bool) -> tuple[Path, ...]:
        return (("input_tokens_details", "cache_write_tokens"),)

    def is_whole(self, reply: bytes) -> bool:
        return any(one.status for one in sse.decoded_whole(reply, _Response))

    def has_error(self, data: bytes) -> bool:
        return super().has_error(data) or b"event: response.failed\n" in data

    def blames_client(self, data: bytes) -> bool:
        return not super().has_error(data)  # A failed response is this API's own way to end.

    def is_aborted(self, data: bytes) -> bool:
        if b'"usage"' not in data:
            return False
        replies = sse.decoded(data, _Response)
        return any((reply.response or reply).is_aborted for reply in replies)

    def error_events(self, error: ApiError) -> bytes:
        event = {"type": "error", "code": error.code, "message": str(error), "param": None}
        # Only with `error` does the openai client raise, instead of ending as if all were well.
        return sse.named("error", event | {"sequence_number": -1, "error": error.fields()})


class _Message(msgspec.Struct):
    type: object = None
    stop_reason: object = None
    usage: _Usage | None = None
    delta: "_Message | None" = None

    @property
    def is_aborted(self) -> bool:
        """This API has no word for it. vLLM gives no reason, or ends a turn that had no token."""
        no_token = self.usage is not None and not self.usage.output_tokens
        return no_token or not (self.delta or self).stop_reason


class _ToolChoice(msgspec.Struct):
    type: object = None


class Messages(_NamedEventsApi):
    """Anthropic's /v1/messages."""

    prompt_fields = ("system", "tools", "messages")
    for_prefill: ClassVar[Mapping[str, object]] = {"max_tokens": 1}
    cached_tokens = ("cache_read_input_tokens",)
    last_events = (b"message_stop", b"error")
    notable = (b'"message"', b"message_delta", *(name + b"\n" for name in last_events))
    early_events = (b"message_start",)

    _ERROR_TYPES: ClassVar[Mapping[int, str]] = {
        401: "authentication_error",
        403: "permission_error",
        404: "not_found_error",
        413: "request_too_large",
        429: "rate_limit_error",
        503: "overloaded_error",
    }

    def needs_one_engine(self, field: Field) -> bool:
        return False

    def prefill_fields(self, field: Field) -> Mapping[str, object]:
        # vLLM would parse the one token as a named tool's arguments, fail, and lose the ticket.
        if any(one.type == "tool" for one in sse.decoded(field("tool_choice"), _ToolChoice)):
            return {**self.for_prefill, "tool_choice": {"type": "any"}}
        return self.for_prefill

    def counted_by_prefill(self, streamed: bool) -> tuple[Path, ...]:
        # Here `input_tokens` are those that were neither read from the cache nor written to it.
        return (("cache_creation_input_tokens",), ("input_tokens",))

    def is_whole(self, reply: bytes) -> bool:
        return any(one.stop_reason for one in sse.decoded_whole(reply, _Message))

    def is_aborted(self, data: bytes) -> bool:
        if data.startswith(b"event:") and b"event: message_delta\n" not in data:
            return False
        return any(
            reply.type in ("message", "message_delta") and reply.is_aborted
            for reply in sse.decoded(data, _Message)
        )

    def error_body(self, error: ApiError) -> bytes:
        other = "invalid_request_error" if error.status < 500 else "api_error"
        fields = error.fields() | {"type": self._ERROR_TYPES.get(error.status, other)}
        return msgspec.json.encode({"type": "error", "error": fields})

    def error_events(self, error: ApiError) -> bytes:
        return b"event: error\n" + super().error_events(error)
