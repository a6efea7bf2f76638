"""The scheduler's side of the connector: sends orders, and turns verdicts into vLLM's terms."""

from typing import Any

from vllm.utils.network_utils import get_ip

from kvferry.engines.vllm import planes
from kvferry.engines.vllm.captures import Captures
from kvferry.engines.vllm.core import Core
from kvferry.engines.vllm.discovery import start_heartbeats
from kvferry.engines.vllm.exports import Exports
from kvferry.engines.vllm.imports import Imports
from kvferry.engines.vllm.metadata import Address, Orders, Reports
from kvferry.engines.vllm.metrics import Stats
from kvferry.engines.vllm.settings import Settings
from kvferry.engines.vllm.shared import Shared
from kvferry.engines.vllm.vitals import Vitals
from kvferry.protocol.capture import Source
from kvferry.protocol.coordinator import Announce


class SchedulerSide:
    def __init__(self, config: Any, cache_config: Any, settings: Settings) -> None:
        self._shared = Shared(config, cache_config, settings)
        self.coordinator = self._shared.coordinator
        self.exports = (
            Captures(self._shared, planes.find_layer(cache_config)[1])
            if planes.captures(config)
            else Exports(self._shared)
        )
        self.imports = Imports(self._shared)
        self._spilled_bytes = 0
        self._pulse = start_heartbeats(config, settings, self._shared.secret, get_ip)
        core = Core()
        core.fail_answers_that_are_cut()
        self.vitals = Vitals(
            self._shared, core, self.imports.quarantine, lambda: self.exports.senders, get_ip
        )
        # Only a step's statistics reach the HTTP server, so an idle engine takes one for this.
        self._unpublished = self.vitals.address is not None
        if self.vitals.address is not None:
            self._shared.stats.set_status_address(self.vitals.address)

    def close(self) -> None:
        self.vitals.close()
        if self._pulse is not None:
            self._pulse.stop()

    @property
    def needs_steps(self) -> bool:
        # Spilled offers too, for that is what keeps a stopping engine alive to serve them.
        pending = self.imports.failed or self._spilled_bytes or self._unpublished
        return self.coordinator.needs_steps or bool(pending)

    def on_handshake(self, by_place: dict[tuple[int, int], Address]) -> None:
        """The keys are a stage and a rank."""
        ordered = sorted(by_place.items())
        self.exports.senders = tuple(one.endpoint for _, one in ordered if one.endpoint)
        self.vitals.layouts = tuple(one.layout for (_, rank), one in ordered if not rank)
        self._note_source(ordered[0][1].source)

    def on_engine_fault(self) -> None:
        self.imports.on_engine_fault()
        self.exports.on_engine_fault()
        self.vitals.on_fault()

    def orders(self, step: Any) -> Orders:
        self.vitals.progress.on_step_begun()
        exports, running = self.coordinator.unfilled(), step.num_scheduled_tokens
        written = [job for request, job in exports.items() if request.request_id in running]
        streams, failed = self.exports.streams(step), set(self.imports.failed)
        return Orders(self.coordinator.orders(), failed, written, streams, self._spilled_bytes > 0)

    def on_output(self, output: Any) -> None:
        """vLLM applies the two sets of finished requests right after this, and asserts on each id.

        It counts reports rather than ranks, so the workers leave the sets alone, and the verdicts
        go in here. Failures it has applied already; those came as the workers' echo.
        """
        reports = output.kv_connector_worker_meta
        if not isinstance(reports, Reports):
            return
        self._note_source(reports.source)
        if self._spilled_bytes != reports.spilled_bytes:
            self._spilled_bytes = reports.spilled_bytes
            self._shared.stats.set_spilled_bytes(self._spilled_bytes)
        repeats = reports.echoed - self.imports.failed
        self.imports.failed -= reports.echoed
        received = set(output.finished_recving or ()) - repeats
        sent = set(output.finished_sending or ())
        for ended in self.coordinator.on_reports(reports.reports):
            if isinstance(ended.began, Announce):
                if self.exports.on_ended(ended):
                    sent.add(ended.request.request_id)
            elif self.imports.on_ended(ended):
                received.add(ended.request.request_id)
        for load in self.coordinator.take_cleared():
            self.imports.quarantine.release(load)
        output.finished_recving, output.finished_sending = received or None, sent or None

    def take_stats(self) -> Stats | None:
        """The one hook that vLLM calls at the end of every step."""
        self.vitals.progress.on_step_ended()
        self._unpublished = False
        if self._shared.stats.is_empty():
            return None
        stats, self._shared.stats = self._shared.stats, Stats()
        return stats

    def _note_source(self, source: Source | None) -> None:
        if source is not None and isinstance(self.exports, Captures):
            self.exports.source = source
