"""What the connector tells vLLM before it allocates its cache: order, access and size."""

import logging
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import KVTransferConfig
from vllm.v1.worker.worker_base import WorkerBase, WorkerWrapperBase

from kvferry import ConfigError
from kvferry.engines.vllm import patches
from kvferry.transfer import device_memory_bytes
from kvferry.transport import rdma
from tests.engines.vllm.scheduler.pair import MOVED
from tests.support.fake_workers import FakeWorker
from tests.support.handoffs import connector
from tests.support.scheduler import SteppedEngine
from tests.support.siblings import holder, multi, offloading

GIB = 1 << 30
TCP = connector(transport="tcp")
RDMA = connector(transport="tcp,nixl")
BOTH_ENDS = sum(device_memory_bytes("tcp", False, is_sender) for is_sender in (True, False))

extensible = pytest.mark.skipif(
    not hasattr(KVTransferConfig, "kv_cache_access"), reason="this vLLM has no extensible cache"
)


@pytest.fixture
def log():
    lines, logger = [], logging.getLogger("kvferry.engines.vllm")
    handler, level = logging.Handler(), logger.level
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield lines
    logger.removeHandler(handler)
    logger.setLevel(level)


def resolve(config, supported=("LBNHC", "LBHNC")):
    """As on Hopper, whose backend prefers token-major."""
    from vllm.v1.attention.backends.utils import resolve_kv_cache_layout

    return resolve_kv_cache_layout(config, [list(supported)]).name


@pytest.mark.parametrize(
    ("kv", "layout"),
    [
        (RDMA, "LBHNC"),
        (TCP, "LBNHC"),
        (connector(), "LBNHC"),
        (multi(RDMA, offloading()), "LBHNC"),
        (multi(RDMA, holder()), "LBHNC"),
        (multi(RDMA, holder(layout="LBNHC")), "LBNHC"),
    ],
)
def test_rdma_asks_for_head_major_unless_a_sibling_objects(configure, kv, layout):
    assert resolve(configure(kv=kv)) == layout


def test_the_user_and_the_backend_overrule_it(configure, monkeypatch):
    assert resolve(configure(kv=RDMA), ["LBNHC"]) == "LBNHC"
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "LBNHC")
    assert resolve(configure(kv=RDMA)) == "LBNHC"


@pytest.mark.parametrize(
    ("part", "field", "value"),
    [
        ("cache_config", "cache_dtype", "nvfp4"),
        ("cache_config", "kv_cache_dtype_skip_layers", ["0"]),
        ("attention_config", "backend", SimpleNamespace(name="FLEX_ATTENTION")),
        ("model_config", "get_sliding_window", lambda: 32),
    ],
)
def test_a_cache_whose_order_a_peer_cannot_convert_keeps_it(configure, part, field, value):
    config = configure(kv=RDMA)
    assert hasattr(getattr(config, part), field)
    setattr(getattr(config, part), field, value)
    assert resolve(config) == "LBNHC"


@pytest.mark.parametrize("asks", ["prefill", "decode"])
def test_a_head_major_engine_hands_off_with_one_that_asks_for_nothing(make_pair, monkeypatch, asks):
    monkeypatch.setattr(FakeWorker, "get_supported_kv_cache_layouts", lambda _: ["LBNHC", "LBHNC"])

    def asking(config):
        with mock.patch("kvferry.engines.vllm.connector.registers_cache", return_value=True):
            return SteppedEngine(config)

    pair = make_pair(**{asks: {"kind": asking}})
    layouts = {one.config.cache_config.kv_cache_layout for one in (pair.prefill, pair.decode)}
    assert layouts == {"LBNHC", "LBHNC"}
    assert pair.answer(pair.offer()).external_tokens == MOVED


@extensible
@pytest.mark.parametrize(
    ("kv", "has_imex", "flags"),
    [
        (connector(), True, set()),
        (TCP, True, set()),
        (connector(transport="mooncake"), True, {"REGISTERS"}),
        (connector(transport="nixl"), False, {"REGISTERS", "EXPORTS_FABRIC"}),
        (connector(trusted_network=True), False, {"REGISTERS"}),
        (connector(trusted_network=True), True, {"REGISTERS", "EXPORTS_FABRIC"}),
        (multi(connector(transport="mooncake"), offloading()), False, {"REGISTERS"}),
    ],
)
def test_access_to_the_cache_is_declared(configure, monkeypatch, kv, has_imex, flags):
    configure()  # which loads the plugin
    monkeypatch.setattr("vllm.utils.vmm_driver.imex_channel_available", lambda: has_imex)
    assert {flag.name for flag in KVTransferConfig(**kv).kv_cache_access()} == flags


def test_a_cache_that_is_registered_for_rdma_is_not_unmapped(start):
    hooks = start().workers[0].connector
    hooks.unregister_kv_caches()
    with (
        mock.patch("kvferry.engines.vllm.connector.registers_cache", return_value=True),
        pytest.raises(ConfigError, match="registered for RDMA"),
    ):
        hooks.unregister_kv_caches()


class GpuWorker(WorkerBase):
    """Its device counts the tensors on it, which have no memory."""

    def __init__(self, config):
        config.device_config.device_type, config.cache_config.num_gpu_blocks_override = "cuda", None
        super().__init__(config, 0, 0, "")
        self.device, self.tensors = torch.device("meta"), weakref.WeakSet()

    @property
    def free_bytes(self):
        return 60 * GIB - sum(tensor.nbytes for tensor in self.tensors)

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes or self.free_bytes


@pytest.fixture
def gpu_worker(configure, monkeypatch):
    def make(kv):
        worker, empty = GpuWorker(configure(kv=kv)), torch.empty

        def counted(*arguments, **options):
            worker.tensors.add(tensor := empty(*arguments, **options))
            return tensor

        patch.setattr(torch, "empty", counted)
        return worker

    with monkeypatch.context() as patch:
        patch.setattr(torch.accelerator, "empty_cache", lambda: None)
        patch.setattr(patches.memory, "_reservation", None)
        yield make


@pytest.mark.parametrize(
    ("kv", "ends"),
    [
        (None, []),
        (offloading(), []),
        (TCP, [True, False]),
        (connector("kv_producer", transport="tcp"), [True]),
        (multi(offloading(), connector("kv_consumer", transport="tcp")), [False]),
    ],
)
def test_profiling_leaves_out_the_memory_of_each_end(gpu_worker, log, kv, ends):
    worker, ours = gpu_worker(kv), sum(device_memory_bytes("tcp", False, end) for end in ends)
    assert worker.determine_available_memory() == 60 * GIB - ours
    assert not worker.tensors
    patches.claim_reserved_memory(worker.vllm_config)
    said = f"transfers take up to {ours >> 20} MiB of device memory, which vLLM has left out"
    assert [line.startswith(said) for line in log] == [True] * bool(ends)


def test_vllms_own_worker_is_asked_through_us(gpu_worker, monkeypatch):
    from vllm.v1.worker.gpu_worker import Worker

    monkeypatch.setattr(Worker, "determine_available_memory", lambda _: GIB)
    monkeypatch.setattr(Worker, "_validate_triton", lambda _: None, raising=False)
    wrapper = WorkerWrapperBase()
    wrapper.worker = Worker(gpu_worker(TCP).vllm_config, 0, 0, "")
    assert wrapper.determine_available_memory() == GIB - BOTH_ENDS


def test_a_cache_size_that_the_user_gave_stays(gpu_worker, log):
    worker = gpu_worker(TCP)
    worker.cache_config.kv_cache_memory_bytes = GIB
    assert worker.determine_available_memory() == GIB
    patches.claim_reserved_memory(worker.vllm_config)
    assert "whose size you have set" in log[0]


def test_an_engine_that_sizes_its_cache_some_other_way_is_refused(gpu_worker):
    with pytest.raises(ConfigError, match=r"cannot find the call of Worker\.determine_available"):
        patches.claim_reserved_memory(gpu_worker(TCP).vllm_config)


@extensible
def test_the_extensible_cache_is_smaller_by_our_memory_once(gpu_worker):
    from vllm.v1.worker.extensible_kv_cache import measure_kv_cache_bytes

    def final_size(kv):
        worker = gpu_worker(kv)
        worker.cache_config.enable_extensible_kv_cache = True
        capacity = worker.determine_available_memory()
        measured = measure_kv_cache_bytes(
            init_free_memory=80 * GIB,
            free_memory=worker.free_bytes,
            committed_bytes=0,
            requested_memory=80 * GIB,
            transient_peak_bytes=2 * GIB,
        )
        patches.claim_reserved_memory(worker.vllm_config)
        assert not worker.tensors
        return min(capacity, measured)

    assert final_size(None) - final_size(TCP) == BOTH_ENDS


@pytest.mark.parametrize(("device", "warnings"), [("cuda", 1), ("cpu", 0)])
def test_a_gpu_engine_says_once_what_unused_rdma_costs(
    configure, monkeypatch, tmp_path, log, device, warnings
):
    (tmp_path / "mlx5_0").mkdir()
    monkeypatch.setattr(rdma, "DEVICES", tmp_path)
    monkeypatch.setattr(patches.memory, "_reservation", None)
    config = configure(kv=connector(), tp=2)
    config.device_config.device_type = device
    with SteppedEngine(config):
        assert sum("this host has RDMA (mlx5_0)" in line for line in log) == warnings
        assert any("add kvferry to VLLM_PLUGINS" in line for line in log) == bool(warnings)
