"""The plugin's state in one of SGLang's scheduler processes."""

import functools
import hashlib
import itertools
import logging
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec.structs import replace

from kvferry.engines.common.probe import ProbeServer
from kvferry.engines.common.status import ProcessTree, StatusServer, StepTimer
from kvferry.engines.sglang.bootstrap.client import BootstrapClient
from kvferry.engines.sglang.bootstrap.stages import FirstStage, LaterStage
from kvferry.engines.sglang.cache_layout import PagedCache
from kvferry.engines.sglang.metrics import SglangMetrics
from kvferry.engines.sglang.quarantine import Quarantine
from kvferry.engines.sglang.send_queue import SendQueue
from kvferry.engines.sglang.settings import SglangSettings
from kvferry.engines.sglang.weights import SglangWeights
from kvferry.errors import Failure, TransferError
from kvferry.layout import Layout, Place
from kvferry.layout.description import Weights
from kvferry.protocol.ids import new_id
from kvferry.protocol.messages import EngineStatus, Occupancy
from kvferry.protocol.tickets import Endpoint, Ticket
from kvferry.transfer import Canceller, Receiver, Sender
from kvferry.transfer.secret import load_secret
from kvferry.transport import unused_rdma
from kvferry.utils import procfs

logger = logging.getLogger(__name__)

_IDLE_WAIT_S = 0.001  # A new request does not end the wait.


@dataclass(frozen=True)
class RankInfo:
    """A rank's place among those that serve the same requests."""

    place: Place
    dp_rank: int
    gather: Callable[[Any], list[Any]]  # one value from each of them, by stage and then by rank
    own_ip: Callable[[], str]
    pipeline_stages: int = 1  # Under prefill CP, each is several of the place's stages.

    @property
    def count(self) -> int:
        return self.place.stages * self.place.ranks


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
        self.settings, self.rank, self.pages, self.weights = settings, info, pages, weights
        self.metrics = SglangMetrics(info.dp_rank, info.place.number == 0)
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
        seeds, senders, layouts = zip(*info.gather((new_id(), own, pages.layout)), strict=True)
        self._seed, self._count = seeds[0].encode(), itertools.count()
        self._senders: tuple[Endpoint, ...] = senders if is_prefill else ()
        self.stage = self._link_stages(info) if is_prefill and info.pipeline_stages > 1 else None
        if info.place.number == 0:
            self._open_status_port(info, layouts[:: info.place.ranks])
            is_on_gpu = pages.aux.accelerator.device.type != "cpu"
            if is_on_gpu and (cost := unused_rdma(settings.transport, settings.trusted_network)):
                logger.warning("%s", cost)

    def next_id(self) -> str:
        """The ranks get their requests in one order, so they agree on this without messages."""
        count = next(self._count).to_bytes(8)
        return hashlib.blake2b(count, key=self._seed, digest_size=16).hexdigest()

    def ticket(self, handoff: str) -> str:
        stages, shards = self.rank.place.stages, self.pages.shards
        ticket = Ticket(handoff, self._senders, self.settings.lease_s, stages=stages, shards=shards)
        return self._secret.signer.sign(ticket)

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
        settings, index = self.settings, info.dp_rank * info.count + info.place.number
        self.sender = Sender(
            port=settings.port + index if settings.port else 0,
            advertised_host=settings.advertised_host,
            advertised_port=settings.advertised_port + index if settings.advertised_port else None,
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

    def _link_stages(self, info: RankInfo) -> FirstStage | LaterStage:
        stage, rank = divmod(info.place.number, info.count // info.pipeline_stages)
        key, link = self._secret.key, None
        if stage == 0:
            host = "127.0.0.1" if self._secret.loopback_only else info.own_ip()
            link = FirstStage(host, key, info.pipeline_stages, self.wake)
        first = info.gather(link and link.address)[rank]
        self._resources.append(own := link or LaterStage(first, key, stage))
        return own

    def _open_status_port(self, info: RankInfo, layouts: Sequence[Layout]) -> None:
        """`layouts` has one rank's of each stage."""
        settings, processes = self.settings, ProcessTree(_engine_processes())

        @functools.lru_cache(1)
        def encode_layouts(weights: Weights) -> tuple[bytes, ...]:
            return tuple(replace(layout, weights=weights).encode() for layout in layouts)

        def status() -> EngineStatus:
            limits = settings.lease_s, settings.step_timeout_s
            return EngineStatus(
                self._senders,
                *limits,
                step_s=self.step_timer.step_s,
                stopped=processes.any_stopped(),
                layouts=encode_layouts(self.weights.describe()),
                quarantine_full=self.quarantine.is_full(self.occupancy),
                occupancy=self.occupancy,
            )

        port = settings.status_port + info.dp_rank if settings.status_port else 0
        server = StatusServer(self._host, port, self._secret.key, status, settings.advertised_host)
        self.metrics.set_status_address(server.address)
        self._resources.append(server)
        if settings.probe_port:
            self._resources.append(ProbeServer(self._host, settings.probe_port, status))


def _engine_processes() -> list[procfs.ProcessInfo]:
    """The API server, and all below it: the detokenizer, a DP controller and every scheduler."""
    server = procfs.read_process(os.getppid())
    if server is not None and server.title() == "sglang::data_parallel_controller":
        server = procfs.read_process(server.parent)
    return [] if server is None else [server, *procfs.descendants(server.pid)]
