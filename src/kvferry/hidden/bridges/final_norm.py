"""The model's final norm, for a trainer that wants the last layer after it.

Models differ in it: Gemma and Qwen3-Next scale by 1 + weight, and others subtract the mean or have
a bias. So this runs Transformers' own module, and checks the result against the engine's logits.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from kvferry.errors import ConfigError
from kvferry.hidden.bridges.layers import select_layers
from kvferry.hidden.client import HiddenStateClient
from kvferry.protocol.capture import CAPTURE

_NAMES = ("norm", "final_layernorm", "final_layer_norm", "ln_f", "norm_f", "embedding_norm")
_TOP_TOKENS = 8
_MAX_ERROR = 0.1  # relative to the logits' spread, and well above what bfloat16 causes


class FinalNorm:
    """Loads only the norm of the checkpoint at `path`, in which it lies beside `embedding_key`."""

    def __init__(
        self,
        path: str,
        embedding_key: str = "model.embed_tokens.weight",
        *,
        cache_dir: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self._path, self._embedding_key = path, embedding_key
        self._weights = _Checkpoint(path, cache_dir)
        trust = {"trust_remote_code": trust_remote_code}
        config = AutoConfig.from_pretrained(path, cache_dir=cache_dir, **trust)
        self._config = config.get_text_config()
        self.layer_id: int = self._config.num_hidden_layers  # that it takes
        with torch.device("meta"):
            parts = dict(AutoModel.from_config(config, **trust).get_decoder().named_children())
        if (name := next((one for one in _NAMES if one in parts), None)) is None:
            raise ConfigError(f"cannot find the final norm of {path} among {', '.join(parts)}")
        stem, self._norm = [*embedding_key.split(".")[:-2], name], parts[name]
        state = {key: self._weights.read(".".join([*stem, key])) for key in self._norm.state_dict()}
        self._norm.load_state_dict(state, assign=True)
        self._norm.requires_grad_(False).eval()

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        """Takes `[tokens, hidden]`, and returns them in float32."""
        return self._norm(states.float())

    def check(
        self, client: HiddenStateClient, token_ids: Sequence[int], head_key: str = "lm_head.weight"
    ) -> None:
        """The norm and the head must make the engine's own logits of its last layer."""
        body = {"prompt": list(token_ids), "max_tokens": 1, "prompt_logprobs": _TOP_TOKENS}
        reply = client.post("/v1/completions", body | {"kv_transfer_params": {CAPTURE: True}})
        client.release(reply["kv_transfer_params"]["handle"])
        states = self(select_layers(client.fetch(token_ids), [self.layer_id])[:, 0])
        key = self._embedding_key if self._is_tied(head_key) else head_key
        ours, theirs = [], []
        # A token's log-probabilities come from the state before it.
        for state, top in zip(states, reply["choices"][0]["prompt_logprobs"][1:], strict=False):
            logits = self._scaled(self._weights.read(key, list(map(int, top))) @ state)
            logprobs = torch.tensor([one["logprob"] for one in top.values()])
            ours.append(logits - logits.mean())
            theirs.append(logprobs - logprobs.mean())
        error = (torch.cat(ours) - torch.cat(theirs)).norm() / torch.cat(theirs).norm()
        if not error < _MAX_ERROR:
            raise ConfigError(
                f"the final norm ({type(self._norm).__name__}) and {key} of {self._path} give "
                f"logits that are {error:.0%} off the engine's: either the engine serves another "
                "checkpoint, or this model or adapter does more after its last layer"
            )

    def _is_tied(self, head_key: str) -> bool:
        return head_key not in self._weights and getattr(self._config, "tie_word_embeddings", False)

    def _scaled(self, logits: torch.Tensor) -> torch.Tensor:
        """What Cohere's, Granite's and Gemma's models do after the head."""
        logits = logits * (getattr(self._config, "logit_scale", None) or 1)
        logits = logits / (getattr(self._config, "logits_scaling", None) or 1)
        cap = getattr(self._config, "final_logit_softcapping", None)
        return cap * torch.tanh(logits / cap) if cap else logits


class _Checkpoint:
    """Single tensors of a folder or Hub repository. It downloads only the files that have them."""

    def __init__(self, path: str, cache_dir: str | None) -> None:
        self._path, self._cache_dir = path, cache_dir
        if (index := self._find(SAFE_WEIGHTS_INDEX_NAME)) is not None:
            self._files: dict[str, str] = json.loads(Path(index).read_bytes())["weight_map"]
        elif (single := self._find(SAFE_WEIGHTS_NAME)) is not None:
            with safe_open(single, "pt") as file:
                self._files = dict.fromkeys(file.keys(), SAFE_WEIGHTS_NAME)
        else:
            raise ConfigError(f"{path} has neither {SAFE_WEIGHTS_NAME} nor an index of its shards")

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def read(self, key: str, rows: Sequence[int] | None = None) -> torch.Tensor:
        if key not in self or (found := self._find(self._files[key])) is None:
            raise ConfigError(f"{self._path} has no tensor {key}")
        with safe_open(found, "pt") as file:
            tensor: Any = file.get_slice(key)
            parts = [tensor[:]] if rows is None else [tensor[row : row + 1] for row in rows]
            return torch.cat(parts).float()

    def _find(self, name: str) -> str | None:
        options = {"cache_dir": self._cache_dir, "_raise_exceptions_for_missing_entries": False}
        found: str | None = cached_file(self._path, name, **options)
        return found
