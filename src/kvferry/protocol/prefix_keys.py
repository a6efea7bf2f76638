"""How routers learn where prefixes are cached, with no tokenizer and no talk among themselves.

A router sends *keys* with each request: hashes of ever longer starts of the prompt's bytes. The
engine keeps each key beside the block at about that place, until it evicts the block, and reports
the keys that it has to every router that asks. Keys are only hints: a wrong one costs time.
"""

import base64
import struct
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from itertools import starmap, takewhile
from typing import Annotated, NamedTuple

import msgspec

from kvferry.protocol.messages import KeyChanges

PARAMS_KEY = "prefix"
MAX_KEYS = 1 << 14  # of one engine core

_MAX_REQUEST_KEYS = 256
_PLACED_KEY = struct.Struct("<Qf")


class PrefixHints(NamedTuple):
    """What a router tells an engine of one prompt. Places in it are shares of its length."""

    keys: Mapping[int, float] = {}  # and where each ends
    expected: float = 0.0  # how much the router thinks is cached, here or at `source`
    source: str | None = None  # a ticket for the status port of an engine to fetch from

    def as_params(self) -> dict[str, object]:
        packed = b"".join(starmap(_PLACED_KEY.pack, self.keys.items()))
        fields = {"keys": base64.b64encode(packed).decode(), "expected": self.expected}
        return {PARAMS_KEY: fields | {"source": self.source} if self.source else fields}


class _Params(msgspec.Struct):
    keys: Annotated[bytes, msgspec.Meta(max_length=_MAX_REQUEST_KEYS * _PLACED_KEY.size)] = b""
    expected: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    source: str | None = None


def read_hints(params: Mapping[str, object]) -> PrefixHints:
    """Malformed hints count as none."""
    if PARAMS_KEY not in params:
        return PrefixHints()
    try:
        given = msgspec.convert(params[PARAMS_KEY], _Params)
        keys = _placed_keys(given.keys)
    except (ValueError, struct.error):
        return PrefixHints()
    return PrefixHints(keys, given.expected, given.source)


@lru_cache(64)  # Several parts of an engine's scheduler read each request's hints.
def _placed_keys(packed: bytes) -> Mapping[int, float]:
    return {key: place for key, place in _PLACED_KEY.iter_unpack(packed) if 0 <= place <= 1}


def pack_keys(keys: Collection[int]) -> bytes:
    return struct.pack(f"<{len(keys)}Q", *keys)


def unpack_keys(packed: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f"<{len(packed) // 8}Q", packed)


class KeyTable:
    """One engine core's keys, and a log of their changes. Any thread may call `changes`."""

    def __init__(self) -> None:
        self._blocks: dict[int, bytes] = {}  # each key's block hash, the least recently used first
        self._keys: dict[bytes, set[int]] = {}
        self._log: deque[tuple[int, int]] = deque(maxlen=MAX_KEYS)  # a version, and its key
        self._version = 0

    def __len__(self) -> int:
        return len(self._blocks)

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._keys

    def add(self, key: int, block_hash: bytes) -> None:
        """A key that is there already stays with its block."""
        block_hash = self._blocks[key] = self._blocks.pop(key, block_hash)
        self._keys.setdefault(block_hash, set()).add(key)
        # Also if it is not new: a router with a full index may have dropped it.
        self._record([key])
        if len(self._blocks) > MAX_KEYS:
            self.remove(next(iter(self._blocks.values())))

    def remove(self, block_hash: bytes) -> None:
        keys = self._keys.pop(block_hash, ())
        for key in keys:
            del self._blocks[key]
        self._record(keys)

    def clear(self) -> None:
        for block_hash in list(self._keys):
            self.remove(block_hash)

    def changes(self, since: int) -> KeyChanges:
        """What a router that has seen version `since` lacks. With 0, or if it lags, all keys."""
        version = self._version  # First, so that what changes meanwhile is reported again.
        if since == version:
            return KeyChanges(version)
        log = self._log.copy()
        if not since or not log or not log[0][0] - 1 <= since < version:
            return KeyChanges(version, pack_keys(list(self._blocks)), is_whole=True)
        changed = {key for _, key in takewhile(lambda one: one[0] > since, reversed(log))}
        added = {key for key in changed if key in self._blocks}
        return KeyChanges(version, pack_keys(added), pack_keys(changed - added))

    def _record(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._log.append((self._version + 1, key))
            self._version += 1
