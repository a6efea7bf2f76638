"""Patches of vLLM's fault tolerance, which repair a scheduler whose steps were dropped."""

import functools
import logging
import traceback
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

from kvferry.engines.vllm.compat import reads_every_reply
from kvferry.engines.vllm.patches.base import (
    require,
)
from kvferry.errors import KVFerryError

# By block pool, which is all that a connector is given of its scheduler.
_fault_watchers: MutableMapping[Any, Callable[[], None]] = weakref.WeakKeyDictionary()


logger = logging.getLogger(__name__)


def watch_faults(block_pool: Any, on_fault: Callable[[], None]) -> None:
    """Repair the engine that owns this pool whenever it drops its steps, and call `on_fault`.

    vLLM tells a connector of no fault, and the first request after `retry` is scheduled before any
    worker has reported. So the sentinel's `on_fault` is wrapped, in the scheduler's process, to let
    us go first. The engine's loop has stopped by then, and a healthy step pays nothing.
    """
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor
    from vllm.v1.fault_tolerance.engine_core_sentinel import EngineCoreSentinel

    require(EngineCoreSentinel, "on_fault", "engine", "resumed")
    require(Scheduler, "_drain_deferred_frees", "processed_step_seq", "sched_step_seq")
    require(MultiprocExecutor, "response_mqs")
    _wrap_sentinel(EngineCoreSentinel)
    _fault_watchers[block_pool] = on_fault


@functools.cache
def _wrap_sentinel(sentinel_class: Any) -> None:
    suspend = sentinel_class.on_fault

    @functools.wraps(suspend)
    def repair_and_suspend(sentinel: Any, error: Exception) -> None:
        # Not afterwards: once the engine is suspended, another thread may run `retry`.
        scheduler = sentinel.engine.scheduler
        if on_fault := _fault_watchers.get(scheduler.kv_cache_manager.block_pool):
            _raise_if_replies_are_unread(sentinel.engine.model_executor, error)
            _raise_if_scheduler_failed(scheduler, error)
            _empty_prefix_cache(scheduler)
            _skip_lost_steps(scheduler)
            on_fault()
            logger.warning("a fault dropped the steps in flight, so the prefix cache was emptied")
        suspend(sentinel, error)

    sentinel_class.on_fault = repair_and_suspend


def _raise_if_replies_are_unread(executor: Any, error: Exception) -> None:
    """Workers' replies are matched to calls by order alone, so one left unread shifts all others.

    A step would then pass for done before its rank had run it, and its blocks could be offered.
    """
    queues = len(getattr(executor, "response_mqs", ()))
    if (queues and isinstance(error, TimeoutError)) or (queues > 1 and not reads_every_reply()):
        raise KVFerryError(
            "this engine must be restarted: vLLM may have left a worker's reply unread, "
            "and after a retry would take it for the reply to another step"
        ) from error


def _raise_if_scheduler_failed(scheduler: Any, error: Exception) -> None:
    """Its tables, and ours, may be half updated. So only a sound engine waits for a `retry`."""
    frames = traceback.walk_tb(error.__traceback__)
    if any(frame.f_locals.get("self") is scheduler for frame, _ in frames):
        raise KVFerryError(
            "this engine must be restarted: its scheduler raised in the middle of an update"
        ) from error


def _empty_prefix_cache(scheduler: Any) -> None:
    """Blocks are cached when their step is scheduled, so some now hold anything at all.

    Nothing records which: their requests may have been aborted or preempted since. Unlike a reset,
    eviction works while blocks are held, and leaves them to their holders.
    """
    pool = scheduler.kv_cache_manager.block_pool
    pool.evict_blocks({block.block_id for block in pool.blocks if block.block_hash is not None})


def _skip_lost_steps(scheduler: Any) -> None:
    """vLLM frees a block when its last step has come back, and would wait for the lost ones.

    They may still be writing, but nothing is allocated until `retry` has waited for the device.
    """
    scheduler.processed_step_seq = scheduler.sched_step_seq
    scheduler._drain_deferred_frees()
