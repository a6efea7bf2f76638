"""Injects the faults of a chaos run one after another, each while requests are in flight."""

import asyncio
import math
import signal
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from kvferry.bench.client import RequestFailed
from kvferry.bench.fault_injection.fleet import ChaosEngine, ChaosFleet
from kvferry.bench.fault_injection.load import ClosedLoopLoad
from kvferry.bench.fault_injection.plan import ChaosOptions, Fault
from kvferry.bench.fault_injection.proxy import ArmedFault
from kvferry.launch.display import Display
from kvferry.router import Role
from kvferry.utils.procfs import ProcessInfo

RESTART_TIMEOUT_S = 600.0

_STOP_TIMEOUT_S = 5.0
_EXIT_TIMEOUT_S = 120.0
_POLL_S = 0.01
# After the first, each wave hangs up on the requests that replaced the last, at another stage.
_HANG_UP_PAUSES_S = (0, 0.005, 0.02, 0.05, 0.1, 0.2, 0.5, 1)


@dataclass(frozen=True)
class InjectedFault:
    """The record of one fault that was seen to take effect."""

    kind: str
    target: str
    at_s: float
    until_s: float  # From then on, new requests were not exposed to it.
    detection_s: float | None = None  # Until the router stopped using the engine, if it did.
    movable: int = 0  # The requests that were on a decode engine when it was told to leave.


class _NotInjected(Exception):
    pass


async def wait_until(condition: Callable[[], object], timeout_s: float) -> bool:
    """Poll. No other task runs between a true condition and the caller's next line."""
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() >= deadline_s:
            return False
        await asyncio.sleep(_POLL_S)
    return True


def _targets(engine: ChaosEngine, kind: str) -> list[ProcessInfo]:
    if not (processes := engine.cores() if kind.endswith("-core") else engine.processes()):
        raise _NotInjected(f"{engine.plan.name} has no such process, and may have crashed")
    return processes[:1] if kind in ("terminate", "freeze-server") else processes


def _signal_all(processes: Sequence[ProcessInfo], number: int) -> None:
    for process in processes:
        process.send_signal(number)


class FaultInjector:
    """Runs a fault schedule: it breaks engines, transfers and links, and acts as an operator."""

    def __init__(
        self, fleet: ChaosFleet, load: ClosedLoopLoad, options: ChaosOptions, display: Display
    ) -> None:
        self.injected: list[InjectedFault] = []
        self.problems: list[str] = []
        self._fleet, self._load, self._options, self._display = fleet, load, options, display

    async def run(self, schedule: Sequence[Fault]) -> None:
        """Stop at a fault that cannot be injected, since the rest would time out as well."""
        for number, fault in enumerate(schedule, 1):
            name = f"{number} of {len(schedule)}"
            try:
                self.injected.append(injected := await self._inject(fault))
            except (_NotInjected, RequestFailed) as error:
                self.problems.append(f"fault {name} ({fault.kind}) was not injected: {error}")
                return
            self._display.say(f"Fault {name}: {injected.kind}, {injected.target}")
            await self._wait_for_exposed_requests()

    async def _inject(self, fault: Fault) -> InjectedFault:
        # Requests have a time-out, so the count does rise.
        await wait_until(lambda: self._load.sent >= fault.after_requests, math.inf)
        if fault.kind in ("cut", "corrupt"):
            return await self._break_transfer(fault)
        if fault.kind == "cut-link":
            return await self._cut_link(fault)
        if fault.kind == "swap-roles":
            return await self._swap_roles(fault)
        if fault.kind == "rolling-restart":
            return await self._restart_all(fault)
        if fault.kind == "hang-up":
            return await self._hang_up(fault)
        engine = await self._pick_engine(fault)
        if fault.kind == "drain":
            return await self._drain(engine, fault.kind)
        if fault.kind in ("kill", "kill-core", "terminate"):
            return await self._kill(engine, fault.kind)
        return await self._freeze(engine, fault.kind)

    async def _wait_for_exposed_requests(self) -> None:
        """So that each stall has one cause."""
        exposed = set(self._load.in_flight)
        await wait_until(lambda: exposed.isdisjoint(self._load.in_flight), self._options.timeout_s)

    def _ready(self, role: str | None = None) -> list[ChaosEngine]:
        return [e for e in self._fleet.engines if e.is_ready and role in (None, e.plan.role)]

    async def _wait_for_pair(self) -> None:
        if not await wait_until(
            lambda: self._ready("prefill") and self._ready("decode"), RESTART_TIMEOUT_S
        ):
            raise _NotInjected("no prefill and decode engine were ready together")

    async def _break_transfer(self, fault: Fault) -> InjectedFault:
        await self._wait_for_pair()
        # It stays armed, to cut the receiver's retry too.
        armed = self._fleet.proxy.armed = ArmedFault(fault)
        await wait_until(lambda: armed.fired_s is not None, self._options.timeout_s)
        if armed.fired_s is None:
            self._fleet.proxy.armed = None
            raise _NotInjected("no transfer passed the proxy")
        return InjectedFault(fault.kind, f"transfer {armed.handoff}", armed.fired_s, armed.fired_s)

    async def _cut_link(self, fault: Fault) -> InjectedFault:
        await self._wait_for_pair()
        engine = await self._pick_engine(replace(fault, role="prefill"))
        with self._fleet.proxy.cut_link(engine.sender_ports, fault.silent) as link:
            await wait_until(lambda: link.fired_s is not None, self._options.timeout_s)
            if link.fired_s is None:
                raise _NotInjected(f"no engine tried to pull from {engine.plan.name}")
            await asyncio.sleep(self._options.cut_link_s)
        target = f"{engine.plan.name}, {'silently' if fault.silent else 'closing connections'}"
        return InjectedFault(fault.kind, target, link.fired_s, time.monotonic())

    async def _hang_up(self, fault: Fault) -> InjectedFault:
        await self._wait_for_pair()
        if not await wait_until(
            lambda: any(engine.is_busy for engine in self._ready()), self._options.timeout_s
        ):
            raise _NotInjected("no engine had a request")
        at_s, count = time.monotonic(), 0
        for pause_s in _HANG_UP_PAUSES_S:
            await asyncio.sleep(pause_s)
            count += self._load.hang_up()
        await self._wait_for_exposed_requests()  # Then the next fault waits for their replacements.
        return InjectedFault(fault.kind, f"{count} requests", at_s, time.monotonic())

    async def _drain(self, engine: ChaosEngine, kind: str) -> InjectedFault:
        at_s, movable = time.monotonic(), engine.answering
        async with self._drained(engine):
            return InjectedFault(kind, engine.plan.name, at_s, time.monotonic(), movable=movable)

    @asynccontextmanager
    async def _drained(self, engine: ChaosEngine) -> AsyncIterator[None]:
        await self._fleet.control(engine, draining=True)
        try:
            if not await wait_until(lambda: engine.is_drained, self._options.timeout_s):
                raise _NotInjected(f"{engine.plan.name} did not drain")
            yield
        finally:
            await self._fleet.control(engine, draining=False)

    async def _swap_roles(self, fault: Fault) -> InjectedFault:
        """They swap back once requests have used the new roles, so both swaps meet work."""
        await self._wait_for_pair()
        first = await self._pick_engine(fault)
        if not (others := [e for e in self._ready() if e.plan.role != first.plan.role]):
            raise _NotInjected(f"{first.plan.name} had no engine to swap with")
        second, at_s = max(others, key=lambda e: e.is_busy), time.monotonic()
        movable = await self._set_roles({first: second.plan.role, second: first.plan.role})
        sent = first.engine.load.requests, second.engine.load.requests
        await self._wait_for_exposed_requests()
        was_used = await wait_until(
            lambda: first.engine.load.requests > sent[0] and second.engine.load.requests > sent[1],
            self._options.timeout_s,
        )
        movable += await self._set_roles({first: first.plan.role, second: second.plan.role})
        target = f"{first.plan.name} and {second.plan.name}"
        if not was_used:
            raise _NotInjected(f"{target} did not both get a request in their new roles")
        return InjectedFault(fault.kind, target, at_s, time.monotonic(), movable=movable)

    async def _set_roles(self, roles: Mapping[ChaosEngine, Role]) -> int:
        movable = sum(engine.answering for engine in roles)
        await asyncio.gather(*(self._fleet.control(e, role=role) for e, role in roles.items()))
        return movable

    async def _restart_all(self, fault: Fault) -> InjectedFault:
        fleet = self._fleet
        if not await wait_until(lambda: self._ready() == fleet.engines, RESTART_TIMEOUT_S):
            raise _NotInjected("the engines were not all ready")
        with self._load.only_agents():
            await self._wait_for_exposed_requests()
            at_s, movable = time.monotonic(), 0
            for engine in fleet.engines:
                if engine.plan.role == "decode":
                    await self._wait_for_new_answer(engine)
                movable += engine.answering
                async with self._drained(engine):
                    await self._restart(engine)
        target = f"{len(fleet.engines)} engines"
        return InjectedFault(fault.kind, target, at_s, time.monotonic(), movable=movable)

    async def _wait_for_new_answer(self, engine: ChaosEngine) -> None:
        """One that is about to end would not have to move."""
        load, sent = engine.engine.load, engine.engine.load.requests
        await wait_until(lambda: load.requests > sent and engine.is_busy, self._options.timeout_s)

    async def _restart(self, engine: ChaosEngine) -> None:
        await engine.read_metrics()
        await self._kill(engine, "terminate")
        if not await wait_until(lambda: engine.is_ready, RESTART_TIMEOUT_S):
            raise _NotInjected(f"{engine.plan.name} did not come back")

    async def _pick_engine(self, fault: Fault) -> ChaosEngine:
        spare_role = None if self._fleet.setup.serves_alone else fault.role

        def busy() -> list[ChaosEngine]:
            has_spare = len(self._ready(spare_role)) > 1  # The fleet can always serve.
            return [e for e in self._ready(fault.role) if has_spare and e.is_busy]

        if await wait_until(busy, RESTART_TIMEOUT_S):
            # An engine's counters are lost with its process.
            await asyncio.gather(*(e.read_metrics() for e in self._ready(fault.role)))
            if await wait_until(busy, self._options.timeout_s):
                engines = busy()
                return engines[fault.choice % len(engines)]
        raise _NotInjected(f"no {fault.role} engine was busy while another engine was ready")

    async def _kill(self, engine: ChaosEngine, kind: str) -> InjectedFault:
        processes = _targets(engine, kind)
        engine.has_fault, exits, at_s = True, engine.exits, time.monotonic()
        movable = engine.answering if kind == "terminate" else 0
        _signal_all(processes, signal.SIGTERM if kind == "terminate" else signal.SIGKILL)
        injected = await self._time_detection(engine, kind, at_s, _EXIT_TIMEOUT_S)
        if not await wait_until(lambda: engine.exits > exits, _EXIT_TIMEOUT_S):
            raise _NotInjected(f"{engine.plan.name} did not exit")
        return replace(injected, movable=movable)

    async def _freeze(self, engine: ChaosEngine, kind: str) -> InjectedFault:
        processes = _targets(engine, kind)
        engine.has_fault, at_s = True, time.monotonic()
        try:
            _signal_all(processes, signal.SIGSTOP)
            if not await wait_until(
                lambda: all(p.is_stopped() for p in processes), _STOP_TIMEOUT_S
            ):
                raise _NotInjected(f"{engine.plan.name} did not stop")
            injected = await self._time_detection(engine, kind, at_s, self._options.freeze_s)
            await asyncio.sleep(at_s + self._options.freeze_s - time.monotonic())
        finally:
            _signal_all(processes, signal.SIGCONT)
            engine.has_fault = False
        return injected

    async def _time_detection(
        self, engine: ChaosEngine, kind: str, at_s: float, timeout_s: float
    ) -> InjectedFault:
        detected = await wait_until(lambda: not engine.is_routable, timeout_s)
        now_s = time.monotonic()
        detection_s = now_s - at_s if detected else None
        return InjectedFault(kind, engine.plan.name, at_s, now_s, detection_s)
