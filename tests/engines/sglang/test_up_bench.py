"""`kvferry bench` on real SGLang engines, which it or `kvferry up` starts."""

import json

import httpx
import pytest

from kvferry.utils.prometheus import read_samples
from tests.cli.running import doctor, run
from tests.launch.command import Command
from tests.support.sglang import PYTHON

pytestmark = [pytest.mark.long, pytest.mark.skipif(not PYTHON.exists(), reason="no `make sglang`")]

WARM_UPS, REQUESTS, ROUNDS, PROMPT_TOKENS = 4, 5, 2, 300


def on_sglang(folder, words):
    name, *rest = words.split()
    words = [name, "--engine", "sglang", "--log-dir", "logs", *rest]
    return Command(words, folder, program=(PYTHON, "-m", "kvferry"))


def test_the_benchmark_reports_what_the_engines_counted(models, tmp_path):
    load = f"--prompt-tokens {PROMPT_TOKENS} --output-tokens 4 --requests {REQUESTS}"
    load += f" --rounds {ROUNDS} --rates 5 --first-token-limit 100 --gap-limit 100"
    files = "--json", tmp_path / "report.json", "--plot", tmp_path / "plot.svg"
    with on_sglang(tmp_path, f"up {models.llama()} --port 0") as up:
        up.wait_serving()
        status, output = run("bench", "--url", up.url, *load.split(), *files)
        text = httpx.get(f"{up.engines()[1]['url']}/metrics").text
    assert status == 0 and "No comparison" in output, output
    assert "disaggregated, p99" in files[3].read_text()

    def counted(name):
        return sum(sample.value for sample in read_samples(text, f"kvferry_{name}_total"))

    report, measured = json.loads(files[1].read_text()), ROUNDS * REQUESTS
    assert [(row["side"], row["requests"]) for row in report["rows"]] == [("divided", measured)]
    assert report["pulls"] == {"ok": measured} and counted("pulls") == WARM_UPS + measured
    assert counted("pulled_tokens") == PROMPT_TOKENS * counted("pulls")
    assert report["pulled_bytes"] == {"shm": counted("pulled_bytes") / counted("pulls") * measured}


@pytest.mark.timeout(900)
def test_a_chaos_run_loses_nothing(models, tmp_path):
    kinds = ["kill", "freeze-core", "freeze-server", "corrupt", "cut-link", "drain", "hang-up"]
    words = f"bench --chaos {models.llama()} --requests 40 --faults 7 --kinds {','.join(kinds)}"
    words += " --freeze 7 --cut-link 1 --cache-blocks 768 --json report.json -- --api-key sesame"
    with on_sglang(tmp_path, words) as command:
        assert command.wait_exit(timeout_s=880) == 0, command.output
        assert command.family() == []
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["right"] == report["requests"] >= 40 and report["abandoned"] > 0
    assert report["pulled_bytes"] > 0 and report["failed_pulls"]["checksum"] == 1
    assert report["retries"] + report["resumes"] >= 4
    rows = report["by_fault"]
    assert [(rows[kind]["faults"], rows[kind]["never_out"]) for kind in kinds] == [(1, 0)] * 7


@pytest.mark.timeout(900)
def test_up_gives_each_role_its_own_tp_size(models, tmp_path):
    with on_sglang(tmp_path, f"up {models.llama()} --port 0 --decode-flags --tp=2") as up:
        up.wait_serving(timeout_s=800)
        assert doctor("--url", up.url, "--timeout", 120).troubles == []
        prefill, decode = (engine["url"] for engine in up.engines())
        sizes = [httpx.get(f"{url}/server_info").json()["tp_size"] for url in (prefill, decode)]
        pulled = read_samples(httpx.get(f"{decode}/metrics").text, "kvferry_pulled_bytes_total")
        assert sizes == [1, 2] and sum(sample.value for sample in pulled) > 0
