"""Notices for many senders, of which some are dead or frozen."""

import contextlib
import json
import select
import socket
import subprocess
import sys
import threading

import psutil
import pytest
from msgspec.structs import replace

import kvferry
from kvferry.protocol.messages import Cancel
from kvferry.protocol.tickets import Endpoint, Ticket
from kvferry.transfer import channel, notices, peer_workers
from kvferry.transfer.secret import load_secret
from tests.support.waiting import wait_until
from tests.transfer import many_senders
from tests.transfer.ends import BINDING, SECRET, WAIT_S, cache

RANKS = 8
LOOP_FILES = 3  # an event loop's own


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def sender(stack):
    return stack.enter_context(kvferry.Sender(cache(), secret=SECRET))


@pytest.fixture
def notifier(stack, monkeypatch):
    monkeypatch.setattr(notices, "_CLOSING_S", 0.1)
    return stack.enter_context(contextlib.closing(notices.NoticeSender(load_secret(SECRET))))


def frozen(stack):
    """The kernel accepts its connections, and nothing answers."""
    server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    return server, Endpoint(*server.getsockname(), kvferry.new_id())


def cancel_one(notifier, sender, **changes):
    offer = sender.offer([0], binding=BINDING, handoff=(handoff := kvferry.new_id()))
    assert notifier.submit(replace(sender.endpoint, **changes), Cancel(handoff))
    assert offer.released.result(WAIT_S) == "cancelled"


def held():
    return threading.active_count(), psutil.Process().num_fds()


@pytest.mark.parametrize("engines", [100, pytest.param(1000, marks=pytest.mark.long)])
def test_threads_and_files_do_not_grow_with_the_fleet(stack, engines):
    command = [sys.executable, many_senders.__file__, SECRET, str(engines * RANKS)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    fleet = stack.enter_context(subprocess.Popen(command, **pipes))
    stack.callback(fleet.kill)
    (watchdog := threading.Timer(3 * WAIT_S, fleet.kill)).start()
    stack.callback(watchdog.cancel)
    ranks = [Endpoint(*one) for one in json.loads(fleet.stdout.readline())]
    (threads, files), signer, missing = held(), load_secret(SECRET).signer, set()
    with kvferry.Canceller(SECRET) as canceller:
        for at in 2 * list(range(0, len(ranks), RANKS)):
            ticket = Ticket(kvferry.new_id(), tuple(ranks[at : at + RANKS]), 30)
            canceller.cancel(signer.sign(ticket))
            missing |= {f"{rank.epoch} {ticket.handoff}\n" for rank in ticket.senders}
        while missing:
            missing.remove(fleet.stdout.readline())
            if len(missing) % 50 == 0:
                assert held()[0] <= threads + 1
                assert held()[1] <= files + LOOP_FILES + notices.MAX_DIALS + notices.MAX_KEPT
    assert all(now <= before for now, before in zip(held(), (threads, files), strict=True))


def test_dead_and_frozen_senders_delay_no_other(stack, notifier, sender, monkeypatch):
    monkeypatch.setattr(channel, "HANDSHAKE_S", 10 * WAIT_S)
    others = [frozen(stack) for _ in range(8 * RANKS)]
    for server, _ in others[::2]:
        server.close()
    for _, endpoint in others:
        assert notifier.submit(endpoint, Cancel(kvferry.new_id()))
    cancel_one(notifier, sender)


def test_senders_that_did_not_answer_leave_their_place_to_others(
    stack, notifier, sender, monkeypatch
):
    monkeypatch.setattr(notices, "MAX_DIALS", 1)
    monkeypatch.setattr(channel, "HANDSHAKE_S", 0.05)
    server, endpoint = frozen(stack)
    notifier.submit(endpoint, Cancel(kvferry.new_id()))
    with server.accept()[0] as first:
        assert first.recv(1) == b""
    monkeypatch.setattr(channel, "HANDSHAKE_S", 10 * WAIT_S)
    notifier.submit(endpoint, Cancel(kvferry.new_id()))
    assert select.select([server], [], [], WAIT_S)[0]
    cancel_one(notifier, sender)


def test_a_frozen_sender_s_backlog_is_bounded_and_does_not_hold_up_closing(
    stack, notifier, monkeypatch
):
    monkeypatch.setattr(peer_workers, "MAX_BACKLOG", 4)
    monkeypatch.setattr(channel, "HANDSHAKE_S", 10 * WAIT_S)
    (server, endpoint), notice = frozen(stack), Cancel(kvferry.new_id())
    assert notifier.submit(endpoint, notice)
    with server.accept()[0] as dialled:
        assert [notifier.submit(endpoint, notice) for _ in range(5)] == [True] * 4 + [False]
        notifier.close()
        dialled.settimeout(WAIT_S)
        assert dialled.recv(1) == b""
    assert not notifier.submit(endpoint, notice)


def test_a_connection_is_kept_and_replaced_once_it_has_broken(notifier, sender):
    cancel_one(notifier, sender)
    (first,) = sender._listener._threads
    cancel_one(notifier, sender)
    assert list(sender._listener._threads) == [first]
    first.interrupt()
    wait_until(lambda: not sender._listener._threads, "the connection to end")
    cancel_one(notifier, sender)


def test_a_sender_may_have_a_host_name(notifier, sender):
    cancel_one(notifier, sender, host="localhost")


def test_an_idle_thread_exits_and_the_next_notice_starts_another(notifier, sender, monkeypatch):
    monkeypatch.setattr(peer_workers, "IDLE_S", 0.01)
    before = set(threading.enumerate())
    for _ in range(2):
        cancel_one(notifier, sender)
        wait_until(lambda: set(threading.enumerate()) <= before, "the thread to exit")


def test_closing_delivers_what_is_left(sender):
    offer = sender.offer([0], binding=BINDING)
    with kvferry.Canceller(SECRET) as canceller:
        canceller.cancel(offer.ticket)
    assert offer.released.result(WAIT_S) == "cancelled"
