"""The HTTP requests of the benchmarks. None is retried, so that every failure shows.

They share no code with the router, or a bug in that code could hide itself.
"""

import asyncio
import json
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp

from kvferry.utils.http import CLIENT_ERRORS, NoResponse, request

_QUOTE_CHARS = 300
_JSON = {"Content-Type": "application/json"}


class RequestFailed(Exception):
    """A request got an error or an incomplete response. `status` is the HTTP error, if any."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class RequestTimedOut(RequestFailed):
    """A response was not complete in time."""


async def get(url: str, key: str | None, timeout_s: float) -> bytes:
    """Return the body of a 200 response, or raise RequestFailed."""
    try:
        status, body = await request(url, key=key, timeout_s=timeout_s, follow_redirects=True)
    except NoResponse as error:
        raise RequestFailed(str(error)) from None
    if status != 200:
        raise RequestFailed(f"it answered with HTTP {status}", status)
    return body


@asynccontextmanager
async def post(
    session: aiohttp.ClientSession, url: str, body: dict[str, object] | bytes, timeout_s: float
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Yield a 200 response. A failure, also while the block reads it, raises RequestFailed."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    try:
        async with (
            asyncio.timeout(timeout_s),
            session.post(url, data=data, headers=_JSON) as response,
        ):
            if response.status != 200:
                text = (await response.content.read(2 * _QUOTE_CHARS)).decode(errors="replace")
                raise RequestFailed(f"status {response.status}: {quote(text)}", response.status)
            yield response
    except TimeoutError:
        raise RequestTimedOut(f"no complete response in {timeout_s:g} s") from None
    except (*CLIENT_ERRORS, ValueError) as error:
        cause = f"{type(error).__name__} {quote(str(error))}"
        raise RequestFailed(f"the connection broke: {cause}") from None


async def read_body(response: aiohttp.ClientResponse, max_bytes: float) -> bytes:
    body = bytearray()
    async for data in response.content.iter_any():
        body += data
        _check_size(response, max_bytes)
    return bytes(body)


async def read_events(
    response: aiohttp.ClientResponse, max_bytes: float = math.inf, needs_done: bool = True
) -> AsyncIterator[bytes]:
    """Yield the data of each server-sent event before [DONE], which only two of the APIs send."""
    async for line in response.content:
        _check_size(response, max_bytes)
        name, _, data = line.partition(b":")
        if name == b"data":
            if data.strip() == b"[DONE]":
                return
            yield data
    if needs_done:
        raise RequestFailed("the stream ended without [DONE]")


def quote(value: object) -> str:
    return repr(value)[:_QUOTE_CHARS]


def _check_size(response: aiohttp.ClientResponse, max_bytes: float) -> None:
    if response.content.total_bytes > max_bytes:
        raise RequestFailed(f"a response of more than {max_bytes} bytes")
