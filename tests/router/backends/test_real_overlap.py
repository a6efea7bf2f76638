"""With prefill and decode sent at once, replies are still one plain engine's, usage included."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from tests.router.asking import APIS, all_but_the_last, asking, cached_tokens, prompt_tokens
from tests.router.request.interrupted import CASES, cutting
from tests.router.request.test_real_resume import compare_cut
from tests.router.test_differential import HANDED_OFF
from tests.support.models import random_prompt
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
ONE_CHOICE = [case for case in CASES if case not in ("chat", "chat n", "completions batch")]


def long(value):
    return pytest.param(value, marks=pytest.mark.long)


@pytest.fixture(scope="module")
def cut(fleet, tmp_path_factory):
    """A second router before the fleet's engines, which overlaps all that it can."""
    folder = tmp_path_factory.mktemp("overlap")
    with cutting(fleet, [fleet.decode] * 2, folder, "--overlap-tokens", "0") as cut:

        def overlaps():
            asking("completions", prompt=[100])(cut.clients)
            return cut.total("overlaps")

        wait_until(overlaps, "the router to hear from the status port")
        yield cut


@pytest.fixture
def eager(cut):
    return replace(cut.fleet, routed=cut.clients)


@contextmanager
def overlapping(cut, requests):
    before = cut.total("overlaps")
    yield
    wait_until(lambda: not cut.total("in_flight"), "the requests to be counted")
    assert cut.total("overlaps") == before + requests
    for engine in (cut.fleet.prefill, cut.fleet.decode):
        engine.wait_metric("vllm:kv_cache_usage_perc", 0, timeout_s=5)


@BOTH_WAYS
@pytest.mark.parametrize("api", APIS)
def test_usage_counts_a_cached_prompt_but_not_a_pulled_one(cut, eager, api, stream):
    ask = asking(api, stream, cache_salt=f"overlapped {api} {stream}")
    with overlapping(cut, 2):
        cold = eager.compare(ask, all_but_the_last)
        warm = eager.compare(ask, lambda reply: all_but_the_last(reply) - cached_tokens(reply))
    assert 0 == cached_tokens(cold) < cached_tokens(warm) < prompt_tokens(warm)


@pytest.mark.parametrize("api", ["completions", "chat"])
def test_usage_in_every_event(cut, eager, api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    ask = asking(api, stream=True, stream_options=options, cache_salt=f"overlapped events {api}")
    with overlapping(cut, 1):
        eager.compare(ask, all_but_the_last)


@pytest.mark.parametrize("tokens", [1, 130, *map(long, (2, 128, 129, 3000))])
def test_prompts_from_one_token_to_several_chunks(cut, eager, tokens):
    prompt = random_prompt(tokens, seed=tokens)
    with overlapping(cut, 1):
        eager.compare(asking("completions", prompt=prompt, cache_salt="lengths"), tokens - 1)


@pytest.mark.long
@BOTH_WAYS
@pytest.mark.parametrize("case", HANDED_OFF)
def test_every_feature(cut, eager, case, stream):
    salt = f"overlapped {case} {stream}"
    with overlapping(cut, 1):
        ask = asking(case.split()[0], stream, cache_salt=salt, **HANDED_OFF[case][0])
        eager.compare(ask, all_but_the_last)


@BOTH_WAYS
@pytest.mark.parametrize(
    "fields",
    [{"prompt": [100] * 5000}, {"max_tokens": 5000}, {"temperature": -1}],
    ids=["by both", "by decode", "by sampling"],
)
def test_a_refusal_is_one_engines(cut, eager, fields, stream):
    body = {"model": "tiny", "prompt": random_prompt(300, seed=9), "stream": stream} | fields
    with overlapping(cut, 0):
        routed, direct = (
            to.http.post("/v1/completions", json=body) for to in (eager.routed, eager.direct)
        )
    assert (routed.status_code, routed.json()) == (400, direct.json())


@pytest.mark.parametrize("case", ["chat", *map(long, ONE_CHOICE)])
def test_a_stream_that_is_cut_goes_on_as_one_engines(cut, case):
    resumes = cut.total("resumes")
    with overlapping(cut, 1):
        # A tool call's first token gives the client nothing, so a cut there would be a retry.
        compare_cut(cut, case, 4 if case == "chat tool call" else 3, salt="overlapped")
    assert cut.total("resumes") == resumes + 1
