"""Serial against overlapped handoffs through the router, and spill against none, on real engines.

It also measures the CPU time of engines that only wait for a transfer.
Contenders take turns, each on a fresh prompt. Every request checks that its cache was pulled.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from benchmarks.report import row, table
from benchmarks.spill import stalled_decode
from kvferry.bench.fault_injection.proxy import TransferProxy
from kvferry.bench.ports import port_of, reserve_ports
from tests.launch.command import Command
from tests.support.engines import Engines, Zygote
from tests.support.handoffs import Proxy, connector, prefill_params
from tests.support.models import REAL_MODEL, Models, random_prompt
from tests.support.waiting import wait_until

MODES = {"serial": ("--no-overlap",), "overlap": ("--overlap-tokens", "0")}
PREFILL_S = "vllm:e2e_request_latency_seconds_sum"
PULLED = "kvferry_pulled_tokens_total"
SEEDS = itertools.count()
WATCH_S = 3.0


@dataclass(frozen=True)
class Timing:
    ttft_s: float
    prefill_s: float  # As its engine timed it.
    decode_cpu_s: float

    @property
    def after_prefill_s(self):
        return self.ttft_s - self.prefill_s


class Pair:
    """Two engines, and a router for each mode."""

    def __init__(self, stack, engines, model, folder, **prefill_settings):
        self.prefill, self.decode = (
            engines.start(model, kv=connector(host="127.0.0.1", transport="tcp", **settings))
            for settings in (prefill_settings, {})
        )
        for engine in (self.prefill, self.decode):
            stack.callback(engine.kill)
        urls = ["--prefill", self.prefill.url, "--decode", self.decode.url, "--port", "0"]
        self.prefill.wait_ready(600), self.decode.wait_ready(600)
        self._client = stack.enter_context(httpx.Client(timeout=600, trust_env=False))
        self._urls = {}
        for mode, flags in MODES.items():
            place = Path(tempfile.mkdtemp(dir=folder))
            router = stack.enter_context(Command(["router", *urls, *flags], place))
            self._urls[mode] = router.wait_for(r"serving at (\S+)/v1")[1]
            router.wait_for(r"(?s)is ready.*is ready")
        wait_until(lambda: self._ask("overlap", 2) and self._overlaps("overlap"), "an overlap")

    def time(self, mode, tokens):
        overlaps, pulled = self._overlaps(mode), self.decode.metric(PULLED)
        prefill_s = self.prefill.metric(PREFILL_S)
        cpu_s = cpu_seconds(self.decode)
        ttft_s = self._ask(mode, tokens)
        cpu_s = cpu_seconds(self.decode) - cpu_s
        self.decode.wait_metric(PULLED, pulled + tokens - 1)
        self.prefill.wait_metric("vllm:kv_cache_usage_perc", 0)
        assert self._overlaps(mode) == overlaps + (mode == "overlap")
        return Timing(ttft_s, self.prefill.metric(PREFILL_S) - prefill_s, cpu_s)

    def _ask(self, mode, tokens):
        body = {"prompt": random_prompt(tokens, next(SEEDS)), "max_tokens": 1, "stream": True}
        began_s = time.perf_counter()
        with self._client.stream("POST", f"{self._urls[mode]}/v1/completions", json=body) as reply:
            lines = reply.iter_lines()
            first = next(lines)
            seconds = time.perf_counter() - began_s
            list(lines)
        assert json.loads(first.removeprefix("data:"))["choices"]
        return seconds

    def _overlaps(self, mode):
        return self._client.get(f"{self._urls[mode]}/status").json()["overlaps"]


def cpu_seconds(engine):
    processes = [root := psutil.Process(engine.pid), *root.children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def cpu_shares(*engines):
    """Of one core, over a few seconds."""
    before = list(map(cpu_seconds, engines))
    time.sleep(WATCH_S)
    return [(cpu_seconds(one) - was) / WATCH_S for one, was in zip(engines, before, strict=True)]


@contextlib.contextmanager
def proxy_thread(proxy, listener, sender_port):
    loop, stop = asyncio.new_event_loop(), asyncio.Event()

    async def serve():
        async with proxy.serving(listener, sender_port):
            await stop.wait()

    thread = threading.Thread(target=loop.run_until_complete, args=(serve(),))
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
        loop.close()


def in_turns(contenders, rounds):
    for index in range(rounds):
        yield from list(contenders)[:: 1 if index % 2 else -1]


def median(timings, name):
    return statistics.median(getattr(timing, name) for timing in timings)


def ms(seconds):
    return f"{seconds * 1e3:,.0f} ms"


def slow_link(stack, engines, model, folder, options):
    proxy = TransferProxy()
    [sender], [listener] = reserve_ports(1, stack), reserve_ports(1, stack)
    stack.enter_context(proxy_thread(proxy, listener, port_of(sender)))
    ports = {"port": port_of(sender), "advertised_port": port_of(listener)}
    pair = Pair(stack, engines, model, folder, **ports)
    pair.time("serial", 128)
    before = proxy.relayed_bytes
    prefill_s = pair.time("serial", options.tokens).prefill_s
    size_bytes = proxy.relayed_bytes - before
    rate = size_bytes / (prefill_s / 2)

    timings = {(mode, link): [] for link in ("slow", "unthrottled") for mode in MODES}
    for mode, link in in_turns(timings, options.rounds or 5):
        proxy.bytes_per_s = rate if link == "slow" else None
        timings[mode, link].append(pair.time(mode, options.tokens))
    print(f"\n{size_bytes / 1e6:.0f} MB at {rate / 1e6:.1f} MB/s take {ms(size_bytes / rate)}.")
    show_hidden(timings)


def show_hidden(timings):
    figures = "ttft_s", "prefill_s", "after_prefill_s", "decode_cpu_s"
    table("Handoff", "Link", "TTFT", "Prefill", "After prefill", "Decode's CPU time", "Range")
    for names, runs in timings.items():
        seconds = [run.ttft_s for run in runs]
        spread = f"{ms(min(seconds))} to {ms(max(seconds))}"
        row(*names, *(ms(median(runs, figure)) for figure in figures), spread)
    serial_s, overlap_s, free_serial_s, free_overlap_s = (
        median(runs, "ttft_s") for runs in timings.values()
    )
    transfer_s = serial_s - free_serial_s
    print(f"\nOverlap saves {(serial_s - overlap_s) / transfer_s:.0%} of what the slow link adds.")
    hidden = 1 - (overlap_s - free_overlap_s) / transfer_s
    print(f"Against overlap on an unthrottled link, {hidden:.0%} of it is hidden.")


def free_link(stack, engines, model, folder, options):
    pair = Pair(stack, engines, model, folder)
    table("Tokens", "TTFT: serial", "Overlap", "After prefill: serial", "Overlap")
    for tokens in options.lengths:
        timings = {mode: [] for mode in MODES}
        for mode in in_turns(MODES, options.rounds or 9):
            timings[mode].append(pair.time(mode, tokens))
        figures = itertools.product(("ttft_s", "after_prefill_s"), timings.values())
        row(f"{tokens:,}", *(ms(median(runs, figure)) for figure, runs in figures))


def waiting(stack, engines, model, _folder, options):
    """The engines' CPU time while a proxy holds up a pull, beside that with no request."""
    prefill, decode = (engines.start(model, kv=connector(transport="tcp")) for _ in range(2))
    stack.enter_context(prefill), stack.enter_context(decode)
    pool, idle, stalled = stack.enter_context(ThreadPoolExecutor(1)), [], []
    for _ in range(options.rounds or 3):
        time.sleep(1.5)  # vLLM's workers spin for a second after an engine's last step.
        idle.append(cpu_shares(prefill, decode))
        prompt, pulled = random_prompt(128, next(SEEDS)), decode.metric(PULLED)
        offer = prefill.complete(prompt, max_tokens=1, kv_transfer_params=prefill_params())
        with Proxy(offer["kv_transfer_params"]) as proxy:
            answer = pool.submit(decode.complete, prompt, kv_transfer_params=proxy.params)
            assert proxy.reached.wait(20)
            stalled.append(cpu_shares(prefill, decode))
            proxy.resume.set()
            answer.result()
        decode.wait_metric(PULLED, pulled + 127)
    table("Share of a core", "Prefill engine", "Decode engine")
    for name, runs in {"No request": idle, "During a stalled pull": stalled}.items():
        row(name, *(f"{statistics.median(one):.1%}" for one in zip(*runs, strict=True)))


PARTS = {
    "slow-link": slow_link,
    "free-link": free_link,
    "waiting": waiting,
    "spill": stalled_decode,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--model", help="default: SmolLM2 on the slow link, else a tiny one")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--tokens", type=int, default=1024, help="on the slow link")
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 512, 1024, 2048, 4000])
    options = parser.parse_args()
    os.environ["KVFERRY_SECRET"] = os.urandom(16).hex()
    with (
        tempfile.TemporaryDirectory() as name,
        contextlib.closing(Zygote(folder := Path(name))) as zygote,
        contextlib.closing(Engines(zygote, folder)) as engines,
    ):
        models = Models(folder)
        for part in options.parts:
            model = options.model or (REAL_MODEL if part == "slow-link" else models.llama())
            with contextlib.ExitStack() as stack:
                PARTS[part](stack, engines, model, folder, options)


if __name__ == "__main__":
    main()
