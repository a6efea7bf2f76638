"""What SpecForge would read from a folder of feature files, computed when it asks for it.

Its offline mode has a fixed list of references, which it shuffles, divides among ranks and resumes
in. Here a reference names a tokenized conversation, and the store fetches its hidden states.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from specforge.algorithms.contracts import FeatureMode
from specforge.application import resolve_offline_capture
from specforge.runtime.contracts import FeatureHandle
from specforge.training import assembly
from specforge.utils import rank_0_priority
from transformers import AutoConfig

from kvferry.errors import ConfigError
from kvferry.hidden.bridges.final_norm import FinalNorm
from kvferry.hidden.bridges.layers import select_layers
from kvferry.hidden.client import HiddenStateClient
from kvferry.hidden.errors import BadSample, CaptureError

_CHECKED_TOKENS = 32


class FeatureSource:
    """The features of one run, and as much of a `FeatureStore` as SpecForge's loader uses."""

    def __init__(self, config: Any, client: HiddenStateClient, is_model_named: bool) -> None:
        self._config, self._client = config, client
        self._capture = resolve_offline_capture(config)
        self._algorithm = self._capture.run.algorithm
        self._tokenizer = assembly._load_text_tokenizer(config)
        self._prompts = cache(self._tokenize)
        # SpecForge numbers a layer's output from 0. SGLang will feed the draft in ascending order.
        self._layer_ids = sorted(layer + 1 for layer in self._capture.capture_layers)
        self._dtype = getattr(torch, config.model.torch_dtype)
        self._norm: FinalNorm | None = None
        if config.data.max_length > (limit := client.info().max_tokens):
            raise ConfigError(
                f"data.max_length is {config.data.max_length}, and the engine takes {limit} tokens"
            )
        first = self._prompts(config.data.hidden_states_path)[0]["payload"]["input_ids"]
        self._prepare(first[:_CHECKED_TOKENS], is_model_named)

    def references(self, reader: Any) -> Iterator[Any]:
        """Those of an `OfflineManifestReader`, whose path names conversations."""
        path = reader.hidden_states_path
        reader.validate_files = False
        for index in range(len(self._prompts(path))):
            yield replace(reader._ref_for(index, path), feature_store_uri=path)

    def get(self, reference: Any, *, device: Any = "cpu") -> tuple[dict[str, torch.Tensor], Any]:
        path, index = reference.feature_store_uri, reference.metadata["file_index"]
        try:
            features = self._features(self._prompts(path)[index]["payload"])
        except (BadSample, CaptureError) as error:
            raise type(error)(f"sample {index} of {path}: {error}") from error
        handle = FeatureHandle(reference.sample_id, 0, "")
        return {name: tensor.to(device) for name, tensor in features.items()}, handle

    def release(self, handle: Any, *, reason: str = "") -> None:
        """The engine has freed a sample once it was pulled."""

    def map_vocabulary(self, config: Any, bundle: Any, algorithm: Any) -> None:
        """Choose a smaller draft's vocabulary by the supervised tokens, as SpecForge does."""
        if config.model.vocab_mapping_path or bundle.draft_vocab_size == bundle.target_vocab_size:
            return
        if FeatureMode.OFFLINE not in algorithm.providers.vocab_mapping_modes:
            return
        path = config.data.hidden_states_path
        counts: Counter[int] = Counter()
        for prompt in self._prompts(path):
            ids, mask = prompt["payload"]["input_ids"], prompt["payload"]["loss_mask"]
            counts.update(id for id, is_on in zip(ids, mask, strict=True) if is_on)
        identity = assembly._prompt_cache_key(config, tokenizer=self._tokenizer, path=path)
        assembly._install_dataset_vocab_mapping(
            config, bundle, counts=counts, dataset_identity=identity
        )

    def _prepare(self, token_ids: Sequence[int], is_model_named: bool) -> None:
        """Load the norm, and fail now if the engine lacks a layer or has another model."""
        model = self._config.model
        path = model.target_model_path
        options = {"cache_dir": model.cache_dir, "trust_remote_code": model.trust_remote_code}
        last = AutoConfig.from_pretrained(path, **options).get_text_config().num_hidden_layers
        needs_last = self._capture.layout.last_hidden_feature is not None
        if needs_last:
            self._layer_ids.append(last)
        sample = self._client.fetch(token_ids)
        select_layers(sample, self._layer_ids)
        if last in sample.layer_ids:
            norm = FinalNorm(path, model.embedding_key, **options)
            norm.check(self._client, token_ids, model.lm_head_key)
            self._norm = norm if needs_last else None
        elif not is_model_named:
            served = self._client.info()
            if Path(path) not in (Path(served.model), Path(served.root)):
                raise ConfigError(
                    f"model.target_model_path is {path}, and the engine serves {served.root}: "
                    f"if they are the same model, pass --model {served.model}, or capture the "
                    f"last layer ({last}) too, by which it can be checked"
                )

    def _tokenize(self, path: str) -> Sequence[Any]:
        options = {"algorithm": self._algorithm, "draft_config": self._capture.draft_config}
        with rank_0_priority():  # The others find its cache.
            prompts: Sequence[Any] = assembly._prepare_prompts(
                self._config, self._tokenizer, path=path, **options
            )
        if not prompts:
            raise ConfigError(
                f"SpecForge finds no supervised tokens in {path}: is data.chat_template "
                f"({self._config.data.chat_template}) the model's?"
            )
        return prompts

    def _features(self, prompt: dict[str, list[int]]) -> dict[str, torch.Tensor]:
        sample = self._client.fetch(prompt["input_ids"])
        states, inputs = select_layers(sample, self._layer_ids), len(self._capture.capture_layers)
        sources = {
            "input_ids": sample.token_ids,
            "loss_mask": torch.tensor(prompt["loss_mask"]),
            "aux_hidden_states": states[:, :inputs].flatten(1)[None].to(self._dtype),
        }
        if self._norm is not None:
            # EAGLE-3's copy of the model's head is in bfloat16, whatever the draft's dtype.
            has_head = self._algorithm.providers.step.uses_external_target_head
            last = self._norm(states[:, -1])[None]
            sources["last_hidden_states"] = last.to(torch.bfloat16 if has_head else self._dtype)
        features: dict[str, torch.Tensor] = self._capture.layout.materialize(sources)
        return features
