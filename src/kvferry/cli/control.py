"""`kvferry drain` and `kvferry role`: admin requests to routers about one engine."""

import asyncio
from typing import Annotated, Any

import typer

from kvferry.cli.options import ROUTER_URL
from kvferry.errors import ConfigError
from kvferry.launch.control import send_order
from kvferry.launch.display import printable
from kvferry.router import admin

_TIMEOUT_S = 10
_POLL_S = 0.2

EngineUrl = Annotated[str, typer.Argument(help="The engine's URL, as `kvferry status` shows it.")]
Routers = Annotated[
    list[str],
    typer.Option(
        "--url", help="A router's URL. Repeat it for routers that the engine cannot tell."
    ),
]


def drain(
    engine: EngineUrl,
    routers: Routers = [ROUTER_URL],  # noqa: B006 (typer copies it)
    undo: Annotated[bool, typer.Option("--undo", help="Put the engine back in service.")] = False,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for it to drain.")] = 600,
    no_move: Annotated[
        bool,
        typer.Option("--no-move", help="Wait for its running requests instead of moving them."),
    ] = False,
    linger: Annotated[
        float,
        typer.Option(
            min=0, help="Seconds after its last answer in which next turns can fetch its cache."
        ),
    ] = 10,
) -> None:
    """Take an engine out of service without failing a request.

    The routers send it no new requests, and move its running ones to other engines if they can.
    This waits until it has no requests from any router, holds no KV cache for other engines, and
    has had its stored responses copied to another engine. It can then be stopped.
    """
    move = {"move": False} if no_move else {}  # A router of the first release refuses the field.
    _order(routers, {"url": engine, "draining": not undo, **move})
    if not undo:
        _warn_of_losses(asyncio.run(_wait_until_drained(routers, engine, timeout, linger)))
    typer.echo(
        "The engine is back in service." if undo else "The engine is drained and can be stopped."
    )


def role(
    engine: EngineUrl,
    new_role: Annotated[
        str,
        typer.Argument(
            metavar="prefill|decode|listed",
            help="Its new role, or the one that the routers list it in.",
        ),
    ],
    routers: Routers = [ROUTER_URL],  # noqa: B006
) -> None:
    """Switch a running engine between prefill and decode.

    The engine must have been started with kv_role kv_both.
    """
    roles = {str(one.get("role")) for one in _order(routers, {"url": engine, "role": new_role})}
    typer.echo(f"The engine now gets {printable(' and '.join(sorted(roles)))} requests.")


def _order(routers: list[str], body: dict[str, object]) -> list[Any]:
    """Give an order, and warn if there may be routers that will not hear of it."""
    engines = asyncio.run(_send_to_all(routers, body))
    named_old = sum("holds_orders" not in one for one in engines)
    if not any(one.get("holds_orders") for one in engines):
        typer.echo(
            "This order has reached only the routers named with --url. The engine is down, or its "
            "status port cannot be used, or it or they run an older kvferry.",
            err=True,
        )
    elif max(one.get("old_routers", 0) for one in engines) > named_old:
        typer.echo(
            "A router with an older kvferry also uses this engine, and will not hear of this "
            "order. Name it with --url too.",
            err=True,
        )
    return engines


def _warn_of_losses(engines: list[Any]) -> None:
    for warning in sorted({str(one["warning"]) for one in engines if one.get("warning")}):
        typer.echo(printable(warning), err=True)
    if all("warning" not in one and one.get("kind") == "vllm" for one in engines):
        typer.echo(
            "The routers run an older kvferry, which does not copy stored responses. Any that the "
            "engine has are lost when it stops.",
            err=True,
        )


async def _wait_until_drained(
    routers: list[str], engine: str, timeout_s: float, linger_s: float
) -> list[Any]:
    """A conversation that is between two turns may have its only cache on this engine."""
    now_s = asyncio.get_running_loop().time
    deadline_s = now_s() + timeout_s
    while True:
        engines = await _send_to_all(routers, {"url": engine})
        states, is_late = {one["state"] for one in engines}, now_s() > deadline_s
        ages_s = (one.get("since_answer_s") for one in engines)
        lingers = any(age_s is not None and age_s < linger_s for age_s in ages_s)
        if states <= {"drained"} and (is_late or not lingers):
            return engines
        if states - {"draining", "drained"}:
            raise ConfigError(
                "the engine is back in service: another order or a restart has ended the drain"
            )
        if is_late:
            raise ConfigError(
                f"the engine still has work after {timeout_s:g} s; it is still draining"
            )
        await asyncio.sleep(_POLL_S)


async def _send_to_all(routers: list[str], body: dict[str, object]) -> list[Any]:
    """Return the engine as each router sees it."""
    replies = [await send_order(router, admin.PATH, body, _TIMEOUT_S) for router in routers]
    try:
        return [engine for reply in replies for engine in reply["engines"]]
    except (LookupError, TypeError):
        raise ConfigError("--url does not name a kvferry router") from None
