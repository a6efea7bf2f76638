"""`kvferry lora` on real SGLang engines, beside a plain one that started with the adapter."""

import json
import re
import shutil

import pytest

from tests.cli.running import run
from tests.engines.sglang.pair import ADMIN
from tests.engines.sglang.routed import COMPLETIONS, GREEDY, PULLED, SECRET, gist_of, routed
from tests.router.replacements import SEEDS, Replacements
from tests.support.models import random_prompt

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

RESPONSES = "/v1/responses"
FLAGS = (
    *("--served-model-name", "tiny", "--enable-lora", "--lora-backend", "torch_native"),
    *("--max-lora-rank", 8, "--lora-target-modules", "q_proj", "k_proj", "v_proj"),
)


def test_an_adapter_is_loaded_replaced_and_unloaded(
    own_sglang_engines, models, tmp_path, monkeypatch
):
    def start(role, *flags):
        return own_sglang_engines.start(models.llama(), role, *FLAGS, *flags, env=env)

    def lora(*words):
        return run("lora", *words, "--url", other.http.base_url)

    def load(seed):
        shutil.copytree(models.lora(seed), tmp_path / "adapter", dirs_exist_ok=True)
        code, output = lora("load", "tuned", tmp_path / "adapter")
        assert code == 0 and "on 2 of 2 engines" in output, output

    for name, value in (env := SECRET | ADMIN).items():
        monkeypatch.setenv(name, value)
    plain = start(None, "--lora-paths", f"tuned={models.lora()}")
    prefill, decode = start("prefill"), start("decode")
    body = GREEDY | {"model": "tiny:tuned", "prompt": random_prompt(100)}
    (folder := tmp_path / "other").mkdir()
    with (
        routed(plain, [prefill], [decode], tmp_path, "--workers", 2) as router,
        routed(plain, [prefill], [decode], folder) as other,  # It gets the orders.
    ):
        base = router.check(COMPLETIONS, body | {"model": "tiny"})
        load(seed=1)
        earlier = gist_of(router.http.post(COMPLETIONS, json=body))
        load(seed=0)
        tuned = router.check(COMPLETIONS, body)
        assert len({one["texts"][0] for one in (base, earlier, tuned)}) == 3
        decode.wait_metric(PULLED, 300)

        lines = ({"timestamp": at, "input_length": 200, "output_length": 4} for at in (0, 100))
        (tmp_path / "trace").write_text("\n".join(map(json.dumps, lines)))
        bench = "bench", "--url", other.http.base_url, "--trace", tmp_path / "trace"
        bench += "--rates", 5, "--rounds", 1, "--requests", 2
        code, output = run(*bench, "tuned")
        assert code and "engine for tuned, only for tiny, tiny:tuned" in output
        code, output = run(*bench, "tiny:tuned")
        assert code == 0 and decode.metric(PULLED) >= 700, output

        # Were SGLang to apply these, the router would not have to refuse them.
        asked = {"input": "Ahoy", "temperature": 0, "max_output_tokens": 8}
        for path, fields, model in (COMPLETIONS, body, "tuned"), (RESPONSES, asked, "tiny:tuned"):
            replies = (plain.post(path, fields | {"model": one}).text for one in (model, "tiny"))
            assert len({re.search(r'"text":".+?"', reply)[0] for reply in replies}) == 1
            assert router.http.post(path, json=fields | {"model": model}).status_code == 400

        code, output = lora("load", "tuned", tmp_path / "typo")
        assert code == 1 and "Nothing has changed" in output
        assert gist_of(router.http.post(COMPLETIONS, json=body))["texts"] == tuned["texts"]
        assert lora("unload", "tuned")[0] == 0
        assert router.http.post(COMPLETIONS, json=body).status_code == 400


def test_each_answer_has_one_set_of_weights_through_replacements_and_drains(
    own_sglang_engines, models, tmp_path, monkeypatch
):
    def start(role, *flags):
        return own_sglang_engines.start(models.llama(), role, *FLAGS, *flags, env=env)

    for name, value in (env := SECRET | ADMIN).items():
        monkeypatch.setenv(name, value)
    plain = start(None, "--lora-paths", *(f"{seed}={models.lora(seed)}" for seed in SEEDS))
    prefill, *decodes = map(start, ("prefill", "decode", "decode"))
    (folder := tmp_path / "other").mkdir()
    with (
        routed(plain, [prefill], decodes, tmp_path, "--workers", 2) as router,
        routed(plain, [prefill], decodes, folder) as other,
    ):
        urls = [str(one.http.base_url) for one in (router, other)]
        load = Replacements(urls, plain, models, "tiny:")
        load.run(decodes, lambda: load.total("moves"))
        assert not load.total("errors")
        assert all(engine.metric(PULLED) for engine in decodes)
        prefill.wait_metric("kvferry_held_blocks", 0)
