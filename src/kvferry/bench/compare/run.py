"""A comparison's steps: the checks, a warm-up, the rounds, and the report."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

import uvloop

from kvferry.bench.compare import plot
from kvferry.bench.compare.fleet import RunningFleet, find_fleet
from kvferry.bench.compare.load import OpenLoopLoad
from kvferry.bench.compare.options import REQUESTS_PER_ENGINE, CompareOptions
from kvferry.bench.compare.report import (
    ServingMode,
    Slo,
    Trial,
    find_problems,
    format_report,
    make_report,
)
from kvferry.bench.compare.trial import BURST, WARM_UPS_PER_ENGINE, TrialRunner
from kvferry.bench.compare.workload import synthetic
from kvferry.bench.output import check_writable, write_json
from kvferry.errors import ConfigError
from kvferry.launch.display import Display
from kvferry.utils.http import open_session

_RATE_SHARES = (0.25, 0.5, 0.75, 1)  # Of the throughput in a burst.


def run_comparison(options: CompareOptions, display: Display) -> int:
    """Return the exit status. If no run is possible, raise ConfigError."""
    plot_path = plot.choose_path(options.plot_path, display)
    check_writable("--json", options.json_path)
    fleet, trials = uvloop.run(_measure(options, display))
    report = make_report(trials, Slo(options.ttft_slo_s, options.itl_slo_s))
    display.say(f"\n{format_report(report)}")
    if options.json_path is not None:
        names = "prompt_tokens", "output_tokens", "rounds", "seed"
        settings = asdict(fleet) | {name: getattr(options, name) for name in names}
        write_json(options.json_path, settings, report)
    if plot_path is not None:
        plot.draw(report, _title(fleet, options), plot_path)
        display.say(f"Plot: {plot_path}")
    return 1 if report.problems else 0


def _title(fleet: RunningFleet, options: CompareOptions) -> str:
    return (
        f"{fleet.model} on {len(fleet.urls)} engines ({len(fleet.prefills)} for prefill), "
        f"{options.prompt_tokens} input and {options.output_tokens} output tokens"
    )


async def _measure(options: CompareOptions, display: Display) -> tuple[RunningFleet, list[Trial]]:
    async with open_session(options.api_key) as router, open_session(options.engine_key) as engines:
        fleet = await find_fleet(options.url, options.api_key, options.model)
        display.say(f"{_title(fleet, options)}.")
        loads = {ServingMode.DISAGGREGATED: OpenLoopLoad(router, [options.url], options.timeout_s)}
        if fleet.can_aggregate:
            loads[ServingMode.AGGREGATED] = OpenLoopLoad(engines, fleet.urls, options.timeout_s)
        else:
            display.say("SGLang engines cannot serve alone, so there is no aggregated mode.")
        try:
            return fleet, await _RateSweep(fleet, loads, options, display).run()
        finally:
            display.end_progress()


@dataclass(frozen=True)
class _RateSweep:
    """Runs a trial for each round, request rate and serving mode."""

    fleet: RunningFleet
    loads: Mapping[ServingMode, OpenLoopLoad]
    options: CompareOptions
    display: Display

    async def run(self) -> list[Trial]:
        options, modes, trials = self.options, list(self.loads), []
        count = options.requests or REQUESTS_PER_ENGINE * len(self.fleet.urls)
        for mode in reversed(modes):
            await self._burst(mode, WARM_UPS_PER_ENGINE * len(self.fleet.urls), "the warm-up")
        rates = sorted(set(options.rates or await self._find_rates(modes[-1], count)))
        least_s = len(modes) * options.rounds * sum(count / rate for rate in rates)
        self.display.say(
            f"{options.rounds} x {count} requests in each mode, at "
            f"{', '.join(f'{rate:g}' for rate in rates)} req/s: about {least_s:.0f} s or more."
        )
        for number in range(options.rounds):
            for index, rate in enumerate(rates):
                seed = f"{options.seed} {number} {index}"
                # The modes take turns at going first, so that a drift favours neither.
                for mode in reversed(modes) if (number + index) % 2 else modes:
                    self._show_progress(f"round {number + 1}, {rate:g} req/s, {mode}")
                    trials.append(await self._run_trial(mode, count, rate, seed))
        return trials

    def _show_progress(self, line: str) -> None:
        if self.display.live:
            self.display.progress(line)

    async def _find_rates(self, mode: ServingMode, count: int) -> list[float]:
        burst = await self._burst(mode, count, "the burst that finds the rates")
        throughput = count / burst.duration_s
        self.display.say(f"The {mode} throughput in a burst is {throughput:.3g} req/s.")
        return [float(f"{share * throughput:.2g}") for share in _RATE_SHARES]

    async def _burst(self, mode: ServingMode, count: int, purpose: str) -> Trial:
        self._show_progress(f"{purpose}: {count} requests, {mode}")
        trial = await self._run_trial(mode, count, BURST)
        for problem in find_problems([trial]):
            advice = f"`kvferry doctor --url {self.options.url}` may find the cause."
            raise ConfigError(f"in {purpose}, {problem}\n{advice}")
        return trial

    async def _run_trial(self, mode: ServingMode, count: int, rate: float, seed: str = "") -> Trial:
        workload = synthetic(count, self.options.prompt_tokens, self.options.output_tokens)
        runner = TrialRunner(self.loads[mode], self.fleet, self.options.engine_key)
        return await runner.run(workload, mode, rate, seed)
