"""A span for each pull and fetch, in the trace of its request.

vLLM gives a request `trace_headers` only with --otlp-traces-endpoint. It has then set up a provider
in this process too, which exports from a thread of its own.
"""

import secrets
import time
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from kvferry.protocol.ledger import OK, Outcome


class EndedSpan(NamedTuple):
    """It is emitted when its transfer is counted, which may be later, and with the same outcome."""

    headers: Mapping[str, str] | None
    is_fetch: bool
    began_ns: int
    ended_ns: int

    def emit_success(self, tokens: int, ranks: Sequence[Outcome]) -> None:
        if self.headers:
            self.emit(
                OK,
                tokens=tokens,
                bytes=sum(one.size_bytes for one in ranks),
                seconds=max(one.seconds for one in ranks),
                transport=max(one.transport for one in ranks),
            )

    def emit(self, outcome: str, has_failed: bool = False, **more: str | float) -> None:
        if not self.headers:
            return
        from opentelemetry import trace
        from vllm.tracing import extract_trace_context

        span = _tracer().start_span(
            "fetch" if self.is_fetch else "transfer",
            extract_trace_context(self.headers),
            start_time=self.began_ns,
        )
        for name, value in {"outcome": outcome, **more}.items():
            span.set_attribute(f"kvferry.transfer.{name}", value)
        if has_failed:
            span.set_attribute("error.type", outcome)
            span.set_status(trace.StatusCode.ERROR)
        span.end(self.ended_ns)


@cache
def _tracer() -> Any:
    """The SDK takes ids from `random`, which a worker in this process seeds alike everywhere."""
    from opentelemetry import trace
    from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

    class UnseededIds(RandomIdGenerator):
        def generate_span_id(self) -> int:
            return secrets.randbits(64)

        def generate_trace_id(self) -> int:
            return secrets.randbits(128)

    tracer: Any = trace.get_tracer("kvferry")
    tracer.id_generator = UnseededIds()
    return tracer


class TransferSpans:
    """A span lasts from when the ranks are told to pull until the last has reported."""

    def __init__(self) -> None:
        self._began_ns: dict[Any, int] = {}

    def on_started(self, request: Any) -> None:
        if request.trace_headers:
            self._began_ns[request] = time.time_ns()

    def on_ended(self, request: Any, is_fetch: bool) -> EndedSpan:
        """A pull that never started takes no time."""
        now_ns = time.time_ns()
        began_ns = self._began_ns.pop(request, now_ns)
        return EndedSpan(request.trace_headers, is_fetch, began_ns, now_ns)
