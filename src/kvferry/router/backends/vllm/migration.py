"""Live migration: moves a running request off an engine that drains, stops or changes its role.

1. The target gets the request and its journal so far. It replays the entries and fetches their KV
   cache, while the source goes on decoding for the client.
2. When the target is ready, the router stops reading the source, and sends the remaining entries.
3. With its first new output the target takes over, and the source's request is closed.

Until then the source runs on, so after any failure the router only has to read it again.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from aiohttp import web

from kvferry.protocol.journal import LastBlock
from kvferry.router.api.errors import EngineBusy, RouterExhausted, UpstreamError
from kvferry.router.health.engine import Engine
from kvferry.router.request.journal.reply import JournaledRequest
from kvferry.router.request.state import AttemptFailed, RequestState
from kvferry.router.scheduling.scheduler import Query

# Each of these is counted beyond the time that the target expects for any prefill at that step.
PREPARE_S = 60.0  # The longest that a target may take to get ready, for which it holds a move slot.
CUTOVER_S = 5.0  # The longest that a client then waits. With no prefix cache, the prefill is here.
BACK_OFF_S = 1.0  # After every engine has failed to take the request. It doubles each time.

_MAX_BACK_OFF_S = 60.0
_POLL_S = 0.1  # For a target with room.
# So many tokens are quick to compute, and to wait for. Only large blocks, as on a CPU, have more.
_FEW_TOKENS = 64
_BLOCK_POLL_S, _STALLED_S = 0.02, 0.5

RunOnTarget = Callable[[Engine, "Migration"], Awaitable[web.StreamResponse]]

logger = logging.getLogger(__name__)


class Migration:
    """Watches one decode request, and replaces it with one on another engine if it must move."""

    def __init__(
        self, request: RequestState, source: Engine, running: JournaledRequest, run: RunOnTarget
    ) -> None:
        self.source = source
        self._request, self._running, self._run_on_target = request, running, run
        self._was_decode = source.role == "decode"
        self._move: asyncio.Task[web.StreamResponse] | None = None
        self._has_moved = False

    async def follow(self, answer: Awaitable[web.StreamResponse]) -> web.StreamResponse:
        """The result of `answer`, which runs on the source, or of what has taken its place."""
        self.source.watchers.add(self._on_source_changed)
        self._on_source_changed()
        try:
            try:
                async with asyncio.timeout(None) as self._on_source:
                    return await answer
            except (TimeoutError, AttemptFailed):
                if not self._has_moved:
                    raise
            assert self._move is not None
            return await self._move
        finally:
            self.source.watchers.discard(self._on_source_changed)
            if self._move is not None:
                self._move.cancel()

    def start_if_due(self) -> None:
        """Called for each output, but for those that a tap takes while no move is due."""
        if self._move is None and self._is_due:
            self._move = asyncio.create_task(self._keep_trying())

    async def on_target_ready(self, last: LastBlock | None) -> bool:
        if last is not None:
            await self._let_block_fill(last)
        if not self._can_move:
            return False
        self._running.pause()
        self._allow(CUTOVER_S, with_prefill=not self._target.caches)
        return True

    def on_taken_over(self) -> None:
        self._has_moved = True
        self._on_target.reschedule(None)
        self._on_source.reschedule(0)
        self._request.fleet.move_slots.release()
        self._request.on_moved(self._target)

    def _on_source_changed(self) -> None:
        if self._is_leaving and not self._running.is_followed:
            self._running.follow_closely()

    async def _let_block_fill(self, last: LastBlock) -> None:
        """The client waits while the target computes the last block, but a full one is fetched."""
        journal, outputs, grew_s = self._running.journal, 0, 0.0
        now_s = asyncio.get_running_loop().time
        while not self.source.health.is_stopping:
            tokens = (last.tokens + journal.outputs - self._sent_outputs) % last.block_size
            if journal.outputs > outputs:
                outputs, grew_s = journal.outputs, now_s()
            is_nearly_full = last.block_size - tokens <= _FEW_TOKENS < tokens
            if not is_nearly_full or now_s() > grew_s + _STALLED_S:
                return
            await asyncio.sleep(_BLOCK_POLL_S)

    @property
    def _can_move(self) -> bool:
        return not self._running.has_ended and self._running.journal.can_resume()

    @property
    def _is_due(self) -> bool:
        return self._is_leaving and self._can_move

    @property
    def _is_leaving(self) -> bool:
        source = self.source
        has_changed_role = self._was_decode and source.role != "decode"
        return source.moves_requests or source.health.is_stopping or has_changed_role

    async def _keep_trying(self) -> web.StreamResponse:
        """Runs until the request has ended on another engine, or is cancelled."""
        failed: set[Engine] = set()
        back_off_s = BACK_OFF_S
        while True:
            await self._request.fleet.move_slots.acquire()
            try:
                await self._request.fleet.find_holders(self._request.query)
                if target := self._pick_target(failed):
                    return await self._move_to(target)
            except (AttemptFailed, TimeoutError) as failure:
                if self._has_moved:
                    raise
                failed.add(self._target)
                self._on_failure(failure)
                continue
            finally:
                if not self._has_moved:
                    self._running.flows.set()
                    self._request.fleet.move_slots.release()
            await asyncio.sleep(back_off_s if failed else _POLL_S)
            if failed:
                failed.clear()
                back_off_s = min(2 * back_off_s, _MAX_BACK_OFF_S)

    def _pick_target(self, failed: set[Engine]) -> Engine | None:
        if not self._is_due:
            return None
        request, query = self._request, self._request.query
        tokens = query.tokens + self._running.journal.outputs
        ready = request.fleet.scheduler.ready(query)
        unsuited = {self.source, *failed, *query.unsuited}
        unsuited.update(one for one in ready if not one.info.keeps_journals)
        self._query: Query = replace(query, tokens=tokens, unsuited=unsuited, avoided={}, busy={})
        return request.plan_move(self._query, self.source)

    async def _move_to(self, target: Engine) -> web.StreamResponse:
        self._sent_outputs = self._running.journal.outputs
        self._target = target
        self._request.spans.begin_move()
        async with asyncio.timeout(None) as self._on_target:
            self._allow(PREPARE_S, with_prefill=True)
            return await self._run_on_target(target, self)

    def _allow(self, limit_s: float, with_prefill: bool) -> None:
        """Set the time that the target has for its next step."""
        if with_prefill and (report := self._target.load.occupancy) is not None:
            limit_s += 2 * self._query.tokens / (report.prefill_tokens_per_s or 1)
        self._limit_s = limit_s
        self._on_target.reschedule(asyncio.get_running_loop().time() + limit_s)

    def _on_failure(self, failure: AttemptFailed | TimeoutError) -> None:
        cause = failure.cause if isinstance(failure, AttemptFailed) else None
        if isinstance(cause, EngineBusy):
            self._target.load.on_busy(cause, self._query.seqs, time.monotonic())
        elif isinstance(cause, UpstreamError) and not isinstance(cause, RouterExhausted):
            self._target.count_failure(str(cause))
        reason = cause or f"it had no new output within {self._limit_s:.0f} s"
        logger.warning(
            "a request stays on %s, as %s could not take it: %s", self.source, self._target, reason
        )
        self._request.on_move_failed(failure)
