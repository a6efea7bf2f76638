"""A decode request that has a journal: what is sent after its body, and how its reply is read.

A replay changes nothing for the client or the journal until it *takes over*. It does so when it has
repeated every event that the client has, and has made new output or reached the answer's end.
"""

import asyncio
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Protocol

from kvferry.protocol import journal as wire
from kvferry.router.api.body import Payload, payload_bytes, payload_parts
from kvferry.router.api.endpoints import Api, Opening
from kvferry.router.api.errors import EngineAborted, EngineBusy, UpstreamError
from kvferry.router.request.journal.journal import Journal
from kvferry.router.request.journal.splice import EventSplice
from kvferry.router.request.resume.base import Diverged, OtherWeights
from kvferry.router.upstream.connections import Connection
from kvferry.router.upstream.reply import UpstreamReply, UpstreamRequest
from kvferry.router.upstream.tap import Outlet, Tap

_MARKS = (wire.ENTRY, wire.READY, wire.FAILED, wire.REPLY)
_BLOCK = re.compile(rb"^((?:%b).*\n\n)" % b"|".join(map(re.escape, _MARKS)), re.MULTILINE)


class MoveSource(Protocol):
    """The decode request that a replay is to replace while that one still runs."""

    async def on_target_ready(self, last: wire.LastBlock | None) -> bool:
        """Stop adding to the journal. False if it is too late to move."""

    def on_taken_over(self) -> None: ...


class JournaledRequest:
    """One decode request. If the journal has entries, the engine is to replay them first."""

    def __init__(self, journal: Journal, source: MoveSource | None = None) -> None:
        self.journal, self.source = journal, source
        self.is_replay = journal.can_resume()
        self.has_ended = False  # The engine has sent the last of its answer.
        self.on_output: Callable[[], None] = lambda: None
        self.flows = asyncio.Event()  # While it is clear, the reply is not read.
        self.flows.set()
        self.sent_bytes = journal.entries.size_bytes
        self.is_followed = False
        self._connection: Connection | None = None

    def follow_closely(self) -> None:
        """From now on, each output is in the journal and calls `on_output` as soon as it comes."""
        self._remove_tap()
        self.is_followed = True

    def pause(self) -> None:
        """Add nothing to the journal until `flows` is set again."""
        self.flows.clear()
        self._remove_tap()

    def _remove_tap(self) -> None:
        if self._connection is not None:
            self._connection.remove_tap()

    def wrap(self, upstream: UpstreamRequest, body: Payload) -> tuple[UpstreamRequest, Payload]:
        headers = {**upstream.headers, wire.HEADER: str(payload_bytes(body))}
        is_move = self.source is not None
        upstream = replace(upstream, headers=headers, new_reply=self._new_reply, is_open=is_move)
        if not self.is_replay:
            return upstream, body
        entries = self.journal.entries.read() + (wire.PREPARE + wire.END if is_move else b"")
        return upstream, [*payload_parts(body), entries]

    def _new_reply(self, connection: Connection, api: Api) -> UpstreamReply:
        self._connection = connection
        return JournaledReply(connection, api, self)


class JournaledReply(UpstreamReply):
    """Reads like the reply to a request with no journal, less the events that the client has."""

    def __init__(self, connection: Connection, api: Api, request: JournaledRequest) -> None:
        super().__init__(connection, api)
        self._request, self._journal = request, request.journal
        self._splice = EventSplice(self._journal.events) if request.is_replay else None
        self._has_taken_over = not request.is_replay
        self._new_entries: list[bytes] = []
        self._ready: bytes | None = None  # A READY that has not been answered yet.
        # The replayed events may have had the finish. An abort comes as FAILED.
        self._has_finish = request.is_replay

    @property
    def first_values(self) -> Mapping[bytes, bytes]:
        """For each id or time that the replay made up, the one that the client has."""
        return self._splice.first_values if self._splice else {}

    async def read_head(self) -> None:
        try:
            await super().read_head()
        except _WholeReply as whole:
            self._set_head(whole.reply.status, whole.reply.headers)
            self.head = whole.reply.body
            self._check_head()
        if not self._has_taken_over:
            if self.refused or self._journal.events.size_bytes:
                raise Diverged(f"it did not take the request: {self.head[:300]!r}")
            self.check_whole()
            self._take_over()

    def _classify_opening(self, events: bytes) -> Opening:
        return "answer" if self._journal.events.size_bytes else super()._classify_opening(events)

    async def _read_whole_events(self) -> bytes:
        while data := await super()._read_whole_events():
            await self._request.flows.wait()
            if events := self._sift(data):
                return events
            if self._ready is not None:
                await self._cut_over(self._ready)
        return b""

    async def _cut_over(self, ready: bytes) -> None:
        request, self._ready = self._request, None
        if request.source and await request.source.on_target_ready(wire.decode_ready(ready)):
            self._connection.end_body(self._journal.entries.read(request.sent_bytes))

    def _new_tap(self, outlet: Outlet, marks: tuple[bytes, ...]) -> Tap | None:
        if not self._request.flows.is_set():
            return None
        if (splice := self._splice) is not None:
            record = outlet.filter
            outlet = outlet._replace(filter=lambda events: record(splice.renamed(events)))
        if splice is not None or self._request.is_followed:
            outlet = outlet._replace(may_lend=False)
        return Tap(outlet, marks, self._on_tapped)

    def _on_tapped(self, entries: bytes) -> None:
        self._journal.add_entries(entries)
        if self._request.is_followed:
            self._request.on_output()

    def _sift(self, data: bytes) -> bytes:
        parts = _BLOCK.split(data)
        events, blocks = b"".join(parts[::2]), parts[1::2]
        for block in blocks:
            if not _is_entry(block):
                self._on_block(block.removesuffix(wire.END))
        self._request.has_ended |= self._api.ends_stream(events)
        self._new_entries += filter(_is_entry, blocks)
        if self._splice is not None:
            events = (
                self._splice.renamed(events) if self._has_taken_over else self._catch_up(events)
            )
        if self._has_taken_over:
            self._journal.add_entries(b"".join(self._new_entries))
            self._new_entries.clear()
            self._request.on_output()
        return events

    def _catch_up(self, events: bytes) -> bytes:
        assert self._splice is not None
        if self._api.has_error(events):
            raise Diverged(f"its replay had an error: {events[-300:]!r}")
        self._splice.feed(events)
        if (self._new_entries or self._request.has_ended) and self._splice.has_caught_up():
            self._take_over()
            return self._splice.take_new()
        if self._request.has_ended:
            raise Diverged("it ended before what was sent")
        return b""

    def _take_over(self) -> None:
        self._has_taken_over = self._journal.was_replayed = True
        if self._request.source is not None:
            self._request.source.on_taken_over()

    def _on_block(self, block: bytes) -> None:
        if block.startswith(wire.READY):
            self._ready = block
        elif block.startswith(wire.FAILED):
            raise _failure(block.removeprefix(wire.FAILED))
        else:
            self._request.has_ended = True
            try:
                raise _WholeReply(wire.decode_reply(block))
            except ValueError as error:
                raise UpstreamError(f"its reply is malformed: {error}") from None


class _WholeReply(UpstreamError):
    """The journal ends with a reply that is no stream. After an event, that is a failure."""

    def __init__(self, reply: wire.Reply) -> None:
        super().__init__(f"its stream ended with status {reply.status}")
        self.reply = reply


def _is_entry(block: bytes) -> bool:
    return block.startswith(wire.ENTRY)


def _failure(reason: bytes) -> UpstreamError | Diverged:
    if reason == b"adapter":
        return OtherWeights("it has another version of the request's adapter")
    if reason == b"busy":
        return EngineBusy(503)
    if reason == b"abort":
        return EngineAborted("it aborted the request")
    return UpstreamError("it failed in the middle of the answer")
