"""What is decided before anything starts: options, flags, requests and faults."""

import itertools
import json
from collections import Counter

import pytest

from kvferry import launch
from kvferry.bench import KINDS, Options
from kvferry.bench.fault_injection.engines import SETUPS
from kvferry.bench.fault_injection.plan import make_schedule
from kvferry.bench.fault_injection.workload import make_cases, shuffled_forever
from kvferry.cli import main
from kvferry.errors import ConfigError
from kvferry.launch.engines.flags import EngineFlags
from kvferry.launch.engines.vllm import plan_engines
from kvferry.launch.machine import Machine

TRANSFER = "--kv-transfer-config"
EXTRA = f"{TRANSFER}.kv_connector_extra_config"


def setup_of(options, machine=None, env=None):
    return SETUPS[options.engine](options, machine or Machine(2), env or {})


def settings_of(plan):
    return EngineFlags(plan.flags[-2:]).json_object(TRANSFER)["kv_connector_extra_config"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "give --chaos"),
        ("--chaos --decode 0", "--decode"),
        ("--chaos --requests 0", "--requests"),
        ("--chaos --kinds kill,flood", "'flood' is not one of kill, terminate"),
        ("--chaos --engine tgi", "'tgi' is not one of vllm, sglang"),
        ("--chaos --kinds=", "'' is not one of"),
        ("--chaos --freeze nan", "--freeze must be above 0"),
        ("--chaos --cut-link inf", "--cut-link must be above 0"),
        ("--chaos --cache-blocks -1", "--cache-blocks"),
        ("--chaos --cache-blocks 8 -- --num-gpu-blocks-override 9", "and not both"),
        ("--chaos --timeout 0", "--timeout must be above 0"),
        ("--chaos --json missing/report.json", "--json: cannot write"),
        ("--chaos --json .", "--json: cannot write"),
        ("--chaos --log-dir file/logs", "cannot write to the log directory"),
        ("--chaos -- --port 1", "--port cannot be passed to the engines"),
        ("--chaos -- --disable-log-stats", "would hide the metrics"),
        (f"--chaos -- {EXTRA}.transport=shm", "sets the connector's transport itself"),
        (f"--chaos -- {EXTRA}=5", "must be a JSON object"),
        (f"--chaos -- {TRANSFER}.kv_connector=MultiConnector", "as the only connector"),
        ("--chaos -- --kv-offloading-size=1", "as the only connector"),
    ],
)
def test_mistakes_are_named_before_an_engine_starts(words, message, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit) as stop:
        main(["bench", *words.split()])
    output = "".join(capsys.readouterr())
    assert stop.value.code != 0 and message in output and "Starting" not in output


def test_engines_get_the_flags_of_up_and_the_reference_nothing_of_ours():
    flags = ["--max-model-len", "512", f"{EXTRA}.lease_s=5"]
    setup = setup_of(Options("m", engine_flags=flags))
    fleet, reference = setup.engines, setup.reference
    as_up = launch.Options("m", 2, 2, transport="tcp", engine_flags=flags)
    assert fleet == plan_engines(as_up, Machine(2), {})
    assert {"--model=m", "--dtype=float32", "512"} <= set(reference.flags)
    assert "kvferry" not in " ".join(reference.flags).lower()

    wanted = {"transport": "tcp", "lease_s": 5, "port": 7000, "advertised_port": 7100}
    assert wanted.items() <= settings_of(setup.behind_proxy(fleet[0], 7000, 7100)).items()


@pytest.mark.parametrize(
    ("options", "machine", "blocks"),
    [
        (Options(), Machine(2), "7"),
        (Options(), Machine(2, ("0",)), "49"),
        (Options(cache_blocks=0), Machine(2), None),
        (Options(engine_flags=["--max-model-len", "4096"]), Machine(2), None),
        (Options("m"), Machine(2), None),
        (Options("m", cache_blocks=20), Machine(2), "21"),
    ],
)
def test_caches_are_small_if_a_request_is_known_to_fit_or_if_asked(options, machine, blocks):
    setup = setup_of(options, machine)
    flag = "--num-gpu-blocks-override"
    for engine in setup.engines:
        wanted = {f"{flag}={blocks}", "--max-model-len=auto"}
        assert wanted <= set(engine.flags) if blocks else flag not in " ".join(engine.flags)
    assert flag not in " ".join(setup.reference.flags)


def test_prefill_engines_spill_unless_the_user_says_otherwise():
    for flags, spills in (([], True), ([f"{EXTRA}.spill_bytes=0"], False)):
        setup = setup_of(Options("m", engine_flags=flags))
        settings = settings_of(setup.behind_proxy(setup.engines[0], 7000, 7100))
        assert bool(settings["spill_bytes"]) == ("spill" in setup.features) == spills


def test_sglang_engines_are_proxied_and_small_and_the_reference_is_plain():
    flags = ["--tp", "2", "--disaggregation-decode-enable-radix-cache"]
    env = {"KVFERRY_SGLANG": '{"lease_s": 5}'}
    setup = setup_of(Options(engine="sglang", engine_flags=flags), env=env)
    assert [(one.role, one.ranks) for one in setup.engines[1:3]] == [("prefill", 2), ("decode", 2)]
    assert all("--max-total-tokens=768" in one.flags for one in setup.engines)
    settings = json.loads(setup.behind_proxy(setup.engines[0], 7000, 7100).env["KVFERRY_SGLANG"])
    wanted = {"transport": "tcp", "lease_s": 5, "port": 7000, "advertised_port": 7100}
    assert wanted.items() <= settings.items()

    assert {"--tp", "2", "--max-total-tokens=16384"} <= set(setup.reference.flags)
    assert not [flag for flag in setup.reference.flags if "disaggregation" in flag]
    assert "KVFERRY_SGLANG" not in setup.reference.env
    assert {fault.kind for fault in setup.schedule} == set(KINDS) - {"swap-roles"}


@pytest.mark.parametrize(
    ("options", "env", "message"),
    [
        ({"kinds": ["cut", "swap-roles"]}, "", "swap-roles needs engines whose role is not fixed"),
        ({"kinds": ["cut", "kill"], "decode": 1}, "", "kill needs --prefill and --decode of 2"),
        ({"cache_blocks": 9, "engine_flags": ["--max-total-tokens=9"]}, "", "and not both"),
        ({}, '{"transport": "shm"}', "sets the connector's transport itself"),
    ],
)
def test_what_sglang_cannot_do_is_refused(options, env, message):
    with pytest.raises(ConfigError, match=message):
        setup_of(Options(engine="sglang", **options), env={"KVFERRY_SGLANG": env})


def test_a_seed_decides_the_requests_and_the_faults():
    def run(seed):
        cases = itertools.islice(shuffled_forever(seed, make_cases(seed, 500)), 100)
        return [case.body for case in cases], make_schedule(seed, 30, KINDS, 500)

    assert run(1) == run(1)
    assert all(one != other for one, other in zip(run(1), run(2), strict=True))


def test_every_feature_meets_its_apis_streamed_and_not():
    shapes = {(case.feature, case.path, case.streamed) for case in make_cases(0, 500)}
    assert len({shape for shape in shapes if shape[0] != "conversation"}) == (7 + 7 + 3 + 3) * 2
    assert len({path for feature, path, _ in shapes if feature == "conversation"}) == 4


@pytest.mark.parametrize(
    ("flags", "fetches"),
    [
        ([], True),
        (["--enable-prefix-caching"], True),
        (["--no-enable-prefix-caching"], False),
        (["--kv-transfer-config", '{"kv_connector_extra_config":{"share_prefixes":false}}'], False),
    ],
)
def test_fetches_are_required_unless_the_flags_turn_them_off(flags, fetches):
    assert ("fetch" in setup_of(Options(engine_flags=flags)).features) == fetches


def test_faults_are_spread_over_kinds_roles_and_the_load():
    schedule = make_schedule(0, 49, KINDS, 500)
    counts = Counter(fault.kind for fault in schedule)
    assert counts == dict.fromkeys(KINDS, 4) | {"rolling-restart": 1}
    assert len({(fault.kind, fault.role) for fault in schedule}) == 2 * len(KINDS) - 1
    assert {fault.silent for fault in schedule if fault.kind == "cut-link"} == {True, False}
    assert len(make_schedule(0, 3, ["rolling-restart"], 500)) == 3
    starts = [fault.after_requests for fault in schedule]
    assert starts == sorted(set(starts)) and 0 < starts[0] < 20 and 480 < starts[-1] < 500
