"""A capture engine on the real scheduler. Each row holds its token, position and plane."""

from types import SimpleNamespace

import pytest
import torch
import vllm
from vllm.lora.request import LoRARequest

from kvferry.engines.vllm.capture import find_hidden_layer
from kvferry.engines.vllm.compat import leaks_adapters
from kvferry.hidden import CaptureError, HiddenStateClient
from tests.engines.vllm.scheduler.conftest import MODES
from tests.support import fake_workers, vllm_versions
from tests.support.fake_model import Chunk
from tests.support.handoffs import connector
from tests.support.models import HIDDEN, random_prompt
from tests.support.scheduler import Step, SteppedEngine, make_request
from tests.support.scheduler_inputs import fake_image

LAYER, IDS = "draft.cache_only_layers.4", [1, 2, 4]
CAPTURING = {
    "method": "extract_hidden_states",
    "num_speculative_tokens": 1,
    "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": IDS}},
}


def rows_of(tokens):
    rows = torch.zeros(len(tokens), len(IDS), HIDDEN)
    rows[:, :, 0] = torch.tensor(tokens)[:, None]
    rows[:, :, 1] = torch.arange(len(tokens))[:, None]
    rows[:, :, 2] = torch.tensor(IDS)
    return rows


class CaptureEngine(SteppedEngine):
    def __init__(self, config):
        super().__init__(config)
        self._model = SimpleNamespace(write=self._write, sample=lambda one: [7] * one.samples)

    def _describe(self, plan):
        group, chunks = find_hidden_layer(self.scheduler.kv_cache_config)[1], []
        for request_id, count in plan.num_scheduled_tokens.items():
            request = self.scheduler.requests[request_id]
            blocks = self.scheduler.kv_cache_manager.get_block_ids(request_id)[group]
            stop = request.num_computed_tokens
            chunks.append(Chunk(request, stop - count, stop, blocks, stop >= request.num_tokens))
        return Step(plan, chunks)

    def _write(self, rank, name, chunk):
        if name == LAYER:
            cache, rows = self.workers[rank].cache[name], rows_of(chunk.request.prompt_token_ids)
            for at in range(chunk.start, min(chunk.stop, len(rows))):
                block, offset = divmod(at, cache.shape[2])
                cache[chunk.blocks[block], :, offset] = rows[at]

    def offer(self, prompt, **fields):
        output = self.generate(make_request(f"r{len(self.outputs)}", prompt, 1, **fields))
        self.step()
        return output.kv_transfer_params


@pytest.fixture
def start_capture(start, monkeypatch):
    describe = fake_workers.describe_layers

    def with_hidden_states(config):
        page = {"num_kv_heads": len(IDS), "head_size": HIDDEN, "dtype": torch.float32}
        layer = vllm_versions.hidden_state_layer(block_size=config.cache_config.block_size, **page)
        return describe(config) | {LAYER: layer}

    monkeypatch.setattr(fake_workers, "describe_layers", with_hidden_states)
    return lambda **options: start(CaptureEngine, speculative_config=CAPTURING, **options)


@pytest.fixture
def client():
    with HiddenStateClient(None) as client:
        yield client


@pytest.mark.parametrize("mode", ["sync", "async-tp2", "hybrid"])
def test_interleaved_prompts_get_their_own_rows(start_capture, client, models, mode):
    options = MODES.get(mode) or {}
    if mode == "hybrid":  # Here vLLM gives the hidden states smaller blocks than were configured.
        options = {"model": models.without_weights("swa"), "num_blocks": 512, "max_model_len": 256}
        options["load_format"] = "dummy"
    engine = start_capture(max_num_batched_tokens=48, long_prefill_token_threshold=16, **options)
    free = engine.free_blocks
    prompts = [random_prompt(length, length) for length in (1, 15, 16, 17, 100, 70)]
    prompts.append(prompts[4][:64])
    outputs = [engine.add(make_request(f"r{at}", one, 1)) for at, one in enumerate(prompts)]
    engine.run_until(lambda: all(output.finish_reason for output in outputs))
    engine.step()
    for prompt, output in zip(prompts, outputs, strict=True):
        sample = client.pull(output.kv_transfer_params["handle"], prompt)
        assert torch.equal(sample.hidden_states, rows_of(prompt))
    engine.run_until(lambda: engine.idle)
    assert engine.free_blocks == free


def test_a_request_with_more_than_token_ids_gets_an_error_and_holds_nothing(start_capture):
    engine = start_capture()
    free = engine.free_blocks
    assert "media" in engine.offer(random_prompt(20), mm_features=[fake_image("a")])["error"]
    assert engine.free_blocks == free


def test_after_a_weight_update_samples_have_another_source(start_capture, client):
    engine, prompt = start_capture(prefix_caching=False), random_prompt(20)
    client.pull(engine.offer(prompt)["handle"])
    engine.core.collective_rpc("reload_weights")
    engine.offer(prompt)  # Its steps bring the scheduler the news.
    with pytest.raises(CaptureError, match="no weights_id"):
        client.pull(engine.offer(prompt)["handle"])
    engine.core.collective_rpc("kvferry_set_weights_id", args=("second",))
    engine.offer(prompt)
    with pytest.raises(CaptureError, match="model_digest"):
        client.pull(engine.offer(prompt)["handle"])
    with HiddenStateClient(None) as new:
        assert torch.equal(new.pull(engine.offer(prompt)["handle"]).hidden_states, rows_of(prompt))


@pytest.mark.parametrize("adapter", [None, LoRARequest("tuned", 1, "/unread")])
def test_only_a_request_with_no_adapter_uses_the_prefix_cache(start_capture, adapter):
    engine, prompt = start_capture(), random_prompt(100)
    engine.offer(prompt, lora_request=adapter)
    engine.add(make_request("again", prompt, 1, lora_request=adapter))
    computed = engine.scheduler.schedule().num_scheduled_tokens["again"]
    assert (computed == len(prompt)) == (adapter is not None)


def test_a_build_that_leaks_adapters_captures_one_sequence_at_a_time(configure):
    def batch(**options):
        return configure(kv=connector(), max_num_seqs=8, **options).scheduler_config.max_num_seqs

    assert leaks_adapters() == vllm.__version__.startswith("0.32.")
    assert batch(speculative_config=CAPTURING, enable_lora=True) == (1 if leaks_adapters() else 8)
    assert batch(speculative_config=CAPTURING) == batch(enable_lora=True) == 8


def test_vllm_takes_pipeline_stages_only_with_our_connector(configure):
    options = {"speculative_config": CAPTURING, "pipeline_parallel_size": 2}
    config = configure(kv=connector(), **options)
    assert config.speculative_config.target_parallel_config.pipeline_parallel_size == 2
    with pytest.raises(NotImplementedError, match="Pipeline parallelism is not supported"):
        configure(**options)
