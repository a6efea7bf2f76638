"""Every route of vLLM and SGLang: those that the router serves, and those that it withholds."""

from kvferry.router.api.endpoints import Api, Chat, Cohere, Completions, Messages, Responses
from kvferry.router.api.generate import Generate
from kvferry.router.api.tokens import Tokens

PLAIN = Api()

GENERATING: dict[str, Api] = {
    "/v1/completions": Completions(),
    "/v1/chat/completions": Chat(),
    "/v1/responses": Responses(),
    "/v1/messages": Messages(),
}

VLLM_ONLY: dict[str, Api] = {"/inference/v1/generate": Tokens()}
SGLANG_ONLY: dict[str, Api] = {"/generate": Generate()}

# These run on one engine.
_ONE_ENGINE = (
    *("/tokenize", "/detokenize", "/v1/tokenize", "/v1/detokenize", "/v1/messages/count_tokens"),
    *("/v1/chat/completions/batch", "/generative_scoring", "/v1/decisions", "/v1/systemone"),
    *("/v1/embeddings", "/v2/embed", "/encode", "/pooling", "/classify", "/v1/classify"),
    *("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
    *(f"{path}/render" for path in (*GENERATING, "/cohere/v2/chat")),
    *("/v1/completions/derender", "/v1/chat/completions/derender"),
)

WITH_JSON: dict[str, Api] = {
    **GENERATING,
    **VLLM_ONLY,
    **SGLANG_ONLY,
    **dict.fromkeys(_ONE_ENGINE, PLAIN),
    "/cohere/v2/chat": Cohere(),
}

ALSO_BY_PUT = ("/generate", "/encode", "/classify", "/v1/rerank")  # As SGLang takes them.

# The router cannot tell which engine these are for, so it asks until one does not answer 404.
_ID = "{id:[A-Za-z0-9_-]+}"
OPAQUE = (
    ("GET", "/version"),
    ("GET", "/tokenizer_info"),
    ("GET", f"/v1/responses/{_ID}"),
    ("POST", f"/v1/responses/{_ID}/cancel"),
    ("POST", "/v1/audio/transcriptions"),
    ("POST", "/v1/audio/translations"),
)

# By paragraph: those that control an engine, its caches, and its weights; those that describe one
# engine; and sessions, WebSockets, other platforms' APIs, and SGLang's parsers.
WITHHELD = frozenset(
    """
    /abort_request /abort_requests /inference/v1/abort_requests /pause /resume /is_paused
    /pause_generation /continue_generation /slow_down /pd_role_switch /set_internal_state
    /sleep /wake_up /is_sleeping /release_kv_cache_memory /release_memory_occupation
    /resume_memory_occupation /checkpoint/prepare /checkpoint/restore /checkpoint/status
    /scale_elastic_ep /is_scaling_elastic_ep /collective_rpc /freeze_gc
    /fault_tolerance/apply /fault_tolerance/status /v1/fault_tolerance/apply
    /v1/fault_tolerance/status

    /reset_prefix_cache /reset_mm_cache /reset_encoder_cache /flush_cache /hicache/storage-backend
    /hicache/storage-backend/clear /get_hicache_l3_cache_layout /unified-cache/external-linker
    /add_external_corpus /remove_external_corpus /list_external_corpora

    /v1/load_lora_adapter /v1/unload_lora_adapter /load_lora_adapter /unload_lora_adapter
    /adapters /adapters/{adapter_name}
    /load_lora_adapter_from_tensors /init_weight_transfer_engine /shutdown_weight_transfer_engine
    /start_weight_update /start_draft_weight_update /update_weights /finish_weight_update
    /update_weight_version /weight_info /weight_checker /weights_checker /get_world_size
    /get_weights_by_name /update_weights_from_disk /update_weights_from_tensor
    /update_weights_from_distributed /update_weights_from_ipc /begin_weight_update
    /end_weight_update /plugin_weight_update /init_weights_update_group
    /destroy_weights_update_group /init_weights_send_group_for_remote_instance
    /send_weights_to_remote_instance /remote_instance_transfer_engine_info
    /get_remote_instance_transfer_engine_info /get_transfer_engine_info
    /register_transfer_engine_info

    /ready /readyz /health_generate /load /v1/loads /server_info /get_server_info /model_info
    /get_model_info /kv_event_sources /start_profile /stop_profile /set_trace_level
    /configure_logging /dumper/{method} /start_expert_distribution_record
    /stop_expert_distribution_record /dump_expert_distribution_record
    /openapi.json /docs /docs/oauth2-redirect /redoc

    /open_session /close_session /v1/realtime /ping /invocations /vertex_generate
    /api/chat /api/generate /api/tags /api/show /parse_function_call /separate_reasoning
    """.split()  # noqa: SIM905
)


def api_at(path: str) -> Api:
    """The API whose shape the router's own errors have on this path, which may be no route."""
    if path.startswith("/v1/messages"):
        return GENERATING["/v1/messages"]
    return WITH_JSON.get("/cohere/v2/chat" if path.startswith("/cohere/") else path, PLAIN)
