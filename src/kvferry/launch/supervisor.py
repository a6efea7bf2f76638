"""Keep one engine running."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from kvferry.launch.display import Display
from kvferry.launch.lives import Life, LocalSite, Site
from kvferry.launch.logs import EngineLog
from kvferry.launch.plan import EnginePlan
from kvferry.router import Engine

_POLL_S = 0.05
_OUT_POLL_S = 0.5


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
        self,
        plan: EnginePlan,
        log_dir: Path,
        display: Display,
        restarts: Restarts | None = None,
        site: Site | None = None,
    ) -> None:
        self.plan = plan
        self.log = EngineLog(log_dir / f"{plan.name}.log", plan.product)
        self.started = asyncio.Event()  # Set once it has been ready.
        self.life: Life | None = None
        self._display = display
        self._restarts = restarts or Restarts()
        self._site = site or LocalSite(plan)
        self._stopping = asyncio.Event()

    @property
    def engine(self) -> Engine:
        return self._site.engine

    async def run(self) -> None:
        """Run until `stop`, or raise EngineFailed. However this ends, no process is left."""
        policy = self._restarts
        failed_starts = 0
        delay_s = policy.first_delay_s
        while not self._stopping.is_set():
            async with self._living() as life:
                ending, served_s = await self._follow(life)
            self.on_life_ended()
            if self._stopping.is_set():
                return
            failed_starts = failed_starts + 1 if served_s is None else 0
            may_retry = self.started.is_set() or life.was_lost
            if not may_retry or failed_starts >= policy.max_failed_starts:
                self.engine.state = "down"
                raise EngineFailed(self._report(life, f"could not start: it {ending}"))
            if served_s is not None and served_s >= policy.steady_s:
                delay_s = policy.first_delay_s
            self._display.say(self._report(life, f"{ending}; restarting it in {delay_s:g} s"))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), delay_s)
            delay_s = min(2 * delay_s, policy.max_delay_s)

    def stop(self) -> None:
        """Ask the engine to finish its requests and offers. To kill it, cancel `run`."""
        self._stopping.set()
        if self.life is None:
            return
        if self.engine.state != "ready":
            self.life.kill()
        else:
            self.life.terminate()

    def close(self) -> None:
        self._site.close()

    def on_life_ended(self) -> None:
        """For a subclass. That life's processes are gone, and the next has not begun."""

    async def _follow(self, life: Life) -> tuple[str, float | None]:
        """Return how the engine ended, and for how long it served, if it did."""
        began_s = time.monotonic()
        while life.ending is None and self.engine.state != "ready":
            if self._stopping.is_set():
                return "was stopped", None
            if time.monotonic() - began_s > self._restarts.start_timeout_s:
                return f"was not ready after {self._restarts.start_timeout_s:g} s", None
            await asyncio.sleep(_POLL_S)
        if life.ending is not None:
            return life.ending, None
        ready_s = time.monotonic()
        self._display.say(
            f"{self.plan.name} is ready at {self.engine.url} after {ready_s - began_s:.0f} s"
        )
        self.started.set()
        return await self._serve(life), time.monotonic() - ready_s

    async def _serve(self, life: Life) -> str:
        """Wait until the engine ends, or has stayed out: stopped, stuck or parked."""
        engine, max_out_s, out_s = self.engine, self._restarts.max_out_s, 0.0
        while out_s < max_out_s:
            with suppress(TimeoutError):
                return await asyncio.wait_for(life.wait(), _OUT_POLL_S)
            # One that still has requests is finishing them. A dead one's have been cut.
            in_use = engine.state == "ready" or engine.outstanding or self._stopping.is_set()
            out_s = 0 if in_use else out_s + _OUT_POLL_S
        return f"was out for {max_out_s:g} s ({engine.trouble})"

    @asynccontextmanager
    async def _living(self) -> AsyncIterator[Life]:
        async with AsyncExitStack() as stack:
            try:
                log = stack.enter_context(self.log.begin())
                life = self.life = await stack.enter_async_context(self._site.live(log))
            except OSError as error:
                raise EngineFailed(f"{self.plan.name} could not start: {error}") from None
            try:
                yield life
            finally:
                self.life = None
                if life.ending is not None and not self._stopping.is_set():
                    self.engine.mark_down(f"it {life.ending}")
                self.engine.state = "starting"  # Until a probe hears from its next life.

    def _report(self, life: Life, event: str) -> str:
        # An end from outside leaves nothing in the log, whose last lines would only mislead.
        from_outside = life.was_lost or "SIGKILL" in event or "status 0;" in event
        details = [*([] if from_outside else self.log.cause()), f"log: {self.log.path}"]
        return "\n    ".join([f"{self.plan.name} {event}", *details])
