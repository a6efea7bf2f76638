"""How often engines are asked how they are, and the HTTP client that asks."""

from collections.abc import Mapping
from dataclasses import dataclass

import aiohttp

from kvferry.router.patience import patience

_MAX_REPLY_BYTES = 16 << 20


@dataclass(frozen=True)
class Probing:
    """An interval and its time-out add up to less than the 5 s in which an engine must be out."""

    ready_interval_s: float = 1.0
    down_interval_s: float = 0.25
    # Rendering its metrics takes an engine milliseconds, on the thread that writes its streams.
    reading_interval_s: float = 5.0
    timeout_s: float = 3.5
    # Long, because cutting the requests of an engine that is merely overloaded adds to the load.
    cut_after_s: float = 30.0
    core_interval_s: float = 0.5
    # Short, because load does not silence a status port.
    silence_s: float = 3.0


def open_session() -> aiohttp.ClientSession:
    # Connections are kept for less than the 5 s after which uvicorn closes an idle one.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())


@dataclass(frozen=True)
class Front:
    """One engine's HTTP server."""

    url: str
    session: aiohttp.ClientSession
    headers: Mapping[str, str]
    timeout_s: float

    async def ask(self, path: str, json: object = None) -> tuple[int, bytes]:
        """GET, or with `json` POST. Raises OSError, of which TimeoutError is one."""
        method, body = "GET" if json is None else "POST", bytearray()
        request = self.session.request(
            method, self.url + path, json=json, headers=self.headers, allow_redirects=False
        )
        try:
            async with patience(self.timeout_s), request as response:
                while len(body) < _MAX_REPLY_BYTES and (more := await response.content.readany()):
                    body += more
                return response.status, bytes(body)
        except aiohttp.ClientError as error:
            raise ConnectionError(str(error) or type(error).__name__) from None
