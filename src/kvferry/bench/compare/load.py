"""The open-loop load generator: requests go out on time, however many are still in flight."""

import asyncio
import itertools
import random
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import aiohttp
import msgspec

from kvferry.bench.client import RequestFailed, RequestTimedOut, post, quote, read_events

_REFUSED = (429, 503)
_REFUSED_CODES = ("overloaded", "queue_timeout", "no_engine", *_REFUSED)  # The router's, vLLM's.
_UNAUTHORIZED = "its key is missing or wrong; an engine's goes in --engine-key"


class _Usage(msgspec.Struct):
    completion_tokens: int


class _Event(msgspec.Struct):
    choices: list[msgspec.Raw] = []
    usage: _Usage | None = None
    error: object = None


_decode_event = msgspec.json.Decoder(_Event).decode


@dataclass
class RequestTiming:
    """The timing of one streamed request: when it was due, and when each token arrived."""

    due_s: float  # Not when it was sent, or a client that lags would hide a queue.
    token_times_s: list[float] = field(default_factory=list)
    failure: str | None = None
    is_overload: bool = False  # It failed as requests do in a fleet that has too many.
    lag_s: float = 0.0  # How late it was sent.

    @property
    def ttft_s(self) -> float:
        return self.token_times_s[0] - self.due_s

    @property
    def itls_s(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.token_times_s)]


def arrival_times(count: int, rate: float, seed: str) -> list[float]:
    """A Poisson process, given that it has `count` arrivals in `count / rate` seconds."""
    rng = random.Random(seed)
    return sorted(rng.uniform(0, count / rate) for _ in range(count))


class Completion(NamedTuple):
    """A request for a stream of exactly `output_tokens` tokens."""

    body: bytes
    output_tokens: int


def completion(model: str, prompt_json: bytes, output_tokens: int) -> Completion:
    body = {
        "model": model,
        "prompt": msgspec.Raw(prompt_json),
        "max_tokens": output_tokens,
        "ignore_eos": True,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    return Completion(msgspec.json.encode(body), output_tokens)


class OpenLoopLoad:
    """The load on the router, or on the engines: a request goes to the least loaded URL."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        urls: Sequence[str],
        timeout_s: float,
        per_token_s: float = 0.0,  # Added to the timeout for each token of an answer.
    ) -> None:
        self._session, self._timeout_s, self._per_token_s = session, timeout_s, per_token_s
        self._in_flight = dict.fromkeys(urls, 0)  # The least recently used comes first.

    async def send(
        self, arrivals_s: Sequence[float], requests: Iterable[Completion]
    ) -> list[RequestTiming]:
        """Return when all have ended, so that no work is left over for the next trial."""
        began_s, tasks = time.monotonic(), []
        async with asyncio.TaskGroup() as group:
            for offset_s, request in zip(arrivals_s, requests, strict=True):
                due_s = began_s + offset_s
                await asyncio.sleep(due_s - time.monotonic())
                tasks.append(group.create_task(self.send_one(request, due_s)))
        return [task.result() for task in tasks]

    def _pick_url(self) -> str:
        url = min(self._in_flight, key=self._in_flight.__getitem__)
        self._in_flight[url] = self._in_flight.pop(url) + 1
        return url

    async def send_one(self, request: Completion, due_s: float) -> RequestTiming:
        url, timing = self._pick_url(), RequestTiming(due_s, lag_s=time.monotonic() - due_s)
        endpoint = f"{url}/v1/completions"
        timeout_s = self._timeout_s + self._per_token_s * request.output_tokens
        try:
            async with post(self._session, endpoint, request.body, timeout_s) as response:
                # A mode that generated fewer tokens would look faster.
                if (tokens := await _time_tokens(response, timing)) != request.output_tokens:
                    raise RequestFailed(f"{tokens} tokens came, not {request.output_tokens}")
        except RequestFailed as error:
            timing.failure = f"{url}: {_UNAUTHORIZED if error.status == 401 else error}"
            timing.is_overload = isinstance(error, RequestTimedOut) or error.status in _REFUSED
        finally:
            self._in_flight[url] -= 1
        return timing


async def _time_tokens(response: aiohttp.ClientResponse, timing: RequestTiming) -> int:
    """Return the engine's own count of the tokens."""
    tokens = 0
    async for data in read_events(response):
        now_s, event = time.monotonic(), _decode_event(data)
        if event.error is not None:
            # After a keep-alive, a refusal can no longer have its own status.
            code = event.error.get("code") if isinstance(event.error, dict) else None
            status = _REFUSED[-1] if code in _REFUSED_CODES else None
            raise RequestFailed(f"an error in the stream: {quote(event.error)}", status)
        if event.choices:
            timing.token_times_s.append(now_s)
        if event.usage is not None:
            tokens = event.usage.completion_tokens
    return tokens if timing.token_times_s else 0
