"""The `kvferry` command: its subcommands, and the argument forms that typer cannot parse."""

import importlib.metadata
import re
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from kvferry.cli.bench import bench
from kvferry.cli.capture import capture
from kvferry.cli.control import drain, role
from kvferry.cli.detached import down, logs
from kvferry.cli.doctor import doctor
from kvferry.cli.lora import lora
from kvferry.cli.router import router
from kvferry.cli.status import show_status
from kvferry.cli.up import up
from kvferry.errors import ConfigError
from kvferry.launch.display import Display

_LIST_FLAGS = ("--prefill", "--decode", "--capture")
_START_ENGINES = ("up", "bench")
_LIST_ENGINES = ("router", "doctor")
_RAY_ADDRESS = re.compile(r"auto|local|[^-].*:\d+|\w+://.*|\d+(\.\d+){3}")

app = typer.Typer(
    help="Disaggregated LLM serving: prefill and decode on separate engines, with verified "
    "KV cache transfers between them.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # They can print local variables, the secret among them.
)


def main(argv: Sequence[str] | None = None) -> None:
    words, engine_flags = split_engine_flags(sys.argv[1:] if argv is None else argv)
    try:
        app(repeat_list_flags(fill_ray_address(words)), prog_name="kvferry", obj=engine_flags)
    except ConfigError as error:
        Display(sys.stderr).say(f"kvferry: {error}")
        sys.exit(1)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kvferry {importlib.metadata.version('kvferry')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


for command in (up, router, drain, role, bench, capture, doctor, logs, down):
    app.command()(command)
app.command("status")(show_status)
app.add_typer(lora, name="lora")


def split_engine_flags(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split at `--`. Without a model before it, typer would take the first flag for one."""
    words = list(argv)
    if "--" not in words or words[0] not in _START_ENGINES:
        return words, []
    at = words.index("--")
    return words[:at], words[at + 1 :]


def fill_ray_address(argv: Sequence[str]) -> list[str]:
    """`up --ray` may be given without an address, even before the model."""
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
