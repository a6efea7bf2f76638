"""Other ways to run a real engine either hand off, or are refused by name."""

import subprocess
import sys

import httpx
import pytest

from tests.launch.command import Command
from tests.support.engines import EngineExited
from tests.support.handoffs import connector
from tests.support.isolation import run_isolated
from tests.support.waiting import wait_until


@pytest.mark.slow
def test_fixed_roles(start, pair_with, fresh):
    producer, consumer = start(kv=connector("kv_producer")), start(kv=connector("kv_consumer"))
    pair = pair_with(prefill=producer, decode=consumer)
    with pair.succeeding(99):
        pair.hand_off(fresh(100))

    pair = pair_with(prefill=consumer)
    with pair.expecting(0, pulls={}, offers={}):
        assert pair.offer(fresh()) is None

    pair = pair_with(decode=producer)
    with pair.expecting(0, pulls={"role": 1}, offers={"cancelled": 1}):
        pair.hand_off(fresh())


@pytest.mark.long
def test_status_names_another_block_size_before_any_request(start, pair, tmp_path):
    prefill = start("--block-size", 64).wait_ready()
    words = ["router", "--prefill", prefill.url, "--decode", pair.decode.url, "--port", 0]
    with Command(words, tmp_path) as router:
        url = router.wait_for(r"serving at (\S+)/v1")[1]
        wait_until(lambda: httpx.get(f"{url}/status").json()["mismatches"], "the mismatch")
        command = [sys.executable, "-m", "kvferry", "status", "--url", url]
        shown = subprocess.run(command, capture_output=True, text=True).stdout
    assert "block_size is 64 on prefill and 32 on decode" in " ".join(shown.split())
    assert prefill.metric("vllm:prompt_tokens_total") == 0


@pytest.mark.long
@pytest.mark.usefixtures("cpu_vllm")
def test_data_parallel_ranks(models, tmp_path):
    run_isolated("tests.engines.vllm.real.data_parallel", models.llama(), tmp_path)


@pytest.mark.slow
def test_a_misspelt_setting_is_refused(start):
    with pytest.raises(EngineExited, match="unknown field `lease`"):
        start(kv=connector(lease=5)).wait_ready()
