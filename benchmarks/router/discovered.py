"""Stub engines that a router finds by their heartbeats, and that come and go.

Each costs the router what a real one does: a signed heartbeat every second, and a status port.
"""

import asyncio
import contextlib
import random
import resource
import threading

import uvloop
import zmq

from benchmarks.router import stubs
from kvferry.protocol import heartbeats
from kvferry.protocol.messages import EngineStatus

_HOST = "127.0.0.1"
_STATUS = EngineStatus((), lease_s=30, step_timeout_s=120)
_HEARTBEAT_SLICES = 20  # A second's heartbeats are spread over so many moments.


class DiscoveredFleet:
    """Half are prefill engines. Make it in a process of its own."""

    def __init__(self, engines, heartbeat_port, secret):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2
        )
        self._key, self._rng = secret.encode(), random.Random(engines)
        self._running, self._replaced = [], 0
        self._socket = zmq.Context().socket(zmq.DEALER)
        self._socket.connect(f"tcp://{_HOST}:{heartbeat_port}")
        self._loop = uvloop.new_event_loop()
        for index in range(engines):
            self._running.append(self._loop.run_until_complete(self._join("PD"[index % 2])))
        self._started = list(self._running)
        self._tasks = [self._loop.create_task(self._send_heartbeats())]
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def churn(self, interval_s):
        """From now on, one engine dies in each interval, and a new one starts on another port."""
        self._tasks.append(asyncio.run_coroutine_threadsafe(self._churn(interval_s), self._loop))

    def stop_churn(self):
        self._tasks.pop().cancel()

    def replaced(self):
        return self._replaced

    def urls(self):
        return [engine.url for engine in self._running]

    def counts(self, kind):
        return [engine.counts for engine in self._started if engine.kind == kind]

    async def _join(self, kind):
        engine = _DiscoveredEngine(kind, self._key.decode())
        await engine.start()
        return engine

    async def _churn(self, interval_s):
        while True:
            await asyncio.sleep(interval_s)
            at = self._rng.randrange(len(self._running))
            self._started.append(new := await self._join(self._running[at].kind))
            self._running[at].die()
            self._running[at] = new
            self._replaced += 1

    async def _send_heartbeats(self):
        signer, challenge = heartbeats.HeartbeatSigner(self._key), ""
        while True:
            for start in range(_HEARTBEAT_SLICES):
                while self._socket.poll(0):
                    challenge = heartbeats.decode_challenge(self._socket.recv())
                for engine in self._running[start::_HEARTBEAT_SLICES]:
                    beat = signer.sign(engine.kind, engine.url.removeprefix("http://"), challenge)
                    with contextlib.suppress(zmq.Again):
                        self._socket.send(beat, zmq.DONTWAIT)
                await asyncio.sleep(1 / _HEARTBEAT_SLICES)


class _DiscoveredEngine(stubs.Engine):
    def __init__(self, kind, secret):
        super().__init__(stubs.Behaviour(secret=secret))
        self.kind = kind

    def status(self, _):
        return _STATUS

    def die(self):
        self.status_server.close()
        self.server.close()
        for transport in list(self.transports):
            transport.abort()
