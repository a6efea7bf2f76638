"""`kvferry up` as a supervisor, over engines that start at once and misbehave when told to."""

import contextlib
import io
import os
import pty
import signal
import socket
import sys

import httpx
import psutil
import pytest
import uvloop

from kvferry.cli import main
from kvferry.launch.engines import ENGINES
from kvferry.launch.machine import Machine
from kvferry.transport import rdma
from tests.launch.command import Command
from tests.router.workers.rig import workers_of
from tests.support.waiting import wait_until


@pytest.fixture(autouse=True)
def default_sighup():
    """If pytest runs under `nohup`, the command would inherit that and ignore SIGHUP."""
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous)


def logs(tmp_path):
    return "".join(path.read_text() for path in (tmp_path / "logs").glob("*.log"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_engines_gently_and_leaves_nothing(up, fake_vllm, tmp_path, number):
    command = up(env=fake_vllm)
    command.wait_serving()
    os.killpg(command.process.pid, number)  # As a terminal does.
    assert command.wait_exit() == 0
    assert command.family() == []
    assert logs(tmp_path).count("got SIGTERM") == 2
    assert "Traceback" not in command.output


@pytest.mark.slow
def test_the_router_can_have_workers(up, fake_vllm):
    command = up("--router-workers", 2, env=fake_vllm)
    command.wait_serving()
    assert len(workers_of(psutil.Process(command.process.pid))) == 2
    assert [engine["state"] for engine in command.engines()] == ["ready"] * 2
    os.killpg(command.process.pid, signal.SIGINT)
    assert command.wait_exit() == 0
    assert command.family() == [] and "Traceback" not in command.output


def test_a_second_ctrl_c_kills_engines_that_will_not_stop(up, fake_vllm, tmp_path):
    (tmp_path / "ignore-sigterm").touch()
    command = up("--", "--shutdown-timeout", "3600", env=fake_vllm)
    command.wait_serving()
    command.process.send_signal(signal.SIGINT)
    wait_until(lambda: logs(tmp_path).count("got SIGTERM") == 2, "the first stop")
    command.process.send_signal(signal.SIGINT)
    assert command.wait_exit() == 0
    assert command.family() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_of_engines_that_were_still_starting(up, fake_vllm, tmp_path, number):
    (tmp_path / "never-ready").touch()
    command = up(env=fake_vllm)
    wait_until(lambda: logs(tmp_path).count("stray started") == 2, "the engines' children")
    assert len(command.family()) == 7
    os.killpg(command.process.pid, number)
    command.wait_exit()
    wait_until(lambda: not command.family(), "every process to end")


def test_a_dead_engine_loses_its_children_and_is_restarted(up, fake_vllm):
    command = up("--decode", "2", env=fake_vllm)
    command.wait_serving()
    engines = command.engines()
    assert [engine["role"] for engine in engines] == ["prefill", "decode", "decode"]
    server = command.server_of(engines[2]["url"])
    [stray] = server.children()
    server.kill()
    command.wait_for(r"(?s)decode-1 was killed by SIGKILL; restarting.*decode-1 is ready")
    assert not stray.is_running()
    assert command.engines() == engines


def test_an_engine_that_cannot_start_ends_the_run_with_its_cause(up, fake_vllm, tmp_path):
    (tmp_path / "fail").touch()
    command = up(env=fake_vllm)
    assert command.wait_exit() == 1
    assert command.output.count("ValueError: the [red]order[/] was to fail") == 1
    assert f"log: {tmp_path / 'logs'}" in command.output
    assert command.family() == []


def test_a_busy_port_is_reported_before_any_engine_starts(up, fake_vllm, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = up("--port", port, env=fake_vllm)
        assert command.wait_exit() == 1
    assert f"port {port}: Address already in use" in command.output
    assert not (tmp_path / "logs").exists()


@pytest.mark.parametrize("given", ["", "the user's own secret, long enough"])
def test_engines_share_a_secret_that_is_shown_nowhere(up, fake_vllm, tmp_path, given):
    command = up(env=fake_vllm | {"KVFERRY_SECRET": given})
    command.wait_serving()
    servers = [command.server_of(engine["url"]) for engine in command.engines()]
    [secret] = {server.environ()["KVFERRY_SECRET"] for server in servers}
    assert secret == given if given else len(secret) >= 32
    argvs = str([process.cmdline() for process in command.family()])
    assert secret not in argvs + command.output + logs(tmp_path)


def test_the_demo_prints_text_as_text_and_is_loud_about_no_handoff(up, fake_vllm):
    command = up("--demo", env=fake_vllm)
    command.wait_serving()
    assert "[bold]plain[/nothing]" in command.output and "\x1b" not in command.output
    assert "NOTHING WAS HANDED OFF. The KV transfer failed (checksum)" in command.output
    assert "turn: 600 tokens (100 fetched from another engine). Computed: 20." in command.output
    assert httpx.get(f"{command.url}/health").status_code == 200


def test_progress_on_a_terminal_that_then_goes_away(fake_vllm, tmp_path):
    (tmp_path / "never-ready").touch()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ours, theirs = pty.openpty()
    words = ["up", "--port", port, "--log-dir", "logs"]
    env = fake_vllm | {"TERM": "xterm"}
    with Command(words, tmp_path, env, stdout=theirs, stderr=theirs) as command:
        os.close(theirs)
        shown = b""
        while b"prefill-0: importing vLLM | decode-0: importing vLLM\r\x1b[K" not in shown:
            shown += os.read(ours, 4096)
        health = httpx.get(f"http://127.0.0.1:{port}/health")
        assert (health.status_code, health.json()["error"]["code"]) == (503, "starting")
        os.close(ours)
        command.process.send_signal(signal.SIGHUP)
        command.wait_exit()
        assert command.family() == []


@pytest.mark.parametrize(
    ("gpus", "words", "is_told"),
    [
        (("0", "1"), [], True),
        ((), [], False),
        (("0", "1"), ["--trusted-network"], False),
        (("0", "1"), ["--", "--kv-transfer-config.kv_connector_extra_config.transport=tcp"], False),
    ],
)
def test_gpu_users_are_told_what_unused_rdma_costs(monkeypatch, tmp_path, gpus, words, is_told):
    (tmp_path / "devices/mlx5_0").mkdir(parents=True)
    monkeypatch.setattr(rdma, "DEVICES", tmp_path / "devices")
    kind = ENGINES["vllm"]._replace(inspect_machine=lambda _: Machine(8, gpus))
    monkeypatch.setitem(ENGINES, "vllm", kind)
    monkeypatch.setattr(uvloop, "run", lambda main: main.close() or 0)  # No engine starts.
    monkeypatch.setattr(sys.modules["kvferry.launch.up"], "log_requests_to", lambda _: None)
    command = [sys.executable, "up", "--port", "0", "--log-dir", str(tmp_path), *words]
    monkeypatch.setattr(sys, "argv", command)
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit, match="0"):
        main()
    assert ("this host has RDMA (mlx5_0)" in output.getvalue()) == is_told
