"""How vLLM's own core reports the requests that it gives up, once the connector has found it."""

import queue
import threading
from types import SimpleNamespace

import pytest
from vllm.v1.engine.core import EngineCoreProc, EngineShutdownState

from kvferry.engines.vllm.core import Core


class Unstarted(EngineCoreProc):
    def __init__(self):
        self.shutdown_state, self.output_queue = EngineShutdownState.RUNNING, queue.Queue()
        self.ft_sentinel = SimpleNamespace(resumed=threading.Event())
        self.ft_sentinel.resumed.set()
        self.found = Core()

    def give_up(self, **tokens):
        self._send_abort_outputs(
            [
                SimpleNamespace(request_id=name, client_index=0, num_output_tokens=count)
                for name, count in tokens.items()
            ]
        )
        outputs = [output for _, batch in self.output_queue.queue for output in batch.outputs]
        return sorted((output.request_id, str(output.finish_reason)) for output in outputs)


@pytest.mark.parametrize(
    ("why", "reason"), [("paused", "abort"), ("stopping", "error"), ("parked", "error")]
)
def test_an_answer_that_is_cut_short_unasked_is_an_error(why, reason):
    core = Unstarted()
    core.found.fail_answers_that_are_cut()
    if why == "stopping":
        core.shutdown_state = EngineShutdownState.REQUESTED
    if why == "parked":
        core.ft_sentinel.resumed.clear()
    assert core.found.is_stopping == (why == "stopping")
    assert core.give_up(begun=3, waiting=0) == [("begun", reason), ("waiting", "abort")]
