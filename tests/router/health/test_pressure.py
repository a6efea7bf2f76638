"""What the router does with what engines say of their load, and with engines that are slow."""

import asyncio
import json

import pytest

from kvferry.protocol.ids import new_id
from kvferry.protocol.messages import Occupancy
from kvferry.protocol.tickets import Signer, Ticket
from kvferry.router import Probing, Tenant
from kvferry.router.health.monitor import EngineMonitor
from kvferry.router.scheduling import links
from tests.router.health.cores import KEY
from tests.router.stubs import END, TOKEN, answer, hang, stream, until, wait_for

ONE_AT_A_TIME = Occupancy(10**6, 0, 0, 0, 1, 2048)
IMPATIENT = Probing(0.01, 0.01, 0.05, timeout_s=0.3, core_interval_s=0.01)


async def occupied(rig, **options):
    """The only decode engine runs one stream, which ends when the event is set."""
    await rig.start(**options)
    await rig.heard_core(rig.decode, occupancy=ONE_AT_A_TIME)
    rig.decode.script.append(stream(TOKEN, wait_for(finish := asyncio.Event()), END))
    headers = {"X-Api-Key": "a"}
    rig.first = asyncio.create_task(rig.ask(headers=headers, stream=True))
    await until(lambda: rig.decode.active)
    return finish


def waiting(rig):
    return len(rig.router._fleet.admission.waiters)


async def test_requests_wait_in_the_router_and_go_by_priority(rig):
    finish, asks = await occupied(rig), []
    for fields in ({}, {"priority": -1}, {"headers": {"X-Vllm-Priority": "-2"}}):
        asks.append(asyncio.create_task(rig.ask(user=len(asks), **fields)))
        await until(lambda: waiting(rig) == len(asks))
    assert len(rig.prefill.bodies) == 1 and (await rig.get("/status"))[1]["queued"] == 3
    assert (await rig.metrics())["queue_depth", "stub", "decode"] == 3
    finish.set()
    assert {status for status, _ in await asyncio.gather(rig.first, *asks)} == {200}
    assert [body.get("user") for body in rig.decode.bodies] == [None, 2, 1, 0]
    params = [body["kv_transfer_params"] for body in rig.decode.bodies]
    assert all(one["router_cancels"] and one["only_prompt"] for one in params)
    assert (await rig.metrics())["queue_wait_seconds_count", "stub", "decode"] == 4
    assert {(e.load.seqs, e.load.tokens, e.load.work) for e in rig.pool.engines} == {(0, 0, 0)}


async def test_a_deadline_and_a_hang_up_end_the_wait(rig):
    finish = await occupied(rig, queue_timeout_s=0.5)
    leaving = asyncio.create_task(rig.ask())
    await until(lambda: waiting(rig))
    leaving.cancel()
    await until(lambda: not waiting(rig))
    status, body = await rig.ask()
    assert (status, json.loads(body)["error"]["code"]) == (503, "queue_timeout")
    finish.set()
    assert (await rig.first)[0] == 200 and len(rig.prefill.bodies) == 1


async def test_the_newest_goes_next_when_a_client_gives_up_just_after_its_wait(rig):
    finish, asks = await occupied(rig), []
    rig.prefill.script.append(hang)
    for user in range(3):
        asks.append(asyncio.create_task(rig.ask(user=user)))
        await until(lambda: waiting(rig) == len(asks))
    await asyncio.sleep(0.2)
    finish.set()
    await until(lambda: rig.prefill.active)
    asks[0].cancel()
    await asyncio.gather(rig.first, *asks[1:])
    assert [body.get("user") for body in rig.prefill.bodies] == [None, 0, 2, 1]


async def test_a_flood_that_fills_the_router_makes_way_for_another_tenant(rig):
    tenants = Tenant("flood", "a"), Tenant("light", "b")
    finish = await occupied(rig, tenants=tenants, max_in_flight=5)
    flood = [asyncio.create_task(rig.ask(headers={"X-Api-Key": "a"})) for _ in range(4)]
    await until(lambda: waiting(rig) == 4)
    assert (await rig.ask(headers={"X-Api-Key": "a"}))[0] == 503
    light = asyncio.create_task(rig.ask(headers={"X-Api-Key": "b"}))
    await until(lambda: any(one.done() for one in flood) and waiting(rig) == 4)
    finish.set()
    assert (await light)[0] == 200
    assert sorted(status for status, _ in await asyncio.gather(*flood)) == [200, 200, 200, 503]


async def test_a_pair_that_cannot_reach_each_other_is_avoided_and_tried_again(rig, monkeypatch):
    monkeypatch.setattr(links, "AVOID_S", 60)
    await rig.start(prefill=2)
    cut_off, decode = await rig.heard_core(rig.prefill), await rig.heard_core(rig.decode)
    ticket = Signer(KEY).sign(Ticket(new_id(), cut_off.status.senders, 30))
    decode.say(unreached=(ticket, "not a ticket"))
    await decode.probes(3)
    assert rig.cancelled == [ticket] and "cannot reach" in await rig.faults()
    for _ in range(4):
        await rig.ask()
    assert [len(stub.bodies) for stub in rig.prefills] == [0, 4]

    rig.pool.engines[1].draining = True
    assert (await rig.ask())[0] == 200 and not rig.prefill.bodies
    assert (await rig.metrics())["handoffs_total", "skipped", "unreachable"] == 1
    scheduler = rig.router._fleet.scheduler
    monkeypatch.setattr(scheduler, "clock", lambda clock=scheduler.clock: clock() + 60)
    assert (await rig.ask())[0] == 200 and len(rig.prefill.bodies) == 1


async def test_decode_engines_are_told_of_dead_senders_until_they_wake(rig):
    await rig.start(probing=Probing(0.01, 0.01, 0.05, core_interval_s=0.2, silence_s=0.4))
    prefill, decode = await asyncio.gather(*map(rig.heard_core, (rig.prefill, rig.decode)))
    prefill.running.clear()
    await until(lambda: decode.dead_senders == (prefill.status.senders[0].epoch,))
    believed_dead = {}
    rig.engine.watchers.add(lambda: believed_dead.setdefault(rig.engine.state, decode.dead_senders))
    prefill.running.set()
    await until(lambda: rig.engine.state == "ready")
    assert believed_dead["ready"] == ()  # Or its first handoff would fail.


async def test_an_engine_that_says_it_is_stopping_is_not_blamed(rig):
    await rig.start(decode=2, max_attempts=1)
    core = await rig.heard_core(rig.decode)

    async def stop(request):
        core.say(stopping=True)
        await core.probes(2)
        return await answer(500, {})(request)

    rig.decode.script.append(stop)
    assert (await rig.ask())[0] == 200 and not rig.pool.engines[1].health.failures


def late():
    """Answers each probe when the next one comes, so the router has just given up on it."""
    probes = []

    async def act(request):
        probes.append(request)
        await until(lambda: probes[-1] is not request)
        return await answer(200, {})(request)

    return act


@pytest.mark.parametrize("sign_of_life", ["a late answer", "its status port"])
async def test_slow_engines_are_used_when_there_is_no_other(rig, sign_of_life):
    await rig.start(probing=IMPATIENT)
    for stub in (rig.decode, rig.prefill):
        if sign_of_life == "its status port":
            await rig.heard_core(stub)
        stub.health = late() if sign_of_life == "a late answer" else hang
        await until(lambda one=stub: any(e.health.is_slow for e in at(rig, one)))
        assert (await rig.ask())[0] == 200
    assert len(rig.decode.bodies) == 1, "it got none while the prefill engine was ready"
    assert len(rig.prefill.tickets) == 1 and (await rig.get("/health"))[0] == 200


def at(rig, stub):
    return [engine for engine in rig.pool.engines if engine.url == stub.url]


async def test_an_engine_that_is_listed_again_while_its_metrics_are_slow_stays(rig):
    await rig.start()
    guest, fleet = await rig.add_stub(), rig.router._fleet
    rig.pool.sync("dns", {guest.url: "decode"})
    (engine,) = at(rig, guest)
    await until(lambda: engine.state == "ready")
    monitor = fleet.monitors[engine]
    async with monitor._scraping:
        rig.pool.sync("dns", {})
        await until(lambda: monitor._scraping._waiters)
        await asyncio.sleep(0.05)
        rig.pool.sync("dns", {guest.url: "decode"})
    await until(lambda: fleet.monitors.get(engine) not in (None, monitor))
    assert engine in rig.pool.ready()


async def test_a_monitor_that_fails_is_started_again(rig, monkeypatch):
    await rig.start()
    with monkeypatch.context() as patch:
        patch.setattr(EngineMonitor, "_probe", None)
        await until(lambda: not rig.pool.ready())
    await until(lambda: len(rig.pool.ready()) == 2)
    assert "failed to monitor" in await rig.faults()
