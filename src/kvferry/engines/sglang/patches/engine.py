"""What the plugin needs to know of SGLang's ranks and memory pools."""

from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.utils.network import NetworkAddress, get_local_ip_auto

from kvferry.engines.sglang.cache_layout import MemoryInfo, PagedCache
from kvferry.engines.sglang.patches.backend import KVManager
from kvferry.engines.sglang.patches.weights import read_weights
from kvferry.engines.sglang.plugin import PluginState, RankInfo
from kvferry.engines.sglang.settings import read_settings
from kvferry.errors import ConfigError
from kvferry.layout import Place
from kvferry.transfer.secret import load_secret


def open_plugin(queue: Any, manager: KVManager) -> PluginState:
    parallel, settings, scheduler = context.get_parallel(), read_settings(), queue.scheduler
    unsupported = {
        "--pp-size": parallel.pp_size > 1,
        "--attn-cp-size": parallel.attn_cp_size > 1,
        "--dcp-size": parallel.attn_dcp_size > 1,
        "--enable-hisparse": scheduler.enable_hisparse,
        "--enable-unified-memory": scheduler.enable_unified_memory,  # It moves pages on offer.
        "--enable-pd-role-switch": context.get_disagg().enable_pd_role_switch,
    }
    if flags := [flag for flag, is_set in unsupported.items() if is_set]:
        raise ConfigError(f"the kvferry backend does not support {', '.join(flags)}")
    place = Place(parallel.attn_tp_rank, parallel.attn_tp_size)
    dp_rank = parallel.attn_dp_rank if parallel.attn_dp_size > 1 else parallel.dp_rank or 0
    info = RankInfo(place, dp_rank, parallel.attn_tp_group.all_gather_object, get_local_ip_auto)
    pages = PagedCache(manager.kv_args, _memory(queue, manager.kv_args), place)
    return PluginState(
        manager.is_prefill, settings, info, pages, read_weights(scheduler, settings.weights_id)
    )


def _memory(queue: Any, args: Any) -> MemoryInfo:
    heads: dict[int, int] = {}
    pool: Any
    for outer in (queue.token_to_kv_pool, queue.draft_token_to_kv_pool):
        for pool in (outer, *(getattr(outer, f"{n}_kv_pool", None) for n in ("full", "swa"))):
            if type(pool) is MHATokenToKVPool and pool.kv_cache_layout == "nhd":
                heads |= {one.data_ptr(): pool.head_num for one in pool.k_buffer + pool.v_buffer}
            elif isinstance(pool, MLATokenToKVPool):  # One head, whole on every rank.
                heads |= {one.data_ptr(): 1 for one in pool.kv_buffer}
    pool = getattr(queue.token_to_kv_pool, "full_kv_pool", queue.token_to_kv_pool)
    traits = {
        "dtype": str(queue.scheduler.model_config.dtype).removeprefix("torch."),
        "kv_cache_dtype": str(pool.dtype).removeprefix("torch."),
        "pool": type(pool).__name__,
        "kv_cache_layout": [getattr(pool, "kv_cache_layout", None), args.swa_kv_cache_layout],
    }
    device = queue.scheduler.req_to_token_pool.req_to_token.device
    return MemoryInfo(device, queue.metadata_buffers.output_ids.device, heads, traits)


def own_bootstrap_address() -> tuple[str, int]:
    host, parallel = context.get_serving().host, context.get_parallel()
    if parallel.nnodes > 1:
        host = NetworkAddress.parse(parallel.dist_init_addr).host
    elif not load_secret().permits(host):
        host = "127.0.0.1"
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return host, context.get_disagg().disaggregation_bootstrap_port
