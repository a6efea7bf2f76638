"""Real SGLang engines over each transport but `shm` and `tcp`. `test_real_wires` isolates this."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.engines.sglang.pair import ADMIN, Pair, body, manage
from tests.engines.sglang.probed_zygote import FREEZE, NO_QUARANTINE, OVERLAP
from tests.support.models import random_prompt
from tests.support.ports import free_port
from tests.support.sglang import PYTHON, SGLangEngines, SGLangZygote
from tests.support.waiting import wait_until

PAGE = 16
FLAGS = "--page-size", PAGE, "--max-total-tokens", 1024, "--num-reserved-decode-tokens", PAGE
QUARANTINED = "kvferry_quarantined_blocks"


class ProbedZygote(SGLangZygote):
    command = (str(PYTHON), "-m", "tests.engines.sglang.probed_zygote")


@pytest.fixture(scope="module")
def sglang_zygote(private_home, tmp_path_factory):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this needs a namespace"
    with contextlib.closing(ProbedZygote(tmp_path_factory.mktemp("zygote"))) as zygote:
        yield zygote


@pytest.fixture(scope="module")
def plain(sglang_zygote, models, tmp_path_factory):
    with contextlib.closing(SGLangEngines(sglang_zygote, tmp_path_factory.mktemp("plain"))) as own:
        yield own.start(models.llama(), None, *FLAGS)


@pytest.fixture
def start(own_sglang_engines, models):
    def start(role, transport, *flags, env=None, **settings):
        settings |= {"transport": transport, "trusted_network": True}
        env = ADMIN | {"UCX_TLS": "tcp"} | (env or {})
        return own_sglang_engines.start(
            models.llama(), role, *FLAGS, *flags, settings=settings, env=env
        )

    return start


@pytest.mark.parametrize("transport", ["ipc", "nixl", "mooncake", "collective"])
def test_the_answer_is_one_plain_engines(start, plain, transport):
    flags, env = ("--chunked-prefill-size", 128), {OVERLAP: "yes"}
    pair = Pair(plain, *(start(role, transport, *flags, env=env) for role in ("prefill", "decode")))
    assert not pair.prefill.get("/server_info").json()["disable_overlap_schedule"]
    for length in (1, PAGE + 1, 600):
        pair.check(body(random_prompt(length)))
    requests = [body(random_prompt(200, seed), 4) for seed in range(12)]  # more than fit at once
    with pair.moving(12 * 200), ThreadPoolExecutor(12) as pool:
        answers = [answer["output_ids"] for answer in pool.map(pair.ask, requests)]
    assert answers == [pair.expected(request)["output_ids"] for request in requests]
    carried = pair.decode.metric("kvferry_pulled_bytes_total", transport=transport)
    assert carried == pair.decode.metric("kvferry_pulled_bytes_total") > 0
    pair.assert_idle()


def scheduler_of(engine):
    children = psutil.Process(engine.pid).children(recursive=True)
    (scheduler,) = (one for one in children if "sglang::scheduler" in " ".join(one.cmdline()))
    return scheduler


@contextlib.contextmanager
def frozen_in_a_read(pair, freeze_file, tokens):
    """A request fails while its prefill engine is frozen, and its read has not ended."""
    pair.check(body(random_prompt(20)))
    freeze_file.write_text(str((scheduler := scheduler_of(pair.prefill)).pid))
    request = body(random_prompt(tokens, seed=1)) | pair.prefill.bootstrap_params
    request["bootstrap_room"] = 0  # as the later requests have
    with ThreadPoolExecutor(1) as pool:
        pool.submit(pair.prefill.post, "/generate", request)
        try:
            reply = pair.decode.post("/generate", request)
            assert "kvferry timeout: the KV cache did not arrive in 5 s" in reply.text
            yield scheduler
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                scheduler.resume()


@pytest.mark.parametrize(
    ("transport", "is_control"), [("nixl", False), ("mooncake", False), ("nixl", True)]
)
def test_a_sender_that_wakes_writes_into_no_released_page(
    start, plain, tmp_path, transport, is_control
):
    env = {FREEZE: str(tmp_path / "freeze"), NO_QUARANTINE: "yes" * is_control}
    env["SGLANG_DISAGGREGATION_WAITING_TIMEOUT"] = "5"
    env["SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT"] = "0.01"
    cached = "--disaggregation-decode-enable-radix-cache"
    decode = start("decode", transport, cached, env=env, quarantine_share=0.5)
    first, second = start("prefill", transport), start("prefill", transport)
    frozen, healthy = Pair(plain, first, decode), Pair(plain, second, decode)

    with frozen_in_a_read(frozen, tmp_path / "freeze", 25 * PAGE):
        decode.wait_metric(QUARANTINED, 0 if is_control else 25)
        for seed in range(2, 5):  # Together they take every page that is free.
            healthy.check(request := body(random_prompt(33 * PAGE + 1, seed)))
    decode.wait_metric(QUARANTINED, 0)
    frozen.check(body(random_prompt(PAGE, seed=5), 1))  # Its earlier bytes have come by now.

    with healthy.moving(1):  # The decode engine has had the rest in its cache all along.
        answer = healthy.ask(request)
    assert (answer["output_ids"] == healthy.expected(request)["output_ids"]) != is_control
    if not is_control:
        assert decode.metric("kvferry_pulls_total", outcome="timeout") == 1
        frozen.assert_idle()


def test_a_full_quarantine_takes_an_engine_down_until_the_sender_is_dead(start, plain, tmp_path):
    env = {FREEZE: str(tmp_path / "freeze")}
    probe_port = free_port()
    decode = start("decode", "mooncake", env=env, waiting_timeout_s=5, probe_port=probe_port)
    pair = Pair(plain, start("prefill", "mooncake"), decode)

    def probe():
        return httpx.get(f"http://127.0.0.1:{probe_port}/", trust_env=False)

    with frozen_in_a_read(pair, tmp_path / "freeze", 25 * PAGE) as scheduler:
        decode.wait_metric(QUARANTINED, 25)
        assert "its quarantine is full" in probe().text
        request = body([5]) | pair.prefill.bootstrap_params | {"bootstrap_room": 1}
        assert "kvferry busy: too many of its pages" in decode.post("/generate", request).text
        scheduler.kill()
        decode.wait_metric(QUARANTINED, 0)
        wait_until(lambda: probe().status_code == 200, "the engine to be healthy")
        pair.prefill.kill()


@pytest.mark.parametrize("flag", ["--tp-size", "--pp-size"])
def test_all_ranks_keep_the_pages_that_one_may_still_write(start, plain, tmp_path, flag):
    env = {FREEZE: str(tmp_path / "freeze")}
    decode = start("decode", "mooncake", flag, 2, env=env, quarantine_share=1)
    first, second = (start("prefill", "mooncake") for _ in range(2))
    frozen, healthy = Pair(plain, first, decode), Pair(plain, second, decode)
    for pair in (frozen, healthy):
        pair.check(body(random_prompt(20)))
    (tmp_path / "freeze").write_text(str((scheduler := scheduler_of(first)).pid))
    with ThreadPoolExecutor(2) as pool:
        try:
            request = body(random_prompt(25 * PAGE, seed=1)) | {"rid": "aborted"}
            failing = pool.submit(frozen.post_to_both, request)
            wait_until(lambda: scheduler.status() == psutil.STATUS_STOPPED, "the read", 60, 0.05)
            manage(decode, "/abort_request", {"rid": "aborted"})
            wait_until(lambda: "25 pages are quarantined" in decode.log_tail(), "it", 60, 0.05)
            # It fits only on a rank that has freed those pages.
            waiting = pool.submit(healthy.ask, request := body(random_prompt(45 * PAGE, seed=2)))
            with pytest.raises(TimeoutError):
                waiting.result(3)
        finally:
            scheduler.resume()
        assert "Decode transfer failed" in failing.result()[1].text
        assert waiting.result()["output_ids"] == healthy.expected(request)["output_ids"]
    decode.wait_metric(QUARANTINED, 0)
