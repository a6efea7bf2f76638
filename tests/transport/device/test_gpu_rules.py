"""What a GPU demands of each transport, held by the fake CUDA. Each check is also shown to fail."""

import contextlib
import errno
import logging
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import kvferry
from kvferry.transfer import device_memory_bytes, staged_memory
from kvferry.transport import Flow, ipc, mooncake, rdma
from kvferry.transport.accelerator import Accelerator
from kvferry.transport.collective import transport as collective
from kvferry.transport.control_channel import ControlChannel
from kvferry.transport.staging import cuda, pool
from kvferry.transport.staging.packing import Samples
from tests.support.waiting import wait_until
from tests.transfer.ends import BINDING, WAIT_S, Ends, cache, failure, wait_for_idle_connections
from tests.transport.device.fake_libraries import FakeMooncake, install_nccl

SOURCES, TARGETS = [7, 3, 9, 0, 15], [2, 0, 15, 8, 5]
SENDER, RECEIVER = 1, 2  # Their devices. The test's own thread stays on device 0.


class Gpus(Ends):
    def __init__(self, fake, monkeypatch):
        super().__init__("auto")
        self.fake, self.patch = fake, monkeypatch.setattr
        self.mooncake = FakeMooncake(fake, monkeypatch)
        install_nccl(fake, monkeypatch)
        self.load()

    def load(self, **shape):
        self.source, self.target = cache(1, **shape), cache(**shape)
        self.on_sender, self.on_receiver = (
            {name: self.fake.upload(torch.from_numpy(one), index) for name, one in layers.items()}
            for layers, index in ((self.source, SENDER), (self.target, RECEIVER))
        )
        self.target = {name: layer.numpy() for name, layer in self.on_receiver.items()}

    def pair(self, transport, **options):
        sender = self.sender(self.on_sender, transport=transport, **options)
        cuda._exported.clear()  # as if in another process
        return sender, self.receiver(self.on_receiver, transport=transport)

    def pull(self, sender, receiver, blocks=TARGETS, **options):
        ticket = sender.offer(SOURCES, binding=BINDING).ticket
        return receiver.pull(ticket, blocks, binding=BINDING, **options)

    def stuck_pull(self, sender, receiver):
        """It is cancelled once Mooncake has a read of it that does not end."""
        wait_for_idle_connections(receiver)  # Or a new one's probe would be the read that sticks.
        mooncake, before = self.mooncake, len(self.mooncake.stuck)
        mooncake.is_frozen = True
        pull = self.pull(sender, receiver)
        wait_until(lambda: len(mooncake.stuck) > before, "a read to stick")
        pull.cancel()
        wait_until(lambda: pull.done() or pull.quarantined.done(), "the pull to give up")
        mooncake.is_frozen = False
        return pull

    def carrier(self, sender, receiver):
        for layer in self.target.values():
            layer[:] = 0
        pull = self.pull(sender, receiver)
        assert pull.exception(WAIT_S) is None
        self.assert_moved(SOURCES, TARGETS)
        return pull.result().transport

    def packs(self, it_does):
        self.patch(mooncake._MooncakePeer, "prefers_packed", lambda *_: it_does)


@pytest.fixture
def gpus(fake, monkeypatch, small_chunks):
    with Gpus(fake, monkeypatch) as gpus:
        yield gpus


def every_thread_selects_its_device(gpus):
    for transport in ("ipc", "shm", "tcp", "mooncake", "collective"):
        gpus.carrier(*(pair := gpus.pair(transport)))
        pair[1].close()
    sender, _ = gpus.pair("mooncake", spill_bytes=1 << 20, spill_after_s=0.01)
    sender.offer(SOURCES, binding=BINDING).released.result(WAIT_S)
    gpus.packs(False)
    gpus.carrier(*(pair := gpus.pair("mooncake")))
    (pull := gpus.stuck_pull(*pair)).quarantined.result(WAIT_S)
    gpus.mooncake.stuck.clear()
    pull.exception(WAIT_S)
    wait_until(lambda: not _threads("kvferry-abort", "kvferry-group"), "the groups to end")
    assert gpus.fake.violations == []


def the_models_stream_is_never_ours(gpus):
    sender, _ = gpus.pair("collective")
    for _ in range(40):
        receiver = gpus.receiver(gpus.on_receiver, transport="collective")
        assert gpus.carrier(sender, receiver) == "collective"
        receiver.close()
    assert gpus.fake.violations == []


def memory_stays_within_what_was_declared(gpus, transport="collective,tcp"):
    gpus.load(layers=1, shape=(2, 1024, 768))  # blocks of 6 MiB, as a large recurrent state has
    before = gpus.fake.used_bytes.copy()
    sender, receiver = gpus.pair(transport)
    gpus.carrier(sender, receiver)
    assert gpus.fake.peak_bytes[RECEIVER] - before[RECEIVER] <= _declared(transport, False)
    gpus.patch(collective, "_CLOSING_S", 0.01)
    for _ in range(14 if "collective" in transport else 2):
        receiver = gpus.receiver(gpus.on_receiver, transport=transport)
        receiver.pull(sender.offer([0], binding=BINDING).ticket, [0], binding=BINDING).result(
            WAIT_S
        )
    assert gpus.fake.peak_bytes[SENDER] - before[SENDER] <= _declared(transport, True)


def a_cache_that_rdma_cannot_reach_costs_no_pull(gpus):
    """As when it has grown in several allocations, of which only the first is registered."""
    layer = gpus.on_sender["layer3"]
    gpus.mooncake.unreachable = range(layer[4].data_ptr(), layer.data_ptr() + layer.nbytes)
    gpus.packs(False)
    assert gpus.carrier(*gpus.pair("mooncake,tcp")) == "tcp"


def a_pull_follows_the_engines_work(gpus, transport="ipc"):
    pair, layers = gpus.pair(transport), gpus.on_sender.values()
    gpus.fake.model_streams[SENDER].queued.append(lambda: [layer.neg_() for layer in layers])
    gpus.source = {name: -layer for name, layer in gpus.source.items()}
    assert gpus.carrier(*pair) == transport


CHECKS = [
    every_thread_selects_its_device,
    the_models_stream_is_never_ours,
    a_cache_that_rdma_cannot_reach_costs_no_pull,
]


@pytest.mark.parametrize("check", CHECKS)
def test_it_holds(gpus, check):
    check(gpus)


@pytest.mark.parametrize("transport", ["auto", "ipc", "tcp", "mooncake", "collective,tcp"])
def test_memory(gpus, transport):
    memory_stays_within_what_was_declared(gpus, transport)


@pytest.mark.parametrize("transport", ["ipc", "tcp", "mooncake", "collective"])
def test_order(gpus, transport):
    a_pull_follows_the_engines_work(gpus, transport)


def _thread_forgets_its_device(name):
    def plant(gpus):
        def enter(self, enter=Accelerator.enter):
            if not threading.current_thread().name.startswith(name):
                enter(self)

        gpus.patch(Accelerator, "enter", enter)

    return plant, every_thread_selects_its_device


def _each_group_takes_a_stream(gpus):
    def borrow(self):
        return self.site.accelerator.new_stream(0), lambda: None

    gpus.patch(collective.Collective, "_borrow_stream", borrow)


def _nccl_takes_default_streams(gpus):
    def create(self, *args, create=dist.ProcessGroupNCCL.__init__):
        args[-1].is_high_priority_stream = False
        create(self, *args)

    gpus.patch(dist.ProcessGroupNCCL, "__init__", create)


def _only_scratch_is_probed(gpus):
    def sample(self, site, sample=Samples.__init__):
        sample(self, site)
        self.regions = [self.noise]

    gpus.patch(Samples, "__init__", sample)


DEFECTS = {
    **{
        f"no device in {name}": _thread_forgets_its_device(f"kvferry-{name}")
        for name in ("serve", "pull", "checksums", "orphans", "spill", "group", "abort")
    },
    "a stream for each group": (_each_group_takes_a_stream, the_models_stream_is_never_ours),
    "NCCL in the model's pool": (_nccl_takes_default_streams, the_models_stream_is_never_ours),
    "no limit on groups": (_each_group_takes_a_stream, memory_stays_within_what_was_declared),
    "stages grow with the blocks": (
        lambda gpus: gpus.patch(staged_memory, "_ALL_BYTES", 1 << 40),
        lambda gpus: memory_stays_within_what_was_declared(gpus, "tcp"),
    ),
    "a probe of scratch": (_only_scratch_is_probed, a_cache_that_rdma_cannot_reach_costs_no_pull),
    "no wait for the engine": (
        lambda gpus: gpus.patch(staged_memory, "_wait_for", lambda _: None),
        a_pull_follows_the_engines_work,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("defect", DEFECTS)
def test_a_planted_defect_is_found(gpus, defect):
    plant, check = DEFECTS[defect]
    plant(gpus)
    with pytest.raises(AssertionError):
        check(gpus)
    if defect.startswith("no device"):
        assert {one.partition(":")[0].removesuffix("_0") for one in gpus.fake.violations} == {
            f"kvferry-{defect.split()[-1]}"
        }


def test_auto_goes_from_gpu_to_gpu_and_unmaps_the_sender_afterwards(gpus):
    sender, receiver = gpus.pair("auto")
    assert [gpus.carrier(sender, receiver) for _ in range(3)] == ["ipc"] * 3
    assert list(gpus.fake.driver.mappings.values()) == [1]
    receiver.close()
    assert list(gpus.fake.driver.mappings.values()) == [0]
    assert gpus.carrier(sender, gpus.receiver(gpus.on_receiver, transport="tcp")) == "tcp"
    assert gpus.pull(sender, gpus.receiver(cache())).result(WAIT_S).transport == "shm"
    assert gpus.fake.violations == []


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ("lacks_peer_access", "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED"),
        ("maps_other_memory", "samples of the sender's cache arrived with other bytes"),
    ],
)
def test_gpus_that_ipc_cannot_join_fall_back_and_say_so(gpus, caplog, flaw, words):
    setattr(gpus.fake.driver, flaw, True)
    assert gpus.carrier(*gpus.pair("auto")) == "shm"
    (warning,) = [one.message for one in caplog.records if one.levelno >= logging.WARNING]
    assert "ipc is not used" in warning and words in warning
    assert words in failure(gpus.pull(*gpus.pair("ipc")), "transport")
    assert not any(gpus.fake.driver.mappings.values())


def test_a_sender_on_another_host_is_not_mapped(gpus, tmp_path):
    sender, _ = gpus.pair("auto")
    (boot_id := tmp_path / "boot_id").write_text("another host\n")
    gpus.patch(ipc, "BOOT_ID", boot_id)
    assert gpus.carrier(sender, gpus.receiver(gpus.on_receiver, transport="ipc,tcp")) == "tcp"
    assert not gpus.fake.driver.mappings


def test_without_nvidias_driver_auto_does_without_ipc(gpus, caplog):
    gpus.patch(cuda, "driver", lambda: None)
    assert gpus.carrier(*gpus.pair("auto")) == "shm"
    assert "transport ipc cannot be used: it needs NVIDIA's driver" in caplog.text
    assert gpus.carrier(*gpus.pair("mooncake")) == "mooncake"


@pytest.mark.parametrize("ending", ["quiet", "a minute"])
def test_a_stuck_read_keeps_staging_buffers_and_no_block(gpus, ending):
    def reads_in_place(sender):
        del gpus.mooncake.sizes[:]
        assert gpus.carrier(sender, receiver) == "mooncake"
        return max(gpus.mooncake.sizes) == gpus.source["layer0"][0].nbytes

    def stick(sender):
        pull = gpus.stuck_pull(sender, receiver)
        failure(pull, "cancelled")
        assert not pull.quarantined.done()

    gpus.packs(True)
    first, receiver = gpus.pair("mooncake")
    second, third = (gpus.sender(gpus.on_sender, transport="mooncake") for _ in range(2))
    assert not reads_in_place(first)
    stick(first)
    assert reads_in_place(first) and not reads_in_place(second)
    stick(second)
    assert reads_in_place(third)
    if ending == "quiet":
        gpus.mooncake.stuck.clear()
    else:
        later = SimpleNamespace(monotonic=lambda: time.monotonic() + pool.HOLD_BACK_S)
        gpus.patch(pool, "time", later)
    wait_until(lambda: not reads_in_place(first), "the buffers to come back")


@pytest.mark.parametrize("code", [errno.ETIMEDOUT, errno.ECANCELED])
def test_a_stall_fails_the_waiting_transfers_of_that_peer_alone(gpus, code):
    def wait_for_buffers(peer):
        with staging.borrow(peer, ControlChannel(own_end), Flow(0, WAIT_S)):
            return peer

    staging = gpus.pair("ipc")[0]._transports.opened["ipc"]._staging
    own_end, _ = map(gpus.enter_context, socket.socketpair())
    with (
        ThreadPoolExecutor() as threads,
        staging.borrow("other", ControlChannel(own_end), Flow(0, WAIT_S)),
    ):
        with (
            contextlib.suppress(OSError),
            staging.borrow("frozen", ControlChannel(own_end), Flow(0, WAIT_S)),
        ):
            *own, healthy = (
                threads.submit(wait_for_buffers, one) for one in ("frozen", "frozen", "ok")
            )
            wait_until(lambda: len(staging._queue) == 3, "them to queue")
            raise OSError(code, "the holder fails")
        assert healthy.result(WAIT_S) == "ok"
        assert [bool(one.exception(WAIT_S)) for one in own] == [code == errno.ETIMEDOUT] * 2


def test_an_error_of_torch_in_the_first_transfer_falls_back_too(gpus, caplog):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    sender, receiver = gpus.pair("auto")
    gpus.patch(receiver._transports.opened["ipc"].checksummer, "add", fail)
    assert gpus.carrier(sender, receiver) == "shm"
    assert "CUDA out of memory" in caplog.text


def test_a_fifth_peer_of_a_collective_is_told_what_to_raise(gpus):
    gpus.patch(collective, "_CLOSING_S", 0.01)
    sender, _ = gpus.pair("collective")
    receivers = [gpus.receiver(gpus.on_receiver, transport="collective") for _ in range(5)]
    assert [gpus.carrier(sender, one) for one in receivers[:4]] == ["collective"] * 4
    assert "raise KVFERRY_COLLECTIVE_PEERS" in failure(gpus.pull(sender, receivers[4]), "transport")


def test_what_is_declared(monkeypatch, tmp_path):
    def mebibytes(transport, trusted):
        return [device_memory_bytes(transport, trusted, sends) >> 20 for sends in (True, False)]

    monkeypatch.setattr(rdma, "DEVICES", tmp_path)
    monkeypatch.setattr(collective, "find_spec", lambda _: True)
    assert mebibytes("tcp", False) == [64, 64]
    assert mebibytes("auto", False) == [352, 96]
    assert mebibytes("auto", True) == [1888, 1632]
    (tmp_path / "mlx5_0").mkdir()
    assert mebibytes("auto", True) == mebibytes("ipc,nixl,mooncake", False) == [352, 352]
    monkeypatch.setenv("KVFERRY_COLLECTIVE_PEERS", "1")
    assert mebibytes("collective", False) == [480, 480]
    monkeypatch.setenv("KVFERRY_COLLECTIVE_PEERS", "many")
    with pytest.raises(kvferry.ConfigError, match="from 1 to 16, not 'many'"):
        mebibytes("collective", False)


def _declared(transport, is_sender):
    return device_memory_bytes(transport, False, is_sender)


def _threads(*names):
    return [one for one in threading.enumerate() if one.name in names]
