"""These tests need only torch and kvferry. `make test-gpu` runs them on the accelerator."""

import pytest

from tests.library.ends import Ends


@pytest.fixture
def lazy(monkeypatch):
    import torch

    from kvferry.transfer.memory.device import Device
    from tests.device.lazy import Module

    module = Module()
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    monkeypatch.setattr(Device, "twin_of", lambda _, buffer: buffer.clone())
    return module


@pytest.fixture(params=["cpu", "lazy", pytest.param("accelerator", marks=pytest.mark.gpu)])
def device(request):
    """A torch device type."""
    import torch

    if request.param == "lazy":
        request.getfixturevalue("lazy")
    if request.param != "accelerator":
        return "cpu"
    if not torch.accelerator.is_available():
        pytest.skip("torch finds no accelerator")
    return torch.accelerator.current_accelerator().type


@pytest.fixture(params=["tcp", "shm"])
def ends(request, device, monkeypatch):
    from kvferry.transfer.memory import staged

    monkeypatch.setattr(staged, "CHUNK_BYTES", 10_000)  # so that small caches need many chunks
    with Ends(request.param) as ends:
        yield ends
