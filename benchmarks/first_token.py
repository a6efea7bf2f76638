"""The handoff's share of TTFT on real engines, for kvferry and for NixlConnector.

It is the time from the prefill response to the decode engine's first token, for 1,024 tokens. Its
floor is a request that the decode engine has cached, plus the same bytes through a bare Sender and
Receiver. Four engines run at once and the two pairs take turns. Every round checks how many tokens
were transferred and computed, and that both pairs gave the same token.
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np

import kvferry
from benchmarks.remote import Remote
from benchmarks.report import row, table
from tests.support.engines import Engines, Zygote
from tests.support.models import REAL_MODEL, random_prompt

TOKENS = 1024
BLOCK_TOKENS = 128  # vLLM's default on a CPU
BLOCKS = TOKENS // BLOCK_TOKENS
LAYERS, BLOCK_BYTES = 30, BLOCK_TOKENS * 2 * 3 * 64 * 4  # of the model, in float32
POOL_BLOCKS = 5 * BLOCKS  # about as many as an engine has
WARM_UP_ROUNDS = 2
CONNECTORS = ("KVFerryConnector", "NixlConnector")
BY_SOURCE = "vllm:prompt_tokens_by_source_total"


class Step(NamedTuple):
    began_s: float
    ended_s: float
    tokens: float


@dataclass(frozen=True)
class Timing:
    """One request to the decode engine, and that engine's steps up to the first token."""

    sent_s: float
    steps: list[Step]
    answered_s: float

    @property
    def seconds(self):
        return self.answered_s - self.sent_s

    @property
    def phases_s(self):
        """Until the first step, until the step that computes, that step, and the rest."""
        marks = self.sent_s, self.steps[0].began_s, *self.steps[-1][:2], self.answered_s
        return np.diff(marks)


class Pair:
    def __init__(self, prefill, decode, step_log):
        self.prefill, self.decode, self._step_log = prefill, decode, step_log
        self.handoffs, self.cached = [], []

    @classmethod
    def start(cls, engines, connector, folder):
        kv = {"kv_connector": connector, "kv_role": "kv_both"}
        (step_log := folder / f"{connector}.steps").touch()
        flags = "--scheduler-cls", "benchmarks.step_log.LoggingScheduler"
        env = nixl_env() | {"STEP_LOG": str(step_log), "VLLM_SERVER_DEV_MODE": "1"}
        prefill = engines.start(REAL_MODEL, kv=kv, env=nixl_env())
        return cls(prefill, engines.start(REAL_MODEL, *flags, kv=kv, env=env), step_log)

    def hand_off(self, client, prompt):
        self.decode.post("/reset_prefix_cache").raise_for_status()
        before = self.decode.metric(BY_SOURCE, source="external_kv_transfer")
        token = self._time(client, prompt, self._offer(prompt), self.handoffs)
        self.prefill.wait_metric("vllm:kv_cache_usage_perc", 0)
        moved = self.decode.metric(BY_SOURCE, source="external_kv_transfer") - before
        assert moved >= TOKENS - 1, "the cache was not handed off"
        return token

    def ask_cached(self, client, prompt, token):
        """Of the same prompt, vLLM would compute the whole last block. Of this, only `token`."""
        unused = self._offer(prompt)  # so that both requests find the processor's caches as cold
        self._time(client, prompt + token, None, self.cached)
        with kvferry.Canceller() as canceller:
            canceller.cancel(unused["ticket"])
        self.prefill.wait_metric("vllm:kv_cache_usage_perc", 0)

    def _offer(self, prompt):
        fields = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        return self.prefill.complete(prompt, **fields)["kv_transfer_params"]

    def _time(self, client, prompt, params, timings):
        sent_s = time.monotonic()
        body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "stream": True}
        body |= {"return_token_ids": True, "kv_transfer_params": params}
        with client.stream("POST", f"{self.decode.url}/v1/completions", json=body) as response:
            lines = response.iter_lines()
            first = next(lines)
            answered_s = time.monotonic()
            list(lines)
        timings.append(Timing(sent_s, self._steps_to_first_token(sent_s), answered_s))
        return json.loads(first.removeprefix("data:"))["choices"][0]["token_ids"]

    def _steps_to_first_token(self, since_s):
        steps = (Step(*map(float, one.split())) for one in self._step_log.read_text().splitlines())
        steps = [step for step in steps if step.began_s > since_s]
        (last,) = (at for at, step in enumerate(steps) if step.tokens)
        assert steps[last].tokens == 1, f"the decode engine computed {steps[last].tokens} tokens"
        return steps[: last + 1]


class RawEnd:
    """A bare Sender or Receiver, with a cache like an engine's and the default transport."""

    def __init__(self, kind):
        layers = {
            f"{at}": np.full((POOL_BLOCKS, BLOCK_BYTES), at, np.uint8) for at in range(LAYERS)
        }
        self._end = kind(layers)

    def offer(self, blocks):
        return self._end.offer(blocks, binding=b"raw").ticket

    def pull(self, ticket, blocks):
        began_s = time.monotonic()
        pulled = self._end.pull(ticket, blocks, binding=b"raw").result()
        return time.monotonic() - began_s, pulled.size_bytes


def nixl_env():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return {
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port),
        "UCX_NET_DEVICES": "lo",
    }


@contextlib.contextmanager
def thawed(pair):
    """NIXL's progress threads spin even when idle, which would slow everything else down."""
    signal_pair(pair, signal.SIGCONT)
    try:
        yield
    finally:
        signal_pair(pair, signal.SIGSTOP)


def signal_pair(pair, number):
    for engine in (pair.prefill, pair.decode):
        engine.send_signal(number)


def measure(pairs, rounds, first_seed=0):
    """Return the seconds of each raw transfer. The pairs keep their own timings."""
    # The prefill engine keeps all but the last block, which makes room for many more rounds.
    head, raw_s, ours = random_prompt(TOKENS - BLOCK_TOKENS), [], pairs[CONNECTORS[0]]
    with (
        httpx.Client(timeout=120, trust_env=False) as client,
        Remote(RawEnd, kvferry.Sender) as sender,
        Remote(RawEnd, kvferry.Receiver) as receiver,
    ):
        for index in range(WARM_UP_ROUNDS + rounds):
            prompt, tokens = head + random_prompt(BLOCK_TOKENS, seed=first_seed + index + 1), []
            for pair in list(pairs.values())[:: 1 if index % 2 else -1]:
                with thawed(pair):
                    tokens.append(pair.hand_off(client, prompt))
                    if pair is ours:
                        pair.ask_cached(client, prompt, tokens[-1])
            assert tokens[0] == tokens[-1]
            blocks = [(index * BLOCKS + at) % POOL_BLOCKS for at in range(BLOCKS)]
            seconds, size_bytes = receiver.call("pull", sender.call("offer", blocks), blocks)
            raw_s.append(seconds)
    with thawed(ours):
        pulls = ours.decode.metric("kvferry_pulls_total", outcome="ok")
        assert ours.decode.metric("kvferry_pulled_bytes_total") == pulls * size_bytes
    return raw_s[WARM_UP_ROUNDS:]


def ms(seconds):
    return f"{seconds * 1e3:.1f} ms"


def show(pairs, raw_s):
    ours = pairs[CONNECTORS[0]]
    cached_s = statistics.median(one.seconds for one in ours.cached[WARM_UP_ROUNDS:])
    floor = cached_s, statistics.median(raw_s)
    table("Connector", "Median", "Fastest", "Slowest", "Cached", "Raw transfer", "Over their sum")
    for name, pair in pairs.items():
        seconds = [one.seconds for one in pair.handoffs[WARM_UP_ROUNDS:]]
        over = f"{statistics.median(seconds) / sum(floor) - 1:+.0%}"
        spread = (f(seconds) for f in (statistics.median, min, max))
        row(name, *map(ms, (*spread, *floor)), over)
    table("Request", "Empty steps", "To the first step", "Waiting", "Computing", "To the client")
    requests = {name: pair.handoffs for name, pair in pairs.items()}
    for name, timings in (requests | {"Cached": ours.cached}).items():
        timings = timings[WARM_UP_ROUNDS:]
        empty_steps = statistics.median_high(len(one.steps) - 1 for one in timings)
        row(name, str(empty_steps), *map(ms, np.median([one.phases_s for one in timings], axis=0)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    options = parser.parse_args()
    os.environ["KVFERRY_SECRET"] = os.urandom(16).hex()
    with (
        tempfile.TemporaryDirectory() as name,
        contextlib.closing(Zygote(folder := Path(name))) as zygote,
        contextlib.closing(Engines(zygote, folder)) as engines,
    ):
        pairs = {}
        for connector in CONNECTORS:
            pair = pairs[connector] = Pair.start(engines, connector, folder)
            pair.prefill.wait_ready(600), pair.decode.wait_ready(600)
            signal_pair(pair, signal.SIGSTOP)
        show(pairs, measure(pairs, options.rounds))


if __name__ == "__main__":
    main()
