"""Traces by OpenTelemetry's SDK, exported over OTLP. It needs the extra `otel`."""

import asyncio
import logging
import os
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from urllib.parse import urlsplit

from aiohttp import web
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvferry.errors import ConfigError
from kvferry.router.api.errors import ApiError
from kvferry.router.telemetry.request_log import MAX_TEXT_CHARS, RequestRecord
from kvferry.router.telemetry.tracing import Attributes, Span, Tracer
from kvferry.router.upstream.reply import UpstreamRequest

FLUSH_S = 1.0  # How long a stopping router waits for the collector to take its last spans.

_PROTOCOL_VARIABLE = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
_OPERATIONS = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/responses", "/v1/messages"), "chat"),
    **dict.fromkeys(("/v1/completions", "/inference/v1/generate", "/generate"), "text_completion"),
    "/v1/embeddings": "embeddings",
}
_W3C = TraceContextTextMapPropagator()  # The only headers that vLLM and SGLang read.

logger = logging.getLogger(__name__)


class OtelTracer(Tracer):
    """It leaves the global provider alone, as the router may be part of another's program."""

    def __init__(self, endpoint: str) -> None:
        self._new_exporter = _exporter_for(endpoint)
        self._tracer: trace.Tracer = trace.NoOpTracer()
        # It warns of each malformed trace header, and quotes it, even if the client has no key.
        logging.getLogger(trace.__name__).setLevel(logging.ERROR)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        resource, exporter = Resource.create(), self._new_exporter()
        if str(resource.attributes.get(SERVICE_NAME)).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "kvferry-router"}))
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = provider.get_tracer("kvferry")
        try:
            yield
        finally:
            # The SDK would wait 30 s for a dead collector, and takes no other limit.
            flush = threading.Thread(target=provider.shutdown, name="kvferry-flush", daemon=True)
            flush.start()
            await asyncio.to_thread(flush.join, FLUSH_S)
            if flush.is_alive():
                logger.warning("the collector has not taken the last spans, so they may be lost")
                exporter.shutdown()

    def begin(self, http: web.Request, record: RequestRecord) -> Span:
        attributes = {"http.request.method": http.method, "http.route": record.route}
        parent = _W3C.extract(http.headers, Context())
        name = f"{http.method} {record.route}"
        span = self._tracer.start_span(name, parent, trace.SpanKind.SERVER, attributes)
        if span.is_recording():
            record.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        return _OtelSpan(self._tracer, span)


class _OtelSpan(Span):
    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer, self._span = tracer, span
        self._context = trace.set_span_in_context(span, Context())
        self._has_failed = False  # The first failure stands.

    def child(self, name: str, engine_url: str | None = None) -> Span:
        if not self._span.is_recording():
            return self  # The engines still hear that they should not sample it.
        kind = trace.SpanKind.CLIENT if engine_url else trace.SpanKind.INTERNAL
        child = _OtelSpan(self._tracer, self._tracer.start_span(name, self._context, kind))
        if engine_url:
            url = urlsplit(engine_url)
            child.set({"server.address": url.hostname, "server.port": url.port})
        return child

    def parent_of(self, upstream: UpstreamRequest) -> UpstreamRequest:
        headers = {name: one for name, one in upstream.headers.items() if name not in _W3C.fields}
        _W3C.inject(headers, self._context)
        return replace(upstream, headers=headers)

    def set(self, attributes: Attributes) -> None:
        for name, value in attributes.items() if self._span.is_recording() else ():
            if isinstance(value, str):  # Protobuf refuses the surrogates that a header may have.
                value = value[:MAX_TEXT_CHARS].encode(errors="replace").decode()
            if value is not None:
                self._span.set_attribute(name, value)

    def on_reply(self, status: int) -> None:
        self.set({"http.response.status_code": status})
        if status >= 400:
            self._fail(str(status))

    def end(self, error: BaseException | None = None) -> None:
        if not self._span.is_recording():
            return
        if isinstance(error, asyncio.CancelledError):
            self.set({"kvferry.cancelled": True})
        elif error is not None:
            self._fail(error.code if isinstance(error, ApiError) else type(error).__name__)
        self._span.end()

    def end_request(self, record: RequestRecord) -> None:
        self.set(
            {
                "http.response.status_code": record.status,
                "gen_ai.operation.name": _OPERATIONS.get(record.route),
                "gen_ai.request.model": record.model,
                "gen_ai.response.id": record.completion_id,
                "gen_ai.response.time_to_first_chunk": record.first_token_s,
                "gen_ai.usage.input_tokens": record.prompt_tokens,
                "gen_ai.usage.output_tokens": record.completion_tokens,
                "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
                "kvferry.request_id": record.request_id,
                "kvferry.tenant": record.tenant,
                "kvferry.error": record.error,
            }
        )
        if record.has_failed:
            self._fail(record.error or str(record.status))
        self.end()

    def _fail(self, kind: str) -> None:
        if self._span.is_recording() and not self._has_failed:
            self._has_failed = True
            self._span.set_attribute("error.type", kind)
            self._span.set_status(trace.StatusCode.ERROR)


def _exporter_for(endpoint: str) -> Callable[[], SpanExporter]:
    """The endpoint and the protocol are read as vLLM and SGLang read theirs.

    They ignore OTEL_EXPORTER_OTLP_PROTOCOL, and one endpoint must do for them and the router.
    """
    protocol = os.environ.get(_PROTOCOL_VARIABLE) or "grpc"
    if protocol == "grpc":
        _check_endpoint(endpoint, ("", "grpc", "http", "https"), "http://collector:4317")
        return partial(over_grpc.OTLPSpanExporter, endpoint, insecure=True)  # Unless it is https.
    if protocol == "http/protobuf":
        _check_endpoint(endpoint, ("http", "https"), "http://collector:4318/v1/traces")
        return partial(over_http.OTLPSpanExporter, endpoint)
    raise ConfigError(f"{_PROTOCOL_VARIABLE} must be grpc or http/protobuf, not {protocol!r}")


def _check_endpoint(endpoint: str, schemes: tuple[str, ...], example: str) -> None:
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        is_valid = url.scheme in schemes and url.hostname and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ConfigError(f"--otlp-traces-endpoint must be like {example}, not {endpoint!r}")
