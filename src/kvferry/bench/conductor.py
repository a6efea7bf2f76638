"""Applies the faults one after another, each to work that is under way."""

import asyncio
import math
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass

from kvferry.bench.fleet import Fleet
from kvferry.bench.load import Load
from kvferry.bench.member import Member
from kvferry.bench.options import Options
from kvferry.bench.processes import send_all
from kvferry.bench.proxy import Trap
from kvferry.bench.schedule import TRANSFER_KINDS, Fault
from kvferry.bench.waiting import until
from kvferry.launch.display import Display

RESTART_TIMEOUT_S = 600.0

_STOP_TIMEOUT_S = 5.0
_END_TIMEOUT_S = 120.0


@dataclass(frozen=True)
class Strike:
    """A fault that was seen to take effect."""

    kind: str
    target: str
    at_s: float
    until_s: float  # From then on, new requests were not exposed to it.
    out_after_s: float | None = None  # When the router had stopped using the engine, if it did.


class NotApplied(Exception):
    pass


class Conductor:
    def __init__(self, fleet: Fleet, load: Load, options: Options, display: Display) -> None:
        self.strikes: list[Strike] = []
        self.problems: list[str] = []
        self._fleet, self._load, self._options, self._display = fleet, load, options, display

    async def run(self, schedule: Sequence[Fault]) -> None:
        """Stops at a fault that cannot be applied: the others would only wait as long in vain."""
        for number, fault in enumerate(schedule, 1):
            name = f"{number} of {len(schedule)}"
            try:
                self.strikes.append(strike := await self._apply(fault))
            except NotApplied as error:
                self.problems.append(f"fault {name} ({fault.kind}) was not applied: {error}")
                return
            self._display.say(f"Fault {name}: {strike.kind}, {strike.target}")
            await self._let_requests_end()

    async def _apply(self, fault: Fault) -> Strike:
        # Requests have a time-out, so the count does rise.
        await until(lambda: self._load.sent >= fault.after_requests, math.inf)
        if fault.kind in TRANSFER_KINDS:
            return await self._spoil_transfer(fault)
        member = await self._find_victim(fault)
        if fault.kind in ("kill", "terminate"):
            return await self._end(member, fault.kind)
        return await self._freeze(member, fault.kind)

    async def _let_requests_end(self) -> None:
        """So that each pause has one cause."""
        exposed = set(self._load.under_way)
        await until(lambda: exposed.isdisjoint(self._load.under_way), self._options.timeout_s)

    def _ready(self, role: str | None = None) -> list[Member]:
        return [m for m in self._fleet.members if m.is_ready and role in (None, m.plan.role)]

    async def _spoil_transfer(self, fault: Fault) -> Strike:
        if not await until(
            lambda: self._ready("prefill") and self._ready("decode"), RESTART_TIMEOUT_S
        ):
            raise NotApplied("no prefill and decode engine were ready together")
        # It stays set, to cut the reader's second try too.
        trap = self._fleet.proxies.trap = Trap(fault)
        await until(lambda: trap.sprung_s is not None, self._options.timeout_s)
        if trap.sprung_s is None:
            self._fleet.proxies.trap = None
            raise NotApplied("no transfer passed the proxy")
        return Strike(fault.kind, f"handoff {trap.handoff}", trap.sprung_s, trap.sprung_s)

    async def _find_victim(self, fault: Fault) -> Member:
        def busy() -> list[Member]:
            spare = len(self._ready()) > 1  # One engine always lives.
            return [m for m in self._ready(fault.role) if spare and m.engine.outstanding]

        if await until(busy, RESTART_TIMEOUT_S):
            # An engine's counters die with it.
            await asyncio.gather(*(m.read(self._fleet.session) for m in self._ready(fault.role)))
            if await until(busy, self._options.timeout_s):
                members = busy()
                return members[fault.choice % len(members)]
        raise NotApplied(f"no {fault.role} engine was busy while another engine was ready")

    async def _end(self, member: Member, kind: str) -> Strike:
        if not (processes := member.processes()):
            raise NotApplied(f"{member.plan.name} had ended by itself")
        member.struck, deaths, at_s = True, member.deaths, time.monotonic()
        if kind == "kill":
            send_all(processes, signal.SIGKILL)
        else:
            processes[0].send(signal.SIGTERM)
        strike = await self._watch(member, kind, at_s, _END_TIMEOUT_S)
        if not await until(lambda: member.deaths > deaths, _END_TIMEOUT_S):
            raise NotApplied(f"{member.plan.name} did not end")
        return strike

    async def _freeze(self, member: Member, kind: str) -> Strike:
        processes = [one for one in member.processes() if kind == "freeze" or one.is_core]
        if not processes:
            raise NotApplied(f"{member.plan.name} has no such process")
        member.struck, at_s = True, time.monotonic()
        try:
            send_all(processes, signal.SIGSTOP)
            if not await until(lambda: all(one.is_stopped for one in processes), _STOP_TIMEOUT_S):
                raise NotApplied(f"{member.plan.name} did not stop")
            strike = await self._watch(member, kind, at_s, self._options.freeze_s)
            await asyncio.sleep(at_s + self._options.freeze_s - time.monotonic())
        finally:
            send_all(processes, signal.SIGCONT)
            member.struck = False
        return strike

    async def _watch(self, member: Member, kind: str, at_s: float, limit_s: float) -> Strike:
        is_out = await until(lambda: member.engine.state != "ready", limit_s)
        now_s = time.monotonic()
        return Strike(kind, member.plan.name, at_s, now_s, now_s - at_s if is_out else None)
