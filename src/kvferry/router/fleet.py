"""What all requests share, and the background tasks that keep it up to date."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager

from aiohttp import web

from kvferry.errors import TransferError
from kvferry.protocol import journal, responses
from kvferry.protocol.messages import KeyChanges
from kvferry.router.api.body import Payload
from kvferry.router.api.endpoints import Api
from kvferry.router.api.errors import (
    EngineUnreachable,
    RouterExhausted,
    UpstreamError,
    is_exhaustion,
)
from kvferry.router.health.caches import PrefixCache
from kvferry.router.health.core import CoreNews
from kvferry.router.health.engine import Engine
from kvferry.router.health.monitor import EngineMonitor, Prober
from kvferry.router.health.probing import ProbeSchedule, Probing
from kvferry.router.health.ranks import Rank
from kvferry.router.scheduling.admission import AdmissionQueue
from kvferry.router.scheduling.pool import Pool
from kvferry.router.scheduling.registry import find_policy
from kvferry.router.scheduling.scheduler import Plan, Query, Scheduler
from kvferry.router.settings import Settings
from kvferry.router.telemetry.metrics import Telemetry
from kvferry.router.upstream.connections import Connection, Connections
from kvferry.router.upstream.probe import ProbeClient
from kvferry.router.upstream.reply import UpstreamReply, UpstreamRequest
from kvferry.transfer.secret import Secret

# A means of discovery. It keeps the pool informed until it is cancelled.
Source = Callable[[Pool], Awaitable[None]]

# These describe the client's own connection or the body as it came, or are not for an engine.
_NOT_FORWARDED = frozenset(
    (
        *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"),
        *("host", "content-length", "content-type", "content-encoding", "accept-encoding"),
        *("cookie", "proxy-authorization", "x-api-key", journal.HEADER),
        *(responses.PROOF_HEADER, responses.LENT_HEADER),
    )
)

MAX_MOVES = 16  # At once. A replay competes with the running streams of its target's API server.

_QUEUE_POLL_S = 0.05  # For deadlines, and for room that only an engine's report shows.

logger = logging.getLogger(__name__)


class Fleet:
    """The engines of one router, with their scheduler, connections, monitors and telemetry."""

    def __init__(
        self, pool: Pool, cancel: Callable[[str], None], settings: Settings, probing: Probing
    ) -> None:
        self.pool, self.cancel, self.settings, self.probing = pool, cancel, settings, probing
        self.scheduler = Scheduler(
            pool,
            find_policy(settings.policy),
            time.monotonic,
            settings.min_handoff_tokens,
            settings.overlap_tokens,
            settings.fetch,
            settings.local_prefill,
        )
        self.admission = AdmissionQueue(
            self.scheduler, settings.max_queued, settings.queue_timeout_s
        )
        self.telemetry = Telemetry(pool, self.admission)
        self.move_slots = asyncio.Semaphore(MAX_MOVES)
        self.monitors: dict[Engine, EngineMonitor] = {}
        self.secret = Secret(settings.secret, settings.loopback_only) if settings.secret else None
        key = settings.engine_key
        self._credentials = {} if key is None else {"authorization": f"Bearer {key}"}
        self._connections = Connections()
        self.on_avoided: Callable[[Engine, Engine], None] = lambda *_: None  # A pair, from now on.
        self._news = CoreNews(self._on_unreached, self._on_keys, self._on_sent_keys)
        self._queue_timer: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def upstream_request(self, http: web.Request, api: Api, content_type: str) -> UpstreamRequest:
        """Forwards the client's headers, trace headers among them."""
        # Of two with one name, an engine would read the first.
        given = [(name.lower(), value) for name, value in http.headers.items()][::-1]
        headers = {name: value for name, value in given if name not in _NOT_FORWARDED}
        headers.update(self._credentials, **{"content-type": content_type})
        return UpstreamRequest(http.method, http.rel_url.raw_path_qs, headers, api)

    @asynccontextmanager
    async def send(
        self, engine: Engine, request: UpstreamRequest, body: Payload, cost: float
    ) -> AsyncIterator[UpstreamReply]:
        """Leaving the block early closes the connection, so that the engine drops the request."""
        try:
            async with engine.load.track(cost):
                connection = await self._connect(engine)
                try:
                    await connection.ask(
                        request.method, request.path, request.headers, body, request.is_open
                    )
                    engine.load.replies += 1
                    reply = (request.new_reply or UpstreamReply)(connection, request.api)
                    await reply.read_head()
                    if not reply.refused:
                        engine.load.error_replies = 0
                    yield reply
                finally:
                    self._connections.give_back(connection)
        except TimeoutError:
            raise UpstreamError("the router gave up waiting for it") from None

    async def plan_at_once(self, query: Query, reserve: Callable[[Plan], None]) -> Plan | None:
        """For a request that does not queue. `reserve` is called before any other is planned."""
        if plan := self.scheduler.plan(query):
            reserve(plan)
        return plan

    async def find_holders(self, query: Query) -> None:
        """Bring `query.holders` up to date."""
        self.scheduler.find_holders(query)

    def probe_client(self, engine: Engine) -> ProbeClient:
        return ProbeClient(engine.url, self._connections, self._credentials, self.probing.timeout_s)

    def abandon(self, engine: Engine, handoff: str) -> None:
        """Cancel an offer for which the router has no ticket. It does not block."""
        if (monitor := self.monitors.get(engine)) is not None:
            monitor.abandoned.add(handoff)

    def advance_queue(self) -> None:
        """Admit the requests for which there is room now."""
        self.admission.advance()
        self.watch_queue()

    def watch_queue(self) -> None:
        if self.admission.waiters and self._queue_timer is None:
            self._queue_timer = asyncio.get_running_loop().call_later(_QUEUE_POLL_S, self._on_timer)

    def avoid_pair(self, sender: Engine, receiver: Engine) -> None:
        if sender.state == "ready" and self.scheduler.links.add(sender, receiver, time.monotonic()):
            text = f"cannot reach the KV cache of {sender.url}, so that pair is avoided for now"
            self.telemetry.on_fault(receiver, text)
            self.on_avoided(sender, receiver)

    @asynccontextmanager
    async def running(
        self, sources: Sequence[Source], probers: Sequence[Prober]
    ) -> AsyncIterator[None]:
        self._watch(probers)
        for source in sources:
            self.start(self._discover(source))
        try:
            yield
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            self._connections.close()

    def start(self, work: Coroutine[None, None, None]) -> None:
        """Run a background task until the router stops."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._on_done)

    def _watch(self, probers: Sequence[Prober]) -> None:
        self.start(self.telemetry.keep_history())
        self.pool.on_added = lambda engine: self.start(self._monitor(engine, probers))
        for engine in self.pool.engines:
            self.pool.on_added(engine)

    async def _connect(self, engine: Engine) -> Connection:
        try:
            return await self._connections.take(engine.url)
        except OSError as error:
            if is_exhaustion(error):
                raise RouterExhausted(f"the router cannot connect: {error}") from None
            engine.mark_down(str(error) or type(error).__name__)
            raise EngineUnreachable("it cannot be reached") from None

    async def _monitor(self, engine: Engine, probers: Sequence[Prober]) -> None:
        probing, engine.on_fault = self.probing, self.telemetry.on_fault
        client = self.probe_client(engine)
        schedule = ProbeSchedule(probing, self.pool.engines, self.admission.waiters)
        hooks = self.secret, self.cancel, self.telemetry.on_scrape, self._news
        # Again if a monitor fails, or if discovery lists the engine while its monitor is ending.
        while engine.listed or engine.outstanding:
            self.monitors[engine] = EngineMonitor(engine, client, schedule, probers, *hooks)
            try:
                await self.monitors[engine].run()
            except Exception:
                logger.exception("the monitor of %s failed, and is started again", engine)
                engine.mark_down("the router failed to monitor it")
                await asyncio.sleep(probing.ready_interval_s)
            finally:
                del self.monitors[engine]
        self.pool.remove(engine)

    def _on_keys(self, cache: PrefixCache, changes: KeyChanges) -> None:
        self.scheduler.reuse.on_report(cache, changes, len(self.pool.engines))

    def _on_sent_keys(self, rank: Rank, changes: KeyChanges) -> None:
        self.scheduler.ranks.on_report(rank, changes, len(self.pool.engines))

    def _on_unreached(self, receiver: Engine, ticket: str) -> None:
        """An engine could not pull an offer, and so could not release it either."""
        assert self.secret is not None
        try:
            senders = set(self.secret.signer.verify(ticket).senders)
        except TransferError:
            return
        self.cancel(ticket)
        for sender, monitor in self.monitors.items():
            statuses = (core.status for core in monitor.cores if core.status)
            if any(senders & set(one.senders) for one in statuses):
                self.avoid_pair(sender, receiver)

    def _on_timer(self) -> None:
        self._queue_timer = None
        self.advance_queue()

    async def _discover(self, source: Source) -> None:
        await source(self.pool)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            logger.error("a background task of the router failed", exc_info=error)
