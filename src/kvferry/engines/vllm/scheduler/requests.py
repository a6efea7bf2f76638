"""What the connector reads from a vLLM request: transfer params, inputs and forced tokens."""

import copy
import hashlib
import re
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import torch

from kvferry.protocol.adapters import version_in
from kvferry.protocol.coordinator import BindingInputs
from kvferry.protocol.forcing import forcing_params, read_forcing

_SAMPLE_INDEX = re.compile(r"^(\d{1,6})_")
_PROMPT_INDEX = re.compile(r"-(\d{1,6})(?:-[0-9a-f]{8})?$")  # Before vLLM's own random suffix.


def transfer_params(request: Any) -> dict[str, Any]:
    params = request.kv_transfer_params
    # The prompt of a resumable request grows, so no binding would stay true.
    return params if isinstance(params, dict) and not request.resumable else {}


def inputs_of(request: Any, config: Any) -> BindingInputs:
    """A digest of all that shapes the request's KV cache: the scheduler's part of a binding."""
    parts = (
        _integers(request.prompt_token_ids),
        _integers(request.prompt_is_token_ids),
        _content(request.prompt_embeds),
        [describe_media(feature, config) for feature in request.mm_features],
        _text(request.cache_salt),
    )
    digest = hashlib.sha256(msgspec.msgpack.encode(parts)).digest()
    return BindingInputs(digest, adapter_of(request))


def adapter_of(request: Any) -> int | None:
    """The number by which the workers know the request's LoRA adapter."""
    return int(request.lora_request.lora_int_id) if request.lora_request else None


def prefix_root(request: Any) -> bytes:
    """What the chain of a request's prefix digests begins with."""
    lora = request.lora_request
    adapter = lora and (_text(lora.lora_name), str(version_in(lora.lora_path)))
    parts = "prefix", _text(request.cache_salt or None), adapter
    return hashlib.sha256(msgspec.msgpack.encode(parts)).digest()


def _text(text: str | None) -> bytes | str | None:
    return text and text.encode(errors="surrogatepass")


def _integers(values: Any) -> bytes | None:
    return None if values is None else np.asarray(values, "<i8").tobytes()


def describe_media(feature: Any, config: Any) -> tuple[object, ...]:
    # With both of these caches off, vLLM names media by a counter instead of by their content.
    media = config.model_config.multimodal_config
    counted = media and not media.mm_processor_cache_gb
    if counted and not config.cache_config.enable_prefix_caching:
        identity = _content({name: field.data for name, field in feature.data.items()})
    else:
        identity = feature.mm_hash or feature.identifier
    place = feature.mm_position
    return (
        feature.modality,
        identity,
        int(place.offset),
        int(place.length),
        _content(place.is_embed),
    )


def _content(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return str(value.dtype), tuple(value.shape), hashlib.sha256(data).digest()
    if isinstance(value, Mapping):
        return [(key, _content(value[key])) for key in sorted(value)]
    if isinstance(value, list | tuple):
        return [_content(item) for item in value]
    return value


def narrow_forcing(request: Any) -> None:
    """Give each choice of a replayed request its own row of forced tokens.

    vLLM makes a request of every sample of every prompt, all with the same params. Only their ids
    tell them apart, and a logits processor sees no id. A wrong row does no harm: the router checks.
    """
    forcing = read_forcing(request.kv_transfer_params)
    if forcing is None or len(forcing.rows) == 1 or request.sampling_params is None:
        return
    sample = _number(_SAMPLE_INDEX, request.request_id) if forcing.samples > 1 else 0
    prompt = (
        _number(_PROMPT_INDEX, request.request_id) if len(forcing.rows) > forcing.samples else 0
    )
    index = prompt * forcing.samples + sample
    own = request.kv_transfer_params | forcing_params(forcing.rows[index : index + 1])
    params = request.sampling_params = copy.copy(request.sampling_params)
    params.extra_args = params.extra_args | {"kv_transfer_params": own}
    request.kv_transfer_params = own


def _number(pattern: re.Pattern[str], request_id: str) -> int:
    return int(found[1]) if (found := pattern.search(request_id)) else 0
