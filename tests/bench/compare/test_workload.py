"""The requests that a trace becomes."""

import itertools
import json
import random
from pathlib import Path

import pytest

from kvferry.bench.compare.options import TraceOptions
from kvferry.bench.compare.workload import from_trace
from kvferry.bench.traces import read_trace
from kvferry.bench.traces.trace import reusable_share
from kvferry.errors import ConfigError
from tests.bench.traces.samples import ROWS, mooncake


@pytest.fixture
def replay(tmp_path):
    def replay(rows=ROWS, count=1000, context=None, **options):
        (tmp_path / "trace").write_text(mooncake(rows))
        trace = read_trace(tmp_path / "trace")
        return from_trace(trace, TraceOptions(Path("trace"), **options), count, context)

    return replay


def sent(workload):
    bodies = [json.loads(one.body) for one in workload.completions("m")]
    return [body["prompt"] for body in bodies], [body["max_tokens"] for body in bodies]


def common(one, other):
    pairs = zip(one, other, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


@pytest.mark.parametrize("scale", [1, 1 / 16])
def test_two_prompts_share_what_their_hashes_say_and_two_trials_nothing(replay, scale):
    rng, lists = random.Random(0), [[]]
    for _ in range(40):
        earlier = rng.choice(lists)
        lists.append(earlier[: rng.randint(0, 9)] + rng.choices(range(3), k=rng.randint(1, 2)))
    rows = [(at, 512 * len(hashes), 64, hashes) for at, hashes in enumerate(lists[1:])]
    workload = replay(rows, length_scale=scale, start_s=10)  # Some prefixes' owners are not sent.
    (prompts, outputs), hashes, block = sent(workload), lists[11:], 512 * scale
    assert [len(one) for one in prompts] == [block * len(one) for one in hashes]
    assert set(outputs) == {64 * scale}
    for a, b in itertools.combinations(range(len(prompts)), 2):
        assert common(prompts[a], prompts[b]) // block == common(hashes[a], hashes[b])
    assert all(common(*pair) < 8 for pair in zip(prompts, sent(workload)[0], strict=True))
    distinct = {tuple(one[: at + 1]) for one in hashes for at in range(len(one))}
    share = reusable_share(one.prompt for one in workload.requests)
    assert share == pytest.approx(1 - len(distinct) / sum(map(len, hashes)))


def test_an_agents_long_conversation_is_sent_whole(replay):
    rows = [(at, 512 * (200 + at), 9, list(range(200 + at))) for at in range(20)]
    *_, before, last = sent(replay(rows, context=131072))[0]
    assert len(last) == 112_128 and last[:-512] == before


def test_lengths_are_scaled_to_the_context_and_the_report_says_so(replay):
    workload = replay(context=438)
    prompts, outputs = sent(workload)
    assert (list(map(len, prompts)), outputs) == ([275, 425, 150], [2, 5, 8])
    assert common(*prompts[:2]) // 8 == 256 // 8
    assert "scaled by 0.25, so that the longest request fits" in " ".join(workload.notes)
    assert "as recorded" in " ".join(replay(context=4096).notes)


def test_a_scale_that_is_given_cuts_what_does_not_fit(replay):
    workload = replay(context=1508, length_scale=1, output_scale=30)
    prompts, outputs = sent(workload)
    assert (list(map(len, prompts)), outputs) == ([1100, 900, 600], [300, 600, 900])
    assert common(*prompts[:2]) == 900 and "1 requests are cut short" in " ".join(workload.notes)


def test_a_rate_scales_every_gap(replay):
    workload = replay()
    assert workload.recorded_rate == 0.5
    assert workload.arrivals_s(0.5, "") == [0, 1.5, 4] and workload.arrivals_s(2, "") == [
        0,
        0.375,
        1,
    ]
    assert replay([(0, 9, 9, []), (0, 9, 9, []), (4, 9, 9, [])], count=2).recorded_rate == 0.5
    for options, problem in ({"start_s": 5}, "--trace-start"), ({"start_s": 4}, "no rate"):
        with pytest.raises(ConfigError, match=problem):
            replay(**options)


def test_a_pause_that_squeezes_the_rest_into_bursts_is_named(replay):
    rows = [(at + 50_000 * (at >= 5), 9, 9, []) for at in range(30)]
    assert "--trace-start 50005 skips it" in " ".join(replay(rows).notes)
    assert "pause" not in " ".join(replay(rows, start_s=50_005).notes)


def test_absurd_numbers_are_refused(replay):
    with pytest.raises(ConfigError, match="lower --length-scale"):
        replay([(0, 1 << 26, 9, []), (1, 9, 9, [])], length_scale=10_000)
    with pytest.raises(ConfigError, match="no rate"):
        replay([(0, 9, 9, []), (1e-9, 9, 9, [])])
