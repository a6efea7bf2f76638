"""What all workers have in common: limits, the queue, load, engines and counts."""

import asyncio
import itertools
import json
import logging
import random
from contextlib import closing, suppress

import pytest

from kvferry.protocol.messages import Occupancy
from kvferry.router import Tenant, admin
from kvferry.router.api.large_body import LARGE_BYTES
from kvferry.router.scheduling.budget import BURST
from kvferry.router.workers import messages
from kvferry.router.workers.budget import SharedRetryBudget
from kvferry.router.workers.mirror import Mirror, MirroredEngine
from kvferry.utils.memfd import memfd_create
from tests.router import test_limits
from tests.router.health.cores import KEY
from tests.router.request.journal.test_moves import JournalRig, counted, text_of
from tests.router.sglang_stubs import SglangRig
from tests.router.stubs import END, ROLE, TOKEN, answer, hang, stream, until, wait_for
from tests.router.workers.rig import WithWorkers, WorkersRig

ONE_AT_A_TIME = Occupancy(10**6, 0, 0, 0, 1, 2048)


@pytest.fixture
async def rig():
    async with WorkersRig() as rig:
        yield rig


async def test_limits_load_and_counts_are_those_of_all_workers(rig, caplog):
    caplog.set_level(logging.INFO, "kvferry.requests")
    await rig.start(decode=3, max_in_flight=3)
    asks = await rig.hold(3)
    assert sorted(rig.spread) == [1, 2]
    assert [stub.active for stub in rig.decodes] == [1, 1, 1]
    refusals = await asyncio.gather(rig.ask(), rig.ask())
    assert sorted(rig.spread) == [2, 3]
    assert all(code == 503 and b"3 requests are in flight" in body for code, body in refusals)
    for status in await asyncio.gather(rig.status(), rig.status()):
        assert (status["in_flight"], status["requests"], status["errors"]) == (3, 5, 2)
        assert [one["outstanding"] for one in status["engines"]] == [0, 1, 1, 1]
    rig.finish.set()
    assert await asyncio.gather(*asks) == [(200, TOKEN + END)] * 3
    await until(lambda: not rig.router._telemetry.in_flight)
    for metrics in await asyncio.gather(rig.metrics(), rig.metrics()):
        assert metrics["requests_total", "/v1/completions", "200"] == 3
        assert metrics["ttft_seconds_count", "stub", "decode"] == 3
    lines = [json.loads(one.message) for one in caplog.records if one.name == "kvferry.requests"]
    assert sorted(line["status"] for line in lines) == [200] * 3 + [503] * 2
    assert {(one.load.seqs, one.load.work) for one in rig.pool.engines} == {(0, 0)}


async def test_there_is_one_queue(rig):
    await rig.start(max_queued=4)
    await rig.heard_core(rig.decode, occupancy=ONE_AT_A_TIME)
    asks = await rig.hold(1)
    for priority in (2, 4, -(10**30), 3):
        asks.append(await rig.queue(priority=priority, stream=True))
    assert (await rig.ask(priority=5))[0] == 503
    assert rig.spread == [3, 3] and len(rig.prefill.bodies) == 1
    gone = asks.pop()
    gone.cancel()
    await until(lambda: len(rig.router._fleet.admission.waiters) == 3)
    rig.finish.set()
    assert {status for status, _ in await asyncio.gather(*asks)} == {200}
    assert [body.get("priority") for body in rig.decode.bodies] == [None, -(10**30), 2, 4]


@pytest.mark.slow
async def test_tenants_get_their_shares_of_the_whole(rig):
    await rig.start(tenants=(Tenant("big", "a", weight=3), Tenant("small", "b")))
    await rig.heard_core(rig.decode, occupancy=ONE_AT_A_TIME)
    asks = await rig.hold(1, headers={"X-Api-Key": "a"})
    for key in "ab" * 8:  # So each tenant's requests all go to one worker.
        asks.append(await rig.queue(headers={"X-Api-Key": key}, user=key, stream=True))
    rig.finish.set()
    await asyncio.gather(*asks)
    assert [body["user"] for body in rig.decode.bodies[1:9]].count("a") == 6
    assert (await rig.ask(headers={"X-Api-Key": "c"}))[0] == 401


@pytest.mark.slow
async def test_a_large_body_waits_for_room_that_another_worker_frees(rig):
    size, bodies = 2 * LARGE_BYTES, lambda: rig.router.gate.bodies
    await rig.start(max_body_bytes=size + 100, max_buffered_bytes=2 * size)
    (first,) = await rig.hold(1, prompt="a" * size)
    second = asyncio.create_task(test_limits.post(rig, size, chunked=True))
    await until(lambda: bodies().line.locked())
    assert rig.spread == [1, 1] and rig.decode.active == 1
    rig.finish.set()
    assert [status for status, _ in await asyncio.gather(first, second)] == [200, 200]
    await until(lambda: bodies().used_bytes == bodies().large_bytes == 0)


@pytest.mark.long
async def test_connections_are_limited_for_all_workers(rig, monkeypatch):
    await test_limits.test_idle_connections_make_way_and_a_stream_does_not(rig, monkeypatch)


@pytest.mark.slow
async def test_an_admin_requests_body_counts_against_the_one_budget(rig):
    await rig.start()
    bodies, order = rig.router.gate.bodies, {"url": rig.decode.url}
    _, writer = await asyncio.open_connection("127.0.0.1", rig.port)
    with closing(writer):
        head = f"POST {admin.PATH} HTTP/1.1\r\nHost: a\r\nX-Api-Key: {KEY.decode()}\r\n"
        writer.write(f"{head}Content-Length: 200\r\n\r\n".encode() + b" " * 100)
        await until(lambda: bodies.used_bytes == 100)
    await until(lambda: not bodies.used_bytes)
    async with rig.http.post(admin.PATH, json=order, headers={"X-Api-Key": KEY.decode()}) as reply:
        assert reply.status == 200
    await until(lambda: not bodies.used_bytes)


@pytest.mark.slow
async def test_a_request_that_passes_the_queue_is_logged_with_no_wait(rig, caplog):
    caplog.set_level(logging.INFO, "kvferry.requests")
    await rig.start()
    await rig.heard_core(rig.decode, occupancy=Occupancy(10**6, 0, 0, 0, 8, 2048))
    asks = await rig.hold(1, n=7)
    asks.append(await rig.queue(n=2, stream=True, headers={"X-Request-Id": "waits"}))
    urgent = rig.ask(priority=-1, stream=True, headers={"X-Request-Id": "passes"})
    asks.append(asyncio.create_task(urgent))
    await until(lambda: rig.decode.active == 2)
    rig.finish.set()
    await asyncio.gather(*asks)
    await until(lambda: not rig.router._telemetry.in_flight)
    lines = [json.loads(one.message) for one in caplog.records if one.name == "kvferry.requests"]
    assert [line.get("request_id") for line in lines if "queue_ms" in line] == ["waits"]


async def test_no_request_stays_on_an_engine_that_has_left():
    async def request():
        async with engine.load.track(1):
            await hang(None)

    mirror = Mirror(send := [].append, ids := itertools.count())
    mirror.engines[0] = engine = MirroredEngine("http://127.0.0.1:1", "decode", 0, send, ids)
    mirror.pool.add(engine)
    requests = [asyncio.create_task(request())]
    await until(lambda: engine.outstanding)
    mirror.on_left(messages.EngineLeft(0))
    requests.append(asyncio.create_task(request()))  # Its plan came just before.
    await until(lambda: all(one.done() for one in requests))
    assert all(isinstance(one.exception(), TimeoutError) for one in requests)


@pytest.mark.parametrize(
    "count", [pytest.param(2, marks=pytest.mark.slow), pytest.param(4, marks=pytest.mark.long)]
)
async def test_clients_that_hang_up_at_any_point_leave_nothing_held(rig, count):
    async def client(rng):
        for _ in range(30):
            with suppress(TimeoutError):
                async with asyncio.timeout(rng.expovariate(30)):
                    await rig.ask(stream=True)

    rig.count = count
    await rig.start()
    await rig.heard_core(rig.decode, occupancy=Occupancy(10**6, 0, 0, 0, 4, 2048))
    await asyncio.gather(*(client(random.Random(seed)) for seed in range(16)))
    metrics, admission = await rig.metrics(), rig.router._fleet.admission
    assert metrics["requests_total", "/v1/completions", "499"]
    await until(lambda: not rig.router._telemetry.in_flight)
    assert not (
        admission.waiters or rig.router.gate.bodies.used_bytes or admission._running.total()
    )
    loads = [engine.load for engine in rig.pool.engines]
    assert {(one.seqs, one.sent_seqs, one.work, len(one.open)) for one in loads} == {(0, 0, 0, 0)}
    assert await rig.ask(stream=True) == (200, ROLE + TOKEN + END)


@pytest.mark.long
async def test_four_workers_share_a_burst_and_outlive_one_of_them(rig):
    rig.count = 4
    await rig.start(decode=2)
    rig.finish = asyncio.Event()
    for stub in rig.decodes:
        stub.behave = stream(TOKEN, wait_for(rig.finish), END)
    asks = [asyncio.create_task(rig.ask(stream=True)) for _ in range(200)]
    await until(lambda: sum(stub.active for stub in rig.decodes) == 200)
    lost = rig.spread[0]
    assert sum(rig.spread) == 200 and min(rig.spread) >= 40
    rig.workers[0].kill()
    await until(lambda: rig.router._telemetry.in_flight == 200 - lost)
    rig.finish.set()
    results = await asyncio.gather(*asks, return_exceptions=True)
    assert results.count((200, TOKEN + END)) == 200 - lost
    await until(lambda: not rig.router._telemetry.in_flight)
    assert {(one.load.seqs, one.outstanding) for one in rig.pool.engines} == {(0, 0)}


@pytest.mark.slow
async def test_a_prefix_draws_requests_from_every_worker(rig):
    await rig.start(prefill=3, decode=3)
    prompts = [random.Random(seed).randbytes(2000).hex() for seed in range(3)]
    for prompt in prompts:
        for _ in range(2):
            await rig.ask(prompt=prompt, headers={"Connection": "close"})
    for stubs in (rig.prefills, rig.decodes):
        seen = sorted([body["prompt"] for body in stub.bodies] for stub in stubs)
        assert seen == sorted([prompt] * 2 for prompt in prompts)


@pytest.mark.slow
async def test_discovery_orders_and_failures_reach_every_worker(rig, caplog):
    caplog.set_level(logging.INFO)

    async def ask_both():
        for stub in (*rig.decodes, guest):
            stub.raw_bodies.clear()
        assert {status for status, _ in await asyncio.gather(rig.ask(), rig.ask())} == {200}
        assert rig.spread == [1, 1]

    await rig.start()
    guest = await rig.add_stub()
    rig.pool.sync("dns", {guest.url: "decode"})
    await until(lambda: len(rig.pool.ready()) == 3)
    order = {"url": rig.decode.url, "draining": True}
    async with rig.http.post(admin.PATH, json=order, headers={"X-Api-Key": KEY.decode()}) as reply:
        assert (await reply.json())["engines"][0]["state"] == "draining"
    await ask_both()
    assert len(guest.bodies) == 2

    rig.workers[0].kill()
    await until(lambda: rig.router._telemetry.status("serving").faults)
    rig.pool.engines[1].draining = False
    rig.pool.sync("dns", {})
    await until(lambda: len(rig.pool.engines) == 2)
    await until(lambda: caplog.text.count("has started") == 3)
    await ask_both()
    assert len(rig.decode.bodies) == 2

    rig.prefill.script.append(answer(500, {}))
    await ask_both()
    status = await rig.status()
    assert status["retries"] == status["engines"][0]["failures"] == 1


@pytest.mark.slow
async def test_a_dead_engines_requests_are_aborted_in_every_worker(rig):
    await rig.start(decode=2)
    doomed, other = rig.pool.engines[1:]
    other.draining, rig.decode.behave = True, hang
    asks = [asyncio.create_task(rig.ask()) for _ in range(2)]
    await until(lambda: rig.decode.active == 2)
    assert rig.spread == [1, 1]
    other.draining, rig.decode.health = False, answer(503, {})
    doomed.mark_dead("its core is gone")
    assert {status for status, _ in await asyncio.gather(*asks)} == {200}
    assert len(rig.decodes[1].bodies) == 2 and set(rig.prefill.tickets[:2]) <= set(rig.cancelled)


@pytest.mark.slow
async def test_what_a_client_sends_cannot_break_a_workers_channel(rig):
    await rig.start()
    before = rig.workers
    assert (await rig.ask(n=10**18, model="m" * 10**6))[0] == 200
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.port)
    with closing(writer):
        writer.write(b"GET /v1/models HTTP/1.1\r\nHost: a\r\nX-Request-Id: \xff\xfe\r\n\r\n")
        assert b" 200 " in await reader.readline()
    await until(lambda: not rig.router._telemetry.in_flight)
    status = await rig.status()
    assert (status["requests"], status["errors"], rig.workers) == (2, 0, before)


@pytest.mark.slow
async def test_a_drain_moves_a_workers_stream():
    class Rig(WithWorkers, JournalRig):
        pass

    async with Rig() as rig:
        await rig.start()
        asking = await rig.begin()
        rig.engines[1].draining = True
        await rig.get("/status")  # By its answer, every worker knows of the drain.
        rig.drain()
        assert text_of(await asking) == counted(range(6))
        assert (await rig.get("/status"))[1]["moves"] == 1
        await until(lambda: rig.engines[1].health.drain == "drained")


@pytest.mark.slow
async def test_workers_know_what_sglang_engines_have_said_of_themselves():
    class Rig(WithWorkers, SglangRig):
        pass

    async with Rig() as rig:
        await rig.start()
        assert (await rig.ask())[0] == 200
        port = rig.pool.engines[0].info.details.bootstrap_port
        assert rig.decode.bodies[0]["bootstrap_port"] == port


def test_workers_take_from_one_retry_budget():
    with open(memfd_create("budget")) as file:
        one, other = (SharedRetryBudget(file.fileno(), 0) for _ in range(2))
        assert sum(budget.take(0) for budget in [one, other] * int(BURST)) == BURST
        for _ in range(10):
            one.on_request()
        one.deposit()
        assert [other.take(0) for _ in range(3)] == [True, True, False]
        assert one.take(0.1) and not other.take(0.05)
