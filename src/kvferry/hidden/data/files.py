"""The records of data files, read one at a time and in any order, in bounded memory.

One pass writes each record's place to an index on disk. Plain JSON Lines is then read where it is.
The other formats cannot be read from the middle, so that pass copies their records to disk too.
"""

import bz2
import gzip
import importlib
import io
import json
import logging
import lzma
import os
import pickle
import struct
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from multiprocessing import context, reduction
from typing import Any, NamedTuple, TextIO

from kvferry.errors import ConfigError
from kvferry.hidden.data import json_text
from kvferry.hidden.data.shards import find_shards
from kvferry.hidden.errors import BadSample

_TABLES = {b"PAR1": "Parquet", b"ARROW1": "Arrow file", b"\xff\xff\xff\xff": "Arrow stream"}
_COMPRESSED: dict[bytes, Callable[[str], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda path: _tables(path).decompress_zstd(path),
}
_REFUSED = {
    (0, b"PK\x03\x04"): "a zip archive; unpack it",
    (257, b"ustar\0"): "a tar archive; unpack it",
    (257, b"ustar  \0"): "a tar archive; unpack it",
    (0, b"version https://git-lfs"): "a Git LFS pointer; fetch the data with `git lfs pull`",
}
_BINARY_SUFFIXES = (".parquet", ".arrow", ".gz", ".bz2", ".xz", ".zst", ".zstd")
_IN_PLACE, _COPIED, _ROW, _TOO_LONG = range(4)
_ENTRY = struct.Struct("=BIqqqI")  # The kind, shard, line or row, offset, size and checksum.

logger = logging.getLogger(__name__)


class _Found(NamedTuple):
    kind: int
    line: int
    data: bytes
    offset: int = 0


class RecordFile:
    """A sequence of the values in files, globs or folders. `limit` stops the reading early."""

    def __init__(self, *paths: str | os.PathLike[str], limit: int | None = None) -> None:
        self._names = [name for path in paths for name in find_shards(os.fspath(path))]
        self._paths = [os.path.join(os.getcwd(), name) for name in self._names]
        self._limit = limit
        self._checksum = self._length = 0
        self._scan()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        """Raises BadSample if this record cannot be read, which says nothing about the others."""
        kind, shard, _, offset, size, checksum = self._entry(index)
        if kind == _TOO_LONG:
            raise BadSample(f"the line has more than {json_text.MAX_RECORD_CHARS:,} characters")
        try:
            if kind == _IN_PLACE:
                with open(self._paths[shard], "rb") as file:
                    data = os.pread(file.fileno(), size, offset)
            else:
                data = os.pread(self._copies, size, offset)
        except OSError as error:
            raise ConfigError(f"cannot read {self._names[shard]}: {error.strerror}") from None
        if zlib.crc32(data) != checksum:
            raise ConfigError(f"{self._names[shard]} changed while it was in use")
        # Only `_scan` wrote these pickles, to a file that has no name.
        return pickle.loads(data) if kind == _ROW else _decode(data)

    def place(self, index: int) -> str:
        kind, shard, line, *_ = self._entry(index)
        # A JSON array can be all on one line.
        return f"{self._names[shard]}, {'row' if kind == _ROW else 'line'} {line} (record {index})"

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is being spawned shares our files. Any other copy reads the data again."""
        spawning = context.get_spawning_popen() is not None
        shared = [reduction.DupFd(fd) for fd in (self._index, self._copies) if spawning]
        return self.__dict__ | {"_shared": shared}

    def __setstate__(self, state: dict[str, Any]) -> None:
        shared = state.pop("_shared")
        self.__dict__.update(state)
        if shared:
            self._keep(*(fd.detach() for fd in shared))
            return
        self._checksum = self._length = 0
        self._scan()
        if self._checksum != state["_checksum"]:
            raise ConfigError(f"{', '.join(self._names[:3])} changed while it was in use")

    def _entry(self, index: int) -> tuple[int, ...]:
        at = range(self._length)[index] * _ENTRY.size
        return _ENTRY.unpack(os.pread(self._index, _ENTRY.size, at))

    def _scan(self) -> None:
        try:
            with tempfile.TemporaryFile() as index, tempfile.TemporaryFile() as copies:
                for shard, (kind, line, data, offset) in islice(self._find(), self._limit):
                    if kind != _IN_PLACE:
                        offset = copies.tell()
                        copies.write(data)
                    index.write(_ENTRY.pack(kind, shard, line, offset, len(data), zlib.crc32(data)))
                    self._checksum = zlib.crc32(data, self._checksum)
                    self._length += 1
                self._keep(os.dup(index.fileno()), os.dup(copies.fileno()))
        except OSError as error:
            raise ConfigError(
                f"cannot write a temporary copy of the records: {error.strerror}; "
                "set TMPDIR to a folder with room for them"
            ) from None

    def _keep(self, index: int, copies: int) -> None:
        self._index, self._copies = index, copies
        for descriptor in (index, copies):
            weakref.finalize(self, os.close, descriptor).atexit = False

    def _find(self) -> Iterator[tuple[int, _Found]]:
        for shard, (name, path) in enumerate(zip(self._names, self._paths, strict=True)):
            if os.path.exists(path) and not os.path.isfile(path):
                raise ConfigError(f"{name} is not a regular file")
            before = self._length
            with naming_errors(name):
                for found in _read(name, path, is_last=shard == len(self._names) - 1):
                    yield shard, found
            if self._length == before and len(self._names) > 1:
                logger.warning("%r holds no records", name)


def open_text(name: str, path: str) -> TextIO:
    """The text of a file, whatever its compression and Unicode encoding. A BOM is kept."""
    decompress = _decompressor(path)
    opener = decompress or (lambda path: open(path, "rb"))  # noqa: SIM115
    with opener(path) as file:
        head = file.read(512)
    for (at, magic), what in _REFUSED.items():
        if head.startswith(magic, at):
            raise ConfigError(f"{name} is {what}")
    encoding = json.detect_encoding(head[:4]).removesuffix("-sig")
    # Bytes that are not text pass through here, so that they spoil only their own record.
    errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
    looks_like_json = head.decode(encoding, "ignore").lstrip(json_text.BLANK)[:1] in tuple('{["')
    if name.endswith(_BINARY_SUFFIXES) and not (decompress or looks_like_json):
        raise ValueError("it does not start as such a file does")
    return io.TextIOWrapper(opener(path), encoding, errors, newline="")


@contextmanager
def naming_errors(name: str) -> Iterator[None]:
    """Turns what reading a file may raise into a ConfigError that names it."""
    try:
        yield
    except ConfigError:
        raise
    except json_text.DocumentError as error:
        raise ConfigError(f"{name}, {error}") from None
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:
            raise ConfigError(f"cannot read {name}: {error.strerror}") from None
        raise ConfigError(f"{name} is cut short or damaged: {error}") from None


def _head(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(8)


def _decompressor(path: str) -> Callable[[str], Any] | None:
    head = _head(path)
    return next((how for magic, how in _COMPRESSED.items() if head.startswith(magic)), None)


def _read(name: str, path: str, is_last: bool) -> Iterator[_Found]:
    head = _head(path)
    for magic, kind in _TABLES.items():
        if head.startswith(magic):
            for number, row in enumerate(_tables(name).read_rows(path, kind), 1):
                yield _Found(_ROW, number, pickle.dumps(row))
            return
    with open_text(name, path) as file:
        is_document = json_text.is_document(file)
    with open_text(name, path) as file:
        errors = str(file.errors)
        if is_document:
            for line, text in json_text.values(file):
                yield _Found(_COPIED, line, text.encode("utf-8", errors))
        else:
            in_place = file.encoding == "utf-8" and not _decompressor(path)
            yield from _read_lines(file, errors, _IN_PLACE if in_place else _COPIED, is_last)


def _read_lines(file: TextIO, errors: str, kind: int, is_last: bool) -> Iterator[_Found]:
    offset = too_long = 0
    for line, text in json_text.lines(file):
        data = text.encode("utf-8", errors)
        if line != too_long and len(text) >= json_text.MAX_RECORD_CHARS:
            too_long = line
            yield _Found(_TOO_LONG, line, b"")
        elif line != too_long and text.strip(json_text.BLANK):
            # To go on would number the next shard's records wrongly.
            if not (is_last or text.endswith(("\n", "\r")) or json_text.is_json(text)):
                raise ValueError(f"it ends in the middle of line {line}")
            yield _Found(kind, line, data, offset)
        offset += len(data)


def _decode(data: bytes) -> Any:
    try:
        return json_text.DECODER.decode(data.decode().strip(json_text.BLANK))
    except UnicodeDecodeError:
        raise BadSample("the text is not Unicode; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise BadSample(f"not JSON: {error.msg} (column {error.colno})") from None
    except (ValueError, RecursionError):
        raise BadSample("the JSON is nested too deeply, or has an enormous number") from None


def _tables(name: str) -> Any:
    """Loaded on first use, since JSON needs no pyarrow."""
    try:
        return importlib.import_module("kvferry.hidden.data.tables")
    except ModuleNotFoundError:
        raise ConfigError(f"reading {name} needs pyarrow: pip install pyarrow") from None
