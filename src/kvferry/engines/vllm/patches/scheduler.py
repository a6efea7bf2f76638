"""Patches of the scheduler, its requests and its prefix cache."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import vllm

from kvferry.engines.vllm.patches.base import find_caller, missing_part, require
from kvferry.errors import UsageError
from kvferry.protocol.journal import read_output

logger = logging.getLogger(__name__)


def find_scheduler() -> Any:
    """The scheduler that is calling the connector."""
    from vllm.v1.core.sched.interface import SchedulerInterface

    if (scheduler := find_caller(SchedulerInterface)) is None:
        raise missing_part("the Scheduler that binds the block pool")
    return scheduler


class FailedLoadHandler:
    """Makes vLLM recompute a request whose load has failed.

    vLLM's own way is for the workers to report the failure. It counts such reports, and the count
    is shared with a MultiConnector's other children, so a lost or a repeated one could end a load
    of theirs before every rank had its blocks.
    """

    def __init__(self, scheduler: Any) -> None:
        require(type(scheduler), "_handle_failed_recving", "recompute_kv_load_failures")
        self._scheduler = scheduler
        # Not by `kv_load_failure_policy`: a MultiConnector's children get copies of the config.
        if not scheduler.recompute_kv_load_failures:
            scheduler.recompute_kv_load_failures = True
            logger.info("kv_load_failure_policy is now recompute: no fault costs a request")

    def __call__(self, request_ids: set[str]) -> None:
        """The same step's output must then name them in `finished_recving`."""
        self._scheduler._handle_failed_recving(request_ids)


class PrefixCacheHooks:
    """Lookups in the scheduler's prefix cache without a request, and news of its evictions."""

    def __init__(self, scheduler: Any) -> None:
        manager, self._scheduler = scheduler.kv_cache_manager, scheduler
        self._pool, self._coordinator = manager.block_pool, manager.coordinator
        require(type(scheduler), "block_size", "hash_block_size", "requests", "pause_state")
        require(type(scheduler), "running")
        require(type(self._coordinator), "find_longest_cache_hit")
        require(type(self._pool), "get_cached_block", "_emit_block_removed_events")
        self.block_size: int = scheduler.block_size  # on which every group has a block boundary
        self.hash_block_size: int = scheduler.hash_block_size
        self.requests: Callable[[str], Any] = scheduler.requests.__getitem__
        self._groups = [[at] for at in range(len(scheduler.kv_cache_config.kv_cache_groups))]

    @property
    def is_paused(self) -> bool:
        from vllm.v1.core.sched.interface import PauseState

        return bool(self._scheduler.pause_state != PauseState.UNPAUSED)

    def running(self) -> list[Any]:
        return list(self._scheduler.running)

    def is_cached(self, block_hash: bytes) -> bool:
        """In any of the groups."""
        return any(self._pool.get_cached_block(block_hash, group) for group in self._groups)

    def longest_hit(self, hashes: list[bytes], max_tokens: int) -> tuple[list[list[int]], int]:
        """Each group's block ids, and the tokens that they cover."""
        blocks, tokens, _ = self._coordinator.find_longest_cache_hit(hashes, max_tokens)
        return [[block.block_id for block in group] for group in blocks], tokens

    def watch(self, on_evicted: Callable[[bytes], None], on_reset: Callable[[], None]) -> None:
        """vLLM's own events would need a publisher, and cost a copy of every block's tokens."""
        from vllm.v1.core.kv_cache_utils import get_block_hash

        emit, reset = self._pool._emit_block_removed_events, self._pool.reset_prefix_cache

        def notify_and_emit(hashes: list[Any]) -> None:
            for one in hashes:
                on_evicted(get_block_hash(one))
            emit(hashes)

        def reset_and_notify() -> bool:
            if is_reset := bool(reset()):
                on_reset()
            return is_reset

        self._pool._emit_block_removed_events = notify_and_emit
        self._pool.reset_prefix_cache = reset_and_notify

    def watch_whole_resets(self, on_reset: Callable[[], None]) -> None:
        """Those after which no other connector can bring an older block back."""
        from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

        scheduler, reset = self._scheduler, self._scheduler.reset_prefix_cache
        is_alone = not isinstance(scheduler.connector, MultiConnector)

        def reset_and_notify(
            reset_running_requests: bool = False, reset_connector: bool = False
        ) -> bool:
            is_reset = bool(reset(reset_running_requests, reset_connector))
            if is_reset and (is_alone or reset_connector):
                on_reset()
            return is_reset

        scheduler.reset_prefix_cache = reset_and_notify


def evict_unwritten_on_preemption(scheduler: Any) -> None:
    """With priorities, vLLM may preempt a request whose next tokens it has just scheduled.

    It has cached their blocks by then, and leaves them in the cache though no step writes them.
    """
    from vllm.v1.core.kv_cache_utils import KVCacheBlock

    if scheduler.scheduler_config.policy != "priority":
        return
    require(KVCacheBlock, "block_hash_num_tokens")
    require(type(scheduler), "_preempt_request")
    manager, preempt = scheduler.kv_cache_manager, scheduler._preempt_request

    def evict_and_preempt(request: Any, *args: Any, **kwargs: Any) -> None:
        blocks = (one for group in manager.get_blocks(request.request_id).blocks for one in group)
        computed = request.num_computed_tokens
        unwritten = {one.block_id for one in blocks if (one.block_hash_num_tokens or 0) > computed}
        manager.block_pool.evict_blocks(unwritten)
        preempt(request, *args, **kwargs)

    scheduler._preempt_request = evict_and_preempt


def require_truncation() -> None:
    """Check what `truncate_prompt` sets: to set an attribute that has gone would raise nothing."""
    from vllm.v1.request import Request

    require(Request, "_all_token_ids", "num_prompt_tokens", "max_tokens", "block_hashes")


def truncate_prompt(request: Any, tokens: int) -> None:
    """Make prefill stop where the handoff does. Its API server still counts the whole prompt."""
    for name in ("prompt_token_ids", "prompt_is_token_ids", "prompt_embeds"):
        if (whole := getattr(request, name)) is not None:
            setattr(request, name, whole[:tokens])
    del request._all_token_ids[tokens:]
    request.num_prompt_tokens, request.max_tokens = tokens, 1
    request.block_hashes.clear()
    request.update_block_hashes()


class OutputRestorer:
    """Gives a new request the output that it had on another engine, as if it had been preempted."""

    _GRAMMAR_TOKENS = 16  # vLLM's search for the end of reasoning is quadratic in what it is given.

    def __init__(self, scheduler: Any) -> None:
        from vllm.v1.request import Request

        require(Request, "append_output_token_ids", "prefill_stats")
        self._grammars = scheduler.structured_output_manager
        require(type(self._grammars), "accept_tokens")

    def restore(self, request: Any, output: list[int]) -> None:
        """A request's grammar must have been compiled. vLLM fails one whose output it rejects."""
        from vllm.v1.request import RequestStatus

        request.prefill_stats = None  # vLLM asserts that they cover no more than the prompt.
        step = self._GRAMMAR_TOKENS if request.use_structured_output else len(output)
        for at in range(0, len(output), step):
            request.append_output_token_ids(tokens := output[at : at + step])
            if not self._grammars.accept_tokens(request, tokens):
                error = UsageError("the output so far does not fit the request's grammar")
                request.structured_output_request.grammar = error
                request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
                return


def cache_end_of_restored_output(scheduler: Any) -> None:
    """By default vLLM caches a window or a state only where a prompt ends.

    The real request of a move would then compute again, while its client waits, all of the output
    that the prepare request has just computed.
    """
    require(type(coordinator := scheduler.kv_cache_manager.coordinator), "single_type_managers")
    for manager in coordinator.single_type_managers:
        require(type(manager), "cache_blocks")
        manager.cache_blocks = functools.partial(_cache_blocks, manager.cache_blocks)


def _cache_blocks(cache: Callable[..., Any], request: Any, *args: Any, **options: Any) -> Any:
    restored = len(read_output(request.kv_transfer_params))
    if restored and (ends := options.get("replay_boundaries")):
        options["replay_boundaries"] = (*ends, *(end + restored for end in ends))
    return cache(request, *args, **options)


class OffloadingStores:
    """Keeps a pull out of blocks that OffloadingConnector is still copying to the host.

    It lets vLLM free those, and finishes the copy first when it sees them allocated again. Before
    vLLM 0.35 it overlooks blocks that are allocated for another connector's load.
    """

    def __init__(self, connector: Any) -> None:
        from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

        self._schedulers: list[Any] = []
        if isinstance(connector, MultiConnector):
            for child in connector.sub_connectors:
                self._schedulers += OffloadingStores(child)._schedulers
        elif _is_offloading(connector) and vllm.__version_tuple__ < (0, 35):
            require(type(connector.connector_scheduler), "_current_batch_allocated_block_ids")
            self._schedulers.append(connector.connector_scheduler)

    def finish_before_writing(self, allocated: Any) -> None:
        for scheduler in self._schedulers:
            ids = (id for group in allocated.get_block_ids() for id in group if id)
            scheduler._current_batch_allocated_block_ids.update(ids)


def _is_offloading(connector: Any) -> bool:
    # By name, since its module is slow to import.
    return any(cls.__name__ == "OffloadingConnector" for cls in type(connector).__mro__)
