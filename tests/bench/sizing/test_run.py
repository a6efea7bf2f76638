"""`--trace` and `--find-split` through a real router, before stubs that fail when told to."""

import asyncio
import json
import signal
import sys
from pathlib import Path

import httpx
import pytest

from kvferry.transfer.secret import load_secret
from tests.bench.compare.test_run import TOKEN, Counting
from tests.bench.traces.samples import mooncake
from tests.cli.running import run
from tests.launch.command import Command
from tests.router.sglang_stubs import SglangRig
from tests.router.stubs import Rig, answer, hang, stream, until

SECRET = "the secret of the sizing tests"
LOAD = "--prompt-tokens", 20, "--output-tokens", 2, "--requests", 3
LISTED = ["prefill", "decode", "decode"]


@pytest.fixture(autouse=True)
def in_a_thread(monkeypatch, tmp_path):
    """In a folder of its own, without matplotlib, and without signals."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr("kvferry.bench.sizing.run.on_stop_signals", lambda _: None)
    monkeypatch.setattr("kvferry.bench.sizing.run._WATCH_S", 0)
    monkeypatch.setenv("KVFERRY_SECRET", SECRET)


@pytest.fixture
async def rig():
    async with Rig() as rig:
        rig.new_stub = Counting
        await rig.start(decode=2, resume=False, secret=SECRET.encode())
        yield rig


def bench(rig, *words):
    return asyncio.to_thread(run, "bench", "--url", rig.url, *words)


def roles(rig):
    return [engine.role for engine in rig.pool.engines]


def on_last_split(rig, act):
    """The last engine acts so in the split 2:1, which no warm-up has."""
    stub, behave = rig.decodes[1], rig.decodes[1].behave

    def choose(request):
        return (act if roles(rig) == ["prefill", "prefill", "decode"] else behave)(request)

    stub.behave = choose


async def test_every_split_is_measured_and_the_roles_are_as_before(rig, tmp_path):
    await asyncio.to_thread(run, "role", rig.decodes[0].url, "prefill", "--url", rig.url)
    flags = "--rates", 200, "--rounds", 2, "--json", "report.json"
    status, output = await bench(rig, "--find-split", *LOAD, *flags)
    assert status == 0 and "have their roles back" in output, output
    rows = json.loads((tmp_path / "report.json").read_text())["rows"]
    assert [(row["prefill"], row["requests"], row["handoffs"]) for row in rows] == [
        (0, 6, 0),
        (1, 6, 6),
        (2, 6, 6),
    ]
    assert [engine.orders.role.role for engine in rig.pool.engines] == ["", "prefill", ""]
    bodies = [body for stub in (rig.prefill, *rig.decodes) for body in stub.bodies]
    prompts = [tuple(body["prompt"]) for body in bodies if body.get("stream")]
    assert len(set(prompts)) == len(prompts) == 2 * 6 + 18


async def test_without_flags_a_burst_finds_the_rate_and_the_number_of_requests(rig, monkeypatch):
    monkeypatch.setattr("kvferry.bench.sizing.run.REQUESTS_PER_ENGINE", 1)
    monkeypatch.setattr("kvferry.bench.sizing.run._TRIAL_S", 1e6)
    monkeypatch.setattr("kvferry.bench.sizing.run._MAX_REQUESTS", 5)
    monkeypatch.setattr("kvferry.bench.sizing.search.MAX_RATES", 1)
    status, output = await bench(rig, "--find-split", *LOAD[:4], "--rounds", 1, "--json", "out")
    assert status == 0 and "throughput in a burst" in output, output
    assert [row["requests"] for row in json.loads(Path("out").read_text())["rows"]] == [5] * 3


async def test_a_trace_alone_needs_no_secret_and_changes_no_role(rig, tmp_path, monkeypatch):
    monkeypatch.setenv("KVFERRY_SECRET", "another")
    (tmp_path / "trace").write_text(mooncake())
    flags = "--speed", 200, "--output-scale", 0.01, "--rounds", 1
    status, output = await bench(rig, "--trace", "trace", *flags)
    assert status == 0 and "recorded at 0.5 req/s" in output and "100   200x" in output, output
    assert [len(body["prompt"]) for body in rig.prefill.bodies[6:]].count(600) == 1
    status, output = await bench(rig, "--find-split", *LOAD)
    assert status == 1 and "KVFERRY_SECRET" in output
    assert not any(engine.orders.role.version for engine in rig.pool.engines)


@pytest.mark.parametrize(("min_handoff_tokens", "warm_up_tokens"), [(0, 4096), (5000, 6000)])
async def test_the_warm_up_has_long_prompts_only_if_no_shorter_are_handed_off(
    monkeypatch, min_handoff_tokens, warm_up_tokens
):
    monkeypatch.setattr("kvferry.bench.compare.fleet.METRICS_LAG_S", 0)
    async with Rig() as rig:
        rig.new_stub = Counting
        await rig.start(resume=False, min_handoff_tokens=min_handoff_tokens, overlap_tokens=0)
        rows = "2023-11-16 18:17:03.98,6000,2\n2023-11-16 18:17:04.98,7,2\n"
        Path("trace").write_text(f"TIMESTAMP,ContextTokens,GeneratedTokens\n{rows}")
        status, output = await bench(rig, "--trace", "trace", "--rates", 200, "--rounds", 1)
        assert status == 0, output
        lengths = [len(body["prompt"]) for body in rig.prefill.bodies]
        assert lengths[:5] == [warm_up_tokens] * 4 + [6000]


async def test_an_engine_that_cannot_decode_ends_the_run_with_the_roles_back(rig):
    behave = rig.prefill.behave

    async def as_a_producer(request):
        act = answer(400, {}) if (await request.json()).get("stream") else behave
        return await act(request)

    rig.prefill.behave = as_a_producer
    status, output = await bench(rig, "--find-split", *LOAD)
    assert status == 1 and "kv_both" in output and "have their roles back" in output, output
    assert roles(rig) == LISTED


async def test_if_the_router_is_gone_it_says_how_to_put_the_roles_back(rig):
    on_last_split(rig, hang)
    running = asyncio.create_task(bench(rig, "--find-split", *LOAD, "--splits", 2, "--rates", 200))
    await until(lambda: roles(rig)[:2] == ["prefill"] * 2 and rig.decodes[1].active)
    await rig.server.aclose()
    status, output = await running
    assert status == 1 and "NOT PUT BACK" in output, output
    assert f"kvferry role {rig.decodes[0].url} decode --url {rig.url}" in output


async def test_an_engine_that_leaves_ends_the_run(rig, monkeypatch):
    async def drain_another(request):
        rig.pool.engines[0].draining = True
        return await Counting.behave(rig.decodes[1], request)

    monkeypatch.setattr("kvferry.bench.sizing.roles.SETTLE_S", 0)
    on_last_split(rig, drain_another)
    status, output = await bench(rig, "--find-split", *LOAD, "--splits", 2, "--rates", 200)
    assert status == 1 and f"the fleet changed during the run: see {rig.prefill.url}" in output
    assert roles(rig) == LISTED


async def another_client(rig, client):
    """Its request hangs on the first decode engine that it gets."""
    for stub in rig.decodes:
        stub.script.append(stream(TOKEN, hang))
    body = {"model": "stub", "prompt": [1] * 20, "stream": True}
    request = client.build_request("POST", f"{rig.url}/v1/completions", json=body)
    response = await client.send(request, stream=True)
    for stub in rig.decodes:
        stub.script.clear()
    return response


async def test_a_fleet_with_traffic_is_not_relabelled_and_a_replay_warns(rig, tmp_path):
    (tmp_path / "trace").write_text(mooncake())
    async with httpx.AsyncClient() as client:
        await another_client(rig, client)
        status, output = await bench(rig, "--find-split", *LOAD, "--rates", 200)
        assert status == 1 and "serving other clients" in output, output
        assert not any(engine.orders.role.version for engine in rig.pool.engines)
        flags = "--speed", 200, "--output-scale", 0.01, "--rounds", 1
        status, output = await bench(rig, "--trace", "trace", *flags)
        assert status == 0 and "WARNING: the engines are serving other clients" in output, output


@pytest.mark.parametrize("state", ["running", "waiting"])
async def test_a_fleet_that_serves_through_another_router_is_not_relabelled(rig, state):
    rig.decodes[1].metrics = f'vllm:num_requests_{state}{{engine="0"}} 1.0\n'
    status, output = await bench(rig, "--find-split", *LOAD, "--rates", 200)
    assert status == 1 and "serving other clients" in output, output
    assert not any(engine.orders.role.version for engine in rig.pool.engines)


async def test_traffic_that_begins_during_the_search_ends_it(rig, monkeypatch):
    async def once_relabelled(*_):
        return roles(rig) == ["prefill", "prefill", "decode"]

    monkeypatch.setattr("kvferry.bench.sizing.run.is_busy", once_relabelled)
    monkeypatch.setattr("kvferry.bench.sizing.run._IDLE_S", 0)
    status, output = await bench(rig, "--find-split", *LOAD, "--splits", 2, "--rates", 200)
    assert status == 1 and "other clients have begun" in output and roles(rig) == LISTED, output


async def test_a_trial_that_rules_out_a_verdict_is_the_last(rig):
    on_last_split(rig, answer(400, {}))
    status, output = await bench(rig, "--find-split", *LOAD, "--rates", "200,300")
    assert status == 1 and output.count("FAILED") == 1 and "Round 2" not in output, output
    assert roles(rig) == LISTED


async def test_a_speed_that_would_never_end_is_refused_before_any_request(rig, tmp_path):
    (tmp_path / "trace").write_text(mooncake([(0, 9, 9, []), (1e9, 9, 9, [])]))
    status, output = await bench(rig, "--trace", "trace", "--speed", 1)
    assert status == 1 and "--speed times the recorded" in output and not rig.prefill.bodies


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
async def test_a_signal_puts_the_roles_back(rig, tmp_path, number):
    on_last_split(rig, hang)
    words = "bench", "--url", rig.url, "--find-split", *LOAD, "--splits", 2, "--rates", 200
    with Command(words, tmp_path) as command:
        await until(lambda: roles(rig)[:2] == ["prefill"] * 2 and rig.decodes[1].active, 120)
        if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
            pytest.skip("under nohup, the command ignores it too")
        command.process.send_signal(number)
        assert await asyncio.to_thread(command.process.wait, 60) == 130
    assert roles(rig) == LISTED and "have their roles back" in command.output


@pytest.mark.parametrize(
    ("senders", "message"), [([1, 0, 1], "cannot prefill"), ([2, None, 4], "equally many ranks")]
)
async def test_unlike_engines_are_refused(rig, monkeypatch, senders, message):
    sizes = ({"kv_senders": count} for count in senders)
    monkeypatch.setattr("kvferry.router.admin.engines._size", lambda _: next(sizes))
    status, output = await bench(rig, "--find-split", *LOAD)
    assert status == 1 and message in output
    assert not any(engine.orders.role.version for engine in rig.pool.engines)


async def test_sglang_is_refused():
    async with SglangRig() as rig:
        await rig.start(resume=False)
        status, output = await bench(rig, "--find-split")
    assert status == 1 and "cannot relabel SGLang engines" in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--speed 2", "--speed: it needs --trace"),
        ("--splits 1", "--splits: it needs --find-split"),
        ("--find-split --splits 1.5", "is not numbers with commas"),
        ("--find-split --splits 3", "--splits must be from 0 to 2"),
        ("--trace t --prompt-tokens 9", "a trace has its own lengths"),
        ("--trace t --speed 2 --rates 1", "and not both"),
        ("--trace t --length-scale nan", "--length-scale must be from"),
        ("--trace t", "cannot read t"),
    ],
)
async def test_mistakes_are_named(rig, words, message):
    status, output = await bench(rig, *words.split())
    assert status != 0 and message in output


async def test_a_local_fleet_needs_no_secret_set_by_hand(tmp_path, monkeypatch):
    monkeypatch.delenv("KVFERRY_SECRET")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    async with Rig() as rig:
        rig.new_stub = Counting
        await rig.start(resume=False, secret=load_secret().key)  # As `kvferry up` does.
        status, output = await bench(rig, "--find-split", *LOAD, "--rates", 200, "--rounds", 1)
    assert status == 0 and "have their roles back" in output, output
