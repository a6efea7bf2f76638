"""What a handoff needs to know of SGLang's `Req`."""

import hashlib
from array import array
from typing import Any

import msgspec

from kvferry.engines.sglang.handoff import (
    HandoffRequest,
)
from kvferry.engines.sglang.patches.weights import loaded_adapters
from kvferry.errors import Failure, TransferError

# These shape neither the cache nor the first token, so a router may change them for one engine.
_UNBOUND = (
    *("max_new_tokens", "n", "stream_interval", "skip_special_tokens", "no_stop_trim"),
    *("spaces_between_special_tokens", "stop", "stop_strs", "stop_str_max_len"),
    *("stop_regex", "stop_regex_strs", "stop_regex_max_len"),
)
RECOMPUTED = "kvferry_recomputed"
_ANY_ROOM = 1 << 62


def handoff_request(
    req: Any, bootstrap_address: tuple[str, int], is_recomputed: bool
) -> HandoffRequest:
    room = req.bootstrap_room
    if not 0 < room < 1 << 63:  # SGLang stores it as unsigned, and 0 says that nothing has come.
        req.bootstrap_room = _ANY_ROOM
    tokens = array("q", req.origin_input_ids)
    tokens.extend(req.output_ids[:-1])  # of a retracted request; the last is yet to be computed
    inputs: bytes | TransferError
    try:
        inputs = _digest(req, tokens, is_recomputed)
    except (TypeError, ValueError, AttributeError) as error:
        inputs = TransferError(Failure.BINDING, f"cannot digest the request: {error!r:.200}")
    return HandoffRequest(bootstrap_address, room, inputs, len(tokens), req.lora_id, is_recomputed)


def _digest(req: Any, tokens: "array[int]", is_recomputed: bool) -> bytes:
    overrides = req.positional_embed_overrides
    media = [item.identity for item in getattr(req.multimodal_inputs, "mm_items", ())]
    if None in media:
        raise ValueError("one of its media has no identity")
    facts = [
        [tokens.tobytes(), req.token_type_ids, req.bidir_prefix_len, req.input_embeds, media],
        overrides and [overrides.positions, overrides.embeds.float().cpu().numpy().tobytes()],
        [req._user_cache_salt, _callers_key(req.extra_key, req), req.lora_id is not None],
        # A retracted request has its next token already, and drops the one that moves.
        None if is_recomputed else _first_token_inputs(req),
    ]
    return hashlib.sha256(msgspec.json.encode(facts, order="deterministic")).digest()


def _first_token_inputs(req: Any) -> list[Any]:
    sampling = msgspec.structs.asdict(req.sampling_params)
    sampling = {name: value for name, value in sampling.items() if name not in _UNBOUND}
    sampling["min_new_tokens"] = sampling["min_new_tokens"] > 0  # Prefill cuts it to 1.
    if custom := sampling["custom_params"]:
        sampling["custom_params"] = {name: custom[name] for name in custom if name != "__req__"}
    logprobs = req.return_logprob and [req.logprob.top_logprobs_num]
    masks = req.return_sampling_mask and req.sampling_logprobs_mode
    return [sampling, logprobs, masks, req.custom_logit_processor, req.require_reasoning]


def _callers_key(extra_key: str | None, req: Any) -> str | None:
    """SGLang appends the adapter's id, which each engine makes up for itself."""
    return (extra_key or "").removesuffix(req.lora_id or "") or None


def recompute_body(req: Any, scheduler: Any) -> dict[str, Any]:
    body: dict[str, Any] = req.build_rebootstrap_payload()
    body["sampling_params"]["custom_params"] = {RECOMPUTED: True}
    body["extra_key"] = _callers_key(body["extra_key"], req)
    body["cache_salt"] = req._user_cache_salt
    if adapter := loaded_adapters(scheduler).get(req.lora_id):
        body["lora_path"] = adapter.lora_name
    return body
