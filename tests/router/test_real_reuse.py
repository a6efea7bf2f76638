"""Conversations on two prefill and two decode engines compute each token about once."""

import random
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import httpx
import pytest

from tests.launch.command import Command
from tests.router.real_fleet import SECRET, drain
from tests.support.engine import Engine
from tests.support.handoffs import connector
from tests.support.models import random_prompt
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

BLOCK = 32
BY_SOURCE = "vllm:prompt_tokens_by_source_total"
FLAGS = (
    *("--served-model-name", "tiny", "--block-size", BLOCK, "--enable-prompt-tokens-details"),
    *("--worker-extension-cls", "tests.engines.vllm.real.probe.Probe", "--enable-lora"),
)
ENV = SECRET | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


@dataclass
class Fleet:
    engines: list[Engine]  # Two for prefill, and then two for decode.
    plain: Engine

    def total(self, name, **labels):
        return sum(engine.metric(name, **labels) for engine in self.engines if engine.alive)

    @contextmanager
    def router(self, folder, *flags, prefill=(0, 1), decode=(2, 3)):
        words = ["router", "--port", "0", *flags]
        for role, numbers in {"--prefill": prefill, "--decode": decode}.items():
            words += [word for at in numbers for word in (role, self.engines[at].url)]
        (folder := folder / uuid.uuid4().hex).mkdir()
        with Command(words, folder, env=SECRET) as router:
            router.url = router.wait_for(r"serving at (\S+)/v1")[1]
            router.wait_for(rf"(?s)(is ready.*){{{len([*prefill, *decode])}}}")
            try:
                yield router
            finally:  # An engine would stay drained for the next router.
                for at in (*prefill, *decode):
                    drain(router.url, self.engines[at], False)


@pytest.fixture(scope="module")
def fleet(engines, models):
    kv = connector(host="127.0.0.1")
    with ExitStack() as stack:
        started = [engines.start(models.llama(), *FLAGS, kv=one, env=ENV) for one in [kv] * 4]
        started.append(engines.start(models.llama(), *FLAGS, env=ENV))
        for engine in started:
            stack.callback(engine.kill)
        *members, plain = (engine.wait_ready() for engine in started)
        yield Fleet(members, plain)


def complete(url, prompt, max_tokens, **fields):
    """Returns the answer's tokens, and `cached_tokens`."""
    body = {"model": "tiny", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    body |= {"ignore_eos": True, "return_token_ids": True, **fields}
    reply = httpx.post(f"{url}/v1/completions", json=body, timeout=120).raise_for_status().json()
    details = reply["usage"]["prompt_tokens_details"] or {}
    return reply["choices"][0]["token_ids"], details.get("cached_tokens", 0)


class Conversations:
    """Eight of them. Each turn adds 60 to 200 tokens."""

    def __init__(self, fleet, answer_tokens, seed):
        self._fleet, self._random = fleet, random.Random(seed + 100 * answer_tokens)
        self._ask = partial(complete, max_tokens=answer_tokens)
        self._histories = [[] for _ in range(8)]

    def turn(self, *urls):
        """Returns the tokens that the fleet computed, over those that no engine had computed."""
        fleet, rng = self._fleet, self._random
        prompts = [
            one + random_prompt(rng.randint(60, 200), rng.getrandbits(31))
            for one in self._histories
        ]
        # An answer's last token is never computed.
        known = [max(len(one) - 1, 0) // BLOCK * BLOCK for one in self._histories]
        floor, all_tokens = sum(map(len, prompts)) - sum(known), sum(map(len, prompts))
        before, asked = fleet.total(BY_SOURCE, source="local_compute"), fleet.total(BY_SOURCE)
        with ThreadPoolExecutor(16) as pool:
            routed = pool.map(self._ask, [rng.choice(urls) for _ in prompts], prompts)
            direct = pool.map(self._ask, [fleet.plain.url] * len(prompts), prompts)
            answers, cached = zip(*routed, strict=True)
            assert answers == tuple(answer for answer, _ in direct)
        assert fleet.total(BY_SOURCE) - asked >= all_tokens
        computed = fleet.total(BY_SOURCE, source="local_compute") - before
        assert 0 <= computed - (all_tokens - sum(cached)) <= len(prompts), "usage is not true"
        self._histories = [[*one, *answer] for one, answer in zip(prompts, answers, strict=True)]
        print(f"{computed / floor:.3f} times the floor")
        return computed / floor


def counted(router):
    return httpx.get(f"{router.url}/status").json()["prefill_tokens"]


def fetched_bytes(fleet):
    return fleet.total("kvferry_fetched_bytes_total")


@pytest.mark.parametrize("answer_tokens", [40, 200])
@pytest.mark.long
def test_steadily_after_a_restart_of_the_router_and_after_a_drain(fleet, tmp_path, answer_tokens):
    talk = Conversations(fleet, answer_tokens, seed=1)
    with fleet.router(tmp_path) as router:
        handoffs = fleet.total("kvferry_pulls_total", outcome="ok")
        assert talk.turn(router.url) <= 1.1
        assert fleet.total("kvferry_pulls_total", outcome="ok") == handoffs + 8, "they were cold"
        assert max(talk.turn(router.url) for _ in range(2)) <= 1.1
    with fleet.router(tmp_path) as router:
        assert talk.turn(router.url) <= 1.1
        for engine in fleet.engines[::2]:
            drain(router.url, engine)
        before = fetched_bytes(fleet)
        assert talk.turn(router.url) <= 1.1
        assert fetched_bytes(fleet) > before
        wait_until(lambda: counted(router).get("fetched"), "the router to count them")
    assert fleet.total("kvferry_fetches_total") == fleet.total(
        "kvferry_fetches_total", outcome="ok"
    )


@pytest.mark.long
def test_behind_three_routers(fleet, tmp_path):
    talk = Conversations(fleet, 200, seed=2)
    with ExitStack() as stack:
        urls = [stack.enter_context(fleet.router(tmp_path)).url for _ in range(3)]
        assert max(talk.turn(*urls) for _ in range(4)) <= 1.1


def test_through_the_prefill_engines(fleet, tmp_path):
    talk, before = Conversations(fleet, 40, seed=3), fetched_bytes(fleet)
    handoffs = fleet.total("kvferry_pulls_total", outcome="ok")
    with fleet.router(tmp_path, "--no-local-prefill", "--overlap-tokens", 350) as router:
        assert max(talk.turn(router.url) for _ in range(3)) <= 1.1
    assert fleet.total("kvferry_pulls_total", outcome="ok") == handoffs + 24
    assert fetched_bytes(fleet) > before


@pytest.mark.long
def test_without_reuse_answers_are_computed_again(fleet, tmp_path):
    """The control for the figures above."""
    talk = Conversations(fleet, 200, seed=4)
    with fleet.router(tmp_path, "--no-local-prefill", "--no-fetch") as router:
        assert [talk.turn(router.url) for _ in range(2)][-1] > 1.8


class Moved:
    """A conversation that began on one decode engine, which has since been drained."""

    def __init__(self, fleet, router, seed, holder=2, **fields):
        self._fleet, self._router, self.holder = fleet, router, fleet.engines[holder]
        for engine in fleet.engines[2:]:
            drain(router.url, engine, engine is not self.holder)
        first = random_prompt(1000, seed)
        self.prompt = first + complete(router.url, first, 40, **fields)[0] + random_prompt(20, 99)
        for engine in fleet.engines[2:]:
            drain(router.url, engine, engine is self.holder)
        fleet.engines[0].post("/reset_prefix_cache").raise_for_status()

    def ask(self, prompt=None, **fields):
        """Returns whether the answer is one engine's, and how many tokens were cached."""
        answer, cached = complete(self._router.url, prompt or self.prompt, 16, **fields)
        return answer == complete(self._fleet.plain.url, prompt or self.prompt, 16, **fields)[
            0
        ], cached


@pytest.fixture(scope="module")
def router(fleet, tmp_path_factory):
    with fleet.router(tmp_path_factory.mktemp("router"), prefill=[0]) as router:
        yield router


def test_only_what_is_equal_is_fetched(fleet, router):
    moved = Moved(fleet, router, seed=10, cache_salt="ours")
    assert moved.ask(cache_salt="theirs") == (True, 0)
    edited = [*moved.prompt[:700], 7, *moved.prompt[701:]]
    assert moved.ask(edited, cache_salt="ours") == (True, 700 // BLOCK * BLOCK)
    assert moved.ask(cache_salt="ours") == (True, 1039 // BLOCK * BLOCK)


def test_a_spoiled_source_changes_the_answer(fleet, router):
    moved = Moved(fleet, router, seed=11)
    moved.holder.post("/collective_rpc", {"method": "spoil_cache"}).raise_for_status()
    assert moved.ask() == (False, 1039 // BLOCK * BLOCK)


def test_a_replaced_adapter_is_not_given_the_old_ones_blocks(fleet, router, models, tmp_path):
    def load(seed):
        (path := tmp_path / "tuned").unlink(missing_ok=True)
        path.symlink_to(models.lora(seed))
        body = {"lora_name": "tuned", "lora_path": str(path), "load_inplace": True}
        for engine in (*fleet.engines, fleet.plain):
            engine.post("/v1/load_lora_adapter", body).raise_for_status()

    load(0)
    wait_until(lambda: all("tuned" in one["models"] for one in router.engines()), "the adapter")
    assert Moved(fleet, router, seed=12, model="tuned").ask(model="tuned") == (True, 1024)
    moved = Moved(fleet, router, seed=13, model="tuned")
    load(1)
    assert moved.ask(model="tuned") == (True, 0)
    moved.holder.wait_metric("kvferry_prefix_offers_total", 1, outcome="weights")


def test_a_holder_that_is_killed_during_the_fetch_costs_only_time(fleet, router):
    """The last test, since the engine stays dead."""
    moved = Moved(fleet, router, seed=14, holder=3)
    moved.holder.post("/collective_rpc", {"method": "die_in_next_read"}).raise_for_status()
    assert moved.ask() == (True, 0)
    assert not moved.holder.alive
    wait_until(lambda: fleet.total("kvferry_fetches_total", outcome="unreachable"), "the count")
    wait_until(lambda: not fleet.total("vllm:kv_cache_usage_perc"), "all blocks to be free")
