"""SGLang's own /generate, as a request with one prompt and one sample has it."""

import re
from typing import ClassVar

import msgspec

from kvferry.router.api import sse
from kvferry.router.api.endpoints import Api, Opening
from kvferry.router.api.errors import (
    BUSY_STATUSES,
    ApiError,
    EngineAborted,
    EngineBusy,
    ErrorReply,
    UpstreamError,
)


class _Finish(msgspec.Struct):
    type: object = None
    status_code: int | None = None
    message: object = None


class _Meta(msgspec.Struct):
    finish_reason: _Finish | None = None


class _Error(msgspec.Struct):
    code: int | None = None
    message: object = None


class _Reply(msgspec.Struct):
    meta_info: _Meta = msgspec.field(default_factory=_Meta)
    error: _Error | None = None

    @property
    def problem(self) -> _Error | None:
        """What the scheduler refuses or fails is an abort, and the rest is an error."""
        if (finish := self.meta_info.finish_reason) and finish.type == "abort":
            return _Error(finish.status_code, finish.message)
        return self.error


class Generate(Api):
    """Only SGLang serves it, so it is not among the APIs that every backend `generates`."""

    prompt_fields: ClassVar[tuple[str, ...]] = ("text", "input_ids")
    can_stream = has_last_event = True
    notable = (b'"finish_reason":{', b'"finish_reason": {', b'data: {"error"', sse.DONE)

    _FINISHED = re.compile(rb'"finish_reason": ?\{')

    def classify_opening(self, data: bytes) -> Opening:
        if not sse.payloads(data):
            return "undecided"
        first = next(sse.decoded(data, _Reply), None)
        if first is None or (problem := first.problem) is None:
            return "answer"
        if _is_refusal(problem):
            return "refusal"
        raise _as_error(problem)

    def is_whole(self, reply: bytes) -> bool:
        return any(one.meta_info.finish_reason for one in sse.decoded_whole(reply, _Reply))

    def has_finish(self, data: bytes) -> bool:
        return self._FINISHED.search(data) is not None

    def is_aborted(self, data: bytes) -> bool:
        return b'"abort"' in data and not all(map(_is_refusal, _problems(data)))

    def abort_error(self, data: bytes) -> UpstreamError:
        return _as_error(next(one for one in _problems(data) if not _is_refusal(one)))

    def has_error(self, data: bytes) -> bool:
        return b'data: {"error"' in data

    def blames_client(self, data: bytes) -> bool:
        return any(map(_is_refusal, _problems(data)))

    def ends_stream(self, data: bytes) -> bool:
        return data.endswith(sse.DONE)

    def error_events(self, error: ApiError) -> bytes:
        return super().error_events(error) + sse.DONE


def _problems(data: bytes) -> list[_Error]:
    return [problem for reply in sse.decoded(data, _Reply) if (problem := reply.problem)]


def _is_refusal(problem: _Error) -> bool:
    return problem.code in range(400, 500) and problem.code not in BUSY_STATUSES


def _as_error(problem: _Error) -> UpstreamError:
    if problem.code is None:
        return EngineAborted(f"it aborted the request: {problem.message!r:.600}")
    if problem.code in BUSY_STATUSES:
        return EngineBusy(problem.code)
    return ErrorReply(f"it failed the request with {problem.code}: {problem.message!r:.600}")
