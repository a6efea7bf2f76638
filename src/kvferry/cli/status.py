"""`kvferry status`: a router's /status as a table."""

import asyncio

import aiohttp
import msgspec
from rich.console import Console
from rich.table import Table

from kvferry.errors import ConfigError
from kvferry.router.pool import base_url

_TIMEOUT_S = 5
_PIPE_COLUMNS = 200  # So that a script gets each engine on one line.


class _Engine(msgspec.Struct):
    role: str
    url: str
    state: str
    outstanding: int = 0
    requests: int = 0
    failures: int = 0


class _Status(msgspec.Struct):
    engines: list[_Engine]
    requests: int = 0
    handoffs: int = 0
    retries: int = 0
    errors: int = 0


def show_status(url: str) -> None:
    try:
        status = asyncio.run(_fetch(base_url(url)))
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        reason = str(error) or f"no answer in {_TIMEOUT_S} s"
        raise ConfigError(f"cannot read the status of a router at {url}: {reason}") from None
    table = Table(box=None, pad_edge=False)
    for name in _Engine.__struct_fields__:
        table.add_column(name, overflow="fold")
    for engine in status.engines:
        table.add_row(*map(str, msgspec.structs.astuple(engine)))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_COLUMNS
    console.print(table)
    console.print(
        f"\nrequests: {status.requests}  handoffs: {status.handoffs}  "
        f"retries: {status.retries}  errors: {status.errors}"
    )


async def _fetch(url: str) -> _Status:
    timeout = aiohttp.ClientTimeout(total=_TIMEOUT_S)
    async with aiohttp.request("GET", f"{url}/status", timeout=timeout) as response:
        response.raise_for_status()
        return msgspec.json.decode(await response.read(), type=_Status)
