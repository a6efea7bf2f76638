"""Engines that speak just enough of vLLM's chat API, on bare protocols so that they cost little."""

import asyncio
import contextlib
import itertools
import os
import threading
import time
from dataclasses import dataclass, replace

import httptools
import msgspec
import uvloop

from benchmarks.remote import Remote
from benchmarks.router import answers
from kvferry.protocol import frames, handshake, journal, prefix_keys
from kvferry.protocol.ids import new_id
from kvferry.protocol.messages import EngineStatus, Hello, Occupancy, PrefixSharing, StatusRequest
from kvferry.protocol.tickets import Endpoint

_HOST = "127.0.0.1"
_WHOLE = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n%b"
_NOT_FOUND = b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n"
_STREAM_START = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
    b"transfer-encoding: chunked\r\n\r\n"
)
_STREAM_END = b"0\r\n\r\n"
_JSON = b"application/json"
_MODELS = {"object": "list", "data": [{"id": answers.MODEL, "object": "model", "owned_by": "vllm"}]}
_LARGE_BYTES = 1 << 20
_PAGES = {
    b"/health": (b"text/plain", b""),
    b"/v1/models": (_JSON, msgspec.json.encode(_MODELS)),
}
_INFO = msgspec.json.encode(journal.ServerInfo(journal.VERSION))
_ROOMY = Occupancy(1 << 30, 0, 0, seqs=0, max_seqs=4096, batch_tokens=1 << 24)
_TIMER_S = 0.001  # The event loop has no shorter one.
_BYTES_PER_TOKEN = 4
# As long as a real ticket, but it names no address, so cancelling it connects nowhere.
_OFFER = {"do_remote_prefill": True, "do_remote_decode": False, "ticket": "x" * 200}
_PREFILL_REPLY = msgspec.json.encode(
    {
        "id": "chatcmpl-0",
        "object": "chat.completion",
        "model": answers.MODEL,
        "choices": [{"index": 0, "message": {"content": " 000"}, "finish_reason": "length"}],
        "usage": {"prompt_tokens": 500, "completion_tokens": 1, "total_tokens": 501},
        "kv_transfer_params": _OFFER,
    }
)
_TEXT_REPLY = _PREFILL_REPLY.replace(b'"message":{"content":" 000"}', b'"text":" 000"')


@dataclass(frozen=True)
class Behaviour:
    """How a stub engine answers."""

    token_interval_s: float = 0  # With 0, as fast as the reader takes them.
    large_body_s: float = 0  # Until it answers a large body, which it does not parse.
    secret: str | None = None  # With it, it has a status port, keeps prefix keys and can overlap.
    keeps_journals: bool = True
    cut_after_tokens: int | None = None  # Where the first attempt of each stream breaks off.


class _Request(msgspec.Struct):
    max_tokens: int
    user: str = ""
    stream: bool = False
    return_token_ids: bool | None = None
    kv_transfer_params: dict | None = None


@dataclass
class Counts:
    """What one stub engine has served."""

    requests: int = 0
    handoffs: int = 0
    streamed_bytes: int = 0
    skipped_bytes: int = 0  # Of large bodies.


class Fleet:
    """As many prefill as decode stubs, all in one other process."""

    def __init__(self, remote):
        self._remote = remote
        self.prefill, self.decode = remote.call("urls", "prefill"), remote.call("urls", "decode")

    def counts(self, role):
        return self._remote.call("counts", role)

    def cpu_s(self):
        return self._remote.call("cpu_s")

    def pace(self, token_interval_s):
        self._remote.call("pace", token_interval_s)

    def total(self, role, name):
        return sum(getattr(counts, name) for counts in self.counts(role))


@contextlib.contextmanager
def running(pairs, behaviour):
    with Remote(_Stubs, pairs, behaviour) as remote:
        yield Fleet(remote)


class _Stubs:
    def __init__(self, pairs, behaviour):
        loop, cut = uvloop.new_event_loop(), set()
        self._engines = {
            role: [Engine(behaviour, cut) for _ in range(pairs)] for role in ("prefill", "decode")
        }
        for engine in self._engines["prefill"] + self._engines["decode"]:
            loop.run_until_complete(engine.start())
        threading.Thread(target=loop.run_forever, daemon=True).start()

    def urls(self, role):
        return [engine.url for engine in self._engines[role]]

    def counts(self, role):
        return [engine.counts for engine in self._engines[role]]

    def cpu_s(self):
        return time.process_time()

    def pace(self, token_interval_s):
        for engine in self._engines["prefill"] + self._engines["decode"]:
            engine.behaviour = replace(engine.behaviour, token_interval_s=token_interval_s)


class Engine:
    """One stub engine: an HTTP server with counters."""

    def __init__(self, behaviour, cut_tags=None):
        self.behaviour, self.cut_tags = behaviour, cut_tags
        self.counts = Counts()
        self.metrics = b"kvferry_held_blocks 0.0\n"
        self.transports = set()
        self.epoch, self._keys = new_id(), prefix_keys.KeyTable()

    async def start(self):
        serve = asyncio.get_running_loop().create_server
        self.server = await serve(lambda: _Connection(self), _HOST, 0, backlog=2048)
        self.url = f"http://{_HOST}:{self.server.sockets[0].getsockname()[1]}"
        if self.behaviour.secret:
            self.status_server = await serve(lambda: _StatusPort(self), _HOST, 0)
            self._port = port = self.status_server.sockets[0].getsockname()[1]
            labels = f'status_epoch="{self.epoch}",status_host="{_HOST}",status_port="{port}"'
            self.metrics += f"kvferry_status_info{{{labels}}} 1.0\n".encode()

    def status(self, asked):
        """The status port also stands in for the sender, to which a router sends its notices."""
        keys = None if asked.keys_since is None else self._keys.changes(asked.keys_since)
        senders, sharing = (Endpoint(_HOST, self._port, self.epoch),), PrefixSharing(True, 0, keys)
        return EngineStatus(senders, 30, 120, occupancy=_ROOMY, sharing=sharing)

    def count(self, request):
        self.counts.requests += 1
        params = request.kv_transfer_params or {}
        self.counts.handoffs += "ticket" in params
        for key in prefix_keys.read_hints(params).keys:
            self._keys.add(key, key.to_bytes(8))


class _StatusPort(asyncio.Protocol):
    def __init__(self, engine):
        self._engine, self._parser = engine, frames.FrameParser()
        self._asked = handshake.challenge(os.urandom(16))

    def connection_made(self, transport):
        self._transport = transport
        self._engine.transports.add(transport)
        transport.write(frames.encode(self._asked))

    def connection_lost(self, _):
        self._engine.transports.discard(self._transport)

    def data_received(self, data):
        engine = self._engine
        while data:
            size = self._parser.wanted_bytes
            message, data = self._parser.feed(data[:size]), data[size:]
            if isinstance(message, Hello):
                key = engine.behaviour.secret.encode()
                welcome = handshake.welcome(key, self._asked, message, engine.epoch, b"")
                self._transport.write(frames.encode(welcome))
                self._parser.limit_bytes = frames.MAX_FRAME_BYTES
            elif isinstance(message, StatusRequest):
                self._transport.write(frames.encode(engine.status(message)))


class _Connection(asyncio.Protocol):
    def __init__(self, engine):
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._path = self._body = b""
        self._body_bytes = 0
        self._chunks = iter(())
        self._paused = False
        self._json_bytes = None  # If it was asked for a journal.

    def connection_made(self, transport):
        self._transport = transport
        self._engine.transports.add(transport)

    def connection_lost(self, _):
        self._engine.transports.discard(self._transport)

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_message_begin(self):
        self._json_bytes = None

    def on_header(self, name, value):
        if name == journal.HEADER.encode():
            self._json_bytes = int(value)

    def on_url(self, part):
        self._path += part

    def on_body(self, part):
        self._body_bytes += len(part)
        if self._body_bytes <= _LARGE_BYTES:
            self._body += part

    def on_message_complete(self):
        path, body, self._path, self._body = self._path, self._body, b"", b""
        size_bytes, self._body_bytes = self._body_bytes, 0
        if size_bytes > _LARGE_BYTES:  # Parsing it would pause this stub's own streams.
            self._engine.counts.skipped_bytes += size_bytes
            reply = _TEXT_REPLY if path == b"/v1/completions" else _PREFILL_REPLY
            self._loop.call_later(
                self._engine.behaviour.large_body_s, self._send_whole, _JSON, reply
            )
        elif path == b"/v1/chat/completions":
            self._generate(body)
        elif path == b"/metrics":
            self._send_whole(b"text/plain", self._engine.metrics)
        elif path == journal.INFO_PATH.encode() and self._engine.behaviour.keeps_journals:
            self._send_whole(_JSON, _INFO)
        elif path in _PAGES:
            self._send_whole(*_PAGES[path])
        else:
            self._transport.write(_NOT_FOUND)

    def pause_writing(self):
        self._paused = True

    def resume_writing(self):
        self._paused = False
        if not self._engine.behaviour.token_interval_s:
            self._loop.call_soon(self._pump)

    def _generate(self, body):
        request = msgspec.json.decode(body[: self._json_bytes], type=_Request)
        self._engine.count(request)
        if not request.stream:
            self._send_whole(_JSON, _PREFILL_REPLY)
            return
        tag, cut_after = int(request.user), self._engine.behaviour.cut_after_tokens
        if cut_after is not None and tag in self._engine.cut_tags:
            tag, cut_after = tag + (1 << 64), None  # Another engine makes up another id.
        elif cut_after is not None:
            self._engine.cut_tags.add(tag)
        unjournaled = request.max_tokens
        if self._json_bytes is not None:
            unjournaled = body.count(journal.END, self._json_bytes)  # Those that it replays.
        chunks = _chunks(tag, request, len(body) // _BYTES_PER_TOKEN, unjournaled)
        self._chunks = chunks if cut_after is None else self._cut(chunks, cut_after)
        self._pump()

    def _cut(self, chunks, tokens):
        yield from itertools.islice(chunks, tokens)
        self._transport.close()

    def _send_whole(self, content_type, body):
        if not self._transport.is_closing():
            self._transport.write(_WHOLE % (content_type, len(body), body))

    def _pump(self):
        interval_s = self._engine.behaviour.token_interval_s
        for chunk in self._chunks:
            if self._transport.is_closing():
                return
            self._transport.write(chunk)
            self._engine.counts.streamed_bytes += len(chunk)
            if interval_s and not chunk.endswith(_STREAM_END):
                self._pump_after(interval_s)
                return
            if self._paused:
                return

    def _pump_after(self, interval_s):
        if interval_s >= _TIMER_S:
            self._loop.call_later(interval_s, self._pump)
            return
        due_s = time.perf_counter() + interval_s
        while time.perf_counter() < due_s:
            pass
        self._loop.call_soon(self._pump)


def _chunks(tag, request, prompt_tokens, unjournaled):
    """One write for each token. The first brings the headers with it, and the last the end."""
    tokens, has_ids = request.max_tokens, request.return_token_ids
    prompt = answers.prompt_ids(prompt_tokens) if has_ids else b"null"
    before = _STREAM_START + _framed(answers.role_event(tag, prompt))
    for index in range(tokens):
        entry = answers.entry(index) if index >= unjournaled else b""
        after = _framed(answers.DONE) + _STREAM_END if index == tokens - 1 else b""
        yield before + _framed(entry + answers.token_event(tag, index, tokens, has_ids)) + after
        before = b""


def _framed(data):
    return b"%x\r\n%b\r\n" % (len(data), data)
