"""Engines that fail, refuse or fall silent, and clients that hang up."""

import asyncio
import dataclasses
import json
import math

import pytest

from kvferry.router import Probing
from tests.router.stubs import (
    ABORT,
    CHAT,
    DONE,
    END,
    QUICK_PROBES,
    ROLE,
    TOKEN,
    WHOLE,
    answer,
    drop,
    hang,
    stream,
    until,
    wait_for,
)

# So that a request, and not a probe, is the first to meet a dead engine.
ONE_PROBE = Probing(ready_interval_s=3600)
MARK = {"return_token_ids": True}
BROKEN = answer(500, {"error": {"message": "at http://10.1.2.3:8100", "code": 500}})
ABORTED = answer(200, {"choices": [{"text": "", "finish_reason": "abort"}]})
ERROR_EVENT = b'data: {"error":{"message":"boom","code":500}}\n\n'
EARLY_FAULTS = {
    "500": BROKEN,
    "redirect": answer(307, {}),
    "dropped": drop,
    "aborted": ABORTED,
    "empty stream": stream(),
    "cut after the role": stream(ROLE, drop),
    "cut in the first event": stream(TOKEN[:20], drop),
    "aborted stream": stream(ROLE, ABORT, DONE),
    "error event": stream(ERROR_EVENT, DONE),
}


def ticket_of(body):
    return body.get("kv_transfer_params", {}).get("ticket")


@pytest.mark.parametrize("fault", [BROKEN, drop, ABORTED, answer(200, [])])
async def test_a_failed_prefill_is_tried_on_another_engine(rig, fault):
    await rig.start(prefill=2)
    rig.prefill.script.append(fault)
    assert (await rig.ask())[0] == 200
    assert [ticket_of(body) for body in rig.decode.bodies] == rig.prefills[1].tickets
    first, second = (stub.bodies[0]["kv_transfer_params"]["handoff"] for stub in rig.prefills)
    assert first != second


@pytest.mark.parametrize("fault", [BROKEN, stream(ERROR_EVENT, DONE)], ids=["500", "event"])
async def test_a_request_that_every_engine_fails_cools_none_down(rig, monkeypatch, fault):
    monkeypatch.setattr("kvferry.router.request.retry.NOTICE_S", 0)
    await rig.start(decode=5, min_handoff_tokens=99)
    for _ in range(3):
        for stub in rig.decodes:
            stub.script.append(fault)
        assert (await rig.ask(stream=True))[0] == 502
        while not all(json.loads(stub.raw_bodies[-1]).get("good") for stub in rig.decodes):
            assert (await rig.ask(good=True))[0] == 200
    healths = [engine.health for engine in rig.pool.engines[1:]]
    assert [(one.failures, one.cools_until_s) for one in healths] == [(3, -math.inf)] * 5


async def test_an_engine_that_answers_only_500_cools_down(rig):
    await rig.start(decode=2, min_handoff_tokens=99)
    rig.decode.behave, broken = BROKEN, rig.pool.engines[1]
    for number in range(20):
        assert (await rig.ask(prompt=str(number)))[0] == 200
        assert (broken.health.cools_until_s > 0) == (broken.health.failures >= 3)
    assert broken.health.failures >= 3


@pytest.mark.parametrize(("dead", "alive"), [("prefill", "decode"), ("decode", "prefill")])
async def test_with_one_role_gone_the_other_does_it_all(rig, dead, alive):
    await rig.start(probing=ONE_PROBE)
    await getattr(rig, dead).stop()
    assert await rig.ask(stream=True) == (200, ROLE + TOKEN + END)
    assert getattr(rig, alive).bodies[-1] == {"prompt": "a", "stream": True} | MARK
    assert rig.cancelled == rig.prefill.tickets
    assert [engine.role for engine in rig.pool.ready()] == [alive]
    assert (await rig.get("/health"))[0] == (await rig.get("/v1/models"))[0] == 200


@pytest.mark.parametrize("fault", EARLY_FAULTS.values(), ids=EARLY_FAULTS)
async def test_a_decode_that_fails_before_its_first_token_is_retried_as_a_new_handoff(rig, fault):
    await rig.start(decode=2)
    rig.decode.script.append(fault)
    assert await rig.ask(CHAT, stream=True) == (200, ROLE + TOKEN + END)
    first, second = rig.prefill.tickets
    assert [ticket_of(stub.bodies[0]) for stub in rig.decodes] == [first, second]
    assert rig.cancelled == [first]


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_one_dropped_connection_costs_neither_the_engine_nor_the_handoff(rig, role):
    await rig.start()
    getattr(rig, role).script.append(drop)
    assert (await rig.ask())[0] == 200
    assert ticket_of(rig.decode.bodies[-1]) == rig.prefill.tickets[-1]
    assert len(rig.pool.ready()) == 2


async def test_retries_have_a_budget_and_the_error_names_no_address(rig):
    await rig.start(decode=4, max_attempts=2)
    for stub in rig.decodes:
        stub.script.append(BROKEN)
    status, body = await rig.ask()
    assert (status, json.loads(body)["error"]["code"]) == (502, "engine_failed")
    assert b"10.1.2.3" not in body and b"127.0.0.1" not in body
    assert sum(len(stub.bodies) for stub in rig.decodes) == 2
    assert rig.cancelled == rig.prefill.tickets


async def test_with_no_engine_the_answer_is_503_until_they_return(rig):
    await rig.start(probing=QUICK_PROBES)
    for stub in (rig.prefill, rig.decode):
        await stub.stop()
    await until(lambda: not rig.pool.ready())
    status, body = await rig.ask()
    assert (status, json.loads(body)["error"]["code"]) == (503, "no_engine")
    assert (await rig.get("/health"))[0] == 503

    for stub in (rig.prefill, rig.decode):
        await stub.restart()
    await until(lambda: len(rig.pool.ready()) == 2)
    assert (await rig.ask())[0] == 200
    assert ticket_of(rig.decode.bodies[0])


async def test_an_unhealthy_engine_gets_no_requests(rig):
    await rig.start(decode=2, probing=QUICK_PROBES)
    rig.decode.health = answer(503, {})
    await until(lambda: len(rig.pool.ready()) == 2)
    for _ in range(3):
        await rig.ask()
    assert not rig.decode.bodies


async def test_a_request_does_not_wait_for_ever_on_a_frozen_engine(rig):
    await rig.start(probing=dataclasses.replace(QUICK_PROBES, timeout_s=1, cut_after_s=1))
    rig.prefill.script.append(hang)
    ask = asyncio.create_task(rig.ask())
    await until(lambda: rig.prefill.active)
    rig.prefill.health = hang
    assert (await ask)[0] == 200


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_refusal_is_that_of_the_clients_own_body(rig, role):
    async def refuse_quoting(request):
        return await answer(422, {"input": await request.json()})(request)

    await rig.start()
    getattr(rig, role).script.append(refuse_quoting)
    rig.decode.script.append(refuse_quoting)
    status, body = await rig.ask(max_tokens=7)
    assert (status, json.loads(body)) == (422, {"input": {"prompt": "a", "max_tokens": 7}})
    assert rig.cancelled == rig.prefill.tickets
    assert [engine.failures for engine in rig.pool.engines] == [0, 0]


@pytest.mark.parametrize(
    "ending",
    [(), (drop,), (TOKEN[:25], drop), (ABORT, DONE), (ERROR_EVENT, DONE)],
    ids=["ends early", "cut", "cut in an event", "aborted", "engine's error"],
)
async def test_without_resuming_a_broken_stream_ends_with_an_error_event(rig, ending):
    await rig.start(resume=False)
    seen = asyncio.Event()
    rig.decode.script.append(stream(TOKEN, wait_for(seen), *ending))
    async with rig.http.post(CHAT, json={"stream": True}) as response:
        assert await response.content.readexactly(len(TOKEN)) == TOKEN
        seen.set()
        rest = await response.content.read()
    assert json.loads(rest.removeprefix(b"data: ").removesuffix(DONE))["error"]["message"]
    assert rest.endswith(DONE)
    assert rig.cancelled == rig.prefill.tickets
    assert len(rig.decode.bodies) == 1


@pytest.mark.parametrize(
    ("role", "act"),
    [
        ("prefill", hang),
        ("decode", hang),
        ("decode", stream(hang)),
        ("decode", stream(TOKEN, hang)),
    ],
    ids=["in prefill", "before decode's headers", "before the first token", "in mid-stream"],
)
async def test_a_hang_up_closes_the_request_and_cancels_the_offer(rig, role, act):
    await rig.start()
    stub = getattr(rig, role)
    stub.script.append(act)
    ask = asyncio.create_task(rig.ask(stream=True))
    await until(lambda: stub.active)
    ask.cancel()
    await until(lambda: not stub.active and rig.cancelled == rig.prefill.tickets)
    assert [(engine.outstanding, engine.failures) for engine in rig.pool.engines] == [(0, 0)] * 2
    assert len(rig.prefill.bodies) == 1


@pytest.mark.parametrize(
    ("act", "is_kept"),
    [
        (stream(TOKEN, END), True),
        (answer(400, {}), True),
        (answer(500, {}), False),
        (stream(b'data: {"error":{"code":400}}\n\n' + DONE), False),
    ],
    ids=["an answer", "a refusal", "500", "a refused stream"],
)
async def test_a_connection_that_the_engine_may_yet_close_is_not_used_again(rig, act, is_kept):
    async def noting(request):
        transports.append(request.transport)
        return await act(request)

    transports = []
    await rig.start(probing=ONE_PROBE)
    rig.decode.script.extend([noting] * 20)
    for _ in range(2):
        await rig.ask(stream=True)
    assert len(transports) >= 2
    assert (len(set(transports)) < len(transports)) == is_kept


@pytest.mark.parametrize(("status", "is_kept"), [(200, True), (503, True), (500, False)])
async def test_a_probes_connection_is_not_used_again_after_a_500(rig, status, is_kept):
    async def noting(request):
        transports.append(request.transport)
        return await answer(status, {})(request)

    transports = []
    await rig.start(probing=QUICK_PROBES)
    rig.decode.health = noting
    await until(lambda: len(transports) >= 10)
    assert (len(set(transports)) < len(transports)) == is_kept


@pytest.mark.parametrize("streams", [False, True])
async def test_what_a_batch_has_left_of_its_offers_is_cancelled(rig, streams):
    await rig.start()
    for prompt in (["a"], ["a", "b"]):
        assert (await rig.ask(prompt=prompt, stream=streams))[0] == 200
    await until(lambda: rig.cancelled)
    assert rig.cancelled == rig.prefill.tickets[1:]


async def test_a_stopping_router_lets_a_stream_finish(rig):
    await rig.start(grace_s=3600)
    finish = asyncio.Event()
    rig.decode.script.append(stream(TOKEN, wait_for(finish), END))
    async with rig.http.post(CHAT, json={"stream": True}) as response:
        stopping = asyncio.create_task(rig.server.aclose())
        await until(lambda: rig.router._draining)
        assert (await rig.get("/health"))[0] == (await rig.ask())[0] == 503
        assert (await rig.get("/status"))[1]["state"] == "draining"
        finish.set()
        assert await response.read() == TOKEN + END
    await stopping


async def test_a_stream_that_outlasts_the_routers_grace_ends_with_an_error_event(rig):
    await rig.start(grace_s=0)
    rig.decode.script.append(stream(TOKEN, hang))
    async with rig.http.post(CHAT, json={"stream": True}) as response:
        await rig.server.aclose()
        assert b'"code":"stream_cut"' in await response.read()


@pytest.mark.parametrize(
    ("reply", "status"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(WHOLE).encode(), 200),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{}", 502),
        (b"SSH-2.0-not-an-engine\r\n", 502),
        (b"HTTP/1.1 200 OK\r\nX: " + b"x" * 200_000, 502),
    ],
    ids=["ended by closing", "short", "not HTTP", "endless header"],
)
async def test_odd_http_from_an_engine(rig, reply, status):
    async def raw(request):
        request.transport.write(reply)
        await drop(request)

    await rig.start(max_attempts=2)
    for stub in (rig.prefill, rig.decode):
        stub.script.extend([raw] * 2)
    assert (await rig.ask(prompt_logprobs=1))[0] == status


async def test_events_keep_their_order_between_the_short_cut_and_the_slow_way(rig):
    """Whole events, halves, and bursts that the client does not read at once, mixed."""
    sent = [
        b'data: {"choices":[{"text":"%d%b"}]}\n\n' % (i, b"x" * (i % 9 * 20_000))
        for i in range(300)
    ]
    steps = []
    for index, event in enumerate(sent):
        for part in (event[:9], event[9:]) if index % 4 == 0 else (event,):
            steps += [part, lambda _: asyncio.sleep(0)]
    await rig.start()
    rig.decode.script.append(stream(*steps, END))
    assert await rig.ask(stream=True) == (200, b"".join(sent) + END)
