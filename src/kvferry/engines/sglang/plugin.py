"""The plugin's state in one of SGLang's scheduler processes."""

import hashlib
import itertools
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from kvferry.engines.common.probe import ProbeServer
from kvferry.engines.common.status import StatusServer, StepTimer
from kvferry.engines.sglang.bootstrap.client import BootstrapClient
from kvferry.engines.sglang.cache_layout import PagedCache
from kvferry.engines.sglang.metrics import SglangMetrics
from kvferry.engines.sglang.quarantine import Quarantine
from kvferry.engines.sglang.send_queue import SendQueue
from kvferry.engines.sglang.settings import SglangSettings
from kvferry.engines.sglang.weights import SglangWeights
from kvferry.errors import Failure, TransferError
from kvferry.layout import Place
from kvferry.protocol.ids import new_id
from kvferry.protocol.messages import EngineStatus, Occupancy
from kvferry.protocol.tickets import Endpoint, Ticket
from kvferry.transfer import Canceller, Receiver, Sender
from kvferry.transfer.secret import load_secret
from kvferry.transport import unused_rdma

logger = logging.getLogger(__name__)

_IDLE_WAIT_S = 0.001  # A new request does not end the wait.


@dataclass(frozen=True)
class RankInfo:
    """A rank's place among the tensor-parallel ranks that serve the same requests."""

    place: Place
    dp_rank: int
    gather: Callable[[Any], list[Any]]  # one value from each of them
    own_ip: Callable[[], str]


class _OpenHandoff(Protocol):
    def fail(self, error: TransferError) -> None: ...


class PluginState:
    """What the handoffs of one rank share: its KV cache, weights, ports and handoff ids."""

    def __init__(
        self,
        is_prefill: bool,
        settings: SglangSettings,
        info: RankInfo,
        pages: PagedCache,
        weights: SglangWeights,
    ) -> None:
        self.settings, self.place, self.pages, self.weights = settings, info.place, pages, weights
        self.metrics = SglangMetrics(info.dp_rank, info.place.rank == 0)
        self.quarantine = Quarantine(settings.quarantine_share, self.metrics)
        self.step_timer = StepTimer()
        self.occupancy: Occupancy | None = None
        self.handoffs: set[_OpenHandoff] = set()
        self._secret = secret = load_secret()
        self._woken = threading.Event()
        self.bootstrap = BootstrapClient(
            secret, None if is_prefill else settings.prefill_hosts, self.wake
        )
        self._host = settings.host or ("127.0.0.1" if secret.loopback_only else info.own_ip())
        self._resources: list[Any] = [self.bootstrap]
        own = self._open_sender(info) if is_prefill else None
        if not is_prefill:
            self._open_receiver()
        seeds, senders = zip(*info.gather((new_id(), own)), strict=True)
        self._seed, self._count = seeds[0].encode(), itertools.count()
        self._senders: tuple[Endpoint, ...] = senders if is_prefill else ()
        if info.place.rank == 0:
            self._open_status_port(info)
            is_on_gpu = pages.aux.accelerator.device.type != "cpu"
            if is_on_gpu and (cost := unused_rdma(settings.transport, settings.trusted_network)):
                logger.warning("%s", cost)

    def next_id(self) -> str:
        """The ranks get their requests in one order, so they agree on this without messages."""
        count = next(self._count).to_bytes(8)
        return hashlib.blake2b(count, key=self._seed, digest_size=16).hexdigest()

    def ticket(self, handoff: str) -> str:
        return self._secret.signer.sign(Ticket(handoff, self._senders, self.settings.lease_s))

    def wait_briefly(self) -> None:
        """A scheduler that only waits for handoffs would spin, and take their core and the GIL."""
        if self.handoffs:
            self._woken.wait(_IDLE_WAIT_S)
            self._woken.clear()

    def wake(self, *_: object) -> None:
        self._woken.set()

    def on_weights_changing(self) -> None:
        self.weights.invalidate()
        for handoff in list(self.handoffs):
            handoff.fail(TransferError(Failure.WEIGHTS, "the weights changed during the handoff"))

    def close(self) -> None:
        for resource in self._resources:
            resource.close()

    def _transfer_arguments(self) -> dict[str, Any]:
        settings = self.settings
        return self.pages.description | {
            "host": self._host,
            "transport": settings.transport,
            "trusted_network": settings.trusted_network,
            "max_hold_s": settings.max_hold_s,
            "device": "cpu" if settings.force_device_path else None,
        }

    def _open_sender(self, info: RankInfo) -> Endpoint:
        settings, index = self.settings, info.dp_rank * info.place.ranks + info.place.rank
        self.sender = Sender(
            port=settings.port + index if settings.port else 0,
            advertised_host=settings.advertised_host,
            lease_s=settings.lease_s,
            **self._transfer_arguments(),
        )
        self.send_queue = SendQueue(self.pages.aux.accelerator)
        self._resources += [self.send_queue, self.sender]
        return self.sender.endpoint

    def _open_receiver(self) -> None:
        self.receiver = Receiver(**self._transfer_arguments())
        self.canceller = Canceller()
        self._resources += [self.receiver, self.canceller]

    def _open_status_port(self, info: RankInfo) -> None:
        settings, layouts = self.settings, (self.pages.layout.encode(),)

        def status() -> EngineStatus:
            limits = settings.lease_s, settings.step_timeout_s
            return EngineStatus(
                self._senders,
                *limits,
                step_s=self.step_timer.step_s,
                layouts=layouts,
                quarantine_full=self.quarantine.is_full(self.occupancy),
                occupancy=self.occupancy,
            )

        port = settings.status_port + info.dp_rank if settings.status_port else 0
        server = StatusServer(self._host, port, self._secret.key, status, settings.advertised_host)
        self.metrics.set_status_address(server.address)
        self._resources.append(server)
        if settings.probe_port:
            self._resources.append(ProbeServer(self._host, settings.probe_port, status))
