"""Spoiled streams, stalls, aborts and dead peers: never a wrong success, never a late write."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import socket
import struct
import threading
from pathlib import Path

import psutil
import pytest

import kvferry
from kvferry.protocol.messages import Cancel
from kvferry.transfer import peer_workers
from tests.support.waiting import wait_until
from tests.transfer.ends import (
    BINDING,
    BLOCK_BYTES,
    SECRET,
    WAIT_S,
    Ends,
    Proxy,
    cache,
    failure,
    wait_for_idle_connections,
)

SIZE_BYTES = 4 * 2 * BLOCK_BYTES


def flip_a_bit(stream):
    stream[SIZE_BYTES // 2] ^= 4
    return stream


def swap_two_pieces(stream):
    return stream[BLOCK_BYTES : 2 * BLOCK_BYTES] + stream[:BLOCK_BYTES] + stream[2 * BLOCK_BYTES :]


def seal_before_the_last_bytes(stream):
    return stream[: SIZE_BYTES - 100] + stream[SIZE_BYTES:] + stream[SIZE_BYTES - 100 : SIZE_BYTES]


def drop_the_seal(stream):
    return stream[:SIZE_BYTES]


@pytest.mark.parametrize(
    ("spoil", "code"),
    [
        (flip_a_bit, "checksum"),
        (swap_two_pieces, "checksum"),
        (seal_before_the_last_bytes, "protocol"),
        (drop_the_seal, "interrupted"),
    ],
)
def test_a_corrupted_stream_fails_and_frees_the_offer(tcp, spoil, code):
    sender = tcp.sender()
    offer = sender.offer([7, 3], binding=BINDING)
    proxy = tcp.enter_context(Proxy(sender, SIZE_BYTES, spoil))
    failure(tcp.receiver().pull(proxy.ticket(offer), [0, 1], binding=BINDING), code)
    assert offer.released.result(WAIT_S) == "declined"


def test_a_whole_stream_of_another_handoff_does_not_pass(tcp):
    sender, receiver, seen = tcp.sender(), tcp.receiver(), []
    proxy = tcp.enter_context(Proxy(sender, SIZE_BYTES, lambda s: seen.append(s) or seen[0]))
    first, second = (proxy.ticket(sender.offer([7, 3], binding=BINDING)) for _ in range(2))
    receiver.pull(first, [0, 1], binding=BINDING).result(WAIT_S)
    failure(receiver.pull(second, [0, 1], binding=BINDING), "checksum")


def test_a_bit_flipped_in_the_ring_is_caught():
    with Ends("shm") as ends:
        sender, receiver = ends.sender(), ends.receiver()
        receive = receiver._memory.receive

        def spoil_and_receive(wire, *rest):
            wait_until(lambda: any(wire._ring[4096 + SIZE_BYTES :]), "the seal to be in the ring")
            wire._ring[5000] ^= 1
            return receive(wire, *rest)

        receiver._memory.receive = spoil_and_receive
        ticket = sender.offer([7, 3], binding=BINDING).ticket
        failure(receiver.pull(ticket, [0, 1], binding=BINDING), "checksum")


def test_one_dropped_connection_costs_no_pull(tcp):
    sender, cuts = tcp.sender(), [100]
    proxy = tcp.enter_context(Proxy(sender, SIZE_BYTES, lambda s: s[: cuts.pop()] if cuts else s))
    ticket = proxy.ticket(sender.offer([7, 3], binding=BINDING))
    tcp.receiver().pull(ticket, [0, 1], binding=BINDING).result(WAIT_S)
    tcp.assert_moved([7, 3], [0, 1])
    assert not cuts


@pytest.mark.parametrize("code", ["cancelled", "timeout"])
def test_stalled_bytes_never_reach_blocks_that_have_a_new_owner(ends, code):
    sender, receiver = ends.sender(), ends.receiver()
    stall, stalled = ends.stall(sender), sender.offer([7, 3], binding=BINDING)
    timeout_s = 0.5 if code == "timeout" else 60
    pull = receiver.pull(stalled.ticket, [0, 1], binding=BINDING, timeout_s=timeout_s)
    assert stall.reached.wait(WAIT_S)
    if code == "cancelled":
        pull.cancel()
    failure(pull, code)
    other = sender.offer([9, 8], binding=b"other")
    receiver.pull(other.ticket, [0, 1], binding=b"other").result(WAIT_S)
    stall.resume.set()
    assert stalled.released.result(WAIT_S) == "declined"
    ends.assert_moved([9, 8], [0, 1])


def test_an_offer_withdrawn_during_the_read_is_held_until_quiet_and_the_pull_fails(ends):
    sender = ends.sender()
    stall, offer = ends.stall(sender), sender.offer([7, 3], binding=BINDING)
    pull = ends.receiver().pull(offer.ticket, [0, 1], binding=BINDING)
    assert stall.reached.wait(WAIT_S)
    offer.withdraw()
    failure(pull, "no_offer")
    assert not offer.released.done(), "the sender's thread is still inside its read"
    stall.resume.set()
    assert offer.released.result(WAIT_S) == "withdrawn"


def test_an_expired_ticket_does_not_read_blocks_that_were_used_again(ends):
    sender = ends.sender(lease_s=0.05)
    expired = sender.offer([7], binding=BINDING)
    assert expired.released.result(WAIT_S) == "expired"
    sender.open(binding=BINDING).fill([7], last=False)
    failure(ends.receiver().pull(expired.ticket, [0], binding=BINDING), "no_offer")
    ends.assert_moved([], [])


def test_closing_ends_every_offer_and_pull(ends):
    sender, receiver = ends.sender(), ends.receiver()
    offers = [sender.open(binding=BINDING) for _ in range(9)]
    pulls = [receiver.pull(o.ticket, [i], binding=BINDING) for i, o in enumerate(offers[:8])]
    receiver.close()
    assert all(pull.exception(0).code == "cancelled" for pull in pulls)
    sender.close()
    assert all(offer.released.done() for offer in offers)


def serve_and_stall(pipe, port):
    with Ends("tcp") as ends:
        sender = ends.sender(port=port)
        stall = ends.stall(sender)
        pipe.send((sender.offer([7, 3], binding=BINDING).ticket, sender.endpoint.port))
        pipe.send(stall.reached.wait(WAIT_S))
        pipe.recv()


def pull_and_freeze(ticket, transport):
    receiver = kvferry.Receiver(large_cache(), secret=SECRET, transport=transport)
    receiver._memory.receive = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
    receiver.pull(ticket, range(16), binding=BINDING).result(WAIT_S)


def large_cache():
    return cache(shape=(1 << 20,), dtype="uint8")  # more than a ring or a socket holds


@contextlib.contextmanager
def child(target, *args):
    process = multiprocessing.get_context("spawn").Process(target=target, args=args)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def test_a_sender_killed_during_the_read_and_its_successor_on_the_same_port(ends):
    receiver, (ours, theirs) = ends.receiver(), multiprocessing.Pipe()
    with child(serve_and_stall, theirs, 0):
        ticket, port = ours.recv()
        pull = receiver.pull(ticket, [0, 1], binding=BINDING)
        assert ours.recv()
    failure(pull, "unreachable")
    fresh = ends.sender(port=port).offer([1, 2], binding=BINDING).ticket
    failure(receiver.pull(ticket, [0, 1], binding=BINDING), "restarted")
    receiver.pull(fresh, [0, 1], binding=BINDING).result(WAIT_S)
    ends.assert_moved([1, 2], [0, 1])


def test_a_frozen_sender_holds_up_only_its_own_pulls(ends):
    receiver, (ours, theirs) = ends.receiver(), multiprocessing.Pipe()
    with child(serve_and_stall, theirs, 0) as process:
        ticket, _ = ours.recv()
        os.kill(process.pid, signal.SIGSTOP)
        stuck = [receiver.pull(ticket, [b], binding=BINDING, timeout_s=1) for b in range(8, 16)]
        healthy = ends.sender().offer([1], binding=BINDING).ticket
        receiver.pull(healthy, [0], binding=BINDING).result(WAIT_S)
        for pull in stuck:
            failure(pull, "timeout")


def test_a_frozen_reader_costs_the_sender_only_a_lease(ends):
    offer = ends.sender(large_cache(), lease_s=0.5).open(binding=BINDING)
    with child(pull_and_freeze, offer.ticket, ends.transport):
        wait_until(lambda: offer._sender._table._reads, "the reader")
        offer.fill(range(16))
        assert offer.released.result(WAIT_S) == "expired"


def drop_incoming_packets(sock):
    attach_filter, return_nothing = 26, ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
    program = struct.pack("HP", 1, ctypes.addressof(return_nothing))
    sock.setsockopt(socket.SOL_SOCKET, attach_filter, program)


def test_a_pull_does_not_wait_behind_a_notice_that_a_partition_took(tcp):
    sender, receiver = tcp.sender(), tcp.receiver()
    first = sender.offer([1], binding=BINDING)
    receiver.pull(first.ticket, [1], binding=BINDING).result(WAIT_S)
    wait_for_idle_connections(receiver)
    (peer,) = receiver._workers._peers.values()
    kept = peer.idle[0].connection.channel
    drop_incoming_packets(kept.socket)
    kept.send(Cancel(kvferry.new_id()))
    wait_until(kept.is_backing_off, "retransmissions")
    second = sender.offer([2], binding=BINDING)
    receiver.pull(second.ticket, [2], binding=BINDING).result(WAIT_S)
    tcp.assert_moved([1, 2], [1, 2])


def held_by_this_process():
    threads = [t for t in threading.enumerate() if t.name.startswith("kvferry")]
    rings = Path("/proc/self/maps").read_text().count("/dev/shm/kvferry-")
    return len(threads), psutil.Process().num_fds(), rings


@pytest.mark.parametrize(
    "count", [500, pytest.param(100_000, marks=[pytest.mark.long, pytest.mark.timeout(1200)])]
)
def test_handoffs_leave_nothing_behind_and_an_idle_peer_is_forgotten(ends, monkeypatch, count):
    monkeypatch.setattr(peer_workers, "IDLE_S", 0.2)
    sender, receiver = ends.sender(), ends.receiver()
    before = held_by_this_process()
    for index in range(count):
        offer = sender.offer([index % 16], binding=BINDING)
        pull = receiver.pull(offer.ticket, [0], binding=BINDING)
        if index % 7 == 0:
            pull.cancel()
        assert pull.exception(WAIT_S) is None or index % 7 == 0

    def nothing_more_is_held():
        return all(now <= was for now, was in zip(held_by_this_process(), before, strict=True))

    wait_until(nothing_more_is_held, "the connections to close")
    assert not (len(sender._table) or len(receiver._table) or receiver._parts)
    assert not (receiver._workers._peers or receiver._notices._peers)
