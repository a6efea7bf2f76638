"""The prefill half of the scheduler's hooks: offers for requests with `do_remote_decode`."""

import logging
import re
import time
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.request import RequestStatus

from kvferry.engines.vllm.compat import loads_nothing
from kvferry.engines.vllm.patches import truncate_prompt
from kvferry.engines.vllm.scheduler.context import Blocks, HandoffCoverage, SchedulerContext
from kvferry.engines.vllm.scheduler.requests import inputs_of, transfer_params
from kvferry.protocol.coordinator import (
    BindingInputs,
    FillOffer,
    HandoffResult,
    OpenOffer,
    StreamBlocks,
)
from kvferry.protocol.ids import is_id, new_id
from kvferry.protocol.stalls import StallBreaker

_SAMPLE_PREFIX = re.compile(r"\A\d+_")  # what vLLM puts before the id for each of `n` samples
_BATCH_PROMPT = re.compile(r"(cmpl-.*?)-(\d{1,6})(?:-[0-9a-f]{8})?", re.DOTALL)  # and its index
_COMPLETE = (
    RequestStatus.FINISHED_STOPPED,
    RequestStatus.FINISHED_LENGTH_CAPPED,
    RequestStatus.FINISHED_REPETITION,
)

logger = logging.getLogger(__name__)


@dataclass
class _PendingOffer:
    """The offer of an unfinished request. Its inputs are from before its prompt was truncated."""

    inputs: BindingInputs
    tokens: int
    handoff: str
    was_scheduled: bool = False


class OfferScheduler:
    """The offers of one engine, from a request's arrival until its blocks are released."""

    def __init__(self, context: SchedulerContext) -> None:
        self._context = context
        self._pending: dict[Any, _PendingOffer] = {}
        self._streams = _BlockStreams(
            context.coverage, context.config.speculative_config is not None
        )
        self._groups = _RequestGroups()
        self._stalls: StallBreaker[Any] = StallBreaker(
            context.coordinator, context.settings.lease_s
        )
        self._held_blocks = 0

    def on_new_request(self, request: Any) -> None:
        if self._context.senders and self._is_wanted(request):
            offer = self._pending[request] = _PendingOffer(
                self._inputs(request), self._tokens(request), self._handoff_of(request)
            )
            self._stalls.on_arrived(offer.handoff)
            if offer.tokens and self._truncates_prompt:
                truncate_prompt(request, offer.tokens)

    def on_scheduled(self, request: Any, allocated: Any) -> None:
        offer, streams = self._pending.get(request), bool(transfer_params(request).get("overlap"))
        if offer is None or (offer.was_scheduled and not streams):
            return
        self._withdraw(request)  # of a request that was preempted in this very step
        offer.was_scheduled = True
        if offer.tokens:
            task = OpenOffer(offer.handoff, offer.inputs, self._owner(request))
            self._context.coordinator.open_offer(request, task)
            if streams:
                self._streams.begin(request, allocated, offer.tokens)

    def on_step(self, lacking_blocks: int, is_idle: bool) -> None:
        self._stalls.on_step(lacking_blocks, is_idle, time.monotonic())

    def streams(self, step: Any) -> list[StreamBlocks]:
        """A preempted request's blocks may be reused in this step, which its Stop precedes."""
        for request in self._streams.requests if step.preempted_req_ids else ():
            if request.status == RequestStatus.PREEMPTED:
                self._withdraw(request)
        return self._streams.advance(step, self._context.coordinator.unfilled_offers())

    def on_engine_fault(self) -> None:
        for request in self._streams.requests:
            self._withdraw(request)

    def on_finished(
        self, request: Any, blocks: list[list[int]]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Return whether the blocks are held, and the params for the decode request."""
        self._streams.end(request)
        if (offer := self._pending.pop(request, None)) is None:
            return False, None
        held, params = self._complete(request, offer, blocks)
        self._stalls.on_finished(offer.handoff, has_failed=request.status not in _COMPLETE)
        if not held:
            self._groups.leave(request)
        return held, params

    def _complete(
        self, request: Any, offer: _PendingOffer, blocks: list[list[int]]
    ) -> tuple[bool, dict[str, Any] | None]:
        context = self._context
        if not (offer.was_scheduled and self._is_complete(request, offer.tokens)):
            context.coordinator.stop_offer(request)
            return False, None
        task = self._fill(blocks, offer.tokens)
        if held := context.coordinator.fill_offer(request, task):
            self._count_held(task, 1)
            count = sum(map(len, task.blocks))
            self._stalls.on_held(request, offer.handoff, count, time.monotonic())
        # Even with nothing to offer there is a ticket: a batch's other prompts depend on it.
        return held, self._params(request, context.sign_ticket(offer.handoff))

    def on_ended(self, ended: HandoffResult[Any]) -> bool:
        """True if the request's blocks were held, and may now be freed."""
        self._context.stats.count_offer("offers", ended.verdict)
        if isinstance(ended.blocks, FillOffer):
            self._count_held(ended.blocks, -1)
            self._groups.leave(ended.request)
            self._stalls.on_freed(ended.request)
        return ended.blocks is not None

    def _handoff_of(self, request: Any) -> str:
        given = transfer_params(request).get("handoff")
        if given is not None and not is_id(given):
            logger.warning("request %r: ignoring a malformed handoff id", request.request_id)
        return given if is_id(given) else self._groups.join(request)

    def _withdraw(self, request: Any) -> None:
        self._streams.end(request)
        self._context.coordinator.stop_offer(request)

    def _is_complete(self, request: Any, tokens: int) -> bool:
        beyond = request.num_computed_tokens - tokens
        went_too_far = beyond > 0 and tokens > 0 and self._truncates_prompt
        return request.status in _COMPLETE and beyond >= 0 and not went_too_far

    def _count_held(self, task: FillOffer, sign: int) -> None:
        self._held_blocks += sign * sum(map(len, task.blocks))
        self._context.stats.set_held_blocks(self._held_blocks)

    # What is offered. A capture engine differs in these.

    @property
    def _truncates_prompt(self) -> bool:
        return self._context.coverage.must_truncate_prompt

    def _is_wanted(self, request: Any) -> bool:
        return bool(transfer_params(request).get("do_remote_decode"))

    def _inputs(self, request: Any) -> BindingInputs:
        return inputs_of(request, self._context.config)

    def _owner(self, request: Any) -> str | None:
        return None

    def _tokens(self, request: Any) -> int:
        # A truncated prompt would lack its last logprobs, and decode loads nothing for it anyway.
        if self._truncates_prompt and loads_nothing(request):
            return 0
        return self._context.coverage.tokens(request)

    def _fill(self, blocks: list[list[int]], tokens: int) -> FillOffer:
        live, skip = self._context.coverage.offered(blocks, tokens)
        return FillOffer(live, tokens, skip)

    def _params(self, request: Any, ticket: str) -> dict[str, Any]:
        return {"do_remote_prefill": True, "do_remote_decode": False, "ticket": ticket}


@dataclass
class _StreamState:
    tokens: int
    ids: Blocks
    streamed: list[int]
    has_run: bool = False  # The ids that it began with include those of its first step.


class _BlockStreams:
    """Tracks which blocks each step finishes, for offers that are pulled during their prefill."""

    def __init__(self, coverage: HandoffCoverage, has_draft: bool) -> None:
        self._coverage, self._has_draft = coverage, has_draft
        self._requests: dict[Any, _StreamState] = {}

    @property
    def requests(self) -> list[Any]:
        return list(self._requests)

    def begin(self, request: Any, allocated: Any, tokens: int) -> None:
        ids = [list(group) for group in allocated.get_block_ids()]
        self._requests[request] = _StreamState(tokens, ids, [0] * len(ids))

    def end(self, request: Any) -> None:
        self._requests.pop(request, None)

    def advance(self, step: Any, jobs: dict[Any, int]) -> list[StreamBlocks]:
        if not self._requests:
            return []
        cached = step.scheduled_cached_reqs
        added = dict(zip(cached.req_ids, cached.new_block_ids, strict=True))
        streams = []
        for request, state in self._requests.items():
            name = request.request_id
            if name not in step.num_scheduled_tokens or request not in jobs:
                continue
            if state.has_run and added.get(name):
                for ids, more in zip(state.ids, added[name], strict=True):
                    ids += more
            state.has_run = True
            computed = request.num_computed_tokens + step.num_scheduled_tokens[name]
            if stream := self._stream(jobs[request], state, computed):
                streams.append(stream)
        return streams

    def _stream(self, job: int, state: _StreamState, computed: int) -> StreamBlocks | None:
        if self._has_draft:  # It writes ahead of the last tokens, and writes those again.
            computed = min(max(computed - self._coverage.held_back, 0), state.tokens)
        finished = self._coverage.finished_blocks(state.ids, computed, state.tokens)
        first, state.streamed = state.streamed, list(map(len, finished))
        fresh = [ids[at:] for ids, at in zip(finished, first, strict=True)]
        return StreamBlocks(job, first, fresh) if any(fresh) else None


@dataclass
class _Group:
    handoff: str = field(default_factory=new_id)
    places: set[tuple[str, str]] = field(default_factory=set)  # of a sample and a prompt
    keys: set[str] = field(default_factory=set)
    size: int = 0


class _RequestGroups:
    """Gives the prompts and samples of one API request one random handoff id, where no router has.

    The reply carries one ticket only, and the other offers would wait for their lease. A request id
    merely groups here: whatever shares a handoff by mistake differs in its binding.
    """

    def __init__(self) -> None:
        self._by_key: dict[str, _Group] = {}
        self._by_request: dict[Any, _Group] = {}

    def __len__(self) -> int:
        return len(self._by_key) + len(self._by_request)

    def join(self, request: Any) -> str:
        """Returns the request's handoff id."""
        sample = found[0] if (found := _SAMPLE_PREFIX.match(request.request_id)) else ""
        parent = request.request_id.removeprefix(sample)
        batch, prompt = found.groups() if (found := _BATCH_PROMPT.fullmatch(parent)) else ("", "")
        if not (sample or batch):
            return new_id()
        group = self._by_key.get(parent) or self._by_key.get(batch)
        if group is None or (sample, prompt) in group.places:  # Clients may repeat an id.
            group = _Group()
        group.places.add((sample, prompt))
        group.keys |= (keys := {parent, batch or parent})
        group.size += 1
        self._by_key |= dict.fromkeys(keys, group)
        self._by_request[request] = group
        return group.handoff

    def leave(self, request: Any) -> None:
        if (group := self._by_request.pop(request, None)) is not None:
            group.size -= 1
            for key in () if group.size else group.keys:
                if self._by_key.get(key) is group:
                    del self._by_key[key]
