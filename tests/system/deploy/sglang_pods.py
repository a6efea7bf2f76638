"""Like `pods`, for SGLang. The prefill engine spans two hosts, with a stage on each."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from tests.launch.command import Command
from tests.support.models import random_prompt
from tests.support.sglang import DEFAULT_FLAGS, PYTHON, SGLangZygote
from tests.support.waiting import wait_until
from tests.system.deploy.kubelet import Kubelet
from tests.system.deploy.programs import render
from tests.system.hosts.servers import PORT, Servers

FLAGS = [*DEFAULT_FLAGS[2:], "--served-model-name", "tiny"]  # Without --host.
ENV = SGLangZygote.env | {"GLOO_SOCKET_IFNAME": "eth0", "SGLANG_CPU_OMP_THREADS_BIND": "0|0"}
OWN_SHM = "unshare", "--mount", "sh", "-c", 'mount -t tmpfs shm /dev/shm && exec "$@"', "sh"


@pytest.fixture(scope="module")
def release(models, tmp_path_factory):
    def start_engine(host, words, env):
        program = (*host.enter, *OWN_SHM, PYTHON.with_name(words[0]))
        folder = tmp_path_factory.mktemp("sglang")
        engine = servers.enter_context(Command(words[1:], folder, ENV | env, program))
        engine.host, engine.url = host, f"http://{host.address}:{PORT}"
        return engine

    def started(role):
        engine = getattr(release, role)
        assert engine.process.poll() is None, engine.output
        with suppress(httpx.TransportError):
            return release.probe(role, engine, "startup")

    objects = render(
        model=str(models.llama()),
        engineKind="sglang",
        engine={"args": FLAGS},
        prefill={"nodes": 2, "args": ["--pp-size", 2]},
        decode={"args": ["--disaggregation-decode-retraction-backup", "cpu_tensor"]},
    )
    with Servers(tmp_path_factory.mktemp("pods")) as servers:
        release = Kubelet(servers, objects, start_engine)
        release.prefill, release.decode = map(release.start, ("prefill", "decode"))
        release.start("prefill", release.prefill)
        release.list_engines(prefill=[release.prefill], decode=[release.decode])
        release.router = release.start("router")
        wait_until(lambda: all(map(started, ("prefill", "decode"))), "the engines", 280, 1)
        release.router.wait_state("ready", release.prefill, release.decode)
        yield release


def test_the_pods_find_each_other_and_hand_off(release):
    for role in ("prefill", "decode", "router"):
        for kind in ("readiness", "liveness"):
            assert release.probe(role, getattr(release, role), kind)
    assert len(release.router.complete(random_prompt(200), ignore_eos=True)) == 16
    wait_until(lambda: release.router.status()["pulled_bytes"].get("tcp"), "the bytes", 60, 0.5)
    assert "by HTTP alone" not in release.router.output


def test_an_engine_that_is_stopped_ends_its_streams(release):
    router, begun = release.router, threading.Event()
    with ThreadPoolExecutor(1) as pool:
        fields = {"max_tokens": 1000, "ignore_eos": True}
        answer = pool.submit(router.complete, random_prompt(100), begun.set, **fields)
        assert begun.wait(60)
        release.decode.process.send_signal(signal.SIGTERM)
        assert release.probe("decode", release.decode, "liveness") and not answer.done()
        assert len(answer.result()) == 1000
    release.decode.wait_exit()
    assert [router.status()[total] for total in ("resumes", "errors")] == [0, 0]
