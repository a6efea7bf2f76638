"""Forms of command line that typer cannot parse by itself."""

import re
from collections.abc import Sequence

_LIST_FLAGS = ("--prefill", "--decode", "--capture")
_START_ENGINES = ("up", "bench")
_LIST_ENGINES = ("router", "doctor")
_RAY_ADDRESS = re.compile(r"auto|local|[^-].*:\d+|\w+://.*|\d+(\.\d+){3}")


def split_engine_flags(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split at `--`. Without a model before it, typer would take the first flag for one."""
    words = list(argv)
    if "--" not in words or words[0] not in _START_ENGINES:
        return words, []
    at = words.index("--")
    return words[:at], words[at + 1 :]


def fill_ray_address(argv: Sequence[str]) -> list[str]:
    """`up --ray` may stand without an address, even before the model."""
    words = list(argv)
    for at, (word, following) in enumerate(zip(argv, [*argv[1:], ""], strict=False)):
        if argv[0] == "up" and word == "--ray" and not _RAY_ADDRESS.fullmatch(following):
            words[at] = "--ray=auto"
    return words


def repeat_list_flags(argv: Sequence[str]) -> list[str]:
    """Turn `router --prefill A B` into `router --prefill A --prefill B`."""
    if not argv or argv[0] not in _LIST_ENGINES:
        return list(argv)
    words: list[str] = []
    flag = None
    for word in argv:
        if word.startswith("-"):
            flag = word.partition("=")[0]
        elif flag in _LIST_FLAGS and words[-1] != flag:
            words.append(flag)
        words.append(word)
    return words
