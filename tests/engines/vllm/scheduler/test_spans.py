"""A pull's span has the outcome under which the pull is counted."""

import time

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import kvferry
from kvferry.engines.vllm.scheduler import pulls
from tests.engines.vllm.scheduler.pair import MOVED, PROMPT, counts, failed_loads
from tests.support.scheduler import make_request


@pytest.fixture
def spans(monkeypatch):
    """Returns those that have been emitted. The process's own provider can be set only once."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return lambda: [one for one in exporter.get_finished_spans() if one.name == "transfer"]


def traced(params):
    request = make_request("a", PROMPT, 8, params)
    request.trace_headers = {"traceparent": f"00-{7:032x}-{9:016x}-01"}
    return request


def test_a_pull_is_beneath_its_requests_span(pair, spans):
    pair.decode.generate(traced(pair.offer()), pair.prefill)
    pair.settle(pulls={"ok": 1}, offers={"pulled": 1})
    (span,) = spans()
    assert (span.parent.trace_id, span.parent.span_id) == (7, 9) and span.status.is_ok
    assert span.attributes["kvferry.transfer.tokens"] == MOVED


@pytest.mark.parametrize(("hangs_up", "outcome"), [(True, "cancelled"), (False, "no_offer")])
def test_a_cancel_that_overtakes_a_hang_up_is_no_error(pair, spans, monkeypatch, hangs_up, outcome):
    monkeypatch.setattr(pulls, "_ABORT_GRACE_S", 600)
    params = pair.offer()
    with kvferry.Canceller() as canceller:
        canceller.cancel(params["ticket"])
        pair.run_until(lambda: counts(pair.prefill, "offers"))
    pair.decode.add(traced(params))
    pair.run_until(lambda: failed_loads(pair.decode))
    failed_ns = time.time_ns()
    if hangs_up:
        pair.decode.abort("a")
    pair.settle(pulls={outcome: 1}, offers={"cancelled": 1})
    (span,) = spans()
    assert (span.attributes["kvferry.transfer.outcome"], span.status.is_ok) == (outcome, hangs_up)
    assert span.start_time < span.end_time <= failed_ns
