"""`tcp` sends a large segment without a copy, so its seal must wait until the bytes are taken."""

import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvferry.layout import Cache
from kvferry.protocol import frames
from kvferry.protocol.messages import Cancel, ReadProgress
from kvferry.transport import Flow
from kvferry.transport.stream import StreamWire
from tests.transfer.ends import SEAL_BYTES, WAIT_S, cache

BLOCKS = [9, 2, 4, 0]


class Link:
    """A sending wire on a thread, and the other end of its socket."""

    def __init__(self, threads, shape=(1 << 16,), lends=True):
        with socket.create_server(("127.0.0.1", 0)) as server:
            self.far, self.near = socket.create_connection(server.getsockname()), server.accept()[0]
        self.layers, self.flow = cache(1, shape=shape, dtype="uint8"), Flow(7, WAIT_S)
        self.expected = b"".join(layer[BLOCKS].tobytes() for layer in self.layers.values())
        plan, wire = Cache(self.layers).plan([BLOCKS]), StreamWire(self.near, lends=lends)
        self.sent = threads.submit(wire.send, b"", plan, self.flow, True)

    def mark_after_the_pieces(self):
        assert self.far.recv(len(self.expected), socket.MSG_WAITALL) == self.expected
        return self.far.recv(SEAL_BYTES, socket.MSG_WAITALL)[:8]


@pytest.fixture
def link():
    links = []
    with ThreadPoolExecutor() as threads:
        yield lambda **options: links.append(Link(threads, **options)) or links[-1]
        for one in links:
            one.far.close()
    for one in links:
        one.near.close()


@pytest.mark.parametrize("shape", [(1 << 16,), (70_001,)])
def test_lent_pieces_arrive_with_the_senders_checksum(link, shape):
    link, target, flow = link(shape=shape), cache(shape=shape, dtype="uint8"), Flow(7, WAIT_S)
    seal = StreamWire(link.far, lends=True).receive(Cache(target).plan([BLOCKS]), flow, True)
    link.sent.result(WAIT_S)
    assert seal == flow.seal == link.flow.seal and link.near.getblocking()
    assert b"".join(layer[BLOCKS].tobytes() for layer in target.values()) == link.expected


@pytest.mark.parametrize("options", [{"lends": False}, {"shape": (4096,)}])
def test_an_old_receiver_or_a_small_segment_gets_its_seal_at_once(link, options):
    assert link(**options).mark_after_the_pieces() == b"KVF-HELD"


@pytest.mark.parametrize("then", ["taken", "withdrawn", "another message"])
def test_the_seal_comes_only_if_the_offer_is_held_when_the_pieces_are_taken(link, then):
    link = link()
    assert link.mark_after_the_pieces() == b"KVF-LENT"
    assert not link.sent.done()
    if then == "withdrawn":
        link.flow.stop()
    link.far.sendall(frames.encode(Cancel("0" * 32) if "message" in then else ReadProgress(True)))
    if then == "taken":
        assert link.far.recv(SEAL_BYTES, socket.MSG_WAITALL)[:8] == b"KVF-HELD"
    else:
        assert isinstance(link.sent.exception(WAIT_S), OSError)
        with pytest.raises(ConnectionResetError):
            link.far.recv(1)


def test_many_short_runs_arrive_through_the_receivers_buffer(link):
    link, flow = link(shape=(1001,)), Flow(7, WAIT_S)
    target = cache(shape=(1001,), dtype="uint8")
    assert StreamWire(link.far).receive(Cache(target).plan([BLOCKS]), flow, True) == flow.seal
    for name, layer in target.items():
        np.testing.assert_array_equal(layer[BLOCKS], link.layers[name][BLOCKS])
        assert not np.delete(layer, BLOCKS, 0).any()


BROKEN_PIPE = f"""
import signal, socket, numpy
from kvferry.layout import Cache
from kvferry.transport import Flow
from kvferry.transport.stream import StreamWire

signal.signal({signal.SIGPIPE:d}, signal.SIG_DFL)
near, far = socket.socketpair()
far.close()
layers = {{"layer": numpy.ones((1, 1 << 20), "uint8")}}
try:
    StreamWire(near, lends=True).send(b"", Cache(layers).plan([[0]]), Flow(0, 5), True)
except OSError as error:
    print(type(error).__name__)
"""


def test_a_reader_that_is_gone_does_not_kill_a_process_that_has_restored_sigpipe():
    run = subprocess.run([sys.executable, "-c", BROKEN_PIPE], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, "BrokenPipeError\n"), run.stderr
