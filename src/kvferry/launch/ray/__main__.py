"""`python -m kvferry.launch.ray start|logs|stop`: a fleet that outlives the command."""

import os
import sys
from enum import StrEnum
from typing import Annotated

import typer

from kvferry.errors import ConfigError
from kvferry.launch.display import Display
from kvferry.launch.ray.cluster import choose_address, connected, require_ray
from kvferry.launch.ray.detached import DetachedUp

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


class Action(StrEnum):
    START = "start"
    LOGS = "logs"
    STOP = "stop"


# All that follows the action is `up`'s, including a `--`.
@app.command(context_settings={"allow_interspersed_args": False})
def main(
    action: Action,
    words: Annotated[list[str] | None, typer.Argument(help="For start: as for `up`.")] = None,
    address: Annotated[str, typer.Option(metavar="HOST:PORT", help="The head's.")] = "auto",
    name: Annotated[str, typer.Option(help="Tells the fleets of one cluster apart.")] = "default",
) -> None:
    """Run `kvferry up --ray` on the cluster's head, where it outlives this command and its node."""
    if words and action is not Action.START:
        raise typer.BadParameter(f"{action} takes no arguments, and options go before it")
    if not name:
        raise typer.BadParameter("it must not be empty", param_hint="--name")
    try:
        address = choose_address(address, os.environ)
        require_ray()
        with connected(address):
            _run(action, DetachedUp(name, Display(sys.stdout)), words or [])
    except ConfigError as error:
        Display(sys.stderr).say(f"kvferry: {error}")
        raise typer.Exit(1) from None


def _run(action: Action, fleet: DetachedUp, words: list[str]) -> None:
    from ray.exceptions import RayError

    try:
        if action is Action.START:
            fleet.start(words, os.environ)
        elif action is Action.LOGS:
            fleet.logs()
        else:
            fleet.stop()
    except RayError as error:
        raise ConfigError(
            f"the actor on the head failed. It needs this version of kvferry. Ray says: {error}"
        ) from None


if __name__ == "__main__":
    app(prog_name="python -m kvferry.launch.ray")
