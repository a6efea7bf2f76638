"""Bad options, and a real router in front of stubs that fail when told to."""

import asyncio
import json
import sys
from contextlib import ExitStack

import pytest

from kvferry.bench.ports import port_of, reserve_ports
from tests.cli.running import run
from tests.router.sglang_stubs import SglangRig, SglangStub
from tests.router.stubs import DONE, Rig, Stub, answer, drop, stream

TOKEN = b'data: {"choices":[{"index":0,"text":"a","finish_reason":null}]}\n\n'
LAST = TOKEN.replace(b"null", b'"length"')
LOAD = "--prompt-tokens", 20, "--output-tokens", 2, "--requests", 3, "--rounds", 2


def usage(tokens):
    return b'data: {"choices":[],"usage":{"completion_tokens":%d}}\n\n' % tokens


async def count_pull(stub, request, pulls):
    stub.pulls += pulls
    stub.metrics = (
        f'kvferry_pulls_total{{outcome="ok"}} {stub.pulls}\n'
        f'kvferry_pulled_bytes_total{{transport="tcp"}} {1000 * stub.pulls}\n'
    )
    return await stream(TOKEN, LAST, usage(2), DONE)(request)


class Counting(Stub):
    """Counts a pull for each ticket that it gets."""

    pulls = 0

    async def behave(self, request):
        body = await request.json()
        if not body.get("stream"):
            return await super().behave(request)
        return await count_pull(self, request, "ticket" in body.get("kv_transfer_params", {}))


@pytest.fixture(autouse=True)
def elsewhere(monkeypatch, tmp_path):
    """In a folder of its own, and without matplotlib."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)


@pytest.fixture
async def rig():
    async with Rig() as rig:
        rig.new_stub = Counting
        await rig.start(resume=False)
        yield rig


def bench(rig, *words):
    return asyncio.to_thread(run, "bench", "--url", rig.url, *LOAD, *words)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--url nowhere", "is not a URL like"),
        ("--url {url}", "cannot read the status of a router at"),
        ("--url {url} --chaos", "and not both"),
        ("--url {url} --faults 3", "--faults: it needs --chaos"),
        ("--url {url} --engine sglang", "--engine: it needs --chaos"),
        ("--chaos --rates 1", "--rates: it needs --url"),
        ("--url {url} -- --dtype half", "flags for engines need --chaos"),
        ("--url {url} --rates 1;2", "is not numbers with commas"),
        ("--url {url} --rates 1,nan", "--rates must be from"),
        ("--url {url} --gap-limit 0", "--gap-limit must be above 0"),
        ("--url {url} --json missing/a.json", "--json: cannot write"),
        ("--url {url} --plot a.txt", "--plot must end in .png"),
        ("--url {url} --plot a.png", "the plot needs matplotlib: pip install matplotlib"),
    ],
)
def test_mistakes_are_named(words, message):
    with ExitStack() as stack:
        url = f"http://127.0.0.1:{port_of(reserve_ports(1, stack)[0])}"
        status, output = run("bench", *words.format(url=url).split())
    assert status != 0 and message in output


async def test_a_run_without_matplotlib_has_its_table_and_json(rig, tmp_path):
    status, output = await bench(rig, "--rates", "200,100", "--json", "report.json")
    assert status == 0 and "a table only, as the plot needs matplotlib" in output
    assert [path.name for path in tmp_path.iterdir()] == ["report.json"]
    report = json.loads((tmp_path / "report.json").read_text())
    rows = [(row["rate"], row["side"], row["requests"]) for row in report["rows"]]
    assert rows == [(rate, side, 6) for rate in (100, 200) for side in ("divided", "undivided")]
    assert (report["pulls"], report["pulled_bytes"]) == ({"ok": 12}, {"tcp": 12000})
    assert report["verdict"] in output and rig.prefill.pulls == 0
    bodies = rig.prefill.bodies + rig.decode.bodies
    prompts = [tuple(body["prompt"]) for body in bodies if body.get("stream")]
    assert len(set(prompts)) == len(prompts) == 2 * (4 + 12)


async def test_a_burst_finds_the_rates(rig):
    status, output = await bench(rig, "--rounds", 1)
    assert status == 0 and "throughput in a burst" in output and output.count("  aggregated ") == 4


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (answer(400, {"error": "too long"}), "status 400"),
        (answer(401, {}), "--engine-key"),
        (stream(LAST, usage(1), DONE), "1 tokens came, not 2"),
        (stream(TOKEN, b'data: {"error":"broken"}\n\n'), "an error in the stream"),
        (stream(TOKEN, drop), "the connection broke"),
    ],
)
async def test_a_failed_warm_up_ends_the_run(rig, act, message):
    rig.decode.script.append(act)
    status, output = await bench(rig)
    assert status == 1 and message in output and f"kvferry doctor --url {rig.url}" in output


async def test_an_unknown_model(rig):
    status, output = await bench(rig, "other")
    assert status == 1 and "no ready prefill or decode engine for other, only for stub" in output


class CountingSglang(SglangStub):
    pulls = 0

    async def behave(self, request):
        body = await request.json()
        assert "bootstrap_room" in body, "it cannot serve alone"
        if not body.get("stream"):
            return await answer(200, {"choices": []})(request)
        return await count_pull(self, request, 1)


async def test_sglang_is_measured_through_the_router_and_not_compared(tmp_path):
    modes = iter(["prefill", "decode"])
    async with SglangRig() as rig:
        rig.new_stub = lambda host: CountingSglang(host, next(modes), {})
        await rig.start(resume=False)
        status, output = await bench(rig, "--rounds", 1, "--json", "report.json")
    assert status == 0 and "The disaggregated throughput in a burst" in output
    report = json.loads((tmp_path / "report.json").read_text())
    assert [row["side"] for row in report["rows"]] == ["divided"] * 4
    assert report["pulls"] == {"ok": 12} and report["verdict"].startswith("No comparison")
