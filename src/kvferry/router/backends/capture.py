"""Requests for hidden states. One engine's reply tells the client where to pull them."""

from aiohttp import web

from kvferry.protocol.ids import new_id
from kvferry.router.api.body import Body
from kvferry.router.api.endpoints import Completions
from kvferry.router.api.errors import ApiError
from kvferry.router.backends.base import Backend, query_for
from kvferry.router.backends.vllm.bodies import capture_body
from kvferry.router.request.loop import AttemptRunner, run_attempts
from kvferry.router.request.state import ClientRequest, RequestState
from kvferry.router.scheduling.scheduler import Plan


class CaptureBackend(Backend):
    """Serves the requests that ask for hidden states, on capture engines."""

    def accepts(self, request: ClientRequest) -> bool:
        # With only capture engines, all do: some trainers' clients can add no field of ours.
        asks = request.body.asks_for_capture or self.fleet.pool.only_captures
        return asks and isinstance(request.body.api, Completions)

    async def serve(self, request: ClientRequest) -> web.StreamResponse:
        request.settle_priority(())
        if (body := request.body).streams:
            message = "A capture engine's reply cannot be streamed: it only names hidden states."
            raise ApiError(400, "capture_only", message)
        query = query_for(body, body.model, None, ("capture",), "never")
        if not self.fleet.scheduler.ready(query):
            raise ApiError(503, "no_engine", "No capture engine is ready. Try again shortly.")
        return await run_attempts(_CaptureRunner(RequestState(self.fleet, request, query)))


class _CaptureRunner(AttemptRunner):
    async def run(self, plan: Plan, body: Body) -> web.StreamResponse:
        request, record, handoff = self.request, self.request.record, new_id()
        record.capture, record.handoff = plan.decode.url, handoff
        sent = capture_body(body, handoff)
        async with request.send(
            plan.decode, sent, body.cost, handoff=handoff, name="capture"
        ) as reply:
            if reply.refused:
                record.handoff = None
            return await request.respond(plan.decode, reply)
