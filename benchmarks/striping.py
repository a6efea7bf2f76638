"""One pull over `tcp` through a loopback proxy that caps each connection, as a long link does."""

import contextlib
import socket
import statistics
import threading
import time

import numpy as np
from msgspec.structs import replace

from benchmarks.processes import SECRET
from benchmarks.report import row, table
from benchmarks.transfer import Pair
from benchmarks.workloads import LARGE, SMALL
from kvferry.transfer.secret import load_secret

CAP_BYTES_PER_S = 100e6
PULLS = 11
_CHUNK_BYTES = 256 << 10
_CATCH_UP_S = 0.002  # So that waking late from a sleep does not lower the rate.


class CappingProxy:
    """Forwards to one sender, whose address it learns from a ticket."""

    def __init__(self):
        self.connections = 0
        self._signer, self._sender = load_secret(SECRET).signer, None
        self._server = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def redirect(self, ticket):
        parsed = self._signer.verify(ticket)
        (self._sender,) = parsed.senders
        proxied = replace(self._sender, port=self._server.getsockname()[1])
        return self._signer.sign(replace(parsed, senders=(proxied,)))

    def _accept(self):
        while True:
            near = self._server.accept()[0]
            far = socket.create_connection((self._sender.host, self._sender.port))
            self.connections += 1
            for ends in ((near, far), (far, near)):
                threading.Thread(target=_forward, args=ends, daemon=True).start()


def _forward(source, target):
    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    buffer, free_at_s = memoryview(bytearray(_CHUNK_BYTES)), 0.0
    with contextlib.suppress(OSError):
        while size_bytes := source.recv_into(buffer):
            now_s = time.monotonic()
            free_at_s = max(free_at_s, now_s - _CATCH_UP_S) + size_bytes / CAP_BYTES_PER_S
            time.sleep(max(free_at_s - now_s, 0))
            target.sendall(buffer[:size_bytes])
        target.shutdown(socket.SHUT_WR)


def pull_through(proxy, pair, rng):
    """The pull's speed, as a multiple of the cap."""
    sources, targets = pair.workload.pick(rng), pair.workload.pick(rng)
    pair.receiver.call("poison", targets)
    ticket, offer_s = pair.sender.call("offer", "direct", sources)
    pull_s = pair.receiver.call("pull", "direct", "tcp", proxy.redirect(ticket), targets)
    pair.receiver.call("check", sources, targets)
    return pair.workload.size_bytes / (offer_s + pull_s) / CAP_BYTES_PER_S


if __name__ == "__main__":
    table("Workload", "First pull", "Median", "Slowest", "Last pull", "Connections opened")
    for workload in (SMALL, LARGE):
        with Pair(workload, huge_pages=True) as pair:
            proxy, rng = CappingProxy(), np.random.default_rng(0)
            speeds = [pull_through(proxy, pair, rng) for _ in range(PULLS)]
        shown = speeds[0], statistics.median(speeds), min(speeds), speeds[-1]
        row(workload.name, *(f"{speed:.1f}x" for speed in shown), str(proxy.connections))
