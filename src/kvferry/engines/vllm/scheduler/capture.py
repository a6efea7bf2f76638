"""The offers of a capture engine, which offers the hidden states of every prompt."""

from typing import Any

from msgspec.structs import replace

from kvferry.engines.vllm.compat import skip_prefix_cache
from kvferry.engines.vllm.metadata import HiddenCache, Sources
from kvferry.engines.vllm.scheduler.context import SchedulerContext
from kvferry.engines.vllm.scheduler.offers import OfferScheduler
from kvferry.engines.vllm.scheduler.requests import adapter_of
from kvferry.protocol.capture import OWNER, Handle, digest_tokens, pack_tokens
from kvferry.protocol.coordinator import BindingInputs, FillOffer
from kvferry.protocol.ids import is_id


class CaptureScheduler(OfferScheduler):
    """Offers the cache group with the hidden states, and answers with a handle."""

    def __init__(self, context: SchedulerContext) -> None:
        super().__init__(context)
        self._sources: Sources = {}  # as the offering rank last reported them
        self._replies: list[tuple[Any, dict[str, Any]]] = []  # that have yet to leave the core

    def on_handshake(self, cache: HiddenCache) -> None:
        self._group, self._sources = cache.group, {None: cache.source}
        self._block_size = self._context.coverage.groups[cache.group].block_size

    def on_sources(self, sources: Sources) -> None:
        """vLLM finishes a step's requests first, and that step may have loaded their adapter."""
        has_changed = any(self._sources.get(key) != one for key, one in sources.items())
        self._sources |= sources
        for request, params in self._replies if has_changed else ():
            params["handle"] = self._handle(request, params["ticket"])
        self._replies.clear()

    def on_step(self, lacking_blocks: int, is_idle: bool) -> None:
        self._replies.clear()
        super().on_step(lacking_blocks, is_idle)

    def on_new_request(self, request: Any) -> None:
        if request.lora_request:
            # The cache knows an adapter by its name, under which it may have had other weights.
            skip_prefix_cache(request)
        if self._context.config.parallel_config.pipeline_parallel_size > 1:
            request.max_tokens = 1  # Earlier stages cannot follow the draft into an answer.
        super().on_new_request(request)

    def on_finished(
        self, request: Any, blocks: list[list[int]]
    ) -> tuple[bool, dict[str, Any] | None]:
        if beyond := _beyond_token_ids(request):
            return False, {"error": f"hidden states are not captured for requests with {beyond}"}
        return super().on_finished(request, blocks)

    @property
    def _truncates_prompt(self) -> bool:
        return False

    def _is_wanted(self, request: Any) -> bool:
        return not _beyond_token_ids(request)

    def _inputs(self, request: Any) -> BindingInputs:
        tokens = digest_tokens(pack_tokens(request.prompt_token_ids))
        return BindingInputs(tokens, adapter_of(request))

    def _owner(self, request: Any) -> str | None:
        owner = (request.sampling_params.extra_args or {}).get(OWNER)
        return owner if is_id(owner) else None

    def _tokens(self, request: Any) -> int:
        return int(request.num_prompt_tokens)

    def _fill(self, blocks: list[list[int]], tokens: int) -> FillOffer:
        return FillOffer([blocks[self._group][: -(-tokens // self._block_size)]], tokens)

    def _params(self, request: Any, ticket: str) -> dict[str, Any]:
        params = {"ticket": ticket, "handle": self._handle(request, ticket)}
        if (owner := self._owner(request)) is not None:
            params[OWNER] = owner
        self._replies.append((request, params))
        return params

    def _handle(self, request: Any, ticket: str) -> str:
        unknown = replace(self._sources[None], model_digest="")
        source = self._sources.get(adapter_of(request), unknown)
        tokens = pack_tokens(request.prompt_token_ids)
        return Handle(ticket, source, self._block_size, tokens).encode()


def _beyond_token_ids(request: Any) -> str | None:
    """A trainer's binding covers token ids and weights, so nothing else may shape the states."""
    others = {
        "media": request.mm_features,
        "embeddings": request.prompt_embeds is not None,
        "a prompt that grows": request.resumable,
    }
    return next((name for name, is_there in others.items() if is_there), None)
