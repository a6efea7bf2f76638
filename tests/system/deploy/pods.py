"""The chart's own commands and environments, run on a host each in the place of a kubelet.

`test_pods` runs this in a namespace. The tests go on from one another, as a rollout does.
"""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from tests.engines.vllm.real.pair import Pair, tokens
from tests.launch.command import Command
from tests.support.models import random_prompt
from tests.support.waiting import wait_until
from tests.system.deploy.dashboard import queries
from tests.system.deploy.kubelet import Kubelet
from tests.system.deploy.programs import find, render
from tests.system.hosts.servers import TINY_FLAGS, Servers

LONG_ANSWER = {"max_tokens": 300, "ignore_eos": True}
PROMETHEUS = "127.0.0.1:9090"


class Release(Kubelet):
    def __init__(self, servers, model):
        super().__init__(servers, render(model=str(model), engine={"args": TINY_FLAGS}))
        self.prefill, self.decode, self.spare = map(self.start, ("prefill", "decode", "decode"))
        self.plain = servers.plain_engine(model)
        self.list_engines(prefill=[self.prefill], decode=[self.decode])
        self.router = self.start("router")


@pytest.fixture(scope="module")
def release(models, tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("pods")) as servers:
        yield Release(servers, models.llama())


def ask(release, seed, **fields):
    prompt = random_prompt(200, seed)
    assert [release.router.complete(prompt, **fields)] == tokens(release.plain, prompt, **fields)


def stream_through(release, event):
    """The answer must be whole and right, though `event` is called after its first token."""
    prompt, begun = random_prompt(100), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(release.router.complete, prompt, begun.set, **LONG_ANSWER)
        assert begun.wait(60)
        event()
        assert not answer.done(), "the stream was too short to show anything"
        assert [answer.result()] == tokens(release.plain, prompt, **LONG_ANSWER)


def test_a_router_without_engines_lives_but_is_not_ready(release):
    assert release.probe("router", release.router, "liveness")
    assert not release.probe("router", release.router, "readiness")


def test_the_pods_find_each_other_and_hand_off(release):
    engines = (release.prefill, release.decode, release.plain)
    pair = Pair(*(engine.wait_ready() for engine in engines))
    release.router.wait_state("ready", pair.prefill, pair.decode)
    assert release.probe("router", release.router, "readiness")
    for role in ("prefill", "decode"):
        for kind in ("startup", "readiness", "liveness"):
            assert release.probe(role, getattr(pair, role), kind)
    with pair.succeeding(199):
        ask(release, 1)
    assert pair.decode.metric("kvferry_pulled_bytes_total", transport="tcp") > 0
    assert pair.prefill.metric("kvferry_status_info", status_port="7200") == 1
    assert "by HTTP alone" not in release.router.output


def test_prometheus_has_data_for_every_query_of_the_dashboard(release, tmp_path):
    pods = (release.prefill, release.decode, release.router)
    targets = [{"targets": [pod.url.removeprefix("http://") for pod in pods]}]
    job = {"job_name": "kvferry", "scrape_interval": "1s", "static_configs": targets}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    empty = {query["expr"].replace("$__rate_interval", "1m") for query in queries()}

    def has_data(query):
        url = f"http://{PROMETHEUS}/api/v1/query"
        reply = httpx.get(url, params={"query": query}, trust_env=False)
        assert reply.status_code != 400, reply.text
        found = reply.json()["data"]["result"] if reply.is_success else []
        return any(series["value"][1] != "NaN" for series in found)

    def all_have_data():
        ask(release, 2)
        empty.difference_update(list(filter(has_data, empty)))
        return not empty

    words = [f"--web.listen-address={PROMETHEUS}"]
    with Command(words, tmp_path, program=[find("prometheus")]) as prometheus:
        prometheus.wait_for("ready to receive web requests")
        with suppress(TimeoutError):  # The assertion says more.
            wait_until(all_have_data, "data", 60, 1)
    assert not empty


def test_an_engine_that_is_replaced_ends_its_streams_itself(release):
    old, new, router = release.decode, release.spare.wait_ready(), release.router

    def replace():
        os.kill(old.pid, signal.SIGTERM)
        router.wait_state("down", old)
        assert release.probe("decode", old, "liveness")
        release.list_engines(prefill=[release.prefill], decode=[new])

    stream_through(release, replace)
    wait_until(lambda: not old.alive, "the engine to stop")
    wait_until(lambda: old.url not in router.states(), "the router to forget it")
    router.wait_state("ready", new)
    with Pair(release.prefill, new, release.plain).succeeding(199):
        ask(release, 3)
    assert [router.status()[total] for total in ("resumes", "errors")] == [0, 0]


def test_a_router_that_is_stopped_ends_its_streams(release):
    router = release.router

    def stop():
        router.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not release.probe("router", router, "readiness"), "it to be unready")

    stream_through(release, stop)
    assert router.wait_exit() == 0
