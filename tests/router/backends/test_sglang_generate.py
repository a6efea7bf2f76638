"""/generate and /v1/messages on SGLang engines, and moves. Stubs, to fail at any event."""

import asyncio
import json

import pytest

from kvferry.router._native import sift
from kvferry.router.admin import control
from kvferry.router.api.routes import SGLANG_ONLY
from kvferry.router.api.sse import named
from kvferry.router.backends.sglang import migration
from kvferry.router.health.adapters import AdapterLoader
from tests.router.scripts import event
from tests.router.sglang_stubs import CURRENT_BACKEND, FAILED, continued, error, error_event
from tests.router.stubs import COMPLETIONS, DONE, answer, drop, hang, stream, until, wait_for

GENERATE, MESSAGES = "/generate", "/v1/messages"
FOUR = {"max_new_tokens": 4}
MANY_FIELDS = {f"x{number}": 0 for number in range(1024)}


def aborted(status, message="no"):
    finish = {"type": "abort", "message": message, "status_code": status}
    return {"text": "", "output_ids": [], "meta_info": {"finish_reason": finish}}


async def generate(sglang, **fields):
    """The whole reply, or the events."""
    status, data = await sglang.ask(GENERATE, **{"prompt": None, "text": "a"} | fields)
    assert status == 200, data
    if not fields.get("stream"):
        return json.loads(data)
    assert data.endswith(DONE) and data.count(DONE) == 1
    return [json.loads(part[6:]) for part in data.split(b"\n\n")[:-2]]


async def make_incremental(sglang, stubs):
    for stub in stubs:
        stub.info["incremental_streaming_output"] = True
        next(one for one in sglang.pool.engines if one.url == stub.url).mark_down("to be read")
    await until(lambda: len(sglang.pool.ready()) == len(sglang.pool.engines))


async def test_a_batch_is_split_with_all_that_belongs_to_each_prompt(sglang):
    await sglang.start()
    theirs = {"bootstrap_host": ["x", "y"], "bootstrap_room": [1, 2], "routed_dp_rank": 3}
    theirs |= {"http_worker_ipc": "x", "encoder_urls": ["x"], "background": True}
    own = {"text": ["a", "bb"], "rid": "r", "image_data": ["x", ["y", "z"]], "video_data": []}
    own |= {"mm_hashes": ["1", ["2", "3"]], "sampling_params": FOUR}
    replies = await generate(sglang, **own, **theirs)
    assert [one["text"] for one in replies] == [continued("a", 4), continued("bb", 4)]
    first, second = sorted(sglang.decode.bodies, key=lambda body: body["text"])
    assert [one["meta_info"]["id"] for one in replies] == ["r_0", "r_1"]
    assert (first["image_data"], first["mm_hashes"]) == ("x", ["1"])
    assert (second["image_data"], second["video_data"]) == (["y", "z"], [])
    assert first.keys() - own.keys() == {
        "bootstrap_host",
        "bootstrap_port",
        "bootstrap_room",
    }
    assert first["bootstrap_host"] == "127.0.0.1" and first["bootstrap_room"] > 2


async def test_samples_get_their_indexes_and_seeds(sglang):
    await sglang.start()
    params = FOUR | {"n": 2, "sampling_seed": 5}
    events = await generate(sglang, text=["a", "bb"], sampling_params=params, stream=True)
    texts = {one["index"]: one["text"] for one in events}
    assert [texts[at] for at in range(4)] == [continued(p, 4) for p in ("a", "a", "bb", "bb")]
    seeds = [body["sampling_params"]["sampling_seed"] for body in sglang.decode.bodies]
    assert seeds.count(5) == 2 and len(set(seeds)) == 2


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"text": []}, "one prompt or a list"),
        ({"text": [["a"]]}, "one prompt or a list"),
        ({"input_ids": [[[1]]]}, "one prompt or a list"),
        ({"text": [None], "input_ids": [[[1], [2], [3]]]}, "`input_ids` must be one prompt"),
        ({"input_ids": [None], "input_embeds": [[[1.0]]]}, "`input_ids` must be one too"),
        ({"text": [None], "input_embeds": [[[[1.0]]]]}, "`input_embeds` must be one prompt"),
        ({"text": "a", "input_ids": [[1], [2]]}, "`text` must be one too"),
        ({"text": ["a"] * 1024} | MANY_FIELDS, "fields times its choices"),
        ({"text": "a", "sampling_params": {"n": 1024}} | MANY_FIELDS, "fields times its choices"),
        ({"text": "a", "rid": 5}, "`rid` must be a string"),
        ({"text": ["a", "b"], "lora_path": ["x"]}, "`lora_path` needs one entry"),
        ({"text": "a", "sampling_params": [{}, {}]}, "`sampling_params` needs one entry"),
        ({"text": ["a", "b"], "sampling_params": [{"n": 2}, {}]}, "the same for all"),
        ({"text": "a", "sampling_params": {"n": 10**12}}, "at most 16384"),
        ({"text": ["a", "b"], "return_hidden_states": [False, True]}, "`return_hidden_states`"),
        ({"text": ["a"] * 9999, "sampling_params": {"regex": "a" * 9999}}, "together are over"),
        ({"text": "a", "sampling_params": {"n": 9999, "regex": "a" * 9999}}, "together are over"),
        ({"text": "a", "session_params": {"id": "s"}}, "`session_params`"),
        ({"text": "a", "return_logprob": True, "logprob_start_len": 0, "stream": True}, "`stream`"),
    ],
)
async def test_what_cannot_be_split_or_handed_off_is_refused_by_name(sglang, fields, cause):
    await sglang.start()
    status, body = await sglang.ask(GENERATE, **fields)
    assert status == 400 and cause in body.decode() and not sglang.decode.bodies


async def test_the_fields_of_completions_are_limited_too(sglang):
    await sglang.start()
    status, body = await sglang.ask(prompt=["a"] * 8, n=128, **MANY_FIELDS)
    assert status == 400 and b"fields times its choices" in body and not sglang.decode.bodies


@pytest.mark.parametrize("path", [GENERATE, MESSAGES, "/v1/responses", "/v1/chat/completions"])
async def test_fields_that_sglang_ignores_take_no_room(sglang, path):
    await sglang.start()
    sglang.prefill.script.append(hang)
    sglang.decode.script.append(hang)
    ignored = {"prompt": ["a"] * 9, "prompt_embeds": ["a"] * 9, "n": 10**6}
    asking = asyncio.create_task(sglang.ask(path, text="a", **ignored))
    await until(lambda: sglang.prefill.bodies and sglang.decode.bodies)
    assert [engine.load.seqs for engine in sglang.pool.engines] == [1, 1]
    assert sglang.decode.bodies[0].keys().isdisjoint({"prompt", "prompt_embeds"})
    asking.cancel()


@pytest.mark.parametrize("base", ["stub", "s3://bucket/stub"])
async def test_an_adapter_must_be_in_lora_path(sglang, base):
    await sglang.start()
    sglang.prefill.models = sglang.decode.models = [base, "tuned"]
    await until(lambda: all("tuned" in engine.models for engine in sglang.pool.engines))
    for model in ("tuned", f"{base}:tuned", "any:tuned"):
        for lora_path in (None, "other"):
            status, body = await sglang.ask(GENERATE, text="a", model=model, lora_path=lora_path)
            assert status == 400 and b"name it in `lora_path`" in body
        assert await generate(sglang, model=model, lora_path="tuned")
    assert await generate(sglang, model=base, lora_path="tuned")


@pytest.mark.parametrize("base", ["stub", "s3://bucket/stub"])
async def test_however_an_adapter_is_named_it_is_served_only_where_it_is_listed(sglang, base):
    await sglang.start(decode=2)
    lacking, having = sglang.decodes
    lacking.models, sglang.prefill.models, having.models = [base], [base, "a"], [base, "a"]
    await until(lambda: len(sglang.pool.ready("a")) == 2 and len(sglang.pool.ready(base)) == 3)
    await until(lambda: {engine.models[0] for engine in sglang.pool.engines} == {base})
    names = [{"model": f"{base}:a"}, {"model": "any: a"}, {"model": f"{base}:a", "lora_path": "b"}]
    names += [{"model": model, "lora_path": "a"} for model in (base, "any", None)]
    names.append({"model": base, "prompt": ["x", "y"], "lora_path": ["a", "a"]})
    for number, fields in enumerate(names * 2):
        assert (await sglang.ask(COMPLETIONS, **{"prompt": str(number)} | fields))[0] == 200
        assert await generate(sglang, model=None, text=str(number), lora_path="a")
    assert not lacking.bodies


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("name", "wait_s", "status"), [("a", 9, 200), ("a", 0, 503), ("b", 9, 400)]
)
async def test_a_request_waits_only_for_an_adapter_that_is_being_replaced(
    sglang, monkeypatch, role, name, wait_s, status
):
    monkeypatch.setattr(AdapterLoader, "versions", {"a": None})
    monkeypatch.setattr("kvferry.router.request.retry.BACK_OFF_S", 0.001)
    await sglang.start(engine_wait_s=wait_s, max_attempts=1)
    refusal = error(400, f"Got LoRA adapter that has never been loaded: {name}")
    getattr(sglang, role).script += [answer(400, refusal)] * 3
    assert (await sglang.ask(COMPLETIONS, model=f"stub:{name}", prompt="x"))[0] == status
    assert not any(engine.failures for engine in sglang.pool.engines)


async def test_a_stream_keeps_its_weights_though_no_engine_listed_them_when_it_came(
    sglang, monkeypatch
):
    async def replace_and_fail(request):
        await until(lambda: sglang.router._telemetry.scaling._histograms["ttft"])
        for stub in sglang.decodes:
            stub.holds.clear()
        versions["a"] = 2
        await until(lambda: all(e.info.adapter_versions["a"] == 2 for e in sglang.pool.engines))
        await drop(request)

    monkeypatch.setattr(AdapterLoader, "versions", property(lambda _: dict(versions)))
    versions = {"a": 1}
    await sglang.start(decode=2)
    for stub in sglang.decodes:
        stub.holds.append((3, replace_and_fail))
    _, body = await sglang.ask(COMPLETIONS, model="stub:a", prompt="x", stream=True, max_tokens=6)
    assert b"stream_cut" in body and len(sglang.prefill.bodies) == 1


@pytest.mark.parametrize(
    ("path", "fields", "status"),
    [
        (COMPLETIONS, {"model": "a"}, 400),
        (COMPLETIONS, {"model": "a", "lora_path": "a"}, 200),
        (MESSAGES, {"model": "a", "lora_path": "a"}, 400),
        ("/v1/responses", {"model": "a"}, 400),
        ("/v1/responses", {"model": "stub:a"}, 400),
        ("/v1/responses", {"model": "stub", "lora_path": "a"}, 400),
    ],
)
async def test_an_adapter_that_sglang_would_ignore_is_refused(sglang, path, fields, status):
    await sglang.start()
    sglang.prefill.models = sglang.decode.models = ["stub", "a"]
    await until(lambda: len(sglang.pool.ready("a")) == 2 and "a" in sglang.pool.models)
    got, body = await sglang.ask(path, prompt="x", **fields)
    assert (got, b"adapter" in body) == (status, status == 400)


async def test_messages_go_only_to_engines_that_report_an_abort(sglang):
    async def downgrade(stub):
        stub.metrics = stub.metrics.replace(CURRENT_BACKEND, "")
        engine = next(one for one in sglang.pool.engines if one.url == stub.url)
        engine.mark_down("to be read")
        await until(lambda: engine.state == "ready")

    await sglang.start(decode=2)
    old, new = sglang.decodes
    await downgrade(old)
    for _ in range(4):
        sglang.prefill.script.append(hang)
        new.script.append(answer(200, {"type": "message", "stop_reason": "end_turn"}))
        assert (await sglang.ask(MESSAGES))[0] == 200
    await downgrade(new)
    status, body = await sglang.ask(MESSAGES)
    assert status == 400 and b"--enable-metrics" in body
    assert (len(old.bodies), len(new.bodies)) == (0, 4)


async def test_only_sglang_engines_get_it(rig):
    await rig.start()
    assert (await rig.ask(GENERATE, text="a"))[0] == 404 and not rig.decode.bodies


async def test_among_several_models_no_route_answers_for_another(sglang):
    await sglang.start(prefill=2, decode=2)
    sglang.prefills[1].models = sglang.decodes[1].models = ["other"]
    await until(lambda: len(sglang.pool.ready("other")) == 2)
    status, body = await sglang.ask(GENERATE, text="a")
    assert status == 400 and b"name one in `model`" in body
    assert await generate(sglang, model="other") and not sglang.decode.bodies
    assert (await sglang.ask("/tokenize", model="any"))[0] == 404
    before = [engine.load.requests for engine in sglang.pool.ready("stub")]
    for _ in range(4):
        assert (await sglang.ask("/tokenize", model="other:adapter"))[0] == 200
    assert before == [engine.load.requests for engine in sglang.pool.ready("stub")]
    await sglang.decodes[1].stop()
    await until(lambda: len(sglang.pool.ready("other")) == 1)
    assert (await sglang.ask(GENERATE, text="a", model="other"))[0] == 503


@pytest.mark.parametrize(
    ("streams", "act", "failed_pulls", "retries"),
    [
        (True, stream(event(aborted(500, FAILED)), DONE), 1, 1),
        (False, answer(500, error(500, FAILED)), 1, 1),
        (True, stream(event(aborted(None)), DONE), 0, 1),
        (False, answer(200, aborted(None)), 0, 1),
        (True, stream(event(aborted(503)), DONE), 0, 0),
        (True, stream(DONE), 0, 1),
        (False, answer(200, {"text": "a", "meta_info": {"finish_reason": None}}), 0, 1),
    ],
)
async def test_what_is_no_answer_is_tried_again(sglang, streams, act, failed_pulls, retries):
    await sglang.start(decode=2)
    sglang.decode.script.append(act)
    reply = await generate(sglang, stream=streams, sampling_params=FOUR)
    assert (reply[-1] if streams else reply)["text"] == continued("a", 4)
    _, status = await sglang.get("/status")
    assert (status["pulls"].get("checksum", 0), status["retries"]) == (failed_pulls, retries)


def test_only_tokens_take_the_fast_path():
    def is_fast(data):
        chunk = b"%x\r\n%b\r\n" % (len(data), data)
        return sift(chunk, SGLANG_ONLY[GENERATE].notable, False) is not None

    text = '"finish_reason":{"type":"abort"} data: {"error" data: [DONE]\n\n'
    assert is_fast(event({"text": text, "meta_info": {"finish_reason": None}}))
    finished = {"meta_info": {"finish_reason": {"type": "length"}}}
    compact = b"data: %b\n\n" % json.dumps(finished, separators=(",", ":")).encode()
    notable = event(finished), compact, event(aborted(None)), error_event(400, "no"), DONE
    assert not any(map(is_fast, notable))


@pytest.mark.parametrize("is_incremental", [False, True])
@pytest.mark.parametrize(
    ("fields", "continues"),
    [
        ({"sampling_params": FOUR | {"stop": ["."], "presence_penalty": 0}}, True),
        ({"sampling_params": FOUR, "text": None, "input_ids": [97]}, True),
        ({"sampling_params": FOUR | {"json_schema": "{}"}}, False),
        ({"sampling_params": FOUR, "image_data": "x"}, False),
    ],
    ids=["text", "ids", "schema", "image"],
)
async def test_a_stream_is_resumed_wherever_it_is_cut(sglang, is_incremental, fields, continues):
    await sglang.start()
    await make_incremental(sglang, sglang.decodes * is_incremental)
    fields |= {"stream": True, "rid": "mine", "return_prompt_token_ids": True}
    expected = await generate(sglang, **fields)
    for cuts in ([1], [2], [3], [4], [2, 1], [1, 2]):
        sglang.decode.cuts.extend(cuts)
        assert await generate(sglang, **fields) == expected
        if cuts == [2]:
            limit = sglang.decode.bodies[-1]["sampling_params"]["max_new_tokens"]
            assert limit == (2 if continues else 4)


@pytest.mark.parametrize("differs", ["answer", "format"])
async def test_what_does_not_follow_is_never_shown(sglang, differs):
    await sglang.start(decode=2, max_attempts=1)
    sglang.decode.cuts.append(3)
    sglang.decodes[1].salts.append(int(differs == "answer"))
    await make_incremental(sglang, sglang.decodes[1:] * (differs == "format"))
    *events, last = await generate(sglang, stream=True)
    assert events[-1]["text"] == continued("a", 3) and last["error"]["code"] == "stream_cut"


def failed_message(kind, text):
    events = {"message_start": {}, "error": {"error": {"type": kind, "message": text}}}
    return stream(*(named(*one) for one in (events | {"message_stop": {}}).items()))


@pytest.mark.parametrize(
    ("kind", "status", "code"),
    [
        ("api_error", 502, b"engine_failed"),
        ("overloaded_error", 503, b"engines_busy"),
        ("invalid_request_error", 200, b"invalid_request_error"),
    ],
)
async def test_a_message_stream_that_begins_with_an_error(sglang, kind, status, code):
    await sglang.start(max_attempts=1)
    sglang.prefill.script.append(hang)
    sglang.decode.script.append(failed_message(kind, FAILED))
    reply = await sglang.ask(MESSAGES, stream=True)
    assert reply[0] == status and code in reply[1]
    assert (await sglang.get("/status"))[1]["pulls"].get("checksum", 0) == (status == 502)


class HeldStream:
    """A stream of which the first decode engine sends two events, and the rest on `go_on`."""

    def __init__(self, sglang, path, **fields):
        self.sglang, self.go_on, self.path = sglang, asyncio.Event(), path
        sglang.decode.holds.append((2, wait_for(self.go_on)))
        own = {"prompt": None, "text": "a", "sampling_params": FOUR}
        own = own if path == GENERATE else {"max_tokens": 4}
        self.asking = asyncio.create_task(sglang.ask(path, stream=True, **own | fields))

    async def drain(self, stub, **order):
        await until(lambda: stub.held)
        order = json.dumps({"url": stub.url, "draining": True, **order})
        await control(self.sglang.pool, {}, order.encode())

    async def check_answer(self, moves, failed_moves=0):
        _, data = await self.asking
        events = [json.loads(part[6:]) for part in data.split(b"\n\n")[:-2]]
        texts = [one.get("choices", [one])[0]["text"] for one in events]
        assert (texts[-1] if self.path == GENERATE else "".join(texts)) == continued("a", 4)
        counts = await self.sglang.metrics()
        outcomes = [counts.get(("moves_total", one), 0) for one in ("ok", "failed")]
        assert len(events) == 4 and counts["resumes_total",] == 0
        assert outcomes == [moves, failed_moves]
        await until(lambda: not any(one.has_work for one in self.sglang.pool.engines))
        assert self.sglang.router._fleet.move_slots._value == 16


@pytest.mark.parametrize("path", [GENERATE, COMPLETIONS])
async def test_a_stream_moves_off_each_engine_that_drains(sglang, path):
    await sglang.start(decode=3)
    sglang.decodes[1].holds.append((1, hang))
    held = HeldStream(sglang, path)
    await held.drain(sglang.decode)
    await held.drain(sglang.decodes[1])
    await held.check_answer(moves=2)


@pytest.mark.parametrize("path", [GENERATE, COMPLETIONS])
@pytest.mark.parametrize("fault", ["fails", "refuses", "hangs"])
async def test_a_stream_stays_if_its_move_fails(sglang, path, fault, monkeypatch):
    monkeypatch.setattr(migration, "BACK_OFF_S", 60)
    monkeypatch.setattr(migration, "MAX_PAUSE_S", 0.3 if fault == "hangs" else 60)
    await sglang.start(decode=2)
    held = HeldStream(sglang, path)

    async def act(request):
        held.go_on.set()  # The source ends while the router does not read it.
        await until(lambda: not sglang.decode.active)
        status = 500 if fault == "fails" else 400
        return await (hang if fault == "hangs" else answer(status, error(status, "no")))(request)

    sglang.decodes[1].script.append(act)
    await held.drain(sglang.decode)
    await until(lambda: sglang.router._telemetry.metrics().count(b'outcome="failed"} 1'))
    held.go_on.set()
    await held.check_answer(moves=0, failed_moves=1)


@pytest.mark.parametrize(
    ("decodes", "order", "fields"),
    [(1, {}, {}), (2, {"move": False}, {}), (2, {}, {"image_data": "x"})],
    ids=["no other engine", "no move", "state"],
)
async def test_a_drain_waits_for_a_stream_that_cannot_move(sglang, decodes, order, fields):
    await sglang.start(decode=decodes)
    held = HeldStream(sglang, GENERATE, **fields)
    await held.drain(sglang.decode, **order)
    for _ in range(3):
        assert (await sglang.get("/status"))[1]["engines"][1]["state"] == "draining"
    held.go_on.set()
    await held.check_answer(moves=0)


async def test_a_hang_up_during_a_move_closes_everything(sglang):
    await sglang.start(decode=2)
    sglang.decodes[1].script.append(hang)
    held = HeldStream(sglang, GENERATE)
    await held.drain(sglang.decode)
    await until(lambda: sglang.decodes[1].active)
    held.asking.cancel()
    await until(lambda: not any(stub.active for stub in (sglang.prefill, *sglang.decodes)))
    await until(lambda: not any(engine.has_work for engine in sglang.pool.engines))
    assert sglang.router._fleet.move_slots._value == 16
