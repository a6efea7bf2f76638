"""Keeps a fixed number of requests under way, and judges each as it ends."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from kvferry.bench.answers import Answer, differences
from kvferry.bench.client import Exchange
from kvferry.bench.options import Options
from kvferry.bench.workload import Case, in_turn
from kvferry.errors import ConfigError
from kvferry.launch.display import Display

Ask = Callable[[Case, str], Awaitable[Exchange]]

_MAX_SHOWN = 10
_MAX_LOGGED = 1000
# A broken fleet refuses at once, and would be sent requests as fast as they can be made.
_REST_AFTER_FAILURE_S = 0.25


@dataclass(frozen=True, slots=True)
class Result:
    verdict: str  # right, wrong or failed
    streamed: bool
    began_s: float
    ended_s: float
    pause_s: float


async def ask_for_references(
    ask: Ask, cases: Sequence[Case], concurrency: int
) -> dict[Case, Answer]:
    slots = asyncio.Semaphore(concurrency)

    async def answer(number: int, case: Case) -> Exchange:
        async with slots:
            return await ask(case, f"reference-{number}")

    exchanges = await asyncio.gather(*(answer(*numbered) for numbered in enumerate(cases)))
    for exchange in exchanges:
        if exchange.failure is not None:
            what = f"a {exchange.case.feature} request to {exchange.case.path}"
            raise ConfigError(f"the plain engine did not answer {what}: {exchange.failure}")
    return {exchange.case: exchange.answer for exchange in exchanges}


class Load:
    def __init__(
        self,
        ask: Ask,
        references: Mapping[Case, Answer],
        options: Options,
        evidence: Path,
        display: Display,
    ) -> None:
        self.sent = 0
        self.under_way: set[int] = set()
        self.results: list[Result] = []
        self._ask, self._references, self._options = ask, references, options
        self._evidence, self._display = evidence, display
        self._cases = in_turn(options.seed, list(references))
        self._may_end = False
        self._bad = 0

    async def run(self) -> None:
        async with asyncio.TaskGroup() as clients:
            for _ in range(self._options.concurrency):
                clients.create_task(self._keep_asking())

    def allow_end(self) -> None:
        """`run` returns once enough requests have been answered."""
        self._may_end = True

    async def _keep_asking(self) -> None:
        while not (self._may_end and self.sent >= self._options.requests):
            self.sent = number = self.sent + 1
            self.under_way.add(number)
            exchange = await self._ask(next(self._cases), f"request-{number}")
            self.under_way.remove(number)
            self._judge(number, exchange)
            if exchange.failure is not None:
                await asyncio.sleep(_REST_AFTER_FAILURE_S)

    def _judge(self, number: int, exchange: Exchange) -> None:
        if exchange.failure is not None:
            verdict, reasons = "failed", [exchange.failure]
        else:
            reasons = list(differences(exchange.answer, self._references[exchange.case]))
            verdict = "wrong" if reasons else "right"
        times = exchange.began_s, exchange.ended_s, exchange.pause_s
        self.results.append(Result(verdict, exchange.case.streamed, *times))
        if reasons:
            self._bad += 1
            if self._bad <= _MAX_SHOWN:
                self._display.say(f"Request {number} is {verdict.upper()}: {reasons[0]}")
            if self._bad <= _MAX_LOGGED:
                self._keep_evidence(number, verdict, reasons, exchange)

    def _keep_evidence(
        self, number: int, verdict: str, reasons: list[str], exchange: Exchange
    ) -> None:
        entry = {
            "request": number,
            "verdict": verdict,
            "reasons": reasons,
            "path": exchange.case.path,
            "body": exchange.case.body,
            "got": asdict(exchange.answer),
            "expected": asdict(self._references[exchange.case]),
        }
        with self._evidence.open("a") as file:
            print(json.dumps(entry), file=file)
