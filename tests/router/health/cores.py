"""Stub engines with real status ports, whose statuses a test writes."""

import threading

from msgspec.structs import replace

from kvferry.engines.common.status import StatusServer
from kvferry.protocol.ids import new_id
from kvferry.protocol.messages import EngineStatus
from kvferry.protocol.prefix_keys import KeyTable
from kvferry.protocol.tickets import Endpoint
from kvferry.router import Probing
from tests.router.stubs import Rig, until

KEY = b"the liveness tests' own secret"
QUICK = Probing(0.01, 0.01, 0.05, core_interval_s=0.01, silence_s=0.4)


def gauge(address):
    return (
        f'kvferry_status_info{{engine="0",status_epoch="{address.epoch}",'
        f'status_host="{address.host}",status_port="{address.port}"}} 1.0\n'
    )


class StubCore:
    def __init__(self, stub, key=KEY, **fields):
        self.status = EngineStatus((Endpoint("127.0.0.1", 9, new_id()),), 30, 60, **fields)
        self.asked = 0
        self.waiting = self.drop_next = False
        self.running = threading.Event()
        self.running.set()
        self.keys = KeyTable()
        self.key_changes = self.keys.changes
        self.dead_senders = ()
        self.port = StatusServer("127.0.0.1", 0, key, self._answer, None, self._on_probe, self)
        stub.metrics = gauge(self.port.address)

    def say(self, **fields):
        self.status = replace(self.status, **fields)

    async def probes(self, count):
        enough = self.asked + count
        await until(lambda: self.asked >= enough)

    def close(self):
        self.running.set()
        self.port.close()

    def _on_probe(self, _, request):
        self.dead_senders = request.dead_senders

    def _answer(self):
        self.waiting = not self.running.is_set()
        self.running.wait()
        if self.drop_next:
            self.drop_next = False
            raise ConnectionAbortedError
        self.asked += 1
        return self.status


class CoreRig(Rig):
    async def start(self, probing=QUICK, **options):
        await super().start(probing=probing, secret=KEY, **options)
        self.engine = self.pool.engines[0]  # The first prefill stub's.

    def add_core(self, stub, **options):
        core = StubCore(stub, **options)
        self.callback(core.close)
        return core

    async def heard_core(self, stub, **options):
        core = self.add_core(stub, **options)
        await core.probes(2)
        return core

    async def faults(self):
        return " | ".join(fault["text"] for fault in (await self.get("/status"))[1]["faults"])
