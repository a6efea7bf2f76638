"""Real capture engines with LoRA adapters and pipeline stages, beside Transformers and PEFT."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from kvferry.cli import main
from kvferry.hidden import CaptureError, HiddenStateClient
from tests.hidden.bridges.process import Trainer
from tests.hidden.client.test_real_capture import HELD, MIXED_LENGTHS, check_batch, handle_of
from tests.hidden.fleet import ENV, SECRET, router_before, start_capture
from tests.hidden.reference import check_sample
from tests.support.models import LAYERS, random_prompt

pytestmark = pytest.mark.slow

ALL_LAYERS = ",".join(map(str, range(LAYERS + 1)))
PROMPT = random_prompt(700, 1)  # several blocks and chunks


def start(engines, models, *flags):
    env = ENV | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    engine = start_capture(engines, models.llama(), *flags, layers=ALL_LAYERS, env=env)
    return engine.wait_ready()


@pytest.fixture(scope="module")
def peft(models, tmp_path_factory):
    """Checks a sample of `PROMPT` against the adapter with a seed."""
    model = models.llama()
    with closing(Trainer("peft", tmp_path_factory.mktemp("peft"), SECRET)) as process:

        def check(sample, seed):
            right = process("hidden_states", str(model), str(models.lora(seed)), PROMPT)
            check_sample(model, sample, PROMPT, right)

        yield check


@pytest.fixture(
    scope="module", params=[2, pytest.param(1, marks=pytest.mark.long)], ids="pp{}".format
)
def engine(request, engines, models, peft):
    adapters = [f"tuned{seed}={models.lora(seed)}" for seed in (0, 1)]
    flags = "-pp", request.param, "--enable-lora", "--max-loras", 2, "--lora-modules", *adapters
    with start(engines, models, *flags) as started:
        yield started
        started.wait_metric(HELD, 0, timeout_s=5)


@pytest.fixture(scope="module")
def url(engine, tmp_path_factory):
    with router_before([engine], tmp_path_factory.mktemp("router")) as router:
        yield router.url


def test_each_adapter_has_its_own_states_and_source(url, engine, models, peft):
    pulled, digests = engine.metric("kvferry_offers_total", outcome="pulled"), set()
    for name, seed in (("tuned0", 0), (None, None), ("tuned1", 1), ("tuned0", 0)):
        with HiddenStateClient(url, name, secret=SECRET, timeout_s=60) as client:
            sample = client.fetch(PROMPT)
        peft(sample, seed) if name else check_sample(models.llama(), sample, PROMPT)
        digests.add(client.source.model_digest)
    assert len(digests) == 3
    engine.wait_metric("kvferry_offers_total", pulled + 4, outcome="pulled")
    assert engine.metric("kvferry_offers_total") == pulled + 4  # None was computed twice.


def test_the_base_model_gets_no_adapter_from_requests_beside_it(url, models, peft):
    def fetch(name):
        with HiddenStateClient(url, name, secret=SECRET, timeout_s=120) as client:
            prompt = PROMPT if name else random_prompt(600, next(seeds))  # Never a cached one.
            return client.fetch(prompt), prompt

    names, seeds = ["tuned0", None, "tuned1", None] * 2, iter(range(100, 104))
    with ThreadPoolExecutor(len(names)) as pool:
        fetched = list(pool.map(fetch, names))
    for name, (sample, prompt) in zip(names, fetched, strict=True):
        peft(sample, int(name[-1])) if name else check_sample(models.llama(), sample, prompt)


def test_the_stages_together_equal_one_rank(url, models, capture):
    with HiddenStateClient(url, secret=SECRET, timeout_s=60) as client:
        samples = check_batch(client, models.llama(), MIXED_LENGTHS, 0)
    with HiddenStateClient(capture.url, secret=SECRET, timeout_s=60) as whole:
        for sample in samples:
            expected = whole.fetch(sample.token_ids)
            ours = sample.hidden_states[:, list(expected.layer_ids)]
            torch.testing.assert_close(ours, expected.hidden_states, atol=1e-4, rtol=1e-4)
    assert client.source.model_digest == whole.source.model_digest


def test_a_request_for_a_long_answer_still_offers_its_prompt(engine, models):
    prompt = random_prompt(40, 2)
    with HiddenStateClient(None, secret=SECRET) as reader:
        handle = handle_of(engine, prompt, max_tokens=8, min_tokens=4)
        check_sample(models.llama(), reader.pull(handle), prompt)


def test_a_failed_pull_of_an_adapter_is_not_made_up_for_by_the_base_model(engine):
    with HiddenStateClient(engine.url, secret=SECRET, timeout_s=60) as client:
        handle = handle_of(engine, [5, 6], model="tuned0")
        with HiddenStateClient(None, secret=SECRET) as first:
            first.pull(handle)
        with pytest.raises(CaptureError, match="model_digest"):
            client.pull(handle)
        assert client.source is None
        client.pull(handle_of(engine, [5, 6], model="tuned0"))


def test_an_adapter_that_is_replaced_is_another_source(engine, models, peft, tmp_path):
    """It keeps its name and path, by which vLLM's prefix cache knows it."""

    def load(seed):
        shutil.copytree(models.lora(seed), tmp_path, dirs_exist_ok=True)
        body = {"lora_name": "live", "lora_path": str(tmp_path), "load_inplace": True}
        engine.post("/v1/load_lora_adapter", body).raise_for_status()

    load(0)
    with HiddenStateClient(engine.url, "live", secret=SECRET, timeout_s=60) as before:
        peft(before.fetch(PROMPT), 0)
        load(1)
        with pytest.raises(CaptureError, match="model_digest"):
            before.fetch(PROMPT)
    with HiddenStateClient(engine.url, "live", secret=SECRET, timeout_s=60) as after:
        peft(after.fetch(PROMPT), 1)
    with HiddenStateClient(engine.url, "tuned1", secret=SECRET, timeout_s=60) as never_replaced:
        never_replaced.fetch([5, 6])
    assert after.source == never_replaced.source  # So a capture can resume after a restart.


def test_a_folder_belongs_to_one_adapter(url, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("KVFERRY_SECRET", SECRET)
    (data := tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": [5, 6, 7]}))

    def export(*flags):
        with pytest.raises(SystemExit) as ended:
            main(["capture", str(data), "--url", url, "--out", str(tmp_path / "out"), *flags])
        return ended.value.code, "".join(capsys.readouterr())

    assert not export("--model", "tuned0")[0]
    for status, output in (export("--model", "tuned1"), export()):
        assert status == 1 and "model_digest" in output
    assert not export("--model", "tuned0")[0]


@pytest.mark.long
@pytest.mark.parametrize("flags", [("-pp", 3), ("-pp", 2, "-tp", 2)], ids=["pp3", "pp2-tp2"])
def test_a_middle_stage_and_several_ranks_in_a_stage(own_engines, models, flags):
    engine = start(own_engines, models, *flags)
    with HiddenStateClient(engine.url, secret=SECRET, timeout_s=60) as client:
        check_batch(client, models.llama(), MIXED_LENGTHS, 0)
    engine.wait_metric(HELD, 0, timeout_s=5)
