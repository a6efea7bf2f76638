"""`kvferry bench`: benchmark a running fleet, or run a chaos test on one that it starts."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from kvferry.bench import chaos as run_chaos
from kvferry.bench.compare.run import (
    DEFAULT_PLOT,
    REQUESTS_PER_ENGINE,
    CompareOptions,
    run_comparison,
)
from kvferry.bench.fault_injection.engines.base import SMALL_CACHE_TOKENS
from kvferry.bench.fault_injection.plan import FAULT_KINDS, ChaosOptions
from kvferry.cli.options import ApiKey, EngineKey, checked_url
from kvferry.launch import ENGINES
from kvferry.launch.display import Display

_CHAOS, _COMPARE = ChaosOptions(), CompareOptions("")
_FOR_CHAOS = (
    *("prefill", "decode", "faults", "kinds", "concurrency", "freeze", "cut_link"),
    *("cache_blocks", "log_dir", "engine"),
)
_FOR_URL = (
    *("rates", "rounds", "prompt_tokens", "output_tokens", "first_token_limit", "gap_limit"),
    *("plot", "api_key", "engine_key"),
)

Model = Annotated[
    str | None,
    typer.Argument(help="--url: a model of the router. --chaos: a Hugging Face model or a folder."),
]
Url = Annotated[
    str | None, typer.Option(metavar="ROUTER", help="Benchmark the fleet behind this router.")
]
Chaos = Annotated[
    bool, typer.Option("--chaos", help="Start a fleet, and inject faults under load.")
]
Seed = Annotated[int, typer.Option(help="Seeds the arrival times, or the requests and the faults.")]
Requests = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=1_000_000,
        help="For each rate, round and mode; with --chaos, at least this many in all.  "
        f"[default: {REQUESTS_PER_ENGINE} for each engine; {_CHAOS.requests}]",
    ),
]
Timeout = Annotated[float, typer.Option(help="Seconds after which a request has failed.")]
Json = Annotated[Path | None, typer.Option("--json", help="Also write the report to this file.")]

Rates = Annotated[
    str | None,
    typer.Option(
        metavar="RATE,...",
        help="--url: request rates, in req/s.  [default: 25% to 100% of the measured throughput]",
    ),
]
Rounds = Annotated[int, typer.Option(min=1, max=1000, help="--url: repeats of each rate.")]
PromptTokens = Annotated[int, typer.Option(min=2, max=1 << 20, help="--url: input length.")]
OutputTokens = Annotated[int, typer.Option(min=2, max=1 << 20, help="--url: output length.")]
TtftSlo = Annotated[
    float, typer.Option(help="--url: the SLO for time to first token (TTFT), in seconds.")
]
ItlSlo = Annotated[
    float,
    typer.Option(help="--url: the SLO for a request's p99 inter-token latency (ITL), in seconds."),
]
Plot = Annotated[
    Path | None,
    typer.Option(help=f"--url: a PNG, SVG or PDF file.  [default: {DEFAULT_PLOT}]"),
]

Engine = Annotated[
    str, typer.Option(metavar="|".join(ENGINES), help="--chaos: the inference engine to run.")
]
Prefill = Annotated[int, typer.Option(min=1, help="--chaos: how many prefill engines.")]
Decode = Annotated[int, typer.Option(min=1, help="--chaos: how many decode engines.")]
Faults = Annotated[int, typer.Option(min=0, max=10_000, help="--chaos: how many faults.")]
Kinds = Annotated[
    str | None,
    typer.Option(
        metavar="KIND,...",
        help=f"--chaos: the kinds of fault, of {', '.join(FAULT_KINDS)}.  "
        "[default: all that apply to the engine]",
    ),
]
Concurrency = Annotated[int, typer.Option(min=1, max=1024, help="--chaos: requests in flight.")]
Freeze = Annotated[float, typer.Option(help="--chaos: seconds that an engine stays frozen.")]
CutLink = Annotated[float, typer.Option(help="--chaos: seconds that a link stays cut.")]
CacheBlocks = Annotated[
    int | None,
    typer.Option(
        min=0,
        max=1 << 30,
        help="--chaos: blocks in each engine's KV cache; 0 leaves that to the engine.  "
        f"[default: {SMALL_CACHE_TOKENS} tokens' worth for the default model, else 0]",
    ),
]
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
    rounds: Rounds = _COMPARE.rounds,
    prompt_tokens: PromptTokens = _COMPARE.prompt_tokens,
    output_tokens: OutputTokens = _COMPARE.output_tokens,
    first_token_limit: TtftSlo = _COMPARE.ttft_slo_s,
    gap_limit: ItlSlo = _COMPARE.itl_slo_s,
    plot: Plot = None,
    api_key: ApiKey = None,
    engine_key: EngineKey = None,
    engine: Engine = _CHAOS.engine,
    prefill: Prefill = _CHAOS.prefill,
    decode: Decode = _CHAOS.decode,
    faults: Faults = _CHAOS.faults,
    kinds: Kinds = None,
    concurrency: Concurrency = _CHAOS.concurrency,
    freeze: Freeze = _CHAOS.freeze_s,
    cut_link: CutLink = _CHAOS.cut_link_s,
    cache_blocks: CacheBlocks = None,
    log_dir: LogDir = None,
) -> None:
    """Compare disaggregated with aggregated serving, or run a chaos test.

    With --url it measures TTFT, ITL and goodput on a running fleet: through the router
    (disaggregated), and straight to the same engines (aggregated). SGLang engines cannot serve
    alone, so they are measured only through the router. It exits with status 1 if a request or a
    handoff failed.

    With --chaos it starts a fleet, injects faults and checks every answer. It exits with status 1
    if an answer was wrong, a request failed or a KV block leaked. Flags after `--` go to every
    engine:

    kvferry bench --chaos --requests 100 --faults 6 -- --max-model-len 4096
    """
    if chaos == (url is not None):
        raise typer.BadParameter("give --chaos or --url ROUTER, and not both")
    if url is not None:
        _refuse(context, _FOR_CHAOS, "--chaos")
        if context.obj:
            raise typer.BadParameter("flags for engines need --chaos, since --url starts none")
        comparison = CompareOptions(
            url=checked_url(url, "--url"),
            model=model,
            rates=_rates(rates),
            requests=requests,
            rounds=rounds,
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            ttft_slo_s=first_token_limit,
            itl_slo_s=gap_limit,
            seed=seed,
            timeout_s=timeout,
            api_key=api_key,
            engine_key=engine_key,
            plot_path=plot,
            json_path=json_path,
        )
        raise typer.Exit(run_comparison(comparison, Display(sys.stdout)))
    _refuse(context, _FOR_URL, "--url")
    options = ChaosOptions(
        model=_CHAOS.model if model is None else model,
        prefill=prefill,
        decode=decode,
        seed=seed,
        requests=requests or _CHAOS.requests,
        faults=faults,
        kinds=None if kinds is None else [kind.strip() for kind in kinds.split(",")],
        concurrency=concurrency,
        freeze_s=freeze,
        cut_link_s=cut_link,
        cache_blocks=cache_blocks,
        timeout_s=timeout,
        log_dir=log_dir,
        json_path=json_path,
        engine_flags=context.obj,
        engine=engine,
    )
    raise typer.Exit(run_chaos(options, Display(sys.stdout)))


def _refuse(context: typer.Context, names: Iterable[str], needed: str) -> None:
    """An option of the other benchmark would otherwise be silently ignored."""
    for name in names:
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE":
            raise typer.BadParameter(f"it needs {needed}", param_hint=f"--{name.replace('_', '-')}")


def _rates(text: str | None) -> list[float]:
    try:
        return [] if text is None else [float(one) for one in text.split(",")]
    except ValueError:
        problem = f"{text!r} is not numbers with commas, such as 0.5,1,2"
        raise typer.BadParameter(problem, param_hint="--rates") from None
