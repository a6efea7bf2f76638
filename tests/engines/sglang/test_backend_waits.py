"""What a handoff waits for: page indices that are still on their way, and its peer."""

import threading

import numpy as np
import pytest
import torch

from tests.engines.sglang.ranks import Cluster, KVPoll, finish
from tests.support.waiting import wait_until


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster
        cluster.assert_idle()


class LateIndices(threading.Event):
    """A copy from the device, which is also its event. Until it lands, it holds other pages."""

    query = threading.Event.is_set

    def __init__(self, *pages):
        super().__init__()
        self._pages, self.host = pages, np.arange(200, 200 + len(pages))

    def land(self):
        self.host[:] = self._pages
        self.set()

    def synchronize(self):
        assert self.wait(20), "the scheduler has waited for the forward pass"


def send_late(sending, *pages, token=7):
    sending.ranks[0].aux.set_buf(sending.reqs[0], token)
    copy = LateIndices(*pages)
    sending.ends[0].send(copy.host, None, indices_event=copy)
    return copy


def test_a_send_returns_before_its_indices_have_come_and_keeps_its_order(cluster):
    prefill, decode = cluster.pair()
    sending, receiving = prefill.request(), decode.request().receive([4, 5, 6])
    first = send_late(sending.begin(), 11, 12)
    sending.send([13], token=9)  # Its indices are there, but it must not overtake.
    assert sending.poll() == KVPoll.Transferring
    first.land()
    assert receiving.token() == 9
    sending.wait(KVPoll.Success).clear()
    assert torch.equal(decode.pages([4, 5, 6]), prefill.pages([11, 12, 13]))


def test_an_abort_does_not_wait_for_indices_and_they_spoil_no_later_request(cluster):
    prefill, decode = cluster.pair()
    sending, receiving = prefill.request(), decode.request().receive([7, 8, 9])
    copy = send_late(sending.begin(), 11, 12, 13, token=1)
    sending.abort()
    sending.failure(), receiving.failure()

    sending, receiving = prefill.request(), decode.request().receive([4, 5, 6])
    sending.begin().send([1, 2, 3], token=2)  # in the same row
    copy.land()
    assert receiving.token() == 2
    sending.wait(KVPoll.Success).clear()
    assert torch.equal(decode.pages([4, 5, 6]), prefill.pages([1, 2, 3]))
    assert not decode.pages([7, 8, 9]).any()


def test_the_bootstrap_time_out_limits_the_wait_for_decodes_pages(cluster):
    prefill, decode = cluster.engine("prefill", bootstrap_timeout_s=0.01), cluster.engine("decode")
    sending, receiving = prefill.request(), decode.request().wait(KVPoll.WaitingForInput)
    # If prefill gave up before it heard of the match, decode would wait for another.
    wait_until(lambda: sending.ends[0].handoff.entry.ticket, "prefill to hear of the match")
    for request in (sending, receiving):
        assert "timeout: the decode engine allocated no pages in 0.01 s" in request.failure()


@pytest.mark.parametrize("has_begun", [False, True])
def test_the_waiting_time_out_limits_the_wait_for_the_cache(cluster, has_begun):
    prefill, decode = cluster.engine("prefill"), cluster.engine("decode", waiting_timeout_s=0.01)
    sending, receiving = prefill.request(), decode.request().receive([4, 5, 6])
    if has_begun:
        sending.begin().send([1])
    assert "timeout: the KV cache did not arrive in 0.01 s" in receiving.failure()
    sending.failure()
    finish(prefill.request(), cluster.engine("decode", waiting_timeout_s=60).request())
