"""Every order in which a room's events have gone wrong in some backend."""

import gc
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from kvferry.engines.sglang.bootstrap.rooms import Left, Ready, Started
from kvferry.errors import TransferError
from kvferry.protocol.messages import Refusal
from kvferry.transfer import peer_workers
from tests.engines.sglang.ranks import PROMPT, Cluster, KVPoll, finish
from tests.support.waiting import wait_until
from tests.transfer.ends import Stall

FAULT = TransferError("interrupted", "a fault")


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster
        cluster.assert_idle()


@pytest.fixture(params=["shm", "tcp"])
def pair(cluster, request):
    return cluster.pair(transport=request.param)


def send_both(pair, **options):
    return tuple(engine.request(**options) for engine in pair)


def wait_for_match(*requests):
    entries = [end.handoff.entry for request in requests for end in request.ends]
    wait_until(lambda: all(entry.ticket for entry in entries), "the requests to match", 20, 0.0005)


def stall_after_one_layer(cluster, prefill, rank=0):
    stall = Stall(prefill.ranks[rank].plugin.sender)
    cluster.callback(stall.resume.set)
    return stall


def test_a_failure_stands_when_the_bytes_come_after_it(cluster, pair):
    sending, receiving = send_both(pair)
    stall = stall_after_one_layer(cluster, pair[0])
    receiving.receive([4, 5, 6])
    sending.begin().send([1, 2, 3])
    assert stall.reached.wait(20)
    receiving.abort()
    assert "cancelled" in receiving.failure()

    # SGLang has freed the pages, and another request has them when the sender wakes.
    for layer in pair[1].ranks[0].kv:
        layer.fill_(-1)
    stall.resume.set()
    assert "cancelled" in sending.failure()
    assert (pair[1].pages([4, 5, 6]) == -1).all()
    assert not pair[1].ranks[0].aux.output_ids.any()
    assert (sending.poll(), receiving.poll()) == (KVPoll.Failed, KVPoll.Failed)


def test_a_failure_stands_when_it_comes_after_the_bytes(pair):
    sending, receiving = send_both(pair)
    receiving.receive([4, 5, 6])
    sending.begin().send([1, 2, 3])
    for request in (receiving, sending):
        request.wait(KVPoll.Success).abort()  # Before SGLang has acted on the success.
        assert "borted" in request.failure()
        assert request.poll() == KVPoll.Failed


def test_prefill_keeps_its_pages_until_nothing_reads_them(cluster, pair):
    sending, receiving = send_both(pair)
    stall = stall_after_one_layer(cluster, pair[0])
    receiving.receive([4, 5, 6])
    sending.begin().send([1, 2, 3])
    assert stall.reached.wait(20)
    sending.abort()
    assert sending.poll() == KVPoll.Transferring
    with ThreadPoolExecutor(1) as pool:
        cleared = pool.submit(sending.clear)
        with pytest.raises(TimeoutError):
            cleared.result(0.05)
        stall.resume.set()
        cleared.result(20)
    assert "kvferry no_offer" in receiving.failure()


def test_one_rank_fails_and_the_other_succeeds_later(cluster):
    prefill, decode = cluster.pair(tp=2)
    sending, receiving = send_both((prefill, decode))
    stall = stall_after_one_layer(cluster, prefill, rank=1)
    receiving.receive([4, 5, 6])
    sending.begin().send([1, 2, 3])
    assert stall.reached.wait(20)
    receiving.ends[0].handoff.fail(FAULT)
    stall.resume.set()
    wait_until(lambda: receiving.ends[1].poll() == KVPoll.Success, "the second rank")
    assert receiving.failure() == (
        "kvferry interrupted: a fault / kvferry other: another rank's transfer failed"
    )
    assert [end.poll() for end in receiving.ends] == [KVPoll.Failed] * 2
    assert decode.ranks[0].count("kvferry_pulls_total", outcome="ok") == 0
    sending.clear()


def test_failures_and_successes_from_racing_threads(pair):
    rng, outcomes = random.Random(0), set()
    with ThreadPoolExecutor(2) as pool:
        for token in range(150):
            sending, receiving = send_both(pair, room=0)
            receiving.receive([4, 5, 6])
            sending.begin()
            victim, barrier = rng.choice([sending, receiving]), threading.Barrier(2)

            def fail(victim=victim, barrier=barrier, delay_s=rng.random() ** 3 / 100):  # noqa: B008
                barrier.wait()
                threading.Event().wait(delay_s)
                victim.ends[0].handoff.fail(FAULT)

            failing, polls = pool.submit(fail), []
            barrier.wait()
            sending.send([1, 2, 3], token=token)
            while not failing.done() or KVPoll.Failed not in polls:
                polls.append(victim.poll())
            assert set(polls[polls.index(KVPoll.Failed) :]) == {victim.poll()} == {KVPoll.Failed}
            victim.failure()
            other = receiving if victim is sending else sending
            wait_until(lambda o=other: o.poll() in (KVPoll.Failed, KVPoll.Success), "it", 20, 0)
            outcomes.add(other.poll())
            if other is receiving and other.poll() == KVPoll.Success:
                assert receiving.token() == token
                assert torch.equal(pair[1].pages([4, 5, 6]), pair[0].pages([1, 2, 3]))
            other.clear()
    assert outcomes == {KVPoll.Failed, KVPoll.Success}, "the threads never raced"


@pytest.mark.parametrize("room", [5, 0, -1, 2**63])
def test_the_receiver_before_the_sender_on_a_new_and_a_reused_room(cluster, pair, room):
    for token in (7, 8):
        receiving = pair[1].request(room)
        wait_until(lambda: len(cluster.server.rooms), "the receiver to be in the server")
        assert receiving.poll() == KVPoll.Bootstrapping  # The room's last use lets nothing in.
        sending = pair[0].request(room)
        receiving.wait(KVPoll.WaitingForInput)
        assert sending.poll() == KVPoll.Bootstrapping  # Nor do the pages that it named.
        finish(sending, receiving, sources=(token, 2, 3), token=token)
        cluster.assert_idle()


def _late_failure(sending, receiving):
    for request in (sending, receiving):
        request.abort()
        handoff = request.ends[0].handoff
        handoff.entry._server.connection.send(Left(handoff.id, Refusal.of(FAULT)))
    receiving.ranks[0].plugin.canceller.cancel(receiving.ends[0].handoff.entry.ticket)


def _late_completion(sending, receiving):
    receiving.ends[0].send_metadata([20, 21, 22], 0, None, 0)
    for request, message in ((receiving, lambda id: Ready(id, 4)), (sending, Started)):
        handoff = request.ends[0].handoff
        handoff.entry._server.connection.send(message(handoff.id))
    sending.send([11, 12], token=1)


def _late_chunk(sending, _receiving):
    sending.send([11], token=1)


def _late_clear(sending, receiving):
    sending.clear()
    receiving.clear()


@pytest.mark.parametrize("late", [_late_failure, _late_completion, _late_chunk, _late_clear])
@pytest.mark.parametrize("last_use", ["succeeded", "failed"])
def test_what_comes_late_from_a_rooms_last_use_changes_nothing(cluster, last_use, late):
    pair = prefill, decode = cluster.pair()
    old = send_both(pair)
    if last_use == "succeeded":
        finish(*old, targets=(7, 8, 9))
    else:
        old[1].receive([7, 8, 9])
        old[0].begin().send([1])
        old[1].abort()
        old[1].failure(), old[0].failure()

    sending = prefill.request()
    late(*old)
    receiving = decode.request()
    late(*old)
    receiving.receive([4, 5, 6], row=1)
    late(*old)
    sending.begin(row=1).send([31])
    late(*old)
    assert receiving.poll() not in (KVPoll.Success, KVPoll.Failed)
    sending.send([32, 33], token=9)
    assert receiving.token() == 9
    sending.wait(KVPoll.Success).clear()
    assert torch.equal(decode.pages([4, 5, 6]), prefill.pages([31, 32, 33]))
    assert not decode.pages([20, 21, 22]).any()


@pytest.mark.parametrize("who", [0, 1], ids=["prefill", "decode"])
def test_an_abort_before_any_metadata_ends_both_requests_at_once(cluster, who):
    pair = cluster.pair(tp=2)
    requests = send_both(pair)
    wait_for_match(*requests)
    requests[who].abort()
    assert "kvferry cancelled: the request was aborted" in requests[1 - who].failure()
    requests[who].failure()
    cluster.assert_idle()
    finish(*send_both(pair))


@pytest.mark.parametrize("who", [0, 1], ids=["prefill", "decode"])
def test_an_abort_before_the_other_request_has_come_leaves_the_room_usable(cluster, who):
    pair = cluster.pair()
    for token in range(50):  # Its messages race with those of the room's next use.
        alone = pair[who].request()
        alone.abort()
        alone.failure()
        receiving, sending = pair[1].request(), pair[0].request()
        receiving.receive([4, 5, 6])
        sending.begin().send([1, 2, 3], token=token)
        assert receiving.token() == token
        sending.wait(KVPoll.Success).clear()


def test_three_samples_and_another_prompt_share_a_room(cluster):
    prefill, decode = cluster.pair()
    prompts = [PROMPT, PROMPT, PROMPT[::-1], PROMPT]
    sendings = [prefill.request(0, prompt) for prompt in prompts]
    receivings = [decode.request(0, prompt) for prompt in reversed(prompts)]
    for at, request in enumerate(receivings):
        request.receive(range(3 * at, 3 * at + 3), row=at)
    for at, request in enumerate(sendings):
        request.begin(row=at).send(range(3 * at, 3 * at + 3), token=at)
    partners = [request.token() for request in receivings]
    assert sorted(partners) == [0, 1, 2, 3]  # Each sample has a first token of its own.
    for at, partner in enumerate(partners):
        assert receivings[at].prompt == sendings[partner].prompt
        sendings[partner].wait(KVPoll.Success).clear()
        pages = [list(range(3 * one, 3 * one + 3)) for one in (at, partner)]
        assert torch.equal(decode.pages(pages[0]), prefill.pages(pages[1]))


@pytest.mark.parametrize("sizes", [(3, 2), (1, 2), (2, 1)], ids=str)
def test_different_data_parallel_sizes(cluster, sizes):
    prefills = [cluster.engine("prefill", dp_rank=rank) for rank in range(sizes[0])]
    decodes = [cluster.engine("decode", dp_rank=rank) for rank in range(sizes[1])]
    for room in range(3):  # The room says nothing of the ranks.
        for pair in ((prefill, decode) for prefill in prefills for decode in decodes):
            finish(*send_both(pair, room=room))


def test_a_prefill_engine_restarts_on_the_same_port():
    with Cluster() as cluster:
        decode = cluster.engine("decode")
        with Cluster() as first:
            for rank in decode.ranks:
                rank.queue.bootstrap_port = port = first.server.port
            prefill = first.engine("prefill")
            finish(prefill.request(), decode.request())
            sending, reading = prefill.request(), decode.request().receive([4, 5, 6])
            sending.begin().send([1])
            waiting = decode.request()
            wait_until(lambda: len(first.server.rooms), "a request to wait in the server")
        assert "kvferry interrupted" in waiting.failure()
        assert "kvferry " in reading.failure()
        assert "kvferry unreachable" in decode.request().failure()
        with Cluster(port) as second:
            finish(second.engine("prefill", seed=1).request(), decode.request())
        cluster.assert_idle()


def test_pulls_that_wait_for_their_prefill_keep_no_connection_from_the_last_one(cluster):
    pair = cluster.pair()
    requests = [send_both(pair, room=room, prompt=[1]) for room in range(100)]
    for at, (_, receiving) in enumerate(requests):
        receiving.receive([at], row=at)
    for at, (sending, receiving) in reversed(list(enumerate(requests))):
        sending.begin(row=at).send([at], token=at)
        assert receiving.token() == at
        sending.wait(KVPoll.Success).clear()


def _use_rooms(pair, rooms):
    """A tenth of them end in each of three aborts, and the others in a handoff."""
    for first in range(rooms.start, rooms.stop, 100):
        requests = [send_both(pair, room=room, prompt=[1]) for room in range(first, first + 100)]
        for at, (sending, receiving) in enumerate(requests):
            wait_for_match(sending, receiving)
            if at % 10 < 2:
                (sending, receiving)[at % 10].abort()
            else:
                receiving.receive([at], row=at)
        for at, (sending, receiving) in enumerate(requests):
            if at % 10 == 2:
                sending.begin(row=at).ends[0].handoff.on_scheduled()
                receiving.abort()
            elif at % 10 > 2:
                sending.begin(row=at).send([at], token=at)
        for at, (sending, receiving) in enumerate(requests):
            if at % 10 > 2:
                assert receiving.token() == at
                sending.wait(KVPoll.Success).clear()
            else:
                receiving.failure(), sending.failure()


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("count", [1000, pytest.param(100_000, marks=pytest.mark.long)])
def test_many_rooms_leave_nothing_behind(cluster, count, monkeypatch):
    def footprint():
        cluster.assert_idle()
        wait_until(lambda: threading.active_count() == threads, "idle connections to close")
        gc.collect()
        return sys.getallocatedblocks(), psutil.Process().num_fds()

    monkeypatch.setattr(peer_workers, "IDLE_S", 0.3)
    pair = cluster.pair()
    threads = threading.active_count() + 2 * 4  # Each rank has a bootstrap connection.
    _use_rooms(pair, range(300))
    blocks, files = footprint()
    _use_rooms(pair, range(300, 300 + count))
    assert pair[1].ranks[0].count("kvferry_pulls_total", outcome="ok") == (300 + count) * 7 // 10
    blocks_after, files_after = footprint()
    assert blocks_after - blocks < 700  # Less than one object for each room, even of the fewest.
    assert files_after == files
