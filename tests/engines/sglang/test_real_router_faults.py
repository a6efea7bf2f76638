"""Real SGLang engines that die, freeze and come back behind our router."""

import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.engines.sglang.routed import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    GREEDY,
    MESSAGES,
    PULLED,
    SECRET,
    STREAM,
    chat,
    chunks_of,
    gist,
    gist_of,
    routed,
)
from tests.launch.command import Command
from tests.support.models import REAL_MODEL, random_prompt
from tests.support.ports import free_port
from tests.support.waiting import wait_until


@pytest.fixture
def start(own_sglang_engines, models):
    def start(role, *flags, model=None, **options):
        flags = ("--served-model-name", "tiny", *flags)
        return own_sglang_engines.start(
            model or models.llama(), role, *flags, env=SECRET, **options
        )

    return start


def interrupted(router, path, body, fault):
    """The whole answer, though `fault` hit the decode engine after the first few events."""
    with router.http.stream("POST", path, json=body) as reply:
        chunks = chunks_of(reply.iter_lines())
        first = [next(chunks) for _ in range(6)]
        [busy] = [e for e in router.status()["engines"] if e["outstanding"]]
        fault(busy["url"])
        everything = [*first, *chunks]
    assert len({chunk["id"] for chunk in everything}) == 1, everything[-1]
    return gist(everything)


@pytest.mark.long
def test_streams_go_on_when_decode_is_killed_or_frozen(start, tmp_path):
    # A trained model writes text whose tokens are whole characters, as plain text needs.
    roles = (None, "prefill", "decode", "decode", "decode", "decode")
    plain, prefill, *decodes = (start(role, model=REAL_MODEL) for role in roles)
    by_url, long = {one.url: one for one in decodes}, GREEDY | STREAM | {"max_tokens": 48}

    def kill(url):
        by_url.pop(url).kill()

    def freeze(url):
        by_url.pop(url).send_signal(signal.SIGSTOP)

    with routed(plain, [prefill], decodes, tmp_path) as router:
        body = long | {"prompt": "The ferry left the harbour at dawn, and"}
        answer = interrupted(router, COMPLETIONS, body, kill)
        assert answer == gist_of(plain.post(COMPLETIONS, body))
        # The new handoff had the tokens that the client got, beside the prompt's.
        pulled = wait_until(lambda: sum(one.metric(PULLED) for one in by_url.values()), "a pull")
        assert pulled >= answer["usage"][0]["prompt_tokens"] + 6

        body = long | chat("Describe a ferry.")
        assert interrupted(router, CHAT, body, freeze) == gist_of(plain.post(CHAT, body))

        # With one candidate it is sampled in name only, so that its continuation can be checked.
        body |= {"temperature": 1, "top_p": 1e-6}
        assert interrupted(router, CHAT, body, kill) == gist_of(plain.post(CHAT, body))
        assert (router.status()["resumes"], router.status()["errors"]) == (3, 0)


def test_a_request_outlasts_a_prefill_that_restarts_on_the_same_ports(start, tmp_path):
    plain, prefill, decode = map(start, (None, "prefill", "decode"))
    with routed(plain, [prefill], [decode], tmp_path) as router, ThreadPoolExecutor() as pool:
        router.check(COMPLETIONS, GREEDY | {"prompt": random_prompt(100, 1)})
        prefill.send_signal(signal.SIGSTOP)
        asking = pool.submit(router.check, COMPLETIONS, GREEDY | {"prompt": random_prompt(200, 2)})
        wait_until(lambda: router.status()["engines"][0]["outstanding"], "the prefill request")
        prefill.kill()
        router.wait_states("down", "ready")
        assert router.http.get("/health").status_code == 503
        start("prefill", like=prefill)
        asking.result()
        decode.wait_metric(PULLED, 300)
        assert router.status()["retries"] >= 1


def test_a_request_leaves_a_frozen_prefill_which_serves_again_when_it_thaws(start, tmp_path):
    plain, frozen, other, decode = map(start, (None, "prefill", "prefill", "decode"))
    with routed(plain, [frozen, other], [decode], tmp_path) as router:
        frozen.send_signal(signal.SIGSTOP)
        router.check(COMPLETIONS, GREEDY | {"prompt": random_prompt(100, 1), "n": 2})
        assert router.status()["retries"] == 1
        # SGLang takes up to 4 s to drop the abandoned request, which until then would still pull.
        decode.wait_metric("kvferry_pulls_total", 3)
        assert decode.metric(PULLED) == 200
        frozen.send_signal(signal.SIGCONT)
        other.kill()
        router.wait_states("ready", "down", "ready")
        router.check(COMPLETIONS, GREEDY | {"prompt": random_prompt(100, 2)})
        decode.wait_metric(PULLED, 300)
        frozen.wait_metric("kvferry_held_blocks", 0)


@pytest.mark.long
def test_failed_handoffs_are_counted_by_reason_and_retried(start, tmp_path):
    plain, good, decode = map(start, (None, "prefill", "decode"))
    foreign = start("prefill", settings={"weights_id": "others"})
    asked = {"model": "tiny", "input": "Ahoy", "max_output_tokens": 4}
    with routed(plain, [foreign, good], [decode], tmp_path) as router:
        router.check(COMPLETIONS, GREEDY | STREAM | {"prompt": random_prompt(100, 1)})
        decode.wait_metric(PULLED, 100)
        assert (router.status()["retries"], router.status()["pulls"]["binding"]) == (1, 1)

        good.kill()
        router.wait_states("ready", "down", "ready")
        responses = [("/v1/responses", asked | {"stream": streams}) for streams in (False, True)]
        message = chat("Ahoy") | {"model": "tiny", "max_tokens": 4}
        messages = [(MESSAGES, message | {"stream": streams}) for streams in (False, True)]
        generates = [(GENERATE, {"text": "Ahoy", "stream": streams}) for streams in (False, True)]
        for path, body in [(CHAT, chat("Ahoy")), *responses, *messages, *generates]:
            reply = router.http.post(path, json=body)
            assert (reply.status_code, reply.json()["error"]["code"]) == (502, "engine_failed")
        assert router.status()["pulls"]["binding"] == 1 + 7 * 5


@pytest.mark.long
def test_data_parallel_ranks_share_a_probe_and_hold_a_drain(start, tmp_path):
    def order(router, *words):
        words = ["drain", decode.url, "--url", router.http.base_url, *words]
        with Command(words, tmp_path, SECRET) as command:
            assert command.wait_exit() == 0 and "only the routers" not in command.output

    plain, prefill, port = start(None), start("prefill"), free_port()
    decode = start("decode", "--dp-size", 2, settings={"probe_port": port})
    body = GREEDY | {"prompt": random_prompt(200, 1), "n": 2}
    with routed(plain, [prefill], [decode], tmp_path) as first:
        with routed(plain, [prefill], [decode], tmp_path) as second:
            first.check(COMPLETIONS, body)
            order(first)
            second.wait_states("ready", "drained")
            assert httpx.get(f"http://127.0.0.1:{port}/", trust_env=False).text == "ok\n"
            order(second, "--undo")
        first.wait_states("ready", "ready")
        first.check(COMPLETIONS, body)
