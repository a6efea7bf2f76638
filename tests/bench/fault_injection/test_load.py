"""The load's conversations, against a server that is a function."""

import asyncio
import json
from collections import defaultdict
from types import SimpleNamespace

from kvferry.bench.fault_injection.load import ClosedLoopLoad, RequestOutput, collect_references
from kvferry.bench.fault_injection.plan import ChaosOptions
from kvferry.bench.fault_injection.workload import MAX_CONVERSATIONS, make_agents, make_cases

REQUESTS = 140


def prompt_of(case):
    return "".join(part if isinstance(part, str) else part["content"] for part in case.prompt)


def answer_to(case):
    return f" <{len(prompt_of(case))}>"


def run(tmp_path, is_wrong=lambda case: False, meanwhile=None):
    """The load's results, and the cases that were sent under each salt."""
    by_salt = defaultdict(list)

    async def send(case, salt):
        await asyncio.sleep(0)
        by_salt[salt].append(case)
        text = "wrong" if "reference" not in salt and is_wrong(case) else answer_to(case)
        output = RequestOutput(case, 0, 0)
        output.answer.add(json.dumps({"id": salt, "choices": [{"index": 0, "text": text}]}))
        return output

    async def main():
        references = await collect_references(send, make_agents(0) + make_cases(0, REQUESTS), 8)
        options, display = ChaosOptions(requests=REQUESTS), SimpleNamespace(say=lambda _: None)
        load = ClosedLoopLoad(send, references, options, tmp_path / "bad", display)
        load.allow_end()
        await asyncio.gather(load.run(), *([meanwhile(load, by_salt)] if meanwhile else []))
        return load.results

    return asyncio.run(main()), by_salt


def test_turns_share_a_salt_and_each_has_the_history_so_far(tmp_path):
    results, by_salt = run(tmp_path)
    assert [result.verdict for result in results] == ["right"] * REQUESTS
    follow_ups = 0
    for salt, cases in by_salt.items():
        assert len(cases) == 1 or salt.startswith("round")
        for at, case in enumerate(cases if salt.startswith("round") else ()):
            if (earlier := case.previous) is not None:
                follow_ups += 1
                assert earlier in cases[:at]
                assert prompt_of(case).startswith(prompt_of(earlier) + answer_to(earlier))
    assert sum(result.is_follow_up for result in results) == follow_ups > 2 * MAX_CONVERSATIONS


def test_later_turns_are_checked_too(tmp_path):
    results, _ = run(tmp_path, is_wrong=lambda case: case.previous is not None)
    verdicts = {(result.is_follow_up, result.verdict) for result in results}
    assert verdicts == {(False, "right"), (True, "wrong")}


def test_agents_take_the_place_of_the_load_for_a_while(tmp_path):
    async def in_flight_until(load, sent):
        counts = []
        while load.sent < sent:
            await asyncio.sleep(0)
            counts.append(len(load.in_flight))
        return counts

    async def meanwhile(load, by_salt):
        with load.only_agents():
            salts = set(by_salt)
            assert (await in_flight_until(load, 50))[-1] == ChaosOptions().decode
            begun = [cases for salt, cases in by_salt.items() if salt not in salts]
            assert sum(len(cases) for cases in begun if cases[0].is_agent) >= 40
        assert (await in_flight_until(load, 100))[-1] == ChaosOptions().concurrency

    results, by_salt = run(tmp_path, meanwhile=meanwhile)
    assert [result.verdict for result in results] == ["right"] * REQUESTS
    agents = [cases for salt, cases in by_salt.items() if salt.startswith("agent")]
    assert {len(turns) for turns in agents} == {3}
    assert {turns[0].path for turns in agents} >= {"/v1/messages", "/v1/responses"}


def test_requests_that_are_hung_up_on_are_replaced_and_not_judged(tmp_path):
    abandoned = []

    async def meanwhile(load, _):
        while load.sent < REQUESTS // 2:
            await asyncio.sleep(0)
            abandoned.append(load.hang_up() if len(abandoned) % 7 == 0 else 0)

    results, _ = run(tmp_path, meanwhile=meanwhile)
    assert sum(abandoned) > 0
    assert [result.verdict for result in results] == ["right"] * REQUESTS
