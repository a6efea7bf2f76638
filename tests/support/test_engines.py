"""`Engines` starts real servers, says why one failed, and leaves nothing behind."""

import socket

import psutil
import pytest

from tests.support.engines import EngineExited, Engines, Zygote
from tests.support.models import random_prompt
from tests.support.waiting import wait_until

PROMPT = random_prompt(300)


class Probe:
    """A worker extension, called through /collective_rpc."""

    def spoil_cache(self):
        for layer in self.model_runner.kv_caches:
            layer.zero_()

    def grow(self):
        """Freeing this takes so long that a killed worker outlives its server."""
        self.ballast = b"x" * 2**30


def tokens(engine, prompt=PROMPT, **fields):
    return engine.complete(prompt, **fields)["choices"][0]["token_ids"]


def running(processes):
    def runs(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if runs(process)]


def test_the_answer_depends_on_the_prompt_and_the_cache(own_engines, models):
    flags = ("--worker-extension-cls", f"{__name__}.Probe")
    engine = own_engines.start(models.llama(), *flags, env={"VLLM_SERVER_DEV_MODE": "1"})
    expected = tokens(engine.wait_ready())
    assert tokens(engine) == expected
    engine.wait_metric("vllm:prompt_tokens_by_source_total", 256, source="local_cache_hit")
    assert tokens(engine, [7, *PROMPT[1:]]) != expected
    engine.post("/collective_rpc", {"method": "spoil_cache"}).raise_for_status()
    assert tokens(engine) != expected

    engine.post("/collective_rpc", {"method": "grow"}).raise_for_status()
    family = psutil.Process(engine.pid).children(recursive=True)
    engine.kill()
    socket.create_server(("127.0.0.1", engine.port)).close()  # As a restart does, at once.
    assert not running(family)


def test_a_failed_start_shows_the_log(own_engines, models):
    with pytest.raises(EngineExited, match="--no-such-flag"):
        own_engines.start(models.llama(), "--no-such-flag").wait_ready()


@pytest.mark.slow
def test_executors_agree_and_an_adapter_changes_the_answer(own_engines, models):
    lora = ("--enable-lora", "--lora-modules", f"adapter={models.lora()}")
    single = own_engines.start(models.llama(), *lora, env={"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    parallel = own_engines.start(models.llama(), "--tensor-parallel-size", 2)
    assert tokens(single.wait_ready()) == tokens(parallel.wait_ready())
    assert tokens(single, model="adapter") != tokens(single)


@pytest.mark.long
@pytest.mark.usefixtures("cpu_vllm")
def test_engines_end_when_the_zygote_loses_its_pipe(models, tmp_path):
    zygote = Zygote(tmp_path)
    server = psutil.Process(Engines(zygote, tmp_path).start(models.llama()).wait_ready().pid)
    family = [server, *server.children(recursive=True)]
    zygote.close()  # All that it sees of a killed pytest.
    wait_until(lambda: not running(family), "the engine's processes to end")
