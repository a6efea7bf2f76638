"""What the plugin needs to know of SGLang's ranks, and which of its buffers each one moves."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.utils.network import NetworkAddress, get_local_ip_auto

from kvferry.engines.sglang import BACKEND_NAME
from kvferry.engines.sglang.cache_layout import BufferInfo, MemoryInfo, PagedCache, WholeRing
from kvferry.engines.sglang.patches.backend import KVManager
from kvferry.engines.sglang.patches.pools import PoolBuffer, describe_buffers, full_attention_pool
from kvferry.engines.sglang.patches.weights import draft_path, read_weights
from kvferry.engines.sglang.plugin import PluginState, RankInfo
from kvferry.engines.sglang.settings import read_settings
from kvferry.errors import ConfigError
from kvferry.layout import Place, Shard
from kvferry.transfer.secret import load_secret

_Buffers = dict[int, PoolBuffer]


def open_plugin(queue: Any, manager: KVManager) -> PluginState:
    settings, info = read_settings(), read_rank()
    pages = read_cache(queue, manager.kv_args, info, manager.is_prefill)
    weights = read_weights(queue.scheduler, settings.weights_id)
    return PluginState(manager.is_prefill, settings, info, pages, weights)


def read_rank() -> RankInfo:
    """Prefill's CP ranks divide the layers that they send, so to a receiver they are stages."""
    parallel = context.get_parallel()
    stage = parallel.pp_rank * parallel.attn_cp_size + parallel.attn_cp_rank
    stages = parallel.pp_size * parallel.attn_cp_size
    place = Place(parallel.attn_tp_rank, parallel.attn_tp_size, stage, stages)
    dp_rank = parallel.attn_dp_rank if parallel.attn_dp_size > 1 else parallel.dp_rank or 0

    def gather(value: Any) -> list[Any]:
        values = [value]
        for group in (parallel.attn_tp_group, parallel.attn_cp_group, parallel.pp_group):
            if group.world_size > 1:
                values = [one for some in group.all_gather_object(values) for one in some]
        return values

    return RankInfo(place, dp_rank, gather, get_local_ip_auto, parallel.pp_size)


def read_cache(queue: Any, args: Any, info: RankInfo, is_prefill: bool) -> PagedCache:
    """All of an engine's ranks call this together. Raises ConfigError for what cannot work."""
    parallel, scheduler = context.get_parallel(), queue.scheduler
    _refuse_flags(scheduler, is_prefill)
    held = describe_buffers(queue, args, info.place.ranks)
    _refuse_caches(queue, held)
    moved = _own_share(held)
    on_ranks = info.gather(list(moved.values()))
    on_stages = [one for some in on_ranks[:: info.place.ranks] for one in some]
    if info.place.stages > 1:
        _refuse_unnamed(on_stages)
    algorithm, ring = scheduler.spec_algorithm, queue.draft_kv_ring
    pool, aux = full_attention_pool(queue.token_to_kv_pool), queue.metadata_buffers
    gives_first_token = parallel.pp_rank == parallel.pp_size - 1 and parallel.attn_cp_rank == 0
    runs_draft = algorithm.has_draft_model()
    memory = MemoryInfo(
        device=scheduler.req_to_token_pool.req_to_token.device,
        aux_device=aux.output_ids.device,
        buffers={address: _with_shard(queue, one) for address, one in moved.items()},
        traits=_traits(scheduler, pool, args),
        hidden_states_at=args.aux_data_ptrs.index(aux.output_hidden_states.data_ptr()),
        state_kinds=list({one.kind for one in on_stages if not one.info.is_draft} - {"kv"}),
        has_aux=gives_first_token or not is_prefill,
        has_draft=runs_draft or draft_path() is not None,
        # The others only guess worse without the prompt's cache. These also read its bounds.
        is_draft_optional=runs_draft and not is_prefill and not algorithm.is_dflash_family(),
        shards=parallel.attn_dcp_size,
        windows=_windows(queue),
        tail_slots=getattr(pool, "index_kpool", 1) + getattr(pool, "tail_extra_slots", 0),
        swa_ring_rows=getattr(pool, "unified_swa_ring_size", 0),
        draft_ring=WholeRing(ring.sink_rows, ring.rows_per_req) if ring and ring.paged else None,
    )
    return PagedCache(args, memory, info.place)


def own_bootstrap_address() -> tuple[str, int]:
    host, parallel = context.get_serving().host, context.get_parallel()
    if parallel.nnodes > 1:
        host = NetworkAddress.parse(parallel.dist_init_addr).host
    elif not load_secret().permits(host):
        host = "127.0.0.1"
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return host, context.get_disagg().disaggregation_bootstrap_port


def allow_decode_cp(check_arguments: Callable[[Any], None], server_args: Any) -> None:
    """SGLang allows --dcp-size on decode by a list of backends. "mori" is on no other list."""
    view = resolving_view(server_args)
    is_ours = view.disaggregation_transfer_backend == BACKEND_NAME
    if not (is_ours and view.disaggregation_mode == "decode" and view.dcp_size > 1):
        check_arguments(server_args)
        return
    declare_resolution(server_args, BACKEND_NAME, disaggregation_transfer_backend="mori")
    try:
        check_arguments(server_args)
    finally:
        declare_resolution(server_args, BACKEND_NAME, disaggregation_transfer_backend=BACKEND_NAME)


def _refuse(unsupported: dict[str, bool]) -> None:
    if found := [name for name, is_used in unsupported.items() if is_used]:
        raise ConfigError(f"the kvferry backend does not support {', '.join(found)}")


def _refuse_flags(scheduler: Any, is_prefill: bool) -> None:
    parallel, features = context.get_parallel(), context.get_exec().features
    _refuse(
        {
            "--attn-cp-size on a decode engine": parallel.attn_cp_size > 1 and not is_prefill,
            "--attn-cp-size with --dcp-size": min(parallel.attn_cp_size, parallel.attn_dcp_size)
            > 1,
            # The page's number, and not its place in the prompt, says which rank has it.
            "--enable-kv-cache-sharding": parallel.enable_kv_cache_sharding,
            # The same ranks then divide the recurrent state and not the KV.
            "prefill CP with linear attention": parallel.enable_cp_tp_group_sharing,
            # Two pages of a window may be one page of its ring.
            "--enable-encoder-swa-bounded-replay": features.enable_encoder_swa_bounded_replay,
            "--enable-hisparse": scheduler.enable_hisparse,
            "--enable-unified-memory": scheduler.enable_unified_memory,  # It moves pages on offer.
            "--enable-pd-role-switch": context.get_disagg().enable_pd_role_switch,
        }
    )


def _refuse_caches(queue: Any, buffers: _Buffers) -> None:
    parallel = context.get_parallel()
    if parallel.attn_dcp_size > 1:
        is_latent = isinstance(full_attention_pool(queue.token_to_kv_pool), MLATokenToKVPool)
        uncut = (one.kind for one in buffers.values() if one.kind != "kv" or not one.info.heads)
        _refuse(
            {"--dcp-size without MLA": not is_latent}
            | {f"--dcp-size with this model's {kind!r} cache": kind != "mamba" for kind in uncut}
        )
    if parallel.attn_cp_size > 1:
        # A draft's heads are divided among the CP ranks too.
        is_latent = isinstance(full_attention_pool(queue.draft_token_to_kv_pool), MLATokenToKVPool)
        drafts = [one.info for one in buffers.values() if one.info.is_draft]
        is_divided = not is_latent and not all(one.is_replicated for one in drafts)
        _refuse({"--attn-cp-size with a draft model that has no MLA": is_divided})


def _refuse_unnamed(buffers: list[PoolBuffer]) -> None:
    """A receiver must find each buffer on exactly one stage, by its layer."""
    counts = Counter(one.info.alias for one in buffers)
    is_unnamed = context.get_parallel().pp_size > 1
    _refuse(
        {
            f"--pp-size or a layer split with this model's {one.kind!r} cache": True
            for one in buffers
            if counts[one.info.alias] > 1
            or (is_unnamed and one.layer is None and not one.info.is_draft)
        }
    )


def _own_share(buffers: _Buffers) -> _Buffers:
    """Unless SGLang splits the layers, each CP rank has all the KV, and sends a part of it."""
    parallel = context.get_parallel()
    if parallel.enable_dsa_cache_layer_split:
        return buffers
    return {
        address: one
        for at, (address, one) in enumerate(buffers.items())
        if parallel.attn_cp_rank == (at % parallel.attn_cp_size if one.kind == "kv" else 0)
    }


def _with_shard(queue: Any, buffer: PoolBuffer) -> BufferInfo:
    """Decode CP gives the ranks a token each in turn. Most drafts have all on every rank."""
    parallel = context.get_parallel()
    if buffer.kind != "kv" or parallel.attn_dcp_size == 1:
        return buffer.info
    if buffer.info.is_draft and not queue.draft_token_to_kv_pool.rows_are_dcp_collapsed:
        return buffer.info
    return replace(buffer.info, shard=Shard(parallel.attn_dcp_rank, parallel.attn_dcp_size))


def _traits(scheduler: Any, pool: Any, args: Any) -> dict[str, object]:
    own_layout = args.kv_layout or getattr(pool, "kv_cache_layout", None)
    return {
        "dtype": str(scheduler.model_config.dtype).removeprefix("torch."),
        "kv_cache_dtype": str(pool.dtype).removeprefix("torch."),
        "pool": type(pool).__name__.removeprefix("LayerSplit"),
        "kv_cache_layout": [own_layout, args.swa_kv_cache_layout],
    }


def _windows(queue: Any) -> dict[str, int]:
    """How many of a request's last tokens move, where that is a setting."""
    scheduler = queue.scheduler
    storage = kv_storage_of(scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator)
    windows = {"swa": max(storage.retained_window_lengths().values(), default=0)}
    if queue.draft_kv_ring is not None:
        windows["draft_ring"] = queue.draft_kv_ring.window_left + 1
    return windows
