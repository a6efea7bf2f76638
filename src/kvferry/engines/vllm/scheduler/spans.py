"""A span for each pull and fetch, in the trace of its request.

vLLM gives a request `trace_headers` only with --otlp-traces-endpoint. It has then set up a provider
in this process too, which exports from a thread of its own.
"""

import time
from collections.abc import Sequence
from typing import Any

from kvferry.protocol.ledger import Outcome


class TransferSpans:
    """A span lasts from when the ranks are told to pull until the last has reported."""

    def __init__(self) -> None:
        self._began_ns: dict[Any, int] = {}

    def on_started(self, request: Any) -> None:
        if request.trace_headers:
            self._began_ns[request] = time.time_ns()

    def on_ended(
        self,
        request: Any,
        is_fetch: bool,
        outcome: str,
        has_failed: bool,
        tokens: int = 0,
        ranks: Sequence[Outcome] = (),
    ) -> None:
        """`ranks` are those of a success. A pull that never started takes no time."""
        if not request.trace_headers:
            return
        from opentelemetry import trace
        from vllm.tracing import extract_trace_context

        ended_ns = time.time_ns()
        span = trace.get_tracer("kvferry").start_span(
            "fetch" if is_fetch else "transfer",
            extract_trace_context(request.trace_headers),
            attributes={"kvferry.transfer.outcome": outcome},
            start_time=self._began_ns.pop(request, ended_ns),
        )
        if ranks:
            span.set_attributes(
                {
                    "kvferry.transfer.tokens": tokens,
                    "kvferry.transfer.bytes": sum(one.size_bytes for one in ranks),
                    "kvferry.transfer.seconds": max(one.seconds for one in ranks),
                    "kvferry.transfer.transport": max(one.transport for one in ranks),
                }
            )
        if has_failed:
            span.set_attribute("error.type", outcome)
            span.set_status(trace.StatusCode.ERROR)
        span.end(ended_ns)
