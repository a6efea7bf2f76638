"""The tests of what is in C once more, on a build under AddressSanitizer and UBSan."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.parametrize(
    "paths",
    [
        pytest.param(["tests/transfer"], id="transfer"),
        pytest.param(["tests/router/test_native.py", "tests/router/upstream"], id="router"),
    ],
)
@pytest.mark.long
def test_under_the_sanitizers(tmp_path, paths):
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    if not Path(runtime).is_absolute():
        pytest.skip("this compiler has no AddressSanitizer runtime")
    ignore = shutil.ignore_patterns("*.so", "__pycache__", "*.egg-info")
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=ignore)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    flags = "-g -fsanitize=address,undefined -fno-sanitize-recover=all"
    build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(build, cwd=tmp_path, env=os.environ | {"CFLAGS": flags}, check=True)

    env = os.environ | {
        "PYTHONPATH": str(tmp_path / "src"),
        "PYTHONMALLOC": "malloc",  # so that small buffers have guards too
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    show = [sys.executable, "-c", "from kvferry.transport import _native; print(_native.__file__)"]
    loaded = Path(subprocess.check_output(show, env=env, text=True).strip())
    assert loaded.is_relative_to(tmp_path) and b"__asan_report" in loaded.read_bytes()
    tests = [sys.executable, "-m", "pytest", "-q", "-s", *paths, "-k", "not torch"]
    run = subprocess.run(tests, cwd=ROOT, env=env, text=True, capture_output=True)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]
