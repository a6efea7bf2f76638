"""The bodies that start a stream so that it can be resumed, and those that resume it. No I/O."""

import secrets
from collections.abc import Mapping

import msgspec

from kvferry.protocol.forcing import forcing_params
from kvferry.router.api.body import Body
from kvferry.router.request.resume.transcript import Transcript

_LIMITS = ("max_tokens", "max_completion_tokens")

# These treat a token alike whether it is in the prompt or in the output. A field that is not
# listed, as one that a later vLLM adds, is taken to have state.
_STATELESS = frozenset(
    (
        *("model", "prompt", "messages", "stream", "stream_options", "min_tokens", *_LIMITS),
        *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "logit_bias"),
        *("allowed_token_ids", "ignore_eos", "stop_token_ids", "skip_special_tokens"),
        *("chat_template_kwargs", "add_generation_prompt", "add_special_tokens"),
        *("include_reasoning", "reasoning_effort", "return_token_ids"),
        *("user", "metadata", "store", "priority", "cache_salt", "request_id"),
    )
)
# Many clients send every field that they know, with the value that turns it off.
_OFF: Mapping[str, tuple[bytes, ...]] = {
    "n": (b"1",),
    "presence_penalty": (b"0", b"0.0"),
    "frequency_penalty": (b"0", b"0.0"),
    "stop": (b"[]",),
    "tools": (b"[]",),
}


class _Part(msgspec.Struct):
    type: str


class _Message(msgspec.Struct):
    content: str | list[_Part] | None = None


def extra_fields(body: Body, is_chat: bool) -> dict[str, object]:
    """What every attempt of a stream has in addition to the client's fields."""
    # With ids, vLLM echoes no text. And it keeps them back along with reasoning that is not wanted.
    has_ids = body.has("return_token_ids")
    no_ids = not is_chat and body.has("echo") and not has_ids
    fields: dict[str, object] = {} if has_ids or no_ids else {"return_token_ids": True}
    if (no_ids or body.raw("include_reasoning") == b"false") and not body.has("seed"):
        fields["seed"] = secrets.randbits(31)  # So that a replay samples the same tokens.
    return fields


def is_plain(body: Body, is_chat: bool) -> bool:
    """Whether nothing but the answer's tokens decides how it goes on."""
    if not all(_is_stateless(body, name) for name in body.names):
        return False
    # The limit of completions has a default, which would start anew.
    return _has_only_text(body) if is_chat else body.prompts == 1 and body.has("max_tokens")


def plain_text(transcript: Transcript) -> str | None:
    """The answer so far, if it is one open text whose tokens are known."""
    seen = transcript.choices.get(0)
    if seen is None or seen.finished or not seen.tokens or not transcript.prompt:
        return None
    texts = seen.texts()
    return "".join(texts.values()) if texts.keys() <= {("text",), ("content",)} else None


def spells(sent: str, detokenized: str | None) -> bool:
    # SentencePiece drops the space before the first word.
    return detokenized is not None and sent in (detokenized, f" {detokenized}")


def limits_after(body: Body, tokens: int) -> dict[str, object]:
    return {
        name: max(count - tokens, 0)
        for name in (*_LIMITS, "min_tokens")
        if (count := body.integer(name)) is not None
    }


def continuation(body: Body, transcript: Transcript, is_chat: bool) -> Body:
    """One prefill of the prompt and the output, and then only the tokens that are left."""
    output = transcript.choices[0].tokens
    ids, fields = (transcript.prompt + output).tolist(), limits_after(body, len(output))
    if is_chat:
        return body.changed(fields, {"prompt_token_ids": ids})
    return body.changed(fields | {"prompt": ids})


def replay(body: Body, transcript: Transcript) -> Body:
    """The same request, with the tokens that each choice must begin with."""
    samples, seen = body.samples, transcript.choices
    indexes = range(samples * body.prompts)
    rows = [seen[index].tokens.tolist() if index in seen else [] for index in indexes]
    return body.changed({}, forcing_params(rows, samples)) if any(rows) else body


def _is_stateless(body: Body, name: str) -> bool:
    if name == "seed" and body.raw("temperature") in (b"0", b"0.0"):
        return True
    if name in (*_LIMITS, "min_tokens") and body.has(name):
        return body.integer(name) is not None
    return name in _STATELESS or not body.has(name) or body.raw(name) in _OFF.get(name, ())


def _has_only_text(body: Body) -> bool:
    try:
        messages = msgspec.json.decode(body.raw("messages"), type=list[_Message])
    except ValueError:
        return False
    lists = [one.content for one in messages if isinstance(one.content, list)]
    return all(part.type == "text" for parts in lists for part in parts)
