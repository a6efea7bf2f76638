"""The identity of a checkpoint or adapter on disk: a digest of the files that shape its output."""

import contextlib
import fcntl
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf")
CONFIGS = (
    *("config.json", "params.json", "adapter_config.json", "*quant*.json", "*.py"),
    "*.index.json",  # it says which of the weights' files are loaded
)

_THREADS = 8


def matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    if folder.is_file():
        return [folder]
    return sorted({path for one in patterns for path in folder.glob(one) if path.is_file()})


def digest_folder(folder: Path) -> str:
    """The same for any copy of the files, wherever it lies."""
    paths = matching(folder, WEIGHTS + CONFIGS)
    with ThreadPoolExecutor(_THREADS) as pool:
        digests = list(pool.map(_digest_file, paths))
    listing = [(path.name, digest) for path, digest in zip(paths, digests, strict=True)]
    return hashlib.sha256(ascii(listing).encode()).hexdigest()


def _digest_file(path: Path) -> str:
    """Reading a large model takes minutes, so its ranks and later starts share one reading."""
    status = path.stat()
    state = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} "
    with contextlib.suppress(OSError), _note_for(path).open("a+", errors="replace") as note:
        fcntl.flock(note, fcntl.LOCK_EX)
        note.seek(0)
        noted = note.read()
        if noted.startswith(state) and noted.endswith("\n"):
            return noted.removeprefix(state).strip()
        digest = _read(path)
        note.truncate(0)
        note.write(f"{state}{digest}\n")
        return digest
    return _read(path)  # there is no place for notes


def _read(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _note_for(path: Path) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvferry"
    folder = Path(os.environ.get("KVFERRY_CACHE_DIR") or cache) / "digests"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
