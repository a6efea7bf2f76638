"""JSON calls to a router or an engine, with each failure sorted by what can be done about it."""

import http.client
from contextlib import closing, suppress
from typing import Any
from urllib.parse import urlsplit

import msgspec

from kvferry.errors import ConfigError
from kvferry.hidden.errors import BadSample, Passing

_CONNECT_TIMEOUT_S = 5.0
_MAX_REPLY_BYTES = 256 << 20
_QUOTED_CHARS = 500
_BAD_INPUT = (400, 413, 422)
_PASSING = (408, 429)


class Server:
    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except (ValueError, AttributeError):
            valid = False
        if not valid or parts.username is not None:
            raise ConfigError("the URL must be like http://host:8000, with no user or password")
        self.url, self._parts = url, parts
        self._prefix = parts.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def call(self, path: str, body: object, timeout_s: float) -> dict[str, Any]:
        """A GET if `body` is None."""
        try:
            status, data = self._exchange(path, body, timeout_s)
        except (OSError, http.client.HTTPException) as error:
            raise Passing(f"{self.url} gave no answer: {error!r}") from None
        if status == 200:
            with suppress(ValueError):
                return msgspec.json.decode(data, type=dict[str, Any])
            raise ConfigError(f"{self.url} is no router or engine: {path} gave no JSON object")
        if status in _BAD_INPUT:
            raise BadSample(_message(data))
        problem = f"{self.url} answered {path} with {status}: {_message(data)}"
        raise Passing(problem) if status >= 500 or status in _PASSING else ConfigError(problem)

    def _exchange(self, path: str, body: object, timeout_s: float) -> tuple[int, bytes]:
        secure = self._parts.scheme == "https"
        kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        with closing(kind(self._parts.netloc, timeout=min(timeout_s, _CONNECT_TIMEOUT_S))) as link:
            link.connect()
            link.sock.settimeout(timeout_s)  # A full engine makes the request wait.
            link.request(method, self._prefix + path, data, self._headers)
            reply = link.getresponse()
            data = reply.read(_MAX_REPLY_BYTES)
            if reply.length:
                raise http.client.IncompleteRead(b"", reply.length)
            return reply.status, data


def _message(data: bytes) -> str:
    text = data[:_QUOTED_CHARS].decode(errors="replace")
    with suppress(ValueError, TypeError, KeyError):
        text = str(msgspec.json.decode(data)["error"]["message"])[:_QUOTED_CHARS]
    return text if text.isprintable() else ascii(text)[1:-1]
