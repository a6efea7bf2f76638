"""The `kvferry` command, which gathers the others."""

import importlib.metadata
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from kvferry.cli.argv import fill_ray_address, repeat_list_flags, split_engine_flags
from kvferry.cli.bench import bench
from kvferry.cli.capture import capture
from kvferry.cli.control import drain, role
from kvferry.cli.doctor import doctor
from kvferry.cli.options import ROUTER_URL, ApiKey, RouterUrl
from kvferry.cli.router import router
from kvferry.cli.status import show_status
from kvferry.cli.up import up
from kvferry.errors import ConfigError
from kvferry.launch.display import Display

app = typer.Typer(
    help="Disaggregated LLM serving: prefill and decode on separate engines.",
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


app.command()(up)
app.command()(router)
app.command()(drain)
app.command()(role)
app.command()(bench)
app.command()(capture)
app.command()(doctor)


@app.command()
def status(url: RouterUrl = ROUTER_URL, api_key: ApiKey = None) -> None:
    """Show a router's engines and their load."""
    show_status(url, api_key)
