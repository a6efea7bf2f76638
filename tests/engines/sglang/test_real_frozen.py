"""A real SGLang engine of which one process is frozen, while its scheduler still answers."""

import signal

import pytest

from kvferry.utils.procfs import descendants, read_process
from tests.engines.sglang.routed import SECRET, routed


@pytest.mark.long
def test_the_router_learns_that_a_process_is_stopped(own_sglang_engines, models, tmp_path):
    prefill, decode = (
        own_sglang_engines.start(models.llama(), role, env=SECRET) for role in ("prefill", "decode")
    )
    with routed(prefill, [prefill], [decode], tmp_path) as router:
        [detokenizer] = [p for p in descendants(decode.pid) if p.title() == "sglang::detokenizer"]
        for count, process in enumerate((detokenizer, read_process(decode.pid)), 1):
            process.send_signal(signal.SIGSTOP)
            router.wait_states("ready", "down")
            faults = [fault["text"] for fault in router.status()["faults"]]
            assert sum("one of its processes is stopped" in text for text in faults) == count, (
                faults
            )
            process.send_signal(signal.SIGCONT)
            router.wait_states("ready", "ready")
