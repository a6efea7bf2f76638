"""The steps of a chaos run: start a fleet, collect reference answers, inject faults, report."""

import asyncio
import logging
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from logging.handlers import RotatingFileHandler
from pathlib import Path

import uvloop

from kvferry.bench.fault_injection.answers import Answer
from kvferry.bench.fault_injection.fleet import ChaosEngine, ChaosFleet, FleetPlan
from kvferry.bench.fault_injection.injector import RESTART_TIMEOUT_S, FaultInjector, wait_until
from kvferry.bench.fault_injection.load import (
    ClosedLoopLoad,
    SendCase,
    collect_references,
    send_case,
)
from kvferry.bench.fault_injection.metrics import CacheMetrics, HandoffCounts
from kvferry.bench.fault_injection.plan import ChaosOptions
from kvferry.bench.fault_injection.report import Observations, format_report, make_report
from kvferry.bench.fault_injection.workload import Case, make_agents
from kvferry.bench.output import check_writable, write_json
from kvferry.errors import ConfigError
from kvferry.launch.display import Display
from kvferry.launch.supervisor import EngineFailed
from kvferry.router import on_stop_signals
from kvferry.router.telemetry.request_log import log_requests_to
from kvferry.utils.http import open_session

_INTERRUPTED = 130
_BAD_ANSWERS = "bad-answers.jsonl"
_LOG_BYTES = 64 << 20


def chaos(options: ChaosOptions, display: Display) -> int:
    """Return the exit status. If no run is possible, raise ConfigError. No process is left."""
    plan = FleetPlan(options)
    check_writable("--json", options.json_path)
    with ExitStack() as stack:
        log_dir = _open_logs(options.log_dir, stack)
        fleet = ChaosFleet(plan, log_dir, display, stack)
        gpus = plan.setup.machine.gpus
        hardware = f"GPU {','.join(gpus)}" if gpus else "the CPU"
        display.say(
            f"Starting {options.prefill} prefill and {options.decode} decode engines, and a "
            f"reference engine, for {options.model} on {hardware}.\nLogs: {log_dir}"
        )
        observed = uvloop.run(_ChaosRun(fleet, options, log_dir, display).run_until_signal())
    if observed is None:
        display.say("Interrupted.")
        return _INTERRUPTED
    report = make_report(observed)
    display.say(f"\n{format_report(report, observed.features)}")
    if report.wrong or report.failed:
        display.say(f"The wrong and failed requests: {log_dir / _BAD_ANSWERS}")
    if options.json_path is not None:
        # Not the engines' flags, which may hold a key.
        names = "model", "engine", "prefill", "decode", "seed"
        settings = {name: getattr(options, name) for name in names}
        write_json(options.json_path, settings, report)
    return 0 if report.passed else 1


def _open_logs(requested: Path | None, stack: ExitStack) -> Path:
    """The router's warnings are expected here, so they go to a file too."""
    try:
        folder = (requested or Path(tempfile.mkdtemp(prefix="kvferry-chaos-"))).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _BAD_ANSWERS).write_bytes(b"")
        requests, events = (
            stack.enter_context(closing(RotatingFileHandler(folder / name, "a", _LOG_BYTES, 1)))
            for name in ("requests.log", "router.log")
        )
    except OSError as error:
        raise ConfigError(f"cannot write to the log directory: {error}") from None
    log_requests_to(requests)
    events.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("kvferry")
    stack.callback(logger.setLevel, logger.level)
    stack.callback(logger.removeHandler, events)
    logger.setLevel(logging.INFO)
    logger.addHandler(events)
    return folder


class _ChaosRun:
    """One run on a fleet, from its start to the report."""

    def __init__(self, fleet: ChaosFleet, options: ChaosOptions, log_dir: Path, display: Display):
        self._fleet, self._options, self._log_dir, self._display = fleet, options, log_dir, display

    async def run_until_signal(self) -> Observations | None:
        task = asyncio.create_task(self._run())
        # Cancelled twice, a supervisor would stop waiting for its processes to exit.
        on_stop_signals(lambda: task.cancelling() or task.cancel())
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    async def _run(self) -> Observations:
        options, fleet = self._options, self._fleet
        try:
            async with open_session(fleet.api_key) as session, fleet.running():
                model = await fleet.served_model()
                send = partial(send_case, session, model=model, timeout_s=options.timeout_s)
                send_reference = partial(send, fleet.reference.engine.url)
                references = await self._collect_references(send_reference)
                return await self._run_load_and_faults(partial(send, fleet.url), references)
        except ExceptionGroup as group:
            if isinstance(cause := group.exceptions[0], EngineFailed | ConfigError):
                raise ConfigError(str(cause)) from None
            raise

    async def _collect_references(self, send: SendCase) -> dict[Case, Answer]:
        options, fleet, setup = self._options, self._fleet, self._fleet.setup
        cases = setup.make_cases()
        if any(fault.kind == "rolling-restart" for fault in setup.schedule):
            cases = make_agents(options.seed, setup.agents) + cases  # First, as they take longest.
        count = sum(1 + len(case.later_turns) for case in cases)
        self._display.say(f"Collecting {count} answers from the reference engine.")
        references = await collect_references(send, cases, options.concurrency)
        await fleet.stop_reference()
        return references

    async def _run_load_and_faults(
        self, send: SendCase, references: Mapping[Case, Answer]
    ) -> Observations:
        options, fleet, display = self._options, self._fleet, self._display
        display.say(f"Sending at least {options.requests} requests to {fleet.url}/.")
        load = ClosedLoopLoad(send, references, options, self._log_dir / _BAD_ANSWERS, display)
        injector, began_s = FaultInjector(fleet, load, options, display), time.monotonic()
        async with asyncio.TaskGroup() as group:
            group.create_task(load.run())
            await injector.run(fleet.setup.schedule)
            load.allow_end()
        seconds = time.monotonic() - began_s
        display.say("Waiting for every engine to recover, and to free its KV blocks.")
        metrics = await asyncio.gather(*map(self._read_final_metrics, fleet.engines))
        status = await fleet.router_status()
        return Observations(
            seconds=seconds,
            results=load.results,
            faults=injector.injected,
            handoffs=sum((engine.handoffs for engine in fleet.engines), HandoffCounts()),
            relayed_bytes=fleet.proxy.relayed_bytes,
            retries=status.retries,
            resumes=status.resumes,
            final_metrics={e.plan.name: m for e, m in zip(fleet.engines, metrics, strict=True)},
            crashes={engine.plan.name: engine.crashes for engine in fleet.engines},
            problems=injector.problems,
            overlaps=status.overlaps,
            features=fleet.setup.features,
            fetches=sum((engine.fetches for engine in fleet.engines), HandoffCounts()),
            skipped_prefills=await fleet.router_count("handoffs", reason="cached"),
            moves=status.moves,
            failed_moves=await fleet.router_count("moves", outcome="failed"),
            abandoned=load.abandoned,
        )

    async def _read_final_metrics(self, engine: ChaosEngine) -> CacheMetrics | None:
        recovered = await wait_until(lambda: engine.is_ready, RESTART_TIMEOUT_S)
        return await self._fleet.wait_for_empty_cache(engine) if recovered else None
