"""Bad input gets a named error, and the engine lives to hand off again."""

import contextlib
import random
import socket

import pytest

from kvferry.protocol.frames import FrameParser
from kvferry.protocol.messages import Refusal
from tests.support.handoffs import read_ticket, reissue

SPOILERS = {
    "empty": (lambda _: "", "not a kvferry ticket"),
    "garbled": (lambda params: params["ticket"].replace(".", "!\n"), "not a kvferry ticket"),
    "cut short": (lambda params: params["ticket"][:-1], "wrong signature"),
    "altered": (lambda params: params["ticket"].replace(".", ".A", 1), "wrong signature"),
    "forged": (lambda params: reissue(params, b"a guess")["ticket"], "wrong signature"),
    "huge": (lambda _: "x" * 100_000, "at most 65536 characters"),
    "null": (lambda _: None, "a ticket is a string, not NoneType"),
    "number": (lambda _: 7, "a ticket is a string, not int"),
    "object": (lambda params: params, "a ticket is a string, not dict"),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_a_bad_ticket(pair, fresh, spoiler):
    (spoil, message), prompt = SPOILERS[spoiler], fresh(20)
    with pair.expecting(19, pulls={"bad_ticket": 1, "ok": 1}, offers={"pulled": 1}):
        params, logged = pair.offer(prompt), pair.decode.log.stat().st_size
        pair.answer(params | {"ticket": spoil(params)}, prompt, max_tokens=4)
        assert message.encode() in pair.decode.log.read_bytes()[logged:]
        pair.answer(params, prompt, max_tokens=4)


def test_params_meant_for_another_connector(pair, fresh):
    params = {"do_remote_prefill": True, "remote_block_ids": [-1, 10**9], "remote_port": "x"}
    with pair.expecting(0, pulls={"bad_ticket": 1}, offers={}):
        pair.answer(params, fresh())


def test_params_that_ask_for_nothing(pair, fresh):
    with pair.expecting(0, pulls={}, offers={}):
        for params in ({}, {"ticket": "x"}, {"do_remote_decode": 0, "handoff": [{}]}):
            pair.answer(params, fresh())


@pytest.mark.parametrize("params", ["text", 7, ["do_remote_prefill"]])
def test_params_that_are_no_object(pair, fresh, params):
    body = {"prompt": fresh(), "max_tokens": 1}
    response = pair.decode.post("/v1/completions", body | {"kv_transfer_params": params})
    assert response.status_code == 400
    # This way they get past the front end's validation. What it then answers is up to vLLM.
    pair.decode.post("/v1/completions", body | {"vllm_xargs": {"kv_transfer_params": params}})
    with pair.succeeding(99):
        pair.hand_off(fresh(100))


@pytest.mark.parametrize("handoff", ["short", 7, {"id": 1}])
def test_a_malformed_handoff_id_is_replaced(pair, fresh, handoff):
    with pair.succeeding(99):
        pair.hand_off(fresh(100), handoff)
    assert "ignoring a malformed handoff id" in pair.prefill.log_tail()


@pytest.mark.slow
def test_another_secret(start, pair_with, fresh):
    secret, prompt = "another fleet's secret", fresh(20)
    pair = pair_with(decode=start(env={"KVFERRY_SECRET": secret}))
    failures = {"bad_ticket": 1, "unauthorized": 1}
    with pair.expecting(0, pulls=failures, offers={"pulled": 1}):
        params = pair.offer(prompt)
        pair.answer(params, prompt)
        pair.answer(reissue(params, secret.encode()), prompt)
        pair_with().answer(params, prompt)
    assert "do not have the same secret" in pair.decode.log_tail()


def test_random_bytes_on_the_data_port(pair, fresh):
    prompt, rng = fresh(100), random.Random(0)
    with pair.succeeding(99):
        params = pair.offer(prompt)
        (sender,) = read_ticket(params).senders
        for start in (b"", b"KVFY", b"KVFY\x40\0\0\0"):
            with socket.create_connection((sender.host, sender.port), timeout=30) as stranger:
                stranger.sendall(start + rng.randbytes(256 - len(start)))
                _challenge, refusal = messages_from(stranger)
            assert isinstance(refusal, Refusal)
            assert refusal.code == "protocol"
        pair.answer(params, prompt)


def messages_from(sock):
    parser = FrameParser()
    with contextlib.suppress(ConnectionResetError):
        while data := sock.recv(parser.wanted_bytes):
            if (message := parser.feed(data)) is not None:
                yield message
