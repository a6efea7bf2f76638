"""`kvferry lora`: loads, unloads and lists the LoRA adapters of a whole fleet."""

import asyncio
import os
from collections import Counter
from typing import Annotated, Any

import msgspec
import typer

from kvferry.cli.options import ROUTER_URL, RouterUrl
from kvferry.errors import ConfigError
from kvferry.launch.control import send_order
from kvferry.launch.display import printable
from kvferry.router import admin

_TIMEOUT_S = 600

lora = typer.Typer(
    help="Load or unload a LoRA adapter on all engines, also those that start later.",
    no_args_is_help=True,
)

Name = Annotated[str, typer.Argument(help="The name by which clients ask for the adapter.")]
Model = Annotated[str | None, typer.Option(help="Its base model, if the fleet has several.")]


class _Engine(msgspec.Struct):
    url: str
    state: str
    error: str | None = None


class _Adapter(msgspec.Struct):
    name: str
    model: str
    path: str
    engines: list[_Engine]


class _Reply(msgspec.Struct):
    adapters: list[_Adapter]
    holds_orders: bool = True


@lora.command()
def load(
    name: Name,
    path: Annotated[str, typer.Argument(help="Its directory, at the same path on every engine.")],
    model: Model = None,
    url: RouterUrl = ROUTER_URL,
) -> None:
    """Load an adapter, or replace the one of this name."""
    _order(url, {"name": name, "path": os.path.abspath(path), "model": model})


@lora.command()
def unload(name: Name, model: Model = None, url: RouterUrl = ROUTER_URL) -> None:
    """Unload an adapter. Its running requests finish."""
    _order(url, {"name": name, "unload": True, "model": model})


@lora.command("list")
def list_adapters(url: RouterUrl = ROUTER_URL) -> None:
    """Show the adapters that `kvferry lora load` has loaded, and which engines lack them."""
    if not _order(url, {}):
        typer.echo("No adapter has been loaded with `kvferry lora load`.")


def _order(url: str, body: dict[str, Any]) -> list[_Adapter]:
    try:
        reply = asyncio.run(send_order(url, admin.ADAPTERS_PATH, body, _TIMEOUT_S))
        reply = msgspec.convert(reply, _Reply)
    except msgspec.ValidationError:
        raise ConfigError("--url does not name a kvferry router") from None
    for adapter in reply.adapters:
        _show(adapter)
    if not reply.holds_orders:
        typer.echo(
            "Only this router knows of the order, and forgets it if it restarts: no engine's "
            "status port can be used.",
            err=True,
        )
    if any(one.state == "failed" for adapter in reply.adapters for one in adapter.engines):
        raise ConfigError(
            "an engine that has failed gets no requests for the adapter, and is tried again"
        )
    return list(reply.adapters)


def _show(adapter: _Adapter) -> None:
    states = Counter(one.state for one in adapter.engines)
    what = f"is loaded from {adapter.path}" if adapter.path else "is unloaded"
    where = f"{states['done']} of {states.total()} engines of {adapter.model}"
    typer.echo(printable(f"{adapter.name} {what} on {where}."))
    for one in adapter.engines:
        if one.state != "done":
            why = f"has failed: {one.error}" if one.error else "follows once it is ready."
            typer.echo(printable(f"  {one.url} {why}"))
