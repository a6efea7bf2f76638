"""An engine's API server around the real `JournalChannel`, and answers that take blocks."""

import asyncio
import json
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field

import httptools

from kvferry.engines.vllm.frontend.channel import JournalChannel
from kvferry.protocol.journal import HEADER, Delta, Entry
from kvferry.protocol.prefix_keys import read_hints
from kvferry.protocol.tickets import Ticket
from kvferry.router.api import sse
from tests.system.simulator.checkers import ANSWER_TOKENS_PER_BLOCK, DRAWS, next_token
from tests.system.simulator.engine import Engine, Request
from tests.system.simulator.loop import Pipe, SimLoop
from tests.system.simulator.network import SIGNER
from tests.system.simulator.world import Process

_REPLAY_S = 0.002  # for one entry
_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ntransfer-encoding: chunked\r\n\r\n"


@dataclass(eq=False)
class Generation(Request):
    """A request whose answer has tokens. One that is resumed comes with some."""

    max_tokens: int = 1
    output: list = field(default_factory=list)
    news: asyncio.Queue = field(default_factory=asyncio.Queue)


class GeneratingEngine(Engine):
    """Each token is made from the bytes in its request's blocks, whoever wrote them."""

    is_stopping = False

    def __init__(self, world, *args):
        super().__init__(world, *args)
        self.loop = SimLoop(Process(world))  # The API server's. It outlives a kill, to clean up.

    def _on_token(self, request):
        held = (memory[block] for memory in self._memories for block in request.blocks)
        pieces = (piece for layers in held for piece in layers)
        token = next_token(pieces, request.output, self.world.rng.randrange(DRAWS))
        request.output.append(token)
        request.news.put_nowait(token)
        if len(request.output) == request.max_tokens:
            self._finish(request)
        elif len(request.output) % ANSWER_TOKENS_PER_BLOCK == 0:
            request.length += 1
            if self._pool.free:
                request.blocks = request.blocks + self._pool.allocate(1, request)
                self._pool.cache(request, request.computed)
            else:
                self._preempt(request)


class Socket:
    """A router's connection to an API server. It is the transport of the router's `Connection`."""

    def __init__(self, connection, router_loop, engine, on_request):
        self.connection, self.engine = connection, engine
        self.is_closed = False  # by the router
        self.exchange = None
        self._to_engine, self._to_router = Pipe(engine.loop), Pipe(router_loop)
        self._parser, self._on_request = httptools.HttpRequestParser(self), on_request
        self._exchanges = []  # that have been sent, and have not arrived
        self._unannounced = None  # A request's head, until its JSON body is written.

    def write(self, data):
        if (data := bytes(data)).startswith(b"POST"):
            self._exchanges.append(Exchange(self))
            self._unannounced = b""
        if self._unannounced is not None:
            self._unannounced += data
            if b"{" in data:
                self._on_request(self._exchanges[-1], self._unannounced)
                self._unannounced = None
        self._to_engine.put(self._parser.feed_data, data)

    def writelines(self, parts):
        self.write(b"".join(parts))

    def get_extra_info(self, name):
        return None

    def is_closing(self):
        return self.is_closed

    def abort(self):
        if not self.is_closed:
            self.is_closed = True
            self._to_engine.put(self._hang_up)

    def reset(self):
        """Its engine has been killed."""
        self._hang_up()
        self._to_router.put(self.connection.connection_lost, ConnectionResetError())

    def send(self, data):
        if self.engine.alive:
            self._to_router.put(lambda: self.is_closed or self.connection.data_received(data))

    def _hang_up(self):
        if self.exchange is not None and self.exchange.task is not None:
            self.exchange.task.cancel()

    def on_message_begin(self):
        self.exchange = self._exchanges.pop(0)

    def on_header(self, name, value):
        if name == HEADER.encode():
            self.exchange.begin_journal(int(value))

    def on_headers_complete(self):
        if self.engine.alive:
            self.exchange.task = self.engine.loop.start(self.exchange.serve())

    def on_body(self, data):
        self.exchange.inbox.put_nowait({"type": "http.request", "body": data, "more_body": True})

    def on_message_complete(self):
        self.exchange.inbox.put_nowait({"type": "http.request"})


class Exchange:
    """One HTTP request: what vLLM's completions and `RequestJournal` do for one sample."""

    def __init__(self, socket):
        self.socket, self.engine, self._world = socket, socket.engine, socket.engine.world
        self.inbox, self.task = asyncio.Queue(), None
        self.phase, self.request = "sent", None
        self._receive, self._send = self.inbox.get, self._write
        self._channel, self.output = None, []
        self._id = f"cmpl-{self._world.new_id()}"

    def begin_journal(self, body_bytes):
        self._channel = JournalChannel(self.inbox.get, self._write, body_bytes)
        self._receive, self._send = self._channel.receive, self._channel.send

    async def serve(self):
        data, message = b"", {"more_body": True}
        while message.get("more_body"):
            data += (message := await self._receive()).get("body", b"")
        self._body = json.loads(data)
        self._params = self._body.get("kv_transfer_params", {})
        if self._channel is None:
            await self._prefill()
            return
        try:
            async with aclosing(self._tokens()) as tokens:
                await (self._stream if self._body["stream"] else self._answer)(tokens)
        finally:
            self._channel.close()

    async def _prefill(self):
        handoff = self._params["handoff"]
        with self._in_core(1, handoff=handoff):
            await self.request.news.get()
        ticket = SIGNER.sign(Ticket(handoff, self.engine.endpoints, self._world.lease_s))
        await self._reply(kv_transfer_params={"do_remote_prefill": True, "ticket": ticket})

    async def _stream(self, tokens):
        await self._start(b"text/event-stream")
        left = self._body["max_tokens"]
        async for token in tokens:
            left -= 1
            chunk = json.dumps(self._completion([token], is_finished=not left)).encode()
            await self._more(b"data: " + chunk + sse.END)
        await self._more(sse.DONE, has_more=False)

    async def _answer(self, tokens):
        await self._reply([token async for token in tokens])

    async def _tokens(self):
        """The core gets the KV cache while the API server replays."""
        max_tokens, ticket = self._body["max_tokens"], self._params.get("ticket")
        replayed, is_prepare = await self._read_part(0)
        if is_prepare:
            self.phase, fills_cache = "replaying", self._world.shares_prefixes
            with self._in_core(min(len(self.output) + fills_cache, max_tokens)) as new:
                for token in replayed:
                    await asyncio.sleep(_REPLAY_S)
                    yield token
                self.phase = "preparing"
                for _ in range(new):
                    await self.request.news.get()
            self.phase = "ready"
            await self._channel.say_ready()
            replayed, _ = await self._read_part(1)
        self.phase, is_awaited = "continuing", bool(self.output)
        offered = self._body["blocks"] if ticket and self.output else 0
        with self._in_core(max_tokens, ticket=ticket, offered=offered, answer_steps=1) as new:
            self._world.seen["replay of a whole answer"] += not new
            for token in replayed:
                await asyncio.sleep(_REPLAY_S)
                yield token
            for _ in range(new):
                self.output.append(token := await self.request.news.get())
                await self._channel.record(Entry(0, [Delta(0, "", [token])], 0, 0), is_awaited)
                self.phase, is_awaited = "answering", False
                yield token

    async def _read_part(self, number):
        entries, is_prepare = await self._channel.received(number)
        tokens = [token for entry in entries for token in entry.deltas[0].token_ids]
        self.output += tokens
        return tokens, is_prepare

    @contextmanager
    def _in_core(self, max_tokens, **fields):
        """Run a request that has the output so far. Yields how many tokens it is to add."""
        length = self._body["blocks"] + len(self.output) // ANSWER_TOKENS_PER_BLOCK
        fields |= {"hints": read_hints(self._params), "max_tokens": max_tokens}
        self.request = Generation(self._body["seed"], length, output=[*self.output], **fields)
        if new := max_tokens - len(self.output):
            self.engine.add(self.request)
        try:
            yield new
        finally:
            self.engine.after(0, self.engine.abort, self.request)

    def _completion(self, tokens, is_finished):
        text = "".join(f" {token}" for token in tokens)
        choice = {"index": 0, "text": text, "finish_reason": "length" if is_finished else None}
        return {"id": self._id, "choices": [choice]}

    async def _reply(self, tokens=(), **fields):
        await self._start(b"application/json")
        body = json.dumps(self._completion(tokens, is_finished=True) | fields).encode()
        await self._more(body, has_more=False)

    async def _start(self, kind):
        headers = [(b"content-type", kind)]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _more(self, body, has_more=True):
        await self._send({"type": "http.response.body", "body": body, "more_body": has_more})

    async def _write(self, message):
        if message["type"] == "http.response.start":
            self.socket.send(_HEAD % dict(message["headers"])[b"content-type"])
            return
        body = message["body"]
        data = body and b"%x\r\n%b\r\n" % (len(body), body)
        data += b"" if message["more_body"] else b"0\r\n\r\n"
        cut = self._world.rng.randint(0, len(data)) if self._world.fault("split packet") else 0
        for part in filter(None, (data[:cut], data[cut:])):
            self.socket.send(part)
