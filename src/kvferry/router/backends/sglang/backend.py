"""How the router probes SGLang engines, and which requests they can serve."""

import re
from dataclasses import replace

from aiohttp import web

from kvferry.router.api.body import Body
from kvferry.router.api.endpoints import Messages, Responses
from kvferry.router.api.errors import ApiError, UpstreamError
from kvferry.router.backends.base import EngineBackend
from kvferry.router.backends.sglang.bodies import split_choices
from kvferry.router.backends.sglang.choices import MultiChoiceRequest
from kvferry.router.backends.sglang.runner import PromptPlacement, SglangRunner
from kvferry.router.backends.sglang.server_info import ServerInfo, read_server_info
from kvferry.router.health.engine import EngineKind, Role
from kvferry.router.health.metrics import MetricNames
from kvferry.router.health.monitor import RankChoice
from kvferry.router.request.loop import run_attempts
from kvferry.router.request.state import ClientRequest
from kvferry.router.upstream.probe import ProbeClient

_METRICS = MetricNames(
    "sglang:token_usage", "sglang:prompt_tokens_total", "sglang:generation_tokens_total"
)
SGLANG = EngineKind("sglang", "SGLang", _METRICS, fixed_role=True, recomputes=False)

_ROUTING_HEADERS = ("x-override-", "x-data-parallel-rank")  # They would win over our fields.
_FAILURE = re.compile(rb'"error": ?\{"code": ?"server_error", ?"message": ?"(.{0,500})')


class SglangBackend(EngineBackend):
    """Neither of SGLang's two engines can serve alone, so a request needs one of each role."""

    kind = SGLANG
    handoff = "required"

    async def describe(self, client: ProbeClient, role: Role) -> ServerInfo:
        return await read_server_info(client, role)

    def health_path(self, core_answers: bool) -> str:
        # SGLang's /health generates a token, and takes a second. A status port tells more.
        return "/ready" if core_answers else "/health"

    def model_of(self, body: Body) -> str | None:
        model, known = super().model_of(body), self.fleet.pool.models
        base = (model or "").partition(":")[0]  # SGLang names an adapter as `base:adapter`.
        return base if model not in known and base in known else model

    def priority_sign(self, details: ServerInfo) -> int:
        return 1 if details.schedule_low_priority_values_first else -1

    def rank_choice(self, details: ServerInfo) -> RankChoice:
        has_cache = not details.disable_radix_cache
        # With no cache only the load counts, which SGLang knows better, if it is told to look.
        balances = details.load_balance_method in ("total_requests", "total_tokens")
        is_own = details.mode == "decode" and balances and not has_cache
        return RankChoice() if is_own else RankChoice(details.ranks, has_cache)

    async def serve(self, request: ClientRequest) -> web.StreamResponse:
        self._check_model(self.model_of(request.body))
        if what := _unsupported(request.body):
            raise ApiError(400, "unsupported", f"SGLang cannot serve {what} across a handoff.")
        upstream = request.upstream
        headers = {n: v for n, v in upstream.headers.items() if not n.startswith(_ROUTING_HEADERS)}
        api = _SglangResponses() if isinstance(upstream.api, Responses) else upstream.api
        prompts = split_choices(request.body)
        request.upstream, request.body = replace(upstream, headers=headers, api=api), prompts[0][0]
        if len(prompts) > 1 or len(prompts[0]) > 1:
            return await MultiChoiceRequest(self, request, prompts).run()
        return await run_attempts(SglangRunner(self.new_state(request), PromptPlacement()))

    def _check_model(self, model: str | None) -> None:
        """SGLang answers under any name, which is right only if the fleet has just one model."""
        if model is None or model in (pool := self.fleet.pool).models:
            return
        if len({engine.models[0] for engine in pool.engines if engine.models}) > 1:
            raise ApiError(404, "model_not_found", f"The model {model[:200]!r} does not exist.")


class _SglangResponses(Responses):
    """SGLang reports a failed handoff as a response that has failed, with status 200."""

    def is_aborted(self, data: bytes) -> bool:
        return b'"server_error"' in data and _FAILURE.search(data) is not None

    def abort_error(self, data: bytes) -> UpstreamError:
        return UpstreamError(f"its response failed: {_FAILURE.findall(data)[0]!r}")


def _unsupported(body: Body) -> str | None:
    if isinstance(body.api, Messages):
        return "/v1/messages"  # It has no fields for a room.
    if isinstance(body.api, Responses):
        given = [name for name in ("previous_response_id", "background") if body.has(name)]
        return f"`{given[0]}`" if given else None
    # Decode would answer without the prompt's logprobs, and not say so.
    lacks = body.has("prompt") and body.has("echo") and body.integer("logprobs")
    return "`echo` with `logprobs`" if lacks else None
