"""The few numbers that the router takes from an engine's /metrics. No I/O."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import msgspec

from kvferry.protocol.heartbeats import is_host
from kvferry.protocol.tickets import Endpoint
from kvferry.utils.prometheus import read_samples

MAX_CORES = 256

_SERIES = (
    *("kvferry_pulls_total", "kvferry_pull_seconds_sum", "kvferry_pulled_bytes_total"),
    *("kvferry_held_blocks", "kvferry_spilled_bytes", "kvferry_quarantined_blocks"),
    *("kvferry_status_info", "kvferry_device_info"),
    *("kvferry_fetches_total", "kvferry_prefill_tokens_total", "kvferry_predicted_tokens_total"),
)
# Label values end up in the router's own metrics, so their form and number are limited.
_OUTCOME = re.compile(r"[a-z_]{1,32}")
_TRANSPORT = re.compile(r"[\w.-]{1,64}", re.ASCII)
_MAX_LABEL_VALUES = 64
_RANK = re.compile(r"[0-9]{1,4}")


class MetricNames(NamedTuple):
    """What one kind of engine calls its own metrics."""

    cache_usage: str
    prompt_tokens: str | None = None
    output_tokens: str | None = None
    prefill_tokens: str | None = None  # SGLang's. Its `mode` is `input`, or the kind of a hit.


@dataclass
class EngineMetrics:
    """One scrape of an engine, summed over its data-parallel ranks."""

    pulls: Counter[str] = field(default_factory=Counter)  # by outcome
    pull_seconds: float = 0.0
    pulled_bytes: Counter[str] = field(default_factory=Counter)  # by transport
    fetches: Counter[str] = field(default_factory=Counter)  # by outcome
    prefill_tokens: Counter[str] = field(default_factory=Counter)  # by source
    predicted_tokens: int = 0
    held_blocks: int | None = None  # None if the engine has no kvferry metrics.
    quarantined_blocks: int = 0
    spilled_bytes: int = 0
    cache_usage: float | None = None
    prompt_tokens: int = 0
    output_tokens: int = 0
    status_ports: set[Endpoint] = field(default_factory=set)
    dp_ranks: dict[Endpoint, int] = field(default_factory=dict)  # by status port, if it says
    on_gpu: bool = False  # or another accelerator. Older engines do not say.
    unused_rdma: bool = False  # Its host has RDMA, which its settings keep it from using.

    @classmethod
    def parse(cls, text: str, names: MetricNames | None = None) -> Self:
        """Raises ValueError."""
        metrics = cls()
        by_rank_and_mode: Counter[tuple[str | None, str | None]] = Counter()
        for name, labels, value in read_samples(text, *_SERIES, *filter(None, names or ())):
            match name:
                case "kvferry_pulls_total":
                    _count(metrics.pulls, labels.get("outcome", ""), _OUTCOME, value)
                case "kvferry_pulled_bytes_total":
                    _count(metrics.pulled_bytes, labels.get("transport", ""), _TRANSPORT, value)
                case "kvferry_fetches_total":
                    _count(metrics.fetches, labels.get("outcome", ""), _OUTCOME, value)
                case "kvferry_prefill_tokens_total":
                    _count(metrics.prefill_tokens, labels.get("source", ""), _OUTCOME, value)
                case "kvferry_predicted_tokens_total":
                    metrics.predicted_tokens += int(value)
                case "kvferry_pull_seconds_sum":
                    metrics.pull_seconds += value
                case "kvferry_held_blocks":
                    metrics.held_blocks = (metrics.held_blocks or 0) + int(value)
                case "kvferry_spilled_bytes":
                    metrics.spilled_bytes += int(value)
                case "kvferry_quarantined_blocks":
                    metrics.quarantined_blocks += int(value)
                case "kvferry_status_info":
                    if len(metrics.status_ports) < MAX_CORES and (port := _status_port(labels)):
                        metrics.status_ports.add(port)
                        if _RANK.fullmatch(rank := labels.get("dp_rank", "")):
                            metrics.dp_ranks[port] = int(rank)
                case "kvferry_device_info":
                    metrics.on_gpu = labels.get("cache_device", "cpu") not in ("cpu", "")
                    metrics.unused_rdma = labels.get("unused_rdma") == "true"
                case _ if names and name == names.prompt_tokens:
                    metrics.prompt_tokens += int(value)
                case _ if names and name == names.output_tokens:
                    metrics.output_tokens += int(value)
                case _ if names and name == names.prefill_tokens:
                    # All stages and TP ranks of one data-parallel rank count the same tokens.
                    key = labels.get("dp_rank"), labels.get("mode")
                    by_rank_and_mode[key] = max(by_rank_and_mode[key], int(value))
                case _:
                    metrics.cache_usage = max(metrics.cache_usage or 0, value)
        for (_, mode), tokens in by_rank_and_mode.items():
            metrics.prefill_tokens["computed" if mode == "input" else "local"] += tokens
        return metrics

    def since(self, earlier: "EngineMetrics") -> "EngineMetrics":
        if earlier.pulls - self.pulls or earlier.prompt_tokens > self.prompt_tokens:
            return self  # A counter went down, so the engine has restarted.
        return EngineMetrics(
            self.pulls - earlier.pulls,
            max(self.pull_seconds - earlier.pull_seconds, 0),
            self.pulled_bytes - earlier.pulled_bytes,
            self.fetches - earlier.fetches,
            self.prefill_tokens - earlier.prefill_tokens,
            max(self.predicted_tokens - earlier.predicted_tokens, 0),
            prompt_tokens=self.prompt_tokens - earlier.prompt_tokens,
            output_tokens=max(self.output_tokens - earlier.output_tokens, 0),
        )


def _count(counter: Counter[str], label: str, form: re.Pattern[str], value: float) -> None:
    if form.fullmatch(label) and len(counter) < _MAX_LABEL_VALUES:
        counter[label] += int(value)


def _status_port(labels: dict[str, str]) -> Endpoint | None:
    fields = [labels.get(f"status_{name}") for name in ("host", "port", "epoch")]
    try:
        address = msgspec.convert(fields, Endpoint, strict=False)
    except msgspec.ValidationError:
        return None
    return address if is_host(address.host) else None
