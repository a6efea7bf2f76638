"""The fleet of a chaos run: its engines, their proxy, and the router."""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, suppress
from pathlib import Path

import msgspec

from kvferry.bench.client import RequestFailed, get, post
from kvferry.bench.fault_injection.engines import SETUPS
from kvferry.bench.fault_injection.engines.base import EngineSetup
from kvferry.bench.fault_injection.metrics import CacheMetrics, HandoffCounts
from kvferry.bench.fault_injection.plan import ChaosOptions
from kvferry.bench.fault_injection.proxy import TransferProxy
from kvferry.bench.fault_injection.workload import MEDIAN_TOKENS
from kvferry.bench.ports import port_of, reserve_ports
from kvferry.errors import ConfigError
from kvferry.launch import ENGINES
from kvferry.launch.display import Display
from kvferry.launch.engines.base import EnginePlan
from kvferry.launch.machine import ENGINE_HOST
from kvferry.launch.supervisor import RestartPolicy, Supervisor
from kvferry.router import Pool, Router, Settings, admin, listen, local_url, serving
from kvferry.router.guards import control_token
from kvferry.router.health.monitor import ModelList
from kvferry.router.telemetry.status import RouterStatus
from kvferry.transfer import Canceller
from kvferry.transfer.arguments import LEASE_S
from kvferry.transfer.secret import VARIABLE as SECRET_VARIABLE
from kvferry.utils.http import open_session
from kvferry.utils.procfs import ProcessInfo, descendants
from kvferry.utils.prometheus import read_samples

_POLL_S = 0.25
_LEASE_MARGIN_S = 15.0
_TIMEOUT_S = 10.0
_RESTARTS = RestartPolicy(max_delay_s=0.5)  # An injected exit is no reason to back off.


class ChaosEngine(Supervisor):
    """One engine of a chaos run: supervised as under `kvferry up`, with counts across restarts."""

    def __init__(
        self, plan: EnginePlan, setup: EngineSetup, log_dir: Path, display: Display
    ) -> None:
        super().__init__(plan, log_dir, display, _RESTARTS)
        self._setup = setup
        self.sender_ports: list[int] = []
        self.exits = 0
        self.crashes = 0  # Exits that no fault explains.
        self.has_fault = False  # A fault has been injected into its current process.
        self._metrics: dict[int, CacheMetrics] = {}  # By process, since each counts from zero.

    @property
    def is_routable(self) -> bool:
        return self.engine.state == "ready"

    @property
    def is_ready(self) -> bool:
        return self.is_routable and not self.has_fault

    @property
    def is_drained(self) -> bool:
        return self.engine.shown_state == "drained"

    @property
    def is_busy(self) -> bool:
        return bool(self.engine.outstanding)

    @property
    def answering(self) -> int:
        """The requests that would have to move if it left its role."""
        return self.engine.outstanding if self.engine.role == "decode" else 0

    @property
    def handoffs(self) -> HandoffCounts:
        return sum((one.handoffs for one in self._metrics.values()), HandoffCounts())

    @property
    def fetches(self) -> HandoffCounts:
        return sum((one.fetches for one in self._metrics.values()), HandoffCounts())

    def processes(self) -> list[ProcessInfo]:
        """The API server first. The reaper is left out: it must stay awake to clean them up."""
        return descendants(self.pid) if self.pid else []

    def cores(self) -> list[ProcessInfo]:
        """vLLM's engine cores, or SGLang's schedulers."""
        return [one for one in self.processes() if self._setup.core_title in one.title()]

    async def read_metrics(self) -> CacheMetrics | None:
        exits = self.exits
        try:
            metrics = await self._setup.read_metrics(self.engine.url)
        except (RequestFailed, ValueError):
            return None
        self._metrics[exits] = metrics
        return metrics

    def on_exit(self) -> None:
        self.exits += 1
        self.crashes += not self.has_fault
        self.has_fault = False


class FleetPlan:
    """A chaos fleet's engine plans and secret. Bad flags fail here, before anything is created."""

    def __init__(self, options: ChaosOptions) -> None:
        self.secret = secrets.token_hex(32)
        env = {**os.environ, SECRET_VARIABLE: self.secret}
        machine = ENGINES[options.engine].inspect_machine(env)
        self.setup = SETUPS[options.engine](options, machine, env)


class ChaosFleet:
    """The servers of one chaos run: engines, a reference engine, the proxy and the router."""

    def __init__(self, plan: FleetPlan, log_dir: Path, display: Display, stack: ExitStack) -> None:
        """`stack` gets the ports, which must outlive the engines."""

        def supervise(engine_plan: EnginePlan) -> ChaosEngine:
            return stack.enter_context(closing(ChaosEngine(engine_plan, setup, log_dir, display)))

        self.setup = setup = plan.setup
        self._control_token = control_token(os.fsencode(plan.secret))
        self.api_key = setup.api_key
        self.proxy = TransferProxy()
        self._forwards: list[tuple[socket.socket, int]] = []
        self.engines: list[ChaosEngine] = []
        for one in setup.engines:  # Decode engines too, since they may become prefill engines.
            proxied, sender_ports = self._with_proxy(one, stack)
            self.engines.append(engine := supervise(proxied))
            engine.sender_ports = sender_ports
        self.reference = supervise(setup.reference)
        self._listener = stack.enter_context(listen(ENGINE_HOST, 0))
        self.url = local_url(self._listener)
        self._router = Router(
            Pool(supervised.engine for supervised in self.engines),
            stack.enter_context(Canceller(plan.secret)).cancel,
            Settings(
                secret=os.fsencode(plan.secret),
                overlap_tokens=MEDIAN_TOKENS,
                api_key=self.api_key,
                engine_key=self.api_key,
            ),
        )
        self._tasks: dict[ChaosEngine, asyncio.Task[None]] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Yield once every engine is ready. If one cannot start, raise an ExceptionGroup."""
        async with AsyncExitStack() as stack:
            for listener, sender_port in self._forwards:
                await stack.enter_async_context(self.proxy.serving(listener, sender_port))
            await stack.enter_async_context(serving(self._router, self._listener, grace_s=0))
            async with asyncio.TaskGroup() as group:
                await self._start([*self.engines, self.reference], group)
                yield
                for task in self._tasks.values():
                    if not task.cancelling():
                        task.cancel()

    async def stop_reference(self) -> None:
        self.reference.stop()
        await asyncio.wait([self._tasks[self.reference]], timeout=_TIMEOUT_S)

    async def router_status(self) -> RouterStatus:
        body = await get(f"{self.url}/status", self.api_key, _TIMEOUT_S)
        return msgspec.json.decode(body, type=RouterStatus)

    async def router_count(self, name: str, **wanted: str) -> int:
        """The sum of a counter's samples that have these labels."""
        text = (await get(f"{self.url}/metrics", self.api_key, _TIMEOUT_S)).decode()
        samples = read_samples(text, f"kvferry_router_{name}_total")
        return sum(int(value) for _, labels, value in samples if wanted.items() <= labels.items())

    async def served_model(self) -> str:
        """/v1/messages needs its name, which an engine flag may have changed."""
        try:
            body = await get(f"{self.reference.engine.url}/v1/models", self.api_key, _TIMEOUT_S)
            return msgspec.json.decode(body, type=ModelList).data[0].id
        except (RequestFailed, ValueError, IndexError) as error:
            raise ConfigError(f"the reference engine did not name its model: {error}") from None

    async def control(self, engine: ChaosEngine, **change: object) -> None:
        """Send the router what `kvferry drain` and `kvferry role` do. Raises RequestFailed."""
        async with open_session(self._control_token) as session:
            body = {"url": engine.engine.url, **change}
            async with post(session, self.url + admin.PATH, body, _TIMEOUT_S):
                pass

    async def wait_for_empty_cache(self, engine: ChaosEngine) -> CacheMetrics | None:
        """Allow a whole lease: an offer whose receiver or ticket was lost is held that long."""
        lease_s = self.setup.settings.get("lease_s", LEASE_S)
        deadline_s = time.monotonic() + lease_s + _LEASE_MARGIN_S
        while True:
            metrics = await engine.read_metrics()
            if (metrics is not None and metrics.is_empty) or time.monotonic() >= deadline_s:
                return metrics
            await asyncio.sleep(_POLL_S)

    def _with_proxy(self, plan: EnginePlan, stack: ExitStack) -> tuple[EnginePlan, list[int]]:
        senders, listeners = reserve_ports(plan.ranks, stack), reserve_ports(plan.ranks, stack)
        ports = list(map(port_of, senders))
        self._forwards += zip(listeners, ports, strict=True)
        return self.setup.behind_proxy(plan, ports[0], port_of(listeners[0])), ports

    async def _start(self, engines: Sequence[ChaosEngine], group: asyncio.TaskGroup) -> None:
        for wave in sorted({engine.plan.wave for engine in engines}):
            starting = [engine for engine in engines if engine.plan.wave == wave]
            self._tasks |= {engine: group.create_task(engine.run()) for engine in starting}
            if self.reference in starting:
                await self._probe_reference()
            for engine in starting:
                await engine.started.wait()

    async def _probe_reference(self) -> None:
        """The router probes only its own engines. The supervisor bounds this wait."""
        engine = self.reference.engine
        while engine.state != "ready":
            await asyncio.sleep(_POLL_S)
            with suppress(RequestFailed):
                await get(f"{engine.url}/health", self.api_key, _TIMEOUT_S)
                engine.state = "ready"
