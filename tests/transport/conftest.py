"""These tests need torch, NIXL and Mooncake but no engine. `make test-gpu` runs them on a GPU."""

import contextlib
import importlib.util
from dataclasses import dataclass, field

import pytest

from tests.transport.fork_server import ForkServer, require


@dataclass(frozen=True)
class Way:
    transport: str
    device: str = "cpu"
    environment: dict = field(default_factory=dict)
    # Whether a read from a frozen sender outlives its pull. None: that depends on the hardware.
    lingers: bool | None = False
    packs: bool | None = None  # Whether one-sided reads go through staging buffers.

    @property
    def reads_senders_cache(self):
        """The receiver reads it without waiting for the sender's checksum."""
        return self.name in ("nixl", "mooncake") and not self.packs

    @property
    def may_abort_sender(self):
        """UCX's emulation of reads takes any failure to send a reply for fatal."""
        return self.environment.get("UCX_TLS") == "tcp"

    @property
    def lost_sockets(self):
        """For each sender that has gone. Mooncake has no call that closes them."""
        return 4 if "MC_FORCE_TCP" in self.environment else 0

    @property
    def name(self):
        return self.transport.partition(":")[0]


WAYS = {
    "tcp": Way("tcp"),
    "shm": Way("shm"),
    "ipc": Way("ipc"),
    "nixl": Way("nixl", lingers=None, packs=False),
    "nixl-packed": Way("nixl", packs=True),
    "nixl-over-tcp": Way("nixl", environment={"UCX_TLS": "tcp"}, lingers=True, packs=False),
    "mooncake": Way("mooncake", environment={"MC_FORCE_TCP": "1"}, lingers=True, packs=False),
    "mooncake-packed": Way("mooncake", environment={"MC_FORCE_TCP": "1"}, packs=True),
    "gloo": Way("collective:gloo"),
}
GPU_WAYS = {
    "ipc-cuda": Way("ipc", "cuda"),
    "nixl-cuda": Way("nixl", "cuda", lingers=None, packs=False),
    "nixl-packed-cuda": Way("nixl", "cuda", packs=True),
    "mooncake-cuda": Way("mooncake", "cuda", lingers=None, packs=False),
    "mooncake-packed-cuda": Way("mooncake", "cuda", packs=True),
    "nccl": Way("collective:nccl", "cuda"),
    "flagcx": Way("collective:flagcx", "cuda"),
}


@pytest.fixture(scope="package")
def fork_server():
    with contextlib.closing(ForkServer(UCX_LOG_LEVEL="error", MC_LOG_LEVEL="ERROR")) as fork_server:
        yield fork_server


@pytest.fixture(params=[*WAYS, *(pytest.param(name, marks=pytest.mark.gpu) for name in GPU_WAYS)])
def way(request):
    if request.param in GPU_WAYS:
        import torch

        # NCCL refuses two ranks on one device.
        needed = 2 if GPU_WAYS[request.param].name == "collective" else 1
        if torch.cuda.device_count() < needed:
            pytest.skip(f"it needs {needed} GPUs")
        if request.param == "flagcx" and not importlib.util.find_spec("flagcx"):
            pytest.skip("FlagCX is not installed")
    way = (WAYS | GPU_WAYS)[request.param]
    require(way.name)
    return way


@pytest.fixture
def spawn(fork_server):
    """Starts an object in a process that is killed when the test ends."""
    children = []

    def spawn(kind, *args, **options):
        children.append(fork_server.start(kind, *args, **options))
        return children[-1]

    yield spawn
    for child in children:
        child.kill()


@pytest.fixture
def start(spawn, way):
    """Starts an end. The first is meant to receive, and has a device to itself if there are two."""
    from tests.transport.end import End

    ends = []

    def start(**options):
        device = way.device
        if device == "cuda":
            import torch

            device = f"cuda:{min(len(ends), 1, torch.cuda.device_count() - 1)}"
        options = {"environment": way.environment, "packs": way.packs} | options
        ends.append(spawn(End, way.transport, device, **options))
        return ends[-1]

    return start
