"""The worker's side of the connector: sets up its rank, and echoes the scheduler's failures."""

import logging
from typing import Any

from vllm.platforms import current_platform
from vllm.utils.network_utils import get_ip

from kvferry.engines.rank import Rank
from kvferry.engines.vllm.caches import describe
from kvferry.engines.vllm.metadata import Orders, Reports
from kvferry.engines.vllm.settings import Settings
from kvferry.engines.vllm.weights import Weights
from kvferry.transfer import Canceller, Receiver, Sender
from kvferry.transfer.secret import load_secret

logger = logging.getLogger(__name__)


class WorkerSide:
    def __init__(
        self, config: Any, cache_config: Any, settings: Settings, tensors: dict[str, Any]
    ) -> None:
        self._weights = Weights(config, settings.weights_id, lambda id: self.rank.drop_stale(id))
        cache = describe(config, cache_config, tensors)
        cache.update(max_hold_s=settings.max_hold_s, device=_device(settings))
        roles, rank = config.kv_transfer_config, cache["traits"]["tensor_parallel_rank"]
        sender = receiver = None
        if roles.is_kv_producer:
            address = _address(settings, config.parallel_config, rank)
            sender = Sender(**cache, **address, lease_s=settings.lease_s)
            logger.info("rank %d serves its offers at %s", rank, sender.endpoint)
        if roles.is_kv_consumer:
            receiver = Receiver(**cache, transport=settings.transport, rank=rank)
        self.rank = Rank(
            rank, sender, receiver, Canceller(), self._weights.bind, settings.pull_timeout_s
        )
        self._written: list[int] = []
        self._to_echo: set[str] = set()
        self._echoed: set[str] = set()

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
        return Reports([report] if report else [], echoed) if report or echoed else None

    def close(self) -> None:
        self._weights.close()
        self.rank.close()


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
