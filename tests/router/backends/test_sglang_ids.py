"""SGLang aborts by the start of an id, so a client's own id reaches it only with a suffix."""

import asyncio
import json
from itertools import permutations

import pytest
from aiohttp import web

from tests.router.stubs import COMPLETIONS, hang, wait_for


async def test_no_id_is_the_start_of_another(sglang):
    await sglang.start()
    _, data = await sglang.ask("/generate", text=["a"] * 12, rid="x")
    assert [one["meta_info"]["id"] for one in json.loads(data)] == [f"x_{n}" for n in range(12)]
    for rid in ("x", "x", ""):
        assert json.loads((await sglang.ask(rid=rid))[1])["id"] == rid
    assert json.loads((await sglang.ask(rid=["x"]))[1])["id"] == ["x"]
    for stub in (sglang.prefill, sglang.decode):
        *ids, [listed] = (body["rid"] for body in stub.bodies)
        assert not any(one.startswith(other) for one, other in permutations([*ids, listed], 2))


@pytest.mark.parametrize("path", [COMPLETIONS, "/v1/chat/completions", "/generate"])
async def test_every_event_has_the_clients_id(sglang, path):
    await sglang.start()
    go_on = asyncio.Event()
    sglang.decode.holds.append((2, wait_for(go_on)))
    prompts = {"messages": [{"content": "a"}]} if "chat" in path else {"prompt": "a", "text": "a"}
    async with sglang.http.post(path, json=prompts | {"rid": "é", "stream": True}) as reply:
        go_on.set()  # So the rest comes when the router could pass it on unread.
        events = [json.loads(part[6:]) for part in (await reply.read()).split(b"\n\n")[:-2]]
    assert len(events) >= 16 and {one.get("meta_info", one)["id"] for one in events} == {"é"}
    assert sglang.decode.bodies[0]["rid"].startswith("é-")


async def test_a_route_of_one_engine_gets_a_suffix_too(sglang):
    async def echo(request):
        return web.json_response({"id": (await request.json())["rid"]})

    await sglang.start()
    for stub in (sglang.prefill, sglang.decode):
        stub.script.append(echo)
    body, headers = {"input": "a", "rid": "a"}, {"X-Override-Rid": "a"}
    async with sglang.http.post("/v1/embeddings", json=body, headers=headers) as reply:
        assert await reply.json() == {"id": "a"}
    asked = sglang.prefill if sglang.prefill.bodies else sglang.decode
    assert asked.bodies[0]["rid"].startswith("a-") and "X-Override-Rid" not in asked.headers[0]


async def test_a_responses_id_gets_a_suffix_too(sglang):
    async def echo(request):
        id = (await request.json())["request_id"]
        return web.json_response({"id": id, "object": "response", "status": "completed"})

    await sglang.start()
    sglang.prefill.script.append(hang)
    sglang.decode.script.append(echo)
    status, data = await sglang.ask("/v1/responses", input="a", request_id="r")
    assert (status, json.loads(data)["id"]) == (200, "r")
    assert sglang.decode.bodies[0]["request_id"].startswith("r-")
