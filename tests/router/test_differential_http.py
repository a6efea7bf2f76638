"""Odd but legal requests, as bytes, to the router and to one plain engine."""

import json
import random
from contextlib import ExitStack
from dataclasses import replace

import anthropic
import h11
import openai
import pytest

from kvferry.router.api import sse
from kvferry.router.api.routes import WITHHELD
from tests.router.asking import APIS, all_but_the_last, asking
from tests.router.raw_http import exchange, request
from tests.router.real_fleet import ALWAYS_HAND_OFF, ON_DEMAND, Clients, router_before
from tests.router.replies import comparable, differences
from tests.support.models import random_prompt
from tests.support.routes import unaccounted
from tests.support.waiting import wait_until

TOKENS = "/inference/v1/generate"
HALF = "\ud83d"
TEXTS = ["Ahoy", "é ⛴ 😀", "\0 \x7f \u2028", '"\\', "NaN, ", "data: [DONE]\n\n", "\ufeff"]
VALUES = [HALF, f"\\{HALF}\ude00\ude00", float("nan"), -float("inf"), 10**30, -0.0, None, [], {}]
HEADERS = [
    ("Accept", "text/html"),
    ("Accept-Encoding", "gzip, br"),
    ("Authorization", "Bearer " + "k" * 12_000),
    ("Connection", "close"),
    ("Content-Encoding", "identity"),
    ("Cookie", "a=" + "b" * 9000),
    ("Expect", "100-continue"),
    ("If-None-Match", "*"),
    ("Origin", "https://chat.example"),
    ("Range", "bytes=0-1"),
    ("TE", "trailers"),
    ("traceparent", "no trace"),
    ("X-Empty", ""),
    ("x_odd!name", "é\tb"),
    ("X-Request-Id", "a b/c"),
]
TYPES = ["application/json", "Application/JSON", "application/json; charset=latin-1"]
ENCODINGS = ["utf-8"] * 4 + ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le"]
QUERIES = ["", "", "?", "?api-version=2024-02-01", "?a=%FF&a=+&stream=true", "?beta=true"]


def fields_for(rng, path):
    # Shorter than a block, so no engine caches it. A tokenizer refuses half a character.
    text = "".join(rng.choices(TEXTS, k=2)) + HALF * (rng.random() < 0.05)
    messages, limit = [{"role": "user", "content": text}], rng.choice([2, 2.0, "2"])
    stream = rng.choice([True, False, False, 1, 0, "true", "no"])
    greedy = {"temperature": rng.choice([0, -0.0, "0"]), "stream": stream}
    return {"model": "tiny"} | {
        "/v1/completions": greedy | {"prompt": text, "max_tokens": limit},
        "/v1/chat/completions": greedy | {"messages": messages, "max_tokens": limit},
        "/v1/responses": greedy | {"input": text, "max_output_tokens": limit, "store": False},
        "/v1/messages": greedy | {"messages": messages, "max_tokens": limit},
        TOKENS: {
            "token_ids": random_prompt(9, rng.randrange(99)),
            "sampling_params": {"temperature": 0, "max_tokens": limit},
            "stream": stream,
        },
        "/tokenize": {"prompt": text},
        "/v1/messages/count_tokens": {"messages": messages},
    }[path]


def odd_body(rng, fields):
    pairs = list(fields.items())
    rng.shuffle(pairs)
    if rng.random() < 0.3:  # Of two fields with one name, the last counts.
        pairs.insert(0, (rng.choice(pairs)[0], rng.choice(VALUES)))
    for name in rng.sample(["user", "unknown", "", "é😀", "seed", "stop"], rng.randrange(3)):
        pairs.append((name, rng.choice(VALUES if name not in ("seed", "stop") else [None, {}])))

    def written(value):
        text = json.dumps(value, ensure_ascii=rng.random() < 0.6)
        return rng.choice(["", "", " ", "\r\n\t"]) + text + rng.choice(["", "", " "])

    def escaped(name):
        return written(name).replace("m", "\\u006d" if rng.random() < 0.3 else "m")

    text = "{" + ",".join(f"{escaped(name)}:{written(value)}" for name, value in pairs) + "}\n"
    return text.encode(rng.choice(ENCODINGS), "surrogatepass")


def odd_request(rng):
    headers, query = rng.sample(HEADERS, rng.randrange(4)), rng.choice(QUERIES)
    paths = ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", TOKENS]
    if rng.random() < 0.2:
        method = rng.choice(["GET", "GET", "HEAD", "OPTIONS", "DELETE"])
        path = rng.choice(["/v1/models", "/version", "/v1/responses/a", "/absent", *paths[:2]])
        has_slash = method == "GET" and path not in paths and rng.random() < 0.3
        return request(method, path + "/" * has_slash + query, headers)
    path = rng.choice([*paths, "/tokenize", "/v1/messages/count_tokens"])
    body = odd_body(rng, fields_for(rng, path))
    target = rng.choice([path] * 7 + [f"{path}/", path.replace("e", "%65"), f"http://a{path}"])
    headers.append((rng.choice(["Content-Type", "content-TYPE"]), rng.choice(TYPES)))
    if rng.random() < 0.1:
        return request("POST", target + query, headers, body, version="1.0")
    return request("POST", target + query, headers, body, rng.choice([None, None, 1, 7]))


def outcome(reply):
    """The router words its own errors in its own way."""
    if reply.status == 307:
        return [307, reply.headers["location"].removeprefix("http://a").rstrip("?")]
    if reply.status in (404, 405) or not reply.body:
        return [reply.status]
    if (kind := reply.headers["content-type"]).startswith("text/event-stream"):
        events = [json.loads(one) for one in sse.payloads(reply.body) if one != b"[DONE]"]
        return [reply.status, kind, comparable(iter(events)), reply.body.endswith(sse.DONE)]
    return [reply.status, kind, comparable(reply.json())]


@pytest.mark.parametrize(
    "seeds",
    [
        range(16),
        pytest.param(range(16, 50), marks=pytest.mark.slow),
        pytest.param(range(50, 500), marks=pytest.mark.long),
    ],
    ids=str,
)
async def test_an_odd_request_gets_what_one_engine_gives(fleet, seeds):
    def counts():
        status = fleet.routed.http.get("/status").json()
        return status["retries"], [engine["failures"] for engine in status["engines"]]

    before, pulled, found, answers = counts(), fleet.pulled_tokens, [], 0
    for seed in seeds:
        data = odd_request(random.Random(seed))
        try:
            theirs = await exchange(fleet.direct.url, data)
        except h11.RemoteProtocolError:
            # vLLM breaks off a response's stream that must repeat half a character.
            assert b"/responses" in data.replace(b"%65", b"e") and counts() == before
            assert (await exchange(fleet.routed.url, data)).status == 502
            before = counts()
            continue
        ours = await exchange(fleet.routed.url, data)
        answers += theirs.status == 200
        found += [f"seed {seed}: {one}" for one in differences(outcome(ours), outcome(theirs))]
    assert not found, "\n".join(found)
    assert answers > len(seeds) / 3 and counts() == before
    wait_until(lambda: fleet.pulled_tokens > pulled + answers, "the pulls")
    fleet.prefill.wait_metric("kvferry_held_blocks", 0)


@pytest.mark.slow
def test_the_router_serves_or_withholds_every_route_of_a_running_engine(fleet):
    paths = fleet.direct.http.get("/openapi.json").json()["paths"]
    routes = [(method.upper(), path) for path, methods in paths.items() for method in methods]
    assert ("POST", TOKENS) in routes and unaccounted(routes) == []
    for method, path in routes:
        if path in WITHHELD:
            assert fleet.routed.http.request(method, path).status_code == 404


@pytest.mark.parametrize(
    ("params", "stream", "pulled"),
    [
        ({"logprobs": 1, "min_tokens": 3}, False, 99),
        ({"logprobs": 1}, True, 99),
        pytest.param({"n": 2, "temperature": 1, "seed": 3}, False, 2 * 99, marks=pytest.mark.slow),
        pytest.param({"prompt_logprobs": 0}, False, 0, marks=pytest.mark.slow),
        pytest.param({"max_tokens": 0}, False, 0, marks=pytest.mark.slow),
    ],
)
def test_token_ids_are_handed_off(fleet, request, params, stream, pulled):
    body = {"token_ids": random_prompt(100), "cache_salt": request.node.callspec.id}
    body |= {"sampling_params": {"temperature": 0, "max_tokens": 4} | params, "stream": stream}

    def ask(clients):
        reply = clients.http.post(TOKENS, json=body | {"request_id": "mine"})
        assert reply.status_code == (400 if params.get("max_tokens") == 0 else 200)
        if stream:
            return iter([json.loads(one) for one in sse.payloads(reply.content)[:-1]])
        return reply.json()

    fleet.compare(ask, pulled)


@pytest.mark.slow
def test_an_adapter_that_one_engine_has_loaded_on_demand_is_served_by_all(fleet):
    body = {"model": ON_DEMAND, "prompt": random_prompt(50), "max_tokens": 4, "temperature": 0}

    def listed():
        engines = fleet.routed.http.get("/status").json()["engines"]
        return [ON_DEMAND in engine["models"] for engine in engines]

    try:
        fleet.decode.post("/v1/completions", body).raise_for_status()
        wait_until(lambda: listed() == [False, True], "the router to see the adapter")
        fleet.compare(lambda to: to.http.post("/v1/completions", json=body).json(), pulled=49)
    finally:
        for engine in (fleet.prefill, fleet.decode, fleet.plain):
            engine.post("/v1/unload_lora_adapter", {"lora_name": ON_DEMAND})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_the_official_clients_skip_keep_alives_and_raise_a_late_refusal(fleet, tmp_path):
    flags = ALWAYS_HAND_OFF, "--sse-keep-alive-interval", "0.001"
    with ExitStack() as stack:
        urls = fleet.prefill.url, fleet.decode.url
        router = stack.enter_context(router_before(*urls, tmp_path, *flags))
        fleet = replace(fleet, routed=Clients(router.url, stack))
        reply = fleet.routed.http.post("/v1/completions", json={"prompt": "a", "stream": True})
        assert reply.content.startswith(b": keep-alive\n\n")
        for api in APIS:
            fleet.compare(asking(api, True, cache_salt=f"keep-alive {api}"), all_but_the_last)
            events = asking(api, True, model="absent")(fleet.routed)
            with pytest.raises((openai.APIError, anthropic.APIError), match="does not exist"):
                list(events)
