"""A folder of captured samples, in the layout that speculators reads."""

import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from kvferry.errors import ConfigError
from kvferry.hidden.data.records import Tokens
from kvferry.hidden.sample import Sample
from kvferry.protocol.capture import Source

FORMAT_VERSION = 1
MANIFEST = "kvferry-capture.json"
_SCRATCH = ".kvferry-partial"
_RECORD_KEY = "kvferry_record"
# Which reading of records made a sample. Those of kvferry 0.1 lack it, and may be stale.
_READING_KEY, _READING = "kvferry_reading", "2"
# For each sample and not in the manifest, so that a folder that is half redone tells them apart.
_TEMPLATE_KEY = "kvferry_template"
_SAMPLE_NAME = re.compile(r"hs_(0|[1-9][0-9]{0,17})\.safetensors")


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """What made the samples. Each sample's file names the record that it was made from."""

    version: int = FORMAT_VERSION
    model: str  # For people. A checkpoint may move, so only its digest is compared.
    source: Source
    assistant_mask: bool
    chat_template_kwargs: dict[str, Any]
    truncated_to: int | None


class _Versioned(msgspec.Struct):
    version: int


class Saved(NamedTuple):
    """What a sample's file says of its origin."""

    record: int
    digest: str | None
    is_first_reading: bool
    template_digest: str | None  # Only a conversation has one.


class OutputFolder:
    """A folder of samples, locked by one run. A file that has its final name is complete."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self._path = path
        self._descriptor = descriptor

    def resume(self, manifest: Manifest, max_tokens: int, check: Callable[[Saved], None]) -> None:
        """Pass each complete sample to `check`. If anything raises, the folder stays as it was."""
        damaged = []
        for count, index in enumerate(map(int, self._present())):
            if count == 0:
                self._check_manifest(manifest)
            if saved := self._read_header(index, max_tokens):
                check(saved)
            else:
                damaged.append(index)
        for index in damaged:
            self._file(index).unlink()
        text = msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
        self._publish(MANIFEST, lambda path: path.write_bytes(text))
        os.fsync(self._descriptor)  # No sample may outlive a power cut that the manifest does not.

    def write(self, sample: Sample, record_digest: str, template_digest: str | None) -> None:
        assert sample.index is not None
        tensors = {"hidden_states": sample.hidden_states, "token_ids": sample.token_ids}
        if sample.loss_mask is not None:
            tensors["loss_mask"] = sample.loss_mask
        metadata = {_RECORD_KEY: record_digest, _READING_KEY: _READING}
        if template_digest:
            metadata[_TEMPLATE_KEY] = template_digest

        def save(path: Path) -> None:
            save_file(tensors, path, metadata)
            shutil.copymode(self._path / MANIFEST, path)  # safetensors ignores the umask.

        self._publish(self._file(sample.index).name, save)

    def tokens(self, index: int) -> Tokens:
        with safe_open(self._file(index), "pt") as file:
            masked = "loss_mask" in file.keys()  # noqa: SIM118
            mask = file.get_tensor("loss_mask").tolist() if masked else None
            return Tokens(file.get_tensor("token_ids").tolist(), mask)

    def set_aside(self, index: int) -> str:
        """Keep a sample under a name that no trainer reads, and return that name."""
        return self._file(index).replace(f"{self._file(index)}.stale").name

    def refusal(self, reason: str) -> ConfigError:
        return ConfigError(f"{self._path} {reason}; choose another folder")

    def _publish(self, name: str, write: Callable[[Path], object]) -> None:
        partial = self._path / _SCRATCH / name
        partial.parent.mkdir(exist_ok=True)
        write(partial)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(self._path / name)

    def _check_manifest(self, wanted: Manifest) -> None:
        found = self._read_manifest()
        ours, theirs = _compared(wanted), _compared(found)
        if found.truncated_to is None:
            del ours["truncated_to"]  # Nothing was cut, so a rerun may truncate.
        for name, value in ours.items():
            if theirs[name] != value:
                raise self.refusal(f"was made with {name} {theirs[name]!r}, not {value!r}")

    def _read_manifest(self) -> Manifest:
        try:
            text = (self._path / MANIFEST).read_bytes()
            if (version := msgspec.json.decode(text, type=_Versioned).version) == FORMAT_VERSION:
                return msgspec.json.decode(text, type=Manifest)
        except FileNotFoundError:
            raise self.refusal(f"holds samples but no {MANIFEST}") from None
        except ValueError as error:
            raise self.refusal(f"has a damaged {MANIFEST} ({error})") from None
        raise self.refusal(f"has format {version}, and this kvferry writes {FORMAT_VERSION}")

    def _present(self) -> NDArray[np.int64]:
        with os.scandir(self._path) as entries:
            names = (_SAMPLE_NAME.fullmatch(entry.name) for entry in entries)
            return np.sort(np.fromiter((int(name[1]) for name in names if name), np.int64))

    def _read_header(self, index: int, max_tokens: int) -> Saved | None:
        try:
            with safe_open(self._file(index), "pt") as file:
                metadata = file.metadata() or {}
                (tokens,) = file.get_slice("token_ids").get_shape()
        except SafetensorError:
            return None  # For example, an interrupted copy.
        if tokens > max_tokens:
            raise self.refusal(f"holds a sample of {tokens} tokens, and the limit is {max_tokens}")
        digest, template_digest = metadata.get(_RECORD_KEY), metadata.get(_TEMPLATE_KEY)
        return Saved(index, digest, _READING_KEY not in metadata, template_digest)

    def _file(self, index: int) -> Path:
        return self._path / f"hs_{index}.safetensors"


@contextmanager
def open_folder(path: Path) -> Iterator[OutputFolder]:
    """Create and hold the folder. Faults of its disk come out as ConfigError."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            _lock(path, descriptor)
            shutil.rmtree(path / _SCRATCH, ignore_errors=True)  # A killed run's.
            stack.callback(shutil.rmtree, path / _SCRATCH, ignore_errors=True)
            yield OutputFolder(path, descriptor)
    except FileExistsError:
        raise ConfigError(f"{path} is not a folder") from None
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"cannot write to {path}: {error}") from None


def _lock(path: Path, descriptor: int) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigError(f"another capture is writing to {path}") from None
    except OSError:
        pass  # Some network file systems have no locks, and those are where samples go.


def _compared(manifest: Manifest) -> dict[str, Any]:
    fields = msgspec.structs.asdict(manifest)
    del fields["model"]
    return msgspec.structs.asdict(fields.pop("source")) | fields
