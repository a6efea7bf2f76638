"""SpecForge's own launcher, whose rendezvous listens on every address. Run it in a namespace."""

import json
import os
import subprocess
import sys

from tests.hidden.bridges.process import PACKAGES
from tests.hidden.bridges.test_specforge import arguments  # noqa: F401
from tests.hidden.fleet import ENV


def test_two_ranks_with_evaluation(capture, arguments, tmp_path):  # noqa: F811
    pulled = capture.engine.metric("kvferry_offers_total", outcome="pulled")
    evaluation = f"data.eval_hidden_states_path={tmp_path / 'chats.jsonl'}"
    given = arguments("dflash", "deployment.trainer.nproc_per_node=2", "training.batch_size=1")
    recipe = json.loads((config := tmp_path / "run.json").read_text())
    recipe["data"]["hidden_states_path"] = recipe["data"].pop("train_data_path")
    recipe["training"]["role"] = "all"
    config.write_text(json.dumps(recipe | {"deployment": {}}))  # An offline recipe.
    path = os.pathsep.join(filter(None, [str(PACKAGES), os.environ.get("PYTHONPATH")]))
    env = os.environ | ENV | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "kvferry.hidden.bridges.specforge", *given]
    command += [evaluation, "training.eval_interval=4"]
    ended = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "step 4" in ended.stdout and "eval/" in ended.stdout
    # Each rank checks the layers and the norm, trains on one sample an epoch, and evaluates one.
    capture.engine.wait_metric("kvferry_offers_total", pulled + 2 * (2 + 4 + 1), outcome="pulled")
