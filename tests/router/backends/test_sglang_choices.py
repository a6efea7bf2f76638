"""Samples, batches and cut streams on SGLang engines. Stubs, to cut a stream at any event."""

import asyncio
import json

import pytest

from kvferry.router.backends.sglang import choices
from tests.router.sglang_stubs import continued, error, error_event
from tests.router.stubs import CHAT, COMPLETIONS, DONE, answer, hang, stream, until

USAGE = {"stream_options": {"include_usage": True}}
HELLO = {"messages": [{"role": "user", "content": "hello"}], "prompt": None}


def counts(usage):
    return usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]


@pytest.mark.parametrize("streams", [False, True])
async def test_samples_and_prompts_become_one_answer(sglang, streams, monkeypatch):
    monkeypatch.setattr(choices, "MAX_AT_ONCE", 2)
    await sglang.start(decode=2)
    fields = {"prompt": ["a", "bb", "ccc"], "n": 2, "max_tokens": 4, "cache_salt": ["x", "y", "z"]}
    if streams:
        texts, chunks = await sglang.streamed(COMPLETIONS, **fields, **USAGE)
        assert len({chunk["id"] for chunk in chunks}) == 1 and "token_ids" not in str(chunks)
        [usage] = [chunk["usage"] for chunk in chunks if not chunk["choices"]]
    else:
        reply = json.loads((await sglang.ask(**fields))[1])
        assert [choice["index"] for choice in reply["choices"]] == list(range(6))
        texts, usage = [choice["text"] for choice in reply["choices"]], reply["usage"]
    assert texts == [continued(prompt, 4) for prompt in fields["prompt"] for _ in range(2)]
    assert counts(usage) == (6, 24, 30) and all(stub.bodies for stub in sglang.decodes)
    sent = sorted((body["prompt"], body["cache_salt"]) for body in sglang.prefill.bodies)
    assert sent == sorted([("a", "x"), ("bb", "y"), ("ccc", "z")] * 2)


async def test_a_prompts_samples_follow_its_first_to_one_prefill_rank(sglang):
    await sglang.start(prefill=2)
    for stub, engine in zip(sglang.prefills, sglang.pool.engines, strict=False):
        stub.info["dp_size"] = 7
        engine.mark_down("to be read again")
    await until(lambda: len(sglang.pool.ready()) == 3)
    sent_at_first_reply = []

    async def first(request):
        reply = await sglang.prefill.behave(request)
        sent_at_first_reply.append(len(sglang.prefill.bodies))
        return reply

    sglang.prefill.script.append(first)
    assert (await sglang.ask(n=4, seed=5))[0] == 200
    assert sent_at_first_reply == [1] and not sglang.prefills[1].bodies
    [rank] = {body["routed_dp_rank"] for body in sglang.prefill.bodies}
    assert {body["disagg_prefill_dp_rank"] for body in sglang.decode.bodies} == {rank}
    rooms = {body["bootstrap_room"] for body in sglang.decode.bodies}
    assert len(rooms) == 4 and {room % 7 for room in rooms} == {rank}
    seeds = [body["seed"] for body in sglang.decode.bodies]
    assert seeds[0] == 5 and len(set(seeds)) == 4


async def test_one_refused_prompt_refuses_the_batch_and_frees_the_rest(sglang):
    await sglang.start()
    sglang.prefill.script.append(hang)
    status, body = await sglang.ask(prompt=["a", ""])
    assert status == 400 and b"Invalid" in body
    await until(lambda: not sglang.prefill.active and not sglang.decode.active)


@pytest.mark.parametrize(
    ("act", "code"),
    [
        (answer(400, error(400, "no")), 400),
        (stream(error_event(400, "no"), DONE), 400),
        (answer(500, error(500, "no")), "stream_cut"),
    ],
)
async def test_a_choice_that_fails_for_good_ends_the_stream_with_an_error(sglang, act, code):
    await sglang.start(max_attempts=1)

    async def later(request):
        await until(lambda: sglang.decode.active == sglang.pool.engines[1].outstanding == 1)
        return await act(request)

    sglang.decode.script.extend([sglang.decode.behave, later])
    texts, chunks = await sglang.streamed(COMPLETIONS, n=2)
    assert texts == [continued("a", 16)] and chunks[-1]["error"]["code"] == code


async def test_a_hang_up_closes_every_choice(sglang):
    await sglang.start()
    sglang.prefill.script.extend([hang] * 3)
    asking = asyncio.create_task(sglang.ask(prompt=["a", "b", "c"], n=2))
    await until(lambda: sglang.decode.active == sglang.prefill.active == 3)
    asking.cancel()
    await until(lambda: not sglang.prefill.active and not sglang.decode.active)
    assert len(sglang.decode.bodies) == 3


@pytest.mark.parametrize(
    ("path", "fields", "prompt", "events", "continues_by"),
    [
        (COMPLETIONS, {}, "a", 5, "prompt"),
        (COMPLETIONS, {"repetition_penalty": 1.1}, "a", 5, None),
        (CHAT, HELLO | {"temperature": 0}, "<hello>", 7, None),
        (CHAT, HELLO | {"temperature": 1, "top_k": 1}, "<hello>", 3, None),
        (CHAT, HELLO | {"seed": 0}, "<hello>", 3, None),
        (CHAT, HELLO | {"temperature": 0.5}, "<hello>", 4, "input_ids"),
    ],
    ids=["completion", "penalty", "greedy chat", "top-1 chat", "seeded chat", "sampled chat"],
)
async def test_a_stream_is_resumed_wherever_it_is_cut(
    sglang, path, fields, prompt, events, continues_by
):
    await sglang.start()
    for cut in range(events, 0, -1):
        sglang.decode.cuts.append(cut)
        sglang.decode.raw_bodies.clear()
        texts, chunks = await sglang.streamed(path, max_tokens=4, **fields, **USAGE)
        assert texts == [continued(prompt, 4)] and len({chunk["id"] for chunk in chunks}) == 1
        assert [counts(chunk["usage"]) for chunk in chunks if "usage" in chunk] == [
            (len(prompt), 4, len(prompt) + 4)
        ]
        assert str(chunks).count("length") == 1 and "token_ids" not in str(chunks)
        if cut == 3:
            first, second = sglang.decode.bodies
            changed = {name for name in second if second[name] != first.get(name)}
            moved = {continues_by, "max_tokens"} if continues_by else set()
            assert changed == {"bootstrap_room"} | moved


async def test_one_sample_is_resumed_alone(sglang):
    await sglang.start()
    sglang.decode.cuts.append(2)
    texts, chunks = await sglang.streamed(COMPLETIONS, n=3, max_tokens=4, **USAGE)
    assert texts == [continued("a", 4)] * 3 and counts(chunks[-1]["usage"]) == (1, 12, 13)
    assert len(sglang.decode.bodies) == 4 and (await sglang.get("/status"))[1]["resumes"] == 1


async def test_a_greedy_chat_that_does_not_repeat_itself_goes_on_from_its_text(sglang):
    await sglang.start()
    sglang.decode.cuts.append(4)
    sglang.decode.salts.extend([0, 1])
    texts, _ = await sglang.streamed(CHAT, **HELLO, temperature=0, max_tokens=8)
    assert texts == [continued("<hello>", 8)]
    assert ["input_ids" in body for body in sglang.decode.bodies] == [False, False, True]


async def test_a_replay_that_differs_is_never_shown(sglang):
    await sglang.start()
    sglang.decode.cuts.append(4)
    sglang.decode.salts.extend([0, 1])
    texts, chunks = await sglang.streamed(CHAT, **HELLO, stop=["."])
    assert texts == [continued("<hello>", 3)] and chunks[-1]["error"]["code"] == "stream_cut"
