"""What an operator does to real engines while requests flow."""

import itertools
import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.launch.command import Command
from tests.router.real_fleet import EXTERNAL, PULLED, SECRET, router_before
from tests.support.handoffs import connector
from tests.support.models import random_prompt
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

PROMPTS = [random_prompt(200, seed) for seed in range(4)]


def complete(url, prompt):
    """With a new salt, no engine has the prompt's cache, so all of it has to move."""
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 8, "cache_salt": uuid.uuid4().hex}
    response = httpx.post(f"{url}/v1/completions", json=body, timeout=60)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["text"]


def status(url):
    return httpx.get(f"{url}/status").json()


@contextmanager
def flow(fleet, urls):
    """Three clients, who ask without a pause and check each answer. Yields a list of their asks."""
    right = [complete(fleet.plain.url, prompt) for prompt in PROMPTS]
    numbers, done, stop = itertools.count(), [], threading.Event()

    def client():
        while not stop.is_set():
            number = next(numbers)
            url, which = urls[number % len(urls)], number % len(PROMPTS)
            assert complete(url, PROMPTS[which]) == right[which]
            done.append(url)

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(client) for _ in range(3)]
        try:
            yield done
        finally:
            stop.set()
            for one in clients:
                one.result()


def wait_pulling(engine):
    before = engine.metric("kvferry_pulls_total", outcome="ok")
    wait_until(lambda: engine.metric("kvferry_pulls_total", outcome="ok") >= before + 6, "pulls")


def failed_pulls(fleet):
    def failed(engine):
        name = "kvferry_pulls_total"
        return engine.metric(name) - engine.metric(name, outcome="ok")

    return failed(fleet.prefill) + failed(fleet.decode)


def test_roles_swap_and_an_engine_drains_with_no_failed_request(fleet, tmp_path):
    def order(*words):
        with Command([*words, "--url", router.url], tmp_path, env=SECRET) as command:
            assert command.wait_exit() == 0, command.output

    first, second, failed = fleet.prefill, fleet.decode, failed_pulls(fleet)
    with router_before(first.url, second.url, tmp_path / "router") as router, ExitStack() as stack:
        for engine in (first, second):  # They would hold their roles for the next test's router.
            stack.callback(order, "role", engine.url, "listed")
        with flow(fleet, [router.url]) as done:
            wait_pulling(second)
            order("role", first.url, "decode")
            order("role", second.url, "prefill")
            wait_pulling(first)

            order("drain", second.url, "--linger", "0")
            assert second.metric("kvferry_held_blocks") == 0
            drained, count = status(router.url)["engines"][1], len(done)
            wait_until(lambda: len(done) >= count + 6, "answers from the engine that is left")
            assert status(router.url)["engines"][1]["requests"] == drained["requests"]
            assert drained["state"] == "drained"

            order("drain", second.url, "--undo")
            wait_pulling(first)
        assert (status(router.url)["errors"], status(router.url)["retries"]) == (0, 0)
    assert failed_pulls(fleet) == failed
    for engine in (first, second):
        engine.wait_metric("kvferry_held_blocks", 0)


def test_two_routers_share_engines_and_show_their_pulls(fleet, tmp_path):
    before, engines = fleet.pulled_tokens, (fleet.prefill.url, fleet.decode.url)
    with ExitStack() as stack:
        urls = [stack.enter_context(router_before(*engines, tmp_path / name)).url for name in "ab"]
        with flow(fleet, urls) as done:
            wait_until(lambda: len(done) >= 16, "answers")
        fleet.decode.wait_metric(PULLED, before + 199 * len(done), **EXTERNAL)
        fleet.prefill.wait_metric("kvferry_held_blocks", 0)
        for url in urls:
            assert status(url)["handoffs"] == done.count(url) > 0
            # Pulls are read from the engines, so each router shows the other's too.
            wait_until(lambda url=url: status(url)["pulls"].get("ok") == len(done), "the pulls")
            assert status(url)["first_token_ms"]["handoff"] > 0
            assert router_metric(url, "handoffs_total", outcome="ok") == len(done)
            assert router_metric(url, "handoff_seconds_sum") > 0


def router_metric(url, name, **labels):
    return sum(
        sample.value
        for family in text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
        for sample in family.samples
        if sample.name == f"kvferry_router_{name}" and labels.items() <= sample.labels.items()
    )


@pytest.mark.long
def test_a_batch_from_other_weights_is_recomputed_and_its_offers_end(
    fleet, own_engines, models, tmp_path
):
    def ask(url):
        body = {"prompt": PROMPTS, "temperature": 0, "max_tokens": 8}
        reply = httpx.post(f"{url}/v1/completions", json=body, timeout=60).raise_for_status()
        return [choice["text"] for choice in reply.json()["choices"]]

    kv, flags = connector(host="127.0.0.1"), ("--served-model-name", "tiny")
    prefill, decode = (
        own_engines.start(models.llama(seed), *flags, kv=kv, env=SECRET) for seed in (1, 0)
    )
    with router_before(prefill.url, decode.url, tmp_path) as router:
        assert ask(router.url) == ask(fleet.plain.url)
        decode.wait_metric("kvferry_pulls_total", len(PROMPTS), outcome="binding")
        prefill.wait_metric("kvferry_offers_total", len(PROMPTS), outcome="cancelled")
        prefill.wait_metric("kvferry_held_blocks", 0)


@pytest.mark.long
def test_everything_on_ipv6(own_engines, models, tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    # Over TCP, since two engines on one host would else move the bytes through memory.
    kv = connector(host="::1", transport="tcp")
    started = [own_engines.start(models.llama(), "--host", "::1", kv=kv, env=SECRET) for _ in "pd"]
    prefill, decode = (f"http://[::1]:{engine.port}" for engine in started)
    with router_before(prefill, decode, tmp_path, "--host", "::1") as router:
        assert router.url.startswith("http://[::1]:")
        assert complete(router.url, PROMPTS[0]) == complete(decode, PROMPTS[0])
        wait_until(lambda: status(router.url)["pulls"].get("ok") == 1, "the pull")
