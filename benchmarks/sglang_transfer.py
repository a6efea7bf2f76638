"""A handoff's time between real SGLang engines, beside SGLang's own backends.

The clock runs from prefill's call to send a finished prompt until decode accepts the request.
Contenders take turns in a shuffled order on fresh prompts, and their answers must be equal.
Mooncake listens on every address, so this starts itself again in a network of its own.
"""

import argparse
import contextlib
import json
import os
import random
import socket
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
from safetensors.numpy import save_file

from benchmarks.report import row, table
from benchmarks.sglang_zygote import CORE, STAMPS, TUNED
from tests.engines.sglang.pair import Pair, body
from tests.support.isolation import isolated
from tests.support.sglang import PYTHON, SGLangEngines, SGLangZygote

# Little to compute, and as much cache for a token as Llama 3 8B has.
LAYERS, HEADS, HEAD_SIZE, HIDDEN, VOCAB = 16, 8, 128, 64, 1024
TOKEN_BYTES = LAYERS * 2 * HEADS * HEAD_SIZE * 4
LENGTHS = (64, 512)
WARM_UP_ROUNDS = 2
ROLES = "prefill", "decode"
PEERS = {"mooncake": "mooncake_tcp", "nixl": "nixl"}  # SGLang's backend for each library
OURS = ("mooncake", "nixl", "tcp", "shm")
# Both libraries go over TCP. By default, Mooncake fails a transfer of more than 1,024 pieces.
LIBRARY_ENV = {"MC_FORCE_TCP": "1", "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": str(1 << 16)}
LIBRARY_ENV |= {"UCX_TLS": "tcp", "UCX_TCP_TX_SEG_SIZE": "128k", "UCX_TCP_RX_SEG_SIZE": "256k"}


class StampingZygote(SGLangZygote):
    command = (str(PYTHON), "-m", "benchmarks.sglang_zygote")


def write_model(folder):
    rng, width = np.random.default_rng(0), HEADS * HEAD_SIZE
    shapes = {f"self_attn.{name}_proj": (width, HIDDEN) for name in "qkv"}
    shapes |= {f"mlp.{name}_proj": (HIDDEN, HIDDEN) for name in ("gate", "up", "down")}
    shapes |= {"self_attn.o_proj": (HIDDEN, width)}
    shapes |= {f"{name}_layernorm": (HIDDEN,) for name in ("input", "post_attention")}
    shapes = {
        f"model.layers.{at}.{k}": shape for at in range(LAYERS) for k, shape in shapes.items()
    }
    shapes |= {"model.embed_tokens": (VOCAB, HIDDEN), "lm_head": (VOCAB, HIDDEN)}
    weights = {
        f"{name}.weight": rng.normal(len(shape) == 1, 2 / shape[-1] ** 0.5, shape).astype("f4")
        for name, shape in (shapes | {"model.norm": (HIDDEN,)}).items()
    }
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": VOCAB}
    config |= {"hidden_size": HIDDEN, "intermediate_size": HIDDEN, "num_hidden_layers": LAYERS}
    config |= {"num_attention_heads": HEADS, "head_dim": HEAD_SIZE}
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def start_pairs(engines, model, stamps, page_size, cores):
    def start(role, backend, is_tuned=False, transport="auto"):
        flags = "--page-size", page_size, "--disaggregation-transfer-backend", backend
        flags += "--skip-tokenizer-init", "--disable-radix-cache", "--max-total-tokens", 2048
        env = {STAMPS: str(stamps), CORE: cores.get(role, ""), TUNED: "yes" * is_tuned}
        settings = {"transport": transport, "trusted_network": True}
        return engines.start(model, role, *flags, settings=settings, env=LIBRARY_ENV | env)

    def add(name, prefill, decode):
        pairs[name] = Pair(None, prefill, decode)
        set_running(pairs[name], False)

    pairs = {}
    for library, backend in PEERS.items():
        for is_tuned in (False, True):
            add((library, is_tuned), *(start(role, backend, is_tuned) for role in ROLES))
    for name in OURS:
        add(name, *(start(role, "kvferry", transport=name) for role in ROLES))
    return pairs


def set_running(pair, is_running):
    """Engines are frozen between their turns, because some of NIXL's threads never sleep."""
    for engine in (pair.prefill, pair.decode):
        for process in psutil.Process(engine.pid).children(recursive=True):
            (process.resume if is_running else process.suspend)()


def measure(pairs, stamps, length, rounds):
    """The median seconds of each contender."""
    rng, times = random.Random(length), {name: [] for name in pairs}
    for _ in range(WARM_UP_ROUNDS + rounds):
        request, answers = body(rng.choices(range(3, VOCAB), k=length), 4), set()
        for name in rng.sample(list(pairs), len(pairs)):
            stamps.write_text("")
            set_running(pairs[name], True)
            answers.add(tuple(pairs[name].ask(request, rng.getrandbits(62) + 1)["output_ids"]))
            set_running(pairs[name], False)
            began, ended = (float(line.split()[1]) for line in stamps.read_text().splitlines())
            times[name].append(ended - began)
        assert len(answers) == 1, f"the answers differ: {answers}"
    return {name: statistics.median(all[WARM_UP_ROUNDS:]) for name, all in times.items()}


def main(options, folder):
    model, stamps = write_model(folder / "model"), folder / "stamps"
    first, *_, last = map(str, sorted(os.sched_getaffinity(0)))
    cores = {} if options.unpinned else {"prefill": first, "decode": last}
    cases = {}
    with contextlib.closing(StampingZygote(folder)) as zygote:
        for page_size in options.page_sizes:
            with contextlib.closing(SGLangEngines(zygote, folder)) as engines:
                pairs = start_pairs(engines, model, stamps, page_size, cores)
                for length in LENGTHS:
                    case = f"{length * TOKEN_BYTES >> 20} MiB, page size {page_size}"
                    cases[case] = measure(pairs, stamps, length, options.rounds)
    print_table(cases)


def print_table(cases):
    table("Backend", *cases)
    for library, backend in PEERS.items():
        for is_tuned in (False, True):
            cells = (f"{times[library, is_tuned] * 1e3:.1f} ms" for times in cases.values())
            row(f"SGLang's `{backend}`" + ", tuned" * is_tuned, *cells)
    for name in OURS:
        rivals = [(one, tuned) for one in ([name] if name in PEERS else PEERS) for tuned in (0, 1)]
        cells = (
            f"{times[name] * 1e3:.1f} ms, {min(map(times.get, rivals)) / times[name]:.1f}x"
            for times in cases.values()
        )
        row(f"kvferry over `{name}`", *cells)


def leave_the_network():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        os.execvp("unshare", isolated(sys.executable, "-m", __spec__.name, *sys.argv[1:]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--page-sizes", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--unpinned", action="store_true", help="do not give each role a core")
    arguments = parser.parse_args()
    leave_the_network()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments, Path(scratch))
