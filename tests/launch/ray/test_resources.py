"""`kvferry up --ray` as far as it goes without Ray. `test_isolated.py` runs the rest."""

import json
import sys

import pytest

from kvferry.cli.app import fill_ray_address
from kvferry.errors import ConfigError
from kvferry.launch import UpOptions
from kvferry.launch.engines import ENGINES
from kvferry.launch.machine import Machine
from kvferry.launch.ray import resources
from kvferry.launch.ray.actor import plan_on_node
from tests.cli.running import run

NODE = "127.0.0.9"


@pytest.mark.parametrize(
    ("given", "filled"),
    [
        ("up --ray", "up --ray=auto"),
        ("up --ray org/model", "up --ray=auto org/model"),
        ("up --ray --host=localhost:1", "up --ray=auto --host=localhost:1"),
        ("up --ray head:6379 org/model", None),
        ("up --ray [::1]:6379", None),
        ("up --ray auto", None),
        ("bench --ray", None),
        ("", None),
    ],
)
def test_the_address_may_be_left_out(given, filled):
    assert fill_ray_address(given.split()) == (filled or given).split()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Ray is not installed"),
        ("ray://localhost:10001", "is not the HOST:PORT"),
        ("127.0.0.1", "is not the HOST:PORT"),
        ("localhost:99999", "is not the HOST:PORT"),
        ("local", "is not the HOST:PORT"),
        ("--ray-bundle CPU=8", "must be JSON like"),
        ("--ray-wait 0", "--ray-wait"),
        ("--capture 1", "set KVFERRY_SECRET"),
        ("-- --port 1", "--port cannot be passed to the engines"),
    ],
)
def test_mistakes_are_named_before_ray_is_asked(monkeypatch, words, message):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    code, output = run("up", "--ray", *words.split())
    assert code != 0 and message in output


def test_the_address_of_the_environment_is_checked_too(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setenv("RAY_ADDRESS", "http://localhost:8265")
    assert "'http://localhost:8265' is not the HOST:PORT" in run("up", "--ray")[1]


def test_rays_options_need_ray():
    code, output = run("up", "--ray-wait", "5")
    assert code == 2 and "they need --ray" in output


@pytest.mark.parametrize("amount", ["-1", "true", '"1"', "NaN", "Infinity", "1e-9", "9" * 400])
def test_a_bundle_holds_only_amounts(amount):
    with pytest.raises(ConfigError, match="must be JSON like"):
        resources.read_bundle(f'{{"CPU": {amount}}}')


@pytest.mark.parametrize(
    ("text", "on_gpus", "bundle"),
    [
        ("{}", False, {"CPU": 2}),
        ("{}", True, {"CPU": 2, "GPU": 2}),
        ('{"GPU": 0, "CPU": 8}', True, {"CPU": 8}),
        ('{"GPU": 4, "fast": 0.5}', False, {"CPU": 2, "GPU": 4, "fast": 0.5}),
    ],
)
def test_the_users_bundle_goes_over_the_default(text, on_gpus, bundle):
    assert resources.choose_bundle(2, resources.read_bundle(text), on_gpus) == bundle


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"GPU": 2.5}', "whole GPUs"), ('{"GPU": 1}', "need 2 GPUs"), ('{"CPU": 0}', "no resource")],
)
def test_a_bundle_that_no_engine_could_run_in_is_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        resources.choose_bundle(2, resources.read_bundle(text), on_gpus=False)


@pytest.mark.parametrize(
    ("engine", "flags"), [("vllm", "-tp 2 -pp 3"), ("sglang", "--tp-size 2 --dp-size 3")]
)
def test_ranks_are_counted_as_the_engine_does(engine, flags):
    plans = ENGINES[engine].plan_engines(UpOptions(engine_flags=flags.split()), Machine(1), {})
    assert [plan.ranks for plan in plans] == [6, 6]


def test_a_shortage_counts_whole_bundles_on_each_node():
    nodes = [{"CPU": 8, "GPU": 3}, {"CPU": 8, "GPU": 3}, {"CPU": 8}]
    small = resources.explain_shortage([{"CPU": 1, "GPU": 2}] * 3, 2, nodes)
    assert "has 24 CPU and 6 GPU in all" in small and "room for 2" in small
    assert "Other work holds" in resources.explain_shortage([{"CPU": 1, "GPU": 2}] * 2, 1, nodes)
    mixed = resources.explain_shortage([{"GPU": 1}, {"GPU": 1}, {"GPU": 4}], 2, nodes)
    assert "2 with 1 GPU, and 1 with 4 GPU" in mixed and "room for 2" in mixed


def test_a_request_has_the_engines_settings_but_not_this_hosts():
    sent = {"KVFERRY_SECRET": "sesame", "VLLM_LOGGING_LEVEL": "DEBUG", "HF_TOKEN": "sesame"}
    sent |= dict.fromkeys(["NCCL_DEBUG", "UCX_MEMTYPE_CACHE", "UCX_NET_DEVICES", "HF_ENDPOINT"], "")
    kept = dict.fromkeys(["PATH", "VLLM_HOST_IP", "KVFERRY_CACHE_DIR", "HF_TOKEN_PATH"], "here")
    kept |= dict.fromkeys(["HF_HOME", "HF_HUB_CACHE", "NCCL_TOPO_FILE", "NCCL_HOSTID"], "here")
    kept |= dict.fromkeys(["KVFERRY_API_KEY", "KVFERRY_ENGINE_KEY"], "the router's")
    options = UpOptions(prefill=2, decode=3, engine_flags=["--api-key=sesame"])
    request = resources.make_request(options, "decode", sent | kept, {"CPU": 1})
    assert request.env == sent and "sesame" not in repr(request)
    assert request.options.counts == {"prefill": 0, "decode": 1, "capture": 0}


def test_a_node_keeps_the_names_of_its_network_devices():
    own = {"NCCL_SOCKET_IFNAME": "eth1", "NCCL_DEBUG": "WARN"}
    sent = {"NCCL_SOCKET_IFNAME": "eth0", "NCCL_DEBUG": "INFO", "UCX_NET_DEVICES": "mlx5_0:1"}
    assert resources.node_environment(own, sent) == sent | {"NCCL_SOCKET_IFNAME": "eth1"}


@pytest.fixture
def node_plan(monkeypatch):
    """On a node whose engine can use the GPUs that it is shown."""

    def inspect(env):
        return Machine(64, tuple(filter(None, env["CUDA_VISIBLE_DEVICES"].split(","))))

    def plan(bundle, gpus):
        request = resources.make_request(options, "decode", {"KVFERRY_SECRET": "sesame"}, bundle)
        return plan_on_node(request, NODE, gpus)

    options = UpOptions(engine_flags=["-tp", "2"])
    monkeypatch.setitem(ENGINES, "vllm", ENGINES["vllm"]._replace(inspect_machine=inspect))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,4,6")
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    monkeypatch.delenv("VLLM_CPU_OMP_THREADS_BIND", raising=False)
    return plan


def test_an_engine_listens_on_its_node_and_keeps_to_its_cores(node_plan):
    plan = node_plan({"CPU": 8}, gpus=[])
    command = plan.command(8100)
    settings = json.loads(command[command.index("--kv-transfer-config") + 1])
    assert command[command.index("--host") + 1] == NODE
    assert settings["kv_connector_extra_config"]["host"] == NODE
    assert (plan.env["OMP_NUM_THREADS"], plan.env["CUDA_VISIBLE_DEVICES"]) == ("4", "")
    assert plan.env["KVFERRY_SECRET"] == "sesame" and "sesame" not in " ".join(command)


def test_an_engine_gets_the_gpus_that_ray_gave_its_actor(node_plan):
    assert node_plan({"GPU": 2}, gpus=[4, 6]).env["CUDA_VISIBLE_DEVICES"] == "4,6"
    with pytest.raises(ConfigError, match="cannot use the GPUs"):
        node_plan({"GPU": 2}, gpus=[])
