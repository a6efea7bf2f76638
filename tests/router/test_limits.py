"""The router's limits on body bytes and descriptors."""

import asyncio
import gc
import gzip
import io
import json
import random
import resource
import select
import socket
import subprocess
import sys
from collections import Counter
from urllib.parse import urlsplit

import aiohttp
import pytest

from kvferry.router.api.large_body import LARGE_BYTES
from tests.router.stubs import COMPLETIONS, END, TOKEN, answer, stream, until, wait_for


async def post(rig, size, chunked=False):
    data = json.dumps({"prompt": "a" * size, "stream": True}).encode()

    async def chunks():
        for at in range(0, len(data), 1 << 16):
            yield data[at : at + (1 << 16)]

    async with rig.http.post(COMPLETIONS, data=chunks() if chunked else io.BytesIO(data)) as reply:
        return reply.status, await reply.read()


@pytest.mark.parametrize("chunked", [False, True])
async def test_large_bodies_take_turns_and_hold_up_no_small_one(rig, chunked):
    size = 2 * LARGE_BYTES
    await rig.start(max_body_bytes=size + 100, max_buffered_bytes=3 * size)
    rig.decode.script.extend([stream(TOKEN, wait_for(finish := asyncio.Event()), END)] * 2)
    asks = [asyncio.create_task(post(rig, size, chunked)) for _ in range(3)]
    await until(lambda: rig.decode.active == 2 and rig.router.gate.bodies.line.locked())
    assert (await rig.ask())[0] == 200 and len(rig.decode.bodies) == 3
    finish.set()
    assert {status for status, _ in await asyncio.gather(*asks)} == {200}
    assert Counter(len(body["prompt"]) for body in rig.decode.bodies) == {size: 3, 1: 1}
    bodies = rig.router.gate.bodies
    await until(lambda: bodies.used_bytes == bodies.large_bytes == 0)


@pytest.mark.parametrize("size", [600, 2 * LARGE_BYTES])
async def test_a_body_that_finds_no_room_is_refused(rig, size):
    await rig.start(max_buffered_bytes=1000, queue_timeout_s=0.05)
    rig.decode.script.append(stream(TOKEN, wait_for(finish := asyncio.Event()), END))
    first = asyncio.create_task(post(rig, size))
    await until(lambda: rig.decode.active)
    status, body = await post(rig, size)
    assert status == 503 and b"too many request bodies" in body
    finish.set()
    assert (await first)[0] == 200


async def test_an_engine_may_refuse_a_large_body_before_it_has_read_it(rig):
    await rig.start()
    for stub in (rig.prefill, rig.decode):
        stub._generate = answer(413, {})
        await stub.stop(), await stub.restart()
    await until(lambda: len(rig.pool.ready()) == 2)
    assert (await post(rig, 8 * LARGE_BYTES))[0] == 413


async def start_with_descriptors(rig, limit, prefill, decode):
    """A router in a process of its own. Returns its URL and a client."""
    flags = ["--prefill", prefill.url, "--decode", decode.url, "--port", "0"]
    router = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "kvferry", "router", *flags),
        stderr=subprocess.PIPE,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit)),
    )
    rig.push_async_callback(router.wait)
    rig.callback(router.kill)
    log = b""
    while log.count(b"is ready") < 2 or b"serving at" not in log:
        log += await router.stderr.readuntil()
    rig.callback(asyncio.create_task(router.stderr.read()).cancel)
    url = log.partition(b"serving at ")[2].partition(b"/v1")[0].decode()
    connector = aiohttp.TCPConnector(limit=0)
    return url, await rig.enter_async_context(aiohttp.ClientSession(url, connector=connector))


async def test_with_few_descriptors_every_client_gets_an_answer(rig):
    prefill, decode = await rig.add_stub(), await rig.add_stub()
    decode.behave = stream(TOKEN, wait_for(finish := asyncio.Event()), END)
    _, http = await start_with_descriptors(rig, 128, prefill, decode)
    # In a process with vLLM, a collection can take as long as a new connection may be idle.
    gc.disable()
    rig.callback(gc.enable)

    async def ask():
        async with http.post(COMPLETIONS, json={"prompt": "a", "stream": True}) as reply:
            await reply.read()
            return reply.status

    asks = [asyncio.create_task(ask()) for _ in range(400)]
    await until(lambda: sum(one.done() for one in asks) + decode.active == 400)
    finish.set()
    counts = Counter(await asyncio.gather(*asks))
    assert counts.keys() == {200, 503} and counts[200] >= 20
    async with http.get("/status") as reply:
        assert not (await reply.json())["faults"]


async def test_the_pump_leaves_descriptors_for_every_stream_within_the_limits(rig):
    prefill, decode = await rig.add_stub(), await rig.add_stub()
    decode.behave = stream(TOKEN, wait_for(finish := asyncio.Event()), END)
    url, http = await start_with_descriptors(rig, 512, prefill, decode)
    address, replies = ("127.0.0.1", urlsplit(url).port), []
    # The limits are 229 connections and 152 requests.
    idle = [rig.enter_context(socket.create_connection(address)) for _ in range(75)]
    body = {"prompt": "a", "stream": True, "return_token_ids": True}  # So no event is changed.
    for _ in range(150):
        replies.append(await rig.enter_async_context(http.post(COMPLETIONS, json=body)))
        assert replies[-1].status == 200, len(replies)
    assert not select.select(idle, [], [], 0)[0], "idle connections were closed to make room"
    finish.set()
    assert {await reply.read() for reply in replies} == {TOKEN + END}


async def test_a_large_compressed_body_does_not_wait_for_its_own_bytes(rig):
    await rig.start(max_buffered_bytes=4 * LARGE_BYTES, queue_timeout_s=1)
    prompt = random.Random(0).randbytes(LARGE_BYTES).hex()
    data = io.BytesIO(gzip.compress(json.dumps({"prompt": prompt}).encode(), 1))
    async with rig.http.post(COMPLETIONS, data=data, headers={"Content-Encoding": "gzip"}) as reply:
        assert reply.status == 200 and rig.decode.bodies[0]["prompt"] == prompt


async def test_idle_connections_make_way_and_a_stream_does_not(rig, monkeypatch):
    monkeypatch.setattr("kvferry.router.limits.spare_files", lambda _: 8)
    monkeypatch.setattr("kvferry.router.server._IDLE_S", 0.2)
    await rig.start()
    rig.decode.script.append(stream(TOKEN, wait_for(finish := asyncio.Event()), END))
    streaming = asyncio.create_task(rig.ask(stream=True))
    await until(lambda: rig.decode.active)
    for _ in range(3):
        rig.enter_context(socket.create_connection(rig.listener.getsockname()))
    assert (await rig.get("/health"))[0] == 200
    finish.set()
    assert await streaming == (200, TOKEN + END)
