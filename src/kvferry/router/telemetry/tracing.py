"""The spans of a request, as the request path sees them.

`Tracer` and `Span` do nothing here. `otel.py` has the real ones, and is imported only on demand.

POST /v1/completions
  attempt               then a `backoff` and a `retry` for each further attempt
    queue
    prefill             the engines' spans are beneath these two
    decode
    move                until the target has taken over
      decode
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from kvferry.errors import ConfigError
from kvferry.router.telemetry.request_log import RequestRecord
from kvferry.router.upstream.reply import UpstreamRequest

Attributes = dict[str, str | int | float | None]  # One that is None is left out.


class Span:
    """A span that has begun. As a context manager, it ends with its block."""

    def child(self, name: str, engine_url: str | None = None) -> "Span":
        """With `engine_url`, it is a request to that engine."""
        return self

    def parent_of(self, upstream: UpstreamRequest) -> UpstreamRequest:
        """The request with this span in its trace headers."""
        return upstream

    def set(self, attributes: Attributes) -> None:
        pass

    def on_reply(self, status: int) -> None:
        pass

    def end(self, error: BaseException | None = None) -> None:
        """Only the first call counts. Only the error's class is kept: its text may quote a user."""

    def end_request(self, record: RequestRecord) -> None:
        """Ends the root."""

    def __enter__(self) -> "Span":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.end(error)


NO_SPAN = Span()


class Tracer:
    """Begins the trace of each request."""

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Export spans during the block."""
        yield

    def begin(self, http: web.Request, record: RequestRecord) -> Span:
        return NO_SPAN


def new_tracer(endpoint: str | None) -> Tracer:
    if endpoint is None:
        return Tracer()
    try:
        from kvferry.router.telemetry.otel import OtelTracer
    except ImportError as error:
        message = '--otlp-traces-endpoint needs OpenTelemetry: pip install ".[otel]" in a clone'
        raise ConfigError(f"{message} ({error})") from None
    return OtelTracer(endpoint)


class AttemptSpans:
    """Knows which attempt or move of a request a new span belongs to.

    OpenTelemetry's current span would not do: a move begins in whatever task noticed a drain.
    """

    def __init__(self, root: Span) -> None:
        self.root = self.attempt = self.current = root
        self._attempts = 0

    def begin_attempt(self) -> None:
        self._attempts += 1
        self.current = self.attempt = self.root.child("retry" if self._attempts > 1 else "attempt")

    def end_attempt(self, error: BaseException | None = None) -> None:
        if self.current is not self.attempt:
            self.current.set({"kvferry.cancelled": True})
            self.end_move()
        self.attempt.end(error)

    def begin_move(self) -> None:
        self.current = self.attempt.child("move")

    def end_move(self, error: BaseException | None = None) -> None:
        if self.current is not self.attempt:
            self.current.end(error)
            self.current = self.attempt
