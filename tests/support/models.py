"""Tiny model folders, made on the spot.

vLLM's dummy weights are so near zero that the output ignores the cache, and a broken handoff would
pass. These are seeded and large enough that one changed token, or one spoiled block, changes it.
"""

import json
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

VOCAB, HIDDEN, LAYERS, HEADS, KV_HEADS = 49152, 256, 4, 4, 2
KV_WIDTH = HIDDEN // HEADS * KV_HEADS
NARROW_KV_WIDTH = 32
LORA_RANK = 8

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}

_KINDS = {
    "llama": {"architectures": ["LlamaForCausalLM"], "model_type": "llama"},
    "swa": {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "layer_types": ["sliding_attention", "full_attention"] * (LAYERS // 2),
        "sliding_window": 128,
        "head_dim": 64,
        "query_pre_attn_scalar": 64,
        "tie_word_embeddings": True,
    },
    "mamba": {
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "attention"] * (LAYERS // 2),
        "position_embedding_type": "nope",
        "shared_intermediate_size": HIDDEN,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "mamba_n_heads": 8,
        "mamba_n_groups": 2,
        "mamba_d_head": 64,
        "mamba_d_state": 16,
        "mamba_chunk_size": 64,
        "attention_multiplier": 0.125,
    },
    "gdn": {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "layer_types": ["linear_attention", "full_attention"] * (LAYERS // 2),
        "head_dim": 64,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "mlp_only_layers": [0, 2],  # vLLM wants experts on every pipeline stage.
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    },
    "chunked": {
        "architectures": ["Llama4ForCausalLM"],
        "model_type": "llama4_text",
        "no_rope_layers": [1, 0] * (LAYERS // 2),  # Those with rotary positions attend by chunk.
        "attention_chunk_size": 128,
        "head_dim": 64,
        "use_qk_norm": False,
        "interleave_moe_layer_step": 0,
        "moe_layers": [],
        "intermediate_size_mlp": HIDDEN,
    },
    "conv": {
        "architectures": ["Lfm2ForCausalLM"],
        "model_type": "lfm2",
        "layer_types": ["conv", "full_attention"] * (LAYERS // 2),
        "block_auto_adjust_ff_dim": False,
        "block_dim": HIDDEN,
        "conv_dim": HIDDEN,
        "conv_L_cache": 3,
    },
    "mqa": {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_key_value_heads": 1},
    "eagle": {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1},
    "moe": {
        "architectures": ["MixtralForCausalLM"],
        "model_type": "mixtral",
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "mla": {
        "architectures": ["DeepseekV2ForCausalLM"],
        "model_type": "deepseek_v2",
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": LAYERS,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "n_group": 1,
        "topk_group": 1,
    },
}
# Attention is so cheap that one core prefills 100,000 tokens in seconds.
_KINDS["narrow"] = _KINDS["eagle"] | {
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": NARROW_KV_WIDTH,
    "max_position_embeddings": 131072,
}
_KINDS["one-group"] = _KINDS["mamba"] | {"mamba_n_groups": 1}

# name: (outputs, inputs, gain). The gain on queries and keys keeps attention from averaging a
# long prompt away; the one on its output lets the context outweigh the current token.
_PROJECTIONS = {
    "self_attn.q_proj": (HIDDEN, HIDDEN, 2.0),
    "self_attn.k_proj": (KV_WIDTH, HIDDEN, 2.0),
    "self_attn.v_proj": (KV_WIDTH, HIDDEN, 1.0),
    "self_attn.o_proj": (HIDDEN, HIDDEN, 3.0),
    "mlp.gate_proj": (HIDDEN, HIDDEN, 1.0),
    "mlp.up_proj": (HIDDEN, HIDDEN, 1.0),
    "mlp.down_proj": (HIDDEN, HIDDEN, 1.0),
}

# For the other kinds. A name has a matrix's (outputs, inputs, gain), or else its very values.
_ONES = np.ones(HIDDEN)
_NORMS = {"input_layernorm": _ONES, "post_attention_layernorm": _ONES}
_MLP = {name: shape for name, shape in _PROJECTIONS.items() if name.startswith("mlp")}
_HEAD_NORMS = {"self_attn.q_norm": np.ones(64), "self_attn.k_norm": np.ones(64)}
_GEMMA = {"pre_feedforward_layernorm": _ONES, "post_feedforward_layernorm": -_ONES / 2}
_ONE_HEAD = {"self_attn.k_proj": (64, HIDDEN, 2.0), "self_attn.v_proj": (64, HIDDEN, 1.0)}
_NARROW = {
    **{f"self_attn.{name}_proj": (NARROW_KV_WIDTH, HIDDEN, 2.0) for name in "qkv"},
    "self_attn.o_proj": (HIDDEN, NARROW_KV_WIDTH, 3.0),
}
_LATENT = {
    "self_attn.q_proj": (16 * 192, HIDDEN, 2.0),
    "self_attn.kv_a_proj_with_mqa": (512 + 64, HIDDEN, 2.0),
    "self_attn.kv_a_layernorm": np.ones(512),
    "self_attn.kv_b_proj": (16 * 256, 512, 2.0),
    "self_attn.o_proj": (HIDDEN, 16 * 128, 2.0),
}
_GRANITE = {
    "shared_mlp.input_linear": (2 * HIDDEN, HIDDEN, 1.0),
    "shared_mlp.output_linear": (HIDDEN, HIDDEN, 1.0),
}
_ATTENTION = {name: shape for name, shape in _PROJECTIONS.items() if name not in _MLP}
# A low A_log makes a state forget slowly, so that the answer depends on all of the prompt.
_MAMBA = {
    "mamba.in_proj": (512 + 576 + 8, HIDDEN, 1.0),
    "mamba.conv1d": np.cos(np.arange(576 * 4)).reshape(576, 1, 4),
    "mamba.conv1d.bias": np.zeros(576),
    "mamba.A_log": np.linspace(-6, -2, 8),
    "mamba.dt_bias": np.zeros(8),
    "mamba.D": np.ones(8),
    "mamba.norm": np.ones(512),
    "mamba.out_proj": (HIDDEN, 512, 2.0),
}
_ONE_GROUP = _MAMBA | {
    "mamba.in_proj": (512 + 544 + 8, HIDDEN, 1.0),
    "mamba.conv1d": np.cos(np.arange(544 * 4)).reshape(544, 1, 4),
    "mamba.conv1d.bias": np.zeros(544),
}
_LLAMA4 = {name.replace("mlp", "feed_forward"): shape for name, shape in _PROJECTIONS.items()}
_LFM2 = {
    **dict.fromkeys(("operator_norm", "ffn_norm"), _ONES),
    **{f"feed_forward.w{number}": (HIDDEN, HIDDEN, 1.0) for number in (1, 2, 3)},
}
_LFM2_ATTENTION = {
    **{name.replace("o_proj", "out_proj"): shape for name, shape in _ATTENTION.items()},
    **{name.replace("norm", "layernorm"): values for name, values in _HEAD_NORMS.items()},
}
_SHORT_CONV = {
    "conv.in_proj": (3 * HIDDEN, HIDDEN, 1.0),
    "conv.conv": np.cos(np.arange(HIDDEN * 3)).reshape(HIDDEN, 1, 3),
    "conv.out_proj": (HIDDEN, HIDDEN, 1.0),
}
_DELTA_NET = {
    "linear_attn.in_proj_qkvz": (2 * 256 + 2 * 512, HIDDEN, 1.0),
    "linear_attn.in_proj_ba": (8, HIDDEN, 0.5),
    "linear_attn.conv1d": np.cos(np.arange(1024 * 4)).reshape(1024, 1, 4) / 2,
    "linear_attn.A_log": np.linspace(-6, -2, 4),
    "linear_attn.dt_bias": np.zeros(4),
    "linear_attn.norm": np.ones(128),
    "linear_attn.out_proj": (HIDDEN, 512, 1.0),
}
_GATED = _ATTENTION | {
    "self_attn.q_proj": (2 * HIDDEN, HIDDEN, 1.0),
    **dict.fromkeys(_HEAD_NORMS, np.zeros(64)),
}
_EXPERTS = {
    "mlp.gate": (4, HIDDEN, 1.0),
    "mlp.shared_expert_gate": (1, HIDDEN, 1.0),
    **{
        f"mlp.{expert}.{name}_proj": (HIDDEN, 128, 0.2) if name == "down" else (128, HIDDEN, 0.2)
        for expert in ("shared_expert", *(f"experts.{at}" for at in range(4)))
        for name in ("gate", "up", "down")
    },
}
_LAYERS = {
    "mqa": [_PROJECTIONS | _ONE_HEAD] * LAYERS,
    "eagle": [_PROJECTIONS],
    "narrow": [_MLP | _NARROW],
    "swa": [_PROJECTIONS | _HEAD_NORMS | _GEMMA] * LAYERS,
    "mla": [_MLP | _LATENT] * LAYERS,
    "mamba": [_MAMBA | _GRANITE, _ATTENTION | _GRANITE] * (LAYERS // 2),
    "one-group": [_ONE_GROUP | _GRANITE, _ATTENTION | _GRANITE] * (LAYERS // 2),
    "chunked": [_LLAMA4] * LAYERS,
    "conv": [_SHORT_CONV | _LFM2, _LFM2_ATTENTION | _LFM2] * (LAYERS // 2),
    "gdn": [_DELTA_NET | _MLP, _GATED | _EXPERTS] * (LAYERS // 2),
}


class Models:
    """Makes each folder under `root` when it is first asked for."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def llama(self, seed: int = 0) -> Path:
        """A checkpoint that serves. Two seeds give the same shapes and other weights."""
        folder = self._root / f"llama-{seed}"
        if not folder.exists():
            _write_config(folder, "llama")
            save_file(_llama_weights(seed), folder / "model.safetensors")
        return folder

    def seeded(self, kind: str) -> Path:
        """A checkpoint of a kind in `_LAYERS`. "mqa" has one KV head; "eagle" drafts for llama."""
        folder = self._root / f"seeded-{kind}"
        if not folder.exists():
            _write_config(folder, kind)
            save_file(_seeded_weights(kind), folder / "model.safetensors")
        return folder

    def without_weights(self, kind: str) -> Path:
        """A "swa", "mamba", "moe" or "mla" model. A real engine needs `--load-format dummy`."""
        folder = self._root / kind
        if not folder.exists():
            _write_config(folder, kind)
        return folder

    def lora(self, seed: int = 0, kind: str | None = None) -> Path:
        """A PEFT adapter for `llama`, or for `seeded(kind)`, that changes keys and values."""
        folder = self._root / (f"lora-{kind}-{seed}" if kind else f"lora-{seed}")
        if not folder.exists():
            _write_lora(folder, seed, _LAYERS[kind] if kind else [_PROJECTIONS] * LAYERS)
        return folder


def random_prompt(length: int, seed: int = 0) -> list[int]:
    """Token ids, none of them special."""
    return np.random.default_rng(seed).integers(100, VOCAB, length).tolist()


def _write_config(folder: Path, kind: str) -> None:
    # The chat template is inside tokenizer_config.json.
    names = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
    tokenizer_files = [hf_hub_download(REAL_MODEL, name) for name in names]
    folder.mkdir(parents=True)
    for path in tokenizer_files:
        shutil.copy(path, folder)
    (folder / "config.json").write_text(json.dumps(_COMMON | _KINDS[kind]))


def _matrix(rng: np.random.Generator, outputs: int, inputs: int, gain: float) -> np.ndarray:
    values = rng.standard_normal((outputs, inputs), dtype=np.float32)
    return (values * (gain / inputs**0.5)).astype(np.float16)


def _llama_weights(seed: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    weights = {
        "model.embed_tokens.weight": _matrix(rng, VOCAB, HIDDEN, HIDDEN**0.5),
        "model.norm.weight": np.ones(HIDDEN, np.float16),
        "lm_head.weight": _matrix(rng, VOCAB, HIDDEN, 1.0),
    }
    # A zero logit never wins, so no answer ends early by drawing a special token.
    weights["lm_head.weight"][:100] = 0
    for layer in range(LAYERS):
        for name, shape in _PROJECTIONS.items():
            weights[f"model.layers.{layer}.{name}.weight"] = _matrix(rng, *shape)
        for name in ("input_layernorm", "post_attention_layernorm"):
            weights[f"model.layers.{layer}.{name}.weight"] = np.ones(HIDDEN, np.float16)
    return weights


def _seeded_weights(kind: str) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    parts = {
        f"model.layers.{at}.{name}": part
        for at, layer in enumerate(_LAYERS[kind])
        for name, part in (layer if kind == "conv" else _NORMS | layer).items()
    }
    if kind == "eagle":
        del parts["model.layers.0.input_layernorm"]
        parts = {name.removeprefix("model."): part for name, part in parts.items()}
        parts["fc"] = HIDDEN, 2 * HIDDEN, 1.0
    elif kind == "conv":  # Its embeddings are its head too, so large ones would repeat a token.
        parts |= {"model.embed_tokens": (VOCAB, HIDDEN, 1.0), "model.embedding_norm": _ONES}
    elif kind == "swa":  # Gemma scales its embeddings up, and they are its head too.
        parts |= {"model.embed_tokens": (VOCAB, HIDDEN, 0.5), "model.norm": _ONES}
    else:
        parts |= {"model.embed_tokens": (VOCAB, HIDDEN, HIDDEN**0.5), "model.norm": _ONES}
        parts["lm_head"] = VOCAB, HIDDEN, 1.0
    weights = {}
    for name, part in parts.items():
        values = _matrix(rng, *part) if isinstance(part, tuple) else part.astype(np.float16)
        if len(values) == VOCAB:
            values[:100] = 0
        weights[name if name.endswith(("bias", "A_log", ".D")) else f"{name}.weight"] = values
    return weights


def _write_lora(folder: Path, seed: int, layers: list[dict]) -> None:
    rng = np.random.default_rng(seed)
    targets = ["q_proj", "k_proj", "v_proj"]
    weights = {}
    for layer, shapes in enumerate(layers):
        for target in targets:
            outputs, inputs, _ = shapes[f"self_attn.{target}"]
            stem = f"base_model.model.model.layers.{layer}.self_attn.{target}"
            weights[f"{stem}.lora_A.weight"] = _matrix(rng, LORA_RANK, inputs, 1.0)
            weights[f"{stem}.lora_B.weight"] = _matrix(rng, outputs, LORA_RANK, 0.5)
    config = {
        "peft_type": "LORA",
        "r": LORA_RANK,
        "lora_alpha": LORA_RANK,
        "target_modules": targets,
    }
    folder.mkdir(parents=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(weights, folder / "adapter_model.safetensors")
