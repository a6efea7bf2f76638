"""The receiver's half of a fetch: asks the engine that a router has named for a request's prefix.

It asks when vLLM first looks the request up, so it knows what this engine lacks. The request waits
for the answer without blocks. If there is an offer, the rest is an ordinary pull.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from kvferry.engines.vllm.compat import loads_nothing
from kvferry.engines.vllm.scheduler.context import SchedulerContext
from kvferry.engines.vllm.scheduler.prefix_cache import PrefixCache, is_shareable
from kvferry.engines.vllm.scheduler.prefix_server import MAX_WAIT_S
from kvferry.engines.vllm.scheduler.pulls import PullScheduler
from kvferry.engines.vllm.scheduler.requests import transfer_params
from kvferry.errors import Failure, TransferError
from kvferry.protocol.coordinator import BindingInputs
from kvferry.protocol.messages import FindPrefix, PrefixFound
from kvferry.protocol.prefix_keys import read_hints
from kvferry.protocol.prefixes import CHUNK_TOKENS, names_of
from kvferry.protocol.tickets import Endpoint
from kvferry.transfer.prefix_finder import PrefixFinder

MISS = "miss"

_MIN_WAIT_S = 1.0  # The holder needs two or three steps.
_GRACE_S = 1.0  # for the answer of a holder that has waited as long as it may


class _OpenLookup(NamedTuple):
    holder: Endpoint
    answer: Future[PrefixFound]
    start: int  # the tokens before the first of `digests`
    digests: list[bytes]
    deadline_s: float


class FetchScheduler:
    """The lookups of one engine's requests. Each request asks at most once."""

    def __init__(
        self,
        context: SchedulerContext,
        cache: PrefixCache,
        pulls: PullScheduler,
        own_address: Endpoint | None,
        on_answer: Callable[[], None],
    ) -> None:
        """Any thread may call `on_answer`."""
        self._wake = on_answer
        self._context, self._cache, self._pulls = context, cache, pulls
        self._own_epoch = own_address and own_address.epoch
        self._finder = PrefixFinder(context.secret)
        self._holders: dict[Any, Endpoint] = {}  # of requests that have yet to ask
        self._lookups: dict[Any, _OpenLookup] = {}

    def __len__(self) -> int:
        return len(self._holders) + len(self._lookups)

    def close(self) -> None:
        self._finder.close()

    def on_new_request(self, request: Any) -> None:
        params = transfer_params(request)
        if (source := read_hints(params).source) is None or params.get("do_remote_prefill"):
            return
        try:
            holder = self._context.secret.signer.verify(source).senders[0]
        except TransferError as error:
            self._pulls.count_failure(request, error.code.value, error.detail, is_fetch=True)
            return
        can_load = is_shareable(request) and not loads_nothing(request)
        if can_load and holder.epoch != self._own_epoch and not self._pulls.quarantine.is_full:
            self._holders[request] = holder

    def is_waiting(self, request: Any, local_tokens: int, prefill_tokens_per_s: int) -> bool:
        """Whether the request must wait for its answer. With an offer, its pull is reserved."""
        if (holder := self._holders.pop(request, None)) is not None:
            self._ask(request, holder, local_tokens, prefill_tokens_per_s)
        if (lookup := self._lookups.get(request)) is None:
            return False
        if not lookup.answer.done() and time.monotonic() < lookup.deadline_s:
            return True
        del self._lookups[request]
        try:
            self._on_answer(request, lookup)
        except TransferError as error:
            self._finder.abandon(lookup.answer)
            self._pulls.count_failure(request, error.code.value, error.detail, is_fetch=True)
        return False

    def awaits_answer(self, request: Any) -> bool:
        return request in self._lookups and not self._lookups[request].answer.done()

    def on_finished(self, request: Any) -> None:
        self._holders.pop(request, None)
        if (lookup := self._lookups.pop(request, None)) is not None:
            self._finder.abandon(lookup.answer)

    def _ask(self, request: Any, holder: Endpoint, local_tokens: int, tokens_per_s: int) -> None:
        start = local_tokens - local_tokens % CHUNK_TOKENS
        stop, is_resumed = self._context.coverage.tokens(request), request.num_output_tokens > 0
        stop += request.num_output_tokens if stop else 0
        # A client waits for a resumed request, and less than a block is quicker to compute.
        if stop - start < (self._cache.prefix_tokens if is_resumed else CHUNK_TOKENS):
            return
        digests = self._cache.digests(request, start, stop)
        # No longer than it would take to compute them.
        wait_s = min(max((stop - start) / (tokens_per_s or 1), _MIN_WAIT_S), MAX_WAIT_S)
        question = FindPrefix(names_of(digests), local_tokens, round(1000 * wait_s), is_resumed)
        answer, deadline_s = self._finder.find(holder, question), time.monotonic() + wait_s
        self._lookups[request] = _OpenLookup(holder, answer, start, digests, deadline_s + _GRACE_S)
        answer.add_done_callback(lambda _: self._wake())

    def _on_answer(self, request: Any, lookup: _OpenLookup) -> None:
        if not lookup.answer.done():
            self._finder.avoid(lookup.holder)
            raise TransferError(Failure.TIMEOUT, f"{lookup.holder} did not answer")
        if not (found := lookup.answer.result()).ticket:
            self._context.stats.count("fetches", Failure.BUSY.value if found.is_busy else MISS)
            return
        chunks, rest = divmod(found.tokens - lookup.start, CHUNK_TOKENS)
        if rest or not 0 < chunks <= len(lookup.digests):
            raise TransferError(Failure.PROTOCOL, f"nobody asked for {found.tokens} tokens")
        adapter = request.lora_request and request.lora_request.lora_int_id
        inputs = BindingInputs(lookup.digests[chunks - 1], adapter, is_prefix=True)
        self._pulls.reserve_fetch(request, found.ticket, inputs, found.tokens)
