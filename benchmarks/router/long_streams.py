"""What one more token costs the router, early and late in an answer that has an emoji in it."""

import random
import statistics

from benchmarks.report import row, table
from benchmarks.router import client, routers, stubs

MARKS = (1000, 10_000, 100_000)
WINDOW_TOKENS = 2000  # After each mark.
TOKEN_INTERVAL_S = 20e-6  # So that one stream takes only seconds.
CUT_AFTER_TOKENS = 100

PATHS = {
    "Journal": stubs.Behaviour(TOKEN_INTERVAL_S),
    "Journal, resumed": stubs.Behaviour(TOKEN_INTERVAL_S, cut_after_tokens=CUT_AFTER_TOKENS),
    "Transcript": stubs.Behaviour(TOKEN_INTERVAL_S, keeps_journals=False),
    "Transcript, resumed": stubs.Behaviour(
        TOKEN_INTERVAL_S, keeps_journals=False, cut_after_tokens=CUT_AFTER_TOKENS
    ),
}


async def run(rounds):
    table("CPU per token", *(f"At {mark:,}" for mark in MARKS), "Memory per token")
    for name, behaviour in PATHS.items():
        with stubs.running(2, behaviour) as fleet, routers.kvferry(fleet) as router:
            costs_us, grown = zip(*[await _stream(router) for _ in range(rounds)], strict=True)
        medians = (f"{statistics.median(one):.1f} µs" for one in zip(*costs_us, strict=True))
        row(name, *medians, f"{max(grown):.0f} bytes")  # Later streams reuse the first's memory.


async def _stream(router):
    due = [at for mark in MARKS for at in (mark, mark + WINDOW_TOKENS)]
    samples = []

    def sample(events):
        if len(samples) < len(due) and events >= due[len(samples)]:
            samples.append((events, router.cpu_s(), router.rss_mib()))

    async with client.connected([router.url], 1) as (connection,):
        connection.on_events = sample
        await connection.chat(client.conversation(random, 500), due[-1] + WINDOW_TOKENS)
    costs_us = [
        1e6 * (end[1] - start[1]) / (end[0] - start[0])
        for start, end in zip(samples[::2], samples[1::2], strict=True)
    ]
    return costs_us, 2**20 * (samples[-1][2] - samples[0][2]) / (samples[-1][0] - samples[0][0])
