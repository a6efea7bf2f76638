"""Patches of a worker that keep device memory free for our transports."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from vllm import envs

from kvferry.engines.vllm import configs
from kvferry.engines.vllm.capture import is_capture_engine
from kvferry.engines.vllm.patches.base import (
    missing_part,
    patch_each_worker,
    require,
)

_MIB = 1 << 20


logger = logging.getLogger(__name__)


@dataclasses.dataclass
class _Reservation:
    size_bytes: int
    is_made: bool = False
    is_deducted: bool = False
    placeholder: Any = None


_reservation: _Reservation | None = None  # A process has one worker.


@functools.cache
def reserve_device_memory() -> None:
    """Make vLLM leave the device memory of our transports out of its KV cache.

    vLLM sizes the cache before it builds a connector, so this wraps the worker's
    `determine_available_memory`. With the extensible cache, that call sets only an upper limit, and
    the size comes from the memory that is free after warm-up. So there we also hold a placeholder
    of our size until the cache is registered. Either figure is lower by our memory once.
    """
    patch_each_worker(_reserve_in)


def _reserve_in(worker: Any) -> None:
    global _reservation
    _reservation = None
    if size_bytes := _needed_bytes(worker.vllm_config):
        require(type(worker), "determine_available_memory")
        _reservation = _Reservation(size_bytes)
        worker.determine_available_memory = functools.partial(
            _deduct_reservation, worker, worker.determine_available_memory, _reservation
        )


def claim_reserved_memory(config: Any) -> None:
    """The cache has its final size, and our transports are about to take their memory."""
    reservation, size_bytes = _reservation, _needed_bytes(config)
    if not size_bytes:
        return
    usage = f"transfers take up to {size_bytes // _MIB} MiB of device memory"
    if reservation is None:
        logger.warning("%s beyond vLLM's budget: add kvferry to VLLM_PLUGINS", usage)
        return
    if reservation.placeholder is not None:
        reservation.placeholder = None
        torch.accelerator.empty_cache()
    if reservation.is_deducted or envs.VLLM_ELASTIC_EP_SCALE_UP_LAUNCH:  # which takes over a size
        logger.info("%s, which vLLM has left out of the KV cache", usage)
    elif reservation.is_made:
        logger.info("%s, beside the KV cache whose size you have set", usage)
    else:
        raise missing_part("the call of Worker.determine_available_memory that sizes the KV cache")


def _deduct_reservation(
    worker: Any, determine: Callable[[], int], reservation: _Reservation
) -> int:
    cache = worker.vllm_config.cache_config
    # Read first, because vLLM may set the size itself, to one that it saved in an earlier run.
    is_given = cache.kv_cache_memory_bytes or cache.num_gpu_blocks_override
    available_bytes = determine()
    reservation.is_made, reservation.is_deducted = True, not is_given
    if is_given:
        return available_bytes
    if hasattr(worker, "extend_kv_cache") and cache.enable_extensible_kv_cache:
        size_bytes = reservation.size_bytes
        reservation.placeholder = torch.empty(size_bytes, dtype=torch.uint8, device=worker.device)
    return max(available_bytes - reservation.size_bytes, 0)


def _needed_bytes(config: Any) -> int:
    transfer = config.kv_transfer_config
    if transfer is None or config.device_config.device_type == "cpu":
        return 0
    if (own := configs.find_own(dataclasses.asdict(transfer))) is None:
        return 0
    # Not at the top: every vLLM process loads this package, and most have no connector of ours.
    from kvferry.engines.vllm.settings import read_settings
    from kvferry.transfer import device_memory_bytes

    settings, role = read_settings(own.get(configs.EXTRA, {})), own.get("kv_role")
    opens = {
        True: role != "kv_consumer",
        False: role != "kv_producer" and not is_capture_engine(config),
    }
    return sum(
        device_memory_bytes(settings.transport, settings.trusted_network, is_sender)
        for is_sender, is_opened in opens.items()
        if is_opened
    )
