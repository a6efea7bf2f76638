"""The whole command: over real engines, and over fakes for what real ones do not get wrong."""

import json
import os
import re
import shutil
import signal
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.launch.command import Command
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def chaos(tmp_path):
    words = "bench --chaos --prefill 1 --decode 1 --log-dir logs --json report.json"
    with ExitStack() as stack:
        yield lambda more, env: stack.enter_context(
            Command(f"{words} {more}".split(), tmp_path, env)
        )


@pytest.fixture
def fake(tmp_path):
    """An environment in which `import vllm` finds `fake_vllm.py`."""
    package = tmp_path / "fake/vllm/entrypoints/launchers/api_server"
    package.mkdir(parents=True)
    (tmp_path / "fake/vllm/__init__.py").touch()
    shutil.copy(Path(__file__).with_name("fake_vllm.py"), package / "entry.py")
    path = os.pathsep.join(filter(None, [str(tmp_path / "fake"), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}


def report_of(command, folder, status, timeout_s=60):
    assert command.wait_exit(timeout_s) == status, command.output
    assert command.family() == [] and "Traceback" not in command.output
    return json.loads((folder / "report.json").read_text())


def test_a_real_fleet_loses_nothing(chaos, models, tmp_path):
    # One restart and two freezes are slow enough.
    kinds = ["kill", "freeze", "freeze-core", "cut", "corrupt", "cut-link", "swap-roles"]
    words = f"{models.llama()} --requests 70 --faults 7 --kinds {','.join(kinds)} --freeze 7"
    words += " --cut-link 1 --cache-blocks 6"
    # A forked core spares each engine a second import of vLLM.
    command = chaos(words, {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "VLLM_TARGET_DEVICE": "cpu"})
    report = report_of(command, tmp_path, status=0, timeout_s=280)
    assert report["right"] == report["requests"] >= 70
    assert report["held_blocks"] == report["cache_usage"] == 0
    checksums = [report[name].get("checksum", 0) for name in ("failed_pulls", "fetches")]
    assert report["pulled_bytes"] > 0 and sum(checksums) == 1
    # In so short a run it is chance whether a lookup finds anything in these caches.
    assert report["fetches"] and bool(report["fetches"].get("ok")) == bool(report["fetched_bytes"])
    assert 0 < report["overlaps"] < report["requests"]
    assert report["spills"] > 0 == report["spilled_bytes"]
    assert report["retries"] + report["resumes"] >= 3
    rows = report["by_fault"]
    assert [(rows[kind]["faults"], rows[kind]["never_out"]) for kind in kinds] == [(1, 0)] * 7


@pytest.mark.long
def test_a_real_fleet_survives_the_other_faults(chaos, models, tmp_path):
    words = "--requests 40 --faults 4 --kinds kill-core,freeze-server,drain,hang-up --freeze 7"
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "VLLM_TARGET_DEVICE": "cpu"}
    command = chaos(f"{models.llama()} {words} --cache-blocks 6 -- --api-key sesame", env)
    report = report_of(command, tmp_path, status=0, timeout_s=280)
    assert report["faults"] == 4 and report["abandoned"] > 0
    assert not any(row["never_out"] for row in report["by_fault"].values())


def test_wrong_answers_fail_the_run_and_are_kept(chaos, fake, tmp_path):
    (tmp_path / "lie").touch()
    command = chaos("--requests 12 --faults 0", fake)
    report = report_of(command, tmp_path, status=1)
    assert (report["right"], report["wrong"], report["failed"]) == (0, 12, 0)
    assert "WRONG: text: 'astern', not 'ahead'" in command.output
    kept = [json.loads(line) for line in (tmp_path / "logs/bad-answers.jsonl").open()]
    assert sorted(entry["request"] for entry in kept) == list(range(1, 13))


def test_right_answers_do_not_make_up_for_missing_handoffs_and_faults(chaos, fake, tmp_path):
    command = chaos("--requests 12 --faults 2 --kinds cut --timeout 2", fake)
    report = report_of(command, tmp_path, status=1)
    assert report["right"] == report["requests"] and report["faults"] == 0
    assert report["problems"] == [
        "fault 1 of 2 (cut) was not injected: no transfer passed the proxy",
        "no handoff moved any bytes",
    ]


def test_killed_engines_restart_and_are_no_crashes(chaos, fake, tmp_path):
    command = chaos("--requests 12 --faults 4 --kinds kill,terminate", fake)
    report = report_of(command, tmp_path, status=1)
    assert report["faults"] == 4 and report["problems"] == ["no handoff moved any bytes"]
    assert command.output.count("SIGKILL") == command.output.count("SIGTERM") == 2


def test_an_operators_changes_go_through_the_router(chaos, fake, tmp_path):
    command = chaos("--requests 12 --faults 2 --kinds swap-roles,rolling-restart", fake)
    report = report_of(command, tmp_path, status=1)
    assert report["faults"] == 2 and report["problems"] == ["no handoff moved any bytes"]
    assert command.output.count("SIGTERM") == 2
    log = (tmp_path / "logs/router.log").read_text()
    assert re.findall("drains|serves again", log) == ["drains", "serves again"] * 2
    assert log.count("becomes a prefill") == log.count("becomes a decode") == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_frozen_engine_does_not_outlive_the_command(chaos, fake, number):
    command = chaos("--requests 2 --faults 1 --kinds freeze --freeze 50", fake)

    def frozen():
        with suppress(psutil.NoSuchProcess):
            return sum(one.status() == psutil.STATUS_STOPPED for one in command.family()) == 2

    wait_until(frozen, "an engine and its child to freeze")
    command.process.send_signal(number)
    if number == signal.SIGINT:
        assert command.wait_exit(timeout_s=10) == 130 and command.family() == []
        assert command.output.endswith("Interrupted.\n")
    wait_until(lambda: not command.family(), "every process to end")


@pytest.mark.parametrize(
    ("trigger", "cause"),
    [("fail", "it was told to fail"), ("refuse", "reference engine did not answer.*chat template")],
)
def test_the_cause_is_shown_when_no_run_is_possible(chaos, fake, tmp_path, trigger, cause):
    (tmp_path / trigger).touch()
    command = chaos("", fake)
    assert command.wait_exit() == 1
    command.wait_for(cause)
    assert "Traceback" not in command.output and command.family() == []
