"""SGLang engines' flags and environments, for machines that the tests do not have."""

import json

import pytest

from kvferry.errors import ConfigError
from kvferry.launch import UpOptions
from kvferry.launch.engines.sglang import chosen_transport, plan_engines
from kvferry.launch.machine import Machine


def plan(*flags, gpus=(), env=None, **options):
    return plan_engines(UpOptions(engine_flags=flags, **options), Machine(8, gpus), env or {})


def test_cpu_defaults_yield_to_the_user():
    env = {"KVFERRY_SGLANG": '{"lease_s": 60}'}
    prefill, decode = plan("--dtype", "bfloat16", "--tp", "2", transport="tcp", env=env)
    assert {"--disaggregation-mode=prefill", "--device=cpu"} < set(prefill.flags)
    assert "--disaggregation-mode=decode" in decode.flags and "--dtype=float32" not in decode.flags
    assert prefill.env["OMP_NUM_THREADS"] == "2"
    settings = {"transport": "tcp", "host": "127.0.0.1", "lease_s": 60}
    assert json.loads(decode.env["KVFERRY_SGLANG"]) == settings
    address = ["--disaggregation-bootstrap-port=2", "--host", "127.0.0.1", "--port", "1"]
    assert prefill.command(1, 2)[-5:] == address


def test_the_transport_and_the_trust_reach_the_plugin_unless_the_user_sets_them():
    env = {"KVFERRY_SGLANG": '{"quarantine_share": 0.5}'}
    for engine in plan(transport="nixl", trusted_network=True, env=env):
        wanted = {"transport": "nixl", "trusted_network": True, "quarantine_share": 0.5}
        assert wanted.items() < json.loads(engine.env["KVFERRY_SGLANG"]).items()
    assert chosen_transport(UpOptions(), env) == ("auto", False)
    env = {"KVFERRY_SGLANG": '{"transport": "tcp", "trusted_network": false}'}
    assert chosen_transport(UpOptions(trusted_network=True), env) == ("tcp", False)


@pytest.mark.parametrize(
    ("flags", "gpus"),
    [
        ("--tp 2 --pp 2", 4),
        ("--tp 4 --attn-dp-size 2 --attn-cp-size 2 --ep-size 4", 4),
        ("--tp 2 --dcp-size 2", 2),
        ("--dp 2 --pp 2", 4),
    ],
)
def test_only_tp_pp_and_replicas_take_more_gpus(flags, gpus):
    for engine in plan(*flags.split(), gpus=tuple("01234567")):
        assert len(engine.env["CUDA_VISIBLE_DEVICES"].split(",")) == engine.ranks == gpus


def test_each_role_gets_only_its_own_context_parallelism():
    for_prefill = ["--attn-cp-size", "2", "--enable-prefill-cp", "--cp-strategy=zigzag"]
    prefill, decode = plan("--tp=2", *for_prefill, "--decode-context-parallel-size=2")
    assert prefill.flags[-5:] == ["--tp=2", *for_prefill]
    assert decode.flags[-2:] == ["--tp=2", "--decode-context-parallel-size=2"]


def test_ranks_on_a_cpu_get_their_own_cores(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(4, 12)))
    cores = [engine.env["SGLANG_CPU_OMP_THREADS_BIND"] for engine in plan("--pp-size=2")]
    assert cores == ["4,5|6,7", "8,9|10,11"]


def test_only_an_engine_without_replicas_has_its_ranks_rendezvous_in_a_file():
    assert "file://" in str(plan("--tp-size=2")[0].command(1, 2))
    assert "file://" not in str(plan("--data-parallel-size", "2")[0].command(1, 2))


def test_engines_that_share_gpus_get_equal_parts_of_them():
    engines = plan("--tensor-parallel-size=2", gpus=("0", "1", "2", "3"), decode=2)
    assert [one.env["CUDA_VISIBLE_DEVICES"] for one in engines] == ["0,1", "2,3", "0,1"]
    shares = [[flag for flag in one.flags if "mem-fraction" in flag] for one in engines]
    assert shares == [["--mem-fraction-static=0.4"], [], ["--mem-fraction-static=0.667"]]
    assert [one.wave for one in engines] == [0, 0, 1] and "--device=cpu" not in engines[0].flags


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        (["--disaggregation-mode", "null"], {}, "use --prefill and --decode"),
        (["--model-path=m"], {}, "name the model before"),
        ([], {"capture": 1}, "--capture needs vLLM"),
        (["--nnodes", "2"], {}, "runs on one host"),
        ([], {"env": {"KVFERRY_SGLANG": '{"lease": 1}'}}, "unknown field `lease`"),
        ([], {"env": {"KVFERRY_SGLANG": "[]"}}, "must be a JSON object"),
    ],
)
def test_mistakes_are_named(flags, options, message):
    with pytest.raises(ConfigError, match=message):
        plan(*flags, **options)
