"""The choices of a /generate request, and one reply from theirs. No I/O."""

import re
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec import Raw

from kvferry.router.api import lenient_json, sse
from kvferry.router.api.body import Body
from kvferry.router.api.errors import ApiError, UpstreamError
from kvferry.router.backends.sglang.bodies import (
    ROUTING_FIELDS,
    check_choices,
    for_each_prompt,
    sample_seed,
)

# Meant for SGLang's own components. They name addresses, or keep a request alive with no client.
_INTERNAL = (
    *("decode_tp_size", "http_worker_ipc", "lora_id", "background", "kv_hints", "encoder_urls"),
    *("encoder_handoff", "need_wait_for_mm_inputs", "num_items_assigned"),
)
# SGLang ignores these here, so they must not count as prompts or samples.
_OF_OTHER_APIS = ("n", "prompt", "prompt_embeds")
# How each kind of prompt begins if it is a batch.
_BATCH = {
    "text": re.compile(rb"\["),
    "input_ids": re.compile(rb"\[\s*\["),
    "input_embeds": re.compile(rb"\[\s*\[\s*\["),
}
_PER_MEDIUM = ("mm_hashes", "mm_content_hashes", "mm_routing_labels")
# In a batch, a list has one entry for each prompt.
_PER_PROMPT = (
    *_BATCH,
    *_PER_MEDIUM,
    *("image_data", "video_data", "audio_data", "sampling_params", "rid", "watermark"),
    *("return_logprob", "logprob_start_len", "top_logprobs_num", "return_hidden_states"),
    *("return_sampling_mask", "sampling_logprobs_mode", "custom_logit_processor", "lora_path"),
    *("extra_key", "cache_salt", "bidir_prefix_len", "decision_layout"),
    *("multi_item_delimiter_indices", "token_indices_to_pool"),
)
# These are read or written anew for each choice. All else is shared among them.
_PER_CHOICE = ("sampling_params", "rid", *_PER_MEDIUM)
_MAX_COPIED_BYTES = 64 << 20
_NO_OUTPUT = {
    "output_token_logprobs": b"[]",
    "output_top_logprobs": b"[]",
    "output_token_logprobs_length": b"0",
}
_Fields = dict[str, Raw]
_decode_fields = msgspec.json.Decoder(_Fields).decode


def split_generate(body: Body) -> tuple[list[list[Body]], bool]:
    """For each prompt, its samples. And whether the reply is a list, even if of one."""
    absent = (name for name in _BATCH if not body.has(name))
    body = body.without(*ROUTING_FIELDS, *_INTERNAL, *_OF_OTHER_APIS, *absent).with_prompt({})
    given = [name for name in _BATCH if body.has(name)]
    batches = _batches(body)
    if is_batch := bool(batches):
        if single := next((name for name in given if name not in batches), None):
            message = f"`{batches[0]}` is a list of prompts, so `{single}` must be one too."
            raise ApiError(400, "invalid_body", message)
        prompts = _each_prompt(body, batches[0], body.count_entries(batches[0]))
    else:
        prompts = for_each_prompt(body, 1, _lists(body, ("sampling_params",)))
    if len(counts := {_count_samples(one) for one in prompts}) > 1:
        raise ApiError(400, "invalid_body", "`n` must be the same for all prompts.")
    if (samples := counts.pop()) == 1:
        return [[one] for one in prompts], is_batch
    check_choices(body, samples * len(prompts))
    _check_copies(samples * sum(len(one.raw("sampling_params")) for one in prompts))
    return [[_sample(one, index) for index in range(samples)] for one in prompts], True


def wants_prompt_logprobs(body: Body) -> bool:
    start = body.integer("logprob_start_len")
    return body.has("return_logprob") and start is not None and start >= 0


def with_prompt_logprobs(reply: bytes, prefill_reply: bytes) -> bytes:
    """Only the prefill engine has computed them."""
    try:
        known = _decode_fields(_decode_fields(prefill_reply)["meta_info"])
        fields = _decode_fields(reply)
        meta = _decode_fields(fields["meta_info"])
    except (ValueError, KeyError) as error:
        raise UpstreamError(f"the prompt's logprobs cannot be read: {error!r}") from None
    meta |= {name: value for name, value in known.items() if name.startswith("input_")}
    if bytes(fields.get("output_ids", b"")) == b"[]":  # Yet prefill has sampled a token.
        meta |= {name: Raw(none) for name, none in _NO_OUTPUT.items() if name in meta}
    return msgspec.json.encode({**fields, "meta_info": meta})


class GenerateMerger:
    """Each choice stays a reply of its own, in a list or with its index."""

    def whole(self, replies: Sequence[bytes]) -> bytes:
        return b"[%b]" % b",".join(replies)

    def events(self, index: int, data: bytes) -> bytes:
        objects = (one for one in sse.payloads(data) if one.endswith(b"}"))
        return b"".join(b'data: %b,"index":%d}%b' % (one[:-1], index, sse.END) for one in objects)

    def last_events(self) -> bytes:
        return b""


def _batches(body: Body) -> list[str]:
    """The prompt fields that SGLang would take for a batch."""
    return [name for name, start in _BATCH.items() if start.match(body.raw(name))]


def _lists(body: Body, names: Sequence[str]) -> list[str]:
    """SGLang takes an empty list of media for none."""
    return [name for name in names if (raw := body.raw(name))[:1] == b"[" and raw[1:-1].strip()]


def _each_prompt(body: Body, name: str, count: int) -> list[Body]:
    check_choices(body, count)
    lists = _lists(body, _PER_PROMPT)
    _check_copies(count * sum(len(body.raw(one)) for one in _PER_CHOICE if one not in lists))
    # SGLang works out a batch's `modalities` itself.
    prompts = for_each_prompt(body.without("modalities"), count, lists)
    nested = (field for one in prompts for field in _batches(one))
    if wrong := next(nested, None) if count else name:
        raise ApiError(400, "invalid_body", f"`{wrong}` must be one prompt or a list of prompts.")
    rid = next(sse.decoded_whole(body.raw("rid"), str), None)
    return [_as_single(one, rid and f"{rid}_{index}") for index, one in enumerate(prompts)]


def _as_single(body: Body, rid: str | None) -> Body:
    """In a batch, a prompt's only medium needs no list."""
    bare = {name: [Raw(raw)] for name in _PER_MEDIUM if (raw := body.raw(name))[:1] == b'"'}
    return body.changed({**bare, "rid": rid} if rid else bare)


def _check_copies(size_bytes: int) -> None:
    if size_bytes > _MAX_COPIED_BYTES:
        message = f"The choices' own parameters together are over {_MAX_COPIED_BYTES} bytes."
        raise ApiError(400, "too_many_choices", message)


def _sampling_params(body: Body) -> _Fields:
    with suppress(ValueError):
        return lenient_json.decode_fields(body.raw("sampling_params"))
    return {}


def _count_samples(body: Body) -> int:
    """What SGLang will refuse counts as one, for it to say why."""
    params = _sampling_params(body)
    is_beam_search = (_integer(params, "beam_width") or 1) > 1
    return 1 if is_beam_search else max(_integer(params, "n") or 1, 1)


def _sample(body: Body, index: int) -> Body:
    params = _sampling_params(body)
    own: dict[str, object] = {"n": 1}
    if index and (seed := _integer(params, "sampling_seed")) is not None:
        own["sampling_seed"] = sample_seed(seed, index)
    return body.without("rid").changed({"sampling_params": params | own})


def _integer(params: _Fields, name: str) -> int | None:
    return next(sse.decoded_whole(bytes(params.get(name, b"")), int), None)
