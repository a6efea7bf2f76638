"""Throughput and CPU time of the router in one process, and with several workers.

The stubs and the clients need cores too. So where the machine has few, more workers cannot raise
the throughput, and only the CPU time of the busiest process shows what they would do on more.
"""

import argparse
import asyncio
import random
import statistics
import time
from contextlib import ExitStack
from typing import NamedTuple

import psutil
import uvloop

from benchmarks.report import row, table
from benchmarks.router import client, routers, stubs

PAIRS = 2
PROMPT_CHARS = 2048
RAMP_S = 1.0


class Workload(NamedTuple):
    """Each connection sends its next request as soon as it has an answer."""

    name: str
    connections: int
    tokens: int
    token_interval_s: float


class Round(NamedTuple):
    requests_per_s: float
    main_us: float  # CPU time for one request.
    busiest_us: float
    total_us: float
    load_cores: float  # Of the stubs and the clients.
    first_token_ms: float


WORKLOADS = {
    "paced": Workload("128 streams, ITL 10 ms", 128, 100, 0.01),
    "flood": Workload("512 streams, ITL 2 ms", 512, 100, 0.002),
    "short": Workload("64 clients, 4 tokens at once", 64, 4, 0),
}


async def run(names, counts, rounds, window_s):
    columns = ("Requests/s", "Tokens/s", "CPU per token", "CPU per request", "Of that, main")
    table("Load", "Workers", *columns, "Busiest process", "Median TTFT", "Load generator's cores")
    for workload in map(WORKLOADS.get, names):
        with ExitStack() as stack:
            behaviour = stubs.Behaviour(workload.token_interval_s)
            fleet = stack.enter_context(stubs.running(PAIRS, behaviour))
            targets = {
                count: stack.enter_context(routers.kvferry(fleet, ["--workers", str(count)]))
                for count in counts
            }
            results = {count: [] for count in counts}
            for index in range(rounds):
                for count in counts[:: -1 if index % 2 else 1]:
                    results[count].append(await _round(targets[count], fleet, workload, window_s))
        for count in counts:
            medians = map(statistics.median, zip(*results[count], strict=True))
            _report(workload, count, Round(*medians))


async def _round(router, fleet, workload, window_s):
    processes = [router.process, *router.process.children()]
    ends_at_s, first_token_s = time.monotonic() + RAMP_S + window_s, []

    def sample():
        events = sum(connection.events for connection in connections)
        load_s = time.process_time() + fleet.cpu_s()
        return time.monotonic(), events, load_s, *(sum(one.cpu_times()[:2]) for one in processes)

    async def keep_streaming(connection, phase):
        await asyncio.sleep(phase * RAMP_S)
        while time.monotonic() < ends_at_s:
            prompt = [client.message("user", random, PROMPT_CHARS)]
            first_token_s.append(await connection.chat(prompt, workload.tokens))

    async with (
        client.connected([router.url], workload.connections) as connections,
        asyncio.TaskGroup() as tasks,
    ):
        for at, connection in enumerate(connections):
            tasks.create_task(keep_streaming(connection, at / len(connections)))
        await asyncio.sleep(RAMP_S)
        before = sample()
        await asyncio.sleep(window_s)
        seconds, events, load_s, *cpu_s = (b - a for a, b in zip(before, sample(), strict=True))
    requests = events / (workload.tokens + 2)  # With the role, and the end.
    cpu_us = [1e6 * one / requests for one in cpu_s]
    first_token_ms = 1e3 * statistics.median(first_token_s)
    cores = load_s / seconds
    return Round(requests / seconds, cpu_us[0], max(cpu_us), sum(cpu_us), cores, first_token_ms)


def _report(workload, count, result):
    row(
        workload.name,
        str(count),
        f"{result.requests_per_s:,.0f}",
        f"{result.requests_per_s * workload.tokens:,.0f}",
        f"{result.total_us / workload.tokens:.1f} µs",
        f"{result.total_us:,.0f} µs",
        f"{result.main_us:,.0f} µs" if count > 1 else "-",
        f"{result.busiest_us:,.0f} µs",
        f"{result.first_token_ms:.1f} ms",
        f"{result.load_cores:.2f} of {psutil.cpu_count()}",
    )


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.router.workers", description=__doc__
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2, help="measured in each round")
    options = parser.parse_args()
    uvloop.run(run(options.workloads, options.workers, options.rounds, options.seconds))


if __name__ == "__main__":
    main()
