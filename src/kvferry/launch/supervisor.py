"""Keep one engine running."""

import asyncio
import os
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from kvferry.launch.display import Display
from kvferry.launch.logs import EngineLog
from kvferry.launch.plan import ENGINE_HOST, EnginePlan
from kvferry.router import Engine

_KEEPER = [sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py"))]
_KILL_TIMEOUT_S = 10.0
_POLL_S = 0.05
_OUT_POLL_S = 0.5
_SIGNAL_OF_STATUS = {128 + number: number.name for number in signal.Signals}


@dataclass(frozen=True)
class Restarts:
    first_delay_s: float = 0.5
    max_delay_s: float = 30.0
    steady_s: float = 60.0  # An engine that served this long starts again from the first delay.
    max_out_s: float = 60.0  # An engine that the router has found down for so long is killed.
    max_failed_starts: int = 5
    start_timeout_s: float = 3600.0  # A first start may download the model.


class EngineFailed(Exception):
    """An engine cannot start. The message has the cause, and the path of its log."""


class Supervisor:
    def __init__(
        self, plan: EnginePlan, log_dir: Path, display: Display, restarts: Restarts | None = None
    ) -> None:
        self.plan = plan
        self.log = EngineLog(log_dir / f"{plan.name}.log", plan.product)
        self._display = display
        self._restarts = restarts or Restarts()
        self._reservations = [_reserve_port() for _ in range(plan.ports)]
        self._ports: list[int] = [one.getsockname()[1] for one in self._reservations]
        self.engine = Engine(f"http://{ENGINE_HOST}:{self._ports[0]}", plan.role)
        self.started = asyncio.Event()  # Set once it has been ready.
        self._keeper: asyncio.subprocess.Process | None = None
        self._stopping = asyncio.Event()

    async def run(self) -> None:
        """Run until `stop`, or raise EngineFailed. However this ends, no process is left."""
        policy = self._restarts
        failed_starts = 0
        delay_s = policy.first_delay_s
        while not self._stopping.is_set():
            ending, served_s = await self._live_once()
            if self._stopping.is_set():
                return
            failed_starts = failed_starts + 1 if served_s is None else 0
            if not self.started.is_set() or failed_starts >= policy.max_failed_starts:
                self.engine.state = "down"
                raise EngineFailed(self._report(f"could not start: it {ending}"))
            if served_s is not None and served_s >= policy.steady_s:
                delay_s = policy.first_delay_s
            self._display.say(self._report(f"{ending}; restarting it in {delay_s:g} s"))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), delay_s)
            delay_s = min(2 * delay_s, policy.max_delay_s)

    def stop(self) -> None:
        """Ask the engine to finish its requests and offers. To kill it, cancel `run`."""
        self._stopping.set()
        if self._keeper is None:
            return
        if self.engine.state != "ready":
            _release(self._keeper)
        else:
            with suppress(ProcessLookupError):
                self._keeper.terminate()

    def close(self) -> None:
        for reservation in self._reservations:
            reservation.close()

    async def _live_once(self) -> tuple[str, float | None]:
        """Return how the engine ended, and for how long it served, if it did."""
        began_s = time.monotonic()
        async with self._process() as keeper:
            while keeper.returncode is None and self.engine.state != "ready":
                if self._stopping.is_set():
                    return "was stopped", None
                if time.monotonic() - began_s > self._restarts.start_timeout_s:
                    return f"was not ready after {self._restarts.start_timeout_s:g} s", None
                await asyncio.sleep(_POLL_S)
            if keeper.returncode is not None:
                return _describe(keeper.returncode), None
            ready_s = time.monotonic()
            self._display.say(
                f"{self.plan.name} is ready at {self.engine.url} after {ready_s - began_s:.0f} s"
            )
            self.started.set()
            return await self._serve(keeper), time.monotonic() - ready_s

    async def _serve(self, keeper: asyncio.subprocess.Process) -> str:
        """Wait until the engine ends, or has stayed out: stopped, stuck or parked."""
        engine, max_out_s, out_s = self.engine, self._restarts.max_out_s, 0.0
        while out_s < max_out_s:
            with suppress(TimeoutError):
                return _describe(await asyncio.wait_for(keeper.wait(), _OUT_POLL_S))
            # One that still has requests is finishing them. A dead one's have been cut.
            in_use = engine.state == "ready" or engine.outstanding or self._stopping.is_set()
            out_s = 0 if in_use else out_s + _OUT_POLL_S
        return f"was out for {max_out_s:g} s ({engine.trouble})"

    @asynccontextmanager
    async def _process(self) -> AsyncIterator[asyncio.subprocess.Process]:
        try:
            with self.log.begin() as log:
                keeper = self._keeper = await asyncio.create_subprocess_exec(
                    *_KEEPER,
                    *self.plan.command(*self._ports),
                    env=self.plan.env,
                    stdin=asyncio.subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # The terminal's Ctrl-C is for `up` to pass on.
                )
        except OSError as error:
            raise EngineFailed(f"{self.plan.name} could not start: {error}") from None
        try:
            yield keeper
        finally:
            self._keeper = None
            if keeper.returncode is not None and not self._stopping.is_set():
                self.engine.mark_down(f"it {_describe(keeper.returncode)}")
            self.engine.state = "starting"  # Until a probe hears from its next life.
            await _end(keeper)

    def _report(self, event: str) -> str:
        # A signal from outside leaves nothing in the log, whose last lines would only mislead.
        cause = [] if "SIGKILL" in event or "status 0;" in event else self.log.cause()
        details = [*cause, f"log: {self.log.path}"]
        return "\n    ".join([f"{self.plan.name} {event}", *details])


def _reserve_port() -> socket.socket:
    """Hold a free port for all lives of an engine.

    The kernel gives a bound port to nobody who asks for a free one. The engine, which also sets
    SO_REUSEADDR, can still take it, because this socket never listens.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((ENGINE_HOST, 0))
    return reservation


def _release(keeper: asyncio.subprocess.Process) -> None:
    """Have a keeper kill all that it keeps."""
    assert keeper.stdin is not None
    keeper.stdin.close()


async def _end(keeper: asyncio.subprocess.Process) -> None:
    _release(keeper)
    with suppress(TimeoutError):
        await asyncio.wait_for(keeper.wait(), _KILL_TIMEOUT_S)
    if keeper.returncode is None or keeper.returncode < 0:
        # The keeper itself is stuck or was killed. What it kept is still in its process group.
        with suppress(ProcessLookupError):
            os.killpg(keeper.pid, signal.SIGKILL)


def _describe(returncode: int) -> str:
    name = _SIGNAL_OF_STATUS.get(returncode if returncode >= 0 else 128 - returncode)
    return f"was killed by {name}" if name else f"exited with status {returncode}"
