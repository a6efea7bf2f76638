"""The router of a run with moves, and its clients. Only its probes and sockets are modelled."""

import asyncio
import json
import logging
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

from kvferry.engines.vllm.frontend import channel
from kvferry.protocol.journal import VERSION, ServerInfo
from kvferry.router import fleet as fleet_module
from kvferry.router.api import sse
from kvferry.router.api.body import Body
from kvferry.router.api.endpoints import Completions
from kvferry.router.api.errors import ApiError
from kvferry.router.backends.vllm import migration, runner
from kvferry.router.backends.vllm.backend import VllmBackend
from kvferry.router.fleet import MAX_MOVES, Fleet
from kvferry.router.health import engine as engine_module
from kvferry.router.health.probing import Probing
from kvferry.router.health.state import HealthEvent
from kvferry.router.request import relay, state
from kvferry.router.scheduling.pool import Pool
from kvferry.router.telemetry.request_log import RequestRecord
from kvferry.router.tenants import Tenant
from kvferry.router.upstream.connections import Connection, Connections
from tests.system.simulator.checkers import Violation, check_token, text
from tests.system.simulator.engine import BLOCK_TOKENS
from tests.system.simulator.loop import SimLoop
from tests.system.simulator.router import Router
from tests.system.simulator.serving import Socket
from tests.system.simulator.world import Process

_TENANT = Tenant("everybody")
_PATH = "/v1/completions"


@contextmanager
def simulated(world):
    """Give the production code the world's clock, ids and clients, and keep it quiet."""
    clock = SimpleNamespace(monotonic=lambda: world.now_s)
    with ExitStack() as stack:
        for module in (channel, engine_module, fleet_module, migration, runner, state):
            stack.enter_context(mock.patch.object(module, "time", clock))
        stack.enter_context(mock.patch.object(runner, "new_id", world.new_id))
        stack.enter_context(mock.patch.object(relay, "_Stream", ClientStream))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        yield


class _OrderedSet(dict):
    """A set's order of aborts would differ between runs."""

    def add(self, item):
        self[item] = None

    def discard(self, item):
        super().pop(item, None)

    def pop(self):
        return self.popitem()[0]


class JournalingRouter(Router):
    """Production's `Fleet` and vLLM backend, on the simulator's event loop."""

    def __init__(self, fleet, listed, settings):
        self.loop, self.sockets = SimLoop(Process(fleet.world)), []
        super().__init__(fleet, listed, settings, sees_occupancy=True)

    def _new_scheduler(self):
        for view in self.views:
            view.update(details=ServerInfo(VERSION))
            view.load.open = _OrderedSet()
        self.shared = Fleet(Pool(self.views), self.fleet.network.cancel, self.settings, Probing())
        self.shared.abandon = self._abandon
        self.shared.telemetry.on_move = lambda outcome: self.world.seen.update([f"move {outcome}"])
        self.shared._connections = _Connections(self)
        self.backend = VllmBackend(self.shared)
        return self.shared.scheduler, self.shared.admission

    def report(self, view, event):
        is_stopping = self.fleet.engines[self.views[view]].is_stopping
        is_told = is_stopping and event is HealthEvent.READY
        super().report(view, HealthEvent.STOPPING if is_told else event)

    def check_idle(self):
        sizes = {
            "tasks": len(self.loop.tasks),
            "connections": sum(not socket.is_closed for socket in self.sockets),
            "move slots": MAX_MOVES - self.shared.move_slots._value,
            "reservations": sum(abs(view.load.seqs) + view.outstanding for view in self.views),
        }
        if left := {name: size for name, size in sizes.items() if size}:
            raise Violation(f"the router's tables are not empty: {left}")

    def _abandon(self, view, handoff):
        for delay_s in (0, 1):  # The offer may not exist yet.
            self.world.after(delay_s, self.fleet.network.cancel, self.sign(view, handoff, False))


class _Connections(Connections):
    def __init__(self, router):
        super().__init__()
        self._router = router

    async def take(self, url):
        router = self._router
        if any(one.reusable for one in self._idle.get(url, ())):
            return await super().take(url)
        await asyncio.sleep(router.world.latency_s())
        slot = next(slot for view, slot in router.views.items() if view.url == url)
        if not (engine := router.fleet.engines[slot]).alive:
            raise ConnectionRefusedError
        connection = Connection(url, self._pump)
        router.sockets.append(Socket(connection, router.loop, engine, router.fleet.on_request))
        connection.connection_made(router.sockets[-1])
        return connection


class ClientStream:
    """Stands in for aiohttp's `StreamResponse`."""

    def __init__(self, headers):
        self.headers, self.prepared = {**headers, "Transfer-Encoding": "chunked"}, False

    async def prepare(self, client):
        self._client, self.prepared = client, True

    async def write(self, data):
        self._client.on_events(data)
        if self._client.world.fault("slow client"):
            await asyncio.sleep(0.2 * self._client.world.rng.random())

    write_eof = write


class Client:
    """Checks each token as it comes. To the relay it is an HTTP request and its transport."""

    def __init__(self, router, prompt, blocks, tokens, streams):
        self.world, self._router = router.world, router
        self.transport = self
        self.record, self.heard_s = RequestRecord(_PATH, self.world.now_s), None
        self.exchanges = []  # Its decode requests.
        self._inputs, self._max_tokens = (prompt, blocks, router.fleet.ranks), tokens
        self._tokens, self._ids, self._ends = [], set(), []
        # The router takes four bytes for a token.
        words = "".join(text(prompt, at).ljust(4 * BLOCK_TOKENS) for at in range(blocks))
        fields = {"seed": prompt, "blocks": blocks, "max_tokens": tokens, "stream": streams}
        self._body = Body(json.dumps({"prompt": words} | fields).encode(), Completions())
        router.fleet.liveness.arrived()
        self.task = router.loop.start(self._ask())

    def get_extra_info(self, name):
        return None

    def is_closing(self):
        return False

    def get_write_buffer_size(self):
        return self.world.fault("slow client")

    def write(self, chunk):
        self.on_events(chunk.split(b"\r\n")[1])

    def on_events(self, data):
        self.heard_s = self.world.now_s
        for payload in sse.payloads(data):
            if payload == b"[DONE]":
                self._ends.append("done")
            else:
                self._on_completion(json.loads(payload))

    def _on_completion(self, completion):
        if "error" in completion:
            raise Violation(f"a client got an error: {completion}")
        (choice,) = completion["choices"]
        for token in map(int, choice["text"].split()):
            check_token(token, self._tokens, *self._inputs)
            self._tokens.append(token)
        self._ends += filter(None, [choice["finish_reason"]])
        self._ids.add(completion["id"])
        if len(self._ids) > 1:
            raise Violation("the id of a client's answer changed")

    async def _ask(self):
        upstream = state.UpstreamRequest("POST", _PATH, {}, self._body.api)
        request = state.ClientRequest(self, upstream, self._body, self.record, _TENANT)
        seen = self.world.seen
        try:
            response = await self._router.backend.serve(request)
        except ApiError as error:
            raise Violation(f"a client got an error: {error.code}") from None
        except asyncio.CancelledError:
            seen["client hung up"] += 1
            raise
        finally:
            self._router.fleet.liveness.ended()
        if not self._body.streams:
            self._on_completion(json.loads(response.body))
            self._ends.append("done")
            seen["unstreamed answer moved"] += self.record.moves > 0
        if (len(self._tokens), self._ends) != (self._max_tokens, ["length", "done"]):
            raise Violation(f"an answer had {len(self._tokens)} tokens, and ended in {self._ends}")
        seen["client ok"] += 1
        seen["tokens"] += len(self._tokens)
        seen["resume"] += self.record.resumes
        seen["answer moved twice"] += self.record.moves > 1
