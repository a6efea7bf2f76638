"""Shortened traces on four real engines whose caches hold a part of the working set.

A fixed number of requests is in flight, in the trace's order, so that the tokens computed depend
little on how fast the machine is.
"""

import asyncio
import contextlib
import json
import os
import random
import re
import signal
import statistics
import tempfile
import time
from collections import Counter
from functools import cache, partial
from pathlib import Path

import uvloop
from tokenizers import Tokenizer

from benchmarks.first_token import nixl_env
from benchmarks.overload.fleet import MODEL, cpu_seconds
from benchmarks.report import row, table
from benchmarks.reuse import traces
from benchmarks.reuse.lru import BlockCache
from benchmarks.router import routers
from kvferry.bench.compare.load import OpenLoopLoad, completion
from kvferry.utils.http import open_session
from tests.support.engines import Engines, Zygote
from tests.support.models import Models
from tests.support.waiting import wait_until

ENGINES = 4
CLIENTS = 4
BLOCK_TOKENS = 32
ANSWER_TOKENS = 4
MAX_PROMPT_TOKENS = 4096 - ANSWER_TOKENS
AGENT_FACTOR, MOONCAKE_FACTOR = 64, 32
TIMEOUT_S = 120

OURS, NIXL = "KVFerryConnector", "NixlConnector"
# Each one's connector and router. With no `kv_transfer_params`, a connector does nothing.
CONTENDERS = {
    "kvferry": (OURS, lambda fleet, _: routers.kvferry(fleet, secret=os.environ["KVFERRY_SECRET"])),
    "smg-nixl": (NIXL, routers.smg),
    "smg-aggregated": (OURS, routers.smg_aggregated),
}


class Fleet:
    """Four engines with one connector. They are frozen while the other four are measured."""

    def __init__(self, engines, model, connector, cache_tokens):
        flags = "--served-model-name", MODEL, "--block-size", BLOCK_TOKENS
        flags += "--num-gpu-blocks-override", cache_tokens // BLOCK_TOKENS + 1  # and a null block
        if connector == NIXL:
            flags += "--worker-extension-cls", "benchmarks.reuse.quiet_nixl.Extension"
        kv, env = {"kv_connector": connector, "kv_role": "kv_both"}, {"VLLM_SERVER_DEV_MODE": "1"}
        self._all = [
            engines.start(model, *flags, kv=kv, env=env | nixl_env()) for _ in range(ENGINES)
        ]
        urls = [engine.wait_ready(600).url for engine in self._all]
        self.prefill, self.decode = urls[: ENGINES // 2], urls[ENGINES // 2 :]
        self._signal(signal.SIGSTOP)

    @contextlib.contextmanager
    def thawed(self):
        self._signal(signal.SIGCONT)
        yield
        self._signal(signal.SIGSTOP)

    def empty_caches(self):
        def is_reset(engine):
            return engine.post("/reset_prefix_cache").json()["success"]

        for engine in self._all:
            wait_until(partial(is_reset, engine), "an empty cache", TIMEOUT_S, 0.2)

    def counters(self):
        def total(name, **labels):
            return sum(engine.metric(name, **labels) for engine in self._all)

        moved = "kvferry_pulled_bytes_total", "kvferry_fetched_bytes_total"
        return Counter(
            computed=total("vllm:prompt_tokens_by_source_total", source="local_compute"),
            moved_bytes=sum(map(total, (*moved, "vllm:nixl_bytes_transferred_sum"))),
        )

    def _signal(self, number):
        for engine in self._all:
            engine.send_signal(number)


class Prompts:
    """Text for a trace's blocks. Each word is one token, so routers and engines see the same."""

    def __init__(self, model):
        tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        words = sorted(f" {w[1:]}" for w in tokenizer.get_vocab() if re.fullmatch("Ġ[a-z]{3}", w))
        self._words = [word for word in words if len(tokenizer.encode(word).ids) == 1]

    def of(self, trace):
        block = cache(lambda name: self.text(name, trace.block_tokens))
        return [(one.conversation, "".join(map(block, one.blocks))) for one in trace.requests]

    def text(self, seed, tokens):
        return "".join(random.Random(seed).choices(self._words, k=tokens))


def computed_by_one_cache(prompts, cache_tokens=None):
    """By one engine that takes the prompts one by one. vLLM always computes the last token."""
    held, computed = BlockCache(cache_tokens // BLOCK_TOKENS) if cache_tokens else BlockCache(), 0
    for _, prompt in prompts:
        words, last = prompt.split(), None
        ends = range(BLOCK_TOKENS, len(words) + 1, BLOCK_TOKENS)
        blocks = [last := hash((last, *words[end - BLOCK_TOKENS : end])) for end in ends]
        hits = min(held.hits(blocks), (len(words) - 1) // BLOCK_TOKENS)
        computed += len(words) - hits * BLOCK_TOKENS
        held.use(blocks)
    return computed


async def replay(url, prompts):
    """The times to first token. A conversation's turn waits for the one before it."""
    slots, latest, sent = asyncio.Semaphore(CLIENTS), {}, []
    async with open_session() as session, asyncio.TaskGroup() as tasks:
        load = OpenLoopLoad(session, [url], TIMEOUT_S)
        for conversation, prompt in prompts:
            if conversation in latest:
                await latest[conversation]
            await slots.acquire()
            request = completion(MODEL, json.dumps(prompt).encode(), ANSWER_TOKENS)
            task = tasks.create_task(load.send_one(request, time.monotonic()))
            task.add_done_callback(lambda _: slots.release())
            sent.append(task)
            latest[conversation] = task
    timings = [task.result() for task in sent]
    assert not (failures := [one.failure for one in timings if one.failure]), failures[0]
    return [one.ttft_s for one in timings]


def _measure(name, fleet, smg, prompts, warm_up):
    """Through a new router, on empty caches."""
    with fleet.thawed(), CONTENDERS[name][1](fleet, smg) as router:
        uvloop.run(replay(router.url, warm_up))
        fleet.empty_caches()
        before, cpu = fleet.counters(), cpu_seconds()
        ttfts_s = uvloop.run(replay(router.url, prompts))
        run = {key: value - cpu[key] for key, value in cpu_seconds().items()}
        run |= {key: value - before[key] for key, value in fleet.counters().items()}
    assert bool(run["moved_bytes"]) != name.endswith("aggregated"), f"{name}: {run['moved_bytes']}"
    return run | {"ttfts_s": ttfts_s}


def _report(trace, prompts, cache_tokens, runs):
    floor = computed_by_one_cache(prompts)

    def computed(tokens):
        return f"{tokens:,.0f}", f"{tokens / trace.prompt_tokens:.1%}", f"{tokens / floor:.2f}x"

    print(f"\n{trace.name}: {len(prompts)} requests in {len(trace.conversations())} conversations,")
    print(f"{trace.prompt_tokens:,} prompt tokens, {trace.distinct_tokens:,} distinct.")
    times = "Median TTFT", "Mean", "p90", "KV moved", "Took", "Other work, cores"
    table(trace.name, "Tokens computed", "Of all", "Of the floor", *times)
    for name, run in runs:
        deciles_s = statistics.quantiles(run["ttfts_s"], n=10)
        marks_s = deciles_s[4], statistics.mean(run["ttfts_s"]), deciles_s[8]
        row(
            name,
            *computed(run["computed"]),
            *(f"{one * 1e3:,.0f} ms" for one in marks_s),
            f"{run['moved_bytes'] / 2**20:,.0f} MiB",
            f"{run['seconds']:.0f} s",
            f"{run['others_s'] / run['seconds']:.1f}",
        )
    bounds = {
        f"One cache as large as {engines}": computed_by_one_cache(prompts, engines * cache_tokens)
        for engines in (ENGINES // 2, ENGINES)
    }
    for name, tokens in (bounds | {"An unbounded cache": floor}).items():
        row(f"{name} (calculated)", *computed(tokens), *[""] * len(times))


def run(agents, mooncake, options):
    agents = traces.shortened(agents, AGENT_FACTOR, MAX_PROMPT_TOKENS, options.turns)
    # With working sets of one size, the same engines serve both.
    mooncake = traces.shortened(mooncake, MOONCAKE_FACTOR, MAX_PROMPT_TOKENS)
    mooncake = traces.sampled(mooncake, agents.distinct_tokens)
    cache_tokens = int(options.share * agents.distinct_tokens / ENGINES)
    cache_tokens = max(cache_tokens, MAX_PROMPT_TOKENS + ANSWER_TOKENS)
    cache_tokens -= cache_tokens % BLOCK_TOKENS
    print(f"Each engine caches {cache_tokens:,} tokens.", flush=True)
    os.environ["KVFERRY_SECRET"] = os.urandom(16).hex()
    with (
        tempfile.TemporaryDirectory() as name,
        contextlib.closing(Zygote(folder := Path(name))) as zygote,
        contextlib.closing(Engines(zygote, folder)) as engines,
    ):
        texts = Prompts(model := Models(folder).llama())
        fleet_with = cache(lambda connector: Fleet(engines, model, connector, cache_tokens))
        warm_up = [(at, texts.text(f"warm-up {at}", 256)) for at in range(2 * ENGINES)]
        for trace in agents, mooncake:
            prompts = texts.of(trace)
            runs = (
                (one, _measure(one, fleet_with(CONTENDERS[one][0]), options.smg, prompts, warm_up))
                for one in options.contenders
            )
            _report(trace, prompts, cache_tokens, runs)
