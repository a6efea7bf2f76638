"""The connector's `port`, `advertised_host` and `advertised_port`, in real engines."""

from contextlib import ExitStack

import psutil
import pytest

from kvferry.bench.ports import port_of, reserve_ports
from tests.support.handoffs import connector, prefill_params, read_ticket


@pytest.mark.long
def test_ranks_count_on_from_the_named_ports(start, fresh):
    with ExitStack() as stack:
        port, advertised = (port_of(reserve_ports(2, stack)[0]) for _ in range(2))
        kv = connector(port=port, advertised_host="localhost", advertised_port=advertised)
        engine = start("--tensor-parallel-size", 2, kv=kv).wait_ready()
        reply = engine.complete(fresh(), max_tokens=1, kv_transfer_params=prefill_params())
    senders = read_ticket(reply["kv_transfer_params"]).senders
    assert list(map(str, senders)) == [f"localhost:{advertised + rank}" for rank in (0, 1)]
    workers = psutil.Process(engine.pid).children(recursive=True)
    listening = {c.laddr.port for w in workers for c in w.net_connections() if c.status == "LISTEN"}
    assert {port, port + 1} <= listening
