"""Counts of handoffs. SGLang's /metrics gathers them from all of its processes."""

from typing import Any

from kvferry.protocol.ledger import OK
from kvferry.protocol.offers import Ending
from kvferry.protocol.tickets import Endpoint
from kvferry.transfer import Pulled

_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class SglangMetrics:
    """The Prometheus metrics of one rank. Every rank counts its bytes, and the first the rest."""

    def __init__(self, dp_rank: int, is_first: bool) -> None:
        # Not before now: on import it decides whether processes share their metrics.
        from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

        self.registry = CollectorRegistry()
        self._rank, self._is_first = str(dp_rank), is_first

        def make(metric_type: Any, name: str, text: str, *labels: str, **options: Any) -> Any:
            names = ["dp_rank", *labels]
            return metric_type(f"kvferry_{name}", text, names, registry=self.registry, **options)

        self._pulls = make(Counter, "pulls", "Handoffs into this engine, by outcome.", "outcome")
        self._offers = make(Counter, "offers", "Handoffs out of it, by outcome.", "outcome")
        self._bytes = make(Counter, "pulled_bytes", "Bytes of successful pulls.", "transport")
        self._tokens = make(Counter, "pulled_tokens", "Tokens whose cache was pulled.")
        text = "Time of a successful pull, from the start of its prefill."
        self._seconds = make(Histogram, "pull_seconds", text, buckets=_BUCKETS_S)
        self._held = make(Gauge, "held_blocks", "Pages on offer.", multiprocess_mode="sum")
        # Routers also take this metric as the sign that /v1/messages reports aborts.
        text = "Pages that a failed pull may still write."
        self._quarantined = make(Gauge, "quarantined_blocks", text, multiprocess_mode="sum")
        text = "Where a router can ask how this engine's scheduler is."
        labels = "status_host", "status_port", "status_epoch"
        self._status = make(Gauge, "status_info", text, *labels, multiprocess_mode="max")
        self._pulls.labels(self._rank, OK)
        self._offers.labels(self._rank, Ending.PULLED.value)
        for transport in ("shm", "tcp"):
            self._bytes.labels(self._rank, transport)
        for metric in (self._tokens, self._seconds, self._held, self._quarantined):
            metric.labels(self._rank)

    def set_status_address(self, address: Endpoint) -> None:
        self._status.labels(self._rank, address.host, address.port, address.epoch).set(1)

    def add_held(self, pages: int) -> None:
        if self._is_first:
            self._held.labels(self._rank).inc(pages)

    def add_quarantined(self, pages: int) -> None:
        if self._is_first:
            self._quarantined.labels(self._rank).inc(pages)

    def add_offer(self, outcome: str) -> None:
        if self._is_first:
            self._offers.labels(self._rank, outcome).inc()

    def add_failed_pull(self, code: str) -> None:
        if self._is_first:
            self._pulls.labels(self._rank, code).inc()

    def add_pull(self, pulled: Pulled, tokens: int) -> None:
        self._bytes.labels(self._rank, pulled.transport).inc(pulled.size_bytes)
        if self._is_first:
            self._pulls.labels(self._rank, OK).inc()
            self._tokens.labels(self._rank).inc(tokens)
            self._seconds.labels(self._rank).observe(pulled.seconds)
