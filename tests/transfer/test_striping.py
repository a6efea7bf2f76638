"""One pull over several connections: the same proof and the same quiet as over one."""

import random
import threading
from collections import Counter

import numpy as np
import pytest

from kvferry.transfer import listener, striping
from kvferry.transfer.striping import StripeTuner
from tests.support.waiting import wait_until
from tests.transfer.ends import BINDING, BLOCK_BYTES, WAIT_S, always_stripe, cache, failure

SOURCES, TARGETS = [7, 3, 9], [0, 1, 2]
STRIPE_BYTES = 3 * BLOCK_BYTES


@pytest.fixture
def striped(ends, monkeypatch):
    always_stripe(monkeypatch)
    return ends


def watch(sender, together=1):
    """The bytes that each connection carries. None begins until `together` of them have."""
    sent, barrier, send = Counter(), threading.Barrier(together), sender._memory.send

    def counted(wire, head, plan, *rest):
        if wire not in sent:
            barrier.wait(WAIT_S)
        sent[wire] += plan.size_bytes
        send(wire, head, plan, *rest)

    sender._memory.send = counted
    return sent


def test_a_large_pull_over_tcp_is_striped_by_itself_and_a_small_one_is_not(tcp):
    tcp.source = cache(1, shape=(1 << 18,), dtype="uint8")
    tcp.target = cache(shape=(1 << 18,), dtype="uint8")
    sender, receiver, blocks = tcp.sender(), tcp.receiver(), list(range(16))
    receiver.pull(sender.offer([1], binding=BINDING).ticket, [0], binding=BINDING).result(WAIT_S)
    assert len(sender._listener._threads) == 1
    sent, offer = watch(sender, together=4), sender.offer(blocks, binding=BINDING)
    pulled = receiver.pull(offer.ticket, blocks[::-1], binding=BINDING).result(WAIT_S)
    assert (list(sent.values()), pulled.size_bytes) == ([4 << 20] * 4, 16 << 20)
    assert offer.released.result(WAIT_S) == "pulled"
    tcp.assert_moved(blocks, blocks[::-1])


@pytest.mark.parametrize("seed", range(10))
def test_stripes_that_see_an_offer_fill_in_different_segments_leave_no_hole(striped, seed):
    rng, blocks = random.Random(seed), list(range(16))
    striped.source, striped.target = cache(1, layers=6), cache(layers=6)
    sender, receiver = striped.sender(), striped.receiver()
    send, wires, late = sender._memory.send, [], threading.Event()
    striped.callback(late.set)

    def delay_all_but_one(wire, *rest):
        wires.append(wire)
        if wire is not wires[0]:
            assert late.wait(WAIT_S)
        send(wire, *rest)

    def segments_ahead():
        return wires.count(wires[0]) if wires else 0

    sender._memory.send = delay_all_but_one
    offer = sender.open(binding=BINDING)
    pull = receiver.pull(offer.ticket, blocks[::-1], binding=BINDING)
    wait_until(lambda: len(sender._table._reads) == 4, "the stripes")
    for chunk in np.split(blocks, sorted(rng.sample(range(1, 16), 4))):
        before = segments_ahead()
        offer.fill_by_layer(chunk)
        offer.add_layer(rng.choice(list(striped.source)))
        wait_until(lambda before=before: segments_ahead() > before, "a segment")
    offer.fill([])
    late.set()
    pull.result(WAIT_S)
    assert len(set(wires)) == 4 and len(set(Counter(wires).values())) > 1
    striped.assert_moved(blocks, blocks[::-1])


def test_a_stripe_that_begins_late_does_not_wait_for_an_offer_that_is_gone(striped):
    sender, receiver = striped.sender(), striped.receiver()
    offer, receive = sender.offer(SOURCES, binding=BINDING), receiver._memory.receive
    receiver._striper.workers.close()

    def receive_and_withdraw(*arguments):
        seal = receive(*arguments)
        wait_until(lambda: not sender._table._reads, "the first stripe to end")
        offer.withdraw()
        return seal

    receiver._memory.receive = receive_and_withdraw
    ticket = sender.ticket(offer.handoff, early=True)
    failure(receiver.pull(ticket, TARGETS, binding=BINDING, timeout_s=60), "no_offer")


def test_helpers_that_cannot_connect_cost_only_time(striped, monkeypatch):
    monkeypatch.setattr(listener, "MAX_CONNECTIONS", 1)
    sender = striped.sender()
    sent, offer = watch(sender), sender.offer(SOURCES, binding=BINDING)
    striped.receiver().pull(offer.ticket, TARGETS, binding=BINDING).result(WAIT_S)
    assert list(sent.values()) == [4 * STRIPE_BYTES]
    striped.assert_moved(SOURCES, TARGETS)


@pytest.mark.parametrize("at", range(4))
def test_wrong_bytes_in_any_stripe_fail_the_pull(striped, at):
    sender, receiver = striped.sender(), striped.receiver()
    receive, layer = receiver._memory.receive, striped.target[f"layer{at}"]

    def spoil(wire, plan, flow, after):
        if plan.spans[0, 0] == layer.ctypes.data:
            flow.words[2] ^= 1  # another seed gives the checksum of other bytes
        return receive(wire, plan, flow, after)

    receiver._memory.receive = spoil
    offer = sender.offer(SOURCES, binding=BINDING)
    failure(receiver.pull(offer.ticket, TARGETS, binding=BINDING), "checksum")
    assert offer.released.result(WAIT_S) == "declined"


def test_a_failed_pull_is_not_done_while_one_helper_may_still_write(striped):
    sender, receiver = striped.sender(), striped.receiver()
    watch(sender, together=4)
    receive, resume, held = receiver._memory.receive, threading.Event(), []
    striped.callback(resume.set)

    def hold_helpers(*arguments):
        if threading.current_thread().name == "kvferry-stripe":
            held.append(threading.current_thread())
            resume.wait(WAIT_S)
        return receive(*arguments)

    receiver._memory.receive = hold_helpers
    pull = receiver.pull(sender.offer(SOURCES, binding=BINDING).ticket, TARGETS, binding=BINDING)
    wait_until(lambda: len(held) == 3, "the helpers")
    read = pull._parts[0].active_read
    pull.cancel()
    wait_until(lambda: len(read._active) == 3, "the pull's own stripe to end")
    assert not pull.done()
    resume.set()
    failure(pull, "cancelled")
    assert not any(striped.target[f"layer{at}"].any() for at in (1, 2, 3))


def test_an_offer_withdrawn_while_one_stripe_is_read_fails_the_pull(striped):
    sender = striped.sender()
    stall, offer = striped.stall(sender), sender.offer(SOURCES, binding=BINDING)
    pull = striped.receiver().pull(offer.ticket, TARGETS, binding=BINDING)
    assert stall.reached.wait(WAIT_S)
    offer.withdraw()
    failure(pull, "no_offer")
    stall.resume.set()
    assert offer.released.result(WAIT_S) == "withdrawn"


def test_many_pulls_at_once_share_a_bounded_number_of_connections(striped):
    sender, receiver = striped.sender(), striped.receiver()
    for _ in range(10):
        offers = [sender.offer([block], binding=BINDING) for block in range(16)]
        pulls = [receiver.pull(o.ticket, [15 - at], binding=BINDING) for at, o in enumerate(offers)]
        assert all(pull.result(WAIT_S) for pull in pulls)
        assert len(receiver._striper.workers._connections) <= 7
    striped.assert_moved(list(range(16)), list(range(16))[::-1])
    assert not (receiver._striper._in_use or receiver._striper._alone)


def test_reads_that_mostly_wait_for_their_offer_give_up_their_stripes(tcp, monkeypatch):
    monkeypatch.setattr(striping, "MIN_STRIPE_BYTES", 1)
    monkeypatch.setattr(striping, "_MOSTLY_IDLE", 1)
    sender, receiver, counts = tcp.sender(), tcp.receiver(), []
    for _ in range(4):
        offer = sender.open(binding=BINDING)
        pull = receiver.pull(offer.ticket, TARGETS, binding=BINDING)
        wait_until(lambda pull=pull: pull._parts[0].active_read, "the read")
        counts.append(pull._parts[0].active_read.count)
        offer.fill(SOURCES)
        pull.result(WAIT_S)
    assert counts == [4, 2, 1, 1]


LINKS = {
    "each connection is capped": (lambda count: count, {8}),
    "two connections fill the link": (lambda count: min(count, 2), {2, 4}),
    "more threads only contend": (lambda count: 1 / count**0.5, {1}),
}


def tuned(tuner, speed, rng, reads, most=8):
    counts = []
    for _ in range(reads):
        counts.append(count := tuner.choose(most))
        tuner.on_read(count, 2e9 * speed(count) * rng.uniform(0.9, 1.1))
    return counts


@pytest.mark.parametrize("first", [1, 4])
@pytest.mark.parametrize("link", LINKS)
def test_the_tuner_finds_a_links_best_count_and_then_seldom_tries_another(link, first):
    speed, best = LINKS[link]
    for seed in range(20):
        counts = tuned(StripeTuner(first, 8), speed, random.Random(seed), 500)
        assert np.isin(counts[50:], list(best)).mean() > 0.9, (seed, counts)


def test_the_tuner_does_not_begin_by_trying_fewer_of_connections_that_are_slow():
    counts = tuned(StripeTuner(4, 8), lambda count: count / 20, random.Random(0), 30)
    assert counts == [4] + [8] * 29


def test_the_tuner_tries_fewer_when_reads_are_too_small_for_more():
    tuner, rng = StripeTuner(4, 8), random.Random(0)
    tuned(tuner, LINKS["each connection is capped"][0], rng, 10, most=5)
    tuned(tuner, LINKS["more threads only contend"][0], rng, 100, most=5)
    assert tuner.count == 1


def test_the_tuner_follows_a_link_that_changes():
    tuner, rng = StripeTuner(4, 8), random.Random(0)
    tuned(tuner, LINKS["more threads only contend"][0], rng, 1000)
    assert tuner.count == 1
    tuned(tuner, LINKS["each connection is capped"][0], rng, 150)
    assert tuner.count == 8
