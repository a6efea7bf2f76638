"""The router's C functions, against the Python that would do the same."""

import json
import os
import select
import socket
from contextlib import ExitStack

import httptools
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kvferry.protocol.journal import END, ENTRY
from kvferry.router._native import is_utf8, json_depth, lend, pump, reclaim, sift
from kvferry.router.api import routes
from kvferry.router.request.journal.reply import _BLOCK
from tests.router.stubs import ABORT, DONE, FINISH, TOKEN

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)

_NAMES = ("error", "message_stop", "response.completed", "response.incomplete", "response.failed")
_NOTABLE = (
    *(ABORT, FINISH, DONE, FINISH.replace(b'":', b'": '), b'data: {"error":{}}\n\n'),
    *(b"event: %b\ndata: {}\n\n" % name.encode() for name in _NAMES),
    b'event: message_delta\ndata: {"type":"message_delta","delta":{}}\n\n',
    b'data: {"type":"message","usage":{"output_tokens":0}}\n\n',
)
_ORDINARY = (TOKEN, b":+AAAA\n\n", b'event: content_block_delta\ndata: {"text":":+"}\n\n')
_ODD = (b"\n", END, b":", b":+", b":ready\n\n", b": ping\n\n", b"\r\n", b"0\r\n\r\n", b"x", b"\0")


def joined(pieces, **sizes):
    return st.lists(st.sampled_from(pieces), **sizes).map(b"".join)


def framed(content):
    return b"%x\r\n%b\r\n" % (len(content), content)


class Parsed:
    """What the router's HTTP parser makes of a chunked body."""

    def __init__(self, data):
        self.body = b""
        head = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
        httptools.HttpResponseParser(self).feed_data(head + data)

    def on_body(self, data):
        self.body += data


@st.composite
def damaged_chunks(draw):
    contents = draw(st.lists(joined(4 * _ORDINARY + _ODD, min_size=1, max_size=4), max_size=3))
    data = b"".join(map(framed, contents))
    start = draw(st.integers(0, len(data)))
    damaged = data[:start] + draw(st.binary(max_size=2)) + data[start + draw(st.integers(0, 3)) :]
    return draw(st.sampled_from([data, damaged, data[:start], data[start:]]))


@settings(seeded, max_examples=500)
@given(damaged_chunks(), st.booleans())
@example(framed(b":+a\nb\n\n"), True)
@example(framed(b"a\n:+b\n\n"), True)
@example(b"ffffff\r\n\n\n\r\n", False)
def test_what_sift_takes_is_what_the_coroutine_would_have_read(data, has_journal):
    if (sifted := sift(data, (), has_journal)) is None:
        return
    # The parser is left between two chunks.
    body = Parsed(data).body
    assert Parsed(data + framed(b"next")).body == body + b"next" and body[-2:] in (END, b"")
    parts = _BLOCK.split(body) if has_journal else [body]
    assert all(block.startswith(ENTRY) for block in parts[1::2])
    assert sifted == (b"".join(parts[1::2]), b"".join(parts[::2]))


@pytest.mark.parametrize("api", routes.GENERATING.values(), ids=routes.GENERATING)
def test_sift_takes_tokens_and_leaves_whatever_an_api_must_see(api):
    ordinary = b"".join(_ORDINARY)
    assert sift(framed(ordinary) + framed(ordinary), api.notable, True)
    for event in _NOTABLE:
        checks = api.has_finish, api.has_error, api.is_aborted, api.ends_stream
        for events in (event, ordinary + event, event + ordinary):
            if any(check(events) for check in checks):
                assert sift(framed(events), api.notable, True) is None, events


def depth_of(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


_TEXTS = st.text('\\"[]{}a\N{SHIP}', max_size=6)


@settings(seeded, max_examples=60)
@given(st.recursive(_TEXTS, lambda inner: st.lists(inner) | st.dictionaries(_TEXTS, inner)))
def test_json_depth(value):
    text = json.dumps(value, ensure_ascii=False).encode()
    assert json_depth(text) == json_depth(bytearray(text)) == depth_of(value)
    assert json_depth(text[: len(text) // 2]) <= depth_of(value)


def test_is_utf8_agrees_with_python_at_every_edge():
    edges = (0x41, 0x7F, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0)
    for first in range(256):
        for rest in [bytes([second, *more]) for second in edges for more in _TAILS] + [b""]:
            for before, after in ((b"", b""), (b"a" * (first % 17), b"a" * 9)):
                text = before + bytes([first]) + rest + after
                assert is_utf8(text) == (text.decode(errors="ignore").encode() == text), text


_TAILS = (b"", b"\x80", b"A", b"\xbf\xbf", b"\x80\xc0", b"\xc0\x80")


def test_a_late_event_does_not_reach_a_stream_of_another_routers_pump():
    """That router would never get the notice, and its stream would stand still."""
    with ExitStack() as opened:
        engine, far, client, _ = map(
            opened.enter_context, socket.socketpair() + socket.socketpair()
        )
        own, other = opened.enter_context(select.epoll()), opened.enter_context(select.epoll())
        far.sendall(b"more than tokens")
        lend(own.fileno(), engine.fileno(), client.fileno(), (), False, 1)
        other.register(engine, select.EPOLLIN | select.EPOLLONESHOT)
        reading, writing = os.pipe()
        opened.callback(os.close, writing)
        os.close(reading)  # The pump ends after the event that is already there.
        pump(other.fileno(), writing)
        assert reclaim(engine.fileno()) == (b"",) * 4


def test_misuse_raises():
    with pytest.raises(TypeError, match="at most 16"):
        sift(b"", (b"a",) * 17, False)
    with pytest.raises(TypeError):
        sift(b"", ("text",), False)
    with pytest.raises(OSError, match="Bad file descriptor"):
        lend(-1, 5000, -1, (), False, 1)
    with pytest.raises(ValueError, match="5000 was not lent"):
        reclaim(5000)
