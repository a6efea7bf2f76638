"""vLLM 0.35's own runner polls between steps, and a load ends with the step that it ended in."""

import functools

import pytest
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

from kvferry.engines.vllm.metadata import WorkerMetadata
from tests.engines.vllm.scheduler.pair import BLOCK, MOVED, PROMPT, counts, failed_loads
from tests.support import vllm_versions
from tests.support.handoffs import Proxy
from tests.support.models import random_prompt
from tests.support.scheduler import make_request
from tests.support.waiting import wait_until

polls = pytest.mark.skipif(not hasattr(ActiveKVConnector, "poll"), reason="this vLLM never polls")


class Device:
    """Steps that have been queued on every rank, and whose outputs have not been read yet."""

    def __init__(self, engine, monkeypatch):
        self._engine, self._monkeypatch = engine, monkeypatch
        self._queued = []

    def queue_step(self):
        step, takes = self._engine.schedule(), []
        assert step.chunks
        with self._monkeypatch.context() as patch:
            patch.setattr(
                vllm_versions,
                "take_polled_results",
                lambda hooks, output: takes.append((hooks.transfer_results_taker(), output)),
            )
            self._queued.append((self._engine.execute(step), takes))

    def poll_once_ended(self, *ranks):
        for worker in (self._engine.workers[rank] for rank in ranks):
            wait_until(lambda w=worker: w.connector._worker.rank.has_ended_jobs, "the pull's end")
            worker._hooks._last_step_time = float("inf")  # However slow this machine is.
            assert worker._hooks.next_poll_time() is not None
            worker._hooks.poll()

    def read_output(self):
        step, takes = self._queued.pop(0)
        for take, output in takes:
            take(output)
        merged = self._engine._executor.kv_output_aggregator.aggregate([one for _, one in takes])
        step.result.kv_connector_output = merged.kv_connector_output
        self._engine.update(step)


def begin(pair, params, monkeypatch):
    """A load beside a request that keeps the device busy."""
    pair.decode.add(make_request("busy", random_prompt(20, seed=1), 30))
    return pair.decode.add(make_request("a", PROMPT, 8, params)), Device(pair.decode, monkeypatch)


@polls
@pytest.mark.parametrize("tp", [1, 2])
def test_a_load_ends_with_the_step_in_which_its_last_rank_ended(make_pair, monkeypatch, tp):
    pair = make_pair(tp=tp)
    with Proxy(pair.offer(), rank=tp - 1) as proxy:
        output, device = begin(pair, proxy.params, monkeypatch)
        device.queue_step()
        assert proxy.reached.wait(20)
        if tp > 1:
            rank = pair.decode.workers[0].connector._worker.rank
            wait_until(lambda: rank.has_ended_jobs or not rank._jobs, "the first rank's end")
            pair.decode.workers[0]._hooks.poll()
        device.read_output()
        assert not pair.decode.scheduler.finished_recving_kv_req_ids
        device.queue_step()
        proxy.resume.set()
        device.poll_once_ended(tp - 1)
        device.read_output()
        assert pair.decode.scheduler.finished_recving_kv_req_ids == {"a"}
        pair.settle(pulls={"ok": 1}, offers={"pulled": 1})
    assert (output.tokens, output.external_tokens) == (pair.expected(), MOVED)


@polls
def test_a_failure_is_found_between_steps_too(make_pair, monkeypatch):
    pair = make_pair()
    with Proxy(pair.offer(), flip=True) as flip, Proxy(flip.params) as stall:
        output, device = begin(pair, stall.params, monkeypatch)
        device.queue_step()
        stall.resume.set()
        device.poll_once_ended(0)
        device.read_output()
        assert failed_loads(pair.decode) == {"a"}
        pair.settle(pulls={"checksum": 1}, offers={"declined": 1})
    assert (output.tokens, output.external_tokens) == (pair.expected(), 0)


@polls
def test_a_load_does_not_end_before_the_step_that_writes_its_prefix(make_pair, monkeypatch):
    """Its report goes out with an earlier step's output, and the later step may yet be lost."""
    pair = make_pair(async_scheduling=True)
    decode = pair.decode
    with Proxy(pair.offer()) as proxy:
        device = Device(decode, monkeypatch)
        decode.add(make_request("busy", random_prompt(20, seed=1), 30))
        device.queue_step()
        decode.add(make_request("head", PROMPT[: 2 * BLOCK + 1]))
        output = decode.add(make_request("a", PROMPT, 8, proxy.params))
        device.queue_step()
        proxy.resume.set()
        device.poll_once_ended(0)
        device.read_output()
        assert not counts(decode, "pulls")
        device.read_output()
        pair.settle(pulls={"ok": 1}, offers={"pulled": 1})
    assert (output.tokens, output.local_tokens) == (pair.expected(), 2 * BLOCK)


def test_two_reports_of_one_rank_do_not_add_up_its_spilled_bytes():
    reports = [WorkerMetadata([], {}, spilled) for spilled in ({0: 8}, {0: 5}, {1: 7})]
    assert functools.reduce(WorkerMetadata.aggregate, reports).spilled_bytes == {0: 5, 1: 7}
