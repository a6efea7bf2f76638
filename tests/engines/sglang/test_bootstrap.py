"""The bootstrap server and the plugin's start, over real sockets and without SGLang."""

import contextlib
import importlib.metadata
import os
import queue
import socket

import msgspec
import numpy as np
import pytest

import kvferry
from kvferry.engines import sglang
from kvferry.engines.sglang.bootstrap import client
from kvferry.engines.sglang.bootstrap.connection import BootstrapConnection
from kvferry.engines.sglang.bootstrap.rooms import Enter, Left, Matched, Ready, Rooms, Started
from kvferry.engines.sglang.bootstrap.server import BootstrapServer
from kvferry.engines.sglang.settings import VARIABLE, read_settings
from kvferry.protocol.messages import Refusal
from kvferry.transfer.channel import Channel
from kvferry.transfer.secret import load_secret
from tests.support.waiting import wait_until

SECRET = load_secret("a secret for tests")
P, D, OTHER = "a" * 32, "b" * 32, "c" * 32


@pytest.fixture
def server():
    with contextlib.closing(BootstrapServer("127.0.0.1", 0, SECRET, 8000)) as server:
        yield server


def failure_to_enter(port, secret=SECRET, host="127.0.0.1"):
    errors = queue.SimpleQueue()
    with contextlib.closing(client.BootstrapClient(secret)) as rank:
        rank.enter((host, port), Enter(D, b"key", 0, 1), errors.put)
        return errors.get(timeout=20)


def test_members_match_only_when_all_their_ranks_have_entered():
    rooms = Rooms()
    assert rooms.on_message("p", Enter(P, b"key", 0, 1, "ticket")) == []
    for _ in range(2):  # One rank twice is not two ranks.
        assert rooms.on_message("d0", Enter(D, b"key", 0, 2)) == []
    assert rooms.on_message("d1", Enter(D, b"key", 1, 2)) == [
        ("p", Matched(P, "ticket")),
        *((connection, Matched(D, "ticket")) for connection in ("d0", "d1")),
    ]
    assert rooms.on_message("d0", Started(D)) == []
    assert rooms.on_message("d1", Ready(D, 16)) == [("p", Ready(P, 16))]
    assert rooms.on_message("p", Started(P)) == [("d0", Started(D)), ("d1", Started(D))]
    assert len(rooms) == 0


def test_a_decode_member_that_left_before_its_match_does_not_fail_the_next_prefill():
    rooms, reason = Rooms(), Refusal("cancelled", "")
    rooms.on_message("p", Enter(P, b"key", 0, 1, "ticket"))
    rooms.on_message("late", Enter(OTHER, b"key", 0, 1))
    rooms.on_message("d", Enter(D, b"key", 0, 1))
    assert rooms.on_message("late", Left(OTHER, reason, was_matched=False)) == [
        ("late", Left(OTHER, reason)),
        ("p", Matched(P, None)),
        ("p", Matched(P, "ticket")),
        ("d", Matched(D, "ticket")),
    ]


def test_a_prefill_member_that_left_before_its_match_does_not_fail_the_next_decode():
    rooms, reason = Rooms(), Refusal("cancelled", "")
    rooms.on_message("d", Enter(D, b"key", 0, 1))
    rooms.on_message("late", Enter(OTHER, b"key", 0, 1, "stale"))
    rooms.on_message("d", Ready(D, 16))
    assert ("d", Matched(D, None)) in rooms.on_message(
        "late", Left(OTHER, reason, was_matched=False)
    )
    assert rooms.on_message("p", Enter(P, b"key", 0, 1, "ticket")) == [
        ("p", Matched(P, "ticket")),
        ("d", Matched(D, "ticket")),
        ("p", Ready(P, 16)),
    ]


def test_a_rank_that_hangs_up_ends_its_members_and_their_partners():
    rooms = Rooms()
    rooms.on_message("p", Enter(P, b"key", 0, 1, "ticket"))
    rooms.on_message("d", Enter(D, b"key", 0, 1))
    rooms.on_message("d", Enter(OTHER, b"key", 0, 1))
    assert [
        message.reason.code for connection, message in rooms.on_disconnect("d") if connection == "p"
    ] == ["interrupted"]
    assert len(rooms) == 0


def test_a_full_server_says_so_and_takes_more_when_one_has_left():
    rooms = Rooms(max_members=1)
    rooms.on_message("p", Enter(P, b"key", 0, 1, "ticket"))
    [(_, message)] = rooms.on_message("d", Enter(D, b"other", 0, 1))
    assert message.reason.code == "busy"
    rooms.on_message("p", Left(P, Refusal("cancelled", "")))
    assert rooms.on_message("d", Enter(D, b"other", 0, 1)) == []


def test_another_secret_is_refused(server):
    assert failure_to_enter(server.port, load_secret("another")).code == "unauthorized"
    assert len(server.rooms) == 0


def test_a_bootstrap_handshake_opens_no_sender():
    with kvferry.Sender({"layer": np.zeros((1, 8))}, secret=SECRET.key) as sender:
        assert failure_to_enter(sender.endpoint.port).code == "unauthorized"


def test_a_message_with_a_wrong_signature_ends_the_connection(server):
    connection = BootstrapConnection(SECRET.key)
    with contextlib.closing(Channel(socket.create_connection(("127.0.0.1", server.port)))) as ours:
        connection.connect(ours)
        body = msgspec.msgpack.encode(Enter(P, b"key", 0, 1, "ticket"))
        ours.socket.sendall(len(body).to_bytes(4, "little") + os.urandom(16) + body)
        with pytest.raises((ConnectionError, kvferry.TransferError)):
            list(connection.messages())
        connection.close()
    assert len(server.rooms) == 0


def test_with_the_key_file_server_and_client_keep_to_loopback():
    secret = load_secret()
    with contextlib.closing(
        BootstrapServer("a name that is not loopback", 0, secret, 8000)
    ) as server:
        assert server._listener.address == "127.0.0.1"
        # The guard goes by the name, and this one would reach that server.
        with pytest.raises(kvferry.TransferError, match="needs a secret: set KVFERRY_SECRET"):
            failure_to_enter(server.port, secret, host="127.1")


def test_an_idle_connection_is_closed_and_opened_again_on_demand(server, monkeypatch):
    monkeypatch.setattr(client, "IDLE_S", 0.01)
    address, errors = ("127.0.0.1", server.port), []
    with contextlib.closing(client.BootstrapClient(SECRET)) as rank:
        for _ in range(2):
            prefill = rank.enter(address, Enter(P, b"key", 0, 1, "ticket"), errors.append)
            decode = rank.enter(address, Enter(D, b"key", 0, 1), errors.append)
            wait_until(lambda d=decode: d.ticket == "ticket", "the match", 20, 0.001)
            prefill.send_started()
            decode.started.result(20)
            wait_until(lambda: not rank._servers, "the connection to be closed", 20, 0.005)
    assert not errors


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "it is a JSON object with: transport, "),
        ('{"lease": 1}', "unknown field `lease`"),
        ('{"meet_timeout_s": 0}', "meet_timeout_s must be above 0"),
        ('{"transport": "pigeon"}', "pigeon"),
        ('{"quarantine_share": 2}', "quarantine_share"),
        ("[]", "Expected `object`"),
    ],
)
def test_bad_settings_are_named(monkeypatch, text, message):
    monkeypatch.setenv(VARIABLE, text)
    with pytest.raises(kvferry.ConfigError, match=message):
        read_settings()


@pytest.mark.parametrize(
    ("bootstrap", "waiting", "text", "limits_s"),
    [
        ("", "", "", (None, None, 60, 300)),
        ("600", "", "", (600, None, 600, 900)),
        ("", "20", "", (None, 20, 60, 320)),
        ("600", "700", '{"meet_timeout_s": 5, "waiting_timeout_s": 9}', (600, 9, 5, 609)),
        ("9999999999", "", "", (604800, None, 604800, 604800)),
    ],
)
def test_sglangs_time_outs_apply_unless_ours_are_set(
    monkeypatch, bootstrap, waiting, text, limits_s
):
    monkeypatch.setenv("SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT", bootstrap)
    monkeypatch.setenv("SGLANG_DISAGGREGATION_WAITING_TIMEOUT", waiting)
    monkeypatch.setenv(VARIABLE, text)
    names = "bootstrap_timeout_s", "waiting_timeout_s", "meet_timeout_s", "max_hold_s"
    assert tuple(getattr(read_settings(), name) for name in names) == limits_s


@pytest.mark.parametrize("text", ["soon", "0", "nan"])
def test_a_bad_time_out_of_sglangs_is_named(monkeypatch, text):
    monkeypatch.setenv("SGLANG_DISAGGREGATION_WAITING_TIMEOUT", text)
    with pytest.raises(kvferry.ConfigError, match="SGLANG_DISAGGREGATION_WAITING_TIMEOUT must be"):
        read_settings()


@pytest.mark.parametrize("allowed", [None, "9.8", "9.9"])
def test_an_untested_version_is_refused_unless_it_is_named(monkeypatch, caplog, allowed):
    installed = []
    patches = type("Patches", (), {"install": lambda: installed.append(True)})
    monkeypatch.setattr(sglang, "patches", patches, raising=False)
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "9.9")
    monkeypatch.setenv(VARIABLE, msgspec.json.encode({"untested_version": allowed}).decode())
    sglang.register()
    assert bool(installed) == (allowed == "9.9")
    assert ("tested with SGLang 1.0.1, and this is 9.9" in caplog.text) != bool(installed)
