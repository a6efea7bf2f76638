"""`kvferry bench`: measure a fleet that it starts itself."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from kvferry.bench import KINDS, Options
from kvferry.bench import chaos as run_chaos
from kvferry.launch.display import Display

_DEFAULTS = Options()
_ALL_KINDS = ",".join(KINDS)

Model = Annotated[str, typer.Argument(help="A Hugging Face model, or a directory.")]
Chaos = Annotated[bool, typer.Option("--chaos", help="Break things under load. Required.")]
Prefill = Annotated[int, typer.Option(min=1, help="How many prefill engines.")]
Decode = Annotated[int, typer.Option(min=1, help="How many decode engines.")]
Seed = Annotated[int, typer.Option(help="Decides the requests and the faults.")]
Requests = Annotated[int, typer.Option(min=1, max=1_000_000, help="Send at least this many.")]
Faults = Annotated[int, typer.Option(min=0, max=10_000, help="How many faults.")]
Kinds = Annotated[str, typer.Option(metavar="KIND,...", help="The kinds of fault.")]
Concurrency = Annotated[int, typer.Option(min=1, max=1024, help="Requests under way at once.")]
Freeze = Annotated[float, typer.Option(help="Seconds that an engine stays frozen.")]
Timeout = Annotated[float, typer.Option(help="Seconds after which a request has failed.")]
LogDir = Annotated[
    Path | None, typer.Option(help="Where the logs go.  [default: a new temporary directory]")
]
Json = Annotated[Path | None, typer.Option("--json", help="Also write the report to this file.")]


def bench(
    context: typer.Context,
    model: Model = _DEFAULTS.model,
    chaos: Chaos = False,
    prefill: Prefill = _DEFAULTS.prefill,
    decode: Decode = _DEFAULTS.decode,
    seed: Seed = _DEFAULTS.seed,
    requests: Requests = _DEFAULTS.requests,
    faults: Faults = _DEFAULTS.faults,
    kinds: Kinds = _ALL_KINDS,
    concurrency: Concurrency = _DEFAULTS.concurrency,
    freeze: Freeze = _DEFAULTS.freeze_s,
    timeout: Timeout = _DEFAULTS.timeout_s,
    log_dir: LogDir = None,
    json_path: Json = None,
) -> None:
    """Start a fleet, break its parts under load, and check every answer.

    Exits with status 1 if an answer was wrong, a request failed or a block is still held.
    Flags after `--` go to every engine:

    kvferry bench --chaos --requests 100 --faults 6 -- --max-model-len 4096
    """
    if not chaos:
        raise typer.BadParameter("give --chaos, which is the only benchmark of this command")
    options = Options(
        model=model,
        prefill=prefill,
        decode=decode,
        seed=seed,
        requests=requests,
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
