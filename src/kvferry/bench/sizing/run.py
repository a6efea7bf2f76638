"""The steps of a run: the checks, a warm-up, the search, the roles put back, and the report."""

import asyncio
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial

import aiohttp
import uvloop

from kvferry.bench.compare.fleet import RunningFleet, find_fleet, is_busy, read_context
from kvferry.bench.compare.load import OpenLoopLoad
from kvferry.bench.compare.options import (
    REQUESTS_PER_ENGINE,
    TRACE_REQUESTS_PER_ENGINE,
    CompareOptions,
    check_rate,
)
from kvferry.bench.compare.plot import choose_path
from kvferry.bench.compare.report import ServingMode, Slo
from kvferry.bench.compare.trial import BURST, WARM_UPS_PER_ENGINE, TrialRunner
from kvferry.bench.compare.workload import MIN_TOKENS, Workload, from_trace, synthetic
from kvferry.bench.output import check_writable, write_json
from kvferry.bench.sizing import plot
from kvferry.bench.sizing.report import (
    SizingReport,
    SplitTrial,
    format_report,
    make_report,
    split_name,
)
from kvferry.bench.sizing.roles import Roles
from kvferry.bench.sizing.search import FIRST_SHARE, InvalidTrial, Search, first_splits
from kvferry.bench.traces import Trace, read_trace
from kvferry.errors import ConfigError
from kvferry.launch.display import Display
from kvferry.router import on_stop_signals
from kvferry.utils.http import open_session

INTERRUPTED = 130

# Unless --requests is given, arrivals last about this long, so that a queue has time to show.
_TRIAL_S = 30
_MAX_REQUESTS = 100_000
_WARM_UP_TOKENS = 4096  # A burst of a trace's longest prompt could run past --timeout.
_WATCH_S = 2.0  # For other clients' requests, before the first of ours.
_IDLE_S = 30.0  # In this time, the router has ended the requests that a trial gave up on.
_POLL_S = 0.1


def run_sizing(options: CompareOptions, display: Display) -> int:
    """Return the exit status. If no run is possible, raise ConfigError."""
    plot_path = choose_path(options.plot_path, display)
    check_writable("--json", options.json_path)
    trace = read_trace(options.trace.path, options.trace.block_tokens) if options.trace else None
    run, report = uvloop.run(_measure(options, trace, display))
    if report is None:
        display.say("Interrupted.")
        return INTERRUPTED
    display.say(f"\n{format_report(report, run.workload.recorded_rate)}")
    if (prefills := report.recommended_prefill) is not None and (
        commands := run.roles.commands(run.roles.changes_for(prefills))
    ):
        display.say("\n  ".join(["To switch to it:", *commands]))
    if options.json_path is not None:
        write_json(options.json_path, run.settings, report)
    if plot_path is not None:
        plot.draw(report, run.title, plot_path)
        display.say(f"Plot: {plot_path}")
    return 1 if report.problems or run.left_relabelled else 0


async def _measure(
    options: CompareOptions, trace: Trace | None, display: Display
) -> "tuple[_SizingRun, SizingReport | None]":
    fleet = await find_fleet(options.url, options.api_key, options.model, needs_both_roles=False)
    make: Callable[[int], Workload]
    if trace and options.trace:
        context = await read_context(options.url, options.api_key, fleet.model)
        make = partial(from_trace, trace, options.trace, context=context)
    else:
        make = partial(
            synthetic, prompt_tokens=options.prompt_tokens, output_tokens=options.output_tokens
        )
    async with open_session(options.api_key) as session:
        run = _SizingRun(options, fleet, make, session, display)
        return run, await run.until_signal()


class _SizingRun:
    """Measures one workload through the router, on the fleet's own split or on several."""

    def __init__(
        self,
        options: CompareOptions,
        fleet: RunningFleet,
        make_workload: Callable[[int], Workload],
        session: aiohttp.ClientSession,
        display: Display,
    ) -> None:
        self._options, self._fleet, self._display = options, fleet, display
        self._engines, self._current = len(fleet.prefills + fleet.decodes), len(fleet.prefills)
        self._slo = Slo(options.ttft_slo_s, options.itl_slo_s)
        # A trace's longest answers take minutes, even if every token meets the SLO.
        per_token_s = options.itl_slo_s if options.trace else 0
        load = OpenLoopLoad(session, [options.url], options.timeout_s, per_token_s)
        self._runner = TrialRunner(load, fleet, options.engine_key)
        per_engine = TRACE_REQUESTS_PER_ENGINE if options.trace else REQUESTS_PER_ENGINE
        self._make_workload = make_workload
        self.workload = make_workload(options.requests or per_engine * self._engines)
        self.roles = Roles(options.url, options.api_key, fleet)
        self.left_relabelled = False

    @property
    def title(self) -> str:
        return f"{self._fleet.model} on {self._engines} engines, {self.workload.title}"

    @property
    def settings(self) -> dict[str, object]:
        workload = self.workload
        return asdict(self._fleet) | {
            "workload": workload.title,
            "notes": workload.notes,
            "length_scale": workload.length_scale,
            "recorded_rate": workload.recorded_rate,
            "seed": self._options.seed,
        }

    async def until_signal(self) -> SizingReport | None:
        """A signal cancels only the measuring, so that no signal can stop the restoring."""
        task = asyncio.create_task(self._run())
        on_stop_signals(task.cancel)
        await asyncio.wait([task])
        if self.roles.were_changed:
            advice = await self.roles.restore()
            self.left_relabelled = advice is not None
            self._display.end_progress()
            # Ctrl-C also ends a `tee` that the output goes to.
            display = Display(sys.stderr) if advice else self._display
            display.say(advice or "The engines have their roles back.")
        return None if task.cancelled() else task.result()

    async def _run(self) -> SizingReport:
        options, splits = self._options, await self._first_splits()
        rates = self._given_rates()
        await self._look_for_other_clients()
        await self._warm_up()
        first_rate = max(rates) if rates else FIRST_SHARE * await self._throughput(splits[0])
        if (lasting := min(round(first_rate * _TRIAL_S), _MAX_REQUESTS)) > len(self.workload):
            self.workload = self._make_workload(options.requests or lasting)
        self._display.say("\n".join([f"{self.title}.", *self.workload.notes]))
        may_refine = options.find_split and not options.splits
        search = Search(
            self._trial, self._engines, self._current, splits, may_refine, options.rounds
        )
        with suppress(InvalidTrial):  # The report says what went wrong.
            await (search.at_rates(self._given_rates()) if rates else search.from_rate(first_rate))
        return make_report(search.trials, self._slo, self._engines, self._current)

    def _given_rates(self) -> list[float]:
        trace, recorded_rate = self._options.trace, self.workload.recorded_rate
        if trace and trace.speed and recorded_rate:
            rate = trace.speed * recorded_rate
            check_rate(f"--speed times the recorded {recorded_rate:.3g} req/s", rate)
            return [rate]
        return sorted(set(self._options.rates))

    async def _first_splits(self) -> list[int]:
        if not self._options.find_split:
            return [self._current]
        await self.roles.check()
        if not all(0 <= one < self._engines for one in self._options.splits):
            raise ConfigError(f"--splits must be from 0 to {self._engines - 1} prefill engines")
        return sorted(set(self._options.splits)) or first_splits(self._engines, self._current)

    async def _look_for_other_clients(self) -> None:
        if not await self._becomes(busy=True, within_s=_WATCH_S):
            return
        if self._options.find_split:
            raise ConfigError(
                "the engines are serving other clients, which --find-split would hold up by "
                "changing roles and overloading them. Run it on a fleet without traffic."
            )
        self._display.say(
            "WARNING: the engines are serving other clients. This run will slow them down, and "
            "they will lower its results."
        )

    async def _becomes(self, busy: bool, within_s: float) -> bool:
        options, deadline_s = self._options, time.monotonic() + within_s
        while await is_busy(options.url, options.api_key, self._fleet, options.engine_key) != busy:
            if time.monotonic() > deadline_s:
                return False
            await asyncio.sleep(_POLL_S)
        return True

    async def _warm_up(self) -> None:
        """With --find-split, in both directions, which shows that engines can swap roles."""
        self._display.say(f"Warming up {self._engines} engines.")
        if not self._options.find_split:
            await self._first_burst(self._current, "the warm-up")
            return
        self._display.say(
            "The engines' roles will now change. Should this process be killed, set them again "
            f"with `kvferry role`. Prefill: {', '.join(self._fleet.prefills) or 'none'}."
        )
        half = self._engines // 2
        purpose = "the warm-up, in which engines swap roles and so need kv_role kv_both"
        workload = await self._first_burst(half, purpose)
        other = {"prefill": "decode", "decode": "prefill"}
        await self.roles.take({url: other[role] for url, role in self.roles.of_split(half).items()})
        _check(await self._send(workload, self._engines - half, BURST), purpose)

    async def _first_burst(self, split: int, purpose: str) -> Workload:
        """Return its requests. They are long only if the router hands no shorter ones off."""
        count, longest = WARM_UPS_PER_ENGINE * self._engines, self.workload.longest_prompt
        for tokens in sorted({min(longest, _WARM_UP_TOKENS), longest}):
            workload = synthetic(count, tokens, MIN_TOKENS)
            trial = await self._run_trial(workload, split, BURST)
            if trial.pulls.handoffs or trial.pulls.failures or not trial.problems:
                break
        _check(trial, purpose)
        return workload

    async def _throughput(self, split: int) -> float:
        burst = await self._run_trial(self.workload, split, BURST)
        _check(burst, "the burst that finds the rate", may_overload=True)
        throughput = len(burst.ttfts_s) / burst.span_s
        name = split_name(split, self._engines)
        self._display.say(f"The throughput in a burst is {throughput:.3g} req/s ({name}).")
        return throughput

    async def _trial(self, split: int, rate: float, number: int) -> SplitTrial:
        what = f"Round {number + 1}, {rate:.3g} req/s, {split_name(split, self._engines)}"
        if self._display.live:
            self._display.progress(f"{what}: {len(self.workload) / rate:,.0f} s or more")
        trial = await self._run_trial(self.workload, split, rate, f"{self._options.seed} {number}")
        self._display.say(f"{what}: {trial.slo_attainment:.0%} met the SLO.")
        return trial

    async def _run_trial(
        self, workload: Workload, split: int, rate: float, seed: str = ""
    ) -> SplitTrial:
        if not self._options.find_split:
            return await self._send(workload, split, rate, seed)
        await self.roles.take(roles := self.roles.of_split(split))
        trial = await self._send(workload, split, rate, seed)
        await self.roles.confirm(roles)
        if not await self._becomes(busy=False, within_s=_IDLE_S):
            raise ConfigError("other clients have begun to use the engines, so the run ends here")
        return trial

    async def _send(
        self, workload: Workload, split: int, rate: float, seed: str = ""
    ) -> SplitTrial:
        has_both_roles = split > 0 and (self._options.find_split or bool(self._fleet.decodes))
        mode = ServingMode.DISAGGREGATED if has_both_roles else ServingMode.AGGREGATED
        trial = await self._runner.run(workload, mode, rate, seed)
        completed = sum(not one.failure for one in trial.requests)
        return SplitTrial.of(split, trial, self._slo, workload.least_handoffs(completed))


def _check(trial: SplitTrial, purpose: str, may_overload: bool = False) -> None:
    problems, completed = list(trial.problems), len(trial.ttfts_s)
    if completed < (1 if may_overload else trial.requests):
        problems.append(
            f"{trial.requests - completed} requests were refused, or ran past --timeout"
        )
    if problems:
        raise ConfigError(
            f"in {purpose}, {problems[0]}\n`kvferry doctor --url` may find the cause."
        )
