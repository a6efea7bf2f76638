"""The load generator's connections: bare protocols, which check every byte of every stream."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import time
from urllib.parse import urlsplit

import httptools
import msgspec

from benchmarks.router import answers

_REQUEST = (
    b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\n"
    b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
)
_FIRST_TOKEN = b'"content":"%b"' % answers.FIRST_TEXT.encode()
_CHARS_PER_TOKEN = 4
_TURN_CHARS = 4000
_tags = itertools.count()


def message(role, rng, chars):
    return {"role": role, "content": rng.randbytes(chars // 2).hex()}


def conversation(rng, tokens):
    """An agent's turns: source code, with quotes, brackets and line breaks, and not all ASCII."""
    source, chars = _source_code(), tokens * _CHARS_PER_TOKEN
    messages = [message("system", rng, 32)]  # So that no engine has any of it.
    for at in range(0, chars, _TURN_CHARS):
        size = min(_TURN_CHARS, chars - at)
        start, role = rng.randrange(len(source) - size), ("assistant", "user")[len(messages) % 2]
        messages.append({"role": role, "content": source[start : start + size] + " \N{SHIP}"})
    return messages


@functools.cache
def _source_code():
    return "".join(inspect.getsource(module) for module in (asyncio.base_events, inspect))


class Connection(asyncio.Protocol):
    """One keep-alive HTTP connection, which streams one chat completion at a time."""

    def __init__(self):
        self.events = 0
        self.longest_pause_s = 0.0  # Between two parts of one stream.
        self._part_at_s = None
        self._parser = httptools.HttpResponseParser(self)
        self._parts = []
        self._first_token_at_s = None
        self._ended = None
        self.on_events = lambda count: None

    def send(self, messages, tokens):
        """Ask for a stream, and return the tag that its events will carry."""
        tag = next(_tags)
        fields = {"model": answers.MODEL, "messages": messages, "max_tokens": tokens}
        body = msgspec.json.encode(fields | {"stream": True, "user": str(tag)})
        self.transport.write(_REQUEST % (len(body), body))
        return tag

    async def chat(self, messages, tokens):
        """Read a stream, check that it is whole and its own, and return its time to first token."""
        self._parts, self._first_token_at_s = [], None
        self._ended = asyncio.get_running_loop().create_future()
        sent_at_s = time.perf_counter()
        tag = self.send(messages, tokens)
        await self._ended
        received = b"".join(self._parts)
        assert received == answers.stream(tag, tokens), f"a wrong stream ends {received[-500:]}"
        return self._first_token_at_s - sent_at_s

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, error):
        if self._ended and not self._ended.done():
            self._ended.set_exception(error or ConnectionError("the stream was cut"))

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_body(self, part):
        now_s = time.perf_counter()
        if self._parts:
            self.longest_pause_s = max(self.longest_pause_s, now_s - self._part_at_s)
        self._part_at_s = now_s
        self._parts.append(part)
        self.events += part.count(b"\n\n")
        self.on_events(self.events)
        if self._first_token_at_s is None and _FIRST_TOKEN in b"".join(self._parts):
            self._first_token_at_s = time.perf_counter()

    def on_message_complete(self):
        if not self._ended.done():
            self._ended.set_result(None)


@contextlib.asynccontextmanager
async def connected(urls, count):
    """`count` connections, spread over `urls`."""
    loop, connections = asyncio.get_running_loop(), []
    try:
        for url in itertools.islice(itertools.cycle(urls), count):
            address = urlsplit(url)
            _, connection = await loop.create_connection(Connection, address.hostname, address.port)
            connections.append(connection)
        yield connections
    finally:
        for connection in connections:
            connection.transport.abort()
