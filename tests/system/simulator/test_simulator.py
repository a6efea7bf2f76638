"""The protocol passes the checkers, and the checkers catch bugs that are planted in it."""

from collections import Counter

import pytest
from msgspec.structs import replace

from kvferry.engines.common import rank
from kvferry.protocol import coordinator, ledger, offers, proof, readers
from tests.system.simulator.checkers import Violation
from tests.system.simulator.engine import Engine
from tests.system.simulator.fleet import simulate
from tests.system.simulator.world import FAULTS, LAYERS

SEEDS = 1200
FAILURES = "binding cancelled checksum interrupted length no_offer protocol restarted timeout"
FETCH_PATHS = (
    *(f"lookup {end}" for end in ("miss", "busy", "timeout", "unreachable")),
    *(f"fetch {end}" for end in ("unneeded", "binding", "checksum", "no_offer", "timeout")),
    *(f"prefix offer {end}" for end in ("cancelled", "evicted", "expired", "spilled", "weights")),
    "cached block evicted",
)


@pytest.mark.slow
def test_no_seed_breaks_a_promise_and_every_path_is_taken():
    seen = Counter()
    for seed in range(SEEDS):
        seen.update(simulate(seed).seen)
    pulls = [f"pull {code}" for code in ("ok", "unreachable", "weights", *FAILURES.split())]
    endings = [f"offer {ending}" for ending in offers.Ending]
    paths = "overlapped", "layers ahead", "spill pulled", "spill expired", "spill cancelled"
    assert [name for name in (*FAULTS, *pulls, *endings, *paths) if seen[name] < 20] == []
    assert [name for name in FETCH_PATHS if seen[name] < 5] == []
    assert seen["fetch ok"] > 100


def test_a_seed_replays_exactly():
    for seed in range(40):
        first, second = simulate(seed), simulate(seed)
        assert (first.events, first.now_s, first.seen) == (second.events, second.now_s, second.seen)


def status_by_maximum(patch):
    """One rank's success outranks another's failure."""
    best = property(lambda verdict: max(verdict.outcomes, key=lambda one: one.code == ledger.OK))
    patch.setattr(ledger.Verdict, "cause", best)


def receiver_releases_on_time_out(patch):
    fail, on_quiet = readers.ReaderTable.fail, readers.ReaderTable.on_quiet

    def fail_without_waiting(table, id, error):
        if error.code == "timeout":
            table._readers[id].state = readers.ReaderState.QUEUED
        fail(table, id, error)

    def quiet_if_known(table, id, error):
        if id in table._readers:
            on_quiet(table, id, error)

    patch.setattr(readers.ReaderTable, "fail", fail_without_waiting)
    patch.setattr(readers.ReaderTable, "on_quiet", quiet_if_known)


def sender_releases_on_time_out(patch):
    hide, free = offers.OfferTable._mark_ended, offers.OfferTable._free

    def hide_and_free(table, offer, ending):
        hide(table, offer, ending)
        if ending is offers.Ending.EXPIRED:
            table._free(offer)

    patch.setattr(offers.OfferTable, "_mark_ended", hide_and_free)
    patch.setattr(offers.OfferTable, "_free", lambda t, o: o.key in t._offers and free(t, o))


def pull_failure_taken_for_success(patch):
    outcome = rank._outcome
    patch.setattr(rank, "_outcome", lambda f: ledger.Outcome("ok") if f.exception() else outcome(f))


def pull_failure_reported_only_once(patch):
    report = ledger.RankLedger.report

    def report_and_drop_failures(rank_ledger):
        sent = report(rank_ledger)
        rank_ledger._outcomes = {
            job: one for job, one in rank_ledger._outcomes.items() if one.code != "timeout"
        }
        return sent

    patch.setattr(ledger.RankLedger, "report", report_and_drop_failures)


def reports_counted_instead_of_ranks(patch):
    record = ledger.SchedulerLedger._record
    patch.setattr(
        ledger.SchedulerLedger, "_record", lambda it, job, _, one: record(it, job, object(), one)
    )


def verdict_given_twice(patch):
    on_reports = coordinator.Coordinator.on_reports

    def and_again(self, reports):
        ended = on_reports(self, reports)
        return ended + [one for one in ended if isinstance(one.blocks, coordinator.FillOffer)]

    patch.setattr(coordinator.Coordinator, "on_reports", and_again)


def checksum_ignored(patch):
    on_seal = proof.Proof.on_seal
    patch.setattr(proof.Proof, "on_seal", lambda self, own, _: on_seal(self, own, own))


def binding_ignored(patch):
    def first_of_the_handoff(table, handoff, _):
        return next(iter(table._claims.get(handoff, {}).values()), None)

    patch.setattr(offers.OfferTable, "_find", first_of_the_handoff)


def reports_never_forgotten(patch):
    take = ledger.RankLedger.take

    def take_and_keep(rank_ledger, commands):
        kept = dict(rank_ledger._outcomes)
        fresh = take(rank_ledger, commands)
        rank_ledger._outcomes |= kept
        return fresh

    patch.setattr(ledger.RankLedger, "take", take_and_keep)


def streamed_offer_outlives_a_preemption(patch):
    """And the blocks that the request has by then are taken for those that were sent."""
    fill = rank.RankTransfers._fill

    def fill_unchecked(self, state, offer, task):
        state.streamed = state.streamed and [task.blocks[0][: len(state.streamed[0])]]
        fill(self, state, offer, task)

    def preempt_and_keep_the_offer(self, request):
        self._release(request)
        request.state, request.blocks = "waiting", []

    def stream_once(self, state, offer, stream, stream_=rank.RankTransfers._stream):
        if stream.first == [len(ids) for ids in state.streamed or [[]]]:
            stream_(self, state, offer, stream)

    patch.setattr(rank.RankTransfers, "_fill", fill_unchecked)
    patch.setattr(rank.RankTransfers, "_stream", stream_once)
    patch.setattr(Engine, "_preempt", preempt_and_keep_the_offer)


def layers_that_went_ahead_taken_for_all(patch):
    next_segment = offers._next_segment

    def and_stop_there(read, offer):
        segment = next_segment(read, offer)
        return segment and replace(segment, without=LAYERS if segment.without else ())

    patch.setattr(offers, "_next_segment", and_stop_there)
    patch.setattr(proof.Proof, "_fits", lambda *_: True)
    patch.setattr(Engine, "_forward", _forward_with_a_silent_layer)


def _forward_with_a_silent_layer(engine, writing, ranks, forward=Engine._forward):
    """As for a layer whose hook never fires."""
    forward(engine, writing, [])
    for one in ranks:
        one.on_layer(LAYERS[0])


def spill_under_a_reader(patch):
    def whoever_reads(table, token):
        offer = table._offers.get(token)
        return (
            offer and offer.state is offers.OfferState.READY and [list(offer.blocks[0])]
        ) or None

    patch.setattr(offers.OfferTable, "unread_blocks", whoever_reads)


def quarantine_ignored(patch):
    patch.setattr(ledger.Verdict, "quarantined", False)


def every_pull_fails(patch):
    patch.setattr(offers, "_length_mismatch", lambda *_: "planted")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "caught_as"),
    [
        (status_by_maximum, "success with wrong bytes"),
        (receiver_releases_on_time_out, "a write after release"),
        (sender_releases_on_time_out, "a read after release"),
        (pull_failure_taken_for_success, "success with wrong bytes"),
        (pull_failure_reported_only_once, "a handoff never ended"),
        (reports_counted_instead_of_ranks, "success with wrong bytes"),
        (verdict_given_twice, "freed twice"),
        (checksum_ignored, "success with wrong bytes"),
        (binding_ignored, "success with wrong bytes"),
        (reports_never_forgotten, "tables are not empty"),
        (streamed_offer_outlives_a_preemption, "success with wrong bytes"),
        (layers_that_went_ahead_taken_for_all, "success with wrong bytes"),
        (spill_under_a_reader, "a read after release"),
        (quarantine_ignored, "a late write after release"),
        (every_pull_fails, "failed with no fault"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, caught_as):
    plant(monkeypatch)
    for seed in range(SEEDS):
        try:
            simulate(seed)
        except Violation as violation:
            if caught_as in str(violation):
                return
    pytest.fail(f"no seed ended in: {caught_as}")
