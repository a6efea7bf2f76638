"""The Triton kernel gives the host's checksums and copies: in the interpreter, and on a GPU."""

import contextlib
import importlib.util
import random

import numpy as np
import pytest

from tests.transports.end import HALF, OTHER_HALF, End, InterpretedEnd
from tests.transports.nursery import Nursery

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="it needs Triton"),
]


class Kernel:
    def compare(self, device, seed):
        import torch

        from kvferry.layout.pieces import sizes_of
        from kvferry.transport import Flow
        from kvferry.transport.sums import Copy, HostSums
        from kvferry.transport.sums.device import DeviceSums

        rng, size_bytes = random.Random(seed), 1 << 16
        unit, rows = rng.choice((1, 4)), []
        for at in range(0, size_bytes, size_bytes // 4):
            run, runs = unit * rng.choice((1, 3, 255, 256, 257, 700)), rng.randint(1, 4)
            rows.append([at + unit * rng.randrange(9), 0, run, runs, run + unit * 7, 0])
        rows, kinds = np.array(rows), {HostSums(): "cpu", DeviceSums(torch.device(device)): device}
        data = np.random.default_rng(seed).integers(256, size=(2, size_bytes), dtype=np.uint8)
        first_seed = rng.getrandbits(32)
        for copy in Copy:
            results = []
            for sums, place in kinds.items():
                memory, flow = torch.tensor(data).to(place), Flow(first_seed, 1)
                placed = rows + np.array([memory.data_ptr(), 0, 0, 0, 0, 0])
                packed = memory[1].data_ptr()
                sums.add(placed[:1], flow, copy, packed)
                sums.add(placed[1:], flow, copy, packed + int(sizes_of(rows)[0]))
                results.append((flow.seal, memory.cpu().numpy().tobytes()))
            assert results[0] == results[1], (seed, copy)
            assert (results[0][1] == data.tobytes()) == (copy is Copy.NONE)

    def compile(self, capability):
        import triton
        import triton.language as tl
        from triton.backends.compiler import GPUTarget

        from kvferry.transport.sums import kernel

        pointers, sizes = {"rows": "*i64", "table": "*i32", "sums": "*i32"}, []
        for unit, copy in ((tl.int32, 0), (tl.int32, 1), (tl.uint8, 2)):
            constants = {"UNIT": unit, "COPY": copy, "LANES": kernel.LANES}
            signature = pointers | dict.fromkeys(constants, "constexpr")
            source = triton.compiler.ASTSource(kernel.walk, signature, constants)
            compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
            sizes.append(len(compiled.asm["cubin"]))
        return sizes


@pytest.fixture(scope="module")
def interpreter():
    with (
        contextlib.closing(Nursery(TRITON_INTERPRET="1")) as nursery,
        contextlib.ExitStack() as ends,
    ):

        def start(*args, **options):
            ends.callback((child := nursery.start(*args, **options)).kill)
            return child

        yield start


def test_the_interpreter_agrees_with_the_host(interpreter):
    kernel = interpreter(Kernel)
    for seed in range(6):
        kernel.compare("cpu", seed)


@pytest.mark.gpu
def test_a_gpu_agrees_with_the_host(spawn):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("torch finds no GPU")
    kernel = spawn(Kernel)
    for seed in range(100):
        kernel.compare("cuda:0", seed)


@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 90])
def test_it_compiles_for_nvidia_gpus(spawn, capability):
    assert all(spawn(Kernel).compile(capability))


@pytest.mark.parametrize("transport", ["nixl", "collective"])
def test_an_end_that_sums_by_the_kernel_agrees_with_one_that_does_not(interpreter, transport):
    ends = interpreter(InterpretedEnd, transport, words=300), interpreter(End, transport, words=300)
    for sender, receiver in (ends, ends[::-1]):
        receiver.pull(ticket := sender.offer(HALF[:2]), OTHER_HALF[:2])
        assert receiver.outcome(ticket) == (transport, True)
        assert receiver.has(HALF[:2], OTHER_HALF[:2])
