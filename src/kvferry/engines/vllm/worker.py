"""The worker's side of the connector: sets up its rank, and echoes the scheduler's failures."""

import logging
from typing import Any

from msgspec.structs import replace
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.platforms import current_platform
from vllm.utils.network_utils import get_ip

from kvferry.engines.rank import Rank
from kvferry.engines.vllm import planes
from kvferry.engines.vllm.caches import describe
from kvferry.engines.vllm.metadata import Address, Orders, Reports
from kvferry.engines.vllm.settings import Settings
from kvferry.engines.vllm.weights import Weights
from kvferry.errors import TransferError
from kvferry.protocol.capture import Source
from kvferry.protocol.coordinator import Inputs
from kvferry.transfer import Canceller, Receiver, Sender
from kvferry.transfer.secret import load_secret

logger = logging.getLogger(__name__)

_Ends = tuple[Sender | None, Receiver | None]


class WorkerSide:
    def __init__(
        self, config: Any, cache_config: Any, settings: Settings, tensors: dict[str, Any]
    ) -> None:
        self._weights = Weights(config, settings.weights_id, lambda id: self.rank.drop_stale(id))
        self._config, self._settings = config, settings
        rank = get_tensor_model_parallel_rank()
        ends = self._open_ends(rank, cache_config, tensors)
        self.rank = Rank(rank, *ends, Canceller(), self._bind, settings.pull_timeout_s)
        self._written: list[int] = []
        self._to_echo: set[str] = set()
        self._echoed: set[str] = set()

    def address(self) -> Address | None:
        sender = self.rank.sender
        return None if sender is None else Address(sender.endpoint, self._source())

    def take(self, orders: Orders) -> None:
        self._written, self._to_echo = orders.written, set(orders.failed)
        self.rank.take(orders.orders)

    def after_forward(self) -> None:
        written, self._written = self._written, []
        self.rank.mark_written(written)

    def echo(self) -> set[str]:
        """The failed loads that this step's orders name, once."""
        self._echoed, self._to_echo = self._to_echo, set()
        return self._echoed

    def report(self) -> Reports | None:
        report, echoed, self._echoed = self.rank.report(), self._echoed, set()
        if not (report or echoed):
            return None
        return Reports([report] if report else [], echoed, self._source())

    def close(self) -> None:
        self._weights.close()
        self.rank.close()

    def _open_ends(self, rank: int, cache_config: Any, tensors: dict[str, Any]) -> _Ends:
        cache, settings = describe(self._config, cache_config, tensors), self._settings
        cache.update(max_hold_s=settings.max_hold_s, device=_device(settings))
        roles = self._config.kv_transfer_config
        sender = self._open_sender(rank, cache) if roles.is_kv_producer else None
        if not roles.is_kv_consumer:
            return sender, None
        return sender, Receiver(**cache, transport=settings.transport, rank=rank)

    def _open_sender(self, rank: int, cache: dict[str, Any]) -> Sender:
        address = _address(self._settings, self._config.parallel_config, rank)
        sender = Sender(**cache, **address, lease_s=self._settings.lease_s)
        logger.info("rank %d serves its offers at %s", rank, sender.endpoint)
        return sender

    def _bind(self, inputs: Inputs) -> bytes:
        return self._weights.bind(inputs)

    def _source(self) -> Source | None:
        return None


class CaptureWorker(WorkerSide):
    """Every rank has all of the hidden states, so only the first offers them."""

    def after_forward(self) -> None:
        """The rows may be written after this hook, so an offer is fenced when it is filled."""

    def _open_ends(self, rank: int, cache_config: Any, tensors: dict[str, Any]) -> _Ends:
        rows, settings = planes.by_token(self._config, cache_config, tensors), self._settings
        dtype: Any = str(rows.dtype).removeprefix("torch.")
        self._shape = Source("", planes.layer_ids(self._config), rows.shape[3], dtype)
        cache = {"layers": self._shape.layers(rows), "max_hold_s": settings.max_hold_s}
        cache.update(device=_device(settings))
        return (None if rank else self._open_sender(rank, cache)), None

    def _bind(self, inputs: Inputs) -> bytes:
        return self._bound_source().binding(inputs.digest)

    def _source(self) -> Source:
        try:
            return self._bound_source()
        except TransferError:
            return self._shape

    def _bound_source(self) -> Source:
        return replace(self._shape, model_digest=self._weights.bind(Inputs(b"")).hex())


def _device(settings: Settings) -> str | None:
    kind: str = current_platform.device_type
    return None if kind == "cpu" and not settings.force_device_path else kind


def _address(settings: Settings, parallel: Any, rank: int) -> dict[str, Any]:
    """All ranks get the same settings, so each counts on from the ports that are named there."""
    # Not `data_parallel_rank`, which vLLM sets to 0 in every engine of a dense model.
    offset = parallel.data_parallel_index * parallel.tensor_parallel_size + rank
    return {
        "host": _host(settings),
        "port": settings.port + offset if settings.port else 0,
        "advertised_host": settings.advertised_host,
        "advertised_port": settings.advertised_port and settings.advertised_port + offset,
    }


def _host(settings: Settings) -> str:
    return settings.host or ("127.0.0.1" if load_secret().loopback_only else str(get_ip()))
