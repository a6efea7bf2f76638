"""How the router probes SGLang engines, and which requests they can serve."""

from dataclasses import replace

from aiohttp import web

from kvferry.protocol.messages import AdapterOrder
from kvferry.router.api.body import Body
from kvferry.router.api.endpoints import Messages
from kvferry.router.api.errors import ApiError, no_engine
from kvferry.router.api.generate import Generate
from kvferry.router.backends.base import EngineBackend
from kvferry.router.backends.sglang.adapters import send_order
from kvferry.router.backends.sglang.apis import as_sglang_has, find_unsupported
from kvferry.router.backends.sglang.bodies import split_choices, without_routing
from kvferry.router.backends.sglang.choices import MultiChoiceRequest
from kvferry.router.backends.sglang.generate import GenerateMerger, split_generate
from kvferry.router.backends.sglang.merge import ChoiceMerger, Merger
from kvferry.router.backends.sglang.models import (
    adapter_of,
    check_adapter,
    check_model,
    listed_name,
    lora_path_of,
)
from kvferry.router.backends.sglang.runner import PromptPlacement, SglangRunner
from kvferry.router.backends.sglang.server_info import ServerInfo, read_server_info
from kvferry.router.health.engine import Engine, EngineKind, Role
from kvferry.router.health.metrics import MetricNames
from kvferry.router.health.monitor import RankChoice
from kvferry.router.request.loop import run_attempts
from kvferry.router.request.state import ClientRequest, RequestState
from kvferry.router.upstream.probe import ProbeClient

_METRICS = MetricNames(
    "sglang:token_usage",
    "sglang:prompt_tokens_total",
    "sglang:generation_tokens_total",
    "sglang:prefill_effective_tokens_total",
)
SGLANG = EngineKind("sglang", "SGLang", _METRICS, fixed_role=True, recomputes=False)

_NO_MESSAGES = (
    "/v1/messages needs SGLang decode engines that run a current kvferry transfer backend with"
    " --enable-metrics. Any other may report an aborted message as a finished turn."
)


class SglangBackend(EngineBackend):
    """Neither of SGLang's two engines can serve alone, so a request needs one of each role."""

    kind = SGLANG
    handoff = "required"

    async def describe(self, client: ProbeClient, role: Role) -> ServerInfo:
        return await read_server_info(client, role)

    async def send_adapter_order(
        self, client: ProbeClient, order: AdapterOrder, current: str | None
    ) -> None:
        await send_order(client, order, current)

    def health_path(self, core_answers: bool) -> str:
        # SGLang's /health generates a token, and takes a second. A status port tells more.
        return "/ready" if core_answers else "/health"

    def accepts(self, request: ClientRequest) -> bool:
        return isinstance(request.body.api, Generate) or super().accepts(request)

    def model_of(self, body: Body) -> str | None:
        return listed_name(self.fleet.pool, super().model_of(body), lora_path_of(body))

    def priority_sign(self, details: ServerInfo) -> int:
        return 1 if details.schedule_low_priority_values_first else -1

    def rank_choice(self, details: ServerInfo) -> RankChoice:
        has_cache = not details.disable_radix_cache
        # With no cache only the load counts, which SGLang knows better, if it is told to look.
        balances = details.load_balance_method in ("total_requests", "total_tokens")
        is_own = details.mode == "decode" and balances and not has_cache
        return RankChoice() if is_own else RankChoice(details.ranks, has_cache)

    def new_state(self, request: ClientRequest) -> RequestState:
        state = super().new_state(request)
        state.query.seqs = 1  # It is one choice, or SGLang will refuse it.
        state.adapter = adapter_of(self.fleet.pool, request.body)
        if isinstance(request.body.api, Messages):
            decodes = self.fleet.scheduler.ready(state.query, "decode")
            state.query.unsuited.update(one for one in decodes if not _serves_messages(one))
        return state

    async def serve(self, request: ClientRequest) -> web.StreamResponse:
        upstream, body = request.upstream, request.body
        check_model(self.fleet.pool, self.model_of(body))
        check_adapter(self.fleet.pool, body)
        if isinstance(body.api, Messages):
            self._check_messages(self.model_of(body))
        merger: Merger | None
        if isinstance(body.api, Generate):
            self._check_generate(body)
            prompts, is_list = split_generate(body)
            merger = GenerateMerger() if is_list else None
        else:
            samples = len((prompts := split_choices(body))[0])
            merger = ChoiceMerger(samples) if len(prompts) * samples > 1 else None
        if what := next(filter(None, (find_unsupported(one[0]) for one in prompts)), None):
            raise ApiError(400, "unsupported", f"SGLang cannot serve {what} across a handoff.")
        headers = without_routing(upstream.headers)
        request.upstream = replace(upstream, headers=headers, api=as_sglang_has(upstream.api))
        request.body = prompts[0][0]
        if merger is not None:
            return await MultiChoiceRequest(self, request, prompts, merger).run()
        return await run_attempts(SglangRunner(self.new_state(request), PromptPlacement()))

    def _check_messages(self, model: str | None) -> None:
        """An engine that is down counts too, for then the client should try again."""
        pool = self.fleet.pool
        engines = (one for one in pool.engines if model in one.models or model not in pool.models)
        if not any(map(_serves_messages, engines)):
            raise ApiError(400, "unsupported", _NO_MESSAGES)

    def _check_generate(self, body: Body) -> None:
        pool = self.fleet.pool
        engines = [engine for engine in pool.engines if engine.kind == self.kind.name]
        if not engines and pool.ready():
            raise ApiError(404, "not_found", "Only SGLang engines serve /generate.")
        # Its clients seldom name a model, and token ids mean other things to another.
        if body.model is None and len({e.models[0] for e in engines if e.models}) > 1:
            raise ApiError(400, "invalid_body", "There are several models, so name one in `model`.")
        if not self.can_serve(self.model_of(body)):
            raise no_engine()


def _serves_messages(engine: Engine) -> bool:
    details = engine.info.details
    return isinstance(details, ServerInfo) and details.reports_aborted_messages
