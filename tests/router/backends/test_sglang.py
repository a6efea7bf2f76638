"""SGLang engines behind the router: rooms, retries, and who is paired. Stubs, for their faults."""

import asyncio
import json
from collections import Counter

import pytest
from aiohttp import web

from kvferry.router.admin import control
from kvferry.router.api.errors import ApiError
from kvferry.router.api.sse import named
from tests.router.sglang_stubs import BOOTSTRAP_PORT, FAILED, continued, error, error_event
from tests.router.stubs import COMPLETIONS, DONE, END, answer, drop, hang, stream, until

ANSWER = continued("a", 16)


def text_of(reply):
    assert reply[0] == 200, reply
    return json.loads(reply[1])["choices"][0]["text"]


def rooms(stub):
    return [body["bootstrap_room"] for body in stub.bodies]


async def test_prefill_and_decode_get_our_room_whatever_the_client_sends(sglang):
    await sglang.start()
    theirs = {"bootstrap_host": "theirs", "bootstrap_port": 1, "bootstrap_room": 0}
    theirs |= {"routed_dp_rank": 5, "disagg_prefill_dp_rank": 5}
    headers = {"X-Override-Bootstrap-Room": "0", "X-Data-Parallel-Rank": "5", "traceparent": "t"}
    own = {"prompt": "a", "temperature": 0.5, "logprobs": 2}
    async with sglang.http.post(COMPLETIONS, json=own | theirs, headers=headers) as reply:
        assert text_of((reply.status, await reply.read())) == ANSWER
    [room] = rooms(sglang.prefill)
    ours = {"bootstrap_host": "127.0.0.1", "bootstrap_port": BOOTSTRAP_PORT, "bootstrap_room": room}
    assert 0 < room < 1 << 63 and sglang.prefill.bodies == sglang.decode.bodies == [own | ours]
    for stub in (sglang.prefill, sglang.decode):
        assert [name for name in headers if name in stub.headers[0]] == ["traceparent"]
    _, status = await sglang.get("/status")
    assert status["handoffs"] == 1
    assert [(one["kind"], one["cache_usage"]) for one in status["engines"]] == [
        ("sglang", 0.25)
    ] * 2


@pytest.mark.parametrize("streams", [False, True])
async def test_a_failed_handoff_is_counted_and_retried_in_a_new_room(sglang, streams):
    await sglang.start(prefill=2)
    failure = stream(error_event(500, FAILED), DONE) if streams else answer(500, error(500, FAILED))
    sglang.decode.script.append(failure)
    if streams:
        assert (await sglang.streamed(COMPLETIONS, rid="mine"))[0] == [ANSWER]
    else:
        assert text_of(await sglang.ask(rid="mine")) == ANSWER
    first, second = rooms(sglang.decode)
    assert first != second and rooms(sglang.prefills[1]) == [second]
    assert [body.get("rid", "")[:5] for body in sglang.decode.bodies] == ["mine-", ""]
    await until(lambda: not sglang.prefill.active)

    # The engine counts it too, and it must not show twice.
    sglang.decode.metrics += 'kvferry_pulls_total{outcome="checksum"} 1\n'
    sglang.decode.metrics += 'kvferry_pulls_total{outcome="ok"} 1\n'
    await until(lambda: sglang.router._telemetry.status("serving").pulls.get("ok"))
    _, status = await sglang.get("/status")
    assert (status["pulls"], status["retries"]) == ({"checksum": 1, "ok": 1}, 1)
    async with sglang.http.get("/metrics") as reply:
        assert 'handoffs_total{outcome="failed",reason="checksum"} 1.0' in await reply.text()


@pytest.mark.parametrize("streams", [False, True])
async def test_a_failed_handoff_is_found_in_a_response_too(sglang, streams):
    await sglang.start(max_attempts=1)
    failed = {"response": {"error": {"code": "server_error", "message": FAILED}}}
    events = named("response.created", {}), named("response.failed", failed)
    refusal = b'{"error":{"message":"500: %b"}}' % FAILED.encode()

    async def whole(_):
        return web.Response(status=400, body=refusal)

    sglang.prefill.script.append(hang)
    sglang.decode.script.append(stream(*events) if streams else whole)
    assert (await sglang.ask("/v1/responses", stream=streams))[0] == 502
    assert (await sglang.get("/status"))[1]["pulls"]["checksum"] == 1


async def test_the_reason_is_that_of_the_engine_which_knows_it(sglang):
    await sglang.start()
    echo = "Prefill transfer failed with exception kvferry cancelled: the pull was given up"

    async def later(request):
        await until(lambda: sglang.prefill.bodies and not sglang.pool.engines[0].outstanding)
        return await answer(500, error(500, FAILED))(request)

    sglang.prefill.script.append(answer(500, error(500, echo)))
    sglang.decode.script.append(later)
    assert text_of(await sglang.ask()) == ANSWER
    assert +Counter(sglang.router._telemetry.status("serving").pulls) == {"checksum": 1}


async def test_handoffs_that_always_fail_end_in_an_error_that_names_no_engine(sglang):
    await sglang.start(prefill=2, decode=2, max_attempts=2)
    for stub in (*sglang.prefills, *sglang.decodes):
        stub.script.append(answer(500, error(500, f"{FAILED} at 127.0.0.1")))
    status, body = await sglang.ask()
    assert status == 502 and b"engine_failed" in body and b"127.0.0.1" not in body
    assert (await sglang.get("/status"))[1]["pulls"]["checksum"] == 2


@pytest.mark.parametrize("role", ["prefills", "decodes"])
@pytest.mark.parametrize("fault", ["dies", "freezes"])
async def test_a_request_moves_when_either_engine_is_lost(sglang, role, fault):
    await sglang.start(prefill=2, decode=2)
    lost = getattr(sglang, role)[0]
    lost.script.append(hang)
    asking = asyncio.create_task(sglang.ask())
    await until(lambda: sglang.prefill.active and sglang.decode.active)
    if fault == "dies":
        await lost.stop()
    else:
        next(one for one in sglang.pool.engines if one.url == lost.url).mark_dead("it is silent")
    assert text_of(await asking) == ANSWER
    await until(lambda: not sglang.prefill.active and not sglang.decode.active)


async def test_a_request_waits_for_a_prefill_that_comes_back_with_another_port(sglang):
    await sglang.start()
    sglang.prefill.script.append(hang)
    asking = asyncio.create_task(sglang.ask())
    await until(lambda: sglang.prefill.active)
    await sglang.prefill.stop()
    await until(lambda: len(sglang.pool.ready()) == 1)
    assert (await sglang.get("/health"))[0] == (await sglang.ask())[0] == 503
    sglang.prefill.info["disaggregation_bootstrap_port"] = 9000
    await sglang.prefill.restart()
    assert text_of(await asking) == ANSWER
    assert sglang.decode.bodies[-1]["bootstrap_port"] == 9000


async def test_an_answer_that_has_begun_does_not_need_its_prefill_request(sglang):
    await sglang.start()
    engine, token = sglang.pool.engines[0], b'data: {"choices":[{"index":0,"text":"x"}]}\n\n'
    sglang.prefill.script.append(hang)
    sglang.decode.script.append(stream(token, lambda _: until(lambda: engine.state == "down"), END))
    async with sglang.http.post(COMPLETIONS, json={"prompt": "a", "stream": True}) as reply:
        await sglang.prefill.stop()
        assert await reply.read() == token + END


async def test_a_hang_up_closes_prefill_and_decode(sglang):
    await sglang.start()
    sglang.prefill.script.append(hang)
    asking = asyncio.create_task(sglang.ask())
    await until(lambda: sglang.prefill.active and sglang.decode.active)
    asking.cancel()
    await until(lambda: not sglang.prefill.active and not sglang.decode.active)


@pytest.mark.parametrize("silent", ["prefill", "decode"])
async def test_either_engines_refusal_is_the_answer_without_our_room(sglang, silent):
    await sglang.start()
    getattr(sglang, silent).script.append(hang)
    status, body = await sglang.ask(prompt="")
    assert (status, json.loads(body)["message"]) == (400, "Invalid: {'input': {'prompt': ''}}")
    await until(lambda: not sglang.prefill.active and not sglang.decode.active)


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("/v1/responses", {"previous_response_id": "r"}, "previous_response_id"),
        (COMPLETIONS, {"echo": True, "logprobs": 1}, "`echo` with `logprobs`"),
        (COMPLETIONS, {"prompt": ["a"] * 129, "n": 128}, "at most 16384"),
        (COMPLETIONS, {"prompt": ["a", "b"], "cache_salt": ["x"]}, "one entry for each prompt"),
    ],
)
async def test_what_cannot_be_handed_off_is_refused_by_name(sglang, path, fields, cause):
    await sglang.start()
    status, body = await sglang.ask(path, **fields)
    assert status == 400 and cause in body.decode() and not sglang.decode.bodies


async def test_vllm_and_sglang_engines_are_never_paired(sglang):
    await sglang.start(prefill=1, decode=2, modes=["prefill", "decode", None])
    vllm = sglang.decodes[1]
    sglang.decode.script.append(drop)
    assert [text_of(await sglang.ask()) for _ in range(3)] == [ANSWER] * 3 and not vllm.bodies
    [mismatch] = (await sglang.get("/status"))[1]["mismatches"]
    assert mismatch["decode"] == [vllm.url] and "runs SGLang and decode runs vLLM" in str(mismatch)

    await sglang.decode.stop()
    await until(lambda: len(sglang.pool.ready()) == 2)
    prefilled = len(sglang.prefill.bodies)
    assert text_of(await sglang.ask()) == "hi"
    assert vllm.bodies == [{"prompt": "a"}] and len(sglang.prefill.bodies) == prefilled


@pytest.mark.parametrize(
    ("mode", "key", "reason"),
    [("decode", None, "mode is decode, not prefill"), ("prefill", "k", "with --engine-key")],
)
async def test_an_engine_that_cannot_play_its_role_is_not_used(sglang, mode, key, reason):
    await sglang.start(modes=["prefill", "decode", mode])
    unfit = await sglang.add_stub()
    unfit.key = key
    sglang.pool.sync("test", {unfit.url: "prefill"})
    await until(lambda: sglang.router._telemetry.status("serving").faults)
    _, status = await sglang.get("/status")
    assert reason in status["faults"][0]["text"] and not status["mismatches"]
    assert (status["engines"][2]["state"], status["engines"][2]["kind"]) == ("starting", None)


async def test_no_order_changes_an_engines_role(sglang):
    await sglang.start()
    with pytest.raises(ApiError, match="by how it was started"):
        await control(
            sglang.pool, {}, json.dumps({"url": sglang.decode.url, "role": "prefill"}).encode()
        )


async def test_among_several_models_a_name_is_never_answered_by_another(sglang):
    await sglang.start(prefill=2, decode=2)
    assert (await sglang.ask(model="any"))[0] == 200, "as one engine would"
    sglang.prefills[1].models = sglang.decodes[1].models = ["other"]
    await until(lambda: len(sglang.pool.ready("other")) == 2)
    assert (await sglang.ask(model="any"))[0] == 404
    for _ in range(4):
        assert (await sglang.ask(model="other:adapter"))[0] == 200
    assert [body["model"] for body in sglang.decodes[1].bodies][-4:] == ["other:adapter"] * 4


async def test_with_no_model_a_fleet_of_both_kinds_answers(sglang):
    await sglang.start(modes=["prefill"])
    sglang.prefill.models = ["only on SGLang"]
    await until(lambda: "only on SGLang" in sglang.pool.models)
    assert (await sglang.ask())[0] == 200 and len(sglang.decode.bodies) == 1
