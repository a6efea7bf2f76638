"""`kvferry doctor`: check this machine, or running engines."""

import asyncio
import sys
from typing import Annotated

import typer

from kvferry.cli.options import ApiKey, EngineKey, checked_url
from kvferry.doctor import Options, Report, check_engines, check_machine, check_router
from kvferry.launch.display import Display
from kvferry.router import Engine

_DEFAULTS = Options()

Url = Annotated[str | None, typer.Option(metavar="ROUTER", help="Check it and all its engines.")]
Urls = Annotated[
    list[str] | None, typer.Option(metavar="URL", help="An engine, without a router. Repeatable.")
]
PromptTokens = Annotated[int, typer.Option(min=2, max=1 << 20, help="The test prompt's length.")]
Timeout = Annotated[float, typer.Option(help="Seconds that a server has for each answer.")]
Json = Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")]


def doctor(
    url: Url = None,
    prefill: Urls = None,
    decode: Urls = None,
    api_key: ApiKey = None,
    engine_key: EngineKey = None,
    prompt_tokens: PromptTokens = _DEFAULTS.prompt_tokens,
    timeout: Timeout = _DEFAULTS.timeout_s,
    as_json: Json = False,
) -> None:
    """Check this machine or, given any, engines and a real handoff between them.

    Says what to do about each finding, and exits with status 1 if a check failed.
    """
    if url is not None and (prefill or decode):
        raise typer.BadParameter("give either --url, or --prefill and --decode")
    if bool(prefill) != bool(decode):
        raise typer.BadParameter("give both --prefill and --decode")
    options, display = Options(api_key, engine_key, prompt_tokens, timeout), Display(sys.stdout)
    report = Report() if as_json else Report(display.say)
    if url is not None:
        asyncio.run(check_router(checked_url(url, "--url"), options, report))
    elif prefill and decode:
        engines = [Engine(checked_url(one, "--prefill"), "prefill") for one in prefill]
        engines += [Engine(checked_url(one, "--decode"), "decode") for one in decode]
        if len({engine.url for engine in engines}) < len(engines):
            raise typer.BadParameter("give each engine once")
        asyncio.run(check_engines(engines, options, report))
    else:
        check_machine(report)
    display.say(report.as_json() if as_json else f"\n{report.summary()}")
    raise typer.Exit(0 if report.passed else 1)
