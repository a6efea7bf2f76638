"""The status port, at which routers probe an engine's health, and the measurements it reports."""

import ipaddress
import os
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

from msgspec.structs import replace

from kvferry.engines.common.orders import OrderBook
from kvferry.protocol import handshake
from kvferry.protocol.ids import new_id
from kvferry.protocol.messages import (
    EngineStatus,
    FindPrefix,
    Hello,
    KeyChanges,
    PrefixFound,
    SentKeys,
    StatusRequest,
    expected,
)
from kvferry.protocol.prefix_keys import MAX_KEYS, KeyTable, unpack_keys
from kvferry.protocol.tickets import Endpoint
from kvferry.transfer.channel import Channel
from kvferry.transfer.listener import Listener
from kvferry.utils import procfs


class PrefixHolder(Protocol):
    """The prefix cache behind a status port. The port's threads call it."""

    def key_changes(self, since: int) -> KeyChanges: ...
    def find(self, question: FindPrefix) -> PrefixFound: ...


class StatusServer:
    """The status port of one engine core, which answers routers' probes and engines' lookups.

    It has its own threads, so it answers while the engine is idle, busy, stuck or waiting for a
    retry. It stops answering only when its process does.
    """

    def __init__(
        self,
        host: str,
        port: int,
        key: bytes,
        get_status: Callable[[], EngineStatus],
        advertised_host: str | None = None,
        on_probe: Callable[[Hashable, StatusRequest], None] = lambda *_: None,
        prefixes: PrefixHolder | None = None,
    ) -> None:
        """`on_probe` gets each request, with a key that stands for its router's connection."""
        self._key, self._get_status, self._on_probe = key, get_status, on_probe
        self._prefixes, self.orders = prefixes, OrderBook()
        self._sent_keys, self._sent_keys_lock = KeyTable(), threading.Lock()
        listener = self._listener = Listener(host, port, self._serve, bool(advertised_host))
        # Only a port that was chosen beforehand can have been forwarded from another address.
        elsewhere = port or ipaddress.ip_address(listener.address).is_unspecified
        shown = advertised_host if advertised_host and elsewhere else listener.address
        self.address = Endpoint(shown, listener.port, new_id())
        listener.start()

    def close(self) -> None:
        self._listener.close()

    def _serve(self, channel: Channel, recognize: Callable[[], None]) -> None:
        channel.send(challenge := handshake.challenge(os.urandom(16)))
        hello = channel.expect(Hello)
        channel.send(handshake.welcome(self._key, challenge, hello, self.address.epoch, b""))
        channel.trust()
        recognize()
        try:
            self._answer(channel)
        finally:
            self.orders.on_closed(channel)

    def _answer(self, channel: Channel) -> None:
        sent: tuple[bytes, ...] = ()  # Layouts are long, and change only with the weights.
        while True:
            if isinstance(message := channel.receive(), FindPrefix):
                holder = self._prefixes
                channel.send(PrefixFound() if holder is None else holder.find(message))
                continue
            self._on_probe(channel, request := expected(message, StatusRequest))
            self.orders.on_probe(channel, request)
            status = self.orders.add_to(self._with_keys(self._get_status(), request.keys_since))
            if adapters := self.orders.exchange_adapters(request):
                status = replace(status, adapters=adapters)
            if request.sent_keys is not None:
                status = replace(status, sent_keys=self._exchange(request.sent_keys))
            channel.send(replace(status, layouts=()) if status.layouts == sent else status)
            sent = status.layouts or sent

    def _exchange(self, sent: SentKeys) -> KeyChanges:
        """Keep one router's keys for the others. Each is its own block, and ends by its age."""
        with self._sent_keys_lock:
            for key in unpack_keys(sent.added)[-MAX_KEYS:]:
                self._sent_keys.add(key, key.to_bytes(8))
            return self._sent_keys.changes(sent.since)

    def _with_keys(self, status: EngineStatus, since: int | None) -> EngineStatus:
        if since is None or status.sharing is None or self._prefixes is None:
            return status
        sharing = replace(status.sharing, keys=self._prefixes.key_changes(since))
        return replace(status, sharing=sharing)


class StepTimer:
    """Measures how long an engine has had work without finishing a step.

    The engine's thread calls the `on_` methods, and any thread may read `step_s`. Requests count as
    work beside steps, since an engine can also hang between two steps.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._steps = 0
        self._requests: set[Hashable] = set()
        self._since_s: float | None = None

    @property
    def step_s(self) -> float:
        since_s = self._since_s
        return 0.0 if since_s is None else self._clock() - since_s

    def on_request(self, request: Hashable) -> None:
        self._requests.add(request)
        self._update()

    def on_finished(self, request: Hashable) -> None:
        self._requests.discard(request)
        self._update()

    def on_step_begun(self) -> None:
        self._steps += 1
        self._update()

    def on_step_ended(self) -> None:
        # Not below 0: what is salvaged of a lost step ends after `on_steps_lost`.
        self._steps, self._since_s = max(self._steps - 1, 0), None
        self._update()

    def on_steps_lost(self) -> None:
        self._steps, self._since_s = 0, None

    def _update(self) -> None:
        if not (self._steps or self._requests):
            self._since_s = None
        elif self._since_s is None:
            self._since_s = self._clock()


class ProcessTree:
    """The processes around an engine core: its API server (the parent) and its workers (children).

    From outside, a stopped server looks like a busy one, and a stopped worker like a long step.
    """

    def __init__(self, processes: Sequence[procfs.ProcessInfo] = ()) -> None:
        """An engine whose processes are arranged otherwise lists them."""
        own, parent = os.getpid(), os.getppid()
        self._processes = processes or [
            one for one in procfs.list_processes() if one.parent == own or one.pid == parent
        ]

    def any_stopped(self) -> bool:
        return any(process.is_stopped() for process in self._processes)
