"""The ids of a transfer's span. Its place in a trace is tested with real engines."""

import random

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from kvferry.engines.vllm.scheduler import spans


def test_engines_with_one_seed_give_their_spans_different_ids(monkeypatch):
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer", provider.get_tracer)
    monkeypatch.setattr(spans, "_tracer", spans._tracer.__wrapped__)
    for _ in range(2):
        random.seed(0)  # As vLLM does.
        spans.EndedSpan({"traceparent": "no trace"}, False, 1, 2).emit("ok")
    first, second = (one.context for one in exporter.get_finished_spans())
    assert first.span_id != second.span_id and first.trace_id != second.trace_id
