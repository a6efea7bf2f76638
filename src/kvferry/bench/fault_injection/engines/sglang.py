"""SGLang engines in a chaos run."""

import json
import math
from dataclasses import replace
from typing import Annotated, Any

import msgspec

from kvferry.bench.client import get
from kvferry.bench.fault_injection.engines.base import EngineSetup
from kvferry.bench.fault_injection.metrics import TIMEOUT_S, CacheMetrics
from kvferry.bench.fault_injection.workload import (
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    Case,
    make_generate_cases,
    unstreamed,
)
from kvferry.engines.sglang.settings import VARIABLE as SETTINGS_VARIABLE
from kvferry.launch.engines.base import EnginePlan
from kvferry.launch.engines.flags import EngineFlags
from kvferry.launch.engines.sglang import read_flags, read_settings

_TOKENS_FLAG, _PAGE_FLAG = "--max-total-tokens", "--page-size"
_CHUNK_TOKENS = 64  # So that most prompts are handed off in several chunks.
# With SGLang's 512, a small cache would take one request at a time, and never retract one.
_RESERVED_TOKENS = 8


class _RankLoad(msgspec.Struct):
    num_used_tokens: int
    max_total_num_tokens: Annotated[int, msgspec.Meta(gt=0)]


class _Loads(msgspec.Struct):
    loads: Annotated[list[_RankLoad], msgspec.Meta(min_length=1)]


class SglangSetup(EngineSetup):
    """Its settings are in KVFERRY_SGLANG, and a block is a page."""

    core_title = "sglang::scheduler"
    serves_alone = False
    agents = ((COMPLETIONS, True),) * 4
    size_flags = (_TOKENS_FLAG, _PAGE_FLAG, "--context-length", "--mem-fraction-static")

    def make_cases(self) -> list[Case]:
        """Streams of messages and responses cannot be resumed, for lack of token ids."""
        cases = [
            unstreamed(case) if case.path in (MESSAGES, RESPONSES) else case
            for case in super().make_cases()
        ]
        native = make_generate_cases(self.options.seed)
        if self.flags.has("--incremental-streaming-output"):  # `Answer` reads cumulative ones.
            native = list(map(unstreamed, native))
        return cases + native

    def behind_proxy(self, plan: EnginePlan, port: int, proxy_port: int) -> EnginePlan:
        settings = read_settings(plan.env) | {"port": port, "advertised_port": proxy_port}
        return replace(plan, env=plan.env | {SETTINGS_VARIABLE: json.dumps(settings)})

    async def read_metrics(self, url: str) -> CacheMetrics:
        """SGLang's own gauge would hide a leak: it is rounded, and stale while a request hangs."""
        text = (await get(f"{url}/metrics", self.api_key, TIMEOUT_S)).decode()
        body = await get(f"{url}/v1/loads", self.api_key, TIMEOUT_S)
        ranks = msgspec.json.decode(body, type=_Loads).loads
        usage = max(rank.num_used_tokens / rank.max_total_num_tokens for rank in ranks)
        return replace(CacheMetrics.parse(text), cache_usage=usage)

    def _read_user_config(self) -> tuple[EngineFlags, dict[str, Any]]:
        return read_flags(self.options.engine_flags), read_settings(self._env)

    def _block_tokens(self) -> int:
        return self.flags.count(_PAGE_FLAG)

    def _cache_flags(self, blocks: int) -> dict[str, str | None]:
        return {
            _TOKENS_FLAG: str(blocks * self._block_tokens()),
            "--chunked-prefill-size": str(math.lcm(_CHUNK_TOKENS, self._block_tokens())),
            "--num-reserved-decode-tokens": str(_RESERVED_TOKENS),
        }

    def _without_kvferry(self, plan: EnginePlan) -> EnginePlan:
        flags = read_flags(plan.flags, reserved={})
        ours = (name for name in flags.names if name.startswith("--disaggregation-"))
        env = {name: value for name, value in plan.env.items() if name != SETTINGS_VARIABLE}
        return replace(plan, flags=flags.words(*ours), env=env)
