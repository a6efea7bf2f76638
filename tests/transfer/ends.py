"""A sender and a receiver over real sockets, and ways to stall or spoil what passes between."""

import contextlib
import socket
import threading

import numpy as np
import pytest
from msgspec.structs import replace

import kvferry
from kvferry.layout import Plan
from kvferry.protocol import frames
from kvferry.protocol.messages import Segment
from kvferry.transfer import striping
from kvferry.transfer.secret import load_secret
from tests.support.waiting import wait_until

SECRET = "a secret for tests"
BINDING = b"binding"
WAIT_S = 20
BLOCK_BYTES = 2 * 16 * 32 * 4
SEAL_BYTES = 64


def cache(seed=None, layers=4, blocks=16, shape=(2, 16, 32), dtype="float32"):
    """Random layers, or without a seed empty ones."""
    rng = np.random.default_rng(seed)
    fill = np.zeros if seed is None else lambda size: 1 + 200 * rng.random(size)
    return {f"layer{i}": fill((blocks, *shape)).astype(dtype) for i in range(layers)}


class Ends(contextlib.ExitStack):
    def __init__(self, transport):
        super().__init__()
        self.transport = transport
        self.source, self.target = cache(seed=1), cache()

    def sender(self, layers=None, **options):
        options = {"secret": SECRET, "transport": self.transport} | options
        return self.enter_context(kvferry.Sender(layers or self.source, **options))

    def receiver(self, layers=None, **options):
        options = {"secret": SECRET, "transport": self.transport} | options
        return self.enter_context(kvferry.Receiver(layers or self.target, **options))

    def stall(self, sender):
        """Makes the sender's next read stop after its first layer, until `resume` is set."""
        stall = Stall(sender)
        self.callback(stall.resume.set)
        return stall

    def assert_moved(self, sources, targets):
        """The targets hold the sources, and no other block was touched."""
        for name, layer in self.target.items():
            expected = np.zeros_like(layer)
            expected[targets] = self.source[name][sources]
            np.testing.assert_array_equal(layer, expected)


class Stall:
    def __init__(self, sender):
        self.reached, self.resume = threading.Event(), threading.Event()
        self._memory = sender._memory
        self._memory.send = self._send

    def _send(self, wire, head, plan, flow, after):
        if not is_first_call(self._memory, "send"):
            self._memory.send(wire, head, plan, flow, after)
            return
        spans, ids = plan
        wire.send(head, Plan(spans[:1], ids), flow, seal=False)
        self.reached.set()
        assert self.resume.wait(WAIT_S)
        wire.send(b"", Plan(spans[1:], ids), flow, seal=True)


def is_first_call(owner, method):
    """Restores a method that was replaced. The stripes of a pull may all have called it by then."""
    return vars(owner).pop(method, None) is not None


def wait_for_idle_connections(receiver):
    """A pull is done a moment before its connection is free for the next."""
    peers = receiver._workers._peers.values()
    wait_until(lambda: all(len(one.idle) == one.workers for one in peers), "idle connections")


def always_stripe(monkeypatch, count=4):
    monkeypatch.setattr(striping, "MIN_STRIPE_BYTES", 1)
    monkeypatch.setitem(striping.FIRST_AND_MOST, "shm", striping.FIRST_AND_MOST["tcp"])
    monkeypatch.setattr(striping.StripeTuner, "choose", lambda _, most: min(count, most))


def failure(pull, code):
    with pytest.raises(kvferry.TransferError) as caught:
        pull.result(WAIT_S)
    assert caught.value.code == code, caught.value
    return str(caught.value)


def reissue(ticket, **changes):
    signer = load_secret(SECRET).signer
    return signer.sign(replace(signer.verify(ticket), **changes))


class Proxy(contextlib.ExitStack):
    """Stands before a `tcp` sender. `spoil` gets a segment's bytes with its seal, and returns
    what the receiver gets instead; if that is shorter, the connection is then cut."""

    def __init__(self, sender, size_bytes, spoil):
        super().__init__()
        self._target = sender.endpoint.host, sender.endpoint.port
        self._size_bytes, self._spoil = size_bytes + SEAL_BYTES, spoil
        self._server = socket.create_server(("127.0.0.1", 0))
        self.callback(hang_up, self._server)
        self._endpoint = replace(sender.endpoint, port=self._server.getsockname()[1])
        _run(self._accept)

    def ticket(self, offer):
        return reissue(offer.ticket, senders=(self._endpoint,))

    def _accept(self):
        while True:
            receiver, sender = self._server.accept()[0], socket.create_connection(self._target)
            _run(self._up, receiver, sender)
            _run(self._down, sender, receiver)

    def _up(self, receiver, sender):
        while data := receiver.recv(1 << 16):
            sender.sendall(data)

    def _down(self, sender, receiver):
        parser = frames.FrameParser(frames.MAX_FRAME_BYTES)
        while data := sender.recv(parser.wanted_bytes):
            receiver.sendall(data)
            if isinstance(parser.feed(data), Segment):
                spoiled = self._spoil(bytearray(sender.recv(self._size_bytes, socket.MSG_WAITALL)))
                receiver.sendall(spoiled)
                if len(spoiled) < self._size_bytes:
                    return


def hang_up(*sockets):
    for sock in sockets:
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
        sock.close()


def _run(pump, *sockets):
    def run():
        with contextlib.suppress(OSError):
            pump(*sockets)
        hang_up(*sockets)

    threading.Thread(target=run, daemon=True).start()
