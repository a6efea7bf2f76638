"""The answer check, against a server that sends a right stream or one with a single flaw."""

import asyncio
import copy
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from kvferry.bench.client import RequestFailed
from kvferry.bench.fault_injection.answers import Answer, differences
from kvferry.bench.fault_injection.load import send_case
from kvferry.bench.fault_injection.workload import CHAT, MESSAGES, RESPONSES, Case
from kvferry.utils.http import open_session
from tests.bench.fault_injection.fake_vllm import EVENTS

DONE = "[DONE]"
USAGE = {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11}


def event(text, logprob=-0.5, id="a", index=0, **more):
    logprobs = {"content": [{"token": text, "logprob": logprob}]}
    choice = {"index": index, "delta": {"content": text}, "logprobs": logprobs} | more
    return {"id": id, "choices": [choice]}


ROLE = {"id": "a", "choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]}
FIRST, LAST = event("to"), event(" sea", finish_reason="length")
COUNT = {"id": "a", "choices": [], "usage": USAGE}
RIGHT = [ROLE, FIRST, LAST, COUNT, DONE]
MESSAGE, RESPONSE = (EVENTS[path]("to sea")[1] for path in (MESSAGES, RESPONSES))


def changed(events, at, **fields):
    return [*events[:at], events[at] | fields, *events[at + 1 :]]


def numbered(events):
    return [one | {"sequence_number": at} for at, one in enumerate(events)]


@pytest.fixture
async def receive():
    """What a client makes of these events, or of one reply. `None` never ends the stream."""

    async def respond(request):
        body = await request.json()
        if not body["stream"]:
            return web.json_response(body["sent"], status=body["status"])
        response = web.StreamResponse()
        await response.prepare(request)
        for one in body["sent"]:
            if one is None:
                await asyncio.Event().wait()
            text = one if isinstance(one, str) else json.dumps(one)
            await response.write(f": comment\n\ndata: {text}\n\n".encode())
        return response

    async def receive(sent, path=CHAT, status=200, timeout_s=20):
        case = Case(
            "plain", path, {"stream": isinstance(sent, list), "sent": sent, "status": status}
        )
        return await send_case(session, str(server.make_url("")), case, "salt", "model", timeout_s)

    app = web.Application()
    app.router.add_post("/{path:.*}", respond)
    async with TestServer(app) as server, open_session(None) as session:
        yield receive


async def test_other_ids_chunks_and_rounding_are_no_difference(receive):
    joined = event("to sea", id="b", finish_reason="length")
    joined["choices"][0]["delta"]["role"] = "assistant"
    tokens = [{"token": "to", "logprob": -0.50001}, {"token": " sea", "logprob": -0.5}]
    joined["choices"][0]["logprobs"]["content"] = tokens
    got, expected = await receive([joined | {"usage": USAGE}, DONE]), await receive(RIGHT)
    assert (got.failure, expected.failure) == (None, None)
    assert got.answer.choices[0].text == "to sea"
    assert list(differences(got.answer, expected.answer)) == []


@pytest.mark.parametrize(
    ("events", "difference"),
    [
        ([ROLE, LAST, COUNT], "text: ' sea', not 'to sea'"),
        ([ROLE, FIRST, FIRST, LAST, COUNT], "text: 'toto sea'"),
        ([ROLE, FIRST, LAST | {"id": "b"}, COUNT], "2 ids"),
        ([ROLE, FIRST, ROLE, LAST, COUNT], "roles"),
        ([ROLE, FIRST, event(" sea"), COUNT], "finish_reasons: []"),
        ([ROLE, FIRST, event(" sea", finish_reason="stop"), COUNT], "finish_reasons: ['stop']"),
        ([ROLE, event("to", finish_reason="length"), LAST, COUNT], "finish_reasons"),
        ([ROLE, event("to", stop_reason=7), LAST, COUNT], "stop_reasons"),
        ([ROLE, event("to", logprob=-0.6), LAST, COUNT], "logprobs"),
        ([ROLE, event("to", logprobs=None), LAST, COUNT], "tokens"),
        ([ROLE, FIRST, LAST], "usage: []"),
        ([ROLE, FIRST, LAST, COUNT, COUNT], "usage"),
        ([ROLE, FIRST, LAST, COUNT | {"usage": USAGE | {"prompt_tokens": 10}}], "usage"),
        ([ROLE, FIRST, LAST, event("x", index=1), COUNT], "choices: [0, 1], not [0]"),
    ],
)
async def test_one_flaw_makes_a_stream_wrong(receive, events, difference):
    got, expected = await receive([*events, DONE]), await receive(RIGHT)
    assert got.failure is None
    assert next(differences(got.answer, expected.answer)).startswith(difference)


async def test_typed_events_may_differ_in_ids_chunks_and_what_was_cached(receive):
    halves = [MESSAGE[2] | {"delta": {"text": text}} for text in ("to", " sea")]
    usage = {"input_tokens": 2, "cache_read_input_tokens": 7, "output_tokens": 1}
    message = [*MESSAGE[:2], *halves, *changed(MESSAGE, 4, usage=usage)[3:]]
    halves = [RESPONSE[2] | {"delta": text} for text in ("to", " sea")]
    response = numbered([*RESPONSE[:2], *halves, *RESPONSE[3:]])
    response = json.loads(json.dumps(response).replace('id": "', 'id": "other '))
    for path, sent, right in (MESSAGES, message, MESSAGE), (RESPONSES, response, RESPONSE):
        got, expected = await receive(sent, path), await receive(right, path)
        assert (got.failure, got.answer.text) == (None, "to sea")
        assert list(differences(got.answer, expected.answer)) == []


@pytest.mark.parametrize(
    ("path", "events", "difference"),
    [
        (MESSAGES, [*MESSAGE[:3], *MESSAGE[2:]], "text: 'to seato sea'"),
        (MESSAGES, [*MESSAGE[:2], *MESSAGE[1:]], "events"),
        (MESSAGES, [*MESSAGE, MESSAGE[-1]], "events"),
        (MESSAGES, changed(MESSAGE, 2, index=1), "events"),
        (MESSAGES, changed(MESSAGE, 4, delta={"stop_reason": "max_tokens"}), "finish_reasons"),
        (MESSAGES, changed(MESSAGE, 4, usage={"input_tokens": 9, "output_tokens": 2}), "usage"),
        (RESPONSES, changed(RESPONSE, 3, sequence_number=2), "sequence number 2, not 3"),
        (RESPONSES, numbered([*RESPONSE[:3], *RESPONSE[2:]]), "text: 'to seato sea'"),
        (RESPONSES, changed(RESPONSE, 2, item_id="other"), "events"),
        (RESPONSES, changed(RESPONSE, 2, content_index=1), "events"),
        (RESPONSES, changed(RESPONSE, 3, item={"id": "item", "content": []}), "repeated_texts"),
        *(
            (RESPONSES, changed(RESPONSE, 4, response=RESPONSE[4]["response"] | flaw), difference)
            for flaw, difference in [
                ({"id": "two"}, "2 ids"),
                ({"status": "incomplete"}, "finish_reasons"),
                ({"usage": None}, "usage"),
                ({"output": []}, "repeated_texts"),
            ]
        ),
    ],
)
async def test_one_flaw_makes_typed_events_wrong(receive, path, events, difference):
    got, expected = await receive(events, path), await receive(EVENTS[path]("to sea")[1], path)
    assert got.failure is None
    assert next(differences(got.answer, expected.answer)).startswith(difference)


@pytest.mark.parametrize("path", EVENTS)
async def test_a_whole_message_or_response_is_compared_too(receive, path):
    got, expected = [await receive(EVENTS[path](text)[0], path) for text in ("fro", "to")]
    assert list(differences(got.answer, expected.answer)) == ["text: 'fro', not 'to'"]


async def test_a_whole_completion_is_compared_too(receive):
    logprobs = {"tokens": ["to"], "token_logprobs": [-0.5]}
    choice = {"index": 0, "text": "to", "finish_reason": "stop", "logprobs": logprobs}
    right = {"id": "a", "choices": [choice], "usage": USAGE}
    wrong = copy.deepcopy(right)
    wrong["choices"][0]["text"], wrong["choices"][0]["logprobs"]["token_logprobs"] = "fro", [-1]
    found = differences((await receive(wrong)).answer, (await receive(right)).answer)
    assert list(found) == ["text: 'fro', not 'to'", "logprobs: [-1.0], not [-0.5]"]


@pytest.mark.parametrize(
    ("sent", "options", "failure"),
    [
        (RIGHT[:-1], {}, "without [DONE]"),
        ([*RIGHT, FIRST], {}, "after [DONE]"),
        ([ROLE, {"error": {"message": "cut"}}, DONE], {}, "error: {'message': 'cut'}"),
        ([ROLE, "{", DONE], {}, "unreadable"),
        ([ROLE, None], {"timeout_s": 0.05}, "no complete response in 0.05 s"),
        (MESSAGE[:-1], {"path": MESSAGES}, "without its last event"),
        (RESPONSE[:-1], {"path": RESPONSES}, "without its last event"),
        ([*RESPONSE[:2], {"type": "error", "message": "cut"}], {"path": RESPONSES}, "'cut'"),
        (changed(RESPONSE, 4, response={"error": "cut"}), {"path": RESPONSES}, "error: 'cut'"),
        ({}, {}, "unreadable"),
        ({"error": "busy"}, {"status": 503}, "status 503"),
    ],
)
async def test_less_than_a_whole_answer_is_a_failure(receive, sent, options, failure):
    assert failure in (await receive(sent, **options)).failure


def generated(*texts, logprob=-1.0):
    """A cumulative stream of SGLang's /generate, in which a token is a letter."""
    answer = Answer()
    for text in texts:
        meta = {"id": "one", "prompt_tokens": 9, "completion_tokens": len(text)}
        meta["finish_reason"] = {"type": "length"} if text is texts[-1] else None
        meta["output_token_logprobs"] = [[logprob, ord(letter), None] for letter in text]
        event = {"text": text, "output_ids": list(map(ord, text)), "meta_info": meta}
        answer.add(json.dumps(event).encode())
    return answer


def test_a_generate_stream_is_compared_whole_and_may_take_nothing_back():
    expected = generated("a", "ab", "abc")
    assert not list(differences(generated("ab", "abc"), expected))
    assert len(list(differences(generated("a", "abd"), expected))) == 2  # Its text and its tokens.
    assert list(differences(generated("abc", logprob=-2.0), expected))
    with pytest.raises(RequestFailed, match="does not continue"):
        generated("ab", "a", "abc")
