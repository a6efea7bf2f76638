"""Runs what would listen on every address in a network namespace that has only loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def isolated(*command: object) -> list[str]:
    script = 'ip link set lo up && exec "$@"'
    return ["unshare", "--map-root-user", "--net", "sh", "-c", script, "sh", *map(str, command)]


def lacks(what: str) -> None:
    """CI must have everything, so there it is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this machine lacks {what}")


def require_namespaces() -> None:
    if subprocess.run(["env", *isolated("true")], capture_output=True).returncode:
        lacks("`unshare`, `ip`, or the right to make a network namespace")


def run_isolated(module: str, *arguments: object, timeout_s: float = 280) -> None:
    """`python -m module` must succeed there."""
    require_namespaces()
    run = subprocess.run(
        isolated(sys.executable, "-m", module, *arguments),
        cwd=ROOT,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=timeout_s,
    )
    assert run.returncode == 0, f"{run.stdout[-8000:]}\n{run.stderr[-8000:]}\n{arguments}"
