"""Engines whose roles have different flags, and so different numbers of ranks."""

import itertools
from collections import Counter

import pytest

from kvferry.errors import ConfigError
from kvferry.launch import ENGINES, UpOptions
from kvferry.launch.machine import Machine

TP = {"vllm": "-tp", "sglang": "--tp"}


def plan(engine, sizes=(2, 4), gpus=0, cores=12, **options):
    flags = {"prefill": [TP[engine], str(sizes[0])], "decode": [TP[engine], str(sizes[1])]}
    machine = Machine(cores, tuple(map(str, range(gpus))))
    return ENGINES[engine].plan_engines(UpOptions(role_flags=flags, **options), machine, {})


def devices(one):
    return one.env["CUDA_VISIBLE_DEVICES"].split(",")


def value(one, flag):
    return ENGINES["vllm"].read_flags([w for w in one.flags if w.startswith(flag)]).value(flag)


@pytest.mark.parametrize("engine", ENGINES)
def test_each_role_gets_its_own_number_of_gpus(engine):
    plans = plan(engine, gpus=8, prefill=2, engine_flags=[TP[engine], "8"])
    assert ["".join(devices(one)) for one in plans] == ["45", "67", "0123"]
    assert [(one.ranks, one.wave) for one in plans] == [(2, 0), (2, 0), (4, 0)]
    with pytest.raises(ConfigError, match="need 4 GPUs, and 3 can be used"):
        plan(engine, gpus=3)


def test_no_gpu_is_shared_without_need_or_given_out_twice_over():
    for gpus, *sizes, prefill, decode in itertools.product((4, 5, 8), *[(1, 2, 3, 4)] * 4):
        plans = plan("vllm", sizes, gpus, prefill=prefill, decode=decode)
        memory, starts = Counter(), Counter()
        for one in plans:
            assert len(set(devices(one))) == one.ranks
            for gpu in devices(one):
                memory[gpu] += float(value(one, "--gpu-memory-utilization") or 0.9)
                starts[gpu, one.wave] += 1
        assert max(memory.values()) < 0.905 and max(starts.values()) == 1
        if sum(one.ranks for one in plans) <= gpus:
            assert {one.wave for one in plans} == {0}


def test_sglang_engines_that_share_gpus_take_their_part_of_what_is_left():
    plans = plan("sglang", gpus=4, prefill=2)
    assert [value(one, "--mem-fraction-static") for one in plans] == ["0.667", "0.667", "0.4"]


@pytest.mark.parametrize("engine", ENGINES)
def test_each_rank_gets_an_equal_share_of_the_cores(engine, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(12))
    plans = plan(engine)
    assert [one.env["OMP_NUM_THREADS"] for one in plans] == ["2", "2"]
    if engine == "sglang":
        bound = [one.env["SGLANG_CPU_OMP_THREADS_BIND"] for one in plans]
        assert bound == ["0,1|2,3", "4,5|6,7|8,9|10,11"]


def test_a_roles_flags_replace_the_defaults_of_that_role_only():
    options = UpOptions(role_flags={"decode": ["--max-model-len=9", "--no-enforce-eager"]})
    prefill, decode = ENGINES["vllm"].plan_engines(options, Machine(2), {})
    assert [value(one, "--max-model-len") for one in (prefill, decode)] == ["auto", "9"]
    assert ["--enforce-eager" in one.flags for one in (prefill, decode)] == [True, False]


def test_engines_are_given_the_endpoint_for_traces():
    flag = "--otlp-traces-endpoint=http://127.0.0.1:1"
    vllm, sglang = (plan(one, otlp_traces_endpoint=flag.partition("=")[2])[1] for one in ENGINES)
    assert flag in vllm.flags and vllm.env["OTEL_SERVICE_NAME"] == "vllm-decode"
    assert {flag, "--enable-trace"} <= set(sglang.flags)
