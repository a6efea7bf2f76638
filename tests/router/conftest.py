import logging.handlers

import pytest

from kvferry.router.plugins import load_plugins
from kvferry.router.telemetry import request_log
from tests.router.sglang_stubs import SglangRig
from tests.router.stubs import Rig


@pytest.fixture
async def rig():
    async with Rig() as rig:
        yield rig


@pytest.fixture
async def sglang(monkeypatch):
    monkeypatch.setattr("kvferry.router.request.retry.BACK_OFF_S", 0.01)
    async with SglangRig() as rig:
        yield rig


@pytest.fixture
def log(monkeypatch):
    """The records of the request log."""
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(request_log.request_log, name, getattr(request_log.request_log, name))
    request_log.log_requests_to(handler := logging.handlers.BufferingHandler(100))
    return handler.buffer


@pytest.fixture(scope="package")
def fleet(engines, models, tmp_path_factory):
    # Imported on use, since the official clients take seconds to load.
    from tests.router.real_fleet import running_fleet

    with running_fleet(engines, models, tmp_path_factory.mktemp("router")) as fleet:
        yield fleet


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Installs a package that has one entry point."""

    def install(group, point):
        (info := tmp_path / "plugin-1.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[{group}]\n{point}\n")
        monkeypatch.syspath_prepend(tmp_path)
        load_plugins.cache_clear()

    yield install
    load_plugins.cache_clear()
