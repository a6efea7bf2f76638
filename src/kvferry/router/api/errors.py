"""The two ways a request goes wrong: what a client is told, and what only the log is told."""

import errno
from contextlib import suppress

import msgspec
from aiohttp import web

BUSY_STATUSES = (429, 503)

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
# What a connection fails with when this host has run out of descriptors or memory.
_OUR_OWN = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class ApiError(Exception):
    """An error for the client. Its message never names an engine's address."""

    stream: web.StreamResponse | None = None  # If that has begun, the error is its last event.

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message.encode(errors="backslashreplace").decode())  # It may quote a URL.
        self.status = status
        self.code = code
        self.headers = _HEADERS.get(status)

    def fields(self) -> dict[str, object]:
        """As OpenAI's API has them."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"message": str(self), "type": kind, "param": None, "code": self.code}

    def for_stream(self) -> "ApiError":
        """What a client is told if it has part of its answer."""
        return self if self.status < 500 else stream_cut()


class EngineRefusal(ApiError):
    """An engine's own error, which came too late to be forwarded as it is."""

    def __init__(self, status: int, reply: bytes) -> None:
        self._given: dict[str, object] = {}
        with suppress(ValueError, RecursionError):
            whole = msgspec.json.decode(reply, type=dict[str, object])
            inner = whole.get("error")  # SGLang has the error's fields at the top.
            self._given = inner if isinstance(inner, dict) else whole
        message = self._given.get("message") or f"The engine answered {status}."
        super().__init__(status, "refused", str(message))

    def fields(self) -> dict[str, object]:
        return super().fields() | self._given


def internal_error() -> ApiError:
    return ApiError(500, "internal_error", "The router failed on this request.")


def no_engine(reason: str = "No engine is ready.") -> ApiError:
    return ApiError(503, "no_engine", f"{reason} Try again shortly.")


def model_not_found(model: str) -> ApiError:
    return ApiError(404, "model_not_found", f"The model {model[:200]!r} does not exist.")


def overloaded(reason: str, code: str = "overloaded") -> ApiError:
    return ApiError(503, code, f"{reason} Try again shortly.")


def is_exhaustion(error: OSError) -> bool:
    return error.errno in _OUR_OWN


def stream_cut() -> ApiError:
    return ApiError(502, "stream_cut", "The answer was cut off by a server fault or stop.")


class UpstreamError(Exception):
    """An engine gave no usable answer. The message may name addresses, so it is only logged."""


class ErrorReply(UpstreamError):
    """The engine itself reported an internal error, as it does for some bad requests too."""


class ConnectionDropped(UpstreamError):
    """The connection closed before any answer, as a kept-alive one does when it has gone stale."""


class EngineUnreachable(UpstreamError):
    """The engine never got the request."""


class RouterExhausted(EngineUnreachable):
    """The router could not open a connection, which says nothing about the engine."""


class EngineAborted(UpstreamError):
    """The engine gave the request up in an orderly way, as it does when it is told to stop."""


class EngineBusy(UpstreamError):
    """The engine's queue is full. That is no failure, and the request may go to another."""

    def __init__(self, status: int, retry_after: str = "") -> None:
        super().__init__(f"it is busy, and answered {status}")
        self.status, self.retry_after = status, retry_after

    def for_client(self) -> ApiError:
        error = ApiError(self.status, "engines_busy", "Every engine is busy. Try again shortly.")
        error.headers = {"Retry-After": self.retry_after or "1"}
        return error
