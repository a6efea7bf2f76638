"""`kvferry bench --chaos`: start a fleet, learn the right answers, do harm, and report."""

import asyncio
import json
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path

import uvloop

from kvferry.bench import logs
from kvferry.bench.answers import Answer
from kvferry.bench.client import ask
from kvferry.bench.conductor import RESTART_TIMEOUT_S, Conductor
from kvferry.bench.fleet import Fleet, Plan
from kvferry.bench.load import Ask, Load, ask_for_references
from kvferry.bench.member import Member
from kvferry.bench.options import Options
from kvferry.bench.readings import Handoffs, Reading
from kvferry.bench.report import Observed, Report, make_report
from kvferry.bench.schedule import make_schedule
from kvferry.bench.table import render
from kvferry.bench.waiting import until
from kvferry.bench.workload import Case, make_cases
from kvferry.errors import ConfigError
from kvferry.launch.display import Display
from kvferry.launch.supervisor import EngineFailed
from kvferry.router import on_stop_signals

INTERRUPTED = 130


def chaos(options: Options, display: Display) -> int:
    """Return the exit status. If no run is possible, raise ConfigError. No process is left."""
    plan = Plan(options)
    if options.json_path is not None:
        logs.check_writable(options.json_path)
    with ExitStack() as stack:
        log_dir = logs.open_logs(options.log_dir, stack)
        fleet = Fleet(plan, log_dir, display, stack)
        hardware = f"GPU {','.join(plan.machine.gpus)}" if plan.machine.gpus else "the CPU"
        display.say(
            f"Starting {options.prefill} prefill and {options.decode} decode engines, and a "
            f"plain one, for {options.model} on {hardware}.\nLogs: {log_dir}"
        )
        report = uvloop.run(_Run(fleet, options, log_dir, display).main())
    if report is None:
        display.say("Interrupted.")
        return INTERRUPTED
    display.say(f"\n{render(report)}")
    if report.wrong or report.failed:
        display.say(f"The requests and their answers: {log_dir / logs.EVIDENCE}")
    if options.json_path is not None:
        _write_json(report, options, options.json_path)
    return 0 if report.passed else 1


def _write_json(report: Report, options: Options, path: Path) -> None:
    # Not the engines' flags, which may hold a key.
    run = {name: getattr(options, name) for name in ("model", "prefill", "decode", "seed")}
    try:
        path.write_text(json.dumps(run | asdict(report), indent=2) + "\n")
    except OSError as error:
        raise ConfigError(f"--json: {error}") from None


class _Run:
    def __init__(self, fleet: Fleet, options: Options, log_dir: Path, display: Display) -> None:
        self._fleet, self._options, self._log_dir, self._display = fleet, options, log_dir, display

    async def main(self) -> Report | None:
        run = asyncio.create_task(self._run())
        # Cancelled twice, a supervisor would stop waiting for its processes to end.
        on_stop_signals(lambda: run.cancelling() or run.cancel())
        await asyncio.wait([run])
        return None if run.cancelled() else run.result()

    async def _run(self) -> Report:
        try:
            async with self._fleet.running():
                return make_report(await self._observe(await self._learn_answers()))
        except ExceptionGroup as group:
            if isinstance(cause := group.exceptions[0], EngineFailed | ConfigError):
                raise ConfigError(str(cause)) from None
            raise

    def _asking(self, url: str) -> Ask:
        return partial(ask, self._fleet.session, url, timeout_s=self._options.timeout_s)

    async def _learn_answers(self) -> dict[Case, Answer]:
        options, fleet = self._options, self._fleet
        cases = make_cases(options.seed, options.requests)
        self._display.say(f"Asking the plain engine for {len(cases)} answers.")
        ask_plain = self._asking(fleet.plain.engine.url)
        references = await ask_for_references(ask_plain, cases, options.concurrency)
        await fleet.dismiss_plain()
        return references

    async def _observe(self, references: Mapping[Case, Answer]) -> Observed:
        options, fleet, display = self._options, self._fleet, self._display
        display.say(f"Sending at least {options.requests} requests to {fleet.url}/.")
        evidence = self._log_dir / logs.EVIDENCE
        load = Load(self._asking(fleet.url), references, options, evidence, display)
        conductor, began_s = Conductor(fleet, load, options, display), time.monotonic()
        schedule = make_schedule(options.seed, options.faults, options.kinds, options.requests)
        async with asyncio.TaskGroup() as group:
            group.create_task(load.run())
            await conductor.run(schedule)
            load.allow_end()
        seconds = time.monotonic() - began_s
        display.say("Waiting for every engine to be back, and to free its blocks.")
        readings = await asyncio.gather(*map(self._read_at_last, fleet.members))
        status = await fleet.router_status()
        return Observed(
            seconds,
            load.results,
            conductor.strikes,
            sum((member.handoffs for member in fleet.members), Handoffs()),
            fleet.proxies.relayed_bytes,
            status["retries"],
            status["resumes"],
            {m.plan.name: reading for m, reading in zip(fleet.members, readings, strict=True)},
            {m.plan.name: m.crashes for m in fleet.members},
            conductor.problems,
            status["overlaps"],
            fleet.must_overlap,
            fleet.must_spill,
        )

    async def _read_at_last(self, member: Member) -> Reading | None:
        is_back = await until(lambda: member.is_ready, RESTART_TIMEOUT_S)
        return await self._fleet.read_when_empty(member) if is_back else None
