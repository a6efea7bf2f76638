"""Odd requests, keep-alives, traces and replays with real SGLang engines. The last kills one."""

import json
import random
import re

import pytest

from tests.cli.running import run
from tests.engines.sglang.routed import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    GREEDY,
    MESSAGES,
    PULLED,
    SECRET,
    STREAM,
    chat,
    chunks_of,
    generated,
    gist,
    gist_of,
    routed,
    sampled,
)
from tests.engines.sglang.test_real_router_operation import ADMIN_KEY, slowed
from tests.router.odd_requests import odd_request, outcome
from tests.router.raw_http import Reply, exchange
from tests.router.replies import differences
from tests.support.models import random_prompt
from tests.support.otlp import QUICK_EXPORTS, traceparent
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

KEEP_ALIVE = ": keep-alive\n\n"


@pytest.fixture(scope="module")
def fleet(sglang_engines, models, collector):
    def start(role):
        flags = "--served-model-name", "tiny", "--admin-api-key", ADMIN_KEY, "--enable-trace"
        flags += "--otlp-traces-endpoint", collector.grpc_url.removeprefix("http://")
        env = SECRET | {"SGLANG_OTLP_EXPORTER_SCHEDULE_DELAY_MILLIS": "20"}
        return sglang_engines.start(models.llama(), role, *flags, env=env)

    plain, prefill, *decodes = map(start, (None, "prefill", "decode", "decode"))
    return plain, [prefill], decodes


def pulled(fleet):
    return sum(decode.metric(PULLED) for decode in fleet[2])


def sglang_outcome(reply):
    """Without times, and without cached tokens, since the two sides have seen other prompts."""
    if reply.status == 200 and b'"meta_info"' in reply.body:
        is_stream = reply.body.startswith(b"data:")
        return generated(
            chunks_of(reply.body.decode().split("\n")) if is_stream else [reply.json()]
        )
    return outcome(reply._replace(body=re.sub(rb'(cached_tokens": ?)\d+', rb"\g<1>0", reply.body)))


async def test_an_odd_request_gets_what_one_engine_gives_or_is_read_more_leniently(fleet, tmp_path):
    found, answers = [], 0
    with routed(*fleet, tmp_path) as router:
        for seed in range(1000):
            if not (data := odd_request(random.Random(seed), GENERATE)).startswith(b"POST"):
                continue  # The router also has vLLM's routes.
            theirs = await exchange(router.plain.url, data)
            ours = await exchange(str(router.http.base_url), data)
            if b"JSON decode error" in theirs.body:  # Such as for UTF-16, which vLLM takes.
                assert ours.status in (200, 400), seed
                continue
            answers += theirs.status == 200
            pair = sglang_outcome(ours), sglang_outcome(theirs)
            found += [f"seed {seed}: {one}" for one in differences(*pair)]
        assert not found, "\n".join(found)
        status = router.status()
    assert answers > 100 and status["retries"] == 0
    assert not any(engine["failures"] for engine in status["engines"])
    wait_until(lambda: pulled(fleet) > answers, "the pulls")


def test_keep_alives_cover_the_prefill_in_each_api(fleet, tmp_path):
    bodies = {
        COMPLETIONS: GREEDY | {"prompt": "Ahoy"},
        CHAT: GREEDY | chat("Ahoy"),
        MESSAGES: chat("Ahoy") | {"temperature": 0, "max_tokens": 8},
        "/v1/responses": {"input": "Ahoy", "temperature": 0, "max_output_tokens": 8},
        GENERATE: sampled() | {"text": "Ahoy"},
    }
    flags = "--sse-keep-alive-interval", 0.05
    with routed(*fleet, tmp_path, *flags) as router, slowed(fleet[1][0]):
        for path, fields in bodies.items():
            body = fields | {"model": "tiny", "stream": True}
            ours, theirs = router.http.post(path, json=body), router.plain.post(path, body)
            assert ours.text.startswith(KEEP_ALIVE), path
            pair = (
                Reply(200, one.headers, one.text.replace(KEEP_ALIVE, "").encode())
                for one in (ours, theirs)
            )
            assert not list(differences(*map(sglang_outcome, pair))), path


def test_the_request_log_is_replayed_and_another_routers_traffic_is_seen(
    fleet, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (other_folder := tmp_path / "other").mkdir()
    lengths = 300, 500, 700
    with routed(*fleet, tmp_path) as router, routed(*fleet, other_folder) as other:
        for length in lengths:
            router.check(COMPLETIONS, GREEDY | {"prompt": random_prompt(length, 1)})
        log = tmp_path / "output.txt"
        wait_until(lambda: log.read_text().count('"prompt_tokens"') == 3, "the log's lines")
        (tmp_path / "trace").write_text(log.read_text())
        words = "bench", "--url", router.http.base_url, "--trace", "trace", "--rates", 5
        words += "--rounds", 1, "--requests", 3, "--json", "out"
        before = pulled(fleet)
        status, output = run(*words)
        assert status == 0 and "other clients" not in output, output
        (row,) = json.loads((tmp_path / "out").read_text())["rows"]
        assert (row["requests"], row["failed"], row["handoffs"]) == (3, 0, 3)
        assert pulled(fleet) - before >= sum(lengths)

        endless = GREEDY | STREAM | {"prompt": "Ahoy", "max_tokens": 2000}
        with other.http.stream("POST", COMPLETIONS, json=endless) as reply:
            next(chunks := chunks_of(reply.iter_lines()))
            assert "serving other clients" in run(*words)[1]
            chunks.close()


def test_a_failover_is_one_trace_with_the_engines_spans_beneath(
    fleet, collector, tmp_path, monkeypatch
):
    monkeypatch.setenv(*next(iter(QUICK_EXPORTS.items())))
    trace_id, decodes = "1" * 32, {one.url: one for one in fleet[2]}
    body = GREEDY | STREAM | {"prompt": random_prompt(100, 2), "max_tokens": 400}
    with routed(*fleet, tmp_path, "--otlp-traces-endpoint", collector.grpc_url) as router:
        with router.http.stream(
            "POST", COMPLETIONS, json=body, headers=traceparent(trace_id)
        ) as reply:
            chunks = chunks_of(reply.iter_lines())
            first = [next(chunks) for _ in range(6)]
            (busy,) = (one for one in router.status()["engines"] if one["outstanding"])
            decodes[busy["url"]].kill()
            answer = gist([*first, *chunks])
        assert answer == gist_of(router.plain.post(COMPLETIONS, body))

        def is_whole(root):
            return root.children[-1].all("decode_forward") and len(root.all("prefill_forward")) == 2

        root = collector.tree(trace_id, is_whole, has_orphans=True)
    attempt, retry = root.children
    assert (attempt.name, attempt.has_failed) == ("attempt", True)
    assert (retry.name, retry.has_failed) == ("retry", False)
    assert all(one.all("prefill")[0].all("prefill_transfer_kv_cache") for one in root.children)
    assert retry.all("decode")[0].all("decode_transferred")
