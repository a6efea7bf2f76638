"""Runs one trial: a workload at one rate, between two readings of the engines' counters."""

import math
import time
from dataclasses import dataclass

from kvferry.bench.compare.fleet import RunningFleet, pulls_since, read_metrics
from kvferry.bench.compare.load import OpenLoopLoad
from kvferry.bench.compare.report import ServingMode, Trial
from kvferry.bench.compare.workload import Workload

BURST = math.inf  # The rate at which all requests are sent at once.
WARM_UPS_PER_ENGINE = 2


@dataclass(frozen=True)
class TrialRunner:
    """Sends through one load generator to one fleet."""

    load: OpenLoopLoad
    fleet: RunningFleet
    engine_key: str | None

    async def run(
        self, workload: Workload, mode: ServingMode, rate: float, seed: str = ""
    ) -> Trial:
        before = await read_metrics(self.fleet, self.engine_key)
        arrivals_s, bodies = workload.arrivals_s(rate, seed), workload.completions(self.fleet.model)
        began_s = time.monotonic()
        requests = await self.load.send(arrivals_s, bodies)
        duration_s = time.monotonic() - began_s
        completed = sum(not request.failure for request in requests)
        expected = workload.least_handoffs(completed) if mode is ServingMode.DISAGGREGATED else 0
        pulls = await pulls_since(self.fleet, self.engine_key, before, expected)
        return Trial(mode, rate, requests, pulls, duration_s)
