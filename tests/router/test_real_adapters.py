"""`kvferry lora` on real vLLM engines, beside a single engine that started with the adapter."""

import json
import random
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from threading import Event

import httpx
import pytest

from tests.cli.running import run
from tests.launch.command import Command
from tests.router.real_fleet import EXTERNAL, PULLED, SECRET, drain
from tests.support.handoffs import connector
from tests.support.models import random_prompt
from tests.support.waiting import wait_until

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


def answer(url, model, prompt, stream=False):
    body = {"model": model, "prompt": prompt, "temperature": 0, "max_tokens": 60, "stream": stream}
    reply = httpx.post(f"{url}/v1/completions", json=body | {"ignore_eos": True}, timeout=300)
    assert reply.status_code == 200 and '"error"' not in reply.text, reply.text
    events = [one.removeprefix("data: ") for one in reply.text.split("\n\n") if "{" in one]
    return "".join(json.loads(one)["choices"][0]["text"] for one in events)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_each_answer_has_one_set_of_weights_through_replacements_drains_and_full_caches(
    engines, models, tmp_path, monkeypatch
):
    monkeypatch.setenv("KVFERRY_SECRET", SECRET["KVFERRY_SECRET"])
    seeds, prompts = range(3), [random_prompt(100 + 40 * seed, seed) for seed in range(6)]
    flags = "--served-model-name", "tiny", "--enable-lora", "--max-cpu-loras", 4
    small = "--block-size", 32, "--num-gpu-blocks-override", 24, "--max-model-len", 512
    modules = "--lora-modules", *(f"{seed}={models.lora(seed)}" for seed in seeds)
    kv, stop = connector(host="127.0.0.1"), Event()
    # Each load's seed. A request may get any from the last that had returned when it began.
    begun, returned, checked = [], [], []

    def load(router, seed):
        begun.append(seed)
        code, output = run("lora", "load", "tuned", models.lora(seed), "--url", router.url)
        assert code == 0 and "on 3 of 3 engines" in output, output
        returned.append(seed)

    def client(number):
        rng = random.Random(number)
        while not stop.is_set():
            at, first = rng.randrange(len(prompts)), len(returned) - 1
            text = answer(rng.choice(routers).url, "tuned", prompts[at], rng.random() < 0.5)
            assert text in [right[seed][at] for seed in begun[first:]], (at, begun[first:])
            checked.append(text)

    def serve(more):
        wanted = len(checked) + more
        wait_until(lambda: len(checked) >= wanted or any(c.done() for c in clients), "answers", 300)
        for ended in filter(Future.done, clients):
            ended.result()

    def total(name):
        return sum(httpx.get(f"{router.url}/status").json()[name] for router in routers)

    with ExitStack() as stack:
        plain = engines.start(models.llama(), *flags, *modules)
        fleet = [engines.start(models.llama(), *flags, *small, kv=kv, env=SECRET) for _ in range(3)]
        for engine in (plain, *fleet):
            stack.callback(engine.kill)
        prefill, *decodes = (engine.wait_ready() for engine in fleet)
        plain.wait_ready()
        right = [[answer(plain.url, str(seed), one) for one in prompts] for seed in seeds]
        assert len({text for texts in right for text in texts}) == len(seeds) * len(prompts)
        words = ["router", "--port", 0, "--sse-keep-alive-interval", 0.2, "--prefill", prefill.url]
        words += ["--decode", *(engine.url for engine in decodes)]
        routers = []
        for workers in (1, 2):
            (folder := tmp_path / f"router-{workers}").mkdir()
            router = stack.enter_context(Command([*words, "--workers", workers], folder, SECRET))
            router.url = router.wait_for(r"serving at (\S+)/v1")[1]
            router.wait_for(r"(?s)is ready.*is ready.*is ready")
            routers.append(router)
        load(routers[0], 0)
        wait_until(lambda: "tuned" in httpx.get(f"{routers[1].url}/v1/models").text, "the adapter")
        with ThreadPoolExecutor(6) as pool:
            clients = [pool.submit(client, number) for number in range(6)]
            try:
                for number in count(1):
                    serve(6)
                    router, draining = routers[number % 2], decodes[number // 2 % 2]
                    drain(router.url, draining)
                    load(router, number % len(seeds))
                    serve(4)
                    drain(router.url, draining, False)
                    is_full = any(engine.metric(PREEMPTED) for engine in decodes)
                    if number >= 12 and is_full and total("moves"):
                        break
            finally:
                stop.set()
            for one in clients:
                one.result()
        assert total("handoffs") and not total("errors")
        assert all(engine.metric(PULLED, **EXTERNAL) for engine in decodes)
        for engine in fleet:
            engine.wait_metric("kvferry_held_blocks", 0)
            engine.wait_metric("kvferry_spilled_bytes", 0)
