"""What a router keeps of one answer: the engine's entries, and the client's events. No I/O."""

import zlib
from bisect import bisect_right
from contextlib import suppress

from kvferry.protocol.journal import END, Entry, decode_entry
from kvferry.router.api.usage import TokenCounts
from kvferry.router.request.resume.base import BaseResumer

MAX_BYTES = 64 << 20  # Of one journal in memory. A request that outgrows it goes on with none.

_PIECE_BYTES = 32 << 10
# A request that crashes an engine in its first decode steps still gets a token or two from each.
_STEADY_OUTPUTS = 8


class CompressedLog:
    """Whole blocks or events, in order. Most are never read, and all are much alike."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self._compressed_bytes = 0
        self._pieces: list[bytes] = []
        self._starts = [0]  # Of each piece, and of what is not compressed yet.
        self._latest = bytearray()

    @property
    def held_bytes(self) -> int:
        return self._compressed_bytes + len(self._latest)

    def append(self, data: bytes) -> None:
        if len(self._latest) > _PIECE_BYTES:
            self._pieces.append(zlib.compress(self._latest, 1))
            self._compressed_bytes += len(self._pieces[-1])
            self._starts.append(self.size_bytes)
            self._latest.clear()
        self._latest += data
        self.size_bytes += len(data)

    def read_piece(self, start: int) -> bytes:
        """From this offset to the end of some block. At the log's end, nothing."""
        at = bisect_right(self._starts, start) - 1
        piece = zlib.decompress(self._pieces[at]) if at < len(self._pieces) else bytes(self._latest)
        return piece[start - self._starts[at] :]

    def read(self, start: int = 0) -> bytes:
        pieces = []
        while piece := self.read_piece(start):
            pieces.append(piece)
            start += len(piece)
        return b"".join(pieces)


class Journal(BaseResumer):
    """Every event that the client has was caused by one of `entries`."""

    def __init__(self) -> None:
        self.entries, self.events = CompressedLog(), CompressedLog()
        self.outputs = 0  # How many entries there are, most of which are one token.
        self.was_replayed = self._is_dropped = False
        self._known_outputs = 0
        self._latest = b""  # Some entries, which are kept even when the rest is dropped.

    @property
    def is_spliced(self) -> bool:
        return self.was_replayed

    @property
    def only_records(self) -> bool:
        return True

    @property
    def adapter_version(self) -> int | None:
        return last.adapter_version if (last := self._last_entry()) else None

    def add_entries(self, entries: bytes) -> None:
        self._latest = entries or self._latest
        if self._is_dropped:
            return
        self.entries.append(entries)
        self.outputs += entries.count(END)
        if self.entries.held_bytes + self.events.held_bytes > MAX_BYTES:
            self._is_dropped = True
            self._clear()

    def filter(self, data: bytes) -> bytes:
        if not self._is_dropped:
            self.events.append(data)
        return data

    def has_grown(self) -> bool:
        before, self._known_outputs = self._known_outputs, self.outputs
        self.grew_slightly = self.outputs - before < _STEADY_OUTPUTS
        # What no client has yet may be thrown away and made again, any number of times.
        return self.outputs > before and self.events.size_bytes > 0

    def can_resume(self) -> bool:
        return self.outputs > 0

    def fill_counts(self, known: TokenCounts) -> TokenCounts:
        if (last := self._last_entry()) is None:
            return known
        prompt, completion = last.totals or (None, None)
        return known.filled_from(TokenCounts(prompt, completion, last.cached_tokens))

    def change_strategy(self) -> bool:
        """A request whose client has nothing yet can start again."""
        if self.events.size_bytes or not self.outputs:
            return False
        self._clear()
        self.was_replayed, self._latest = False, b""
        return True

    def _last_entry(self) -> Entry | None:
        with suppress(ValueError):
            return decode_entry(self._latest.removesuffix(END).rpartition(END)[2])
        return None

    def _clear(self) -> None:
        self.entries, self.events = CompressedLog(), CompressedLog()
        self.outputs = self._known_outputs = 0
