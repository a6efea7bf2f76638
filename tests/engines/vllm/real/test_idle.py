"""No process of a real engine spins while it holds an offer or waits for a pull."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.engines.vllm.real.pair import call_workers
from tests.support.handoffs import Proxy, connector
from tests.support.waiting import wait_until

SHAPES = [
    pytest.param((), id="one"),
    pytest.param(("--tensor-parallel-size", 2), id="tp2", marks=pytest.mark.long),
    pytest.param(("--pipeline-parallel-size", 2), id="pp2", marks=pytest.mark.long),
]


def is_asleep(engine):
    """A process that spins is always runnable, however busy the machine is."""
    processes, asleep = psutil.Process(engine.pid).children(recursive=True), 0
    for _ in range(50):
        asleep += all(one.status() == psutil.STATUS_SLEEPING for one in processes)
        time.sleep(0.007)
    return asleep >= 35


@pytest.mark.parametrize("shape", SHAPES)
def test_engines_sleep_during_a_stalled_pull(start, tcp_pair, pair_with, fresh, shape):
    pair, prompt = tcp_pair, fresh()
    if shape:
        prefill, decode = (start(*shape, kv=connector(transport="tcp")) for _ in range(2))
        pair = pair_with(prefill=prefill, decode=decode)
        for engine in (prefill, decode) if "--pipeline-parallel-size" in shape else ():
            call_workers(engine, "prepare_stage")
    with pair.succeeding(99), ThreadPoolExecutor() as pool, Proxy(pair.offer(prompt)) as proxy:
        answer = pool.submit(pair.answer, proxy.params, prompt)
        wait_until(proxy.reached.is_set, "the pull to begin")
        wait_until(lambda: is_asleep(pair.prefill), "the prefill engine to sleep")
        wait_until(lambda: is_asleep(pair.decode), "the decode engine to sleep")
        proxy.resume.set()
        answer.result()
