"""vLLM engines in a chaos run."""

import json
from dataclasses import replace
from typing import Any

from kvferry.bench.client import get
from kvferry.bench.fault_injection.engines.base import EngineSetup
from kvferry.bench.fault_injection.metrics import TIMEOUT_S, CacheMetrics
from kvferry.bench.fault_injection.plan import Feature
from kvferry.engines.vllm import CONNECTOR_NAME
from kvferry.errors import ConfigError
from kvferry.launch.engines.base import EnginePlan
from kvferry.launch.engines.flags import EngineFlags, merged

_BLOCKS_FLAG = "--num-gpu-blocks-override"
_LENGTH_FLAG = "--max-model-len"
_CPU_BLOCK_TOKENS, _GPU_BLOCK_TOKENS = 128, 16  # vLLM's defaults.
_TRANSFER_FLAG = "--kv-transfer-config"
_EXTRA = "kv_connector_extra_config"
# About the time until a pull arrives, so that some offers are spilled and some are not.
_SPILL = {"spill_bytes": 256 << 20, "spill_after_s": 0.01}


class VllmSetup(EngineSetup):
    """Its settings are in --kv-transfer-config."""

    core_title = "::EngineCore"
    serves_alone = True
    size_flags = (
        *(_BLOCKS_FLAG, _LENGTH_FLAG, "--block-size"),
        *("--kv-cache-memory-bytes", "--gpu-memory-utilization"),
    )

    @property
    def api_key(self) -> str | None:
        return super().api_key or self._env.get("VLLM_API_KEY")

    @property
    def features(self) -> frozenset[Feature]:
        is_sharing = bool(self.settings.get("share_prefixes", True))
        is_on: dict[Feature, bool] = {
            "overlap": self.flags.count("--data-parallel-size") == 1,
            "spill": self.settings.keys().isdisjoint(_SPILL),
            "fetch": is_sharing and not self.flags.has("--no-enable-prefix-caching"),
            "journal": True,
        }
        return frozenset(feature for feature in is_on if is_on[feature])

    def behind_proxy(self, plan: EnginePlan, port: int, proxy_port: int) -> EnginePlan:
        flags, config = _split_connector(plan)
        # Only prefill engines spill, so that a change of roles also tests engines that cannot.
        if plan.role == "prefill":
            config = merged({_EXTRA: _SPILL}, config)
        config = merged(config, {_EXTRA: {"port": port, "advertised_port": proxy_port}})
        return replace(plan, flags=[*flags, _TRANSFER_FLAG, json.dumps(config)])

    async def read_metrics(self, url: str) -> CacheMetrics:
        text = (await get(f"{url}/metrics", self.api_key, TIMEOUT_S)).decode()
        return CacheMetrics.parse(text, "vllm:kv_cache_usage_perc", "kvferry_spilled_bytes")

    def _read_user_config(self) -> tuple[EngineFlags, dict[str, Any]]:
        flags = EngineFlags(self.options.engine_flags)
        config = flags.json_object(_TRANSFER_FLAG)
        is_ours = config.get("kv_connector", CONNECTOR_NAME) == CONNECTOR_NAME
        if not is_ours or flags.has("--kv-offloading-size"):
            raise ConfigError(f"a chaos run needs {CONNECTOR_NAME} as the only connector")
        if flags.has("--disable-log-stats"):
            raise ConfigError("--disable-log-stats would hide the metrics that a chaos run checks")
        if not isinstance(settings := config.get(_EXTRA, {}), dict):
            raise ConfigError(f"{_EXTRA} must be a JSON object, not {settings!r}")
        return flags, settings

    def _block_tokens(self) -> int:
        return _GPU_BLOCK_TOKENS if self.machine.gpus else _CPU_BLOCK_TOKENS

    def _cache_flags(self, blocks: int) -> dict[str, str | None]:
        # vLLM keeps one block for itself.
        return {_BLOCKS_FLAG: str(blocks + 1), _LENGTH_FLAG: "auto"}

    def _without_kvferry(self, plan: EnginePlan) -> EnginePlan:
        return replace(plan, flags=_split_connector(plan)[0])


def _split_connector(plan: EnginePlan) -> tuple[list[str], dict[str, Any]]:
    at = plan.flags.index(_TRANSFER_FLAG)
    return [*plan.flags[:at], *plan.flags[at + 2 :]], json.loads(plan.flags[at + 1])
