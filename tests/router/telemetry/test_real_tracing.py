"""Traces and logged counts with real vLLM engines. The last test kills the decode engine."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from types import SimpleNamespace

import pytest

from tests.router.asking import APIS, TEXT, asking, cached_tokens, prompt_tokens, usage_of
from tests.router.real_fleet import SECRET, drain
from tests.router.request.interrupted import cutting
from tests.support.handoffs import connector
from tests.support.otlp import QUICK_EXPORTS, traceparent
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

TOKENS = 300  # So that an engine is still at work when it is drained.


@pytest.fixture(scope="module")
def fleet(engines, models, collector, tmp_path_factory):
    tracing, folder = ("--otlp-traces-endpoint", collector.grpc_url), tmp_path_factory.mktemp("t")
    flags = ("--served-model-name", "tiny", "--enable-prompt-tokens-details", *tracing)
    with ExitStack() as stack:
        started, kv = {}, connector(host="127.0.0.1")
        for role in ("prefill", "decode"):
            env = SECRET | QUICK_EXPORTS | {"OTEL_SERVICE_NAME": role}
            started[role] = engines.start(models.llama(), *flags, kv=kv, env=env)
            stack.callback(started[role].kill)
        fleet = SimpleNamespace(**{role: one.wait_ready() for role, one in started.items()})
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(*next(iter(QUICK_EXPORTS.items())))
            # Two proxies make the one decode engine pass for two.
            fleet.cut = stack.enter_context(cutting(fleet, [fleet.decode] * 2, folder, *tracing))
        fleet.output = folder / "output.txt"
        yield fleet


def logged(fleet, completion_id):
    def lines():
        whole = fleet.output.read_text().split("\n")[:-1]
        return [json.loads(one) for one in whole if f'"completion_id": "{completion_id}"' in one]

    wait_until(lines, "the request's line")
    (line,) = lines()
    return line


def counts(line):
    return line["prompt_tokens"], line["completion_tokens"], line["cached_tokens"]


def stream(fleet, trace_id, tokens=TOKENS):
    """Returns the chunks, with no usage, of a stream whose prompt no engine has seen."""
    fields = {"max_tokens": tokens, "ignore_eos": True, "cache_salt": trace_id}
    headers = {"extra_headers": traceparent(trace_id), "stream_options": None}
    return asking("chat", stream=True, **fields, **headers)(fleet.cut.clients)


def beneath(span, name):
    return [one.service for one in span.all(name)]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("streams", [pytest.param(False, marks=pytest.mark.long), True])
def test_the_log_has_the_id_and_the_counts_that_the_client_has(fleet, api, streams):
    ask = asking(api, streams, cache_salt=f"{api} {streams}")
    for is_warm in (False, True):
        reply = ask(fleet.cut.clients)
        events = [one.to_dict(warnings=False) for one in (reply if streams else [reply])]
        first, usage = (
            events[0].get("response", events[0].get("message", events[0])),
            usage_of(events),
        )
        output = usage.get("completion_tokens", usage.get("output_tokens"))
        line = logged(fleet, first["id"])
        assert counts(line) == (prompt_tokens(events), output, cached_tokens(events))
        assert bool(line["cached_tokens"]) == is_warm


@pytest.mark.parametrize(
    ("fields", "cuts"),
    [({}, []), ({"prompt": [TEXT, "A ferry"], "n": 2}, [5]), ({"echo": True, "logprobs": 1}, [])],
    ids=["plain", "a batch that is resumed", "no handoff"],
)
def test_a_stream_with_no_usage_is_counted_as_if_it_had(fleet, fields, cuts):
    fields = fields | {"ignore_eos": True, "temperature": 1, "seed": 1}
    usage = asking("completions", **fields)(fleet.cut.clients).usage
    chunks = fleet.cut.ask(asking("completions", True, stream_options=None, **fields), *cuts)
    line = logged(fleet, chunks[0].id)
    assert not any(chunk.usage for chunk in chunks) and line["resumes"] == len(cuts)
    assert counts(line)[:2] == (usage.prompt_tokens, usage.completion_tokens)
    assert line["cached_tokens"] == (0 if "echo" in fields else 128)


def test_a_failed_transfer_has_its_reason(fleet, collector, trace_id):
    offer = {"kv_transfer_params": {"do_remote_decode": True}, "max_tokens": 1}
    params = fleet.prefill.complete("Another prompt. " * 50, **offer)["kv_transfer_params"]
    body = {"prompt": TEXT, "cache_salt": trace_id, "max_tokens": 1, "kv_transfer_params": params}
    fleet.decode.post("/v1/completions", body, headers=traceparent(trace_id)).raise_for_status()

    def transfers():
        return [one for one in collector.spans(trace_id) if one.name == "transfer"]

    wait_until(transfers, "the transfer's span")
    (span,) = transfers()
    outcome = span.attributes["kvferry.transfer.outcome"]
    assert span.has_failed and "kvferry.transfer.bytes" not in span.attributes
    fleet.decode.wait_metric("kvferry_pulls_total", 1, outcome=outcome)


@pytest.mark.long
def test_a_move_has_its_span(fleet, collector, trace_id):
    # With the prompt these fill a second block, which the target lacks and so must fetch.
    first, *_ = islice(chunks := iter(stream(fleet, trace_id)), 100)
    decodes = [one for one in fleet.cut.total("engines") if one["role"] == "decode"]
    urls = [one["url"] for one in sorted(decodes, key=lambda one: one["outstanding"])]
    try:
        for url in urls:
            drain(fleet.cut.clients.url, fleet.decode, url=url)
        assert list(chunks)[-1].choices[0].finish_reason
    finally:
        for url in urls:
            drain(fleet.cut.clients.url, fleet.decode, False, url=url)
    root, line = collector.tree(trace_id, lambda root: root.all("fetch")), logged(fleet, first.id)
    assert (line["moves"], line["completion_tokens"]) == (1, TOKENS)
    assert not any(span.has_failed for span in root.all())
    (move,) = root.all("move")
    (target,) = move.children
    assert target.end_ns > move.end_ns and beneath(target, "fetch") == ["prefill"]


def test_a_failover_is_one_trace_with_the_engines_spans_beneath(fleet, collector, trace_id):
    cuts, pulled = fleet.cut.cuts, fleet.decode.metric("kvferry_pulled_bytes_total")
    cuts.planned = [3]
    cuts.reached.acquire(blocking=False)  # That of an earlier test.
    cuts.may_close.clear()
    with ThreadPoolExecutor(1) as pool:
        chunks = pool.submit(lambda: list(stream(fleet, trace_id, 20)))
        try:
            assert cuts.reached.acquire(timeout=60)
            # An engine that is killed loses the spans that it has not exported.
            wait_until(lambda: "transfer" in [s.name for s in collector.spans(trace_id)], "a span")
            wait_until(lambda: fleet.decode.metric("kvferry_pulled_bytes_total") > pulled, "bytes")
            pulled = fleet.decode.metric("kvferry_pulled_bytes_total") - pulled
            fleet.decode.kill()
        finally:
            cuts.may_close.set()
        line = logged(fleet, chunks.result()[0].id)
    root = collector.tree(
        trace_id, lambda root: all(root.children[at].all("llm_request") for at in (0, -1))
    )
    first, last = root.children[0], root.children[-1]
    assert first.name == "attempt" and first.has_failed
    assert last.name == "retry" and not last.has_failed
    queue, prefill, decode = first.children
    assert (queue.name, beneath(prefill, "llm_request")) == ("queue", ["prefill"])
    (transfer,) = decode.all("transfer")
    assert transfer.service == "decode" and decode.start_ns < transfer.start_ns < decode.end_ns
    told = {name.rpartition(".")[2]: value for name, value in transfer.attributes.items()}
    assert (told["outcome"], told["bytes"]) == ("ok", pulled)
    assert told["tokens"] == line["prompt_tokens"] - 1
    assert 0 < told["seconds"] <= (transfer.end_ns - transfer.start_ns) / 1e9
    assert beneath(last.all("decode")[0], "llm_request") == ["prefill"]  # No other is left.
    assert line["trace_id"] == trace_id and line["completion_tokens"] == 20
    assert root.attributes["gen_ai.response.id"] == line["completion_id"]
    assert "ferries" not in collector.file.read_text()
