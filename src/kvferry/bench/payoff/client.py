"""One stream, and when each of its tokens came."""

import asyncio
import itertools
import time
from dataclasses import dataclass, field

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

from kvferry.bench.answers import NoAnswer, quote

_QUOTED_BYTES = 600


class _Usage(msgspec.Struct):
    completion_tokens: int


class _Event(msgspec.Struct):
    choices: list[msgspec.Raw] = []
    usage: _Usage | None = None
    error: object = None


_decode = msgspec.json.Decoder(_Event).decode


@dataclass
class Stream:
    due_s: float  # Not when it was sent, or a client that lags would hide a queue.
    tokens_at_s: list[float] = field(default_factory=list)
    failure: str | None = None

    @property
    def first_token_s(self) -> float:
        return self.tokens_at_s[0] - self.due_s

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.tokens_at_s)]


async def ask(
    session: aiohttp.ClientSession, url: str, body: dict[str, object], due_s: float, limit_s: float
) -> Stream:
    stream = Stream(due_s)
    try:
        async with (
            asyncio.timeout(limit_s),
            session.post(f"{url}/v1/completions", json=body) as response,
        ):
            if response.status == 401:
                raise NoAnswer("its key is missing or wrong; an engine's goes in --engine-key")
            if response.status != 200:
                said = (await response.content.read(_QUOTED_BYTES)).decode(errors="replace")
                raise NoAnswer(f"status {response.status}: {quote(said)}")
            # A side that wrote less would look faster.
            if (tokens := await _read(response, stream)) != body["max_tokens"]:
                raise NoAnswer(f"{tokens} tokens came, not {body['max_tokens']}")
    except NoAnswer as error:
        stream.failure = str(error)
    except TimeoutError:
        stream.failure = f"no whole answer in {limit_s:g} s"
    except (aiohttp.ClientError, HttpProcessingError, OSError, ValueError) as error:
        stream.failure = f"the stream broke: {quote(str(error))}"
    return stream


async def _read(response: aiohttp.ClientResponse, stream: Stream) -> int:
    """Returns how many tokens the engine has counted."""
    tokens = 0
    async for line in response.content:
        name, _, data = line.partition(b":")
        if name != b"data":
            continue
        if data.strip() == b"[DONE]":
            return tokens if stream.tokens_at_s else 0
        now_s, event = time.monotonic(), _decode(data)
        if event.error is not None:
            raise NoAnswer(f"an error in the stream: {quote(event.error)}")
        if event.choices:
            stream.tokens_at_s.append(now_s)
        if event.usage is not None:
            tokens = event.usage.completion_tokens
    raise NoAnswer("the stream ended without [DONE]")
