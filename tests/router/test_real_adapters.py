"""`kvferry lora` on real vLLM engines, beside a single engine that started with the adapter."""

import shutil

import pytest

from tests.cli.running import run
from tests.router.real_fleet import EXTERNAL, PULLED, SECRET
from tests.support.models import random_prompt

pytestmark = pytest.mark.slow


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
