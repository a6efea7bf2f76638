"""A comparison's options, and its steps: the checks, a warm-up, the rounds, and the report."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import uvloop

from kvferry.bench.compare import plot
from kvferry.bench.compare.fleet import RunningFleet, find_fleet, pulls_since, read_metrics
from kvferry.bench.compare.load import OpenLoopLoad, arrival_times, random_request
from kvferry.bench.compare.report import (
    ServingMode,
    Slo,
    Trial,
    find_problems,
    format_report,
    make_report,
)
from kvferry.bench.output import check_writable, write_json
from kvferry.errors import ConfigError
from kvferry.launch.display import Display
from kvferry.router import Settings
from kvferry.transfer.arguments import check_seconds
from kvferry.utils.http import open_session

REQUESTS_PER_ENGINE = 20
DEFAULT_PLOT = Path("kvferry-bench.png")

_MIN_RATE, _MAX_RATE = 0.001, 100_000
_RATE_SHARES = (0.25, 0.5, 0.75, 1)  # Of the throughput in a burst.
_WARM_UPS_PER_ENGINE = 2


@dataclass(frozen=True)
class CompareOptions:
    """The options of `kvferry bench --url`."""

    url: str
    model: str | None = None
    rates: Sequence[float] = ()  # Requests per second. Without any, a burst finds suitable ones.
    requests: int | None = None  # For each rate, round and mode.
    rounds: int = 3
    prompt_tokens: int = 1024
    output_tokens: int = 64
    ttft_slo_s: float = 2.0
    itl_slo_s: float = 0.1
    seed: int = 0
    timeout_s: float = 120.0
    api_key: str | None = field(default=None, repr=False)
    engine_key: str | None = field(default=None, repr=False)
    plot_path: Path | None = None
    json_path: Path | None = None

    def __post_init__(self) -> None:
        Settings(api_key=self.api_key, engine_key=self.engine_key)  # It refuses invalid keys.
        check_seconds("--timeout", self.timeout_s, ConfigError)
        check_seconds("--first-token-limit", self.ttft_slo_s, ConfigError)
        check_seconds("--gap-limit", self.itl_slo_s, ConfigError)
        for rate in self.rates:
            if not _MIN_RATE <= rate <= _MAX_RATE:
                raise ConfigError(f"--rates must be from {_MIN_RATE} to {_MAX_RATE}, not {rate}")


def run_comparison(options: CompareOptions, display: Display) -> int:
    """Return the exit status. If no run is possible, raise ConfigError."""
    plot_path = _choose_plot_path(options.plot_path, display)
    check_writable("--plot", plot_path)
    check_writable("--json", options.json_path)
    fleet, trials = uvloop.run(_measure(options, display))
    report = make_report(trials, Slo(options.ttft_slo_s, options.itl_slo_s))
    display.say(f"\n{format_report(report)}")
    if options.json_path is not None:
        names = "prompt_tokens", "output_tokens", "rounds", "seed"
        settings = asdict(fleet) | {name: getattr(options, name) for name in names}
        write_json(options.json_path, settings, report)
    if plot_path is not None:
        try:
            plot.draw(report, _title(fleet, options), plot_path)
        except OSError as error:
            raise ConfigError(f"--plot: {error}") from None
        display.say(f"Plot: {plot_path}")
    return 1 if report.problems else 0


def _choose_plot_path(requested: Path | None, display: Display) -> Path | None:
    if requested is not None and requested.suffix.lower() not in plot.SUFFIXES:
        raise ConfigError(f"--plot must end in {', '.join(plot.SUFFIXES)}")
    if plot.can_draw():
        return requested or DEFAULT_PLOT
    if requested is not None:
        raise ConfigError(plot.MISSING)
    display.say(f"There will be a table only, as {plot.MISSING}.")
    return None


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
            await self._burst(mode, _WARM_UPS_PER_ENGINE * len(self.fleet.urls), "the warm-up")
        rates = sorted(set(options.rates or await self._find_rates(modes[-1], count)))
        least_s = len(modes) * options.rounds * sum(count / rate for rate in rates)
        self.display.say(
            f"{options.rounds} x {count} requests in each mode, at "
            f"{', '.join(f'{rate:g}' for rate in rates)} req/s: about {least_s:.0f} s or more."
        )
        for number in range(options.rounds):
            for index, rate in enumerate(rates):
                times_s = arrival_times(count, rate, f"{options.seed} {number} {index}")
                # The modes take turns at going first, so that a drift favours neither.
                for mode in reversed(modes) if (number + index) % 2 else modes:
                    self._show_progress(f"round {number + 1}, {rate:g} req/s, {mode}")
                    trials.append(await self._run_trial(mode, rate, times_s))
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
        trial = await self._run_trial(mode, math.inf, [0.0] * count)
        for problem in find_problems([trial]):
            advice = f"`kvferry doctor --url {self.options.url}` may find the cause."
            raise ConfigError(f"in {purpose}, {problem}\n{advice}")
        return trial

    async def _run_trial(self, mode: ServingMode, rate: float, times_s: Sequence[float]) -> Trial:
        options, fleet = self.options, self.fleet
        before = await read_metrics(fleet, options.engine_key)
        make = partial(random_request, fleet.model, options.prompt_tokens, options.output_tokens)
        began_s = time.monotonic()
        requests = await self.loads[mode].send(times_s, make)
        duration_s = time.monotonic() - began_s
        completed = sum(not request.failure for request in requests)
        expected = completed if mode is ServingMode.DISAGGREGATED else 0
        pulls = await pulls_since(fleet, options.engine_key, before, expected)
        return Trial(mode, rate, requests, pulls, duration_s)
