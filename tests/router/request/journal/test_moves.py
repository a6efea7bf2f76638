"""Moves and resumes that fail as real engines cannot be made to, and a very long one."""

import asyncio
import json
from functools import partial

import pytest
from aiohttp import web

from kvferry.protocol import journal
from kvferry.protocol.journal import END, Delta, Entry, Reply
from kvferry.router.backends.vllm import migration
from kvferry.router.request.journal import journal as kept
from tests.router.stubs import COMPLETIONS, DONE, QUICK_PROBES, Rig, Stub, answer, hang, until


class JournalStub(Stub):
    """Counts from 0, and waits before each of `pauses_at`. `faults` has an act for some stages."""

    def __init__(self, host):
        super().__init__(host)
        self.info = answer(200, {"journal": journal.VERSION})
        self.last_block = None
        self.pauses_at, self.faults, self.replayed, self.spelling = {}, {}, [], "{} "
        self.refuses_replays = False

    def adapter_version(self, model):
        return 0

    async def _generate(self, request):
        if journal.HEADER not in request.headers:
            return await super()._generate(request)
        body = json.loads(await request.content.readexactly(int(request.headers[journal.HEADER])))
        if refusal := self.faults.get("request"):
            return await refusal(request)
        if self.refuses_replays and request.content_length > int(request.headers[journal.HEADER]):
            return web.json_response({"error": {}}, status=400)
        self.active += 1
        try:
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            await self._answer(request, response, body)
            return response
        finally:
            self.active -= 1

    async def _answer(self, request, response, body):
        tokens, last, version = [], body["max_tokens"] - 1, self.adapter_version(body.get("model"))

        def event(token):
            choice = {"index": 0, "text": self.spelling.format(token)}
            choice["finish_reason"] = "length" if token == last else None
            chunk = json.dumps({"id": self.url, "choices": [choice]}, separators=(",", ":"))
            return f"data: {chunk}\n\n".encode() if body.get("stream") else b""

        async def reach(stage):
            if fault := self.faults.get(stage):
                await (response.write(fault) if isinstance(fault, bytes) else fault(request))

        while block := (await request.content.readuntil(END)).removesuffix(END):
            if block == journal.PREPARE:
                await reach("prepare")
                await response.write(journal.encode_ready(self.last_block))
            elif (entry := journal.decode_entry(block)).adapter_version != version:
                await response.write(journal.FAILED + b"adapter" + END)
                return
            else:
                tokens += entry.deltas[0].token_ids
                await response.write(event(tokens[-1]))
        self.replayed.append(len(tokens))
        await reach("cutover")
        for token in range(len(tokens), last + 1):
            if token in self.pauses_at:
                await self.pauses_at[token].wait()
            await reach(token)
            tokens.append(token)
            entry = Entry(0, [Delta(0, "", [token])], 0, 0, adapter_version=version)
            await response.write(journal.encode(entry) + event(token))
        whole = {"choices": [{"text": counted(tokens), "finish_reason": "length"}]}
        reply = Reply(200, {"content-type": "application/json"}, json.dumps(whole).encode())
        await response.write(DONE if body.get("stream") else journal.encode(reply))


class JournalRig(Rig):
    def new_stub(self, host):
        return JournalStub(host)

    async def start(self, decode=2, **settings):
        await super().start(decode=decode, probing=QUICK_PROBES, min_handoff_tokens=99, **settings)
        (self.source, self.target, *_), self.engines = self.decodes, self.pool.engines
        self.engines[0].draining = True  # So that the prefill engine takes nothing.

    async def begin(self, tokens=6, paused_at=3, stream=True):
        """Returns the request's task, once the router has read `paused_at` tokens."""
        self.source.pauses_at = {paused_at: asyncio.Event(), paused_at + 1: asyncio.Event()}
        self.engines[2].draining = True
        task = asyncio.create_task(self.ask(COMPLETIONS, max_tokens=tokens, stream=stream))
        await until(lambda: self.source.pauses_at[paused_at]._waiters, timeout_s=20 + tokens / 1000)
        await self.get("/status")  # The source's events were sent before this.
        self.engines[2].draining = False
        return task

    def drain(self):
        self.engines[1].draining = True
        next(iter(self.source.pauses_at.values())).set()  # A move begins with the next output.

    def let_source_finish(self):
        for pause in self.source.pauses_at.values():
            pause.set()

    @property
    def moves(self):
        return self.router._telemetry.totals["moves"]


@pytest.fixture
async def rig():
    async with JournalRig() as rig:
        yield rig


def counted(tokens):
    return "".join(f"{token} " for token in tokens)


def text_of(result):
    status, body = result
    assert status == 200 and b"\n:" not in b"\n" + body
    if body.startswith(b"{"):
        return json.loads(body)["choices"][0]["text"]
    *events, done, _ = body.split(END)
    chunks = [json.loads(one.removeprefix(b"data: ")) for one in events]
    assert done + END == DONE and len({one["id"] for one in chunks}) == 1
    return "".join(one["choices"][0]["text"] for one in chunks)


async def failed_moves(rig):
    while not (count := (await rig.metrics()).get(("moves_total", "failed"))):
        await asyncio.sleep(0.005)
    return count


@pytest.mark.parametrize(
    ("stream", "delivered"),
    [(True, 3), (False, 3), pytest.param(True, 100_000, marks=pytest.mark.slow)],
)
async def test_a_move_closes_the_source_and_repeats_nothing(rig, stream, delivered):
    await rig.start()
    task = await rig.begin(delivered + 3, delivered, stream)
    rig.drain()
    assert text_of(await task) == counted(range(delivered + 3))
    (replayed,) = rig.target.replayed  # Sockets may hold a part of a long answer.
    assert rig.moves == 1 and delivered / 4 < replayed <= delivered + 1
    await until(lambda: not rig.source.active)
    assert not any(engine.load.seqs or engine.outstanding for engine in rig.engines)


async def test_what_the_source_makes_while_the_target_prepares_is_replayed_too(rig):
    await rig.start()
    task, is_prepared = await rig.begin(tokens=9), asyncio.Event()
    rig.target.faults["prepare"] = lambda _: is_prepared.wait()
    rig.drain()
    await until(lambda: is_prepared._waiters)
    rig.source.faults[7] = hang
    rig.target.pauses_at[7] = asyncio.Event()
    rig.let_source_finish()
    await until(lambda: not rig.source.pauses_at[4]._waiters)
    await rig.get("/status")  # The source's events were sent before this.
    is_prepared.set()
    rig.target.pauses_at[7].set()
    assert (text_of(await task), rig.target.replayed) == (counted(range(9)), [7])


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("stage", "fault"),
    [
        ("request", answer(400, {"error": {}})),
        ("request", answer(503, {"error": {}})),
        ("request", answer(500, {"error": {}})),
        ("prepare", journal.FAILED + b"busy" + END),
        ("prepare", b'data: {"error":{"code":400}}' + END),
        ("cutover", journal.FAILED + b"error" + END),
        ("cutover", journal.REPLY + b"no reply" + END),
        ("cutover", journal.encode(Reply(200, {}, b'{"choices":[]}'))),
        ("cutover", hang),
    ],
    ids=lambda value: value[:14] if isinstance(value, str | bytes) else "act",
)
async def test_a_request_stays_if_its_move_fails(rig, monkeypatch, stream, stage, fault):
    monkeypatch.setattr(migration, "CUTOVER_S", 0.05)
    await rig.start()
    rig.target.faults[stage] = fault
    task = await rig.begin(stream=stream)
    rig.drain()
    await asyncio.wait_for(failed_moves(rig), 10)
    rig.let_source_finish()
    assert (text_of(await task), rig.moves) == (counted(range(6)), 0)
    await until(lambda: not (rig.target.active or rig.engines[2].load.seqs))


@pytest.mark.parametrize(
    ("tokens", "replayed"), [(64, 4), (125, 7), (100, 7)], ids=["few", "filled", "stalled"]
)
async def test_a_cutover_waits_for_a_block_that_is_nearly_full(rig, monkeypatch, tokens, replayed):
    waiting, wait = asyncio.Event(), migration.Migration._let_block_fill

    async def note_and_wait(move, last):
        waiting.set()
        await wait(move, last)

    monkeypatch.setattr(migration.Migration, "_let_block_fill", note_and_wait)
    monkeypatch.setattr(migration, "_STALLED_S", 0.5 if tokens == 100 else 60)
    await rig.start()
    rig.target.last_block, rig.source.faults[7] = journal.LastBlock(tokens, 128), hang
    task = await rig.begin(tokens=9)
    rig.drain()
    await waiting.wait()
    rig.let_source_finish()
    assert (text_of(await task), rig.target.replayed) == (counted(range(9)), [replayed])


async def test_a_failed_move_is_tried_again(rig, monkeypatch):
    monkeypatch.setattr(migration, "BACK_OFF_S", 0.01)
    await rig.start()
    rig.target.spelling = "{}!"
    task = await rig.begin()
    rig.drain()
    await asyncio.wait_for(failed_moves(rig), 10)
    rig.target.spelling = rig.source.spelling
    assert (text_of(await task), rig.moves) == (counted(range(6)), 1)


async def test_more_requests_than_may_move_at_once_all_move(rig):
    await rig.start()
    rig.source.pauses_at = {3: asyncio.Event(), 4: asyncio.Event()}
    rig.engines[2].draining = True
    asks = [asyncio.create_task(rig.ask(max_tokens=6, stream=True)) for _ in range(50)]
    await until(lambda: len(rig.source.pauses_at[3]._waiters) == 50)
    rig.engines[2].draining = False
    rig.drain()
    assert {text_of(one) for one in await asyncio.gather(*asks)} == {counted(range(6))}
    assert rig.moves == 50


@pytest.mark.parametrize("stream", [True, False])
async def test_an_answer_that_breaks_off_goes_on_elsewhere(rig, stream):
    await rig.start()
    rig.source.faults[3] = journal.FAILED + b"abort" + END
    task = await rig.begin(stream=stream)
    rig.source.pauses_at[3].set()
    assert (text_of(await task), rig.target.replayed) == (counted(range(6)), [3])


async def test_a_stream_that_no_engine_repeats_ends_with_an_error(rig):
    await rig.start()
    rig.target.spelling = "{}!"
    task = await rig.begin()
    await until(lambda: rig.router._telemetry.scaling._histograms["ttft"])  # The client has some.
    rig.engines[1].mark_dead("killed")
    rig.source.health = answer(500, {})
    _, body = await task
    assert b"stream_cut" in body and b"!" not in body


async def test_no_journal_is_asked_for_beside_an_engine_that_keeps_none(rig):
    await rig.start()
    rig.engines[2].mark_down("restarted")
    rig.target.info = answer(404, {})
    await until(lambda: rig.engines[2].state == "ready")
    for _ in rig.decodes:
        assert (await rig.ask(stream=True, headers={journal.HEADER: "2"}))[0] == 200
    assert [one.bodies[0]["return_token_ids"] for one in rig.decodes] == [True, True]


def dying_at(rig, tokens):
    """The decode engine that is to make the next of these tokens dies instead."""

    async def die(stub, engine, token, _):
        await rig.get("/status")  # The router has what was sent before this.
        for one in rig.decodes:
            del one.faults[token]
        stub.health = answer(500, {})
        engine.mark_dead("crashed")
        await hang(None)

    for stub, engine in zip(rig.decodes, rig.engines[1:], strict=True):
        stub.faults = {token: partial(die, stub, engine, token) for token in tokens}


@pytest.mark.parametrize(("stream", "tokens_each"), [(True, 1), (False, 1), (False, 20)])
async def test_a_request_that_crashes_engines_is_stopped_though_it_grows(rig, stream, tokens_each):
    await rig.start(decode=5)
    dying_at(rig, [tokens_each * life for life in range(1, 5)])
    _, body = await rig.ask(max_tokens=100, stream=stream)
    assert sum(one.state == "ready" for one in rig.engines[1:]) == 2
    assert b"poisonous" in body


async def test_a_stream_that_runs_between_crashes_outlives_any_number(rig):
    await rig.start(decode=5)
    dying_at(rig, [20, 40, 60, 80])
    assert text_of(await rig.ask(max_tokens=100, stream=True)) == counted(range(100))


async def test_an_unstreamed_request_does_not_start_again_without_end(rig):
    await rig.start(max_attempts=2)
    for stub in rig.decodes:
        stub.faults = {3: lambda _: rig.get("/status"), 4: journal.FAILED + b"abort" + END}
        stub.refuses_replays = True
    assert (await asyncio.wait_for(rig.ask(max_tokens=6), 5))[0] == 502


async def test_a_move_gives_up_on_a_target_that_never_gets_ready(rig, monkeypatch):
    monkeypatch.setattr(migration, "PREPARE_S", 0.05)
    await rig.start()
    rig.target.faults["request"] = hang  # As an engine that waits for the end of the body.
    task = await rig.begin()
    rig.drain()
    await asyncio.wait_for(failed_moves(rig), 5)
    rig.let_source_finish()
    assert (text_of(await task), rig.moves) == (counted(range(6)), 0)


@pytest.mark.parametrize(
    ("stream", "breaks_off"), [(True, False), (True, True), (False, False), (False, True)]
)
async def test_a_journal_that_is_too_large_is_dropped(rig, monkeypatch, stream, breaks_off):
    monkeypatch.setattr(kept, "MAX_BYTES", 100)
    await rig.start()
    rig.source.faults[31] = journal.FAILED + b"abort" + END if breaks_off else None
    task = await rig.begin(40, 30, stream)
    rig.drain()
    await rig.get("/status")
    rig.let_source_finish()
    if stream and breaks_off:
        assert b"stream_cut" in (await task)[1]
    else:
        assert text_of(await task) == counted(range(40))
    assert rig.target.replayed == ([0] if breaks_off and not stream else [])
