"""What the main process and a worker tell each other. Both run the same code, so nothing is pinned.

A worker numbers its calls and what it holds. The main process numbers the engines.
"""

from typing import Literal

import msgspec

from kvferry.protocol.messages import EngineStatus, Orders
from kvferry.protocol.tickets import Endpoint
from kvferry.router.app import OwnRoute
from kvferry.router.health.engine import Role
from kvferry.router.health.load import LoadSnapshot
from kvferry.router.health.probing import Probing
from kvferry.router.health.state import Health, HealthEvent
from kvferry.router.scheduling.scheduler import HandoffMode
from kvferry.router.settings import Settings
from kvferry.router.telemetry.request_log import RequestRecord
from kvferry.router.telemetry.scaling import Observations

TICK_S = 0.1  # How often each side sends what is not urgent.

CacheId = tuple[int, int]  # An engine, and the rank of one of its caches.


class Setup(msgspec.Struct):
    """A worker's standard input."""

    settings: Settings
    probing: Probing
    tls: tuple[bytes, bytes | None] | None  # The contents of the certificate and its key.
    awaits_generating_engines: bool
    log_level: int


class QueryFields(msgspec.Struct, array_like=True, gc=False):
    """A `Query`, with numbers for its engines."""

    model: str | None
    kind: str | None
    roles: tuple[Role, ...]
    handoff: HandoffMode
    prefixes: dict[int, int]
    tokens: int
    cost: float
    seqs: int
    kept_keys: dict[int, float]
    skip_reason: str | None
    may_overlap: bool
    preferred_prefill: int | None
    unsuited: list[int]
    avoided: dict[int, int]
    busy: list[int]
    preferred_rank: int | None
    avoided_ranks: dict[int, int]


class Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


# From a worker. Each call gets one answer with its id, unless the worker ends it first.


class Call(Message):
    id: int


class Enter(Call):
    """Holds a slot of the limits, until `Leave`."""

    route: str
    tenant: int
    body_bytes: int
    request_id: str | None  # For the log, should the worker die.


class Grow(Call):
    """Its id is that of a slot. Any other holds the bytes of an admin request, until `End`."""

    body_bytes: int


class AskPlan(Call):
    """The plan's room is held under the next two ids, for the decode and the prefill engine."""

    query: QueryFields
    # Its tenant, and its priority in hex, as that may exceed 64 bits. With None it cannot queue.
    place: tuple[int, str] | None


class FindHolders(Call):
    prefixes: dict[int, int]


class TakeMoveSlot(Call):
    pass


class AskOwnRoute(Call):
    route: OwnRoute
    body: bytes
    signed_s: float | None = None


class Resize(Message):
    id: int
    body_bytes: int


class Leave(Message):
    id: int
    record: RequestRecord


class Withdraw(Message):
    """Gives up the wait for a plan, and the plan too if it is on its way."""

    id: int


class Reserve(Message):
    """Holds room on an engine that the worker has picked itself."""

    id: int
    engine: int
    tokens: int
    seqs: int
    prefixes: dict[int, int]


class Sent(Message):
    """The request of a reservation is on its way."""

    id: int


class Opened(Message):
    """Holds an open request on an engine."""

    id: int
    engine: int
    cost: float


class End(Message):
    """Gives back what is held under the id, or gives up the wait for it."""

    id: int
    succeeded: bool = False  # For an open request.


class Finished(Message):
    """A request that the queue admitted has ended."""

    tenant: int


class HungUp(Message):
    tenant: int
    since_s: float
    waited_s: float


class Observed(Message):
    engine: int
    event: HealthEvent
    reason: str


class Busy(Message):
    engine: int
    seqs: int
    status: int
    retry_after: str


class Cached(Message):
    cache: CacheId
    keys: list[int]


class Cancel(Message):
    ticket: str


class Abandon(Message):
    engine: int
    handoff: str


class Count(Message):
    what: Literal["resume", "move", "failed_move", "failed_handoff"]
    code: str = ""


class Log(Message):
    logger: str
    level: int
    text: str


class Tick(Message):
    """The first one also says that the worker is ready."""

    closed: int  # Connections, since it started.
    replies: dict[int, int]  # From each engine, since the last tick.
    observations: list[Observations]
    flush: int  # The latest `Flush` that it has had.


# In both directions.


class AvoidPair(Message):
    sender: int
    receiver: int


# From the main process.


class Answer(Message):
    id: int


class Granted(Answer):
    body: bytes = b""


class Refused(Answer):
    status: int
    code: str
    message: str


class Holders(Answer):
    tokens: list[tuple[CacheId, int]]


class Planned(Holders):
    """With no decode engine, there is no plan."""

    prefill: int | None = None
    decode: int | None = None
    overlap: bool = False
    skipped: str | None = None
    prefill_rank: int | None = None
    decode_rank: int | None = None


class Waited(Message):
    """A request has entered the queue, or has left it. In one write, it may follow the answer."""

    id: int
    lacks: Role


class EngineFacts(msgspec.Struct, array_like=True):
    """What seldom changes of an engine, and may be large."""

    url: str
    listed_role: Role
    kind: str
    details: object
    priority_sign: int
    models: list[str]
    status_ports: set[Endpoint]
    layouts: tuple[bytes, ...]
    store_answers: bool
    adapter_versions: dict[str, int | None]
    withheld: frozenset[str]


class EngineState(Message):
    engine: int
    facts: EngineFacts | None  # If they have changed.
    role: Role
    listed: bool
    health: Health
    orders: Orders
    status: EngineStatus | None
    caches: list[tuple[int, str, EngineStatus]]  # The rank, ticket and status of each.
    load: LoadSnapshot


class Loads(Message):
    loads: dict[int, LoadSnapshot]


class EngineLeft(Message):
    engine: int


class Crowded(Message):
    is_crowded: bool


class CloseIdle(Message):
    pass


class Flush(Message):
    """Asks for a tick now."""

    number: int


class Stop(Message):
    pass


def encodable(text: str) -> str:
    """Headers and errors can have lone surrogates, which UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()
