"""Runs `fault_group`, where nothing but loopback exists."""

import os
import subprocess
import sys

import pytest

from tests.rigs.engines import ROOT

pytestmark = pytest.mark.slow

ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


@pytest.mark.usefixtures("zygote")  # Which skips where real engines cannot run.
@pytest.mark.long
def test_faults_of_real_ranks_move_their_requests_and_are_retried(models, tmp_path):
    if subprocess.run(["env", *ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("it needs `unshare`, `ip` and the right to make a network namespace")
    folders = models.without_weights("moe"), models.llama(), tmp_path
    run = subprocess.run(
        [*ISOLATED, sys.executable, "-m", "tests.liveness.fault_group", *folders],
        cwd=ROOT,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert run.returncode == 0, f"{run.stderr}\nThe logs are in {tmp_path}."
