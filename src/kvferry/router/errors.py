"""The two ways a request goes wrong: what a client is told, and what only the log is told."""

import msgspec
from aiohttp import web

_RETRY_AFTER_S = 1


class ApiError(Exception):
    """An error for the client, in OpenAI's shape. Its message never names an engine's address."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    def body(self) -> bytes:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        error = {"message": str(self), "type": kind, "param": None, "code": self.code}
        return msgspec.json.encode({"error": error})

    def response(self) -> web.Response:
        headers = {"Retry-After": str(_RETRY_AFTER_S)} if self.status == 503 else None
        return web.Response(
            status=self.status, body=self.body(), content_type="application/json", headers=headers
        )


class LegFailed(Exception):
    """An engine gave no usable answer. The message may name addresses, so it is only logged."""


class LegDropped(LegFailed):
    """The connection closed before any answer, as a kept-alive one does when it has gone stale."""
