"""`kvferry doctor`: check this machine, or running engines."""

import asyncio
import sys
from typing import Annotated, Any

import typer

from kvferry.cli.options import ApiKey, EngineKey, checked_url
from kvferry.doctor import (
    DoctorOptions,
    Report,
    TransferOptions,
    check_engines,
    check_machine,
    check_router,
    check_transfer,
)
from kvferry.errors import ConfigError
from kvferry.launch.display import Display
from kvferry.router import Engine

Url = Annotated[str | None, typer.Option(metavar="ROUTER", help="Check a router and its engines.")]
Urls = Annotated[
    list[str] | None, typer.Option(metavar="URL", help="Check these engines, without a router.")
]
Transfer = Annotated[
    bool,
    typer.Option("--transfer", help="Test and time each transport, without engines."),
]
Devices = Annotated[
    str | None,
    typer.Option(
        metavar="FROM[,TO]", help="For --transfer: the devices, such as cuda:0,cuda:1 or cpu."
    ),
]
Transports = Annotated[
    str | None, typer.Option(metavar="NAME,...", help="For --transfer: test only these transports.")
]
TrustedNetwork = Annotated[
    bool,
    typer.Option(
        "--trusted-network", help="For --transfer: also test transports with unauthenticated ports."
    ),
]
PromptTokens = Annotated[
    int | None,
    typer.Option(
        min=2,
        max=1 << 20,
        help=f"Tokens in the test prompt: {DoctorOptions.prompt_tokens}, "
        f"or {TransferOptions.prompt_tokens} for --transfer.",
    ),
]
Timeout = Annotated[
    float | None,
    typer.Option(
        help=f"Seconds to wait for each response ({DoctorOptions.timeout_s:g}), "
        f"or each step of --transfer ({TransferOptions.timeout_s:g})."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")]


def doctor(
    url: Url = None,
    prefill: Urls = None,
    decode: Urls = None,
    api_key: ApiKey = None,
    engine_key: EngineKey = None,
    prompt_tokens: PromptTokens = None,
    timeout: Timeout = None,
    as_json: Json = False,
    transfer: Transfer = False,
    devices: Devices = None,
    transport: Transports = None,
    trusted_network: TrustedNetwork = False,
) -> None:
    """Find set-up problems, and say how to fix them.

    With no options, checks this machine. Given a router or engines, checks those and tests a real
    KV cache transfer between them. Exits with status 1 if a check failed.
    """
    if url is not None and (prefill or decode):
        raise typer.BadParameter("give either --url, or --prefill and --decode")
    if bool(prefill) != bool(decode):
        raise typer.BadParameter("give both --prefill and --decode")
    if transfer and (url is not None or prefill):
        raise typer.BadParameter("--transfer uses no engine, so give it no URL")
    if not transfer and (devices is not None or transport is not None or trusted_network):
        raise typer.BadParameter("--devices, --transport and --trusted-network need --transfer")
    given: dict[str, Any] = {"prompt_tokens": prompt_tokens, "timeout_s": timeout}
    given = {name: value for name, value in given.items() if value is not None}
    options = DoctorOptions(api_key, engine_key, **given)
    display = Display(sys.stdout, is_result=as_json)
    report = Report() if as_json else Report(display.say)
    if transfer:
        names = () if devices is None else tuple(name.strip() for name in devices.split(","))
        try:
            transfer_options = TransferOptions(names, transport, trusted_network, **given)
        except ConfigError as error:
            raise typer.BadParameter(str(error)) from None
        check_transfer(transfer_options, report)
    elif url is not None:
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
