"""The keys of a prompt's prefixes, and an index of who has which.

A key is a hash of the prompt's first bytes, so it needs no tokenizer, and is the same in every
router. Keys lie close together at both ends of a prompt. The start shows a shared system prompt.
The end shows the conversation's last turn, to within about a quarter of what has been added since.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

H = TypeVar("H", bound=Hashable)

MAX_PROMPT_BYTES = 8 << 20  # About two million tokens. Hashing more would hold up other streams.
MAX_PREFIXES = 1 << 16
MAX_INDEX_KEYS = 1 << 20  # Of an index that engines' reports fill.
MAX_HOLDERS = 8

_UNIT_BYTES = 128
_MIN_UNITS = 2
_NEAR_THE_END = 8  # So many of the last multiples of each power of two are looked up.
_SHARDS = 64  # To rebuild one table of a million keys would hold up every stream for 0.3 s.


class PromptKeys(NamedTuple):
    """Keys, shortest first, with the length in bytes of each one's prefix."""

    sought: dict[int, int]  # Those to look up.
    kept: dict[int, int]  # The few of them that an engine keeps.


def prompt_keys(prompt: bytes, scope: bytes) -> PromptKeys:
    """`scope` is whatever else keeps two caches apart."""
    keys, start, view = PromptKeys({}, {}), 0, memoryview(prompt)
    digest = hashlib.sha256(b"%d:%b" % (len(scope), scope))
    for stop, is_kept in _lengths(len(prompt) // _UNIT_BYTES):
        digest.update(view[start:stop])
        key = int.from_bytes(digest.digest()[:8])
        keys.sought[key] = start = stop
        if is_kept:
            keys.kept[key] = stop
    return keys


@lru_cache(256)
def _lengths(units: int) -> list[tuple[int, bool]]:
    kept, sought = set[int](), set[int]()
    for bits in range(units.bit_length()):
        last = units >> bits
        kept.update(count << bits for count in (*range(min(last, 8)), last))
        sought.update(count << bits for count in range(last, last - _NEAR_THE_END, -1))
    return [(one * _UNIT_BYTES, one in kept) for one in sorted(kept | sought) if one >= _MIN_UNITS]


class PrefixIndex(Generic[H]):
    """Maps the most recently added keys to their latest holders."""

    def __init__(self) -> None:
        self.max_keys = MAX_PREFIXES
        self._shards = [OrderedDict[int, tuple[H, ...]]() for _ in range(_SHARDS)]

    def __len__(self) -> int:
        return sum(map(len, self._shards))

    def longest_keys(self, keys: Iterable[int]) -> dict[H, int]:
        """Each holder's last of `keys`. Those with a longer one come first, then the latest."""
        found: dict[H, int] = {}
        for key in reversed([*keys]):
            for holder in self._shards[key % _SHARDS].get(key, ()):
                found.setdefault(holder, key)
        return found

    def add(self, keys: Iterable[int], holder: H) -> None:
        alone, max_keys = (holder,), -(-self.max_keys // _SHARDS)
        for key in keys:
            table = self._shards[key % _SHARDS]
            holders = table.pop(key, alone)
            if holders[0] is not holder:
                at = holders.index(holder) if holder in holders else MAX_HOLDERS - 1
                holders = alone + holders[:at] + holders[at + 1 :]
            table[key] = holders
            while len(table) > max_keys:
                table.popitem(last=False)

    def remove(self, keys: Iterable[int], holder: H) -> None:
        for key in keys:
            table = self._shards[key % _SHARDS]
            if others := tuple(one for one in table.get(key, ()) if one is not holder):
                table[key] = others
            else:
                table.pop(key, None)
