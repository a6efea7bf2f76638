"""The router's CPU time for a streamed chat request, and its TTFT, beside vllm-router and smg.

The stubs give a first token at once and pace the rest, and requests start at fixed times. So the
load is the same for every router, and leaves the machine some room.
"""

import asyncio
import os
import random
import statistics
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.report import row, table
from benchmarks.router import client, routers, stubs

PAIRS = 2


class Workload(NamedTuple):
    prompt_tokens: int
    tokens: int
    token_interval_s: float
    streams: int  # They start evenly over `ramp_s`, and then each has `turns` requests in a row.
    ramp_s: float
    turns: int

    def __str__(self):
        return f"{self.prompt_tokens:,} in, {self.tokens:,} out"


WORKLOADS = {
    "chat": Workload(500, 100, 0.01, streams=96, ramp_s=1, turns=4),
    "long-prompt": Workload(100_000, 400, 0.005, streams=48, ramp_s=2, turns=2),
    "long-answer": Workload(500, 4000, 0.002, streams=16, ramp_s=0.2, turns=1),
}


@dataclass
class Result:
    cpu_ms: list[float] = field(default_factory=list)  # For a request, in each round.
    first_token_ms: list[float] = field(default_factory=list)


async def run(names, rounds, smg_folder):
    secret = os.urandom(16).hex()
    with (
        stubs.running(PAIRS, stubs.Behaviour(secret=secret)) as fleet,
        routers.kvferry(fleet, secret=secret) as ours,
        routers.vllm_router(fleet) as theirs,
        routers.smg(fleet, smg_folder) as smg,
    ):
        targets = {"kvferry": ours, "vllm-router": theirs, "smg": smg}
        columns = ("CPU per request", "Range of the rounds", "Over vllm-router's")
        table("Tokens", "Router", *columns, "Median TTFT", "p99 TTFT")
        for workload in map(WORKLOADS.get, names):
            _report(workload, await _compare(targets, fleet, workload, rounds))
        assert fleet.total("decode", "handoffs") == fleet.total("decode", "requests")
        assert fleet.total("decode", "handoffs") == fleet.total("prefill", "requests")


async def _compare(targets, fleet, workload, rounds):
    fleet.pace(workload.token_interval_s)
    names, results = list(targets), {name: Result() for name in targets}
    for router in targets.values():
        await measure(router, workload._replace(tokens=20, ramp_s=0.3, turns=1), Result())
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            await measure(targets[name], workload, results[name])
    return results


async def measure(router, workload, result):
    """All of the router's CPU time counts, also what it spends on watching the engines.

    With several turns, only the time counts in which all streams run.
    """

    def sample():
        return router.cpu_s(), sum(connection.events for connection in connections)

    async def keep_streaming(connection, phase, prompts):
        await asyncio.sleep(began_s + phase * workload.ramp_s - time.monotonic())
        for prompt in prompts:
            result.first_token_ms.append(1e3 * await connection.chat(prompt, workload.tokens))

    prompts = [
        [client.conversation(random, workload.prompt_tokens) for _ in range(workload.turns)]
        for _ in range(workload.streams)
    ]
    async with client.connected([router.url], workload.streams) as connections:
        await asyncio.sleep(0.05)  # It accepts them.
        began_s, before = time.monotonic(), sample()
        streams = [
            asyncio.create_task(keep_streaming(connection, at / workload.streams, prompts[at]))
            for at, connection in enumerate(connections)
        ]
        if workload.turns > 1:
            await asyncio.sleep(workload.ramp_s)
            before = sample()
        await asyncio.gather(*(streams[:1] if workload.turns > 1 else streams))
        after = sample()
        await asyncio.gather(*streams)
    requests = (after[1] - before[1]) / (workload.tokens + 2)  # With the role, and the end.
    result.cpu_ms.append(1e3 * (after[0] - before[0]) / requests)


def _report(workload, results):
    theirs_ms = statistics.median(results["vllm-router"].cpu_ms)
    for name, result in results.items():
        cpu_ms = statistics.median(result.cpu_ms)
        marks_ms = statistics.quantiles(result.first_token_ms, n=100, method="inclusive")
        row(
            str(workload),
            name,
            f"{cpu_ms:.2f} ms",
            f"{min(result.cpu_ms):.2f} to {max(result.cpu_ms):.2f} ms",
            f"{cpu_ms / theirs_ms:.2f}x",
            f"{marks_ms[49]:.2f} ms",
            f"{marks_ms[98]:.2f} ms",
        )
