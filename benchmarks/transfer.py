"""kvferry's data path beside NIXL's, between two processes: speed, a busy GIL, idle cost, memory.

Contenders take turns in a shuffled order, on fresh random blocks, and each result is checked.
Our time includes the offer and the checksums. NIXL's is that of its best setting for each row.
"""

import argparse
import contextlib
import statistics
import time
from functools import partial

import numpy as np

from benchmarks import nixl_peer
from benchmarks.processes import ReceiverProcess, SenderProcess
from benchmarks.remote import Remote
from benchmarks.report import row, table
from benchmarks.workloads import HUGE, LARGE, SMALL, TINY

TRANSPORTS = ("shm", "tcp")
WARM_UP_ROUNDS = 2
IDLE_S = 3


class Pair(contextlib.ExitStack):
    """A sender process and a receiver process for one workload."""

    def __init__(self, workload, huge_pages, device=None):
        super().__init__()
        self.workload = workload
        self.sender = self.enter_context(Remote(SenderProcess, workload, huge_pages, device))
        self.receiver = self.enter_context(Remote(ReceiverProcess, workload, huge_pages, device))

    def ours(self, transport, sources, targets, path="direct"):
        ticket, offer_s = self.sender.call("offer", path, sources)
        pull_s = self.receiver.call("pull", path, transport, ticket, targets)
        self.sender.call("wait_released")
        return offer_s + pull_s

    def ours_while_busy(self, transport, spin, sources, targets):
        self.sender.call("start_busy", spin)
        seconds = self.ours(transport, sources, targets)
        self.sender.call("stop_busy")
        return seconds

    def add_nixl(self, name, setting):
        self.receiver.call("add_agent", name, setting)
        self.receiver.call("connect", name, self.sender.call("add_agent", name, setting))
        return partial(self._nixl, name)

    def _nixl(self, name, sources, targets):
        self.sender.begin("serve", name)
        time.sleep(0.001)  # so that NIXL's time starts with its sender already polling
        seconds = self.receiver.call("read", name, sources, targets)
        self.sender.result()
        return seconds

    def memcpy(self, sources, _targets):
        share = sources[0] / self.workload.pool_blocks
        return self.receiver.call("memcpy", self.workload.size_bytes, share)

    def measure(self, contenders, rounds):
        """The median seconds of each contender."""
        rng, times = np.random.default_rng(0), {name: [] for name in contenders}
        names = list(contenders)
        for _ in range(WARM_UP_ROUNDS + rounds):
            for index in rng.permutation(len(names)):
                sources, targets = self.workload.pick(rng), self.workload.pick(rng)
                self.receiver.call("poison", targets)
                times[names[index]].append(contenders[names[index]](sources, targets))
                if contenders[names[index]] != self.memcpy:
                    self.receiver.call("check", sources, targets)
        return {name: statistics.median(all[WARM_UP_ROUNDS:]) for name, all in times.items()}


def speed(rounds):
    table(
        "Workload", "Pages", "Transport", "kvferry", "NIXL", "NIXL's setting", "Speed-up", "memcpy"
    )
    for workload in (SMALL, LARGE, TINY):
        for huge_pages in (False, True):
            with Pair(workload, huge_pages) as pair:
                contenders = {name: partial(pair.ours, name) for name in TRANSPORTS}
                contenders["memcpy"] = pair.memcpy
                for transport, settings in nixl_peer.SETTINGS.items():
                    for name, setting in settings.items():
                        contenders[transport, name] = pair.add_nixl(f"{transport} {name}", setting)
                times = pair.measure(contenders, rounds * {TINY: 10, SMALL: 3, LARGE: 1}[workload])
            for transport in TRANSPORTS:
                best_s, best = min((times[transport, s], s) for s in nixl_peer.SETTINGS[transport])
                pages = "2 MiB" if huge_pages else "4 KiB"
                shown = [format_speed(workload, seconds) for seconds in (times[transport], best_s)]
                row(
                    workload.name,
                    pages,
                    transport,
                    *shown,
                    best,
                    f"{best_s / times[transport]:.2f}x",
                    format_speed(workload, times["memcpy"]),
                )


def busy(rounds):
    table("Workload", "Transport", "Quiet", "GIL held", "GIL held and a core taken")
    for workload in (SMALL, LARGE):
        with Pair(workload, huge_pages=True) as pair:
            for transport in TRANSPORTS:
                contenders = {s: partial(pair.ours_while_busy, transport, s) for s in (False, True)}
                times = pair.measure({"quiet": partial(pair.ours, transport), **contenders}, rounds)
                shares = [f"{times['quiet'] / times[spin]:.0%}" for spin in contenders]
                row(workload.name, transport, format_speed(workload, times["quiet"]), *shares)


def footprint(_rounds):
    table("Workload", "Process", "Peak memory beyond the cache", "CPU when idle")
    for workload in (LARGE, HUGE):
        with Pair(workload, huge_pages=True) as pair:
            pair.measure({name: partial(pair.ours, name) for name in TRANSPORTS}, 1)
            ends = {"sender": pair.sender, "receiver": pair.receiver}
            before_s = {name: end.call("cpu_s") for name, end in ends.items()}
            time.sleep(IDLE_S)
            for name, end in ends.items():
                share = (end.call("cpu_s") - before_s[name]) / IDLE_S
                row(workload.name, name, f"{end.call('peak_mib'):.0f} MiB", f"{share:.2%}")


def format_speed(workload, seconds):
    if workload is TINY:
        return f"{seconds * 1e3:.2f} ms"
    return f"{workload.size_bytes / seconds / 1e9:.2f} GB/s"


PARTS = {"speed": speed, "busy": busy, "footprint": footprint}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    for part in [options.only] if options.only else PARTS:
        PARTS[part](options.rounds)
