"""A fleet under load keeps moving, and the checkers notice when a safeguard is taken out."""

from collections import Counter

import pytest
from msgspec.structs import replace

from kvferry.protocol import stalls
from kvferry.protocol.coordinator import Coordinator
from kvferry.protocol.reachability import SenderWatch
from kvferry.protocol.readers import ReaderTable
from kvferry.protocol.stalls import StallBreaker
from kvferry.router.scheduling.links import BrokenLinks
from tests.system.simulator.load import MAX_PAUSES_S, seeds_with, simulate_load
from tests.system.simulator.planting import assert_caught

SEEDS = 160


@pytest.mark.slow
def test_no_seed_stands_still_and_every_path_is_taken():
    seen = Counter()
    for seed in range(SEEDS):
        seen.update(simulate_load(seed).seen)
    paths = (
        *filter(None, MAX_PAUSES_S),
        *("queued", "busy", "retry", "role change", "client hung up", "overlapped", "keep-alive"),
        *("offer spilled", "offer evicted", "offer cancelled", "pull unreachable", "pull timeout"),
        *("prefill skipped", "fetch ok", "lookup miss", "cached block evicted"),
    )
    assert [name for name in paths if seen[name] < 5] == []


def test_a_seed_replays_exactly():
    for seed in range(8):
        first, second = simulate_load(seed), simulate_load(seed)
        assert (first.events, first.now_s, first.seen) == (second.events, second.now_s, second.seen)


def batches_keep_their_blocks(patch):
    evict = StallBreaker._evict

    def only_for_pulls(breaker, *args):
        if breaker._coordinator.has_queued_pulls:
            evict(breaker, *args)

    patch.setattr(StallBreaker, "_evict", only_for_pulls)


def engines_keep_offers_for_each_other(patch):
    patch.setattr(Coordinator, "has_queued_pulls", False)


def offers_are_never_given_up_for_pulls(patch):
    patch.setattr(stalls, "GIVE_UP_AFTER_S", 1e9)


def back_pressure_taken_for_a_stall(patch):
    patch.setattr(Coordinator, "has_queued_pulls", True)


def overlapped_pulls_have_no_limit_on_pauses(patch):
    pull = ReaderTable.pull
    patch.setattr(
        ReaderTable,
        "pull",
        lambda it, id, asked, now: pull(it, id, replace(asked, stall_s=None), now),
    )


def dead_senders_ignored(patch):
    patch.setattr(SenderWatch, "on_probe", lambda *_: None)


def unreached_offers_never_cancelled(patch):
    patch.setattr(SenderWatch, "unreached", lambda *_: ())


def broken_pairs_not_avoided(patch):
    patch.setattr(BrokenLinks, "is_broken", lambda *_: False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "fault", "caught_as"),
    [
        (batches_keep_their_blocks, None, "stood still"),
        (engines_keep_offers_for_each_other, None, "stood still"),
        (offers_are_never_given_up_for_pulls, None, "stood still"),
        (back_pressure_taken_for_a_stall, None, "'offer evicted'"),
        (overlapped_pulls_have_no_limit_on_pauses, "silent link", "stood still"),
        (dead_senders_ignored, "freeze", "stood still"),
        (unreached_offers_never_cancelled, "firewall", "stood still"),
        (broken_pairs_not_avoided, "firewall", "chosen again"),
    ],
)
def test_a_missing_safeguard_is_caught(monkeypatch, plant, fault, caught_as):
    plant(monkeypatch)
    assert_caught(simulate_load, seeds_with(fault, 400), caught_as, monkeypatch)
