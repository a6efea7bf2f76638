"""What travels between the scheduler and the workers, in vLLM's own envelopes."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvferry.protocol.capture import Source
from kvferry.protocol.coordinator import Task
from kvferry.protocol.ledger import Order, Report
from kvferry.protocol.tickets import Endpoint


@dataclass
class Address(KVConnectorHandshakeMetadata):
    endpoint: Endpoint
    source: Source | None = None  # of a capture engine


@dataclass
class Orders(KVConnectorMetadata):
    orders: list[Order[Task]]
    # vLLM takes a failed load only from the workers, so they echo the scheduler's verdict.
    failed: set[str]
    written: list[int]  # the exports whose blocks this step writes


@dataclass
class Reports(KVConnectorWorkerMetadata):
    reports: list[Report]
    echoed: set[str]
    source: Source | None = None  # which changes with the weights

    def aggregate(self, other: "Reports") -> "Reports":
        source = self.source or other.source
        return Reports(self.reports + other.reports, self.echoed | other.echoed, source)
