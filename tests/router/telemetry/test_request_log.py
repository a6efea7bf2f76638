"""The counts and prefixes in the request log. `test_real_tracing.py` has vLLM's real counts."""

import json

import pytest

from kvferry.router.api.usage import StreamCounts, TokenCounts, read_counts
from tests.router.scripts import event
from tests.router.stubs import CHAT, COMPLETIONS, DONE, FINISH, TOKEN, Rig, answer, stream, until

CHATTED = {"messages": [{"content": "four"}]}
USAGE = {"stream_options": {"include_usage": True}}


async def logged(rig, log, *arguments, **fields):
    """A request's reply, and its line."""
    count = len(log)
    status, reply = await rig.ask(*arguments, **fields)
    assert status == 200, reply
    await until(lambda: len(log) > count)
    return reply, json.loads(log[-1].getMessage())


@pytest.mark.parametrize(
    ("path", "fields", "prompt", "completion"),
    [
        (COMPLETIONS, {"prompt": "abc"}, 3, 16),
        (COMPLETIONS, {"prompt": "abc", "stream": True}, 3, 16),
        (COMPLETIONS, {"prompt": ["abc", "de"], "n": 2}, 5, 64),
        (COMPLETIONS, {"prompt": ["abc", "de"], "n": 2, "stream": True}, 5, 64),
        (CHAT, CHATTED | {"prompt": None, "stream": True} | USAGE, 6, 16),
        ("/generate", {"text": "abcd"}, 4, 16),
        ("/generate", {"text": "abcd", "stream": True}, 4, 16),
    ],
)
async def test_sglangs_answers_are_counted(sglang, log, path, fields, prompt, completion):
    await sglang.start()
    reply, line = await logged(sglang, log, path, **fields)
    assert (line["prompt_tokens"], line["completion_tokens"]) == (prompt, completion)
    first = json.loads(reply.removeprefix(b"data: ").partition(b"\n")[0])
    assert line["completion_id"] == first.get("meta_info", first)["id"]


async def test_a_resumed_stream_counts_its_own_prompt_and_its_whole_answer(sglang, log):
    await sglang.start()
    sglang.decode.cuts.append(5)
    _, line = await logged(sglang, log, prompt="abc", stream=True)
    assert (line["resumes"], line["prompt_tokens"], line["completion_tokens"]) == (1, 3, 16)


async def test_usage_that_is_relayed_as_a_token_is_counted(rig, log):
    """It has none of the marks that wake the request's coroutine."""
    await rig.start(resume=False)
    usage = event({"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}})
    seen = bytearray()

    def delivered(data):
        return lambda _: until(lambda: seen.endswith(data))

    steps = (FINISH, delivered(FINISH), usage, delivered(usage), DONE)
    rig.decode.script.append(stream(TOKEN, *steps))
    async with rig.http.post(COMPLETIONS, json={"prompt": "a", "stream": True}) as reply:
        async for data in reply.content.iter_any():
            seen += data
    await until(lambda: log)
    line = json.loads(log[0].getMessage())
    assert (line["prompt_tokens"], line["completion_tokens"]) == (7, 2)
    assert "cached_tokens" not in line


async def test_embeddings_are_counted_and_a_stored_response_is_not(rig, log):
    await rig.start()
    usage = {"prompt_tokens": 7, "total_tokens": 7}
    for stub in (rig.prefill, rig.decode):
        stub.behave = answer(200, {"id": "one", "data": [{"embedding": [0.5]}], "usage": usage})
    _, line = await logged(rig, log, "/v1/embeddings", input="a")
    assert (line["completion_id"], line["prompt_tokens"]) == ("one", 7)
    async with rig.http.get("/v1/responses/one") as reply:
        assert (await reply.json())["usage"] == usage
    await until(lambda: len(log) == 2)
    assert "prompt_tokens" not in json.loads(log[1].getMessage())


@pytest.mark.parametrize(
    "reply",
    [b"", b"[]", b'{"usage":7}', b'{"usage":{"prompt_tokens":-1}}', b'{"message":' * 9999],
    ids=range(5),
)
def test_an_odd_reply_has_no_counts(reply):
    assert read_counts(reply) == TokenCounts()


def test_a_message_that_broke_off_has_no_count_of_its_output():
    usage = {"input_tokens": 2, "cache_read_input_tokens": 8, "output_tokens": 0}
    counts = StreamCounts()
    counts.add(b"event: message_start\n" + event({"message": {"id": "m", "usage": usage}}))
    counts.add(event({"delta": {"text": '"usage":{"output_tokens":9}'}}))
    assert counts.read() == TokenCounts(10, None, 8, "m")


async def test_prefixes_show_what_prompts_share_and_only_under_one_secret(rig, log):
    shared = "".join(f"{number:07} " for number in range(1250))  # 2,500 tokens, by the guess.
    await rig.start(secret=b"one secret" * 4)
    first, second, salted = [
        (await logged(rig, log, **fields))[1]["prefixes"]
        for fields in (
            {"prompt": shared + "a" * 900},
            {"prompt": shared + "b" * 30_000},
            {"prompt": shared, "cache_salt": "s"},
        )
    ]
    assert 2000 <= max(second[key] for key in first.keys() & second.keys()) <= 2500
    assert not salted.keys() & first.keys() and len(second) < 40
    for secret, common in ((b"one secret" * 4, len(first)), (b"another one" * 4, 0), (None, 0)):
        async with Rig() as other:
            await other.start(secret=secret)
            _, line = await logged(other, log, prompt=shared + "a" * 900)
        assert len(first.keys() & line.get("prefixes", {}).keys()) == common
