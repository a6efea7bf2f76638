"""Records a request's outputs in its journal, and goes on from the journal of another engine."""

import asyncio
import copy
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

import anyio
from vllm.exceptions import GracefulHTTPError
from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.renderers.inputs.preprocess import extract_prompt_components
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.utils.async_utils import merge_async_iterators

from kvferry.engines.vllm.frontend.channel import JournalChannel
from kvferry.engines.vllm.validation import check_output
from kvferry.errors import UsageError
from kvferry.protocol.adapters import version_in
from kvferry.protocol.journal import OUTPUT, CheckedOutput, Delta, Entry, LastBlock, Logprobs

T = TypeVar("T")
Outputs = AsyncGenerator[RequestOutput, None]

# The tokens in one entry of an unstreamed request, which spares the API server work for each token.
_UNSTREAMED_INTERVAL = 8


@dataclass
class _Sample:
    token_ids: list[int] = field(default_factory=list)
    is_finished: bool = False


class _OtherWeights(UsageError):
    """The journal was begun with another version of the request's adapter."""


class RequestJournal:
    """One HTTP request. vLLM calls `generate` for each of its prompts, before it reads any."""

    def __init__(
        self, channel: JournalChannel, generate: Callable[..., Outputs], config: Any
    ) -> None:
        self.channel, self.generate_on_engine, self.config = channel, generate, config
        self._is_resumed = self._has_output = False
        self._prompts = self._prepared = 0
        self._prompt_tokens = self._new_tokens = self._adapter_version = 0
        self._replayed_tokens: dict[int, int] = {}  # In each part of the journal that it was sent.

    def generate(self, prompt: Any, params: Any, request_id: str, **options: Any) -> Outputs:
        """As `AsyncLLM.generate`."""
        is_streamed = params.output_kind == RequestOutputKind.DELTA
        if not is_streamed:
            params = copy.copy(params)
            params.output_kind = RequestOutputKind.DELTA
            params.stream_interval = _UNSTREAMED_INTERVAL
        if (adapter := options.get("lora_request")) is not None:
            self._adapter_version = version_in(adapter.lora_path)
        one = _Prompt(self, self._prompts, prompt, params, request_id, options)
        self._prompts += 1
        self._prompt_tokens += len(one.token_ids)
        outputs = self._outputs(one, is_streamed)
        return outputs if is_streamed else _joined(outputs)

    async def _outputs(self, prompt: "_Prompt", is_streamed: bool) -> Outputs:
        """The core fetches or computes the KV cache while this process replays."""
        try:
            for part in count():
                entries, is_prepare = await self.channel.received(part)
                self._is_resumed |= bool(entries) or is_prepare
                if entries and entries[0].adapter_version != self._adapter_version:
                    raise _OtherWeights("the answer began with another version of its adapter")
                if part not in self._replayed_tokens:
                    self._replayed_tokens[part] = sum(map(_count_tokens, entries))
                own = [one for one in entries if one.prompt == prompt.number]
                if is_streamed and own and not part:
                    # A batch's usage has its first output's count, and replays begin in any order.
                    own[0].cached_tokens = entries[0].cached_tokens
                prompt.add(entries := own)
                if not is_prepare:
                    break
                async with _in_background(prompt.fill_cache()) as filling:
                    async for output in prompt.replay(entries):
                        yield output
                    await filling
                await self._on_prepared(prompt)
            async with aclosing(prompt.new_outputs()) as outputs:
                if entries:
                    async with _in_background(anext(outputs, None)) as first:
                        async for output in prompt.replay(entries):
                            yield output
                        if (output := await first) is not None:
                            yield await self._record(prompt.number, output)
                async for output in outputs:
                    yield await self._record(prompt.number, output)
        except _OtherWeights:
            await self.channel.say_failed("adapter")
            raise
        except Exception as error:
            # Once an answer has begun, an API may word a fault as if the answer had ended.
            if self._has_output or self._is_resumed:
                is_busy = isinstance(error, GracefulHTTPError)
                await self.channel.say_failed("busy" if is_busy else "error")
            raise

    async def _on_prepared(self, prompt: "_Prompt") -> None:
        self._prepared += 1
        if self._prepared == self._prompts:
            await self.channel.say_ready(prompt.last_block() if self._prompts == 1 else None)

    async def _record(self, number: int, output: RequestOutput) -> RequestOutput:
        for sample in output.outputs:
            if sample.finish_reason in ("abort", "error"):
                # Another sample may go on, whose tokens in this output the journal would lack.
                has_tokens = any(one.token_ids for one in output.outputs)
                if self._has_output or self._is_resumed or has_tokens:
                    await self.channel.say_failed(sample.finish_reason)
                return output
        # The router keeps the request on its former engine until it has seen a new output.
        is_awaited, self._has_output = self._is_resumed and not self._has_output, True
        entry = _entry_of(number, output)
        self._new_tokens += _count_tokens(entry)
        entry.totals = self._prompt_tokens, sum(self._replayed_tokens.values(), self._new_tokens)
        entry.adapter_version = self._adapter_version
        await self.channel.record(entry, at_once=is_awaited)
        return output


class _Prompt:
    """One prompt of a request, and what the journal has of its samples."""

    def __init__(
        self,
        request: RequestJournal,
        number: int,
        prompt: Any,
        params: Any,
        request_id: str,
        options: Mapping[str, Any],
    ) -> None:
        self.number, self._request, self._config = number, request, request.config
        self._prompt, self._params, self._id, self._options = prompt, params, request_id, options
        self._samples = [_Sample() for _ in range(params.n)]
        self._last: Entry | None = None
        self._ends_in_journal = False
        self._text, ids, embeds = extract_prompt_components(self._config.model_config, prompt)
        self.token_ids = [0] * len(embeds) if ids is None else ids

    def add(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._last = entry
            for delta in entry.deltas:
                if delta.index >= len(self._samples):
                    raise UsageError("the journal has more samples than the request")
                self._samples[delta.index].token_ids += delta.token_ids
                self._samples[delta.index].is_finished |= delta.finish_reason is not None
        self._ends_in_journal = not self._unfinished()

    async def replay(self, entries: list[Entry]) -> Outputs:
        for entry in entries:
            await asyncio.sleep(0)  # The server's other streams go on meanwhile.
            yield RequestOutput(
                self._id,
                self._text,
                self.token_ids,
                _to_vllm(entry.prompt_logprobs),
                [_completion_of(delta) for delta in entry.deltas],
                finished=self._ends_in_journal and entry is self._last,
                num_cached_tokens=entry.cached_tokens,
                num_cache_creation_tokens=entry.cache_creation_tokens,
            )

    async def fill_cache(self) -> None:
        """Leave each sample's whole blocks in the prefix cache, be they fetched or computed."""
        if self._config.cache_config.enable_prefix_caching and (indexes := self._unfinished()):
            async for _ in merge_async_iterators(*map(self._fill_cache, indexes)):
                pass

    def last_block(self) -> LastBlock | None:
        """None unless a router can count its tokens by its entries."""
        if len(self._samples) > 1 or (self._params.stream_interval or 1) > 1:
            return None
        cache = self._config.cache_config
        return (
            LastBlock(self._spare_tokens(0), cache.block_size)
            if cache.enable_prefix_caching
            else None
        )

    def new_outputs(self) -> Outputs:
        if self._last is None:
            return self._generate(self._params, self._id)
        return self._continued(self._last)

    def _spare_tokens(self, index: int) -> int:
        """Those that no prefix cache keeps, less the last, which a request must run in any case."""
        tokens = len(self.token_ids) + len(self._samples[index].token_ids)
        return int((tokens - 1) % self._config.cache_config.block_size)

    def _fill_cache(self, index: int) -> Outputs:
        output = self._samples[index].token_ids
        output = output[: max(len(output) - self._spare_tokens(index), 0)]
        params = SamplingParams(temperature=0, max_tokens=len(output) + 1, detokenize=False)
        params.extra_args = self._params.extra_args
        return self._generate(self._with_output(params, output), f"{index}_{self._id}-prepare")

    async def _continued(self, last: Entry) -> Outputs:
        """Each sample is a request of its own, since each has other output and some have ended."""
        if not (indexes := self._unfinished()):
            return
        samples = merge_async_iterators(*map(self._continue, indexes))
        async with aclosing(samples):
            async for at, output in samples:
                output.request_id, output.outputs[0].index = self._id, indexes[at]
                self._samples[indexes[at]].is_finished = output.finished
                output.finished = not self._unfinished()
                output.num_cached_tokens = last.cached_tokens
                output.num_cache_creation_tokens = last.cache_creation_tokens
                yield output

    def _continue(self, index: int) -> Outputs:
        params, output = copy.deepcopy(self._params), self._samples[index].token_ids
        params.n = 1
        if params.seed is not None:
            params.seed += index  # As vLLM seeds its samples.
        if output:  # So the journal has its prompt's logprobs, and the cache may be read.
            params.prompt_logprobs, params.skip_reading_prefix_cache = None, False
        name = self._id if len(self._samples) == 1 else f"{index}_{self._id}"
        return self._generate(self._with_output(params, output), name)

    def _with_output(self, params: Any, output: list[int]) -> Any:
        if output:
            check_output(output, len(self.token_ids), params.max_tokens, self._config)
            extras = params.extra_args or {}
            transfer = (extras.get("kv_transfer_params") or {}) | {OUTPUT: CheckedOutput(output)}
            params.extra_args = extras | {"kv_transfer_params": transfer}
        return params

    def _generate(self, params: Any, request_id: str) -> Outputs:
        return self._request.generate_on_engine(self._prompt, params, request_id, **self._options)

    def _unfinished(self) -> list[int]:
        return [index for index, sample in enumerate(self._samples) if not sample.is_finished]


@asynccontextmanager
async def _in_background(work: Awaitable[T]) -> AsyncIterator[asyncio.Future[T]]:
    task = asyncio.ensure_future(work)
    try:
        yield task
    finally:
        task.cancel()
        # Starlette cancels again at each wait, and a generator that still runs cannot be closed.
        with anyio.CancelScope(shield=True):
            await asyncio.gather(task, return_exceptions=True)


async def _joined(outputs: Outputs) -> Outputs:
    """The one output that vLLM gives an unstreamed request."""
    whole = None
    async with aclosing(outputs):
        async for output in outputs:
            if whole is None:
                whole = output
                continue
            whole.add(output, aggregate=True)
            whole.metrics, whole.num_cached_tokens = output.metrics, output.num_cached_tokens
            whole.num_cache_creation_tokens = output.num_cache_creation_tokens
    if whole is not None:
        whole.outputs.sort(key=lambda sample: sample.index)
        yield whole


def _entry_of(number: int, output: RequestOutput) -> Entry:
    deltas = [
        Delta(
            one.index,
            one.text,
            list(one.token_ids),
            _from_vllm(one.logprobs),
            one.finish_reason,
            one.stop_reason,
        )
        for one in output.outputs
    ]
    counts = output.num_cached_tokens, output.num_cache_creation_tokens
    return Entry(number, deltas, *counts, _from_vllm(output.prompt_logprobs))


def _count_tokens(entry: Entry) -> int:
    return sum(len(delta.token_ids) for delta in entry.deltas)


def _completion_of(delta: Delta) -> CompletionOutput:
    return CompletionOutput(
        delta.index,
        delta.text,
        delta.token_ids,
        cumulative_logprob=None,  # No API reports it.
        logprobs=_to_vllm(delta.logprobs),
        finish_reason=delta.finish_reason,
        stop_reason=delta.stop_reason,
    )


def _from_vllm(positions: Any) -> Any:
    if positions is None:
        return None
    return [
        one and {id: (p.logprob, p.rank, p.decoded_token) for id, p in one.items()}
        for one in positions
    ]


def _to_vllm(positions: list[Logprobs] | list[Logprobs | None] | None) -> Any:
    if positions is None:
        return None
    return [one and {id: Logprob(*fields) for id, fields in one.items()} for one in positions]
