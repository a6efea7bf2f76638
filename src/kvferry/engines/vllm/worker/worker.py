"""The worker's hooks, which set up its rank's transfers and tell them what each step writes."""

import logging
from typing import Any

from msgspec.structs import replace
from vllm.platforms import current_platform
from vllm.utils.network_utils import get_ip

from kvferry.engines.common.rank import RankTransfers
from kvferry.engines.vllm import patches
from kvferry.engines.vllm.capture import find_hidden_layer, hidden_layer_ids, hidden_states_view
from kvferry.engines.vllm.compat import uses_older_runner
from kvferry.engines.vllm.metadata import (
    ConnectorMetadata,
    HandshakeMetadata,
    HiddenCache,
    Sources,
    WorkerMetadata,
)
from kvferry.engines.vllm.settings import VllmSettings, rdma_left_unused
from kvferry.engines.vllm.wakeups import WakeupSender
from kvferry.engines.vllm.worker.cache_layout import describe_cache, own_groups, own_place
from kvferry.engines.vllm.worker.weights import VllmWeights
from kvferry.errors import TransferError
from kvferry.layout import Cache
from kvferry.protocol.capture import Source
from kvferry.protocol.coordinator import BindingInputs, OpenOffer
from kvferry.transfer import Canceller, Receiver, Sender
from kvferry.transfer.secret import load_secret

_SenderAndReceiver = tuple[Sender | None, Receiver | None]

logger = logging.getLogger(__name__)


class ConnectorWorker:
    """The connector in one worker: opens the rank's sender and receiver, and feeds it each step."""

    def __init__(
        self, config: Any, cache_config: Any, settings: VllmSettings, tensors: dict[str, Any]
    ) -> None:
        self._weights = VllmWeights(
            config, settings.weights_id, lambda id: self.rank.drop_stale(id)
        )
        self._config, self._settings = config, settings
        place = own_place(config)
        rank, self._groups, self._layout = place.number, [0], b""
        patches.claim_reserved_memory(config)
        if uses_older_runner(config):
            patches.restore_output_in_older_runner()
        if rank == 0 and (cost := rdma_left_unused(config, settings)):
            logger.warning("%s", cost)
        sender_and_receiver = self._open_transfers(rank, cache_config, tensors)
        self._wakeups, self._spin = WakeupSender(rank), patches.WorkerSpin()
        self.rank = RankTransfers(
            rank,
            *sender_and_receiver,
            Canceller(),
            self._bind,
            settings.pull_timeout_s,
            settings.max_hold_s,
            self._groups,
            self._weights.check_cached,
            self._wakeups.wake,
        )
        self._asked_spilled = False
        self._written: list[int] = []
        self._rank_index = rank
        # A draft runs its layers several times. So do microbatches, each on a thread of its own,
        # and a request may be in two of them. Their blocks go when the next step begins.
        self._by_layer = not (config.speculative_config or config.parallel_config.use_ubatching)

    def handshake(self) -> HandshakeMetadata:
        endpoint = None if self.rank.sender is None else self.rank.sender.endpoint
        return HandshakeMetadata(endpoint, self._layout)

    def begin_step(self, metadata: ConnectorMetadata) -> None:
        # Only now is all of the last step queued on the device. `wait_for_save` comes before some
        # writes, such as those of a state or of hidden states, and not on every pipeline stage.
        written, self._written = self._written, metadata.written
        self.rank.mark_written(written)
        self._asked_spilled = metadata.asks_spilled
        self._weights.on_cache_resets(metadata.cache_resets)
        self._wakeups.on_step(metadata.wakeup_address)
        self._spin.may_sleep = metadata.workers_may_sleep
        self.rank.execute(metadata.commands)
        self.rank.stream(metadata.streams)

    def on_layer(self, name: str) -> None:
        if self._by_layer and not self.rank.on_layer(name):
            self._by_layer = False
            logger.warning("%s runs twice in a step, so blocks now move chunk by chunk", name)

    def report(self) -> WorkerMetadata | None:
        report = self.rank.report()
        spilled = 0 if self.rank.sender is None else self.rank.sender.spilled_bytes
        if not (report or spilled or self._asked_spilled):
            return None
        return WorkerMetadata(
            [report] if report else [], self._sources(), {self._rank_index: spilled}
        )

    def close(self) -> None:
        self._weights.close()
        self.rank.close()
        self._wakeups.close()

    def _open_transfers(
        self, rank: int, cache_config: Any, tensors: dict[str, Any]
    ) -> _SenderAndReceiver:
        cache, settings = describe_cache(self._config, cache_config, tensors), self._settings
        self._groups, self._layout = own_groups(cache_config), Cache(**cache).layout.encode()
        cache.update(max_hold_s=settings.max_hold_s, device=_device(settings))
        roles = self._config.kv_transfer_config
        sender = self._open_sender(rank, cache) if roles.is_kv_producer else None
        if not roles.is_kv_consumer:
            return sender, None
        return sender, Receiver(**cache, **_transports(settings), host=_host(settings))

    def _open_sender(self, rank: int, cache: dict[str, Any]) -> Sender:
        settings = self._settings
        address = _address(settings, self._config.parallel_config, rank)
        cache = cache | {
            "spill_bytes": settings.spill_bytes,
            "spill_after_s": settings.spill_after_s,
            "evict_bytes": settings.evict_bytes,
        }
        sender = Sender(**cache, **address, **_transports(settings), lease_s=settings.lease_s)
        logger.info("rank %d serves its offers at %s", rank, sender.endpoint)
        return sender

    def _bind(self, inputs: BindingInputs) -> bytes:
        return self._weights.bind(inputs)

    def _sources(self) -> Sources:
        return {}


class CaptureWorker(ConnectorWorker):
    """The worker of a capture engine.

    Each rank of the last pipeline stage has all hidden states, so only the first of them offers.
    """

    _adapters: frozenset[int | None] = frozenset()  # of the offers that the last step opened

    def handshake(self) -> HandshakeMetadata:
        metadata = super().handshake()
        if self.rank.sender is not None:
            metadata.hidden = HiddenCache(self._group, self._source(None))
        return metadata

    def begin_step(self, metadata: ConnectorMetadata) -> None:
        # Commands repeat until a report has arrived, and so do the sources that go with it.
        tasks = (one.task for one in metadata.commands)
        self._adapters = frozenset(
            task.inputs.adapter for task in tasks if isinstance(task, OpenOffer)
        )
        super().begin_step(metadata)

    def _open_transfers(
        self, rank: int, cache_config: Any, tensors: dict[str, Any]
    ) -> _SenderAndReceiver:
        place, settings = own_place(self._config), self._settings
        if place.rank or place.stage < place.stages - 1:
            return None, None
        rows = hidden_states_view(self._config, cache_config, tensors)
        dtype: Any = str(rows.dtype).removeprefix("torch.")
        self._group = find_hidden_layer(cache_config)[1]
        self._shape = Source("", hidden_layer_ids(self._config), rows.shape[3], dtype)
        cache = {"layers": self._shape.layers(rows), "max_hold_s": settings.max_hold_s}
        cache.update(device=_device(settings))
        return self._open_sender(rank, cache), None

    def _bind(self, inputs: BindingInputs) -> bytes:
        return self._bound_source(inputs.adapter).binding(inputs.digest)

    def _sources(self) -> Sources:
        if self.rank.sender is None:
            return {}
        return {adapter: self._source(adapter) for adapter in self._adapters | {None}}

    def _source(self, adapter: int | None) -> Source:
        try:
            return self._bound_source(adapter)
        except TransferError:
            return self._shape

    def _bound_source(self, adapter: int | None) -> Source:
        digest = self._weights.bind(BindingInputs(b"", adapter))
        return replace(self._shape, model_digest=digest.hex())


def _device(settings: VllmSettings) -> str | None:
    device_type: str = current_platform.device_type
    return None if device_type == "cpu" and not settings.force_device_path else device_type


def _transports(settings: VllmSettings) -> dict[str, Any]:
    return {"transport": settings.transport, "trusted_network": settings.trusted_network}


def _address(settings: VllmSettings, parallel: Any, rank: int) -> dict[str, Any]:
    """All ranks get the same settings, so each counts on from the ports that are named there."""
    # Not `data_parallel_rank`, which vLLM sets to 0 in every engine of a dense model.
    ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    offset = parallel.data_parallel_index * ranks + rank
    return {
        "host": _host(settings),
        "port": settings.port + offset if settings.port else 0,
        "advertised_host": settings.advertised_host,
        "advertised_port": settings.advertised_port and settings.advertised_port + offset,
    }


def _host(settings: VllmSettings) -> str:
    return settings.host or ("127.0.0.1" if load_secret().loopback_only else str(get_ip()))
