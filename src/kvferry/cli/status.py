"""`kvferry status`: a router's /status as a table, or as JSON."""

import asyncio
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import msgspec
import typer
from rich.console import JustifyMethod, RenderableType
from rich.table import Table
from rich.text import Text

from kvferry.cli.options import ROUTER_URL, ApiKey, RouterUrl
from kvferry.errors import ConfigError
from kvferry.launch.display import Display, printable
from kvferry.router.telemetry.status import (
    HARMLESS_FETCHES,
    HARMLESS_PULLS,
    EngineSummary,
    HistoryReply,
    Interval,
    RouterStatus,
)
from kvferry.utils.http import NoResponse, request
from kvferry.utils.urls import base_url

_TIMEOUT_S = 5
_UNKNOWN = "-"
_NUMBER_COLUMNS = ("load", "cache", "held", "requests", "failures")
_STATE_STYLES = {
    "serving": "green",
    "ready": "green",
    "starting": "yellow",
    "draining": "yellow",
    "down": "red",
}
_SOURCES = ("computed", "local", "fetched")

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of the table.")]


def show_status(url: RouterUrl = ROUTER_URL, api_key: ApiKey = None, as_json: Json = False) -> None:
    """Show a router's engines, their load, latencies and recent faults."""
    try:
        status, last_minute = asyncio.run(_fetch(base_url(url), api_key))
    except (NoResponse, ValueError) as error:
        reason = printable(str(error))
        raise ConfigError(f"cannot read the status of a router at {url}: {reason}") from None
    display = Display(sys.stdout, is_result=True)
    if as_json:
        fields = msgspec.structs.asdict(status) | {"last_minute": last_minute}
        display.say(json.dumps(msgspec.to_builtins(fields), indent=2))
        return
    parts: list[RenderableType] = [_headline(status), ""]
    if not status.engines:
        parts += ["It has no engines.", ""]
    for models, engines in _by_models(status.engines).items():
        parts += [_text(f"models: {models or 'not known'}"), _engine_table(engines), ""]
    for one in status.mismatches:
        pair = f"from {', '.join(one.prefill)} to {', '.join(one.decode)}"
        parts += [_text(f"no handoff {pair}: {one.text}", "red"), ""]
    display.render(*parts, *_summary(status, last_minute))


async def _fetch(url: str, key: str | None) -> tuple[RouterStatus, Interval | None]:
    status = msgspec.json.decode(await _get(f"{url}/status", key), type=RouterStatus)
    with suppress(NoResponse, ValueError):  # An older router has none, and a proxy may hide it.
        history = await _get(f"{url}/status/history?seconds=0", key)
        return status, msgspec.json.decode(history, type=HistoryReply).last_minute
    return status, None


async def _get(url: str, key: str | None) -> bytes:
    response = await request(url, key=key, timeout_s=_TIMEOUT_S, follow_redirects=True)
    if response.status == 401:
        raise ValueError("it refused the API key" if key else "it needs its API key")
    if response.status != 200:
        raise ValueError(f"it answered with HTTP {response.status}")
    return response.body


def _headline(status: RouterStatus) -> Text:
    ready = sum(engine.state == "ready" for engine in status.engines)
    return Text.assemble(
        "router: ",
        _state(status.state),
        f", up {_duration(status.uptime_s)}, {ready} of {len(status.engines)} engines ready",
    )


def _by_models(engines: list[EngineSummary]) -> dict[str, list[EngineSummary]]:
    """One table for each set of models, since a column for them would not fit in 80 columns."""
    groups: dict[str, list[EngineSummary]] = {}
    for engine in engines:
        groups.setdefault(", ".join(sorted(engine.models)), []).append(engine)
    return groups


def _engine_table(engines: list[EngineSummary]) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for name in ("role", "url", "state", *_NUMBER_COLUMNS):
        justify: JustifyMethod = "right" if name in _NUMBER_COLUMNS else "left"
        table.add_column(name, justify=justify, overflow="fold", no_wrap=name != "url")
    for engine in sorted(engines, key=lambda engine: engine.role != "prefill"):
        table.add_row(
            _text(engine.role),
            _text(engine.url),
            _state(engine.state),
            str(engine.outstanding),
            _UNKNOWN if engine.cache_usage is None else f"{engine.cache_usage:.0%}",
            _UNKNOWN if engine.held_blocks is None else str(engine.held_blocks),
            str(engine.requests),
            _text(str(engine.failures), "red" if engine.failures else ""),
        )
    return table


def _summary(status: RouterStatus, last_minute: Interval | None) -> Iterator[Text]:
    queued = f" ({status.queued} queued)" if status.queued else ""
    yield Text(
        f"in flight: {status.in_flight}{queued}  requests: {status.requests}  "
        f"handoffs: {status.handoffs}  retries: {status.retries}  "
        f"resumes: {status.resumes}  moves: {status.moves}  errors: {status.errors}"
    )
    if phases := {name: ms for name, ms in status.first_token_ms.items() if ms is not None}:
        parts = " + ".join(f"{name} {ms:.1f}" for name, ms in phases.items())
        # Only a stream shows its first token. Without one, the other phases' sum would be too low.
        total = f"= {sum(phases.values()):.1f} ms" if "decode" in phases else "ms + decode unknown"
        yield _text(f"mean TTFT with a handoff, last minute: {parts} {total}")
    if last_minute is not None:
        yield from _latencies(last_minute)
    if outcomes := [_outcome(name, count) for name, count in status.pulls.items() if count]:
        yield Text.assemble("handoffs by outcome: ", Text(", ").join(outcomes))
    if sizes := [f"{name} {size / 2**20:.1f} MiB" for name, size in status.pulled_bytes.items()]:
        yield _text(f"pulled by transport: {', '.join(sizes)}")
    yield from _reuse(status)
    for engine in status.engines:
        if engine.quarantined_blocks:
            yield _text(f"{engine.url}: {engine.quarantined_blocks} blocks quarantined", "red")
    if status.faults:
        yield Text("\nrecent faults:")
    for fault in status.faults:
        yield _text(f"  {_duration(fault.age_s)} ago, {fault.engine or 'router'}: {fault.text}")


def _latencies(minute: Interval) -> Iterator[Text]:
    named = {"TTFT": minute.ttft_ms, "ITL": minute.itl_ms, "queue wait": minute.queue_wait_ms}
    for name, one in named.items():
        if one is not None and one.p99:
            values = f"p50 {one.p50:,.1f}, p90 {one.p90:,.1f}, p99 {one.p99:,.1f}"
            yield Text(f"{name}, last minute: {values} ms")


def _reuse(status: RouterStatus) -> Iterator[Text]:
    if total := sum((tokens := status.prefill_tokens).values()):
        shares = ", ".join(f"{name} {tokens.get(name, 0) / total:.0%}" for name in _SOURCES)
        yield Text(f"{total:,} prompt tokens: {shares}")
        hits = 1 - tokens.get("computed", 0) / total
        predicted = status.predicted_tokens / total  # Only for engines that share prefixes.
        yield Text(
            f"prefix hits: {hits:.0%}" + (f", predicted {predicted:.0%}" if predicted else "")
        )
    fetches = status.fetches.items()
    if outcomes := [_outcome(name, count, HARMLESS_FETCHES) for name, count in fetches if count]:
        yield Text.assemble("fetches by outcome: ", Text(", ").join(outcomes))


def _outcome(name: str, count: int, harmless: tuple[str, ...] = HARMLESS_PULLS) -> Text:
    return _text(f"{name} {count}", "" if name in harmless else "red")


def _state(state: str) -> Text:
    return _text(state, _STATE_STYLES.get(state, ""))


def _duration(seconds: float) -> str:
    hours, minutes = divmod(int(seconds // 60), 60)
    if hours >= 24:
        return f"{hours // 24} d {hours % 24} h"
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min" if minutes else f"{int(seconds)} s"


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
