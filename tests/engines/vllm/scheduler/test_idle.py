"""The steps and pauses of an engine that waits for a transfer, in vLLM's own loop."""

import contextlib
import socket
import threading

import pytest
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core import EngineCoreProc

import kvferry
from kvferry.engines.vllm import wakeups
from kvferry.protocol.tickets import Endpoint, Ticket
from kvferry.transfer.secret import load_secret
from tests.engines.vllm.scheduler.fetching import scheduler_of, source
from tests.engines.vllm.scheduler.pair import MOVED, PROMPT, counts
from tests.support.handoffs import Proxy, connector, prefill_params
from tests.support.looped import LockstepEngine, LoopedEngine
from tests.support.models import random_prompt
from tests.support.scheduler import Output, make_request
from tests.support.siblings import holder, multi
from tests.support.waiting import wait_until

LOOPED = {"kind": LoopedEngine}


def settled(engine):
    """An engine takes a step when it starts, in which its ranks make themselves heard."""
    engine.run_until(lambda: engine.idle)
    idle = scheduler_of(engine)._idle
    wait_until(lambda: idle._listener.hears_every_rank, "the ranks")
    engine.generate(make_request("first", random_prompt(5, seed=7), 1))
    engine.run_until(lambda: engine.idle)
    engine.events.clear()
    return engine


def pauses_of(engine, steps=6):
    """Those of an engine in which nothing changes."""
    for _ in range(steps):
        engine.step()
    engine.events.clear()
    for _ in range(steps):
        engine.step()
    return set(engine.events) - {"empty"}


def sleep_until(engine, waker):
    engine.on_sleep.append(waker)
    engine.run_until(lambda: not engine.on_sleep)
    engine.events.clear()


@contextlib.contextmanager
def stalled_pull(pair):
    with Proxy(pair.offer()) as proxy:
        yield pair.decode.add(make_request("a", PROMPT, 1, proxy.params)), proxy


@pytest.mark.parametrize("tp", [1, 2])
def test_a_pull_costs_one_step_to_start_it_and_one_for_each_rank_s_end(make_pair, tp):
    pair = make_pair(decode=LOOPED, tp=tp)
    decode, params = settled(pair.decode), pair.offer()
    with contextlib.ExitStack() as stack:
        for rank in range(tp):
            proxy = stack.enter_context(Proxy(params, rank=rank))
            params = proxy.params
            decode.on_sleep.append(proxy.resume.set)
        output = decode.generate(make_request("a", PROMPT, 1, params))
        assert decode.events == ["empty", *["sleep", "empty"] * tp, "compute"]
        pair.settle(pulls={"ok": 1}, offers={"pulled": 1})
    assert (output.tokens, output.external_tokens) == (pair.expected()[:1], MOVED)


def test_with_async_scheduling_no_pause_follows_the_pull_s_end(make_pair):
    pair = make_pair(decode=LOOPED, async_scheduling=True)
    decode = settled(pair.decode)
    with stalled_pull(pair) as (output, proxy):
        sleep_until(decode, proxy.resume.set)
        decode.run_until(lambda: "compute" in decode.events)
        # vLLM schedules a second step before it reads the first one's report.
        assert decode.events in (["empty", "compute"], ["empty", "empty", "compute"])
        pair.settle(pulls={"ok": 1}, offers={"pulled": 1})
    assert output.external_tokens == MOVED


@pytest.mark.parametrize("is_async", [False, True])
def test_an_offer_is_filled_in_the_next_step_and_held_asleep(make_pair, is_async):
    pair = make_pair(prefill=LOOPED, async_scheduling=is_async)
    prefill = settled(pair.prefill)
    params = prefill.generate(make_request("a", PROMPT, 1, prefill_params())).kv_transfer_params
    prefill.events.clear()
    prefill.step()
    assert prefill.events[0] == "empty"
    assert pair.decode.generate(make_request("b", PROMPT, 1, params)).external_tokens == MOVED
    pair.settle(pulls={"ok": 1}, offers={"pulled": 1})

    ticket = pair.offer(random_prompt(70, seed=3))["ticket"]
    assert pauses_of(prefill) == {"sleep"}
    assert prefill.plans[-1].kv_connector_metadata.workers_may_sleep
    with kvferry.Canceller() as canceller:
        sleep_until(prefill, lambda: canceller.cancel(ticket))
    pair.settle(pulls={"ok": 1}, offers={"pulled": 1, "cancelled": 1})


def test_a_new_request_and_an_abort_each_wake_the_engine(make_pair):
    pair = make_pair(decode=LOOPED)
    decode = settled(pair.decode)
    other = make_request("other", random_prompt(20, seed=1), 1)
    answer = decode.outputs["other"] = Output()
    arrival = EngineCoreRequestType.ADD, decode.core.preprocess_add_request(other)
    with stalled_pull(pair):
        assert pauses_of(decode) == {"sleep"}
        assert not getattr(decode.plans[-1], "has_pending_kv_transfers", False)
        sleep_until(decode, lambda: decode.core.input_queue.put(arrival))
        decode.step()
        assert (decode.events, answer.finish_reason) == (["compute"], "length")
        assert not decode.plans[-1].kv_connector_metadata.workers_may_sleep
        abort = EngineCoreRequestType.ABORT, ["a"]
        sleep_until(decode, lambda: decode.core.input_queue.put(abort))
        decode.run_until(lambda: decode.idle)
    assert counts(decode, "pulls") == {"cancelled": 1}


def test_an_engine_sleeps_until_an_early_ticket_s_offer_is_opened(make_pair):
    pair = make_pair(decode=LOOPED, tp=2)
    decode, handoff = settled(pair.decode), kvferry.new_id()
    ticket = Ticket(handoff, scheduler_of(pair.prefill)._context.senders, 240, early=True)
    params = {"do_remote_prefill": True, "ticket": load_secret().signer.sign(ticket)}
    output = decode.add(make_request("a", PROMPT, 1, params))
    assert pauses_of(decode) == {"sleep"}
    sleep_until(decode, lambda: pair.offer(handoff=handoff))
    pair.settle(pulls={"ok": 1}, offers={"pulled": 1})
    assert output.external_tokens == MOVED


def test_an_engine_sleeps_until_its_lookup_is_answered(start):
    engine = settled(start(**LOOPED))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        params = source(address=Endpoint(*silent.getsockname(), kvferry.new_id()))
        output = engine.add(make_request("a", random_prompt(200), 1, params))
        sleep_until(engine, lambda: silent.accept()[0].close())
    engine.step()
    assert (engine.events, output.finish_reason) == (["compute"], "length")


def test_an_engine_that_is_full_of_offers_sleeps_until_one_ends(make_pair):
    pair = make_pair(prefill=LOOPED | {"num_blocks": 8})
    prefill, ticket = settled(pair.prefill), pair.offer()["ticket"]
    output = prefill.add(make_request("b", random_prompt(70, seed=1), 1))
    assert pauses_of(prefill) == {"sleep"}
    with kvferry.Canceller() as canceller:
        sleep_until(prefill, lambda: canceller.cancel(ticket))
    prefill.run_until(lambda: output.finish_reason)
    assert prefill.events == ["empty", "compute"]


def test_an_engine_polls_for_another_connector_s_save(make_pair):
    pair = make_pair(decode=LOOPED | {"kv": multi(connector(transport="tcp"), holder())})
    decode = pair.decode
    with stalled_pull(pair):
        wait_until(lambda: pauses_of(decode) == {"sleep"}, "the engine to sleep")
        decode.generate(make_request("saving", random_prompt(20, seed=1), 1))
        assert pauses_of(decode) == {"poll"}
        decode.workers[0].connector.sub_connectors[1].saved.add("saving")
        assert pauses_of(decode) == {"sleep"}
        decode.connector.sub_connectors[1].has_pending_push_work = lambda: True
        assert pauses_of(decode) == {"poll"}


def test_ranks_that_step_together_sleep_only_between_waves(make_pair):
    pair = make_pair(prefill={"kind": LockstepEngine}, decode={"kind": LockstepEngine})
    prefill, decode = settled(pair.prefill), settled(pair.decode)
    with stalled_pull(pair):
        assert (pauses_of(prefill), pauses_of(decode)) == ({"sleep"}, {"poll"})
        prefill.core.engines_running = True
        assert pauses_of(prefill) == {"poll"}


def test_an_engine_with_a_rank_on_another_host_polls(make_pair, monkeypatch):
    on_step = wakeups.WakeupSender.on_step

    def from_afar(sender, address):
        on_step(sender, address and (f"{address}-elsewhere" if any(sender._message) else address))

    monkeypatch.setattr(wakeups.WakeupSender, "on_step", from_afar)
    pair = make_pair(decode=LOOPED, tp=2)
    with stalled_pull(pair) as (output, proxy):
        assert pauses_of(pair.decode) == {"poll"}
        proxy.resume.set()
        pair.settle(pulls={"ok": 1}, offers={"pulled": 1})
    assert output.external_tokens == MOVED


def test_an_unknown_loop_is_left_alone(make_pair, monkeypatch):
    step = EngineCoreProc._process_engine_step
    monkeypatch.setattr(EngineCoreProc, "_process_engine_step", lambda core: step(core))
    pair = make_pair(decode=LOOPED)
    assert pair.answer(pair.offer()).external_tokens == MOVED
    assert set(pair.decode.events) == {"empty", "compute"}


def test_a_closed_engine_leaves_no_listener(start):
    before = set(threading.enumerate())
    start(**LOOPED).close()
    wait_until(lambda: set(threading.enumerate()) <= before, "its threads to end")
