"""Keys, TLS and limits. A refused request reaches no engine."""

import asyncio
import json
import ssl
import subprocess

import aiohttp
import pytest

from kvferry.errors import ConfigError
from kvferry.router import Router, Settings, listen, load_tls, local_url, serving
from kvferry.router.api.body import MAX_DEPTH, is_too_deep
from tests.router.stubs import COMPLETIONS, END, TOKEN, stream, until, wait_for


async def status_of(rig, method, path, headers=None):
    async with rig.http.request(method, path, json={}, headers=headers) as response:
        return response.status


async def test_clients_need_the_key_and_engines_get_their_own(rig):
    await rig.start(api_key="ours", engine_key="theirs")
    guarded = [("POST", COMPLETIONS), ("POST", "/tokenize"), ("GET", "/v1/models")]
    guarded += [("GET", "/status"), ("GET", "/metrics")]
    for headers in ({}, {"Authorization": "Bearer theirs"}, {"Authorization": "Basic ours"}):
        assert {await status_of(rig, *route, headers) for route in guarded} == {401}
    assert not rig.decode.raw_bodies and not rig.prefill.raw_bodies
    for headers in ({"Authorization": "bearer ours"}, {"x-api-key": "ours"}):
        assert {await status_of(rig, *route, headers) for route in guarded} == {200}
    for sent in rig.prefill.headers + rig.decode.headers:
        assert sent["Authorization"] == "Bearer theirs" and "ours" not in str(sent.values())
    assert await status_of(rig, "GET", "/health") == 200


@pytest.mark.parametrize("key", ["", " ", "a\r", "a\nb"])
def test_a_key_that_no_header_can_carry_is_refused(key):
    with pytest.raises(ConfigError, match="API key"):
        Settings(api_key=key)


async def test_requests_past_the_limit_get_503_until_there_is_room(rig):
    await rig.start(max_in_flight=2)
    finish = asyncio.Event()
    rig.decode.script.extend([stream(TOKEN, wait_for(finish), END)] * 2)
    asks = [asyncio.create_task(rig.ask(stream=True)) for _ in range(2)]
    await until(lambda: rig.decode.active == 2)
    async with rig.http.post(COMPLETIONS, json={}) as response:
        assert (response.status, response.headers["Retry-After"]) == (503, "1")
        assert (await response.json())["error"]["code"] == "overloaded"
    assert (await rig.get("/health"))[0] == 200
    finish.set()
    await asyncio.gather(*asks)
    assert (await rig.ask())[0] == 200


def nested(depth, inner=1):
    return inner if depth == 0 else [nested(depth - 1, inner)]


@pytest.mark.parametrize(
    ("value", "too_deep"),
    [
        (nested(MAX_DEPTH), False),
        (nested(MAX_DEPTH + 1), True),
        ([[1]] * 1000, False),
        (["[" * 1000, '"[' * 1000, "\\", "{" * 1000], False),
        (["\\", nested(MAX_DEPTH, "]")], True),
    ],
)
def test_nesting_counts_brackets_outside_strings_only(value, too_deep):
    assert is_too_deep(json.dumps(value).encode()) == too_deep


async def test_deep_nesting_is_refused_with_the_limit(rig):
    await rig.start()
    status, body = await rig.ask(prompt=nested(MAX_DEPTH))
    assert status == 400 and b"128 levels" in body and not rig.prefill.raw_bodies


async def test_routes_that_pass_through_drop_a_clients_transfer_params_too(rig):
    await rig.start()
    await rig.ask("/v1/chat/completions/batch", kv_transfer_params={"do_remote_decode": True})
    assert rig.decode.bodies == [{"prompt": "a"}] and not rig.prefill.raw_bodies


@pytest.mark.parametrize(
    "path",
    ["/collective_rpc", "/v1/load_lora_adapter", "/v1/responses/..%2F..%2Fsleep%3F/cancel"],
)
async def test_administrative_routes_are_out_of_reach(rig, path):
    await rig.start()
    assert await status_of(rig, "POST", path) == 404
    assert not rig.decode.raw_bodies and not rig.prefill.raw_bodies


async def test_tls(rig, tmp_path):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=router"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    with pytest.raises(ConfigError, match="cannot load the TLS certificate"):
        load_tls(certificate, None)
    await rig.start()
    heard, ended = asyncio.Event(), asyncio.Event()
    rig.decode.script.append(stream(TOKEN, wait_for(heard), TOKEN, wait_for(ended), END))
    trust = ssl.create_default_context(cafile=certificate)
    with listen("127.0.0.1", 0) as listener:
        url = local_url(listener).replace("http", "https") + COMPLETIONS
        second = Router(rig.pool, rig.cancelled.append)
        async with (
            serving(second, listener, 0, load_tls(certificate, key)),
            aiohttp.ClientSession() as http,
            http.post(url, json={"stream": True}, ssl=trust) as response,
        ):
            for event in (heard, ended):  # The second token comes while the request waits.
                assert await response.content.readuntil(b"\n\n") == TOKEN
                event.set()
            assert await response.read() == END
