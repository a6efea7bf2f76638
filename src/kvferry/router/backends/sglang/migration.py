"""Moves a stream off a decode engine that drains, if its tokens alone decide how it goes on.

The router stops reading the source, and hands off the prompt and the answer so far to a new pair.
With the target's first token, the source's request is closed. Until then the source runs on, so
after any failure the router only has to read it again.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from aiohttp import web

from kvferry.router.api.body import Body
from kvferry.router.api.endpoints import Api
from kvferry.router.api.errors import ApiError, EngineBusy, RouterExhausted, UpstreamError
from kvferry.router.backends.sglang.request_ids import SglangReply
from kvferry.router.backends.sglang.resume import Continuable, Continuation
from kvferry.router.health.engine import Engine
from kvferry.router.request.state import AttemptFailed, RequestState, TryAgain
from kvferry.router.scheduling.scheduler import Plan
from kvferry.router.upstream.connections import Connection
from kvferry.router.upstream.reply import UpstreamReply
from kvferry.router.upstream.tap import Outlet, Tap

MAX_PAUSE_S = 10.0  # The longest that a client waits for a move.
BACK_OFF_S = 1.0  # After one has failed. It doubles each time.

_MAX_BACK_OFF_S = 60.0
_POLL_S = 0.1

# Its last argument is called when the target has answered, and before any of that is relayed.
RunPair = Callable[[Plan, Body, Callable[[], None]], Awaitable[web.StreamResponse]]

logger = logging.getLogger(__name__)


class StreamMigration:
    """Watches one decode request, and replaces it with one on another engine if it must move."""

    def __init__(
        self, request: RequestState, source: Engine, resumer: Continuable, run_pair: RunPair
    ) -> None:
        self._request, self._source, self._resumer = request, source, resumer
        self._run_pair = run_pair
        self._flows = asyncio.Event()  # While it is clear, the source's events are held back.
        self._flows.set()
        self._connection: Connection | None = None
        self._move: asyncio.Task[web.StreamResponse] | None = None
        self._is_relayed = self._has_moved = False

    def new_reply(self, connection: Connection, api: Api) -> UpstreamReply:
        self._connection = connection
        return _PausableReply(connection, api, self._flows)

    def on_relayed(self) -> None:
        """The client's stream comes from the source from now on."""
        self._is_relayed = True
        self._start_if_due()

    async def follow(self, answer: Awaitable[web.StreamResponse]) -> web.StreamResponse:
        """The result of `answer`, which runs on the source, or of what has taken its place."""
        self._source.watchers.add(self._start_if_due)
        try:
            try:
                async with asyncio.timeout(None) as self._on_source:
                    return await answer
            except (TimeoutError, AttemptFailed):
                if self._move is None or not self._has_moved:
                    raise
            return await self._move
        finally:
            self._source.watchers.discard(self._start_if_due)
            if self._move is not None:
                self._move.cancel()
                await asyncio.gather(self._move, return_exceptions=True)

    def _start_if_due(self) -> None:
        if self._move is None and self._is_relayed and self._source.moves_requests:
            self._move = asyncio.create_task(self._keep_trying())

    async def _keep_trying(self) -> web.StreamResponse:
        """Runs until the request has ended on another engine, or is cancelled."""
        fleet, pause_s = self._request.fleet, _POLL_S
        while True:
            while not self._can_move:
                await asyncio.sleep(_POLL_S)
            await fleet.move_slots.acquire()
            try:
                if self._can_move and (response := await self._try_move()) is not None:
                    return response
            except (AttemptFailed, TimeoutError, TryAgain, ApiError) as failure:
                if self._has_moved:
                    raise
                self._on_failure(failure)
                pause_s = max(pause_s, BACK_OFF_S)
            finally:
                if not self._has_moved:
                    self._flows.set()
                    self._request.end_attempt()  # It gives back the room that was not used.
                    fleet.move_slots.release()
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _MAX_BACK_OFF_S)

    @property
    def _can_move(self) -> bool:
        scheduler, query = self._request.fleet.scheduler, self._request.query
        return (
            self._source.moves_requests
            and self._resumer.may_continue
            and all(scheduler.candidates(query, role) for role in query.roles)
            and scheduler.full_role(query) is None
        )

    async def _try_move(self) -> web.StreamResponse | None:
        assert self._connection is not None
        self._flows.clear()
        self._connection.remove_tap()
        async with asyncio.timeout(MAX_PAUSE_S) as limit:
            if (found := await self._resumer.find_continuation()) is None:
                return None  # As when the last token ends inside a character.
            if (plan := await self._request.plan()) is None or plan.decode is self._source:
                return None
            self._request.spans.begin_move()
            return await self._run_pair(
                plan, found.body, lambda: self._take_over(found, plan, limit)
            )

    def _take_over(self, continuation: Continuation, plan: Plan, limit: asyncio.Timeout) -> None:
        relay = self._request.relay
        if limit.expired() or self._on_source.expired() or relay is None or relay.ended:
            raise TryAgain
        self._on_source.reschedule(0)
        limit.reschedule(None)
        self._has_moved = True
        continuation.begin()
        self._request.fleet.move_slots.release()
        self._request.on_moved(plan.decode)

    def _on_failure(self, failure: Exception) -> None:
        reason: object = f"no other engine had a token within {MAX_PAUSE_S:g} s"
        if isinstance(failure, AttemptFailed):
            reason, cause = f"{failure.engine} failed: {failure.cause}", failure.cause
            is_own = not isinstance(cause, EngineBusy | RouterExhausted)
            if isinstance(cause, UpstreamError) and is_own:
                failure.engine.count_failure(str(cause))
        elif not isinstance(failure, TimeoutError):
            reason = "no other engine could be asked"
        logger.warning("a request stays on %s, as %s", self._source, reason)
        self._request.on_move_failed(failure)


class _PausableReply(SglangReply):
    def __init__(self, connection: Connection, api: Api, flows: asyncio.Event) -> None:
        super().__init__(connection, api)
        self._flows = flows

    async def _read_whole_events(self) -> bytes:
        events = await super()._read_whole_events()
        while not self._flows.is_set():
            await self._flows.wait()
        return events

    def _new_tap(self, outlet: Outlet, marks: tuple[bytes, ...]) -> Tap | None:
        return super()._new_tap(outlet, marks) if self._flows.is_set() else None
