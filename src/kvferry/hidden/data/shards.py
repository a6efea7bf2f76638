"""Which files a path stands for: a file, a glob, a folder of shards, or one saved by `datasets`."""

import glob
import logging
import os
import re
from pathlib import Path

import msgspec

from kvferry.errors import ConfigError

_DATA_FILE = re.compile(r"\.(?:(parquet|arrow)|(?:nd)?json|jsonl)(?:\.(?:gz|bz2|xz|zstd?))?$", re.I)
_ABOUT_THE_DATA = re.compile(
    r"dataset_infos?\.json|kvferry-capture\.json|(README|LICENSE).*|_SUCCESS|_(common_)?metadata"
)
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")
_NUMBERED = re.compile(r"(.*)-(\d{5})-of-(\d{5})")

logger = logging.getLogger(__name__)


class _SavedShard(msgspec.Struct):
    filename: str


class _SavedState(msgspec.Struct):
    """The `state.json` of `Dataset.save_to_disk`."""

    shards: list[_SavedShard] = msgspec.field(name="_data_files")


def find_shards(path: str) -> list[str]:
    """The files, in the order in which their records count."""
    if os.path.isdir(path):
        return _in_folder(Path(path))
    if os.path.lexists(path) or not re.search(r"[*?[]", path):
        return [path]
    if files := [name for name in glob.glob(path, recursive=True) if not os.path.isdir(name)]:
        if missing := _missing_shard(files):
            logger.warning("%r does not include the shard %r", path, missing)
        return sorted(files, key=_by_number)
    raise ConfigError(f"no file matches {path}")


def _in_folder(folder: Path) -> list[str]:
    if (folder / "dataset_dict.json").exists():
        splits = ", ".join(sorted(str(state.parent) for state in folder.glob("*/state.json")))
        raise ConfigError(f"{folder} holds a data set's splits; name one of them: {splits}")
    if (state := folder / "state.json").exists():
        try:
            saved = msgspec.json.decode(state.read_bytes(), type=_SavedState)
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot read {state}: {error}") from None
        return [str(folder / shard.filename) for shard in saved.shards]
    found = [
        name
        for name in sorted(glob.glob("**", root_dir=folder, recursive=True), key=_by_number)
        if not (folder / name).is_dir() and not _ABOUT_THE_DATA.fullmatch(os.path.basename(name))
    ]
    names = [name for name in found if _DATA_FILE.search(name)]
    if not names:
        raise ConfigError(f"{folder} holds no JSON Lines, JSON, Parquet or Arrow file")
    _check_one_set(folder, names)
    if missing := _missing_shard(names):
        raise ConfigError(
            f"{folder} lacks the shard {missing}; fetch it, or choose the others with a glob"
        )
    if others := [name for name in found if not _DATA_FILE.search(name)]:
        logger.warning("%d of the files in %s are not read: %r", len(others), folder, others[:5])
    return [str(folder / name) for name in names]


def _check_one_set(folder: Path, names: list[str]) -> None:
    """A published folder may hold a test split, or the same records in two formats."""
    kinds = {}
    for name in names:
        # Before its number, a shard has the name of its split, which may be any.
        splits = [match[1]] if (match := _NUMBERED.match(name)) else _SPLIT.findall(name.lower())
        kinds[os.path.dirname(name), *_DATA_FILE.findall(name), *splits] = name
    if len(kinds) > 1:
        one, other, *_ = sorted(kinds.values(), key=lambda name: "train" not in name)
        raise ConfigError(
            f"{folder} holds several splits, subsets or formats, such as {one} and {other}; "
            f"choose with a glob, such as '{folder / _glob_of_siblings(one)}'"
        )


def _glob_of_siblings(name: str) -> str:
    """A shard's number may be followed by a hash of its own."""
    if match := _NUMBERED.match(name):
        return f"{match[1]}-*-of-*.{name[match.end() :].partition('.')[2]}"
    parent, base = os.path.split(name)
    return os.path.join(parent, re.sub(r"[0-9]+", "*", base))


def _missing_shard(names: list[str]) -> str | None:
    numbers: dict[tuple[str, int], set[int]] = {}
    for match in filter(None, map(_NUMBERED.match, names)):
        numbers.setdefault((match[1], int(match[3])), set()).add(int(match[2]))
    for (stem, total), present in numbers.items():
        if len(present) < total:
            first = int(total in present)  # Some count from 1.
            return f"{stem}-{min(set(range(first, first + total)) - present):05}-of-{total:05}"
    return None


def _by_number(name: str) -> tuple[list[str], str]:
    """Shard 10 comes after shard 9, so that adding it renumbers no record."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)], name
