"""The order of things: the checks, a warm-up, the rounds, and the report."""

import json
import math
import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import aiohttp
import uvloop

from kvferry.bench.client import open_session
from kvferry.bench.payoff import plot
from kvferry.bench.payoff.figures import DIVIDED, UNDIVIDED, Limits, Trial, find_problems, summarize
from kvferry.bench.payoff.load import Side
from kvferry.bench.payoff.options import DEFAULT_PLOT, REQUESTS_PER_ENGINE, Options
from kvferry.bench.payoff.table import render
from kvferry.bench.payoff.target import Target, find_target, pulls_since, read_engines
from kvferry.bench.payoff.workload import arrivals, new_request
from kvferry.errors import ConfigError
from kvferry.launch.display import Display

_SHARES = (0.25, 0.5, 0.75, 1)  # Of the rate at which the undivided engines finish a burst.
_WARM_UPS_PER_ENGINE = 2


def compare(options: Options, display: Display) -> int:
    """Return the exit status. If no run is possible, raise ConfigError."""
    plot_path = _check_files(options, display)
    target, trials = uvloop.run(_measure(options, display))
    report = summarize(trials, Limits(options.first_token_s, options.gap_s))
    display.say(f"\n{render(report)}")
    try:
        if options.json_path is not None:
            names = "prompt_tokens", "output_tokens", "rounds", "seed"
            run = asdict(target) | {name: getattr(options, name) for name in names}
            options.json_path.write_text(json.dumps(run | asdict(report), indent=2) + "\n")
        if plot_path is not None:
            plot.draw(report, _title(target, options), plot_path)
            display.say(f"Plot: {plot_path}")
    except OSError as error:
        raise ConfigError(f"cannot write the report: {error}") from None
    return 1 if report.problems else 0


def _check_files(options: Options, display: Display) -> Path | None:
    """Now, rather than after the run. Returns where the plot goes, if there can be one."""
    plot_path: Path | None = options.plot_path or DEFAULT_PLOT
    if options.plot_path is not None and options.plot_path.suffix.lower() not in plot.SUFFIXES:
        raise ConfigError(f"--plot must end in {', '.join(plot.SUFFIXES)}")
    if not plot.can_draw():
        if options.plot_path is not None:
            raise ConfigError(plot.MISSING)
        display.say(f"There will be a table only, as {plot.MISSING}.")
        plot_path = None
    for flag, path in (("--plot", plot_path), ("--json", options.json_path)):
        if path and (
            path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)
        ):
            raise ConfigError(f"{flag}: cannot write {path}")
    return plot_path


def _title(target: Target, options: Options) -> str:
    return (
        f"{target.model} on {len(target.urls)} engines ({len(target.prefills)} for prefill), "
        f"{options.prompt_tokens} tokens in and {options.output_tokens} out"
    )


async def _measure(options: Options, display: Display) -> tuple[Target, list[Trial]]:
    async with open_session(options.api_key) as router, open_session(options.engine_key) as engines:
        target = await find_target(router, options.url, options.model)
        display.say(f"{_title(target, options)}.")
        try:
            return target, await _Run(target, router, engines, options, display).main()
        finally:
            display.end_progress()


class _Run:
    def __init__(
        self,
        target: Target,
        router: aiohttp.ClientSession,
        engines: aiohttp.ClientSession,
        options: Options,
        display: Display,
    ) -> None:
        self._target, self._engines = target, engines
        self._options, self._display = options, display
        self._divided = Side(DIVIDED, router, [options.url], options.timeout_s)
        self._undivided = Side(UNDIVIDED, engines, target.urls, options.timeout_s)
        self._count = options.requests or REQUESTS_PER_ENGINE * len(target.urls)

    async def main(self) -> list[Trial]:
        options, trials = self._options, []
        for side in (self._undivided, self._divided):
            await self._burst(side, _WARM_UPS_PER_ENGINE * len(self._target.urls), "the warm-up")
        rates = sorted(set(options.rates or await self._find_rates()))
        least_s = 2 * options.rounds * sum(self._count / rate for rate in rates)
        self._display.say(
            f"{options.rounds} x {self._count} requests for each side, at "
            f"{', '.join(f'{rate:g}' for rate in rates)} a second: about {least_s:.0f} s or more."
        )
        for number in range(options.rounds):
            for at, rate in enumerate(rates):
                times_s = arrivals(self._count, rate, f"{options.seed} {number} {at}")
                # They take turns at going first, so that a drift favours neither.
                for side in (self._divided, self._undivided)[:: -1 if (number + at) % 2 else 1]:
                    self._show(f"round {number + 1}, {rate:g} a second, {side.name}")
                    trials.append(await self._try(side, rate, times_s))
        return trials

    def _show(self, progress: str) -> None:
        if self._display.live:
            self._display.progress(progress)

    async def _find_rates(self) -> list[float]:
        burst = await self._burst(self._undivided, self._count, "the burst that finds the rates")
        most = self._count / burst.took_s
        self._display.say(f"Undivided, the engines finish a burst at {most:.3g} requests a second.")
        return [float(f"{share * most:.2g}") for share in _SHARES]

    async def _burst(self, side: Side, count: int, purpose: str) -> Trial:
        self._show(f"{purpose}: {count} requests, {side.name}")
        trial = await self._try(side, math.inf, [0.0] * count)
        for problem in find_problems([trial]):
            advice = f"`kvferry doctor --url {self._options.url}` may find the cause."
            raise ConfigError(f"in {purpose}, {problem}\n{advice}")
        return trial

    async def _try(self, side: Side, rate: float, times_s: Sequence[float]) -> Trial:
        options, target = self._options, self._target
        before = await read_engines(self._engines, target)
        new_body = partial(new_request, target.model, options.prompt_tokens, options.output_tokens)
        began_s = time.monotonic()
        streams = await side.send(times_s, new_body)
        took_s = time.monotonic() - began_s
        expected = sum(not one.failure for one in streams) if side is self._divided else 0
        pulls = await pulls_since(self._engines, target, before, expected)
        return Trial(side.name, rate, streams, pulls, took_s)
