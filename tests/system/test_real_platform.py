"""Two router processes before one fleet of real vLLM engines, and prompts of 100,000 tokens."""

import json
import random
import re
import shutil
from contextlib import ExitStack, contextmanager
from itertools import islice

import httpx
import pytest

from tests.cli.running import run
from tests.launch.command import Command
from tests.router.discovery.rig import free_ports
from tests.router.real_fleet import ALWAYS_HAND_OFF, EXTERNAL, PULLED, SECRET
from tests.support.handoffs import connector
from tests.support.models import NARROW_KV_WIDTH, random_prompt
from tests.support.otlp import QUICK_EXPORTS, Collector, traceparent
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

HOST = "127.0.0.1"
ENV = SECRET | QUICK_EXPORTS
LONG = 100_000
TOKEN_BYTES = 2 * NARROW_KV_WIDTH * 4
PULLED_BYTES = "kvferry_pulled_bytes_total"
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 8}


class Fleet:
    """Engines announce themselves to three ports, of which the last is for a later router."""

    def __init__(self, engines, model, folder, stack):
        self._engines, self._model, self._folder, self._stack = engines, model, folder, stack
        self.collector = stack.enter_context(Collector(folder))
        self._tracing = "--otlp-traces-endpoint", self.collector.grpc_url
        self._ports = free_ports(3)
        started = [self.start_engine(role) for role in ("prefill", "decode")]
        self.routers = [stack.enter_context(self.start_router(at)) for at in range(2)]
        self.prefill, self.decode = (engine.wait_ready() for engine in started)
        self.roles = {self.prefill.url: "prefill", self.decode.url: "decode"}
        self.wait_for_roles(self.roles)

    def start_engine(self, role):
        (port,) = free_ports(1)
        kv = connector(host=HOST, proxy_ip=HOST, proxy_port=self._ports, http_port=port)
        kv["kv_connector_extra_config"]["role"] = role
        flags = "--served-model-name", "tiny", "--max-model-len", 131072, "--enable-lora"
        env = ENV | {"OTEL_SERVICE_NAME": role}
        engine = self._engines.start(self._model, *flags, *self._tracing, kv=kv, env=env, port=port)
        self._stack.callback(engine.kill)
        return engine

    def start_router(self, at):
        (folder := self._folder / f"router-{at}").mkdir()
        words = ["router", "--discovery", f"{HOST}:{self._ports[at]}", "--port", 0, ALWAYS_HAND_OFF]
        return Command([*words, "--sse-keep-alive-interval", 0.5, *self._tracing], folder, ENV)

    def wait_for_roles(self, roles, routers=None):
        for router in routers or self.routers:
            router.url = router.wait_for(r"serving at (\S+)/v1")[1]
            wait_until(lambda one=router: roles_at(one) == roles, f"the roles {roles}", 120, 0.1)


@pytest.fixture(scope="module")
def fleet(engines, models, tmp_path_factory):
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVFERRY_SECRET", SECRET["KVFERRY_SECRET"])
        yield Fleet(engines, models.seeded("narrow"), tmp_path_factory.mktemp("platform"), stack)


def roles_at(router):
    return {one["url"]: one["state"] == "ready" and one["role"] for one in router.engines()}


def complete(server, **fields):
    return httpx.post(f"{server.url}/v1/completions", json=GREEDY | fields, timeout=120)


def text_of(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["text"]


@contextmanager
def endless_stream(router, model):
    body = {"model": model, "prompt": "a", "max_tokens": None, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", f"{router.url}/v1/completions", json=body, timeout=60) as reply:
        lines = reply.iter_lines()
        next(line for line in lines if line.startswith('data: {"id"'))
        yield lines


def test_an_adapter_ordered_through_one_router_holds_at_once_for_all(fleet, models, tmp_path):
    first, second = fleet.routers
    prompt, salts = random_prompt(300), map(str, range(99))

    def lora(router, *words):
        code, output = run("lora", *words, "--url", router.url)
        assert code == 0, output
        return output

    def load(router, seed):
        shutil.copytree(models.lora(seed, "narrow"), tmp_path / "adapter", dirs_exist_ok=True)
        return lora(router, "load", "tuned", tmp_path / "adapter")

    def ask(server):
        return complete(server, model="tuned", prompt=prompt, cache_salt=next(salts))

    def handed_off(router):
        before, text = fleet.decode.metric(PULLED, **EXTERNAL), text_of(ask(router))
        fleet.decode.wait_metric(PULLED, before + len(prompt) - 1, 10, **EXTERNAL)
        return text

    base = text_of(complete(fleet.decode, prompt=prompt))
    assert "on 2 of 2 engines" in load(first, seed=0)
    assert "on 2 of 2 engines" in lora(second, "list")
    old = handed_off(second)
    assert old == text_of(ask(fleet.prefill)) != base
    with endless_stream(first, "tuned") as lines:  # Its weights are overwritten, so it must end.
        assert "on 2 of 2 engines" in load(second, seed=1)
        assert any(line.startswith('data: {"error"') for line in islice(lines, 6000))
    new = handed_off(first)
    assert new == text_of(ask(fleet.prefill)) and new not in (base, old)

    joining = fleet.start_engine("prefill")
    with fleet.start_router(2) as later:
        fleet.wait_for_roles(fleet.roles | {joining.url: "prefill"}, [later, first, second])
        assert text_of(ask(joining)) == handed_off(later) == new
        assert re.search("tuned is loaded .* on 3 of 3 engines", lora(later, "list"))
        assert "is unloaded on 3 of 3 engines" in lora(later, "unload", "tuned")
        replies = [ask(one) for one in (first, second, later, joining)]
        assert [one.status_code for one in replies] == [404] * 4, [one.text for one in replies]
    joining.stop()
    fleet.wait_for_roles(fleet.roles)
    assert "No adapter" in lora(first, "list")


def test_find_split_spares_another_routers_clients_and_gives_it_the_roles_back(
    fleet, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    fleet.wait_for_roles(fleet.roles)
    first, second = fleet.routers
    load = "--prompt-tokens", 300, "--output-tokens", 4, "--requests", 6, "--rates", 2
    words = "bench", "--url", first.url, "--find-split", *load, "--rounds", 1
    with endless_stream(second, "tiny"):
        status, output = run(*words)
    assert status == 1 and "serving other clients" in output, output
    fleet.decode.wait_metric("vllm:num_requests_running", 0)
    with Command(words, tmp_path, ENV) as bench:
        aggregated = dict.fromkeys(fleet.roles, "decode")
        wait_until(lambda: roles_at(second) == aggregated, "no disaggregation", 120, 0.1)
        assert bench.wait_exit(120) == 0 and "have their roles back" in bench.output, bench.output
    fleet.wait_for_roles(fleet.roles)
    before = fleet.decode.metric(PULLED, **EXTERNAL)
    text_of(complete(second, prompt=random_prompt(300, seed=1)))
    fleet.decode.wait_metric(PULLED, before + 299, **EXTERNAL)


def long_text(engine):
    words = random.Random(0).choices(["the", "ferry", "left", "at", "noon", "and", "we"], k=LONG)
    text = " ".join(words)
    assert engine.post("/tokenize", {"prompt": text}).json()["count"] == LONG
    return text


def stream_long_prompt(fleet, router, prompt, trace_id):
    """Checks the stream and its trace, and returns its line in the request log."""
    before = fleet.decode.metric(PULLED_BYTES)
    body, headers = GREEDY | {"prompt": prompt, "stream": True}, traceparent(trace_id)
    reply = httpx.post(f"{router.url}/v1/completions", json=body, headers=headers, timeout=60)
    events = reply.raise_for_status().text.split("\n\n")
    chunks = [json.loads(one[6:]) for one in events if one.startswith("data: {")]
    assert events[:2] == [": keep-alive"] * 2 and events[-2] == "data: [DONE]", reply.text
    # The prefill engine has the prompt cached, so it tells quickly what one engine answers.
    alone = text_of(complete(fleet.prefill, prompt=prompt))
    assert "".join(one["choices"][0]["text"] for one in chunks) == alone

    root = fleet.collector.tree(trace_id, lambda root: len(root.all("llm_request")) == 2)
    assert {one.service for one in root.all("llm_request")} == {"prefill", "decode"}
    assert not any(one.has_failed for one in root.all()), root.outline()
    (transfer,) = root.all("transfer")
    moved = transfer.attributes["kvferry.transfer.bytes"]
    assert moved >= (LONG - 1) * TOKEN_BYTES
    fleet.decode.wait_metric(PULLED_BYTES, before + moved)

    text = router.wait_for(rf'(\{{"time".*{trace_id}.*)\n')[1]
    line = json.loads(text)
    counts = "prompt_tokens", "completion_tokens", "cached_tokens", "retries"
    assert [line[name] for name in counts] == [LONG, 8, 0, 0]
    assert len(text) < 4096  # A pipe keeps so many bytes together when several workers write.
    assert 0.8 * LONG <= max(line["prefixes"].values()) <= LONG
    return text


def test_long_prompts_are_kept_alive_traced_logged_and_replayed(fleet, tmp_path, monkeypatch):
    fleet.wait_for_roles(fleet.roles)
    monkeypatch.chdir(tmp_path)
    (logs := tmp_path / "logs").mkdir()
    prompts = long_text(fleet.prefill), random_prompt(LONG, seed=2)
    for at, (router, prompt) in enumerate(zip(fleet.routers, prompts, strict=True)):
        line = stream_long_prompt(fleet, router, prompt, f"{at + 1:032x}")
        (logs / f"router-{at}.log").write_text(f"{line}\n")

    before = fleet.decode.metric(PULLED_BYTES)
    flags = "--trace", logs, "--speed", 1, "--rounds", 1, "--json", "out"
    status, output = run("bench", "--url", fleet.routers[0].url, *flags)
    assert status == 0 and "as recorded" in output and "at most 100,000" in output, output
    (row,) = json.loads((tmp_path / "out").read_text())["rows"]
    assert (row["requests"], row["failed"], row["handoffs"]) == (2, 0, 2)
    assert fleet.decode.metric(PULLED_BYTES) - before >= 2 * (LONG - 1) * TOKEN_BYTES
