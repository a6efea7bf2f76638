"""`kvferry up --engine sglang` over real engines, from SGLang's own environment."""

import signal
import subprocess

import httpx
import pytest

from tests.launch.command import Command
from tests.support.isolation import isolated
from tests.support.sglang import PYTHON
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.long, pytest.mark.skipif(not PYTHON.exists(), reason="no `make sglang`")]


PROGRAM = PYTHON, "-m", "kvferry"


def up(folder, *words, program=PROGRAM):
    words = ["up", "--engine", "sglang", "--port", "0", "--log-dir", "logs", *words]
    return Command(words, folder, program=program)


def test_demo_restart_and_stop(models, tmp_path):
    flags = ("--served-model-name=tiny", "--api-key", "sesame")
    with up(tmp_path, models.llama(), "--demo", "--transport", "tcp", "--", *flags) as command:
        command.wait_serving()
        command.wait_for(r"Handed off from prefill to decode: \d+ tokens, [\d,]+ bytes .* over tcp")
        curl = "API_KEY=sesame; " + command.wait_for(r"curl .*")[0] + " -sS"
        assert '"model":"tiny"' in subprocess.check_output(curl, shell=True, text=True)
        assert httpx.post(f"{command.url}/v1/completions", json={"prompt": "a"}).status_code == 401
        listening = [c for one in command.family() for c in one.net_connections() if not c.raddr]
        assert {c.laddr.ip for c in listening if c.status == "LISTEN"} == {"127.0.0.1"}

        command.server_of(command.wait_for(r"prefill-0 is ready at (\S+)")[1]).kill()
        command.wait_for(r"(?s)prefill-0 was killed by SIGKILL.*prefill-0 is ready", timeout_s=240)
        assert '"finish_reason":"' in subprocess.check_output(curl, shell=True, text=True)

        command.process.send_signal(signal.SIGINT)
        assert command.wait_exit() == 0
        wait_until(lambda: not command.family(), "every process to end")


def test_the_cause_is_shown_when_an_engine_cannot_start(models, tmp_path):
    with up(tmp_path, models.llama(), "--", "--no-such-flag") as command:
        assert command.wait_exit(timeout_s=240) == 1
        command.wait_for("unrecognized arguments: --no-such-flag")
        assert "Traceback" not in command.output and "[--" not in command.output


def test_a_transport_that_needs_a_trusted_network(models, tmp_path):
    words = "--demo", "--transport", "nixl", "--trusted-network"
    with up(tmp_path, models.llama(), *words, program=isolated(*PROGRAM)) as command:
        command.wait_serving()
        command.wait_for(r"Handed off from prefill to decode: .* over nixl")
