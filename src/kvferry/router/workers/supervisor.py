"""Starts, watches and stops the workers, and gives each new connection to one of them.

SO_REUSEPORT would spread connections by a hash, which is uneven for the few that a gateway keeps.
It would also let a second router share the port unnoticed.
"""

import asyncio
import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

from kvferry.errors import ConfigError
from kvferry.router import limits, server
from kvferry.router.app import Router
from kvferry.router.health.engine import Engine
from kvferry.router.workers import messages
from kvferry.router.workers.channel import encode
from kvferry.router.workers.mirror import Publisher
from kvferry.router.workers.session import Session
from kvferry.utils.memfd import memfd_create

MAX_WORKERS = 64
MAX_DEATHS = 5  # Of one worker and those that replace it, within the window.
DEATH_WINDOW_S = 60.0
# Silence is counted in the main process's ticks, so that a pause of the whole host kills nobody.
SILENT_S = 30.0
_SLOW_S = 2.0  # A worker that is silent for so long gets no connection, and nobody waits for it.
_STOP_S = 5.0

logger = logging.getLogger(__name__)


class WorkersFailed(ConfigError):
    """A worker cannot be started or kept running."""


@asynccontextmanager
async def serving(
    router: Router,
    listener: socket.socket,
    count: int,
    stop: Callable[[], object],
    grace_s: float = server.STOP_GRACE_S,
    tls: tuple[Path, Path | None] | None = None,
) -> AsyncIterator[None]:
    """As `server.serving`, on `count` workers. One needs no process of its own.

    `tls` is a certificate and its key. If a worker cannot be kept running, `stop` is called, and
    the block's end raises WorkersFailed.
    """
    context = tls and server.load_tls(*tls)  # Bad files are reported before any worker starts.
    if count == 1:
        async with server.serving(router, listener, grace_s, context):
            yield
        return
    limits.raise_file_limit()
    async with router.running():
        supervisor = Supervisor(router, stop, tls)
        try:
            await supervisor.start(count)
            async with server.accepting(router, listener, supervisor, grace_s):
                yield
        finally:
            await supervisor.stop()
    supervisor.check()


def _spawn(setup: int, descriptors: list[int]) -> subprocess.Popen[bytes]:
    # The worker inherits the mask. A signal to the whole service is for this process, which drains.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "kvferry.router.workers", *map(str, descriptors)],
            stdin=setup,
            pass_fds=descriptors,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _Worker:
    """One worker's process, and the connections that it has been given."""

    session: Session

    def __init__(self, number: int, setup: int, budget: int) -> None:
        self.number, self.is_ready, self.silent_s = number, False, 0.0
        self.given = self.closed = self.flushed = self.last_given = 0
        self.unsent: deque[socket.socket] = deque()
        self._loop = asyncio.get_running_loop()
        with ExitStack() as theirs, ExitStack() as ours:
            descriptors, ends = [], []
            for _ in range(2):
                near, far = socket.socketpair()
                ends.append(ours.enter_context(near))
                descriptors.append(theirs.enter_context(far).fileno())
            descriptors.append(budget)
            self.process = _spawn(setup, descriptors)
            ours.pop_all()
        self.channel_end, self._connections = ends
        self._connections.setblocking(False)

    def __str__(self) -> str:
        return f"worker {self.number} (process {self.process.pid})"

    @property
    def is_responsive(self) -> bool:
        return self.is_ready and self.silent_s < _SLOW_S

    def give(self, client: socket.socket) -> None:
        self.given += 1
        self.unsent.append(client)
        self._pass_on()

    def end(self) -> str:
        """Make sure that its process is gone, and say how it ended."""
        self._loop.remove_writer(self._connections.fileno())
        self._connections.close()
        self.process.kill()
        if (code := self.process.wait()) >= 0:
            return f"exited with status {code}"
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"

    def _pass_on(self) -> None:
        self._loop.remove_writer(self._connections.fileno())
        try:
            while self.unsent:
                socket.send_fds(self._connections, [b"c"], [self.unsent[0].fileno()])
                self.unsent.popleft().close()
        except ConnectionError:
            pass  # It has died, and another will get these.
        except OSError:  # It has yet to take the earlier ones.
            self._loop.add_writer(self._connections.fileno(), self._pass_on)


class Supervisor:
    """The `ClientSink` of the main process."""

    def __init__(
        self, router: Router, stop: Callable[[], object], tls: tuple[Path, Path | None] | None
    ) -> None:
        self._router, self._stop_router, self._fleet = router, stop, router.gate.fleet
        self._workers: dict[int, _Worker] = {}
        self._deaths_s: dict[int, deque[float]] = {}
        self._changed = asyncio.Event()  # A worker has ticked or ended.
        self._failure: str | None = None
        self._is_serving = self._is_stopping = self._is_crowded = False
        self._turns, self._flushes = itertools.count(1), itertools.count(1)
        setup = self._encode_setup(tls)
        self._setup, self._budget = memfd_create("setup"), memfd_create("retry budget")
        os.write(self._setup, setup)
        self._publisher = Publisher(router.pool, self._broadcast)
        self._fleet.on_avoided = self._on_avoided
        self._ticking = asyncio.create_task(self._keep_ticking())

    async def start(self, count: int) -> None:
        for number in range(1, count + 1):
            self._start(number)
        await self._until(lambda: all(one.is_ready for one in self._workers.values()))
        self.check()
        self._is_serving = True

    async def stop(self) -> None:
        self._is_stopping = True
        self._broadcast(messages.Stop())
        with suppress(TimeoutError):
            async with asyncio.timeout(_STOP_S):
                await self._until(lambda: not self._workers)
        self._ticking.cancel()
        for worker in list(self._workers.values()):
            self._on_closed(worker)
        os.close(self._setup)
        os.close(self._budget)

    def check(self) -> None:
        if self._failure is not None:
            raise WorkersFailed(self._failure)

    def count(self) -> int:
        return sum(worker.given - worker.closed for worker in self._workers.values())

    def take(self, client: socket.socket) -> None:
        def rank(one: _Worker) -> tuple[bool, int, int]:
            return not one.is_responsive, one.given - one.closed, one.last_given

        if self._is_stopping or not (worker := min(self._workers.values(), key=rank, default=None)):
            client.close()
            return
        worker.last_given = next(self._turns)
        worker.give(client)

    def set_crowded(self, is_crowded: bool) -> None:
        if is_crowded != self._is_crowded:
            self._is_crowded = is_crowded
            self._broadcast(messages.Crowded(is_crowded))

    def close_idle(self) -> None:
        self._broadcast(messages.CloseIdle())

    def _encode_setup(self, tls: tuple[Path, Path | None] | None) -> bytes:
        fleet = self._fleet
        # Read now, since the files may be gone or changed when a worker is replaced.
        pems = tls and (tls[0].read_bytes(), tls[1].read_bytes() if tls[1] else None)
        awaits, level = fleet.pool.awaits_generating_engines, logger.getEffectiveLevel()
        try:
            return encode(messages.Setup(fleet.settings, fleet.probing, pems, awaits, level))
        except OverflowError:
            raise ConfigError("with several workers, every limit must fit into 64 bits") from None

    def _start(self, number: int) -> None:
        try:
            worker = _Worker(number, self._setup, self._budget)
        except OSError as error:
            self._fail(f"cannot start worker {number}: {error}")
            return
        worker.session = Session(
            self._router,
            self._publisher,
            self._catch_up,
            lambda tick: self._on_tick(worker, tick),
            lambda: self._on_closed(worker),
        )
        self._publisher.flush()
        self._workers[number], channel = worker, worker.session.channel
        for message in (*self._publisher.states(), messages.Crowded(self._is_crowded)):
            channel.send(message)
        self._fleet.start(channel.connect(worker.channel_end))

    def _on_tick(self, worker: _Worker, tick: messages.Tick) -> None:
        if not worker.is_ready:
            logger.info("%s has started", worker)
        worker.is_ready, worker.silent_s = True, 0
        worker.closed, worker.flushed = tick.closed, tick.flush
        self._changed.set()

    def _on_closed(self, worker: _Worker) -> None:
        if self._workers.get(worker.number) is not worker:
            return
        del self._workers[worker.number]
        how = worker.end()
        worker.session.close()
        if not (self._is_stopping or self._failure):
            self._replace(worker, how)
        for client in worker.unsent:
            self.take(client)
        self._changed.set()

    def _replace(self, worker: _Worker, how: str) -> None:
        deaths_s = self._deaths_s.setdefault(worker.number, deque(maxlen=MAX_DEATHS))
        deaths_s.append(now_s := time.monotonic())
        if not self._is_serving:
            self._fail(f"{worker} {how} while the router was starting")
        elif len(deaths_s) == MAX_DEATHS and now_s - deaths_s[0] < DEATH_WINDOW_S:
            times = f"{MAX_DEATHS} times in {DEATH_WINDOW_S:g} s"
            self._fail(f"worker {worker.number} has died {times}, and last {how}")
        else:
            self._fleet.telemetry.on_own_fault(f"{worker} {how}, and is started again")
            self._start(worker.number)

    def _fail(self, reason: str) -> None:
        if self._is_serving:  # The drain may take long.
            logger.error("%s, so the router stops", reason)
        self._failure = self._failure or reason
        self._stop_router()

    async def _keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(messages.TICK_S)
            self._publisher.tick()
            for worker in self._workers.values():
                worker.silent_s += messages.TICK_S
                if worker.silent_s >= SILENT_S:
                    logger.warning("%s has been silent for %g s, and is killed", worker, SILENT_S)
                    worker.process.kill()
                    worker.is_ready, worker.silent_s = False, 0
            self._changed.set()

    async def _catch_up(self) -> None:
        """So that whoever has had an answer finds it counted, whichever worker gave it."""
        self._broadcast(messages.Flush(number := next(self._flushes)))
        asked, workers = set(self._workers.values()), self._workers.values()
        await self._until(
            lambda: all(w.flushed >= number for w in workers if w in asked and w.is_responsive)
        )

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def _on_avoided(self, sender: Engine, receiver: Engine) -> None:
        self._publisher.flush()
        numbers = self._publisher.numbers
        if sender in numbers and receiver in numbers:
            self._broadcast(messages.AvoidPair(numbers[sender], numbers[receiver]))

    def _broadcast(self, message: messages.Message) -> None:
        data = encode(message)
        for worker in self._workers.values():
            worker.session.channel.send_encoded(data)
