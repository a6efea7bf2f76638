"""What travels between the scheduler and the workers, in vLLM's own envelopes."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvferry.protocol.capture import Source
from kvferry.protocol.coordinator import StreamBlocks, Task
from kvferry.protocol.ledger import Command, RankReport
from kvferry.protocol.tickets import Endpoint

Sources = dict[int | None, Source]  # of a capture engine's samples, by adapter


@dataclass
class HiddenCache:
    """What the rank that offers hidden states has. Other pipeline stages have no such layer."""

    group: int
    source: Source  # with no adapter


@dataclass
class HandshakeMetadata(KVConnectorHandshakeMetadata):
    """What one worker tells the scheduler at start-up."""

    endpoint: Endpoint | None  # if the rank offers anything
    layout: bytes
    hidden: HiddenCache | None = None


@dataclass
class ConnectorMetadata(KVConnectorMetadata):
    """What the scheduler sends every worker with one step."""

    commands: list[Command[Task]]
    written: list[int]  # the offers whose blocks this step writes
    streams: list[StreamBlocks]
    asks_spilled: bool
    cache_resets: int = 0  # how often the prefix cache has been reset
    wakeup_address: str | None = None  # if the core may sleep after this step
    workers_may_sleep: bool = False  # until the next step


@dataclass
class WorkerMetadata(KVConnectorWorkerMetadata):
    """What the workers return with one step."""

    reports: list[RankReport]
    sources: Sources  # which change with the weights
    spilled_bytes: dict[int, int]  # by rank

    def aggregate(self, other: "WorkerMetadata") -> "WorkerMetadata":
        """`other` is another rank's, or with polling a later one of the same rank."""
        spilled = self.spilled_bytes | other.spilled_bytes
        return WorkerMetadata(self.reports + other.reports, self.sources | other.sources, spilled)
