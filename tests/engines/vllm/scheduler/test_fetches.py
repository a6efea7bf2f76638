"""One engine fetches a cached prefix from another: exactly what is equal, and only if written."""

import math
import socket

import pytest
import torch
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.interface import PauseState

from kvferry import new_id
from kvferry.protocol import prefix_offers
from kvferry.protocol.adapters import versioned_path
from kvferry.protocol.messages import AdapterOrder
from kvferry.protocol.prefix_keys import PrefixHints
from kvferry.protocol.tickets import Endpoint
from tests.engines.vllm.scheduler.conversations import check_conversations
from tests.engines.vllm.scheduler.fetching import (
    CACHED,
    FIRST_TURN,
    fetch,
    first_turn,
    keys_of,
    scheduler_of,
    settle,
    source,
)
from tests.engines.vllm.scheduler.pair import BLOCK, Pair, counts, own
from tests.support.faults import FaultyEngine, Loss
from tests.support.handoffs import GIVEN_UP, connector, prefill_params
from tests.support.models import random_prompt
from tests.support.scheduler import fake_image, make_request
from tests.support.siblings import multi, offloading
from tests.support.waiting import wait_until

ONE = {"fetches": {"ok": 1}, "offers": {"pulled": 1}}
MISSED = {"fetches": {"miss": 1}, "offers": {}}


def ask(pair, prompt, name="asking"):
    """Add a request, and step its engine until the holder has the question."""
    output = pair.decode.add(make_request(name, prompt, kv_transfer_params=source(pair.prefill)))
    pair.decode.run_until(lambda: len(scheduler_of(pair.prefill).prefix_server))
    return output


def offer_to(pair, prompt):
    """Step the holder until it has answered, so that the receiver has yet to pull."""
    output = ask(pair, prompt)
    (lookup,) = scheduler_of(pair.decode).fetches._lookups.values()
    pair.prefill.run_until(lookup.answer.done)
    assert pair.prefill.held_blocks == CACHED // BLOCK
    return output


def test_a_prompt_and_its_answer_are_fetched(each_pair):
    prompt = first_turn(each_pair.prefill)
    output = fetch(each_pair, prompt)
    assert (output.external_tokens, output.computed_tokens) == (CACHED, len(prompt) - CACHED)
    assert sum(counts(each_pair.decode, "fetched_bytes").values()) > 0
    assert counts(each_pair.decode, "prefill_tokens") == {
        "fetched": CACHED,
        "computed": len(prompt) - CACHED,
    }
    settle(each_pair, **ONE)


def test_a_spoiled_source_changes_the_answer(pair):
    """The control for all other tests here."""
    prompt = first_turn(pair.prefill)
    for tensor in pair.prefill.workers[0].cache.values():
        tensor.view(torch.uint8).bitwise_xor_(1)
    request = make_request("spoiled", prompt, kv_transfer_params=source(pair.prefill))
    output = pair.decode.generate(request, pair.prefill)
    assert output.external_tokens == CACHED and output.tokens != pair.expected(prompt)


def test_only_what_is_lacking_moves_and_can_be_passed_on(pair, start):
    prompt = first_turn(pair.prefill)
    pair.answer(None, FIRST_TURN[:70])
    output = fetch(pair, prompt)
    assert (output.local_tokens, output.external_tokens) == (64, CACHED - 64)
    onward = Pair(pair.decode, start(), pair.plain)
    assert fetch(onward, prompt).external_tokens == (len(prompt) - 1) // BLOCK * BLOCK


def test_an_engine_that_lacks_nothing_does_not_ask(pair):
    prompt = first_turn(pair.prefill)
    pair.answer(None, prompt)
    assert fetch(pair, prompt).external_tokens == 0
    assert pair.answer(source(pair.decode), random_prompt(70, seed=3)).external_tokens == 0
    settle(pair, {}, {})


@pytest.mark.parametrize("overlap", [False, True])
def test_a_prefill_engine_fetches_and_then_hands_off(each_pair, overlap):
    pair = each_pair
    prompt = first_turn(pair.decode)
    params = prefill_params() | source(pair.decode) | {"overlap": overlap}
    prefilled = pair.prefill.generate(make_request("prefill", prompt, 1, params), pair.decode)
    assert prefilled.external_tokens == CACHED
    assert prefilled.kv_transfer_params["remote_prefill_cached_tokens"] == CACHED
    pair.run_until(lambda: not pair.decode.held_blocks)
    assert pair.decode.scheduler.reset_prefix_cache()
    assert pair.answer(prefilled.kv_transfer_params, prompt).external_tokens == len(prompt) - 1
    pair.settle(pulls={"ok": 1}, offers={"pulled": 1})


@pytest.mark.parametrize(
    ("holder", "receiver", "tokens"),
    [
        ({"tp": 2}, {}, CACHED),
        ({}, {"tp": 2}, CACHED),
        ({"block_size": 48}, {}, 96),
        ({}, {"block_size": 48, "tp": 2}, CACHED),
        ({"prefix_caching_hash_algo": "sha256_cbor"}, {}, CACHED),
    ],
)
def test_between_unlike_engines(make_pair, holder, receiver, tokens):
    pair = make_pair(holder, receiver)
    assert fetch(pair, first_turn(pair.prefill)).external_tokens == tokens
    settle(pair, **ONE)


@pytest.mark.parametrize(("at", "tokens"), [(0, 0), (15, 0), (16, 16), (70, 64), (120, 112)])
def test_an_edited_history_shares_only_what_comes_before_the_edit(pair, at, tokens):
    prompt = first_turn(pair.prefill)
    prompt[at] += 1
    assert fetch(pair, prompt).external_tokens == tokens
    settle(pair, **(ONE if tokens else MISSED))


@pytest.mark.parametrize(
    ("cached", "other", "tokens"),
    [
        ({"cache_salt": "ours"}, {"cache_salt": "theirs"}, 0),
        ({"cache_salt": "ours"}, {}, 0),
        ({}, {"cache_salt": "theirs"}, 0),
        ({"mm_features": [fake_image("cat", 44)]}, {"mm_features": [fake_image("dog", 44)]}, 32),
        ({"mm_features": [fake_image("cat", 44)]}, {"mm_features": [fake_image("cat", 45)]}, 32),
        ({"mm_features": [fake_image("cat", 44)]}, {}, 32),
    ],
)
def test_other_inputs_are_not_shared(pair, cached, other, tokens):
    prompt = first_turn(pair.prefill, **cached)
    assert fetch(pair, prompt, **other).external_tokens == tokens
    output = fetch(pair, prompt, **cached)
    assert output.local_tokens + output.external_tokens == CACHED


def test_other_weights_are_refused(make_pair, models):
    pair = make_pair({"model": models.llama(seed=1)})
    assert fetch(pair, first_turn(pair.prefill)).external_tokens == 0
    settle(pair, {"binding": 1}, {"cancelled": 1})


def test_an_offer_of_other_weights_ends_though_its_pull_never_begins(make_pair, models):
    pair = make_pair({"model": models.llama(seed=1)})
    offer_to(pair, first_turn(pair.prefill))
    scheduler_of(pair.decode).fetches.is_waiting(pair.decode.scheduler.requests["asking"], 0, 0)
    pair.decode.abort("asking")
    settle(pair, {"unneeded": 1}, {"cancelled": 1})


def test_blocks_from_before_a_weight_update_are_never_offered(pair):
    prompt = first_turn(pair.prefill)
    pair.prefill.core.collective_rpc("reload_weights")  # It reaches every engine of a process.
    pair.prefill.core.collective_rpc("kvferry_set_weights_id", args=("step 2",))
    assert fetch(pair, prompt).external_tokens == 0
    settle(pair, {"miss": 1}, {"weights": 1})
    assert all(engine.scheduler.reset_prefix_cache() for engine in (pair.prefill, pair.decode))
    assert fetch(pair, first_turn(pair.prefill)).external_tokens == CACHED


def test_nor_are_those_that_come_back_from_a_host_tier(make_pair):
    pair = make_pair({"kv": multi(connector(transport="tcp"), offloading())})
    holder, prompt = pair.prefill, first_turn(pair.prefill)
    holder.run_until(lambda: holder.idle)
    holder.core.collective_rpc("reload_weights")
    holder.core.collective_rpc("kvferry_set_weights_id", args=("step 2",))
    assert all(engine.core.reset_prefix_cache() for engine in (holder, pair.decode))
    assert holder.generate(make_request("loads old blocks", prompt)).external_tokens >= 96
    assert fetch(pair, prompt).external_tokens == 0
    holder.run_until(lambda: holder.idle)
    assert holder.core.reset_prefix_cache(False, True)
    assert fetch(pair, first_turn(holder, random_prompt(100, seed=5))).external_tokens == CACHED


def test_requests_may_run_between_the_reset_and_the_naming_of_new_weights(pair):
    pair.prefill.core.collective_rpc("reload_weights")
    assert pair.prefill.scheduler.reset_prefix_cache()
    prompt = first_turn(pair.prefill)
    pair.prefill.core.collective_rpc("kvferry_set_weights_id", args=("step 2",))
    assert fetch(pair, prompt).external_tokens == CACHED


@pytest.mark.parametrize("new_id", [1, 2], ids=["in place", "loaded again"])
def test_blocks_of_a_replaced_adapter_are_never_offered(pair, models, new_id):
    def load(engine, id, digest):
        adapter = LoRARequest("tuned", id, str(models.lora()))
        own(engine.workers[0].connector)._worker._weights.on_adapter_loaded(adapter, digest)
        return adapter

    engines = pair.prefill, pair.decode
    adapter, _ = (load(engine, 1, "first") for engine in engines)
    base, prompt = first_turn(pair.prefill), first_turn(pair.prefill, lora_request=adapter)
    assert fetch(pair, prompt[:70], lora_request=adapter).external_tokens == 64
    adapter, _ = (load(engine, new_id, "second") for engine in engines)
    assert fetch(pair, prompt, lora_request=adapter).external_tokens == 0
    assert fetch(pair, base).external_tokens == CACHED
    settle(pair, {"ok": 2, "miss": 1}, {"pulled": 2, "weights": 1})


def test_each_version_of_an_ordered_adapter_finds_only_its_own_blocks(pair, models):
    def load(version):
        path = versioned_path(AdapterOrder(version, "base", "tuned", str(models.lora())))
        adapter = LoRARequest("tuned", version, path)
        for engine in (pair.prefill, pair.decode):
            weights = own(engine.workers[0].connector)._worker._weights
            weights.on_adapter_loaded(adapter, f"version {version}")
        return adapter

    old, new, newest = map(load, (1, 2, 3))
    for adapter in (old, new):
        prompt = first_turn(pair.prefill, lora_request=adapter)[:70]
    found = [fetch(pair, prompt, lora_request=one).external_tokens for one in (newest, old, new)]
    assert found == [0, 64, 64]
    settle(pair, {"ok": 2, "miss": 1}, {"pulled": 2})


def test_blocks_that_a_step_has_yet_to_write_are_not_offered(make_pair, start):
    pair = make_pair()
    pair.prefill = holder = start(FaultyEngine, async_scheduling=True)
    prompt = random_prompt(150)
    holder.generate(make_request("start", prompt[:70], 1))
    holder.run_until(lambda: holder.idle)
    output = ask(pair, prompt)
    holder.add(make_request("lost", prompt))
    holder.lose(Loss.UNWRITTEN)
    holder.run_until(lambda: holder.parked)
    holder.retry()
    pair.run_until(lambda: output.finish_reason)
    assert (output.tokens, output.external_tokens) == (pair.expected(prompt), 64)


def test_nor_are_those_of_a_request_that_was_taken_out_of_its_step(make_pair):
    """To make room for a more urgent one, vLLM preempts a request that it has just given blocks."""
    limits = {"num_blocks": 13, "long_prefill_token_threshold": 32, "scheduling_policy": "priority"}
    pair = make_pair(limits)
    holder, prompt = pair.prefill, random_prompt(150)
    patient = make_request("patient", prompt, 1)
    patient.priority = 1
    holder.add(make_request("company", [7], 2))  # A request that is alone is not cut into chunks.
    own_answer = holder.add(patient)
    holder.step()
    urgent = holder.add(make_request("urgent", random_prompt(80, seed=1), 1))
    holder.run_until(lambda: holder.scheduler.requests["patient"].num_preemptions)
    holder.run_until(lambda: urgent.finish_reason and holder.idle)
    assert fetch(pair, prompt).external_tokens == 144
    assert own_answer.tokens == pair.expected(prompt, max_tokens=1)


def test_a_running_request_shares_its_prompt(each_pair):
    holder = each_pair.prefill
    running = holder.add(make_request("running", FIRST_TURN, 1000))
    holder.run_until(lambda: running.tokens)
    assert fetch(each_pair, [*FIRST_TURN, 7]).external_tokens == 96
    assert not running.finish_reason


def test_pinned_blocks_survive_a_flood(make_pair):
    pair = make_pair({"num_blocks": 20})
    output = offer_to(pair, prompt := first_turn(pair.prefill))
    for seed in range(1, 4):
        pair.prefill.generate(make_request(f"flood-{seed}", random_prompt(150, seed), 1))
    pair.run_until(lambda: output.finish_reason)
    assert (output.tokens, output.external_tokens) == (pair.expected(prompt), CACHED)
    settle(pair, **ONE)


def test_a_holder_takes_its_blocks_back_when_it_needs_them(make_pair, monkeypatch):
    monkeypatch.setattr(prefix_offers, "EVICT_AFTER_S", 0.01)
    pair = make_pair({"num_blocks": 20, "kv": connector(transport="tcp", evict_bytes=0)})
    output = offer_to(pair, prompt := first_turn(pair.prefill))
    pair.prefill.generate(make_request("large", random_prompt(290, seed=1), 1))
    pair.run_until(lambda: output.finish_reason)
    assert (output.tokens, output.external_tokens) == (pair.expected(prompt), 0)
    settle(pair, {"no_offer": 1}, {"evicted": 1})


def test_an_offer_that_spills_within_its_first_step_is_still_pulled(make_pair, monkeypatch):
    pair = make_pair({"kv": connector(transport="tcp", spill_bytes=1 << 24, spill_after_s=1e-3)})
    output = ask(pair, prompt := first_turn(pair.prefill))
    rank = own(pair.prefill.workers[0].connector)._worker.rank
    with monkeypatch.context() as long_step:
        long_step.setattr(rank, "stream", lambda _: wait_until(lambda: rank.has_ended_jobs, "it"))
        pair.prefill.step()
    pair.run_until(lambda: output.finish_reason)
    assert (output.tokens, output.external_tokens) == (pair.expected(prompt), CACHED)
    settle(pair, {"ok": 1}, {"spilled": 1})


def test_an_evicted_prefix_is_a_miss_that_takes_no_step_of_the_holder(make_pair):
    pair = make_pair({"num_blocks": 20})
    prompt = first_turn(pair.prefill)
    pair.prefill.generate(make_request("large", random_prompt(300, seed=1), 1))
    request = make_request("late", prompt, kv_transfer_params=source(pair.prefill))
    assert pair.decode.generate(request).tokens == pair.expected(prompt)
    settle(pair, **MISSED)


@pytest.mark.parametrize("when", [ask, offer_to])
def test_an_abort_frees_the_holder(each_pair, when):
    when(each_pair, first_turn(each_pair.prefill))
    each_pair.decode.abort("asking")
    settle(each_pair, {}, {GIVEN_UP: 1})


@pytest.mark.parametrize("when", [ask, offer_to])
def test_a_holder_that_stops_costs_only_time(pair, when):
    output = when(pair, prompt := first_turn(pair.prefill))
    pair.prefill.close()
    pair.decode.run_until(lambda: output.finish_reason)
    assert (output.tokens, output.external_tokens) == (pair.expected(prompt), 0)


def test_a_paused_holder_makes_no_new_offers(pair):
    """A pause ends only when the engine is idle, and its reset of the cache fails on a pin."""
    prompt = first_turn(pair.prefill)
    pair.prefill.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    assert fetch(pair, prompt).external_tokens == 0
    settle(pair, {"busy": 1}, {})


def test_a_stopping_holder_makes_no_new_offers(pair, monkeypatch):
    prompt = first_turn(pair.prefill)
    monkeypatch.setattr("kvferry.engines.vllm.patches.EngineCoreHooks.is_stopping", True)
    assert fetch(pair, prompt).external_tokens == 0
    settle(pair, {"busy": 1}, {})


def test_a_holder_that_does_not_step_is_waited_for_once(pair, monkeypatch):
    monkeypatch.setattr("kvferry.engines.vllm.scheduler.fetches.MAX_WAIT_S", 0.05)
    output = ask(pair, prompt := first_turn(pair.prefill))
    pair.decode.run_until(lambda: output.finish_reason)
    assert (output.tokens, output.external_tokens) == (pair.expected(prompt), 0)
    settle(pair, {"busy": 1}, {})


def test_a_silent_holder_is_avoided(pair, monkeypatch):
    monkeypatch.setattr("kvferry.engines.vllm.scheduler.fetches.MAX_WAIT_S", 0.01)
    monkeypatch.setattr("kvferry.engines.vllm.scheduler.fetches._GRACE_S", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        params = source(address=Endpoint(*frozen.getsockname(), new_id()))
        for seed in range(3):
            pair.answer(params, random_prompt(70, seed))
        settle(pair, {"timeout": 1, "unreachable": 2}, {})


@pytest.mark.parametrize(
    "hints", [7, [], {"source": 7}, {"keys": "!"}, {"keys": "AAAA"}, {"expected": 2}, {"keys": []}]
)
def test_malformed_hints_are_ignored(pair, hints):
    pair.answer({"prefix": hints}, FIRST_TURN)
    settle(pair, {}, {})


def test_hints_that_are_no_text_or_no_number_are_ignored(pair):
    odd = math.nan, math.inf, 2**63, True, None, "\ud800", b"\xff", {1: 2}
    for name in ("keys", "expected"):
        for value in odd:
            pair.answer({"prefix": {name: value}}, FIRST_TURN[:20], max_tokens=1)
    pair.answer({"prefix": {"\ud800": 1, 2: 3}}, FIRST_TURN[:20], max_tokens=1)
    pair.answer({"prefix": {"source": "\ud800"}}, FIRST_TURN[:20], max_tokens=1)
    settle(pair, {"bad_ticket": 1}, {})


def test_a_source_that_is_no_status_port_costs_only_time(pair):
    """Such a port hangs up on the question, as the status port of an older kvferry does."""
    (sender,) = scheduler_of(pair.prefill)._context.senders
    assert pair.answer(source(address=sender), first_turn(pair.prefill)).external_tokens == 0
    settle(pair, {"protocol": 1}, {})


def test_a_forged_source_is_not_dialled(pair):
    pair.answer(PrefixHints(source="kvf1.AAAA.00").as_params(), FIRST_TURN)
    settle(pair, {"bad_ticket": 1}, {})


@pytest.mark.parametrize(
    "holder",
    [
        {"prefix_caching": False},
        {"kv": connector(share_prefixes=False)},
        {"kv": connector("kv_consumer")},
    ],
)
def test_an_engine_that_shares_nothing_answers_with_a_miss(make_pair, holder):
    pair = make_pair(holder)
    assert fetch(pair, first_turn(pair.prefill)).external_tokens == 0
    settle(pair, **MISSED)


def test_keys_last_as_long_as_their_blocks(start):
    engine = start(num_blocks=20)
    first_turn(engine, params=PrefixHints({1: 0.2, 2: 0.5, 3: 0.99}).as_params())
    assert keys_of(engine) == {1, 2, 3}
    engine.generate(make_request("evicts the tail", random_prompt(230, seed=1), 1))
    assert keys_of(engine) == {1, 2}
    assert engine.scheduler.reset_prefix_cache()
    assert not keys_of(engine) and not len(scheduler_of(engine).prefix_cache.table)


def test_keys_are_reported_only_once_the_prompt_is_computed(start):
    engine = start(max_num_batched_tokens=32)
    output = engine.add(make_request("slow", FIRST_TURN, 99, PrefixHints({1: 0.2}).as_params()))
    engine.step()
    assert not keys_of(engine)
    engine.run_until(lambda: output.tokens)
    assert keys_of(engine) == {1}


def test_the_tables_hold_no_more_than_the_cache(start):
    engine = start(num_blocks=20)
    for seed in range(30):
        first_turn(engine, random_prompt(100, seed), PrefixHints({seed: 0.5}).as_params())
    assert len(scheduler_of(engine).prefix_cache.table) < 20
    assert {28, 29} <= keys_of(engine) <= {27, 28, 29}


def test_keys_outlast_an_eviction_while_the_host_tier_has_their_blocks(start):
    engine = start(kv=multi(connector(transport="tcp"), offloading()), num_blocks=20)
    prompt = first_turn(engine, params=PrefixHints({1: 0.5}).as_params())
    engine.generate(make_request("large", random_prompt(300, seed=1), 1))
    assert keys_of(engine) == {1}
    output = engine.generate(make_request("again", prompt))
    assert output.local_tokens == 0 and output.external_tokens >= 96
    kept = scheduler_of(engine).prefix_cache._offloaded_blocks
    for seed in range(2, 4 + kept // 18):
        engine.generate(make_request(f"flood-{seed}", random_prompt(300, seed), 1))
    assert not keys_of(engine)
    assert engine.generate(make_request("gone", prompt)).external_tokens == 0


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, 10))]
)
def test_conversations_that_move_between_small_caches(start, monkeypatch, seed):
    monkeypatch.setattr(prefix_offers, "EVICT_AFTER_S", 0.02)
    small = {"num_blocks": 16, "max_num_batched_tokens": 48}
    engines = [
        start(**small, scheduling_policy="priority"),
        start(**small, async_scheduling=True),
        start(**small | {"num_blocks": 9, "block_size": 32}, async_scheduling=True),
    ]
    fetches = check_conversations(engines, start(kv=None, prefix_caching=False), seed, count=12)
    assert fetches["ok"] >= 5
