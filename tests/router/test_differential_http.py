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
from tests.router.odd_requests import TOKENS, odd_request, outcome
from tests.router.raw_http import exchange
from tests.router.real_fleet import ALWAYS_HAND_OFF, ON_DEMAND, Clients, router_before
from tests.router.replies import differences
from tests.support.models import random_prompt
from tests.support.routes import unaccounted
from tests.support.waiting import wait_until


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
