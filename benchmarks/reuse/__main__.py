"""Measure prefix reuse on public traces and in a rolling restart, and what its index costs."""

import argparse
import sys
from pathlib import Path

from benchmarks.reuse import index, modelled, real, restart, traces
from kvferry.errors import ConfigError


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reuse", description=__doc__)
    add = parser.add_argument
    add("--traces", type=Path, help="the folder with mooncake/ and weka-claude-code/")
    add("--only", choices=["index", "modelled", "real", "restart"])
    add("--contenders", nargs="+", choices=real.CONTENDERS, default=list(real.CONTENDERS))
    add("--turns", type=int, default=10, help="real: of each agent")
    add("--share", type=float, default=0.5, help="real: of the working set, that all caches hold")
    add("--smg", default=Path(sys.prefix, "smg"), help="real: where it is installed")
    add("--cache-tokens", type=int, default=500_000, help="modelled: of each engine")
    add("--drains", nargs="+", choices=restart.DRAINS, default=list(restart.DRAINS), help="restart")
    options = parser.parse_args()
    if options.only in ("modelled", "real") and not options.traces:
        parser.error(f"--only {options.only} needs --traces")
    if min(options.turns, options.share, options.cache_tokens) <= 0:
        parser.error("--turns, --share and --cache-tokens must be above 0")
    parts = [options.only] if options.only else ["index", "modelled", "real", "restart"]
    if not (options.only or options.traces):
        print("Without --traces, only the index and the rolling restart are measured.")
        parts = ["index", "restart"]
    needs_smg = "real" in parts and any(one.startswith("smg") for one in options.contenders)
    if needs_smg and not Path(options.smg, "smg").is_dir():
        parser.error(f"smg is not in {options.smg}: run `make bench`, or name other --contenders")
    if "modelled" in parts or "real" in parts:
        try:
            both = traces.read_agents(options.traces), traces.read_mooncake(options.traces)
        except ConfigError as error:
            parser.error(str(error))
    if "index" in parts:
        index.run()
    if "modelled" in parts:
        modelled.run(both, options.cache_tokens)
    if "real" in parts:
        real.run(*both, options)
    if "restart" in parts:
        restart.run(options.drains)


if __name__ == "__main__":
    main()
