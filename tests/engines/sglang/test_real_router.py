"""Real SGLang engines behind our router answer as one plain engine does."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from kvferry.router.backends.sglang.backend import SGLANG
from kvferry.router.health.engine import DEFAULT_KIND
from kvferry.router.health.metrics import EngineMetrics
from kvferry.router.upstream.status_port import StatusClient
from kvferry.transfer.secret import load_secret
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
    gist_of,
    routed,
    sampled,
)
from tests.support.models import random_prompt
from tests.support.waiting import wait_until
from tests.system.liveness.real_pair import stopped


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


def test_the_router_counts_the_prefill_engines_prefix_hits(router):
    def counted():
        metrics = EngineMetrics.parse(router.prefill.get("/metrics").text, SGLANG.metric_names)
        return metrics.prefill_tokens

    before, prompt = counted(), random_prompt(512, 22)
    for length in (256, 512):
        gist_of(router.http.post(COMPLETIONS, json=GREEDY | {"prompt": prompt[:length]}))
    wait_until(
        lambda: counted() - before == {"computed": 512, "local": 256}, "the counts", 30, 0.05
    )
    wait_until(
        lambda: router.status()["prefill_tokens"].get("local", 0) >= 256, "a scrape", 30, 0.1
    )


def claude(url):
    import anthropic

    return anthropic.Anthropic(base_url=str(url), api_key="none", max_retries=0)


@pytest.mark.parametrize("streams", [False, True])
def test_the_anthropic_client_gets_one_engines_message(router, streams):
    asked = {"model": "tiny", "system": "Be a sailor.", **chat(f"Where to? {streams}")}

    def ask(url):
        with claude(url) as client:
            tokens = client.messages.count_tokens(**asked).input_tokens
            fields = asked | {"max_tokens": 8, "extra_body": {"temperature": 0}}
            if not streams:
                return tokens, client.messages.create(**fields).model_dump(exclude="id")
            with client.messages.stream(**fields) as stream:
                return tokens, stream.get_final_message().model_dump(exclude="id")

    with moving(router) as tokens:
        count, message = ask(router.http.base_url)
        tokens.append(count)
    assert (count, message) == ask(router.plain.url) and message["content"][0]["text"]


@pytest.mark.parametrize("streams", [False, True])
def test_the_anthropic_client_hears_why_it_is_refused(router, streams):
    import anthropic

    asked = {"model": "tiny", "max_tokens": 8, "stream": streams, **chat("ferry " * 6000)}
    with (
        claude(router.http.base_url) as client,
        pytest.raises(anthropic.APIStatusError, match="exceeds the maximum"),
    ):
        list(client.messages.create(**asked))


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        sampled() | {"text": "A ferry", "input_ids": None},
        sampled(max_new_tokens=1) | {"input_ids": random_prompt(200, 11), "return_logprob": True},
        sampled(n=3) | {"input_ids": random_prompt(100, 12)},
        sampled(n=2) | {"text": ["A ferry", "crosses the sound at dawn"]},
        sampled() | {"text": ["A batch of one"]},
        {
            "input_ids": [random_prompt(30, 13), random_prompt(70, 14)],
            "sampling_params": [sampled(max_new_tokens=n)["sampling_params"] for n in (3, 5)],
            "return_logprob": [True, False],
        },
    ],
    ids=["text", "ids", "n=3", "batch n=2", "batch of one", "batch with lists"],
)
def test_generate_answers_as_one_engine(router, body, streams):
    with moving(router) as tokens:
        answers = router.generate(body | {"stream": streams})
        tokens += [answer["prompt_tokens"] for answer in answers.values()]


@pytest.mark.parametrize("new_tokens", [0, 4])
def test_generate_has_the_prompts_logprobs(router, new_tokens):
    body = sampled(max_new_tokens=new_tokens) | {"input_ids": random_prompt(40, 15 + new_tokens)}
    body |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    ours = router.http.post(GENERATE, json=body).json()
    plain = router.plain.post(GENERATE, body).json()
    assert ours["output_ids"] == plain["output_ids"]
    for name in ("input_token_logprobs", "output_token_logprobs"):
        got, expected = ([one[0] or 0 for one in r["meta_info"][name]] for r in (ours, plain))
        assert got == pytest.approx(expected, abs=1e-3)
    assert len(ours["meta_info"]["input_top_logprobs"]) == 40


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "Either text"),
        ({"input_ids": random_prompt(5000)}, "exceeds the maximum|longer than"),
        ({"text": "a", "sampling_params": {"n": 0}}, "n must be"),
        ({"text": ["a", "b"], "sampling_params": {"top_p": 7}}, "top_p"),
        ({"text": "a", "sampling_params": {"beam_width": 2, "n": 2}}, "Beam search"),
        ({"text": "a", "priority": "high"}, "priority"),
    ],
    ids=["no prompt", "too long", "no sample", "batch", "beam search", "wrong type"],
)
def test_a_refusal_of_generate_says_why_and_names_no_engine(router, body, cause, streams):
    reply = router.http.post(GENERATE, json=body | {"stream": streams})
    assert reply.status_code == 400 or (streams and re.search(r'code":400', reply.text))
    assert re.search(cause, reply.text), reply.text
    assert "bootstrap" not in reply.text and "127.0.0.1" not in reply.text


@pytest.mark.long
def test_a_refused_stream_costs_the_next_clients_stream_nothing(router):
    """SGLang raises 2 s after such a refusal, and its server then closes that connection."""

    def raised():
        return router.decode.log.read_text().count("no attribute 'is_single'")

    before = raised()
    body = GREEDY | STREAM | {"prompt": random_prompt(20, 8), "max_tokens": 400, "ignore_eos": True}
    with stopped(router.prefill, "server"):  # Its refusal would end the decode request early.
        assert "Either text" in router.http.post(GENERATE, json=STREAM).text
    with moving(router) as tokens, ThreadPoolExecutor(4) as pool:  # They take all idle connections.
        replies = list(pool.map(lambda _: router.http.post(COMPLETIONS, json=body), range(4)))
        tokens.append(4 * len(body["prompt"]))
    wait_until(lambda: raised() > before, "SGLang to raise")
    assert all(one.text.endswith("data: [DONE]\n\n") for one in replies)
    assert [router.status()[name] for name in ("retries", "resumes", "errors")] == [0, 0, 0]


def test_a_client_cannot_choose_the_room_or_the_rank(router):
    theirs = {"bootstrap_host": "127.0.0.1", "bootstrap_port": router.plain.port}
    theirs |= {"bootstrap_room": 0, "routed_dp_rank": 7}
    body = GREEDY | {"prompt": random_prompt(50, 5)}
    with moving(router) as tokens:
        router.check(COMPLETIONS, body, ignored=theirs)
        router.generate(sampled() | {"input_ids": body["prompt"]}, ignored=theirs)
        asked = chat("Ahoy") | {"model": "tiny", "max_tokens": 2}
        tokens += [
            100,
            router.http.post(MESSAGES, json=asked | theirs).json()["usage"]["input_tokens"],
        ]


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
        # It takes SGLang up to 4 s to drop what an earlier test has abandoned.
        wait_until(lambda: occupancy(router.decode).seqs == 1, "it to be the only one")
    for engine in (router.prefill, router.decode):
        wait_until(lambda one=engine: not occupancy(one).seqs + occupancy(one).used_tokens, "room")
