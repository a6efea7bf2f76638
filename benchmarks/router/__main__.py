"""Measure the router's speed, memory and scale on stub engines."""

import argparse
import asyncio
import sys
from pathlib import Path

import uvloop

from benchmarks.router import large_bodies, long_streams, memory, scale, speed

PART_TIMEOUT_S = 600


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.router", description=__doc__)
    names = ["speed", "long-streams", "memory", "large-bodies", "scale"]
    parser.add_argument("--only", choices=names)
    parser.add_argument("--rounds", type=int, default=3, help="speed, long-streams: rounds")
    parser.add_argument("--workloads", nargs="+", choices=speed.WORKLOADS, default=speed.WORKLOADS)
    parser.add_argument("--smg", default=Path(sys.prefix, "smg"), help="where it is installed")
    parser.add_argument("--requests", type=int, default=100_000, help="memory: requests in all")
    options = parser.parse_args()
    if options.only in (None, "speed") and not Path(options.smg, "smg").is_dir():
        parser.error(f"smg is not in {options.smg}: run `make bench`")
    parts = {
        "speed": lambda: speed.run(options.workloads, options.rounds, options.smg),
        "long-streams": lambda: long_streams.run(options.rounds),
        "memory": lambda: memory.run(options.requests),
        "large-bodies": large_bodies.run,
        "scale": scale.run,
    }
    for name, part in parts.items():
        if options.only in (None, name):
            uvloop.run(asyncio.wait_for(part(), PART_TIMEOUT_S))


if __name__ == "__main__":
    main()
