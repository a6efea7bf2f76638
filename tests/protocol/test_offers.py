"""Orderings of the sender's table that matter, one by one. The simulator covers the rest."""

import pytest

from kvferry.errors import TransferError
from kvferry.protocol.messages import Cancel, Read, Release, Renew, Segment
from kvferry.protocol.offers import Free, InterruptServe, OfferTable, Serve

HANDOFF, BINDING = "a" * 32, b"binding"
READ = Read(HANDOFF, BINDING, (0,), (2,), None, 5000, False)
EARLY = Read(HANDOFF, BINDING, (0,), (2,), None, 5000, True)


def table_with(*offers):
    table = OfferTable(lease_s=10, max_hold_s=25, max_offers=3)
    for offer in offers:
        table.open(offer, HANDOFF, BINDING, 1, 0)
        table.fill(offer, [[7, 3]], None, True, 0)
    return table


def release(table, reader):
    table.on_notice(Release(HANDOFF, BINDING, reader, True), 1)
    return table.take_actions()


def test_a_repeated_release_drops_one_claim_and_a_late_one_none():
    table = table_with("first", "second")
    assert release(table, "a") == [Free("second", "pulled")]
    assert release(table, "a") == []
    assert release(table, "b") == [Free("first", "pulled")]
    assert release(table, "b") == [] and len(table) == 0


def test_a_release_that_overtakes_the_end_of_its_read_frees_only_then():
    table = table_with("offer")
    table.on_read("read", READ, 1)
    assert table.take_actions() == [Serve("read", "offer", Segment((2,), True), [[7, 3]], (0,))]
    assert release(table, "a") == []
    table.on_sent("read", True, 1)
    assert table.take_actions() == [Free("offer", "pulled")]


def test_a_read_outlasts_the_lease_but_not_the_max_hold():
    table = table_with("offer")
    table.on_read("read", READ, 9)
    table.take_actions()
    table.on_tick(24)
    assert table.take_actions() == [] and table.wake_at_s == 25
    table.on_tick(25)
    assert table.take_actions() == [InterruptServe("read")]
    table.on_sent("read", False, 26)
    assert table.take_actions() == [Free("offer", "expired")]


def test_renewals_end_at_the_max_hold():
    table = table_with("offer")
    for now_s in (8, 16, 24):
        table.on_notice(Renew(HANDOFF, BINDING), now_s)
        table.on_tick(now_s)
    assert table.take_actions() == []
    table.on_tick(25)
    assert table.take_actions() == [Free("offer", "expired")]


@pytest.mark.parametrize("code", ["timeout", "no_offer"])
def test_an_early_read_ends_at_its_deadline_or_by_a_cancel(code):
    table = table_with()
    table.on_read("read", EARLY, 0)
    assert table.take_actions() == []
    if code == "timeout":
        table.on_tick(table.wake_at_s)
    else:
        table.on_notice(Cancel(HANDOFF), 1)
    (refusal,) = table.take_actions()
    assert refusal.error.code == code and len(table) == 0


def test_the_table_is_bounded():
    with pytest.raises(TransferError, match="busy: 3 offers"):
        table_with(1, 2, 3, 4)


def test_an_owners_offers_end_with_its_last_connection_and_so_do_its_late_ones():
    table, owner = table_with("nobody's"), "b" * 32
    table.open("early", "c" * 32, BINDING, 1, 0, owner)
    table.on_owner_connected(owner)
    table.on_owner_connected(owner)
    table.on_owner_disconnected(owner)
    assert table.take_actions() == []
    table.on_owner_disconnected(owner)
    table.open("late", "d" * 32, BINDING, 1, 0, owner)
    assert table.take_actions() == [Free("early", "cancelled"), Free("late", "cancelled")]
    table.on_owner_connected(owner)  # It had only lost its connection.
    table.open("again", "e" * 32, BINDING, 1, 0, owner)
    assert table.take_actions() == []
