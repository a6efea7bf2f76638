"""Like `pods`, for vLLM engines that span two hosts each, and a capture engine beside them."""

import os
import signal
import subprocess

import pytest

from kvferry.hidden import HiddenStateClient
from tests.engines.vllm.real.pair import Pair
from tests.support.models import random_prompt
from tests.support.waiting import wait_until
from tests.system.deploy.kubelet import Kubelet
from tests.system.deploy.pods import ask, stream_through
from tests.system.deploy.programs import container_of, render
from tests.system.hosts.servers import TINY_FLAGS, Servers

SPANNING = {
    "nodes": 2,
    "args": ["--tensor-parallel-size", 2],
    "env": [{"name": "GLOO_SOCKET_IFNAME", "value": "eth0"}],
}


class Release(Kubelet):
    def __init__(self, servers, model):
        roles = {"prefill": SPANNING, "decode": SPANNING, "capture": {"layers": [2, 0]}}
        super().__init__(servers, render(model=str(model), engine={"args": TINY_FLAGS}, **roles))
        self.prefill, self.decode, self.capture = map(self.start, roles)
        self.workers = {
            role: self.start(role, getattr(self, role)) for role in ("prefill", "decode")
        }
        self.plain = servers.plain_engine(model)
        self.list_engines(**{role: [getattr(self, role)] for role in roles})
        self.router = self.start("router")
        self.plain.wait_ready()
        self.router.wait_state("ready", *(getattr(self, role).wait_ready() for role in roles))


@pytest.fixture(scope="module")
def release(models, tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("pods")) as servers:
        yield Release(servers, models.llama())


def test_a_handoff_between_engines_that_span_hosts(release):
    for role in ("prefill", "decode", "capture"):
        for kind in ("startup", "readiness", "liveness"):
            assert release.probe(role, getattr(release, role), kind)
    with Pair(release.prefill, release.decode, release.plain).succeeding(199):
        ask(release, 1)


def test_a_trainer_pulls_through_the_same_router(release):
    with HiddenStateClient(release.router.url, secret=release.secret()) as client:
        sample = client.fetch(random_prompt(50))
    assert sample.layer_ids == (0, 2) and sample.hidden_states.shape[:2] == (50, 2)
    assert sample.hidden_states.any(dim=-1).all()


def test_a_worker_waits_until_its_leader_has_drained(release):
    leader, worker = release.decode, release.workers["decode"]
    hook = container_of(release.objects, "decode", "worker")["lifecycle"]["preStop"]["exec"]
    env = os.environ | {"LWS_LEADER_ADDRESS": leader.host.address}
    waiting = subprocess.Popen([*worker.host.enter, *hook["command"]], env=env)

    def stop():
        os.kill(leader.pid, signal.SIGTERM)
        release.router.wait_state("down", leader)
        assert waiting.poll() is None

    try:
        stream_through(release, stop)
        assert waiting.wait(60) == 0
    finally:
        waiting.kill()
    wait_until(lambda: not leader.alive, "the leader to stop")
    assert [release.router.status()[total] for total in ("resumes", "errors")] == [0, 0]
