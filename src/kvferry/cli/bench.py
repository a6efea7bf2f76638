"""`kvferry bench`: benchmark a running fleet, or run a chaos test on one that it starts."""

import sys

import typer

from kvferry.bench import chaos as run_chaos
from kvferry.bench.compare.run import run_comparison
from kvferry.bench.sizing.run import run_sizing
from kvferry.cli.bench_flags import (
    ChaosFlags,
    CommonFlags,
    LengthFlags,
    SplitFlags,
    TraceFlags,
    UrlFlags,
)
from kvferry.cli.flag_groups import with_flag_groups
from kvferry.launch.display import Display


@with_flag_groups
def bench(
    context: typer.Context,
    common: CommonFlags,
    fleet: UrlFlags,
    lengths: LengthFlags,
    replay: TraceFlags,
    search: SplitFlags,
    injection: ChaosFlags,
) -> None:
    """Benchmark a fleet, find its best split, or run a chaos test.

    With --url it measures TTFT, ITL and goodput on a running fleet: through the router
    (disaggregated), and straight to the same engines (aggregated). SGLang engines cannot serve
    alone, so they are measured only through the router. It exits with status 1 if a request or a
    handoff failed.

    With --url and --trace it replays recorded traffic through the router instead. With --find-split
    it tries ratios of prefill to decode engines, recommends one, and puts the roles back:

    kvferry bench --url http://127.0.0.1:8000 --trace requests.log --find-split

    With --chaos it starts a fleet, injects faults and checks every answer. It exits with status 1
    if an answer was wrong, a request failed or a KV block leaked. Flags after `--` go to every
    engine:

    kvferry bench --chaos --requests 100 --faults 6 -- --max-model-len 4096
    """
    display = Display(sys.stdout)
    if injection.chaos == (fleet.url is not None):
        raise typer.BadParameter("give --chaos or --url ROUTER, and not both")
    if injection.chaos:
        _refuse(context, "it needs --url", fleet, lengths, replay, search)
        raise typer.Exit(run_chaos(injection.options(common, context.obj), display))
    _refuse(context, "it needs --chaos", injection)
    if context.obj:
        raise typer.BadParameter("flags for engines need --chaos, since --url starts none")
    if replay.trace:
        _refuse(context, "a trace has its own lengths; see --length-scale", lengths)
    else:
        _refuse(context, "it needs --trace", replay)
    if not search.find_split:
        _refuse(context, "it needs --find-split", search)
    run = run_sizing if replay.trace or search.find_split else run_comparison
    raise typer.Exit(run(fleet.options(common, lengths, replay, search), display))


def _refuse(context: typer.Context, problem: str, *groups: object) -> None:
    """A flag of another benchmark would otherwise be silently ignored."""
    for name in (name for group in groups for name in vars(group)):
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE":
            raise typer.BadParameter(problem, param_hint=f"--{name.replace('_', '-')}")
