"""`kvferry lora` on real vLLM engines, beside a single engine that started with the adapter."""

import shutil
from contextlib import ExitStack

import pytest

from tests.cli.running import run
from tests.launch.command import Command
from tests.router.real_fleet import EXTERNAL, PULLED, SECRET
from tests.router.replacements import SEEDS, Replacements
from tests.support.handoffs import connector
from tests.support.models import random_prompt

pytestmark = pytest.mark.slow

PREEMPTED = "vllm:num_preemptions_total"


def complete(clients, model):
    body = {"model": model, "prompt": random_prompt(300, 77), "temperature": 0, "max_tokens": 8}
    return clients.http.post("/v1/completions", json=body)


def test_an_adapter_is_loaded_replaced_in_its_directory_and_unloaded(
    fleet, models, tmp_path, monkeypatch
):
    def lora(*words):
        return run("lora", *words, "--url", fleet.routed.url)

    def load(seed):
        shutil.copytree(models.lora(seed), tmp_path / "adapter", dirs_exist_ok=True)
        code, output = lora("load", "fresh", tmp_path / "adapter")
        assert code == 0 and "on 2 of 2 engines of tiny" in output

    def ask():
        """Nothing of the prompt may be cached for these weights, so all of it must move."""
        before, text = fleet.pulled_tokens, text_of(fleet.routed, "fresh")
        fleet.decode.wait_metric(PULLED, before + 299, **EXTERNAL)
        return text

    def text_of(clients, model):
        return complete(clients, model).raise_for_status().json()["choices"][0]["text"]

    monkeypatch.setenv("KVFERRY_SECRET", SECRET["KVFERRY_SECRET"])
    base, tuned = (text_of(fleet.direct, model) for model in ("tiny", "tuned"))
    load(seed=1)
    assert len({base, tuned, ask()}) == 3
    # The engine has room for one adapter, so this stream would go on with the new files.
    endless = {"model": "fresh", "prompt": "a", "max_tokens": None, "ignore_eos": True}
    with fleet.routed.http.stream(
        "POST", "/v1/completions", json=endless | {"stream": True}
    ) as old:
        next(lines := old.iter_lines())
        load(seed=0)
        assert any(line.startswith('data: {"error"') for line in lines)
    assert ask() == tuned

    code, output = lora("load", "fresh", tmp_path / "typo")
    assert code == 1 and "Nothing has changed" in output and "typo" in output
    assert text_of(fleet.routed, "fresh") == tuned
    order = {"version": 2**50, "model": "tiny", "name": "fresh", "path": ""}
    assert fleet.decode.post("/kvferry/adapter", order).status_code == 401

    assert lora("unload", "fresh")[0] == 0
    assert complete(fleet.routed, "fresh").status_code == 404


@pytest.mark.long
@pytest.mark.timeout(900)
def test_each_answer_has_one_set_of_weights_through_replacements_drains_and_full_caches(
    engines, models, tmp_path, monkeypatch
):
    def start(*more, **options):
        flags = "--served-model-name", "tiny", "--enable-lora", "--max-cpu-loras", 4
        stack.callback((engine := engines.start(models.llama(), *flags, *more, **options)).kill)
        return engine

    def start_router(workers):
        words = ["router", "--port", 0, "--workers", workers, "--sse-keep-alive-interval", 0.2]
        words += ["--prefill", prefill.url, "--decode", *(engine.url for engine in decodes)]
        (folder := tmp_path / f"router-{workers}").mkdir()
        router = stack.enter_context(Command(words, folder, SECRET))
        router.wait_for(r"(?s)is ready.*is ready.*is ready")
        return router.wait_for(r"serving at (\S+)/v1")[1]

    monkeypatch.setenv("KVFERRY_SECRET", SECRET["KVFERRY_SECRET"])
    small = "--block-size", 32, "--num-gpu-blocks-override", 24, "--max-model-len", 512
    with ExitStack() as stack:
        plain = start("--lora-modules", *(f"{seed}={models.lora(seed)}" for seed in SEEDS))
        fleet = [start(*small, kv=connector(host="127.0.0.1"), env=SECRET) for _ in range(3)]
        prefill, *decodes = (engine.wait_ready() for engine in fleet)
        load = Replacements([start_router(1), start_router(2)], plain.wait_ready(), models)
        load.run(decodes, lambda: load.total("moves") and any(e.metric(PREEMPTED) for e in fleet))
        assert not load.total("errors")
        assert all(engine.metric(PULLED, **EXTERNAL) for engine in decodes)
        for engine in fleet:
            engine.wait_metric("kvferry_held_blocks", 0)
            engine.wait_metric("kvferry_spilled_bytes", 0)
