"""The flags that make an engine capture hidden states, from the model's `config.json`."""

import json
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvferry.errors import ConfigError
from kvferry.launch.flags import EngineFlags

LENGTH_FLAG = "--max-model-len"
LAST = "last"

_DEPTHS = ("num_hidden_layers", "n_layer", "num_layers")
_POSITIONS = "max_position_embeddings"
# Addresses that are reserved for documentation.
_ELSEWHERE = {"0.0.0.0": (socket.AF_INET, "192.0.2.1"), "::": (socket.AF_INET6, "2001:db8::1")}


def read_config(model: str, revision: str | None) -> dict[str, Any]:
    try:
        path = Path(model, "config.json")
        if not Path(model).exists():
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(model, "config.json", revision=revision))
        return dict(json.loads(path.read_bytes()))
    except Exception as error:  # The Hub's library has many.
        raise ConfigError(f"cannot read the config.json of {model}: {error}") from None


def choose_layers(config: Mapping[str, Any], given: str | None) -> list[int]:
    """Layer i stands for what enters it, and the number of layers for what leaves the last."""
    text = config.get("text_config") or config
    if (depth := next((text[name] for name in _DEPTHS if name in text), None)) is None:
        raise ConfigError(f"the model's config.json has no {_DEPTHS[0]}")
    if given is None:  # EAGLE-3's three, which fall together in a very shallow model.
        return sorted({id for id in (2, depth // 2, depth - 3, depth) if 0 <= id <= depth})
    words = [str(depth) if word.strip() == LAST else word.strip() for word in given.split(",")]
    ids = {int(word) for word in words if word.isdecimal() and int(word) <= depth}
    if len(ids) < len(words):
        wanted = f"different numbers from 0 to {depth}, or `{LAST}`, between commas"
        raise ConfigError(f"--layers must be {wanted}, not {given!r}")
    return sorted(ids)


def capture_flags(config: Mapping[str, Any], layers: Sequence[int], user: EngineFlags) -> list[str]:
    """They go after the user's."""
    draft = {"hf_config": {"eagle_aux_hidden_state_layer_ids": list(layers)}}
    method = {"method": "extract_hidden_states", "num_speculative_tokens": 1}
    speculative = json.dumps(method | {"draft_model_config": draft})
    return [*_one_more_position(config, user), "--speculative-config", speculative]


def sender_address(router_host: str) -> dict[str, str]:
    """A trainer pulls straight from the engine, so that must be as reachable as the router."""
    if router_host not in ("0.0.0.0", "::"):
        return {"host": router_host}
    return {"host": router_host, "advertised_host": _outward_address(router_host)}


def _outward_address(wildcard: str) -> str:
    # Connecting a datagram socket sends nothing: it only asks the routing table.
    family, elsewhere = _ELSEWHERE[wildcard]
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((elsewhere, 9))
            return str(probe.getsockname()[0])
    except OSError:
        raise ConfigError(
            "this host has no default route, so give --host the address that trainers should use"
        ) from None


def _one_more_position(config: Mapping[str, Any], user: EngineFlags) -> list[str]:
    """vLLM refuses a prompt that leaves no room for a token of output, which is never run."""
    flags, positions, limit = [], config.get(_POSITIONS, 0), user.value(LENGTH_FLAG) or ""
    if positions and _length_is_only_a_limit(config) and not user.has("--hf-overrides"):
        positions += 1
        flags += ["--hf-overrides", json.dumps({_POSITIONS: positions})]
    if limit.isdecimal() and int(limit) < positions:
        flags += [LENGTH_FLAG, str(int(limit) + 1)]
    return flags


def _length_is_only_a_limit(config: Mapping[str, Any]) -> bool:
    """Not with learned positions, nor with the kinds of rotary scaling that compute with it."""
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    if not rope:
        return "rope_theta" in config or config.get("model_type") == "llama"
    return rope.get("rope_type", rope.get("type")) in ("default", "llama3")
