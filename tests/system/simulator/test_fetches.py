"""Engines that fetch from each other, and what the checkers say when a safeguard is taken out."""

from collections import Counter

import pytest

from kvferry.protocol.prefix_keys import PrefixHints
from kvferry.protocol.prefix_offers import PrefixOffers
from kvferry.protocol.tickets import Ticket
from tests.system.simulator import checkers
from tests.system.simulator.checkers import Violation
from tests.system.simulator.engine import Engine, Request
from tests.system.simulator.fetching import SimPrefixServer
from tests.system.simulator.fleet import simulate
from tests.system.simulator.load import MAX_PAUSES_S, LoadWorld
from tests.system.simulator.network import SIGNER, Network
from tests.system.simulator.planting import assert_caught
from tests.system.simulator.world import SHARING_EVERY

SEEDS = range(0, 3000, SHARING_EVERY)


def fetch_from_each_other(seed, spill_blocks):
    """Each of two engines needs its whole cache for a prompt whose prefix the other one has."""
    world = LoadWorld(seed)
    network, liveness = Network(world), checkers.LivenessChecker(world, MAX_PAUSES_S[None])
    engines = [Engine(world, network, slot, 2, 4, spill_blocks) for slot in (0, 1)]
    for engine, prompt in zip(engines, (0, 2), strict=True):
        network.senders.update({one.endpoint.port: one for one in engine.senders})
        engine.add(Request(prompt, 3))
    assert world.run(1)
    for engine, holder, prompt in zip(engines, engines[::-1], (2, 0), strict=True):
        source = SIGNER.sign(Ticket(world.new_id(), holder.endpoints[:1], world.lease_s))
        liveness.arrived()
        engine.add(Request(prompt, 4, reply=liveness.ended, hints=PrefixHints(source=source)))
    while liveness.open_requests:
        world.run(world.now_s + 0.1)
        liveness.check_moving()
    checkers.check_end(engines, world.run(10 * world.max_hold_s))
    checkers.check_load_without_faults(world.seen, may_recompute=False)
    return world.seen


@pytest.mark.parametrize(("spill_blocks", "ending"), [(0, "evicted"), (3, "spilled")])
def test_engines_that_fetch_from_each_other_do_not_wait_for_a_lease(spill_blocks, ending):
    seen = sum((fetch_from_each_other(seed, spill_blocks) for seed in SEEDS[:20]), Counter())
    assert seen[f"prefix offer {ending}"] >= 3
    assert bool(seen["fetch no_offer"]) == (ending == "evicted")


def test_they_stand_still_if_unread_offers_are_not_evicted(monkeypatch):
    monkeypatch.setattr(PrefixOffers, "on_short_of_blocks", lambda *_: None)
    with pytest.raises(Violation, match="stood still"):
        for seed in SEEDS[:20]:
            fetch_from_each_other(seed, spill_blocks=0)


def offered_blocks_are_not_pinned(patch):
    patch.setattr(SimPrefixServer, "_pin", lambda *_: None)
    patch.setattr(SimPrefixServer, "_unpin", lambda *_: None)


def offered_blocks_stay_pinned(patch):
    patch.setattr(SimPrefixServer, "_unpin", lambda *_: None)


def unwritten_blocks_are_offered(patch):
    serve = SimPrefixServer._serve

    def whatever_is_cached(server, lookup):
        unwritten, server._pool._unwritten = server._pool._unwritten, set()
        serve(server, lookup)
        server._pool._unwritten = unwritten

    patch.setattr(SimPrefixServer, "_serve", whatever_is_cached)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "caught_as"),
    [
        (offered_blocks_are_not_pinned, "a read after release"),
        (offered_blocks_stay_pinned, "were never freed"),
        (unwritten_blocks_are_offered, "success with wrong bytes"),
    ],
)
def test_a_missing_safeguard_is_caught(monkeypatch, plant, caught_as):
    plant(monkeypatch)
    assert_caught(simulate, SEEDS, caught_as, monkeypatch)
