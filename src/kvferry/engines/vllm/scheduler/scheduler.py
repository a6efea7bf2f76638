"""The scheduler's hooks, which turn vLLM's requests into tasks, and reports into its outputs."""

from collections import deque
from dataclasses import replace
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.utils.network_utils import get_ip
from vllm.v1.request import RequestStatus

from kvferry.engines.vllm import patches
from kvferry.engines.vllm.capture import is_capture_engine
from kvferry.engines.vllm.compat import stop_polling_after
from kvferry.engines.vllm.metadata import ConnectorMetadata, HandshakeMetadata, WorkerMetadata
from kvferry.engines.vllm.metrics import ConnectorStats
from kvferry.engines.vllm.multi_connector import HeldBlocks, offloaded_blocks
from kvferry.engines.vllm.scheduler.capture import CaptureScheduler
from kvferry.engines.vllm.scheduler.context import SchedulerContext
from kvferry.engines.vllm.scheduler.fetches import FetchScheduler
from kvferry.engines.vllm.scheduler.heartbeats import start_heartbeats
from kvferry.engines.vllm.scheduler.idle import IdleSleep
from kvferry.engines.vllm.scheduler.offers import OfferScheduler
from kvferry.engines.vllm.scheduler.prefix_cache import PrefixCache
from kvferry.engines.vllm.scheduler.prefix_server import Lookup, PrefixServer
from kvferry.engines.vllm.scheduler.pulls import PullScheduler
from kvferry.engines.vllm.scheduler.requests import transfer_params
from kvferry.engines.vllm.scheduler.resumes import ResumeScheduler
from kvferry.engines.vllm.scheduler.status import StatusReporter
from kvferry.engines.vllm.settings import VllmSettings
from kvferry.errors import ConfigError
from kvferry.protocol.coordinator import OpenOffer, StartPull
from kvferry.protocol.ledger import OK, RankReport
from kvferry.protocol.prefix_keys import read_hints

_QUEUED = (RequestStatus.WAITING, RequestStatus.PREEMPTED)


class ConnectorScheduler:
    """The connector in the scheduler: sends tasks to the workers, and reads their reports."""

    def __init__(self, config: Any, cache_config: Any, settings: VllmSettings) -> None:
        patches.require_truncation()
        core = self._core = patches.EngineCoreHooks()
        self._context = SchedulerContext(config, cache_config, settings)
        self.coordinator = self._context.coordinator
        offers = CaptureScheduler if is_capture_engine(config) else OfferScheduler
        self.offers = offers(self._context)
        self.pulls = PullScheduler(self._context)
        self.prefix_server = PrefixServer(self._context, core)
        self.prefix_cache: PrefixCache | None = None  # if the engine shares its prefixes
        self.fetches: FetchScheduler | None = None  # if it can also receive
        self._held: HeldBlocks | None = None
        self._allocated: list[tuple[Any, Any]] = []  # in the step that is being scheduled
        self._local_tokens: dict[Any, int] = {}  # of the requests that this step has asked about
        self._refused: Any = None  # the request that this step has asked about, and given no blocks
        self._is_short_of_blocks = False  # in the last step
        self._loaded: set[Any] = set()  # requests that have yet to run after their load
        self._loads_in_flight: deque[set[int]] = deque()  # the jobs that each step starts to load
        self._spilled_by_rank: dict[int, int] = {}
        self._spilled_bytes = 0
        self._heartbeats = start_heartbeats(config, settings, self._context.secret, get_ip)
        core.fail_interrupted_requests()
        self.status = StatusReporter(self._context, core, self.pulls, self.prefix_server, get_ip)
        self._occupancy = self.status.occupancy
        self._idle = IdleSleep(core, self.coordinator, self._context.ranks, self._only_waits)
        # Only a step's statistics reach the HTTP server, so an idle engine takes one for this.
        self._unpublished = self.status.address is not None
        if self.status.address is not None:
            self._context.stats.set_status_address(self.status.address)

    def close(self) -> None:
        self.prefix_server.close()
        self.status.close()
        self._idle.close()
        if self.fetches is not None:
            self.fetches.close()
        if self._heartbeats is not None:
            self._heartbeats.stop()

    @property
    def needs_steps(self) -> bool:
        # Spilled offers too, since that is what keeps a stopping engine alive to serve them.
        has_offers = bool(self._spilled_bytes or len(self.prefix_server))
        return self.coordinator.needs_steps or has_offers or self._unpublished

    def bind(self, pool: Any) -> None:
        """vLLM's scheduler calls this, once it has made its block pool."""
        scheduler = patches.find_scheduler()
        self._recompute = patches.FailedLoadHandler(scheduler)
        self.resumes = ResumeScheduler(self._context.config, patches.OutputRestorer(scheduler))
        if self._context.coverage.must_truncate_prompt:  # It has a window or a state.
            patches.cache_end_of_restored_output(scheduler)
        patches.evict_unwritten_on_preemption(scheduler)
        self._stores = patches.OffloadingStores(scheduler.connector)
        self.pulls.quarantine.pool = self._occupancy.pool = pool
        self._held = HeldBlocks(pool) if isinstance(scheduler.connector, MultiConnector) else None
        context, config = self._context, self._context.config
        is_wanted = context.settings.share_prefixes and config.cache_config.enable_prefix_caching
        if is_wanted and context.coverage.is_prefix_cached and not is_capture_engine(config):
            offloaded = offloaded_blocks(scheduler.vllm_config, scheduler.kv_cache_config)
            cache = PrefixCache(config, patches.PrefixCacheHooks(scheduler), offloaded)
            self.prefix_cache = cache
            self.prefix_server.bind(cache, pool)
            if config.kv_transfer_config.is_kv_consumer:
                self.fetches = FetchScheduler(
                    context, cache, self.pulls, self.status.address, self._idle.wake
                )

    def on_handshake(self, by_rank: dict[tuple[int, int], HandshakeMetadata]) -> None:
        """The keys are a pipeline stage and a tensor-parallel rank."""
        if not all(isinstance(one, HandshakeMetadata) for one in by_rank.values()):
            raise ConfigError(
                "list KVFerryConnector first: this vLLM's MultiConnector passes on only the "
                "handshake of the first connector that has one"
            )
        ordered = sorted(by_rank.items())
        self._context.senders = tuple(one.endpoint for _, one in ordered if one.endpoint)
        self.status.layouts = tuple(one.layout for (_, rank), one in ordered if not rank)
        if isinstance(self.offers, CaptureScheduler):
            self.offers.on_handshake(next(one.hidden for _, one in ordered if one.hidden))

    def on_engine_fault(self) -> None:
        self._loads_in_flight.clear()
        self._idle.on_steps_lost()
        if self.prefix_cache is not None:
            self.prefix_cache.on_steps_lost()
        self.pulls.on_engine_fault()
        self.offers.on_engine_fault()
        self.status.on_fault()

    def on_new_request(self, request: Any) -> None:
        self.resumes.on_new_request(request)
        self.pulls.on_new_request(request)
        self.offers.on_new_request(request)
        if self.fetches is not None:
            self.fetches.on_new_request(request)
        self._occupancy.on_waiting(request, self.coordinator.can_start_pull(request))
        if not request.resumable:  # which may wait for its client, with no step due
            self.status.step_timer.on_request(request)

    def match(self, request: Any, local_tokens: int) -> int | None:
        """After any answer but None, vLLM allocates the request's blocks, or admits no more."""
        if self.resumes.restores_now(request):
            return None
        speed = self._occupancy.speed.tokens_per_s
        if self.fetches is not None and self.fetches.is_waiting(request, local_tokens, speed):
            return None
        self._local_tokens[request] = local_tokens
        if (tokens := self.pulls.match(request, local_tokens)) is not None:
            self._refused = request
        return tokens

    def on_allocated(self, request: Any, blocks: Any, external_tokens: int) -> None:
        self._refused = None
        self._loaded.discard(request)
        self._occupancy.on_allocated(request, is_loading=external_tokens > 0)
        self.pulls.on_allocated(request, blocks, external_tokens)
        self._allocated.append((request, blocks))
        if external_tokens:
            self._stores.finish_before_writing(blocks)

    def on_finished(
        self, request: Any, blocks: list[list[int]]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Return whether vLLM must delay freeing the blocks, and the params for decode."""
        self.status.step_timer.on_finished(request)
        self.status.on_finished(request)
        self._occupancy.on_finished(request)
        self._loaded.discard(request)
        self.resumes.on_finished(request)
        self.pulls.on_finished(request)
        if self.fetches is not None:
            self.fetches.on_finished(request)
        if self.prefix_cache is not None:
            self.prefix_cache.on_finished(request)
        is_held, params = self.offers.on_finished(request, blocks)
        if is_held and self._held is not None:
            self._held.hold(request, blocks)
            return False, params
        return is_held, params

    def build_metadata(self, step: Any) -> ConnectorMetadata:
        self.status.step_timer.on_step_begun()
        self._occupancy.on_step_begun(step)
        self.pulls.on_step()
        allocated, self._allocated = self._allocated, []
        running = step.num_scheduled_tokens
        for request, blocks in allocated:
            # The others wait for a load, perhaps another connector's.
            if request.request_id in running:
                self._on_running(request, blocks)
        self._local_tokens.clear()
        if self.prefix_cache is not None:
            self.prefix_cache.on_step_begun(step)
        self._break_stalls(step)
        unfilled = self.coordinator.unfilled_offers()
        written = [job for request, job in unfilled.items() if request.request_id in running]
        streams, commands = self.offers.streams(step), self.coordinator.commands()
        self._loads_in_flight.append(
            {one.job for one in commands if isinstance(one.task, StartPull)}
        )
        resets = 0 if self.prefix_cache is None else self.prefix_cache.resets
        address, may_sleep = self._idle.on_step_begun(is_empty=not running)
        if may_sleep:
            stop_polling_after(step)
        asks_spilled = self._spilled_bytes > 0
        return ConnectorMetadata(
            commands, written, streams, asks_spilled, resets, address, may_sleep
        )

    def on_output(self, output: Any) -> None:
        """vLLM applies the two sets of finished requests right after this, and asserts on each id.

        It counts reports rather than ranks, so the workers leave the sets alone, and the verdicts
        go in here.
        """
        if output.invalid_block_ids:
            # Another connector's load has failed, and blocks that we streamed may be written again.
            self.offers.on_engine_fault()
            if self.prefix_cache is not None:
                self.prefix_cache.forget()
        reports = output.kv_connector_worker_meta
        if not isinstance(reports, WorkerMetadata):
            return
        if isinstance(self.offers, CaptureScheduler):
            self.offers.on_sources(reports.sources)
        self._update_spilled(reports.spilled_bytes)
        received = set(output.finished_recving or ())
        sent = set(output.finished_sending or ())
        for ended in self.coordinator.on_reports(self._without_early_loads(reports.reports)):
            if isinstance(ended.request, Lookup):
                self.prefix_server.on_ended(ended)
            elif not isinstance(ended.began, OpenOffer):
                if self.pulls.on_ended(ended):
                    received.add(ended.request.request_id)
                    if not ended.request.is_finished():
                        self._loaded.add(ended.request)
                elif ended.blocks is not None or ended.request.status == RequestStatus.WAITING:
                    self._occupancy.on_waiting(ended.request)
            elif self.offers.on_ended(ended):
                if self._held is None:
                    sent.add(ended.request.request_id)
                else:
                    self._held.release(ended.request)
        self.prefix_server.on_reports()
        if failed := self.pulls.failed:
            self._recompute(failed)
            received |= failed
            failed.clear()
        for load in self.coordinator.take_unquarantined():
            self.pulls.quarantine.release(load)
        output.finished_recving, output.finished_sending = received or None, sent or None

    def take_stats(self) -> ConnectorStats | None:
        """The one hook that vLLM calls at the end of every step."""
        self.status.step_timer.on_step_ended()
        self._occupancy.on_step_ended()
        self._idle.on_step_ended()
        if self._loads_in_flight:
            self._loads_in_flight.popleft()
        if self.prefix_cache is not None:
            self.prefix_cache.on_step_ended()
        self._unpublished = False
        if self._context.stats.is_empty():
            return None
        stats, self._context.stats = self._context.stats, ConnectorStats()
        return stats

    def _on_running(self, request: Any, blocks: Any) -> None:
        """The request begins to compute in this step, perhaps again after a preemption."""
        self.offers.on_scheduled(request, blocks)
        known, fetched = request.num_computed_tokens, self.pulls.take_fetched_tokens(request)
        if self.prefix_cache is not None:
            self.prefix_cache.on_running(request, self._local_tokens.get(request, known))
        stats, params = self._context.stats, transfer_params(request)
        stats.count("prefill_tokens", "computed", request.num_tokens - known)
        # After a handoff or a resume, another engine has counted where the rest came from.
        has_run = request.num_preemptions or request.num_output_tokens
        if not (has_run or params.get("do_remote_prefill")):
            expected = round(read_hints(params).expected * request.num_prompt_tokens)
            stats.count("prefill_tokens", "local", max(known - fetched, 0))
            stats.count("prefill_tokens", "fetched", fetched)
            stats.count("predicted_tokens", amount=expected)

    def _break_stalls(self, step: Any) -> None:
        refused, self._refused = self._refused, None
        is_idle = not (step.num_scheduled_tokens or self.pulls.is_loading)
        # A loaded request may need one more block for its last token, and no hook tells of that.
        is_short = refused is not None or step.preempted_req_ids or (is_idle and self._loaded)
        self.offers.on_step(max(self._occupancy.lacking_blocks, 1) if is_short else 0, is_idle)
        self.prefix_server.on_step(bool(is_short), self._occupancy.requests)
        # A step that preempts does not look at the queue.
        self._is_short_of_blocks = bool(is_short) and not step.preempted_req_ids

    def _only_waits(self) -> bool:
        return not self.prefix_server.has_lookups and all(map(self._waits, self._core.requests))

    def _waits(self, request: Any) -> bool:
        """For something that ends with a wakeup, unlike a grammar or another connector's load."""
        coordinator = self.coordinator
        if request.is_finished():  # In a MultiConnector, vLLM keeps it only for another child.
            return self._held is None and coordinator.is_offered(request)
        return (
            coordinator.is_pulling(request)
            or coordinator.is_waiting(request)
            or (self.fetches is not None and self.fetches.awaits_answer(request))
            or (self._is_short_of_blocks and request.status in _QUEUED)
        )

    def _without_early_loads(self, reports: list[RankReport]) -> list[RankReport]:
        """With polling, a step's output may have the end of a load that a later step ordered.

        That step may yet be lost, and it may be the one that writes the prefix which the load
        continues. The ranks repeat their reports.
        """
        returning, *later = self._loads_in_flight or [set()]
        if not (early := set[int]().union(*later) - returning):
            return reports
        return [
            replace(
                report,
                outcomes={
                    job: outcome
                    for job, outcome in report.outcomes.items()
                    if job not in early or outcome.code != OK
                },
            )
            for report in reports
        ]

    def _update_spilled(self, by_rank: dict[int, int]) -> None:
        self._spilled_by_rank |= by_rank
        if (total := sum(self._spilled_by_rank.values())) != self._spilled_bytes:
            self._spilled_bytes = total
            self._context.stats.set_spilled_bytes(total)
