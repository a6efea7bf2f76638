"""Real SGLang engines behind our router answer as one plain engine does."""

import asyncio
from contextlib import contextmanager

import pytest

from kvferry.router.health.engine import DEFAULT_KIND
from kvferry.router.health.metrics import EngineMetrics
from kvferry.router.upstream.status_port import StatusClient
from kvferry.transfer.secret import load_secret
from tests.engines.sglang.routed import (
    CHAT,
    COMPLETIONS,
    GREEDY,
    PULLED,
    SECRET,
    STREAM,
    chat,
    routed,
)
from tests.support.models import random_prompt
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def router(sglang_engines, models, tmp_path_factory):
    plain, prefill, decode = (
        sglang_engines.start(models.llama(), role, "--served-model-name", "tiny", env=SECRET)
        for role in (None, "prefill", "decode")
    )
    with routed(plain, [prefill], [decode], tmp_path_factory.mktemp("router")) as router:
        router.prefill, router.decode = prefill, decode
        yield router
        assert router.status()["retries"] == 0


@contextmanager
def moving(router):
    """The block appends to a list how many tokens must have gone through kvferry."""
    before, tokens = router.decode.metric(PULLED), []
    yield tokens
    router.decode.wait_metric(PULLED, before + sum(tokens), 10)
    router.prefill.wait_metric("kvferry_held_blocks", 0, 10)


@pytest.mark.parametrize("mode", [{}, STREAM], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, {"prompt": random_prompt(200, 1)}),
        (COMPLETIONS, {"prompt": random_prompt(100, 2), "n": 3}),
        (COMPLETIONS, {"prompt": ["A ferry", "crosses the sound at dawn"], "n": 2, "logprobs": 2}),
        (COMPLETIONS, {"prompt": [random_prompt(30, 3), random_prompt(70, 4)], "max_tokens": 1}),
        (CHAT, chat("What does a ferry do?")),
        (CHAT, chat("Name three ports.") | {"n": 3}),
    ],
    ids=["one", "n=3", "batch of texts", "batch of ids", "chat", "chat n=3"],
)
def test_the_answer_is_one_engines_and_the_cache_moves(router, path, fields, mode):
    with moving(router) as tokens:
        [usage] = router.check(path, GREEDY | fields | mode)["usage"]
        tokens.append(usage["prompt_tokens"] * fields.get("n", 1))


@pytest.mark.parametrize("streams", [False, True])
def test_a_response_is_one_engines(router, streams):
    import openai

    def text(url):
        asked = {"model": "tiny", "input": "Ahoy", "temperature": 0, "max_output_tokens": 8}
        with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
            reply = client.responses.create(**asked, stream=streams)
            return list(reply)[-1].response if streams else reply

    with moving(router) as tokens:
        answer = text(str(router.http.base_url).rstrip("/"))
        tokens.append(answer.usage.input_tokens)
    assert answer.output_text == text(router.plain.url).output_text != ""


def test_a_client_cannot_choose_the_room_or_the_rank(router):
    theirs = {"bootstrap_host": "127.0.0.1", "bootstrap_port": router.plain.port}
    theirs |= {"bootstrap_room": 0, "routed_dp_rank": 7}
    body = GREEDY | {"prompt": random_prompt(50, 5)}
    with moving(router) as tokens:
        router.check(COMPLETIONS, body, ignored=theirs)
        tokens.append(50)


@pytest.mark.parametrize("mode", [{}, STREAM], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "Field required"),
        ({"prompt": random_prompt(5000)}, "exceeds the maximum"),
        ({"prompt": ["", "a"]}, "cannot be empty"),
        ({"prompt": "a", "n": 129}, "less than or equal to 128"),
    ],
    ids=["no prompt", "too long", "one of a batch", "too many samples"],
)
def test_a_refusal_says_why_and_names_no_engine(router, fields, cause, mode):
    reply = router.http.post(COMPLETIONS, json=fields | mode)
    assert reply.status_code == 400 and cause in reply.text
    assert "bootstrap" not in reply.text and "127.0.0.1" not in reply.text


def test_status_and_the_routes_of_one_engine(router):
    status = router.status()
    assert [(one["kind"], one["models"]) for one in status["engines"]] == [("sglang", ["tiny"])] * 2
    assert not status["mismatches"] and not status["faults"]
    assert router.http.get("/v1/models").json()["data"][0]["id"] == "tiny"
    asked = {"prompt": "A ferry"}
    expected = router.plain.post("/tokenize", asked).json()
    assert router.http.post("/tokenize", json=asked).json() == expected


def occupancy(engine):
    async def ask():
        client = StatusClient(address, load_secret(SECRET["KVFERRY_SECRET"]).key)
        try:
            return (await client.ask()).occupancy
        finally:
            client.close()

    metrics = EngineMetrics.parse(engine.get("/metrics").text, DEFAULT_KIND.metric_names)
    [address] = metrics.status_ports
    return asyncio.run(ask())


def test_the_status_says_how_full_an_engine_is(router):
    body = GREEDY | STREAM | {"prompt": random_prompt(200, 9), "max_tokens": 3000}
    with router.http.stream("POST", COMPLETIONS, json=body | {"ignore_eos": True}):
        # SGLang's health check also counts as a sequence, of one token.
        wait_until(lambda: occupancy(router.decode).used_tokens > 2, "the request to count")
        now = occupancy(router.decode)
        assert 200 <= now.used_tokens < now.cache_tokens and now.max_seqs and now.batch_tokens
        assert now.seqs == 1
    for engine in (router.prefill, router.decode):
        wait_until(lambda one=engine: not occupancy(one).seqs + occupancy(one).used_tokens, "room")
