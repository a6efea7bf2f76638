"""The real SpecForge, fed by a real capture engine. It numbers layers one lower than vLLM."""

import json

import pytest
import torch
from safetensors import safe_open

from kvferry import ConfigError
from kvferry.hidden import HiddenStateClient
from tests.hidden import reference
from tests.support.isolation import run_isolated
from tests.support.models import HIDDEN, LAYERS, VOCAB

pytestmark = pytest.mark.slow

CHATS = [("Two and two?", "It is four."), ("Name a river.", "The Rhine meanders seawards.")]
DRAFT = {
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "vocab_size": VOCAB,
    "head_dim": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
DRAFTS = {
    "eagle3": DRAFT
    | {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"}
    | {"draft_vocab_size": 16384}
    | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 0, LAYERS - 1]}},
    "dflash": DRAFT
    | {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "block_size": 2}
    | {"num_target_layers": LAYERS, "layer_types": ["full_attention"]}
    | {"dflash_config": {"mask_token_id": 3, "target_layer_ids": [0, 1]}},
}


def with_index(model, folder):
    """SpecForge loads EAGLE-3's head only from a checkpoint in shards."""
    folder.mkdir()
    for file in model.iterdir():
        (folder / file.name).symlink_to(file)
    with safe_open(model / "model.safetensors", "pt") as file:
        index = {"weight_map": dict.fromkeys(file.keys(), "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


@pytest.fixture
def arguments(capture, tmp_path):
    """Writes an online recipe, as SpecForge's examples are, and returns the command's arguments."""
    turns = [
        [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
        for asked, answer in CHATS
    ]
    lines = [json.dumps({"id": str(at), "conversations": one}) for at, one in enumerate(turns)]
    (data := tmp_path / "chats.jsonl").write_text("\n".join(lines))

    def write(strategy, *overrides, model=capture.model):
        (draft := tmp_path / "draft.json").write_text(json.dumps(DRAFTS[strategy]))
        servers = {"backend": "mooncake", "server_urls": [capture.url], "control_dir": "unused"}
        target = with_index(model, tmp_path / "target")
        recipe = {
            "model": {"target_model_path": str(target), "draft_model_config": str(draft)},
            "data": {"train_data_path": str(data), "chat_template": "qwen", "max_length": 64}
            | {"build_dataset_num_proc": 1, "cache_dir": str(tmp_path / "cache")},
            "training": {"strategy": strategy, "attention_backend": "sdpa", "role": "auto"}
            | {"fsdp_sharding": "NO_SHARD", "ttt_length": 1, "num_anchors": 8, "batch_size": 2}
            | {"num_epochs": 4, "learning_rate": 1e-3, "log_interval": 1},
            "deployment": {"mode": "disaggregated", "disaggregated": servers},
            "output_dir": str(tmp_path / "out"),
        }
        (config := tmp_path / "run.json").write_text(json.dumps(recipe))
        return "--url", capture.url, "train", "--config", str(config), *overrides

    return write


def assert_close(ours, right):
    """Each row, as closely as bfloat16 allows."""
    assert ((torch.tensor(ours)[0] - right).norm(dim=1) / right.norm(dim=1)).max() < 0.005


@torch.no_grad()
def hidden_states(capture, sample):
    body = reference.load(str(capture.model)).model
    states = body(torch.tensor([sample["input_ids"]]), output_hidden_states=True).hidden_states
    return [one[0] for one in states]


def test_eagle3_learns_from_the_last_layer_after_its_norm(trainers, capture, arguments, tmp_path):
    steps, samples = trainers["specforge"]("train", *arguments("eagle3"))
    losses = [step["loss"] for step in steps]
    # It cannot fall far: most of it is the entropy of a random model's predictions.
    assert len(losses) == 4 and all(map(float.__gt__, losses, losses[1:]))
    assert len(samples) == 8 and list((tmp_path / "out").iterdir())
    (mapping,) = (tmp_path / "cache" / "vocab_mapping").iterdir()
    in_draft = torch.load(mapping)["t2d"]
    for sample in samples[:2]:
        ids, mask = torch.tensor(sample["input_ids"]), torch.tensor(sample["loss_mask"]).bool()
        assert 0 < mask.sum() < len(mask) and in_draft[ids[mask]].all()
        right = hidden_states(capture, sample)
        assert_close(sample["hidden_state"], right[-1])
        inputs = torch.tensor(sample["aux_hidden_state"])[..., : 2 * HIDDEN]
        assert_close(inputs, torch.cat(right[1:3], 1))


@pytest.mark.long
def test_dflash_learns(trainers, capture, arguments):
    steps, samples = trainers["specforge"]("train", *arguments("dflash"))
    assert steps[-1]["loss"] < steps[0]["loss"]
    right = hidden_states(capture, samples[0])
    assert_close(samples[0]["hidden_states"], torch.cat(right[1:3], 1))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.max_length=5000", "the engine takes 4096"),
        ("data.train_data_path=nowhere", "nowhere is not a file"),
    ],
)
def test_a_wrong_setting_is_named(trainers, arguments, override, message):
    with pytest.raises(ConfigError, match=message):
        trainers["specforge"]("train", *arguments("eagle3", override))


@pytest.mark.long
@pytest.mark.parametrize("strategy", DRAFTS)
def test_another_checkpoint_than_the_engines_is_refused(trainers, arguments, models, strategy):
    with pytest.raises(ConfigError, match="off the engine's"):
        trainers["specforge"]("train", *arguments(strategy, model=models.llama(seed=1)))


@pytest.mark.long
def test_without_the_last_layer_another_name_needs_the_model_flag(
    trainers, capture, arguments, tmp_path
):
    command = arguments("dflash", "training.num_epochs=1")
    config = json.loads((file := tmp_path / "target" / "config.json").read_text())
    file.unlink()  # It is a link to the engine's.
    file.write_text(json.dumps(config | {"num_hidden_layers": LAYERS + 1}))
    with pytest.raises(ConfigError, match="if they are the same model, pass --model"):
        trainers["specforge"]("train", *command)
    with HiddenStateClient(capture.url, secret=capture.secret) as client:
        steps, _ = trainers["specforge"]("train", "--model", client.info().model, *command)
    assert len(steps) == 1


@pytest.mark.long
def test_two_ranks_with_evaluation():
    run_isolated("pytest", "-q", "tests/hidden/bridges/specforge_ranks.py")
