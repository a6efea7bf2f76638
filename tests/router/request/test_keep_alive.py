"""Comments on an idle stream, at each stage of its request."""

import asyncio
import json
import os

import pytest

from kvferry.router.api import sse
from kvferry.router.upstream.pump import Pump
from tests.router.stubs import (
    CHAT,
    COMPLETIONS,
    DONE,
    END,
    ROLE,
    TOKEN,
    answer,
    drop,
    stream,
    until,
    wait_for,
)
from tests.router.upstream.test_tap import RawStream, framed, token, unframed
from tests.router.workers.rig import WorkersRig
from tests.router.workers.test_sharing import ONE_AT_A_TIME

COMMENT, LAST_CHUNK = b": keep-alive\n\n", b"0\r\n\r\n"
OFTEN = {"sse_keep_alive_interval_s": 0.01}
STREAMED = {"prompt": "a", "stream": True}


def after(event, act):
    async def delayed(request):
        await event.wait()
        return await act(request)

    return delayed


async def read_to(response, last):
    """The events before `last`, less the comments."""
    events = []
    async with asyncio.timeout(30):
        while (event := await response.content.readuntil(b"\n\n")) != last:
            assert event
            events += [event] * (event != COMMENT)
    return events


async def rest_of(response):
    return (await response.read()).replace(COMMENT, b"")


async def check_every_stage(rig):
    prefilled, failed, went_on = (asyncio.Event() for _ in range(3))
    rig.prefill.script.append(after(prefilled, rig.prefill.behave))
    rig.decode.script.extend([after(failed, drop), stream(TOKEN, wait_for(went_on), TOKEN, END)])
    async with rig.http.post(CHAT, json=STREAMED) as response:
        assert (response.status, response.content_type) == (200, "text/event-stream")
        assert await read_to(response, COMMENT) == []
        prefilled.set()
        await until(lambda: rig.decode.active)
        assert await read_to(response, COMMENT) == []
        failed.set()
        assert await read_to(response, TOKEN) == []
        assert await read_to(response, COMMENT) == await read_to(response, COMMENT) == []
        went_on.set()
        assert await rest_of(response) == TOKEN + END
    assert (await rig.get("/status"))[1]["retries"] == 1


async def test_comments_cover_prefill_a_failover_and_a_pause_between_tokens(rig):
    await rig.start(**OFTEN)
    await check_every_stage(rig)


@pytest.mark.slow
async def test_workers_write_them_too_and_also_in_the_queue():
    async with WorkersRig() as rig:
        await rig.start(allowed_origins=("*",), **OFTEN)
        await check_every_stage(rig)
        (await rig.heard_core(rig.decode)).say(occupancy=ONE_AT_A_TIME)
        await until(lambda: rig.pool.engines[1].load.occupancy == ONE_AT_A_TIME)
        held = await rig.hold(1)
        async with rig.http.post(CHAT, json=STREAMED, headers={"Origin": "null"}) as response:
            assert response.headers["Access-Control-Allow-Origin"] == "*"
            await until(lambda: rig.router._fleet.admission.waiters)
            assert await read_to(response, COMMENT) == await read_to(response, COMMENT) == []
            rig.finish.set()
            assert await rest_of(response) == TOKEN + END
        await asyncio.gather(*held)


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages"])
async def test_a_late_refusal_is_an_error_event_and_is_counted_by_its_status(rig, path):
    await rig.start(min_handoff_tokens=99, **OFTEN)
    refused, error = asyncio.Event(), {"message": "too\nlong", "param": "prompt", "code": 400}
    rig.decode.behave = after(refused, answer(400, {"error": error}))
    async with rig.http.post(path, json=STREAMED | {"stream": "yes"}) as response:
        refused.set()
        data = await rest_of(response)
    assert sse.names(data) == [b"error"] * (path != CHAT) and data.endswith(DONE) == (path == CHAT)
    assert error.items() <= json.loads(sse.payloads(data)[0])["error"].items()
    assert (await rig.metrics())["requests_total", path, "400"] == 1


async def test_a_late_error_of_the_router_keeps_its_code(rig):
    await rig.start(min_handoff_tokens=99, max_attempts=1, **OFTEN)
    rig.decode.script.append(after(failed := asyncio.Event(), answer(500, {})))
    async with rig.http.post(CHAT, json=STREAMED) as response:
        failed.set()
        error, done = sse.payloads(await rest_of(response))
    assert (json.loads(error)["error"]["code"], done) == ("engine_failed", b"[DONE]")
    assert (await rig.get("/status"))[1]["errors"] == 1


async def test_a_quick_refusal_keeps_its_status_and_a_quick_stream_gets_no_comment(rig):
    await rig.start(min_handoff_tokens=99, sse_keep_alive_interval_s=600)
    rig.decode.script.extend([answer(400, {})] * 2)
    assert await rig.ask(stream=True) == (400, b"{}")
    assert await rig.ask(stream=True) == (200, ROLE + TOKEN + END)
    assert not any("_keep_writing" in repr(task) for task in asyncio.all_tasks())


@pytest.mark.parametrize(("path", "streams"), [(CHAT, False), ("/tokenize", True)])
async def test_a_reply_that_is_no_stream_gets_none(rig, path, streams):
    await rig.start(**OFTEN)
    rig.decode.script.append(after(ended := asyncio.Event(), answer(400, {})))
    rig.decode.script.extend([stream(TOKEN, wait_for(ended), END), answer(400, {})])
    whole = asyncio.create_task(rig.ask(path, stream=streams))
    await until(lambda: rig.decode.active)
    async with rig.http.post(CHAT, json=STREAMED) as response:  # As a clock.
        await read_to(response, TOKEN), await read_to(response, COMMENT)
        ended.set()
        assert await whole == (400, b"{}")


async def test_merged_choices_share_the_comments(sglang):
    await sglang.start(**OFTEN)
    fields = STREAMED | {"n": 2, "max_tokens": 3}
    for last, reply in ((sglang.decode.behave, b'"index":1'), (answer(400, {"a": 1}), b'"a":1')):
        sglang.decode.script.append(after(began := asyncio.Event(), last))
        async with sglang.http.post(COMPLETIONS, json=fields) as response:
            began.set()
            data = await rest_of(response)
        assert reply in data.replace(b": ", b":") and data.endswith(DONE)


async def test_no_comment_splits_an_event_that_the_pump_has_half_written(monkeypatch):
    # So the pump's streams stay as it has left them, until a comment is due.
    monkeypatch.setattr(Pump, "_on_notices", lambda _, notices: os.read(notices, 4096))
    halves, reclaim = [], Pump.reclaim

    def noting(pump, engine):
        halves.append((pumped := reclaim(pump, engine)).unsent)
        return pumped

    monkeypatch.setattr(Pump, "reclaim", noting)
    async with RawStream() as raw, asyncio.timeout(60):
        await raw.connect(send_bytes=4096, **OFTEN)
        data, tokens = b"", []
        while not any(halves):
            for _ in range(8):  # More than the client's socket has room for.
                tokens.append(token(len(tokens), 15_000))
                await raw.send(framed(tokens[-1]))
                await asyncio.sleep(0.002)
            while tokens[-1] not in data:
                data += await raw.loop.sock_recv(raw.client, 1 << 20)
        await raw.send(framed(END) + LAST_CHUNK)
        while not data.endswith(LAST_CHUNK):
            data += await raw.loop.sock_recv(raw.client, 1 << 20)
        events = sse.events(unframed(data.partition(b"\r\n\r\n")[2]))
    assert [one for one in events if one != COMMENT] == [TOKEN, *tokens, *sse.events(END)]
