"""The sender and receiver processes of a transfer benchmark. All contenders share their caches."""

import ctypes
import re
import threading
import time
from pathlib import Path

import numpy as np

from benchmarks import nixl_peer, workloads

SECRET = "benchmark"
BINDING = b"b" * 32


class CacheProcess:
    """The KV cache of one benchmark process, and its CPU and memory counters."""

    def __init__(self, workload, huge_pages, device):
        """With a `device`, there is a staged path too. On the CPU it uses the very same cache."""
        self.pool = workloads.allocate(workload, huge_pages)
        self.paths = {"direct": {"layers": workloads.as_layers(self.pool)}}
        if device is not None:
            import torch

            torch.set_num_threads(1)
            self.tensor = torch.from_numpy(self.pool.view("int64")).to(device)
            self.paths["staged"] = {"layers": workloads.as_layers(self.tensor), "device": device}
        self.agents = {}
        self._staged = False  # which path the last pull took
        self._before_kib = memory_kib("VmRSS")  # kvferry is imported later, so it counts

    def add_agent(self, name, setting):
        self.agents[name] = nixl_peer.Agent(f"{type(self).__name__} {name}", self.pool, setting)
        return self.agents[name].metadata()

    def connect(self, name, metadata):
        self.agents[name].connect(metadata)

    def cpu_s(self):
        return time.process_time()

    def peak_mib(self):
        return (memory_kib("VmHWM") - self._before_kib) / 1024


class SenderProcess(CacheProcess):
    """Offers blocks of its cache, through kvferry or NIXL."""

    def __init__(self, *args):
        super().__init__(*args)
        import kvferry

        self._senders = {
            path: kvferry.Sender(**options, secret=SECRET) for path, options in self.paths.items()
        }
        self._stop_busy = threading.Event()
        self._busy = None

    def offer(self, path, blocks):
        start_s = time.perf_counter()
        self._offer = self._senders[path].offer(blocks, binding=BINDING)
        ticket = self._offer.ticket
        return ticket, time.perf_counter() - start_s

    def wait_released(self):
        assert self._offer.released.result(10) == "pulled"

    def serve(self, name):
        self.agents[name].serve()

    def start_busy(self, spin):
        self._stop_busy.clear()
        self._busy = threading.Thread(target=self._hold_gil, args=(spin,))
        self._busy.start()

    def stop_busy(self):
        self._stop_busy.set()
        self._busy.join()

    def _hold_gil(self, spin):
        """Without `spin` it sleeps with the GIL held, like a busy thread on its own core."""
        usleep = ctypes.PyDLL(None).usleep
        while not self._stop_busy.is_set():
            if not spin:
                usleep(20)


class ReceiverProcess(CacheProcess):
    """Pulls blocks into its cache, through kvferry or NIXL, and checks them."""

    def __init__(self, *args):
        super().__init__(*args)
        import kvferry

        self._receivers = {
            (path, name): kvferry.Receiver(**options, secret=SECRET, transport=name)
            for path, options in self.paths.items()
            for name in ("shm", "tcp")
        }

    def pull(self, path, transport, ticket, targets):
        self._staged = path == "staged"
        start_s = time.perf_counter()
        self._receivers[path, transport].pull(ticket, targets, binding=BINDING).result()
        return time.perf_counter() - start_s

    def read(self, name, sources, targets):
        return self.agents[name].read(sources, targets)

    def memcpy(self, size_bytes, share):
        """One contiguous copy on one core, from the first half of the cache to the second."""
        half_bytes = self.pool.nbytes // 2
        source = self.pool.ctypes.data + int(share * (half_bytes - size_bytes)) // 4096 * 4096
        start_s = time.perf_counter()
        ctypes.memmove(source + half_bytes, source, size_bytes)
        return time.perf_counter() - start_s

    def poison(self, targets):
        self.pool[:, targets, 0] = self.pool[:, targets, -1] = 1
        if "staged" in self.paths:
            self.tensor[:, targets, 0] = self.tensor[:, targets, -1] = 1

    def check(self, sources, targets):
        written = self.tensor if self._staged else self.pool
        edges = [written[:, targets, word].tolist() for word in (0, -1)]
        workloads.check(self.pool.shape, np.stack(edges, axis=-1), sources)


def memory_kib(field):
    """A memory counter of this process, such as VmRSS. psutil lacks the peak, VmHWM."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
