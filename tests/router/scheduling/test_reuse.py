"""What the router makes of its engines' prefix keys: affinity, fetches and local prefills."""

import asyncio
import json
import os
import random
import subprocess
import sys

import pytest
from msgspec.structs import replace

from kvferry.protocol.messages import Occupancy, PrefixSharing
from kvferry.protocol.prefix_keys import read_hints
from kvferry.router.health.state import HealthEvent
from kvferry.router.scheduling.prefixes import MAX_PROMPT_BYTES, prompt_keys
from kvferry.transfer.secret import Secret
from tests.router.health.cores import KEY, CoreRig, gauge
from tests.router.stubs import answer, hang, until

# As on a GPU: four decode steps take as long as a prefill of 1,000 tokens.
IDLE = Occupancy(10**7, 0, 0, 0, 256, 8192, None, 10_000, 200_000, 0.025)
STREAMING = replace(IDLE, seqs=20)


def text(tokens, seed=0):
    return random.Random(seed).randbytes(2 * tokens).hex()


HISTORY = text(50_000)


def turn(tokens, seed=1):
    return HISTORY + text(tokens, seed)


def hints(stub):
    return read_hints(stub.bodies[-1].get("kv_transfer_params", {}))


class SharingRig(CoreRig):
    async def start(self, ranks=1, **options):
        await super().start(**options)
        self.cores = {}
        for stub in (*self.prefills, *self.decodes):
            self.add_cores(stub, ranks if stub in self.decodes else 1)
        await until(lambda: all(engine.caches for engine in self.pool.engines))
        await self.heard()

    def add_cores(self, stub, ranks):
        sharing = [PrefixSharing(True, 4 + rank) for rank in range(ranks)]
        cores = self.cores[stub] = [self.add_core(stub, occupancy=IDLE, sharing=s) for s in sharing]
        stub.metrics = "".join(gauge(core.port.address) for core in cores)

    async def heard(self):
        await asyncio.gather(*(core.probes(2) for cores in self.cores.values() for core in cores))

    async def cache(self, stub, prompt=HISTORY, rank=0):
        """As if another router had sent it there."""
        for key in prompt_keys(json.dumps(prompt).encode(), b"nullnull").kept:
            self.cores[stub][rank].keys.add(key, b"block")
        await self.heard()

    async def say(self, stub, occupancy, rank=0):
        self.cores[stub][rank].say(occupancy=occupancy)
        await self.heard()

    async def route(self, prompt, **fields):
        """The stubs that got the request, and the one from which the first was to fetch."""
        before = {stub: len(stub.raw_bodies) for stub in self.cores}
        assert (await self.ask(prompt=prompt, **fields))[0] == 200
        asked = [stub for stub, count in before.items() if len(stub.raw_bodies) > count]
        ticket = hints(asked[0]).source
        address = ticket and Secret(KEY, False).signer.verify(ticket).senders[0]
        holders = (s for s, cores in self.cores.items() for c in cores if c.port.address == address)
        return asked, next(holders, None)

    def engine_of(self, stub):
        return next(engine for engine in self.pool.engines if engine.url == stub.url)


@pytest.fixture
async def rig():
    async with SharingRig() as rig:
        yield rig


def test_keys_are_the_same_in_every_process():
    code = f"from {prompt_keys.__module__} import *; print(prompt_keys(b'x' * 9999, b's'))"
    env = os.environ | {"PYTHONHASHSEED": "1234"}
    theirs = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert theirs.strip() == str(prompt_keys(b"x" * 9999, b"s"))


@pytest.mark.parametrize("size", [1000, 400_000, MAX_PROMPT_BYTES - 100_000])
@pytest.mark.parametrize("added", [10, 4000, 100_000])
def test_a_few_keys_find_the_last_turn_closely(size, added):
    prompt = random.Random(0).randbytes(size + added)
    kept, sought = prompt_keys(prompt[:size], b"").kept, prompt_keys(prompt, b"").sought
    found = max(length for key, length in sought.items() if key in kept)
    assert size - found <= max(128, added / 3.5) and len(kept) < 80 and len(sought) < 130


@pytest.mark.parametrize("is_on_prefill", [True, False])
async def test_no_decode_engine_depends_on_the_cache_of_one_that_has_just_failed(
    rig, monkeypatch, is_on_prefill
):
    """It may be dead, and then the other decode engine would compute the whole prompt."""
    monkeypatch.setattr("kvferry.router.health.state.COOL_DOWN_S", 3600)
    await rig.start(decode=2)
    failed, other = rig.decodes
    for stub in [failed] + [rig.prefill] * is_on_prefill:
        await rig.cache(stub)
    rig.engine_of(failed).count_failure("it closed the connection")
    right = ([other], rig.prefill) if is_on_prefill else ([rig.prefill, other], failed)
    assert await rig.route(HISTORY) == right


async def test_a_cold_prompt_is_handed_off_and_its_next_turn_is_not(rig):
    await rig.start(prefill=2, decode=2)
    (prefill, decode), source = await rig.route(HISTORY)
    assert source is None and hints(prefill).expected == 0
    assert hints(prefill).keys == hints(decode).keys != {}
    assert await rig.route(turn(500)) == ([decode], None)
    assert 0.98 < hints(decode).expected < 1
    assert (await rig.metrics())["handoffs_total", "skipped", "cached"] == 1


async def test_what_another_router_sent_is_found(rig):
    await rig.start(decode=4)
    await rig.cache(holder := rig.decodes[2])
    assert await rig.route(turn(500)) == ([holder], None)
    assert await rig.route(turn(500), cache_salt="other") != ([holder], None)


@pytest.mark.parametrize(
    ("report", "added", "is_local"),
    [
        (STREAMING, 700, True),
        (STREAMING, 1100, False),
        (replace(STREAMING, prefill_tokens=500), 700, False),
        (replace(STREAMING, prefill_share=0.3), 100, False),
        (replace(STREAMING, decode_step_s=0), 100, False),
        (IDLE, 1900, True),
        (IDLE, 2600, False),
    ],
)
async def test_a_local_prefill_must_spare_running_streams(rig, report, added, is_local):
    await rig.start()
    await rig.cache(rig.decode)
    await rig.say(rig.decode, report)
    remote = [rig.prefill, rig.decode], rig.decode
    assert await rig.route(turn(added)) == (([rig.decode], None) if is_local else remote)


async def test_a_burst_of_turns_is_not_all_computed_on_the_decode_engine(rig):
    await rig.start()
    await rig.cache(rig.decode)
    await rig.say(rig.decode, STREAMING)
    rig.router._fleet.scheduler.clock = lambda: 0.0
    await asyncio.gather(*(rig.ask(prompt=turn(300, seed)) for seed in range(1, 11)))
    assert len(rig.prefill.bodies) in (7, 8)


async def test_a_shared_system_prompt_does_not_make_a_prompt_warm(rig):
    await rig.start()
    await rig.cache(rig.decode, HISTORY[:1000])
    assert await rig.route(HISTORY[:1000] + text(400, 1)) == ([rig.prefill, rig.decode], rig.decode)


@pytest.mark.parametrize(
    ("settings", "is_local", "fetches"),
    [({}, True, True), ({"local_prefill": False}, False, True), ({"fetch": False}, False, False)],
)
async def test_a_drained_engine_is_fetched_from(rig, settings, is_local, fetches):
    await rig.start(decode=2, **settings)
    drained, other = rig.decodes
    await rig.cache(drained)
    rig.engine_of(drained).draining = True
    await until(lambda: rig.engine_of(drained).shown_state == "drained")
    asked = [other] if is_local else [rig.prefill, other]
    assert await rig.route(turn(500)) == (asked, drained if fetches else None)


async def test_the_engine_that_answered_is_preferred_as_a_source(rig):
    await rig.start(local_prefill=False)
    for stub in (rig.decode, rig.prefill):
        await rig.cache(stub)
    assert await rig.route(turn(500)) == ([rig.prefill, rig.decode], rig.decode)
    assert hints(rig.decode).source is None


@pytest.mark.parametrize("why", ["slow link", "broken link", "no senders", "cannot fetch"])
async def test_a_fetch_that_would_not_pay_is_not_ordered(rig, why):
    await rig.start(local_prefill=False)
    await rig.cache(rig.decode)
    if why == "slow link":
        rig.cores[rig.prefill][0].say(occupancy=replace(IDLE, pull_tokens_per_s=5000))
    elif why == "broken link":
        rig.router._fleet.avoid_pair(rig.engine_of(rig.decode), rig.engine_of(rig.prefill))
    elif why == "no senders":
        rig.cores[rig.decode][0].say(senders=())
    else:
        rig.cores[rig.prefill][0].say(sharing=PrefixSharing(False, 0))
    await rig.heard()
    assert await rig.route(turn(500)) == ([rig.prefill, rig.decode], None)


@pytest.mark.parametrize("how", ["eviction", "restart"])
async def test_a_lost_cache_is_forgotten(rig, how):
    await rig.start()
    await rig.cache(rig.decode)
    if how == "eviction":
        rig.cores[rig.decode][0].keys.remove(b"block")
    else:
        rig.add_cores(rig.decode, 1)
    await rig.heard()
    assert await rig.route(turn(500)) == ([rig.prefill, rig.decode], None)


async def test_a_prompt_counts_as_cached_only_once_it_is_computed(rig):
    """Or the second of two equal prompts would be computed whole on the decode engine."""
    await rig.start(overlap_tokens=None)
    finish = asyncio.Event()

    async def slowly(request):
        await finish.wait()
        return await rig.prefill.behave(request)

    rig.prefill.script.extend([slowly] * 2)
    asks = []
    for count in (1, 2):
        asks.append(asyncio.create_task(rig.ask(prompt=HISTORY)))
        await until(lambda count=count: rig.prefill.active == count)
    assert not rig.decode.bodies
    finish.set()
    await asyncio.gather(*asks)


async def test_a_next_turn_does_not_queue_for_a_full_prefill_engine(rig):
    await rig.start()
    await rig.cache(rig.decode)
    rig.prefill.script.extend([hang] * 2)
    cold = [asyncio.create_task(rig.ask(prompt=text(1000, seed))) for seed in (5, 6)]
    await until(lambda: rig.prefill.active == 2)
    await rig.say(rig.prefill, replace(IDLE, seqs=2, prefill_tokens=10**5))
    cold.append(asyncio.create_task(rig.ask(prompt=text(1000, 7))))
    await until(lambda: rig.router._fleet.admission.waiters)
    assert await asyncio.wait_for(rig.route(turn(500)), 10) == ([rig.decode], None)
    rig.engine_of(rig.prefill).draining = True  # while a request still waits for it
    assert await rig.route(turn(600)) == ([rig.decode], None)
    for one in cold:
        one.cancel()


async def test_data_parallel_ranks_are_separate_caches(rig):
    await rig.start(ranks=3)
    await until(lambda: len(rig.engine_of(rig.decode).caches) == 3)
    await rig.cache(rig.decode, rank=2)
    assert await rig.route(turn(500)) == ([rig.decode], rig.decode)
    assert rig.decode.headers[-1]["x-data-parallel-rank"] == "2"
    await rig.ask(prompt=turn(500), headers={"X-data-parallel-rank": "0"})
    assert rig.decode.headers[-1]["x-data-parallel-rank"] == "0"
    await rig.say(rig.decode, STREAMING, rank=2)
    assert await rig.route(turn(500)) == ([rig.decode], rig.decode)
    assert "x-data-parallel-rank" not in rig.decode.headers[-1]


async def test_no_rank_is_named_while_one_is_unknown(rig):
    await rig.start(ranks=3)
    await until(lambda: len(rig.engine_of(rig.decode).caches) == 3)
    await rig.cache(rig.decode, rank=2)
    rig.cores[rig.decode][1] = rig.add_core(rig.decode)  # It reports no cache.
    ports = (core.port.address for core in rig.cores[rig.decode])
    rig.decode.metrics = "".join(map(gauge, ports))
    await until(lambda: len(rig.engine_of(rig.decode).caches) == 2)
    await rig.ask(prompt=turn(500))
    assert "x-data-parallel-rank" not in rig.decode.headers[-1]


async def test_a_model_with_recurrent_state_always_hands_off(rig):
    await rig.start()
    rig.cores[rig.decode][0].say(sharing=PrefixSharing(True, 0, has_state=True))
    await rig.cache(rig.decode)
    assert await rig.route(turn(500)) == ([rig.prefill, rig.decode], rig.decode)


async def test_an_older_engine_gets_no_hints(rig):
    await rig.start(decode=2)
    older, newer = rig.decodes
    await rig.cache(newer)
    rig.engine_of(newer).report(HealthEvent.DRAIN)
    rig.cores[older] = [rig.add_core(older, occupancy=IDLE)]
    await rig.heard()
    assert await rig.route(turn(500)) == ([rig.prefill, older], newer)
    assert "prefix" not in older.bodies[-1]["kv_transfer_params"]


async def test_a_refusal_is_of_the_clients_own_body(rig):
    await rig.start()
    await rig.cache(rig.decode)
    rig.decode.script.extend([answer(400, {"error": "ours"}), answer(400, {"error": "theirs"})])
    assert await rig.ask(prompt=turn(500)) == (400, b'{"error": "theirs"}')
    assert rig.decode.bodies[-1] == {"prompt": turn(500)}
