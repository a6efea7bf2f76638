"""A process with a Sender and a Receiver, and ways to hold up or spoil a read on any transport."""

import os
import threading
from concurrent import futures

import numpy as np
import psutil
import torch

import kvferry
from kvferry.layout import Plan
from kvferry.transfer import peer_workers
from kvferry.transport import Flow, _native, checksums, mooncake, nixl
from kvferry.transport.checksums import Copy
from kvferry.transport.one_sided.wire import ReadingWire
from tests.transfer.ends import is_first_call

SECRET, BINDING, WAIT_S = "a secret for tests", b"binding", 60
LAYERS, BLOCKS = 8, 32
HALF, OTHER_HALF = list(range(0, BLOCKS, 2)), list(range(1, BLOCKS, 2))
MARK = -7


class End:
    """Half of its cache is 32 MiB, which is more than any transport has under way at once."""

    def __init__(
        self, transport, device="cpu", words=1 << 16, environment=(), packs=None, **sender_options
    ):
        os.environ.update(environment)
        if packs is not None:
            for peer in (nixl._NixlPeer, mooncake._MooncakePeer):
                peer.prefers_packed = lambda *_: packs
        torch.set_num_threads(1)
        shape = LAYERS, BLOCKS, words
        self.source = torch.arange(np.prod(shape), dtype=torch.int32, device=device).view(shape)
        self.target = torch.zeros_like(self.source)
        options = {"secret": SECRET, "transport": transport}
        self.sender = kvferry.Sender(_layers(self.source), **options | sender_options)
        self.receiver = kvferry.Receiver(_layers(self.target), **options)
        self._offers, self._pulls = {}, {}
        self._held, self._resumed, self._spoiled = (threading.Event() for _ in range(3))
        self._stall_ms = None
        for checksummer in self._checksummers(self.receiver) + self._checksummers(self.sender):
            checksummer.batch_bytes = 2 << 20

    def offer(self, blocks):
        offer = self.sender.offer(blocks, binding=BINDING)
        self._offers[offer.ticket] = offer
        return offer.ticket

    def withdraw(self, ticket):
        self._offers[ticket].withdraw()

    def released(self, ticket):
        return self._offers[ticket].released.result(WAIT_S)

    def pull(self, ticket, blocks):
        self._pulls[ticket] = self.receiver.pull(ticket, blocks, binding=BINDING, timeout_s=WAIT_S)

    def outcome(self, ticket):
        """The transport that carried it, or the code of its failure; and whether it is quiet."""
        pull = self._pulls[ticket]
        try:
            return pull.outcome().transport, True
        except kvferry.TransferError as error:
            return error.code.value, not pull.quarantined.done()

    def wait_quiet(self, ticket):
        assert futures.wait([self._pulls[ticket]], WAIT_S).done

    def is_done(self, ticket):
        return self._pulls[ticket].done()

    def has(self, sources, targets):
        """All ends have the same source."""
        return torch.equal(self.target[:, targets], self.source[:, sources])

    def mark(self, blocks):
        self.target[:, blocks] = MARK

    def is_marked(self, blocks):
        return bool((self.target[:, blocks] == MARK).all())

    def hold_next_read(self):
        """It stops when its first bytes have arrived, until `resume`."""
        memory = self.receiver._memory

        def receive(wire, plan, flow, after):
            if not is_first_call(memory, "receive"):
                return memory.receive(wire, plan, flow, after)
            if wire.in_place:
                is_one_sided = isinstance(wire, ReadingWire)  # It checksums on another thread.
                step = (wire, "_take_oldest") if is_one_sided else (wire._checksummer, "add")
                _once_after(*step, lambda: self._hold(flow))
                return memory.receive(wire, plan, flow, after)
            wire.receive(Plan(plan.spans[:1], plan.blocks), flow, False)
            self._hold(flow)
            return wire.receive(Plan(plan.spans[1:], plan.blocks), flow, True)

        memory.receive = receive

    def wait_held(self):
        assert self._held.wait(WAIT_S)

    def resume(self, give_up=None):
        """`give_up` is how the read is to end soon: at a `timeout`, or `cancelled`."""
        if give_up == "timeout":
            self._stall_ms = 300
        if give_up == "cancelled":
            threading.Timer(0.3, list(self._pulls.values())[-1].cancel).start()
        self._resumed.set()

    def spoil_next_send(self, block):
        """A bit of this block flips in a read's last layer, between its checksum and its send."""
        memory = self.sender._memory

        def flip(layer=-1):
            self.source[layer, block, 5] ^= 16
            self.source[layer, block, 5].item()  # A device has then done it.
            self._spoiled.set()

        def send(wire, head, plan, flow, after):
            if not is_first_call(memory, "send"):
                return memory.send(wire, head, plan, flow, after)
            if wire.in_place:
                _spoil_after_checksum(
                    self._checksummers(self.sender)[0], LAYERS * (len(plan.blocks) - 2), flip
                )
                return memory.send(wire, head, plan, flow, after)
            _native.walk(*plan, flow.words, Copy.NONE, 0)
            flip((plan.spans[-1, 0] - self.source.data_ptr()) // self.source[0].nbytes)
            wire.send(head, plan, Flow(0, WAIT_S), False)
            return wire.send(b"", Plan(plan.spans[:0], plan.blocks), flow, True)

        memory.send = send

    def wait_spoiled(self):
        assert self._spoiled.wait(WAIT_S)

    def forget_idle_peers_after(self, seconds):
        peer_workers.IDLE_S = seconds

    def held(self):
        """Threads and files."""
        return psutil.Process().num_threads(), psutil.Process().num_fds()

    def groups(self):
        return sum(one.name == "kvferry-group" for one in threading.enumerate())

    def close(self):
        self.receiver.close()
        self.sender.close()

    def _hold(self, flow):
        self._held.set()
        assert self._resumed.wait(WAIT_S)
        flow.stall_ms = self._stall_ms or flow.stall_ms

    @staticmethod
    def _checksummers(end):
        return [
            one.checksummer
            for one in end._transports.opened.values()
            if hasattr(one, "checksummer")
        ]


class InterpretedEnd(End):
    """Its host memory is summed by the device's kernel. It needs TRITON_INTERPRET=1."""

    def __init__(self, transport, words):
        from kvferry.transport.accelerator import Accelerator
        from kvferry.transport.checksums.device import DeviceChecksummer

        checksums.HostChecksummer = lambda: DeviceChecksummer(Accelerator(torch.device("cpu")))
        super().__init__(transport, words=words)
        assert {type(one) for one in self._checksummers(self.sender)} == {DeviceChecksummer}


def _layers(cache):
    return {f"layer{index}": layer for index, layer in enumerate(cache)}


def _once_after(owner, method, then):
    def call(*args):
        delattr(owner, method)
        result = getattr(owner, method)(*args)
        then()
        return result

    setattr(owner, method, call)


def _spoil_after_checksum(checksummer, pieces, flip):
    add = checksummer.add

    def add_and_spoil(plan, flow, copy=Copy.NONE, packed=0):
        add(plan, flow)
        if flow.seal.pieces == pieces:
            del checksummer.add
            flip()
        add(plan, Flow(0, WAIT_S), copy, packed)

    checksummer.add = add_and_spoil
