"""`kvferry logs` and `kvferry down`, for a fleet that `up --ray --detach` has started."""

import sys
from typing import Annotated

import typer

from kvferry.launch.display import Display
from kvferry.launch.ray.detached import DEFAULT_NAME, detached_fleet

Head = Annotated[str, typer.Option(metavar="HOST:PORT", help="The head of the Ray cluster.")]
Name = Annotated[str, typer.Option(help="Tells the detached fleets of one cluster apart.")]


def logs(ray: Head = "auto", name: Name = DEFAULT_NAME) -> None:
    """Show the output of a fleet that `up --ray --detach` has started."""
    with detached_fleet(ray, name, Display(sys.stdout)) as fleet:
        fleet.logs()


def down(ray: Head = "auto", name: Name = DEFAULT_NAME) -> None:
    """Stop a fleet that `up --ray --detach` has started, once its requests have ended."""
    with detached_fleet(ray, name, Display(sys.stdout)) as fleet:
        fleet.stop()
