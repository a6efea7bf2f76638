"""`kvferry up --ray` on real Ray, over engines that start at once. See `test_isolated.py`."""

import os
import signal
import socket
import uuid
from contextlib import ExitStack

import httpx
import pytest

from tests.launch.command import Command
from tests.launch.ray.cluster import (
    ADDRESS,
    HEAD,
    Cluster,
    count_tries_to_leave,
    ready_hosts,
    url_of,
)
from tests.support.waiting import wait_until

DETACH = "up", "--ray", "--detach", "--port=0"


@pytest.fixture(scope="module")
def shared_cluster(fake_vllm):
    with Cluster(fake_vllm) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """Two nodes with room for one engine each."""
    if missing := 3 - len(shared_cluster.nodes):
        shared_cluster.add_nodes(missing)
    yield shared_cluster
    wait_until(lambda: not shared_cluster.engine_processes(), "the engines to end")


@pytest.fixture
def serve(cluster, up):
    def serve(*words):
        command = up("--ray", *words, env=cluster.env)
        command.wait_serving(60)
        return command

    yield serve
    assert count_tries_to_leave() == 0


@pytest.fixture
def fails(cluster, up):
    def fails(*words):
        command = up("--ray", *words, env=cluster.env)
        assert command.wait_exit(120) == 1 and "Traceback" not in command.output, command.output
        return command.output

    return fails


def stop(command):
    command.process.send_signal(signal.SIGTERM)
    assert command.wait_exit() == 0, command.output
    assert "Traceback" not in command.output and command.family() == []


def test_a_stop_reaches_the_engines_and_leaves_nothing(cluster, serve, tmp_path):
    command = serve()
    hosts = ready_hosts(command)
    assert {*hosts["prefill"], *hosts["decode"]} == set(list(cluster.nodes)[1:])
    assert cluster.engine_processes()
    stop(command)
    assert cluster.engine_processes() == []
    for name in ("prefill-0", "decode-0"):
        assert "got SIGTERM" in (tmp_path / f"logs/{name}.log").read_text()


def test_a_killed_up_leaves_no_process_and_frees_its_bundles(cluster, serve):
    command = serve(ADDRESS)
    assert cluster.engine_processes()
    command.process.kill()
    wait_until(lambda: not cluster.engine_processes(), "the engines to end", 120)
    stop(serve(ADDRESS))


def test_an_engine_or_an_actor_that_dies_is_restarted(cluster, serve):
    command = serve()
    node = cluster.nodes[ready_hosts(command)["decode"][0]]

    def server():
        return node.server_of(url_of(command, "decode"))

    server().kill()
    command.wait_for(r"(?s)decode-0 was killed by SIGKILL.*decode-0 is ready")
    reaper, _shell, actor = server().parents()[:3]
    assert actor.name().startswith("ray::EngineActor")
    kept = reaper.children(recursive=True)
    actor.kill()
    command.wait_for(r"(?s)decode-0 was lost.*decode-0 is ready")
    assert kept and not set(kept) & set(cluster.engine_processes())
    stop(command)


def test_an_engine_waits_for_a_node_if_there_is_no_spare(cluster, serve):
    command = serve()
    before = ready_hosts(command)
    cluster.remove(before["decode"][0])
    command.wait_for(r"(?s)decode-0 was lost.*decode-0 is waiting for .* 1 CPU")
    assert [engine["role"] for engine in command.engines()] == ["prefill"]
    added = cluster.add_nodes()
    wait_until(lambda: ready_hosts(command) == before | {"decode": added}, "it to move", 60)
    cluster.remove(added[0])
    command.wait_for(r"(?s)(decode-0 was lost.*){2}")
    stop(command)


def test_a_shortage_is_explained(serve, fails):
    output = fails("--decode=2", "--ray-wait=5")
    assert "placed 2 of 3 engines" in output and "it has room for 2" in output
    command = serve()
    assert "Other work holds the rest" in fails("--ray-wait=1")
    stop(command)


def test_the_cause_is_shown_when_an_engine_cannot_start(cluster, fails):
    trigger = cluster.home / list(cluster.nodes)[1] / "fail"
    trigger.touch()
    try:
        assert "ValueError: the [red]order[/] was to fail" in fails()
    finally:
        trigger.unlink()


def test_a_bundle_that_ray_refuses_is_named(fails):
    assert "Ray refuses 1 CPU and 1 bundle" in fails('--ray-bundle={"bundle": 1}')


def test_an_address_with_no_ray_head_is_named(fails):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert "Connection refused" in fails(address)
        silent.listen()
        assert f"cannot join the Ray cluster at {address}" in fails(address)


def test_a_custom_resource_chooses_nodes_and_keeps_engines_apart(cluster, serve):
    added = cluster.add_nodes(2, ["--num-cpus=2", '--resources={"engine": 1}'])
    command = serve('--ray-bundle={"engine": 1}')
    hosts = ready_hosts(command)
    assert {*hosts["prefill"], *hosts["decode"]} == set(added)
    stop(command)
    for host in added:
        cluster.remove(host)


def test_engines_get_their_own_gpus_and_our_variables(cluster, up, tmp_path, monkeypatch):
    (gpu_build := tmp_path / "vllm-1.dist-info").mkdir()
    (gpu_build / "METADATA").write_text("Name: vllm\nVersion: 1\n")
    node = {"CUDA_VISIBLE_DEVICES": "4,6", "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
    node["PYTHONPATH"] = f"{tmp_path}{os.pathsep}{cluster.env['PYTHONPATH']}"
    ours = cluster.env | {"NCCL_DEBUG": "INFO", "HF_TOKEN": "sesame", "HF_HOME": "/here"}
    ours["VLLM_TARGET_DEVICE"] = "cuda"
    monkeypatch.setattr(cluster, "env", cluster.env | node)
    [host] = cluster.add_nodes(1, ["--num-cpus=2", "--num-gpus=2"])
    command = up("--ray", '--ray-bundle={"GPU": 1}', env=ours)
    command.wait_serving(60)
    envs = [cluster.nodes[host].server_of(one["url"]).environ() for one in command.engines()]
    assert sorted(env["CUDA_VISIBLE_DEVICES"] for env in envs) == ["4", "6"]
    for env in envs:
        assert (env["NCCL_DEBUG"], env["HF_TOKEN"]) == ("INFO", "sesame")
        assert env.get("HF_HOME") != "/here"
    stop(command)
    cluster.remove(host)
    assert_not_logged("sesame", cluster.home, tmp_path)


def assert_not_logged(secret, *folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert files and not [path for path in files if secret.encode() in path.read_bytes()]


@pytest.fixture
def detached(cluster, tmp_path):
    """Runs a command to its end."""

    def detached(*words, status=0):
        (folder := tmp_path / uuid.uuid4().hex).mkdir()
        env = cluster.env | {"KVFERRY_SECRET": "open-sesame"}
        command = stack.enter_context(Command(words, folder, env))
        assert command.wait_exit(120) == status and "Traceback" not in command.output, (
            command.output
        )
        assert command.family() == []
        return command

    with ExitStack() as stack:
        yield detached
    assert count_tries_to_leave() == 0


def test_a_detached_fleet_outlives_its_command_and_every_node_but_the_head(
    cluster, detached, tmp_path
):
    config = tmp_path / "fleet.yaml"
    config.write_text(
        "ray: true\nport: 0\nlog-dir: logs\nmax-body-bytes: 99\nengine-key: hush-hush"
    )
    command = detached("up", "--detach", "--config", config, "--decode-flags", "--seed 7")
    command.wait_serving()
    assert "hush" not in str(cluster.nodes[HEAD].server_of(command.url).cmdline())
    assert any("--seed" in one.cmdline() for one in cluster.engine_processes())
    large = httpx.post(f"{command.url}/v1/completions", json={"prompt": "a" * 99}, trust_env=False)
    assert large.status_code == 413
    assert "is already running" in detached(*DETACH, status=1).output
    assert "no fleet named 'other'" in detached("down", "--name=other", status=1).output

    for host in list(cluster.nodes)[1:]:
        cluster.remove(host)
    added = set(cluster.add_nodes(2))
    wait_until(lambda: set().union(*ready_hosts(command).values()) == added, "new engines", 120)
    body = {"model": "fake", "prompt": "a"}
    httpx.post(f"{command.url}/v1/completions", json=body, trust_env=False).raise_for_status()
    assert "decode-0 was lost" in detached("logs").output

    assert "Stopping once requests in flight end" in detached("down").output
    assert "got SIGTERM" in (tmp_path / "logs/decode-0.log").read_text()
    assert cluster.engine_processes() == []
    assert_not_logged("open-sesame", cluster.home, tmp_path)


def test_a_detached_fleet_that_has_ended_says_why_and_frees_its_name(cluster, detached):
    assert "must be JSON like" in detached(*DETACH, "--ray-bundle=8", status=1).output
    command = detached(*DETACH)
    command.wait_serving()
    cluster.nodes[HEAD].server_of(command.url).kill()
    wait_until(lambda: not cluster.engine_processes(), "the engines to end", 120)
    assert "killed by SIGKILL" in detached("logs", status=1).output
    detached(*DETACH)
    detached("down")
