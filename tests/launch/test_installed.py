"""`kvferry up` as a user gets it: installed beside an engine, far from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]


def run(*words, cwd):
    done = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """The working tree without what git ignores, so that no earlier build can hide a gap."""
    folder = tmp_path / "source"
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


def as_wheel(source):
    run(sys.executable, "-m", "build", "--outdir", source.parent / "dist", cwd=source)
    [wheel] = (source.parent / "dist").glob("*.whl")
    return wheel


def as_git_url(source):
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for words in (("init",), ("add", "."), (*author, "commit", "--no-gpg-sign", "-m", "All")):
        run("git", *words, cwd=source)
    return f"git+{source.as_uri()}"


def make_environment(folder):
    """A virtual environment with links to all of this one's packages but kvferry."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "kvferry" not in entry.name and entry.name != "__pycache__":
            (packages / entry.name).symlink_to(entry)
    return folder / "bin/python"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_up_hands_off_from_an_installed_package(up, models, source, tmp_path, monkeypatch, package):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    python = make_environment(tmp_path / "env")
    with pytest.raises(AssertionError, match="No module named 'kvferry'"):
        run(python, "-c", "import kvferry", cwd=tmp_path)
    run(python, "-m", "pip", "install", "--no-deps", package(source), cwd=tmp_path)
    shutil.rmtree(source)
    location = run(python, "-c", "import kvferry; print(kvferry.__file__)", cwd=tmp_path)
    assert location.startswith(str(tmp_path / "env"))

    command = up(models.llama(), "--demo", program=[python.with_name("kvferry")])
    command.wait_serving()
    command.wait_for(r"Handed off from prefill to decode: \d+ tokens")
    command.process.terminate()
    assert command.wait_exit() == 0
    assert command.family() == []
