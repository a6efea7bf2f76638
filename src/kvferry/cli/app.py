"""The commands and their options."""

import importlib.metadata
import logging
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated

import typer

from kvferry import launch
from kvferry.cli.argv import fill_ray_address, repeat_list_flags, split_engine_flags
from kvferry.cli.bench import bench
from kvferry.cli.capture import capture
from kvferry.cli.control import drain, role
from kvferry.cli.doctor import doctor
from kvferry.cli.options import HOST, PORT, ROUTER_URL, ApiKey, Host, Port, RouterUrl
from kvferry.cli.router import Resume, router
from kvferry.cli.status import show_status
from kvferry.errors import ConfigError
from kvferry.launch.display import Display
from kvferry.transport import TRANSPORT_CHOICES, read_choice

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


@app.command()
def up(
    context: typer.Context,
    model: Annotated[
        str, typer.Argument(help="A Hugging Face model, or a directory.")
    ] = launch.DEFAULT_MODEL,
    prefill: Annotated[
        int | None, typer.Option(min=1, help="How many prefill engines.  [default: 1]")
    ] = None,
    decode: Annotated[
        int | None, typer.Option(min=1, help="How many decode engines.  [default: 1]")
    ] = None,
    capture: Annotated[
        int, typer.Option(min=0, help="How many engines for hidden states. Alone, no others start.")
    ] = 0,
    layers: Annotated[
        str | None,
        typer.Option(metavar="2,15,last", help="Their layers.  [default: EAGLE-3's and the last]"),
    ] = None,
    engine: Annotated[
        str, typer.Option(metavar="|".join(launch.ENGINES), help="Which engines to start.")
    ] = "vllm",
    host: Host = HOST,
    port: Port = PORT,
    transport: Annotated[
        str, typer.Option(metavar="|".join(TRANSPORT_CHOICES), help="How the cache moves.")
    ] = "auto",
    trusted_network: Annotated[
        bool,
        typer.Option("--trusted-network", help="Allow transports that open ports of their own."),
    ] = False,
    log_dir: Annotated[
        Path | None,
        typer.Option(help="Where the engines' logs go.  [default: a new temporary directory]"),
    ] = None,
    demo: Annotated[
        bool, typer.Option("--demo", help="Once ready, send a request and show its handoff.")
    ] = False,
    resume: Resume = True,
    ray: Annotated[
        str | None,
        typer.Option(metavar="[HOST:PORT]", help="Place the engines on this node's Ray cluster."),
    ] = None,
    ray_bundle: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="Each one's resources.  [default: a CPU and GPU a rank]"),
    ] = None,
    ray_wait: Annotated[
        int | None,
        typer.Option(min=1, max=86400, help="Seconds to wait for those.  [default: 30]"),
    ] = None,
) -> None:
    """Start a router on this machine, and engines here or on a Ray cluster.

    Flags after `--` go to every engine and win over the defaults:

    kvferry up Qwen/Qwen3-0.6B --decode 2 -- --max-model-len 4096
    """
    try:
        read_choice(transport)
    except ConfigError as error:
        raise typer.BadParameter(str(error), param_hint="--transport") from None
    _check_choice("--engine", engine, launch.ENGINES)
    logging.basicConfig(level=logging.WARNING, format="router: %(message)s")
    serves = bool(prefill or decode or not capture)
    if layers is not None and not capture:
        raise typer.BadParameter("it needs --capture", param_hint="--layers")
    if demo and not serves:
        raise typer.BadParameter("it needs prefill and decode engines", param_hint="--demo")
    if ray is None and (ray_bundle, ray_wait) != (None, None):
        raise typer.BadParameter("they need --ray", param_hint="--ray-bundle and --ray-wait")
    on_ray = launch.RayOptions(
        ray or "auto", ray_bundle or "{}", ray_wait or launch.RayOptions.wait_s
    )
    options = launch.Options(
        model,
        prefill or int(serves),
        decode or int(serves),
        host,
        port,
        transport,
        log_dir,
        demo,
        context.obj,
        resume=resume,
        capture=capture,
        layers=layers,
        engine=engine,
        trusted_network=trusted_network,
        ray=None if ray is None else on_ray,
    )
    raise typer.Exit(launch.up(options, Display(sys.stdout)))


def _check_choice(flag: str, given: str, choices: Collection[str]) -> None:
    if given not in choices:
        raise typer.BadParameter(f"{given!r} is not one of {', '.join(choices)}", param_hint=flag)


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
