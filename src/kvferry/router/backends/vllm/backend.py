"""How the router probes vLLM engines, and hands their requests to a runner."""

from aiohttp import web

from kvferry.protocol.journal import INFO_PATH, ServerInfo
from kvferry.protocol.messages import AdapterOrder
from kvferry.router.api import sse
from kvferry.router.api.tokens import Tokens
from kvferry.router.backends.base import EngineBackend
from kvferry.router.backends.vllm.adapters import send_order
from kvferry.router.backends.vllm.early_tickets import EarlyTickets
from kvferry.router.backends.vllm.fault_tolerance import FaultTolerance
from kvferry.router.backends.vllm.response_copies import ResponseCopier
from kvferry.router.backends.vllm.response_turn import ResponseTurn
from kvferry.router.backends.vllm.runner import VllmRunner
from kvferry.router.fleet import Fleet
from kvferry.router.health.engine import DEFAULT_KIND, Engine, Role
from kvferry.router.health.monitor import EngineMonitor
from kvferry.router.request.loop import run_attempts
from kvferry.router.request.state import ClientRequest
from kvferry.router.upstream.probe import ProbeClient


class VllmBackend(EngineBackend):
    """Any vLLM engine can serve alone, and a decode engine recomputes what it cannot pull."""

    kind = DEFAULT_KIND
    handoff = "optional"

    def __init__(self, fleet: Fleet) -> None:
        super().__init__(fleet)
        self._early_tickets = EarlyTickets(fleet.secret) if fleet.secret else None
        self._fault_tolerance = FaultTolerance()
        self._copier = ResponseCopier(fleet)

    def accepts(self, request: ClientRequest) -> bool:
        if isinstance(request.body.api, Tokens):  # Engines of another kind say that they lack it.
            return any(engine.kind == self.kind.name for engine in self.fleet.pool.engines)
        return request.body.api.generates  # With no engine ready, the client is told so.

    async def serve(self, request: ClientRequest) -> web.StreamResponse:
        turn = ResponseTurn(state := self.new_state(request))
        await turn.begin()
        return await run_attempts(VllmRunner(state, self._early_tickets, turn))

    async def describe(self, client: ProbeClient, role: Role) -> ServerInfo | None:
        status, body = await client.ask(INFO_PATH)
        info = next(sse.decoded_whole(body, ServerInfo), None) if status == 200 else None
        if info is not None and info.stores_responses:
            self._copier.start_watching()
        return info

    async def find_fault(self, monitor: EngineMonitor, was_ready: bool) -> str | None:
        return await self._fault_tolerance.find_fault(monitor, was_ready)

    async def send_adapter_order(
        self, client: ProbeClient, order: AdapterOrder, current: str | None
    ) -> None:
        await send_order(client, order, self.fleet.settings.secret or b"")

    async def has_saved_state(self, engine: Engine) -> bool:
        return await self._copier.has_copied(engine)

    def start(self) -> None:
        if (fleet := self.fleet).settings.retry_faults:
            interval_s = fleet.probing.down_interval_s
            fleet.start(self._fault_tolerance.keep_retrying(fleet.monitors.values(), interval_s))

    def close(self) -> None:
        if self._early_tickets is not None:
            self._early_tickets.close()
