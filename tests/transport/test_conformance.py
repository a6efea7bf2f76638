"""What every transport must do, between real processes and with the real libraries."""

import pytest

import kvferry
from tests.support.waiting import wait_until
from tests.transport.end import BLOCKS, HALF, OTHER_HALF

pytestmark = pytest.mark.slow

SHUFFLED = [(7 * block + 3) % BLOCKS for block in HALF]


def hand_over(way, sender, receiver, sources, targets):
    receiver.pull(ticket := sender.offer(sources), targets)
    assert receiver.outcome(ticket) == (way.name, True)
    assert receiver.has(sources, targets)
    assert sender.released(ticket) == "pulled"


def begin_and_hold(sender, receiver):
    receiver.hold_next_read()
    receiver.pull(ticket := sender.offer(HALF), HALF)
    receiver.wait_held()
    return ticket


def ending_without_reader(way, sender, ticket):
    try:
        return sender.released(ticket)
    except (EOFError, ConnectionError):
        if way.may_abort_sender:
            pytest.xfail("UCX aborted the sender: see docs/transports.md")
        raise


def test_the_right_bytes_arrive_and_no_others_are_written(way, start):
    receiver, sender = start(), start()
    receiver.mark(OTHER_HALF)
    hand_over(way, sender, receiver, SHUFFLED, HALF)
    assert receiver.is_marked(OTHER_HALF)
    hand_over(way, sender, receiver, [5], [9])
    hand_over(way, sender, receiver, list(range(BLOCKS)), list(range(BLOCKS)))


def test_two_peers_pull_from_each_other_at_once(way, start):
    one, other = start(), start()
    pulls = [
        (receiver, sender.offer([block, block + 1]), block)
        for block in HALF
        for receiver, sender in ((one, other), (other, one))
    ]
    for receiver, ticket, block in pulls:
        receiver.pull(ticket, [block + 1, block])
    for receiver, ticket, block in pulls:
        assert receiver.outcome(ticket) == (way.name, True)
        assert receiver.has([block, block + 1], [block + 1, block])
    assert one.groups() == other.groups() == (2 if way.name == "collective" else 0)


def test_one_flipped_bit_is_caught(way, start):
    receiver, sender = start(), start()
    sender.spoil_next_send(HALF[-1])
    if way.reads_senders_cache:
        ticket = begin_and_hold(sender, receiver)
        sender.wait_spoiled()
        receiver.resume()
    else:  # No hold: the spoiled stripe could fail the pull before another had reached it.
        receiver.pull(ticket := sender.offer(HALF), HALF)
    assert receiver.outcome(ticket) == ("checksum", True)
    assert sender.released(ticket) == "declined"
    hand_over(way, sender, receiver, OTHER_HALF, HALF)


def test_a_sender_is_killed_during_the_read(way, start):
    receiver, sender, other = start(), start(), start()
    hand_over(way, other, receiver, [1], [1])
    ticket = begin_and_hold(sender, receiver)
    sender.kill()
    receiver.resume()
    assert receiver.outcome(ticket)[0] in ("unreachable", "interrupted")
    receiver.wait_quiet(ticket)
    hand_over(way, other, receiver, OTHER_HALF, HALF)
    wait_until(lambda: receiver.groups() == (way.name == "collective"), "its group to go")


def test_a_receiver_is_killed_during_the_read(way, start):
    receiver, sender = start(), start(lease_s=1)
    ticket = begin_and_hold(sender, receiver)
    receiver.kill()
    assert ending_without_reader(way, sender, ticket) == "expired"
    wait_until(lambda: not sender.groups(), "its group to go")


@pytest.mark.parametrize("how", ["timeout", "cancelled"])
def test_a_frozen_sender_that_wakes_writes_no_released_block(way, start, how):
    receiver, sender, other = start(), start(), start()
    ticket = begin_and_hold(sender, receiver)
    sender.freeze()
    receiver.resume(give_up=how)
    code, is_quiet = receiver.outcome(ticket)
    assert code == how
    assert way.lingers in (None, not is_quiet)
    hand_over(way, other, receiver, HALF, OTHER_HALF)
    if not is_quiet:
        assert not receiver.is_done(ticket)
        with pytest.raises(kvferry.UsageError, match="target of a pull that is not done"):
            receiver.pull(other.offer([0]), [HALF[-1]])
        sender.wake()
        receiver.wait_quiet(ticket)
    receiver.mark(HALF)
    sender.wake()
    assert sender.released(ticket) == "declined"
    hand_over(way, sender, receiver, OTHER_HALF, OTHER_HALF)  # Late bytes would come before these.
    assert receiver.is_marked(HALF)


def test_closing_stops_the_reads_from_a_frozen_sender(way, start):
    receiver, sender = start(), start(lease_s=1)
    ticket = begin_and_hold(sender, receiver)
    sender.freeze()
    receiver.resume(give_up="timeout")
    assert receiver.outcome(ticket)[0] == "timeout"
    receiver.close()
    assert receiver.is_done(ticket)
    receiver.mark(HALF)
    sender.wake()
    try:
        assert ending_without_reader(way, sender, ticket) in ("declined", "expired")
    finally:
        assert receiver.is_marked(HALF)


@pytest.mark.parametrize("ending", ["expired", "withdrawn"])
def test_an_offer_that_ends_during_the_read_gives_no_success(way, start, ending):
    """The bytes stay as they were, so only the sender's missing word can fail the pull."""
    receiver = start()
    sender = start(lease_s=1, max_hold_s=1) if ending == "expired" else start()
    ticket = begin_and_hold(sender, receiver)
    if ending == "withdrawn":
        sender.withdraw(ticket)
    assert sender.released(ticket) == ending
    receiver.resume()
    assert receiver.outcome(ticket)[0] in ("no_offer", "interrupted")
    receiver.wait_quiet(ticket)
    hand_over(way, sender, receiver, [3], [HALF[0]])


def test_a_spilled_offer_arrives_and_says_how(way, start):
    receiver, sender = start(), start(spill_bytes=1 << 26, spill_after_s=0.01)
    ticket = sender.offer(SHUFFLED)
    assert sender.released(ticket) == "spilled"
    receiver.pull(ticket, HALF)
    assert receiver.outcome(ticket) == ("shm" if way.name == "shm" else "tcp", True)
    assert receiver.has(SHUFFLED, HALF)


@pytest.mark.long
def test_peers_that_come_and_go_leave_nothing_behind(way, start):
    receiver, counts = start(words=64), []
    receiver.forget_idle_peers_after(0.05)
    for _ in range(30):
        hand_over(way, sender := start(words=64), receiver, HALF, HALF)
        sender.kill()
        counts.append(receiver.held())
    threads, files = counts[0]
    most = threads, files + way.lost_sockets * (len(counts) - 1)
    wait_until(lambda: all(map(int.__le__, receiver.held(), most)), "threads and files to go")
    if receiver.held()[1] > files:
        pytest.xfail("Mooncake keeps its sockets to dead senders: see docs/transports.md")
