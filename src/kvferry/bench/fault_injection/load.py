"""The closed-loop load generator: it keeps requests in flight, and checks each answer."""

import asyncio
import itertools
import json
import re
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import aiohttp

from kvferry.bench.client import RequestFailed, post, quote, read_body, read_events
from kvferry.bench.fault_injection.answers import Answer, differences
from kvferry.bench.fault_injection.plan import ChaosOptions
from kvferry.bench.fault_injection.workload import MESSAGES, RESPONSES, Case, shuffled_forever
from kvferry.errors import ConfigError
from kvferry.launch.display import Display

_MAX_RESPONSE_BYTES = 16 << 20
_MAX_SHOWN = 10
_MAX_LOGGED = 1000
# A broken fleet refuses at once, and would be sent requests as fast as they can be made.
_BACKOFF_S = 0.25


@dataclass
class RequestOutput:
    """What a client received for one request, and when."""

    case: Case
    began_s: float
    ended_s: float  # While the request runs, the time of its latest text.
    stall_s: float = 0.0  # The longest wait for text: the TTFT or an ITL.
    answer: Answer = field(default_factory=Answer)
    failure: str | None = None

    def note_progress(self) -> None:
        now_s = time.monotonic()
        self.stall_s, self.ended_s = max(self.stall_s, now_s - self.ended_s), now_s


@dataclass(frozen=True, slots=True)
class RequestResult:
    """What the report needs of one checked request."""

    verdict: str  # right, wrong or failed
    streamed: bool
    began_s: float
    ended_s: float
    stall_s: float
    is_follow_up: bool = False  # A later turn of a conversation.


SendCase = Callable[[Case, str], Awaitable[RequestOutput]]


async def send_case(
    session: aiohttp.ClientSession, url: str, case: Case, salt: str, model: str, timeout_s: float
) -> RequestOutput:
    """A new `salt` avoids prefix cache hits, so that a repeated case is handed off again."""
    output = RequestOutput(case, now_s := time.monotonic(), now_s)
    body = case.body | {"model": model, "cache_salt": salt}
    try:
        async with post(session, url + case.path, body, timeout_s) as response:
            if case.streamed:
                await _read_stream(response, output)
            else:
                output.answer.add(await read_body(response, _MAX_RESPONSE_BYTES))
    except RequestFailed as error:
        output.failure = str(error)
    output.note_progress()
    return output


async def _read_stream(response: aiohttp.ClientResponse, output: RequestOutput) -> None:
    needs_done = output.case.path not in (MESSAGES, RESPONSES)
    async for data in read_events(response, _MAX_RESPONSE_BYTES, needs_done):
        if output.answer.add(data):
            output.note_progress()
    if not (needs_done or output.answer.has_last_event):
        raise RequestFailed("the stream ended without its last event")
    if extra := re.search(rb"(?m)^data:(.*)", await read_body(response, _MAX_RESPONSE_BYTES)):
        raise RequestFailed(f"an event after [DONE]: {quote(extra[1])}")


async def collect_references(
    send: SendCase, cases: Sequence[Case], concurrency: int
) -> dict[Case, Answer]:
    slots = asyncio.Semaphore(concurrency)

    async def send_turns(number: int, case: Case) -> list[RequestOutput]:
        """Each turn has a salt of its own, so no reference answer rests on a prefix cache."""
        async with slots:
            outputs = [await send(case, f"reference-{number}")]
            while case.later_turns and outputs[-1].failure is None:
                case = case.next_turn(outputs[-1].answer.text)
                outputs.append(await send(case, f"reference-{number}-{len(outputs)}"))
        return outputs

    turns = await asyncio.gather(*(send_turns(*numbered) for numbered in enumerate(cases)))
    outputs = list(itertools.chain(*turns))
    for output in outputs:
        if output.failure is not None:
            what = f"a {output.case.feature} request to {output.case.path}"
            raise ConfigError(f"the reference engine did not answer {what}: {output.failure}")
    return {output.case: output.answer for output in outputs}


class ClosedLoopLoad:
    """The load of one chaos run: each of a fixed number of clients sends one request at a time."""

    def __init__(
        self,
        send: SendCase,
        references: Mapping[Case, Answer],
        options: ChaosOptions,
        bad_answers_path: Path,
        display: Display,
    ) -> None:
        self.sent = 0
        self.abandoned = 0  # Of those, the ones that `hang_up` ended.
        self.in_flight: dict[int, asyncio.Future[RequestOutput]] = {}
        self.results: list[RequestResult] = []
        self._send, self._references, self._options = send, references, options
        self._bad_answers_path, self._display = bad_answers_path, display
        first_turns = [case for case in references if not case.previous]
        self._cases = shuffled_forever(options.seed, [c for c in first_turns if not c.is_agent])
        self._agents = itertools.cycle([case for case in first_turns if case.is_agent])
        self._round_size = sum(not case.is_agent for case in references)
        self._is_mixed = asyncio.Event()
        self._is_mixed.set()
        self._next_turns = {case.previous: case for case in references if case.previous}
        self._may_end = False
        self._bad_count = 0

    async def run(self) -> None:
        async with asyncio.TaskGroup() as clients:
            for number in range(self._options.concurrency):
                clients.create_task(self._run_client(is_agent=number < self._options.decode))

    @contextmanager
    def only_agents(self) -> Iterator[None]:
        """One for each decode engine. A move needs room, which the whole load would not leave."""
        self._is_mixed.clear()
        try:
            yield
        finally:
            self._is_mixed.set()

    def hang_up(self) -> int:
        """Close the connection of every request in flight, and return their number."""
        return sum(sending.cancel() for sending in self.in_flight.values())

    def allow_end(self) -> None:
        """Let `run` return, once enough requests have been answered."""
        self._may_end = True

    async def _run_client(self, is_agent: bool) -> None:
        """The turns of a conversation follow each other at once, and keep its salt."""
        case: Case | None = None
        while not (self._may_end and self.sent - self.abandoned >= self._options.requests):
            if not (is_agent or self._is_mixed.is_set()):
                await self._is_mixed.wait()
                continue
            self.sent = number = self.sent + 1
            if not (self._is_mixed.is_set() or (case and case.is_agent)):
                case, salt = next(self._agents), f"agent-{number}"
            elif case is None:
                case, salt = next(self._cases), f"request-{number}"
                if case.later_turns:  # Those of one round share their system prompt.
                    salt = f"round-{number // self._round_size}"
            if (output := await self._send_unless_abandoned(number, case, salt)) is None:
                case = None
                continue
            case = self._next_turns.get(case)
            self._check(number, output)
            if output.failure is not None:
                await asyncio.sleep(_BACKOFF_S)

    async def _send_unless_abandoned(
        self, number: int, case: Case, salt: str
    ) -> RequestOutput | None:
        sending = self.in_flight[number] = asyncio.ensure_future(self._send(case, salt))
        try:
            await asyncio.wait([sending])
        finally:
            self.in_flight.pop(number).cancel()
        self.abandoned += sending.cancelled()
        return None if sending.cancelled() else sending.result()

    def _check(self, number: int, output: RequestOutput) -> None:
        if output.failure is not None:
            verdict, reasons = "failed", [output.failure]
        else:
            reasons = list(differences(output.answer, self._references[output.case]))
            verdict = "wrong" if reasons else "right"
        times = output.began_s, output.ended_s, output.stall_s
        is_follow_up = output.case.previous is not None
        self.results.append(RequestResult(verdict, output.case.streamed, *times, is_follow_up))
        if reasons:
            self._bad_count += 1
            if self._bad_count <= _MAX_SHOWN:
                self._display.say(f"Request {number} is {verdict.upper()}: {reasons[0]}")
            if self._bad_count <= _MAX_LOGGED:
                self._log_bad_answer(number, verdict, reasons, output)

    def _log_bad_answer(
        self, number: int, verdict: str, reasons: list[str], output: RequestOutput
    ) -> None:
        entry = {
            "request": number,
            "verdict": verdict,
            "reasons": reasons,
            "path": output.case.path,
            "body": output.case.body,
            "got": asdict(output.answer),
            "expected": asdict(self._references[output.case]),
        }
        with self._bad_answers_path.open("a") as file:
            print(json.dumps(entry), file=file)
