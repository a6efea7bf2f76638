"""One request, as a client that never tries again sees it."""

import asyncio
import time
from dataclasses import dataclass, field

import aiohttp
from aiohttp.http import HttpProcessingError

from kvferry.bench.answers import Answer, NoAnswer, quote
from kvferry.bench.workload import Case

_MAX_REPLY_BYTES = 16 << 20


@dataclass
class Exchange:
    case: Case
    began_s: float
    ended_s: float  # Until the end, when the last text came.
    pause_s: float = 0.0  # The longest wait for text, the first included.
    answer: Answer = field(default_factory=Answer)
    failure: str | None = None

    def note_progress(self) -> None:
        now_s = time.monotonic()
        self.pause_s, self.ended_s = max(self.pause_s, now_s - self.ended_s), now_s


def open_session(api_key: str | None) -> aiohttp.ClientSession:
    # With kept connections, a request could fail for racing with the close of an idle one.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        timeout=aiohttp.ClientTimeout(total=None),
    )


async def ask(
    session: aiohttp.ClientSession, url: str, case: Case, salt: str, timeout_s: float
) -> Exchange:
    """A new `salt` keeps prefix caches out of it, so that a repeated case is handed off again."""
    exchange = Exchange(case, now_s := time.monotonic(), now_s)
    try:
        async with (
            asyncio.timeout(timeout_s),
            session.post(url + case.path, json=case.body | {"cache_salt": salt}) as response,
        ):
            if response.status != 200:
                raise NoAnswer(f"status {response.status}: {quote(await _read_all(response))}")
            if case.streamed:
                await _read_stream(response, exchange)
            else:
                exchange.answer.add(await _read_all(response))
    except NoAnswer as error:
        exchange.failure = str(error)
    except TimeoutError:
        exchange.failure = f"no whole answer in {timeout_s:g} s"
    except (aiohttp.ClientError, HttpProcessingError, OSError, ValueError) as error:
        exchange.failure = f"the connection broke: {quote(error)}"
    exchange.note_progress()
    return exchange


async def _read_all(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    async for data in response.content.iter_any():
        body += data
        _check_size(response)
    return bytes(body)


async def _read_stream(response: aiohttp.ClientResponse, exchange: Exchange) -> None:
    done = False
    async for line in response.content:
        _check_size(response)
        name, _, data = line.partition(b":")
        if name != b"data":
            continue
        if done:
            raise NoAnswer(f"an event after [DONE]: {quote(data)}")
        done = data.strip() == b"[DONE]"
        if not done and exchange.answer.add(data):
            exchange.note_progress()
    if not done:
        raise NoAnswer("the stream ended without [DONE]")


def _check_size(response: aiohttp.ClientResponse) -> None:
    if response.content.total_bytes > _MAX_REPLY_BYTES:
        raise NoAnswer(f"a reply of more than {_MAX_REPLY_BYTES} bytes")
