"""Traces as the whole blocks that benchmarks.reuse replays."""

import gzip
import json

import pytest

from benchmarks.reuse import modelled, traces
from kvferry.bench.traces.hashed import MAX_PAUSE_S

AGENT, CHATS = "weka-claude-code/1.json.gz", "mooncake/conversation_trace.jsonl"


def write(folder, name, data):
    (path := folder / name).parent.mkdir(exist_ok=True)
    path.write_bytes(data)


def agent(*requests):
    return gzip.compress(json.dumps({"requests": requests}).encode())


def turn(t, *hashes):
    return {"t": t, "in": 64 * len(hashes) + 9, "out": 5, "hash_ids": hashes}


def chats(*prompts):
    lines = [
        {
            "timestamp": 1000 * at,
            "input_length": 512 * len(one) - 9,
            "output_length": 5,
            "hash_ids": one,
        }
        for at, one in enumerate(prompts)
    ]
    return "\n".join(map(json.dumps, lines)).encode()


def test_agents_share_nothing_and_have_their_sub_agents_and_short_pauses(tmp_path):
    nested = {"t": 10, "requests": [turn(2, 7)]}
    turns = turn(0, 1, 2), turn(9999, 1, 2, 3)
    write(tmp_path, AGENT, agent(*turns, nested))
    write(tmp_path, AGENT.replace("1", "2"), agent(turns[0]))
    trace = traces.read_agents(tmp_path)
    first = [one for one in trace.requests if one.conversation == 0]
    times_s = [one.at_s - first[0].at_s for one in first]
    assert times_s == pytest.approx([0, 12, 12 + MAX_PAUSE_S])
    assert (trace.prompt_tokens, trace.distinct_tokens) == (8 * 64, 6 * 64)


def test_conversations_are_dropped_and_drawn_whole(tmp_path):
    write(tmp_path, CHATS, chats([0, 1], [0, 2], [0, 1, 3], [0, 2, 4, 5], [0, 6], [0, 6, 7]))
    short = traces.shortened(traces.read_mooncake(tmp_path), 32, max_tokens=48)
    assert [one.at_s for one in short.requests] == [0, 2, 4, 5]
    assert [len(turns) for turns in traces.sampled(short, 1).conversations()] == [2]


@pytest.mark.parametrize("routers", [1, 8])
def test_a_modelled_fleet_with_room_computes_each_block_once(tmp_path, routers):
    write(tmp_path, CHATS, chats(*([at % 3, *range(at // 3)] for at in range(30))))
    trace = traces.read_mooncake(tmp_path)
    done = modelled.Simulation(trace, 10**6, routers, {}).run(modelled.queries_of(trace))
    assert done.counts["computed"] == trace.distinct_tokens
