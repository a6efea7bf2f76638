"""A request with several choices. SGLang hands off one at a time, so each is a request of its own.

A prompt's later samples start when its first has been prefilled, and so find it in the cache.
A choice that fails is retried or resumed alone. One that cannot be ends them all.
"""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from aiohttp import web

from kvferry.router.api import sse
from kvferry.router.api.body import Body
from kvferry.router.api.errors import ApiError
from kvferry.router.api.usage import TokenCounts
from kvferry.router.backends.base import EngineBackend
from kvferry.router.backends.sglang.merge import Merger
from kvferry.router.backends.sglang.runner import PromptPlacement, SglangRunner
from kvferry.router.request.loop import run_attempts
from kvferry.router.request.relay import Relay
from kvferry.router.request.resume import BaseResumer
from kvferry.router.request.state import ClientRequest
from kvferry.router.telemetry.request_log import RequestRecord

MAX_AT_ONCE = 256  # Each holds a connection to each of two engines.


class _ChoiceRefused(Exception):
    """What an engine said against one choice: a whole reply, or an event."""

    def __init__(self, body: bytes, response: web.Response | None = None) -> None:
        self.body, self.response = body, response


class _ChoiceRelay(Relay):
    """One choice's share of the client's stream."""

    def __init__(
        self, shared: Relay, merger: Merger, index: int, resumer: BaseResumer | None
    ) -> None:
        super().__init__(shared.request, shared.api, resumer, shared.keep_alive)
        self.stream, self._merger, self._index = shared.stream, merger, index
        self._shared_counts = shared.counts

    async def end(self, error: ApiError | None) -> None:
        self.ended = True
        if error is not None:
            raise error

    def _outlet(self, on_output: Callable[[float], None]) -> None:
        return None

    async def _write(self, data: bytes, is_last: bool = False) -> None:
        if self.api.has_error(data):
            errors = (one for one in sse.payloads(data) if one.startswith(b'{"error"'))
            raise _ChoiceRefused(next(errors))
        if shown := self._merger.events(self._index, data):
            self._shared_counts.add(shown)
            await self.stream.write(shown)


class MultiChoiceRequest:
    """Runs all samples of all prompts, and answers the client as one engine would."""

    def __init__(
        self,
        backend: EngineBackend,
        request: ClientRequest,
        prompts: list[list[Body]],
        merger: Merger,
    ) -> None:
        self._backend, self._request, self._prompts = backend, request, prompts
        self._relay = Relay(request.http, request.upstream.api, None, request.keep_alive)
        self._merger = merger
        self._slots = asyncio.Semaphore(MAX_AT_ONCE)
        self._tasks = asyncio.TaskGroup()
        self._unstreamed: dict[int, bytes] = {}
        self._records: dict[int, RequestRecord] = {}

    async def run(self) -> web.StreamResponse:
        try:
            await self._run_all()
        except _ChoiceRefused as refusal:
            if refusal.response is not None and not self._relay.has_events:
                return refusal.response
            self._request.record.error = "stream_error"
            return await self._end(_as_event(refusal.body) + sse.DONE)
        except ApiError as error:
            if not self._relay.has_events:
                raise
            self._request.record.error = error.for_stream().code
            return await self._end(self._relay.api.error_events(error.for_stream()))
        finally:
            self._merge_records()
        if not self._unstreamed:
            return await self._end(self._merger.last_events() + sse.DONE)
        body = self._merger.whole([reply for _, reply in sorted(self._unstreamed.items())])
        return web.Response(body=body, content_type="application/json")

    async def _run_all(self) -> None:
        try:
            async with self._tasks:
                for number, samples in enumerate(self._prompts):
                    first, placement = number * len(samples), PromptPlacement()
                    await self._start(first, samples[0], placement)
                    self._tasks.create_task(self._start_later(first, samples, placement))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _start_later(self, first: int, samples: list[Body], place: PromptPlacement) -> None:
        await place.prefilled.wait()
        for index, body in enumerate(samples[1:], first + 1):
            await self._start(index, body, place)

    async def _start(self, index: int, body: Body, placement: PromptPlacement) -> None:
        await self._slots.acquire()
        self._records[index] = record = replace(self._request.record)
        choice = replace(self._request, body=body, record=record)
        self._tasks.create_task(self._run_one(index, choice, placement))
        await asyncio.sleep(0)  # So that it counts as load when the next one is planned.

    async def _run_one(self, index: int, choice: ClientRequest, placement: PromptPlacement) -> None:
        state = self._backend.new_state(choice)
        state.new_relay = partial(_ChoiceRelay, self._relay, self._merger, index)
        try:
            response = await run_attempts(SglangRunner(state, placement), may_wait=index > 0)
        finally:
            self._slots.release()
            placement.prefilled.set()
        if isinstance(response, web.Response):
            assert isinstance(response.body, bytes)
            if response.status != 200:
                raise _ChoiceRefused(response.body, response)
            self._unstreamed[index] = response.body

    async def _end(self, last: bytes) -> web.StreamResponse:
        await self._relay.end_with(last)
        return self._relay.stream

    def _merge_records(self) -> None:
        """The request is logged by its first choice, but for its counts."""
        record, first, records = self._request.record, self._records[0], self._records.values()
        for name in ("status", "handoff", "prefill", "decode", "queue_s", "prefill_s", "decode_s"):
            setattr(record, name, getattr(first, name))
        record.retries = sum(one.retries for one in records)
        record.resumes = sum(one.resumes for one in records)
        record.moves = sum(one.moves for one in records)
        self._merge_counts()
        times_s = [one.first_token_s for one in records if one.first_token_s is not None]
        record.first_token_s = min(times_s, default=None)
        if times_s and not record.error and any(one.error for one in records):
            record.error = "client_gone"

    def _merge_counts(self) -> None:
        """As in `usage`, a prompt counts once, however many samples it has."""
        record, first, records = self._request.record, self._records[0], self._records
        firsts = [one for index, one in records.items() if not index % len(self._prompts[0])]
        counts = TokenCounts(
            _total([one.prompt_tokens for one in firsts]),
            _total([one.completion_tokens for one in records.values()]),
            sum(one.cached_tokens or 0 for one in firsts) or first.cached_tokens,
            self._relay.counts.read().id or first.completion_id,
        )
        record.set_counts(counts)
        record.prefixes = first.prefixes if len(self._prompts) == 1 else None


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def _as_event(refusal: bytes) -> bytes:
    """SGLang's whole replies have the error's fields at the top, and its events under `error`."""
    refusal = b" ".join(refusal.splitlines())
    wrapped = refusal if refusal.startswith(b'{"error"') else b'{"error":%b}' % refusal
    return b"data: " + wrapped + sse.END
