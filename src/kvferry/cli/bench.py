"""`kvferry bench`: measure a running fleet, or break one that it starts itself."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from kvferry.bench import KINDS, Options, payoff
from kvferry.bench import chaos as run_chaos
from kvferry.cli.options import ApiKey, EngineKey, checked_url
from kvferry.launch.display import Display

_CHAOS, _PAYOFF = Options(), payoff.Options("")
_ALL_KINDS = ",".join(KINDS)
_FOR_CHAOS = ("prefill", "decode", "faults", "kinds", "concurrency", "freeze", "log_dir")
_FOR_URL = (
    *("rates", "rounds", "prompt_tokens", "output_tokens", "first_token_limit", "gap_limit"),
    *("plot", "api_key", "engine_key"),
)

Model = Annotated[
    str | None,
    typer.Argument(help="With --url, one of the router's. Else a Hugging Face model or a folder."),
]
Url = Annotated[
    str | None, typer.Option(metavar="ROUTER", help="Compare with the same engines undivided.")
]
Chaos = Annotated[bool, typer.Option("--chaos", help="Start a fleet, and break it under load.")]
Seed = Annotated[int, typer.Option(help="Decides the arrivals, or the requests and the faults.")]
Requests = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=1_000_000,
        help="For each rate, round and side; with --chaos, at least this many in all.  "
        f"[default: {payoff.REQUESTS_PER_ENGINE} for each engine; {_CHAOS.requests}]",
    ),
]
Timeout = Annotated[float, typer.Option(help="Seconds after which a request has failed.")]
Json = Annotated[Path | None, typer.Option("--json", help="Also write the report to this file.")]

Rates = Annotated[
    str | None,
    typer.Option(metavar="RATE,...", help="--url: requests a second.  [default: found by a burst]"),
]
Rounds = Annotated[int, typer.Option(min=1, max=1000, help="--url: how often each is tried.")]
PromptTokens = Annotated[int, typer.Option(min=2, max=1 << 20, help="--url: a prompt's length.")]
OutputTokens = Annotated[int, typer.Option(min=2, max=1 << 20, help="--url: an answer's length.")]
FirstLimit = Annotated[float, typer.Option(help="--url: seconds to a good request's first token.")]
GapLimit = Annotated[float, typer.Option(help="--url: seconds between its tokens, at the p99.")]
Plot = Annotated[
    Path | None,
    typer.Option(help=f"--url: a PNG, SVG or PDF file.  [default: {payoff.DEFAULT_PLOT}]"),
]

Prefill = Annotated[int, typer.Option(min=1, help="--chaos: how many prefill engines.")]
Decode = Annotated[int, typer.Option(min=1, help="--chaos: how many decode engines.")]
Faults = Annotated[int, typer.Option(min=0, max=10_000, help="--chaos: how many faults.")]
Kinds = Annotated[str, typer.Option(metavar="KIND,...", help="--chaos: the kinds of fault.")]
Concurrency = Annotated[int, typer.Option(min=1, max=1024, help="--chaos: requests at once.")]
Freeze = Annotated[float, typer.Option(help="--chaos: seconds that an engine stays frozen.")]
LogDir = Annotated[
    Path | None,
    typer.Option(help="--chaos: where the logs go.  [default: a new temporary directory]"),
]


def bench(
    context: typer.Context,
    model: Model = None,
    url: Url = None,
    chaos: Chaos = False,
    seed: Seed = _CHAOS.seed,
    requests: Requests = None,
    timeout: Timeout = _CHAOS.timeout_s,
    json_path: Json = None,
    rates: Rates = None,
    rounds: Rounds = _PAYOFF.rounds,
    prompt_tokens: PromptTokens = _PAYOFF.prompt_tokens,
    output_tokens: OutputTokens = _PAYOFF.output_tokens,
    first_token_limit: FirstLimit = _PAYOFF.first_token_s,
    gap_limit: GapLimit = _PAYOFF.gap_s,
    plot: Plot = None,
    api_key: ApiKey = None,
    engine_key: EngineKey = None,
    prefill: Prefill = _CHAOS.prefill,
    decode: Decode = _CHAOS.decode,
    faults: Faults = _CHAOS.faults,
    kinds: Kinds = _ALL_KINDS,
    concurrency: Concurrency = _CHAOS.concurrency,
    freeze: Freeze = _CHAOS.freeze_s,
    log_dir: LogDir = None,
) -> None:
    """Measure whether dividing prefill from decode pays, or break a fleet under load.

    With --url it loads a running fleet, and exits with status 1 if a request or a handoff failed.

    With --chaos it starts a fleet and checks every answer, and exits with status 1 if an answer
    was wrong, a request failed or a block is still held. Flags after `--` go to every engine:

    kvferry bench --chaos --requests 100 --faults 6 -- --max-model-len 4096
    """
    if chaos == (url is not None):
        raise typer.BadParameter("give --chaos or --url ROUTER, and not both")
    if url is not None:
        _refuse(context, _FOR_CHAOS, "--chaos")
        if context.obj:
            raise typer.BadParameter("flags for engines need --chaos, since --url starts none")
        comparison = payoff.Options(
            url=checked_url(url, "--url"),
            model=model,
            rates=_rates(rates),
            requests=requests,
            rounds=rounds,
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            first_token_s=first_token_limit,
            gap_s=gap_limit,
            seed=seed,
            timeout_s=timeout,
            api_key=api_key,
            engine_key=engine_key,
            plot_path=plot,
            json_path=json_path,
        )
        raise typer.Exit(payoff.compare(comparison, Display(sys.stdout)))
    _refuse(context, _FOR_URL, "--url")
    options = Options(
        model=_CHAOS.model if model is None else model,
        prefill=prefill,
        decode=decode,
        seed=seed,
        requests=requests or _CHAOS.requests,
        faults=faults,
        kinds=[kind.strip() for kind in kinds.split(",")],
        concurrency=concurrency,
        freeze_s=freeze,
        timeout_s=timeout,
        log_dir=log_dir,
        json_path=json_path,
        engine_flags=context.obj,
    )
    raise typer.Exit(run_chaos(options, Display(sys.stdout)))


def _refuse(context: typer.Context, names: Iterable[str], needed: str) -> None:
    """An option of the other benchmark would else be ignored in silence."""
    for name in names:
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE":
            raise typer.BadParameter(f"it needs {needed}", param_hint=f"--{name.replace('_', '-')}")


def _rates(text: str | None) -> list[float]:
    try:
        return [] if text is None else [float(one) for one in text.split(",")]
    except ValueError:
        problem = f"{text!r} is not numbers with commas, such as 0.5,1,2"
        raise typer.BadParameter(problem, param_hint="--rates") from None
