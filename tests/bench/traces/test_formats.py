"""Each format, as people save it, and with bad lines."""

import gzip
import json
import os

import pytest

from kvferry.bench.traces import read_trace
from kvferry.bench.traces.trace import reusable_share
from kvferry.errors import ConfigError
from tests.bench.traces import samples
from tests.bench.traces.samples import agent, azure, mooncake, request_log

SAVED = {
    "plain": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}
OTHER_LINES = (
    '2026-01-01 10:00:00,000 INFO engine {"a": 1} is ready\nTraceback (most recent call last):\n'
    '{"time": 1800000001.0, "route": "/v1/models", "total_ms": 1.0, "status": 200}\n'
)


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (path := tmp_path / "trace").write_bytes(data.encode() if isinstance(data, str) else data)
        return read_trace(path, **options)

    return read


def check(trace):
    requests = trace.requests
    assert [one.at_s - requests[0].at_s for one in requests] == pytest.approx(samples.TIMES_S)
    assert [one.prompt.tokens for one in requests] == samples.PROMPTS
    assert [one.output_tokens for one in requests] == samples.OUTPUTS
    shared = [0, 0, 0] if trace.format == "Azure" else samples.SHARED
    assert [one.prompt.shared_tokens for one in requests] == shared
    assert reusable_share(one.prompt for one in requests) == pytest.approx(sum(shared) / 3400)


def records(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize("sample", [mooncake, agent, azure, request_log])
def test_a_format_reads_the_same_however_it_is_saved(read, sample):
    for save in SAVED.values():
        check(read(save(sample())))


@pytest.mark.parametrize("sample", [mooncake, agent, request_log])
def test_json_may_have_been_through_jq(read, sample):
    check(read(json.dumps(records(sample()))))
    check(read("".join(json.dumps(one, indent=2, sort_keys=True) for one in records(sample()))))


def test_a_csv_may_have_been_through_a_spreadsheet(read):
    check(read("sep=;\n" + azure().replace(",", ";").replace(".", ",") + ";;\n"))
    check(read("My trace,,\n" + azure().replace("1100", '"1,100"').replace(",10\n", ",10.0,\n")))
    check(read(azure().replace(",", "\t").replace("-", "/").replace("1700", "1.7E+03").lower()))


@pytest.mark.parametrize(
    "prefix", ["", "[pod/router-0/router] 2026-01-01T10:00:00.1Z ", "\x1b[36mrouter-1 |\x1b[0m "]
)
def test_a_log_may_have_prefixes_other_lines_and_a_cut_end(read, prefix):
    failed = '{"time": 1800000002.0, "route": "/v1/completions", "total_ms": 1.0, "status": 429}\n'
    lines = (OTHER_LINES + request_log() + failed + failed[:50]).splitlines(keepends=True)
    check(trace := read("".join(prefix + line for line in lines)))
    assert "Line 8 is left out" in trace.notes[0] and "1 requests are left out" in trace.notes[1]


def test_a_folder_is_one_trace(tmp_path):
    (tmp_path / "LICENSE").write_text("Apache")
    (tmp_path / "engine.log").write_text("no requests")
    for at, line in enumerate(request_log().splitlines()):
        (tmp_path / f"requests.log.{at}").write_text(line)
    check(trace := read_trace(tmp_path))
    assert trace.notes == ["1 of its files hold no requests, such as engine.log."]
    (tmp_path / "other.csv").write_text(azure())
    with pytest.raises(ConfigError, match=r"one format.*other\.csv"):
        read_trace(tmp_path)


@pytest.mark.parametrize(("scope", "shared"), [("local", 0), ("global", 1100)])
def test_conversations_share_prefixes_only_if_their_hashes_are_global(read, scope, shared):
    requests = read(2 * agent(hash_id_scope=scope)).requests
    assert next(one for one in requests if one.conversation).prompt.shared_tokens == shared


@pytest.mark.parametrize("start_s", [0, 10])
def test_a_sub_agents_times_count_from_either_start(read, start_s):
    def turn(t):
        return {"t": t, "in": 9, "out": 9}

    nested = {"t": 10, "requests": [turn(start_s + 2), turn(start_s + 30)]}
    requests = read(agent(requests=[turn(0), nested])).requests
    assert [one.at_s - requests[0].at_s for one in requests] == pytest.approx([0, 12, 40])


def test_a_hash_counts_only_after_the_same_hashes(read):
    trace = read(mooncake([(0, 32, 1, [1, 2]), (1, 32, 1, [3, 2])]), block_tokens=16)
    assert trace.requests[1].prompt.shared_tokens == 0


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        ("", "no requests.*request log, JSON Lines"),
        (mooncake() + '\n{"timestamp": 5', "line 5: not JSON"),
        (mooncake().replace("1700", "-1"), "line 2: .*input_length"),
        (mooncake().replace("1500.0", "NaN"), "line 2: .*timestamp"),
        (mooncake().replace("1700", "64"), "line 2: 4 hash_ids.*--trace-block-tokens"),
        (gzip.compress(mooncake().encode())[:-9], "cut short"),
        (b"PK\x03\x04", "zip archive"),
        (agent().replace('"t": 4', '"t": "soon"'), r"line 1: .*requests\[2\].t"),
        (agent().replace('"out": 20,', ""), "line 1: the request at t=1.5 lacks"),
        ("title\n" + azure().replace("1700", "1.700"), "line 4: ContextTokens is '1.700'"),
        (azure().replace("1700", "1,700"), "line 3: it has 4 cells"),
        (azure().replace(",30", ""), "line 4: GeneratedTokens is ''"),
        (azure().replace("2023-11-16 18:", ""), "line 2: TIMESTAMP is '17:00.0.*spreadsheet"),
        (azure().replace("TIMESTAMP", "when"), "line 1: the header has no column TIMESTAMP"),
        (OTHER_LINES + request_log()[30:], "line 4: "),
        (OTHER_LINES + request_log().replace("1700,", '"many",'), "line 5: .*prompt_tokens"),
        (request_log().replace("1800000020.0", "1800000020000"), "line 3: .*time"),
        (request_log().replace("prompt_tokens", "x"), "no requests.*an older router"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_bad_trace_is_named(read, tmp_path, data, problem):
    with pytest.raises(ConfigError, match=problem) as caught:
        read(data)
    assert str(tmp_path) in str(caught.value)


def test_what_is_no_file_is_named(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, problem in ("pipe", "not a regular file"), ("missing", "No such file"):
        with pytest.raises(ConfigError, match=problem):
            read_trace(tmp_path / name)
