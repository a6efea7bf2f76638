import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.launch.command import Command


@pytest.fixture(scope="session")
def fake_vllm(tmp_path_factory):
    """An environment in which `import vllm` finds `fake_vllm.py`."""
    root = tmp_path_factory.mktemp("fake")
    package = root / "vllm/entrypoints/launchers/api_server"
    package.mkdir(parents=True)
    (root / "vllm/__init__.py").touch()
    shutil.copy(Path(__file__).with_name("fake_vllm.py"), package / "entry.py")
    path = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def up(tmp_path):
    """Starts `kvferry up` in `tmp_path`, with its logs in `tmp_path / "logs"`."""
    with ExitStack() as stack:
        yield lambda *words, **options: stack.enter_context(
            Command(["up", "--port", "0", "--log-dir", "logs", *words], tmp_path, **options)
        )
