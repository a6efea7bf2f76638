"""Streams whose tokens a tap or the pump relays, on real sockets and on both event loops."""

import asyncio
import gc
import json
import random
import select
import socket
import weakref

import psutil
import pytest
import uvloop

from kvferry.protocol import journal
from kvferry.router.request.relay import Relay
from kvferry.router.request.state import RequestState
from kvferry.router.upstream import pump
from tests.router.request.journal.test_moves import JournalRig, counted, text_of
from tests.router.stubs import COMPLETIONS, END, TOKEN, Rig, answer, drop, stream, until

_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_ENTRY = journal.encode(journal.Entry(0, [journal.Delta(0, "hi", [1])], 0, 0))
_LAST_CHUNK = b"0\r\n\r\n"


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request):
    async def with_stream(scenario):
        async with RawStream() as stream, asyncio.timeout(30):
            await stream.begin()
            await scenario(stream)

    return lambda scenario: request.param(with_stream(scenario))


def framed(content):
    return b"%x\r\n%b\r\n" % (len(content), content)


def unframed(data):
    contents = []
    while data != _LAST_CHUNK:
        size, _, data = data.partition(b"\r\n")
        contents.append(data[: int(size, 16)])
        assert contents[-1] and data[len(contents[-1]) :].startswith(b"\r\n")
        data = data[len(contents[-1]) + 2 :]
    return b"".join(contents)


def token(number, size=1):
    return TOKEN.replace(b"hi", b"%d%b" % (number, b"x" * size))


class RawStream(Rig):
    """One journaled stream, of which the test has the engine's socket and the client's."""

    def new_stub(self, host):
        stub = super().new_stub(host)
        stub.info = answer(200, {"journal": journal.VERSION})
        return stub

    async def begin(self):
        await self.connect()
        await self.read_until(framed(TOKEN))
        await until(lambda: self.loans)

    async def connect(self, send_bytes=None, **settings):
        """Until the engine has sent its first token."""
        await self.start(min_handoff_tokens=99, **settings)
        self.loop, self.is_dropped = asyncio.get_running_loop(), False
        self.decode.script.append(self._hand_over)
        self._asked = asyncio.Event()
        if send_bytes:  # The router's end of the connection inherits it.
            self.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, send_bytes)
        self.client = self.enter_context(socket.socket())
        self.client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 << 10)
        self.client.connect(self.listener.getsockname())
        self.client.setblocking(False)
        body = json.dumps({"prompt": "a", "stream": True})
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
        self.client.sendall((head + body).encode())
        await self._asked.wait()
        self.engine.sendall(_HEAD + framed(_ENTRY + TOKEN))

    async def _hand_over(self, request):
        self.engine = self.enter_context(request.transport.get_extra_info("socket").dup())
        self._asked.set()
        try:
            await asyncio.Event().wait()
        finally:
            self.is_dropped = True

    @property
    def loans(self):
        return len(self.router._fleet._connections._pump._on_stopped)

    async def send(self, data):
        await self.loop.sock_sendall(self.engine, data)

    async def read_until(self, end):
        data = bytearray()
        while not data.endswith(end):
            more = await self.loop.sock_recv(self.client, 1 << 20)
            assert more, data[-300:]
            data += more
        return bytes(data)

    async def gaps(self):
        metrics = await self.metrics()
        return sum(count for (name, *_), count in metrics.items() if name == "itl_seconds_count")


def test_tokens_pass_while_the_event_loop_stands_still_and_are_counted_later(run):
    async def scenario(stream):
        for number in range(50):
            stream.engine.sendall(framed(_ENTRY + token(number)))
            assert select.select([stream.client], [], [], 20)[0]
            assert stream.client.recv(1000) == framed(token(number))
        await stream.send(framed(END) + _LAST_CHUNK)
        assert unframed(await stream.read_until(_LAST_CHUNK)) == END
        assert await stream.gaps() == 50 and not stream.loans

    run(scenario)


def test_the_metrics_see_a_stream_that_goes_on(run, monkeypatch):
    monkeypatch.setattr(pump, "MAX_LOAN_S", 0)

    async def scenario(stream):
        await stream.send(framed(_ENTRY + TOKEN))
        await until(lambda: not stream.loans)
        assert await stream.gaps() == 1

    run(scenario)


def test_the_client_gets_the_same_events_however_they_are_cut(run):
    rng = random.Random(0)

    async def scenario(stream):
        reading, events = asyncio.create_task(stream.read_until(_LAST_CHUNK)), []
        for number in range(1500):
            events.append(token(number, rng.choice([1] * 100 + [3000, 70_000])))
            events[-1] += b": ping\n\n" * (rng.random() < 0.01)
            content = _ENTRY + events[-1]
            at = rng.randrange(1, len(content)) if rng.random() < 0.05 else 0
            data = b"".join(framed(part) for part in (content[:at], content[at:]) if part)
            at = rng.choice([1, 2, 3, 4, -1, -2, rng.randrange(len(data))] + [0] * 60)
            for part in filter(None, (data[:at], data[at:])):
                await stream.send(part)
                await asyncio.sleep(0.001 * (rng.random() < 0.1))
        await stream.send(framed(END) + _LAST_CHUNK)
        assert unframed(await reading) == b"".join(events) + END

    run(scenario)


def test_a_client_that_does_not_read_holds_up_the_engine_and_then_misses_nothing(run):
    async def scenario(stream):
        events, unsent = [], b""
        # Until the engine has had no room for a while. Socket buffers hold a few megabytes.
        while await asyncio.to_thread(lambda: select.select([], [stream.engine], [], 0.2)[1]):
            if not unsent:
                events.append(token(len(events), 20_000))
                unsent = framed(_ENTRY + events[-1])
            unsent = unsent[stream.engine.send(unsent) :]
            assert len(events) < 3000
        reading = asyncio.create_task(stream.read_until(_LAST_CHUNK))
        await stream.send(unsent + framed(END) + _LAST_CHUNK)
        assert unframed(await reading) == b"".join(events) + END

    run(scenario)


def test_a_hang_up_ends_the_loan_and_the_engines_request(run):
    async def scenario(stream):
        address = stream.client.getsockname()
        stream.client.close()
        await until(lambda: stream.is_dropped and not stream.loans)
        assert all(one.raddr != address for one in psutil.Process().net_connections())

    run(scenario)


async def test_a_connection_that_closed_while_the_request_was_busy_is_not_lent(rig, monkeypatch):
    begin = Relay._begin

    async def begin_late(relay, reply):
        await until(lambda: reply._connection._failure)
        await begin(relay, reply)

    monkeypatch.setattr(Relay, "_begin", begin_late)
    await rig.start(resume=False)
    rig.decode.script.append(stream(TOKEN, drop))
    status, body = await rig.ask(stream=True)
    assert status == 200 and body.startswith(TOKEN) and b"stream_cut" in body


async def test_a_resume_has_all_that_the_pump_relayed():
    async def cut(request):
        request.transport.close()
        await asyncio.Event().wait()

    async with JournalRig() as rig:
        await rig.start()
        rig.source.faults = {number: lambda _: asyncio.sleep(0) for number in range(900)} | {
            900: cut
        }
        task = await rig.begin(tokens=1000)
        rig.let_source_finish()
        assert text_of(await task) == counted(range(1000))
        assert rig.target.replayed == [900]


async def test_a_request_is_freed_without_the_garbage_collector(monkeypatch):
    """The router seldom runs that, and each request holds its body and its journal."""
    alive, plan = weakref.WeakSet(), RequestState.plan
    monkeypatch.setattr(RequestState, "plan", lambda self: alive.add(self) or plan(self))
    async with JournalRig() as rig:
        await rig.start()
        gc.disable()
        try:
            task = await rig.begin()
            assert alive
            rig.let_source_finish()
            assert text_of(await task) == counted(range(6))
            await until(lambda: not alive, 5)
        finally:
            gc.enable()
