"""What the router makes of a status port."""

import asyncio
import dataclasses
import socket
import time

import pytest
from msgspec.structs import replace

from kvferry.protocol.ids import new_id
from kvferry.protocol.tickets import Endpoint, Signer
from kvferry.router import Probing
from kvferry.router.health import abandoned
from tests.router.health.cores import KEY, QUICK, gauge
from tests.router.stubs import answer, hang, until


async def held_request(rig):
    """A request that waits in prefill, and the event that lets it go on."""
    go = asyncio.Event()

    async def act(request):
        await go.wait()
        return await rig.prefill.behave(request)

    rig.prefill.script.append(act)
    ask = asyncio.create_task(rig.ask())
    await until(lambda: rig.prefill.active)
    return ask, go


def test_the_defaults_take_an_engine_out_within_5_s():
    probing = Probing()
    assert probing.ready_interval_s + probing.timeout_s < 5
    assert probing.core_interval_s + probing.silence_s < 5


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda core: core.running.clear(), "its core has been silent"),
        (lambda core: core.say(stopped=True), "one of its processes is stopped"),
        (lambda core: core.say(step_s=61), "no step has ended in 60 s"),
    ],
    ids=["silent", "stopped", "stuck"],
)
async def test_a_core_in_trouble_loses_its_requests_though_health_passes(rig, harm, cause):
    await rig.start()
    core = await rig.heard_core(rig.prefill)
    ask, _ = await held_request(rig)
    harm(core)
    assert (await ask)[0] == 200
    assert (rig.engine.state, rig.engine.health.down_count) == ("down", 1)
    assert cause in await rig.faults()

    core.say(stopped=False, step_s=0)
    core.running.set()
    await until(lambda: rig.engine.state == "ready")


@pytest.mark.parametrize("stale_gauge", [False, True])
async def test_a_core_that_is_gone_stays_out_until_its_next_life_answers(rig, stale_gauge):
    await rig.start()
    core = await rig.heard_core(rig.prefill)
    ask, _ = await held_request(rig)
    core.close()
    assert (await ask)[0] == 200
    assert rig.engine.state == "down"

    former = rig.prefill.metrics
    core = rig.add_core(rig.prefill)
    rig.prefill.metrics += former if stale_gauge else ""
    await until(lambda: rig.engine.state == "ready")
    assert core.asked and rig.engine.health.down_count == 1


async def test_an_engine_may_come_back_without_a_status_port(rig):
    await rig.start()
    (await rig.heard_core(rig.prefill)).close()
    await until(lambda: rig.engine.state == "down")
    rig.prefill.metrics = ""
    await until(lambda: rig.engine.state == "ready")
    assert (await rig.ask())[0] == 200 and rig.prefill.tickets


async def test_a_core_that_was_stopped_before_its_first_answer_is_out(rig):
    await rig.start()
    with socket.create_server(("127.0.0.1", 0)) as asleep:
        rig.prefill.metrics = gauge(Endpoint(*asleep.getsockname(), new_id()))
        await until(lambda: rig.engine.state == "down")
    assert "silent" in await rig.faults()


@pytest.mark.parametrize(
    ("health", "status"),
    [
        (hang, {}),
        (answer(503, {}), {}),
        (answer(200, {}), {"stopping": True}),
        (answer(200, {}), {"quarantine_full": True}),
    ],
    ids=["overloaded", "unhealthy", "stopping", "quarantine"],
)
async def test_an_engine_whose_core_answers_keeps_its_requests(rig, health, status):
    await rig.start(dataclasses.replace(QUICK, timeout_s=0.3))
    core = await rig.heard_core(rig.prefill, step_s=59)
    ask, go = await held_request(rig)
    rig.prefill.health = health
    core.say(**status)
    await until(lambda: rig.engine.state == "down")
    await core.probes(round(QUICK.silence_s / QUICK.core_interval_s))
    go.set()
    assert (await ask)[0] == 200
    assert rig.prefill.tickets and not rig.engine.failures


async def test_a_stall_of_the_router_is_not_an_engines_silence(rig):
    await rig.start(dataclasses.replace(QUICK, timeout_s=QUICK.silence_s, cut_after_s=0))
    core = await rig.heard_core(rig.prefill)
    ask, go = await held_request(rig)
    core.running.clear()
    await until(lambda: core.waiting)
    time.sleep(2 * QUICK.silence_s)  # The stall.
    await asyncio.sleep(0.01)  # Overdue timers fire before the answer can come.
    core.running.set()
    await core.probes(3)
    go.set()
    assert (await ask)[0] == 200
    assert not await rig.faults()


async def test_a_dropped_connection_counts_for_nothing(rig):
    await rig.start()
    core = await rig.heard_core(rig.prefill)
    core.drop_next = True
    await core.probes(3)
    assert not core.drop_next and not await rig.faults()


@pytest.mark.parametrize("flaw", ["secret", "closed", "epoch"])
async def test_a_port_that_never_answered_leaves_the_engine_to_its_probes(rig, caplog, flaw):
    await rig.start()
    core = rig.add_core(rig.prefill, key=b"another" if flaw == "secret" else KEY, stopped=True)
    if flaw == "closed":
        core.close()
    if flaw == "epoch":
        rig.prefill.metrics = gauge(replace(core.port.address, epoch=new_id()))
    await until(lambda: "watched by HTTP alone" in caplog.text)
    assert (await rig.ask())[0] == 200 and rig.prefill.tickets
    assert not core.asked and not rig.engine.health.down_count


async def test_with_the_key_file_only_loopback_is_dialled(rig, caplog):
    await rig.start(loopback_only=True)
    core = rig.add_core(rig.prefill)
    # A spelling of this test's own address that the rule does not know as loopback.
    rig.prefill.metrics = gauge(replace(core.port.address, host="127.1"))
    await until(lambda: "needs KVFERRY_SECRET" in caplog.text)
    assert not core.asked


async def test_an_abandoned_handoff_is_cancelled_repeatedly_and_forgotten(rig, monkeypatch):
    monkeypatch.setattr(abandoned, "_GAPS_S", (0.01, 0.01))
    await rig.start()
    core = await rig.heard_core(rig.prefill)
    fleet = rig.router._fleet
    fleet.abandon(rig.engine, handoff := new_id())
    assert len(rig.cancelled) == 1
    await until(lambda: not fleet.monitors[rig.engine].abandoned)
    tickets = [Signer(KEY).verify(ticket) for ticket in rig.cancelled]
    assert [(one.handoff, one.senders) for one in tickets] == [(handoff, core.status.senders)] * 3


async def test_cancels_wait_for_an_engine_that_is_out_and_are_bounded(rig, monkeypatch):
    monkeypatch.setattr(abandoned, "_GAPS_S", ())
    monkeypatch.setattr(abandoned, "MAX_WAITING", 3)
    await rig.start()
    core = await rig.heard_core(rig.prefill)
    core.running.clear()
    await until(lambda: rig.engine.state == "down")
    for handoff in (handoffs := [new_id() for _ in range(5)]):
        rig.router._fleet.abandon(rig.engine, handoff)
    assert not rig.cancelled
    core.running.set()
    await until(lambda: rig.cancelled)
    assert [Signer(KEY).verify(ticket).handoff for ticket in rig.cancelled] == handoffs[2:]


async def test_engines_join_and_leave_under_load_and_leave_nothing_behind(rig):
    await rig.start()
    guests = {role: await rig.add_stub() for role in ("prefill", "decode")}
    cores = [rig.add_core(stub) for stub in guests.values()]
    fleet, statuses, going = rig.router._fleet, [], True

    async def load():
        while going:
            statuses.append((await rig.ask())[0])

    loads = [asyncio.create_task(load()) for _ in range(4)]
    for _ in range(8):
        for stub in guests.values():
            stub.raw_bodies.clear()
        rig.pool.sync("test", {stub.url: role for role, stub in guests.items()})
        await until(lambda: all(stub.raw_bodies for stub in guests.values()))
        rig.pool.sync("test", {})
        await until(lambda: len(rig.pool.engines) == 2)
    going = False
    await asyncio.gather(*loads)
    assert set(statuses) == {200} and not await rig.faults()
    assert len(fleet.monitors) == 2 and len(fleet._tasks) == 3  # One keeps the history.
    await until(lambda: not any(core.port._listener._threads for core in cores))
