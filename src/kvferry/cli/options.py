"""Options that several commands share."""

from typing import Annotated

import typer

from kvferry.utils.urls import base_url

HOST = "127.0.0.1"
PORT = 8000
ROUTER_URL = f"http://{HOST}:{PORT}"

RouterUrl = Annotated[str, typer.Option("--url", help="The router's URL.")]
ApiKey = Annotated[str | None, typer.Option(envvar="KVFERRY_API_KEY", help="The router's API key.")]
EngineKey = Annotated[
    str | None, typer.Option(envvar="KVFERRY_ENGINE_KEY", help="The engines' own --api-key.")
]


def checked_url(url: str, flag: str) -> str:
    try:
        return base_url(url)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None
