"""The final norm of each kind of model, beside Transformers' own last hidden state and logits."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kvferry import ConfigError
from kvferry.hidden import Sample
from kvferry.hidden.bridges.final_norm import FinalNorm

pytestmark = pytest.mark.slow

TOKENS = list(range(5, 25))
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
KINDS = {
    "llama": {},
    "gemma2": {"final_logit_softcapping": 2.0},  # 1 + weight, and a tied head
    "qwen3_next": {"layer_types": ["full_attention"], "mlp_only_layers": [0]},  # 1 + weight
    "cohere": {},  # It subtracts the mean, and scales its logits.
    "granite": {"logits_scaling": 4.0},
    "gpt_neox": {},  # with a bias, and under other names
    "olmo": {},  # with no weights
}


class Computed:
    """A random checkpoint, and in a client's place what Transformers computes with it."""

    @torch.no_grad()
    def __init__(self, kind, folder, shard_size="1GB"):
        torch.manual_seed(0)
        config = AutoConfig.for_model(kind, **SIZES, **KINDS[kind])
        model = AutoModelForCausalLM.from_config(config).eval()
        for weight in model.parameters():
            weight.normal_(std=0.5)
        model.save_pretrained(folder, max_shard_size=shard_size)
        names = {module: f"{name}.weight" for name, module in model.named_modules()}
        self.embedding_key = names[model.get_input_embeddings()]
        self.head_key = "embed_out.weight" if kind == "gpt_neox" else "lm_head.weight"
        last_layer = model.get_decoder().layers[-1]
        last_layer.register_forward_hook(lambda _, __, out: setattr(self, "before", out[0]))
        output = model(torch.tensor([TOKENS]), output_hidden_states=True, use_cache=False)
        self.after, self.logits = output.hidden_states[-1][0], output.logits[0]

    def fetch(self, token_ids):
        return Sample(torch.tensor(token_ids), self.before[:, None], (1,))

    def post(self, _path, body):
        values, ids = self.logits[:-1].log_softmax(1).topk(body["prompt_logprobs"])
        tops = [
            {str(id): {"logprob": value} for id, value in zip(*row, strict=True)}
            for row in zip(ids.tolist(), values.tolist(), strict=True)
        ]
        choice = {"prompt_logprobs": [None, *tops]}
        return {"choices": [choice], "kv_transfer_params": {"handle": ""}}

    def release(self, _handle):
        pass


@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_the_models_last_hidden_state_and_logits(kind, tmp_path):
    computed = Computed(kind, tmp_path, "10KB" if kind == "llama" else "1GB")
    norm = FinalNorm(str(tmp_path), computed.embedding_key)
    assert not torch.allclose(computed.before, computed.after, atol=0.1)
    torch.testing.assert_close(norm(computed.before), computed.after)
    norm.check(computed, TOKENS, computed.head_key)


def test_a_last_layer_that_the_norm_does_not_turn_into_the_logits_is_refused(tmp_path):
    computed = Computed("gemma2", tmp_path)
    computed.before = computed.after
    with pytest.raises(ConfigError, match=r"Gemma2RMSNorm.* off the engine's"):
        FinalNorm(str(tmp_path)).check(computed, TOKENS)


def test_a_wrong_embedding_key_is_named(tmp_path):
    Computed("llama", tmp_path)
    with pytest.raises(ConfigError, match=r"has no tensor text\.norm\.weight"):
        FinalNorm(str(tmp_path), "text.embed_tokens.weight")


def test_a_model_with_no_final_norm_is_refused(tmp_path):
    config = AutoConfig.for_model("openai-gpt", vocab_size=8, n_embd=8, n_layer=1, n_head=1)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=r"cannot find the final norm .* tokens_embed"):
        FinalNorm(str(tmp_path))
