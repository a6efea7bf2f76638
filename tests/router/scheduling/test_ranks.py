"""Which data-parallel rank gets a request, where the router chooses."""

import random
from dataclasses import replace

from kvferry.protocol.messages import Occupancy
from kvferry.router import Engine, Pool, Router, Settings
from kvferry.router.api.body import Body
from kvferry.router.api.endpoints import Completions
from kvferry.router.backends.base import query_for
from kvferry.router.health.ranks import Rank
from kvferry.router.scheduling.prefixes import prompt_keys
from tests.router.health.cores import KEY, QUICK, StubCore, gauge
from tests.router.scheduling.test_scheduler import World
from tests.router.sglang_stubs import SglangRig
from tests.router.stubs import until


class Ranked(World):
    def __init__(self, ranks=4, decode_caches=False):
        super().__init__("prefill", "decode")
        self.prefill, self.decode = self.engines
        self.prefill.ranks = [Rank(self.prefill, n, True) for n in range(ranks)]
        self.decode.ranks = [Rank(self.decode, n, decode_caches) for n in range(ranks)]
        self.held = []

    def plan(self, prompt, hold=False, **fields):
        body = Body(b'{"prompt":"%b"}' % prompt.encode(), Completions())
        query = query_for(body, None, None, ("prefill", "decode"), "required")
        for name, value in {"seqs": 1, **fields}.items():
            setattr(query, name, value)
        plan = self.scheduler.plan(query)
        if hold:
            self.held += self.scheduler.reserve(query, plan).values()
        return plan


def text(seed, size=2000):
    return random.Random(seed).randbytes(size // 2).hex()


def test_conversations_spread_over_the_ranks_and_keep_to_theirs():
    world = Ranked(decode_caches=True)
    system, order = text("system", 200), list(range(16))
    first = {n: world.plan(system + text(n))[-2:] for n in order}
    assert sorted(first.values()) == [(rank, rank) for rank in range(4) for _ in range(4)]
    random.Random(0).shuffle(order)
    assert {n: world.plan(system + text(n) + text(-n - 1))[-2:] for n in order} == first


def test_a_decode_rank_with_no_cache_is_picked_by_load_alone():
    world = Ranked()
    assert [world.plan(text(0))[-2:] for _ in range(4)] == [(0, rank) for rank in range(4)]


def test_a_popular_prefix_spreads_and_its_load_is_given_back():
    world = Ranked()
    ranks = [world.plan(text(0), hold=True).prefill_rank for _ in range(40)]
    # A rank that has one request more than 1.25 times the mean may still get another.
    assert 10 < max(map(ranks.count, range(4))) <= 1.25 * 10 + 2
    for number, reservation in enumerate(world.held):
        if number % 3:
            reservation.on_send()
        reservation.release()
    loads = [rank.load for engine in world.engines for rank in engine.ranks]
    assert not any(one.work or one.seqs or one.sent_seqs or one.prefixes for one in loads)


def test_other_routers_requests_count_and_a_full_rank_is_passed_over():
    world = Ranked(ranks=2)
    assert world.plan(text(0), hold=True).prefill_rank == 0
    load = world.prefill.ranks[0].load
    load.on_report("core", Occupancy(10_000, 0, 0, 0, 256, 2048))
    assert world.plan(text(0)).prefill_rank == 0
    load.on_report("core", Occupancy(10_000, 9_900, 0, 0, 256, 2048))
    assert world.plan(text(0)).prefill_rank == 1
    world.decode.ranks[1].load.on_report("core", Occupancy(10_000, 0, 0, 9, 256, 2048))
    assert {world.plan(text(n)).decode_rank for n in range(4)} == {0}


def test_a_rank_whose_handoff_failed_is_passed_over_if_there_is_another():
    for ranks in (1, 2):
        world = Ranked(ranks)
        world.plan(text(0))
        assert world.plan(text(0), avoided_ranks={world.prefill: 0}).prefill_rank == ranks - 1


async def test_routers_learn_from_a_ranks_status_port_what_others_have_sent_it():
    async def new_router():
        pool = Pool([Engine(rig.prefill.url, "prefill"), Engine(rig.decode.url, "decode")])
        router = Router(pool, print, Settings(secret=KEY), probing=replace(QUICK, silence_s=20))
        await rig.enter_async_context(router.running())
        await until(lambda: len(pool.ready()) == 2)
        world = Ranked()
        world.scheduler, world.prefill = router._fleet.scheduler, pool.engines[0]
        return world

    def check(world):
        assert {n: world.plan(text(n) + "more").prefill_rank for n in reversed(sent)} == sent
        assert [rank.load.occupancy.used_tokens for rank in world.prefill.ranks] == [0, 1, 2]

    async with SglangRig() as rig:
        await rig.start()
        cores = [StubCore(rig.prefill) for _ in range(3)]
        rig.prefill.info["dp_size"], rig.prefill.metrics = 3, "#\nsglang:token_usage 0\n"
        for rank, core in enumerate(cores):
            rig.callback(core.close)
            core.say(occupancy=Occupancy(10_000, rank, 0, 0, 256, 2048))
            line = gauge(core.port.address)
            rig.prefill.metrics += line.replace('engine="0"', f'dp_rank="{rank}"')
        first, second = await new_router(), await new_router()
        sent = {n: first.plan(text(n)).prefill_rank for n in range(9)}
        assert set(sent.values()) == {0, 1, 2}
        holders = second.scheduler.ranks.holders
        keys = [prompt_keys(b'"%b"' % text(n).encode(), b"nullnull").kept for n in sent]
        await until(lambda: all(holders(one, "prefill") for one in keys))
        check(second)
        check(await new_router())
