"""Odd requests on a bare socket, and the shape of the router's own errors."""

import json

import pytest

from kvferry.router.api import routes, sse
from kvferry.router.request.relay import Relay
from tests.router.raw_http import JSON, exchange, request
from tests.router.stubs import CHAT, COMPLETIONS, END, ROLE, TOKEN, answer, drop, hang, stream

BODY = b'{"prompt": "a"}'
STREAMED = b'{"prompt": "a", "stream": true}'
TOKENS = "/inference/v1/generate"


def ask(rig, *args, **options):
    return exchange(rig.url, request(*args, **options))


async def test_odd_json_reaches_both_engines_byte_for_byte(rig):
    await rig.start()
    for value in (
        rb'"\ud83d"',
        rb'["\uDE00\ud83d\ude00", "\\ud83d\ude00", "NaN]"]',
        b'"\xed\xa0\xbd"',
        b'{"a": NaN , "b":[Infinity,-Infinity]}',
        b"NaN",
    ):
        fields = b'"user":%b' % value, b'"vllm_xargs":{"a":%b}' % value
        assert (await ask(rig, "POST", CHAT, body=b"{%b,%b}" % fields)).status == 200
        for stub in (rig.prefill, rig.decode):
            assert all(field in stub.raw_bodies[-1] for field in fields)


async def test_odd_json_hides_no_transfer_params_and_breaks_no_name(rig):
    await rig.start()
    own = rb'"kv_transfer_params": {"ticket": "mine", "a": NaN}, "\ud83d": "\ud83d"'
    body = rb'{"model": "\ud83d", %b, "vllm_xargs": {%b}}' % (own, own)
    assert (await ask(rig, "POST", CHAT, body=body)).status == 200
    assert b"mine" not in rig.prefill.raw_bodies[0] + rig.decode.raw_bodies[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
async def test_a_large_body_may_be_odd_too(rig, encoding):
    await rig.start()
    fields = {"prompt": "a" * (2 << 20) + "\ud83d", "user": "\ud83d", "x": [float("-inf")]}
    body = json.dumps(fields, ensure_ascii=False).encode(encoding, "surrogatepass")
    rig.prefill.script.append(answer(200, {}))
    rig.decode.script.append(stream(TOKEN, END))
    assert (await ask(rig, "POST", COMPLETIONS, body=body)).status == 200
    assert rig.decode.bodies == [fields]


async def test_what_pythons_parser_refuses_is_refused(rig):
    await rig.start()
    for value in (b"-NaN", b"nan", b"1NaN", b"+Infinity", b"--Infinity", rb'"\ud8"', b"[NaN"):
        reply = await ask(rig, "POST", CHAT, body=b'{"a": %b}' % value)
        assert reply.json()["error"]["code"] == "invalid_json"


async def test_head_asks_no_engine_and_counts_against_none(rig):
    await rig.start()
    for path in ("/v1/models", "/version", "/v1/responses/a"):
        reply = await ask(rig, "HEAD", path)
        assert (reply.status, reply.headers["allow"]) == (405, "GET")
    assert (await ask(rig, "HEAD", "/health")).status == 200
    assert not rig.decode.headers and not rig.prefill.headers


async def test_a_route_that_the_model_lacks_is_no_fault_of_the_engine(rig):
    await rig.start()
    rig.decode.script.append(answer(501, {"error": "no embeddings"}))
    assert await rig.ask("/v1/embeddings") == (501, b'{"error": "no embeddings"}')
    assert [one["failures"] for one in (await rig.get("/status"))[1]["engines"]] == [0, 0]


async def test_each_route_of_one_engine_is_forwarded_with_no_transfer_params(rig):
    await rig.start()

    async def echo(http):
        return await answer(200, [http.method, http.path_qs, await http.json()])(http)

    rig.decode.behave = echo
    paths = [path for path, api in routes.WITH_JSON.items() if not api.has_last_event]
    assert {"/v1/messages/render", "/v1/completions/derender", "/cohere/v2/chat"} < set(paths)
    body = b'{"input": "a", "kv_transfer_params": {"ticket": "mine"}}'
    for method, path in [*(("POST", one) for one in paths), ("PUT", "/encode")]:
        reply = await ask(rig, method, f"{path}?a=b", body=body)
        assert reply.json() == ["POST", f"{path}?a=b", {"input": "a"}]
    assert not rig.prefill.headers


async def test_no_spelling_of_a_withheld_route_reaches_an_engine(rig):
    await rig.start()
    for path in (
        *("/sleep/", "//sleep", "/%73leep", "/tokenize/../sleep", "/tokenize%2F..%2Fsleep"),
        *("/v1/models/../../sleep", "/v1/responses/..%2F..%2Fsleep", "/v1/responses/../cancel"),
        *("/v1/responses/%2e%2e/cancel", "/tokenize;/../sleep", "http://a/sleep/../tokenize"),
    ):
        for method in ("GET", "POST"):
            assert (await ask(rig, method, path, body=BODY)).status in (404, 405), path
    assert not rig.prefill.headers and not rig.decode.headers


async def test_a_cohere_stream_that_is_cut_ends_as_vllm_ends_one_that_fails(rig):
    await rig.start()
    start = b'data: {"type":"message-start"}\n\n'
    rig.decode.script.append(stream(start, b'data: {"type":"con', drop))
    status, data = await rig.ask("/cohere/v2/chat", stream=True)
    first, last, done = sse.events(data)
    assert (status, first, done) == (200, start, sse.DONE)
    event = json.loads(last.removeprefix(b"data: "))
    assert (event["type"], event["delta"]["finish_reason"]) == ("message-end", "ERROR")
    assert "cut off" in event["delta"]["error"]


async def test_one_model_is_found_by_its_name(rig):
    await rig.start()
    rig.decode.models = rig.prefill.models = ["stub", "org/name"]
    for name in ("org/name", "org%2Fname"):
        assert (await ask(rig, "GET", f"/v1/models/{name}")).json() == {"id": "org/name"}
    assert (await ask(rig, "GET", "/v1/models/a")).json()["error"]["code"] == "model_not_found"


async def test_a_trailing_slash_is_redirected_only_to_a_route(rig):
    await rig.start()
    reply = await ask(rig, "POST", f"{CHAT}/?a=b%20c", body=BODY)
    assert (reply.status, reply.headers["location"]) == (307, f"{CHAT}?a=b%20c")
    assert (await ask(rig, "GET", "//example.invalid/")).status == 404


async def test_headers_arrive_as_an_engine_would_read_them(rig):
    await rig.start()

    async def echo(http):
        response = await rig.decode.behave(http)
        response.headers.update({"X-Request-Id": "é", "endpoint-load-metrics": "TEXT a=1"})
        return response

    rig.decode.script.append(echo)
    many = [("Cookie", "a" * 30_000), ("X-Twice", "first"), ("x-twice", "second"), ("X-Odd", "é")]
    upgrade = [("Connection", "Upgrade, HTTP2-Settings"), ("Upgrade", "h2c")]  # As Java sends.
    reply = await ask(rig, "POST", CHAT, [*many, *upgrade, *[("Cookie", "a=b")] * 200], BODY)
    assert (reply.headers["x-request-id"], reply.headers["endpoint-load-metrics"]) == (
        "é",
        "TEXT a=1",
    )
    for (sent,) in (rig.prefill.headers, rig.decode.headers):
        assert (sent.getall("X-Twice"), sent["X-Odd"]) == (["first"], "é")
    assert rig.decode.bodies[0]["prompt"] == "a"


async def test_a_stream_to_an_http_1_0_client_ends(rig):
    await rig.start()
    reply = await ask(rig, "POST", CHAT, [("Connection", "keep-alive")], STREAMED, version="1.0")
    assert reply.body == ROLE + TOKEN + END


async def test_what_aiohttp_refuses_is_json_too(rig):
    await rig.start()
    chunked = request("POST", CHAT, [("Transfer-Encoding", "chunked")])
    for data, status, code in (
        (b"hello\r\n\r\n", 400, "invalid_http"),
        (request("POST", CHAT, [("X-Big", "\udcff" * 40_000)], BODY), 400, "invalid_http"),
        (request("POST", CHAT, [("Content-Length", "many")]), 400, "invalid_http"),
        (chunked + b"many\r\n", 400, "invalid_http"),
        (request("POST", CHAT, [("Content-Encoding", "gzip")], BODY), 400, "invalid_body"),
        (request("POST", CHAT, [("Expect", "\udcff")], BODY), 500, "internal_error"),
        (request("POST", "/absent", [("Expect", "much")], BODY), 417, "expectation_failed"),
        (request("GET", "/%ff%00"), 404, "not_found"),
        (request("OPTIONS", "*"), 404, "not_found"),
    ):
        reply = await exchange(rig.url, data)
        assert (reply.status, reply.json()["error"]["code"]) == (status, code), data[:80]
    assert not rig.prefill.headers


async def test_errors_have_the_shape_of_the_api_that_was_called(rig):
    await rig.start(api_key="key", max_body_bytes=100)
    key = [JSON, ("X-Api-Key", "key")]
    for method, headers, body, kind in (
        ("POST", [JSON], BODY, "authentication_error"),
        ("POST", key, b"{", "invalid_request_error"),
        ("POST", key, b" " * 101, "request_too_large"),
        ("GET", key, None, "invalid_request_error"),
    ):
        paths = (CHAT, "/v1/messages", "/v1/messages/count_tokens", "/cohere/v2/chat")
        openai, *anthropic, cohere = [
            (await ask(rig, method, path, headers, body)).json() for path in paths
        ]
        assert list(openai) == ["error"] and cohere["message"]
        for reply in anthropic:
            assert (reply["type"], reply["error"]["type"]) == ("error", kind)
            assert reply["error"]["code"] == openai["error"]["code"]
    assert (await ask(rig, "POST", "/v1/messages/batches")).json()["type"] == "error"
    assert "does not forward" in (await ask(rig, "POST", "/sleep")).json()["error"]["message"]


async def test_a_bug_of_the_router_in_a_stream_is_an_error_event(rig, monkeypatch):
    await rig.start()
    monkeypatch.setattr(Relay, "_outlet", lambda *_: 1 / 0)
    rig.decode.script.append(stream(TOKEN, hang))
    async with rig.http.post(CHAT, data=STREAMED) as response:
        assert await response.content.readuntil(b"\n\n") == TOKEN
        event = await response.content.readuntil(b"\n\n")
    assert json.loads(event.removeprefix(b"data: "))["error"]["code"] == "internal_error"


async def test_token_ids_are_handed_off_with_none_of_the_clients_transfer_params(rig):
    await rig.start()
    kept = {"n": 2, "extra_args": {"a": 1}}
    own = kept | {"max_tokens": 9, "min_tokens": 2, "logprobs": 1}
    mine = {"extra_args": {"a": 1, "kv_transfer_params": {"ticket": "mine"}}}
    assert (await rig.ask(TOKENS, token_ids=[1, 2], sampling_params=own | mine))[0] == 200
    [first], [second] = rig.prefill.bodies, rig.decode.bodies
    assert (first["sampling_params"], second["sampling_params"]) == (kept | {"max_tokens": 1}, own)
    assert second["kv_transfer_params"]["ticket"] == rig.prefill.tickets[0]
    await rig.ask(TOKENS, token_ids=[1, 2], sampling_params={"prompt_logprobs": 0})
    assert len(rig.prefill.bodies) == 1


async def test_sglang_gets_odd_json_and_says_itself_that_it_lacks_a_route(sglang):
    await sglang.start()
    assert (await sglang.ask(prompt=["a", "b"], user="\ud83d", x=float("nan")))[0] == 200
    sglang.decode.script.append(answer(404, {"detail": "Not Found"}))
    assert (await sglang.ask(TOKENS, token_ids=[1], sampling_params={}))[0] == 404
    async with sglang.http.put("/generate", json={"text": "a"}) as response:
        assert response.status == 200
