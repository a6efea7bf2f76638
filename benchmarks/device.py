"""The staged path for device caches, beside the direct path for host caches, between two processes.

It needs only torch and kvferry. With `--device cpu`, it shows what the staging itself costs.
"""

import argparse
from functools import partial

import torch

from benchmarks.report import row, table
from benchmarks.transfer import TRANSPORTS, Pair, show
from benchmarks.workloads import LARGE, SMALL, TINY


def compare(device, rounds):
    table("Workload", "Transport", "Direct", f"Staged on {device}", "Share")
    for workload in (SMALL, LARGE, TINY):
        with Pair(workload, huge_pages=True, device=device) as pair:
            for transport in TRANSPORTS:
                paths = {p: partial(pair.ours, transport, path=p) for p in ("direct", "staged")}
                direct_s, staged_s = pair.race(paths, rounds).values()
                shown = show(workload, direct_s), show(workload, staged_s)
                row(workload.name, transport, *shown, f"{direct_s / staged_s:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="a torch device type; by default the accelerator")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if options.device or torch.accelerator.is_available():
        compare(options.device or torch.accelerator.current_accelerator().type, options.rounds)
    else:
        print("Skipped: torch finds no accelerator. `--device cpu` runs the same path on the CPU.")
