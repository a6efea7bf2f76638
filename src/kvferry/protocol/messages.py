"""Every message on a connection. Unknown fields are ignored, so a later version may add some.

A field's name is its key on the wire. To rename one, keep the key with `msgspec.field(name=...)`.
"""

from typing import Annotated, Any, TypeVar

import msgspec

from kvferry.errors import Failure, TransferError
from kvferry.protocol.ids import Id
from kvferry.protocol.tickets import Endpoint

VERSION = 1
OLDEST_VERSION = 1  # the oldest peer that this one can still talk to

MAX_BINDING_BYTES = 1024
MAX_DETAIL_CHARS = 1000
MAX_DEAD_SENDERS = 256
MAX_STRIPES = 8
MAX_ADAPTER_ORDERS = 512

Binding = Annotated[bytes, msgspec.Meta(min_length=1, max_length=MAX_BINDING_BYTES)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
Tokens = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Counts = tuple[Count, ...]  # one for each cache group
Name = Annotated[str, msgspec.Meta(max_length=64)]
Nonce = Annotated[bytes, msgspec.Meta(min_length=16, max_length=64)]
Seconds = Annotated[float, msgspec.Meta(ge=0)]
PositiveSeconds = Annotated[float, msgspec.Meta(gt=0)]
Uint32 = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
OrderVersion = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Details = dict[str, Any]  # a transport's own


class _Message(msgspec.Struct, frozen=True, tag_field="type"):
    """Each message names its own `tag`, so that renaming its class cannot change the wire."""


class Challenge(_Message, tag="challenge", frozen=True):
    """The sender's first message: its wire versions, and a nonce."""

    version: Count
    oldest_version: Count
    nonce: Nonce


class Hello(_Message, tag="hello", frozen=True):
    """The receiver proves the secret."""

    version: Count
    oldest_version: Count
    nonce: Nonce
    proof: bytes


class Welcome(_Message, tag="welcome", frozen=True, omit_defaults=True):
    """The sender proves the secret, and declares its epoch and layout."""

    proof: bytes
    epoch: Id
    layout: bytes
    max_stripes: Annotated[int, msgspec.Meta(ge=1)] = 1  # into which a read may be divided


class UseTransport(_Message, tag="use", frozen=True):
    """The receiver proposes a transport; the sender agrees with the same message."""

    transport: Name
    details: Details


class Read(_Message, tag="read", frozen=True, omit_defaults=True):
    """Asks for an offer's blocks from `start` on. The offer must end exactly at `stop`."""

    handoff: Id
    binding: Binding
    start: Counts
    stop: Counts
    tokens: Count | None
    wait_ms: Count
    early: bool  # wait for an offer that does not exist yet
    peek: bool = False  # only say when the handoff has an offer
    select: bytes = b""  # heads of layers, if the receiver's layout may differ
    first_tokens: Counts = ()  # for each part of the selection
    keep_alive_ms: Count = 0  # While it waits, say this often that the sender's engine still steps.
    # Only the layers whose number is `stripe` modulo `stripes`. Other connections read the rest.
    stripe: Count = 0
    stripes: Annotated[int, msgspec.Meta(ge=1, le=MAX_STRIPES)] = 1


class OfferOpened(_Message, tag="opened", frozen=True):
    """The answer to a peek."""


class Segment(_Message, tag="segment", frozen=True, omit_defaults=True):
    """Announces the blocks up to `stop`. Their bytes and a seal follow on the transport."""

    stop: Counts
    last: bool
    # Some layers may go ahead of the rest. Until the rest have come, `stop` stays the same.
    only: tuple[Count, ...] = ()
    without: tuple[Count, ...] = ()  # those that went ahead
    inline: bool = False  # The transport cannot reach these bytes, so they follow as on `tcp`.


class SourceAddresses(_Message, tag="sources", frozen=True):
    """The two arrays of the sender's plan for a segment, so that it can be read one-sidedly."""

    spans: bytes
    blocks: bytes


class ReadProgress(_Message, tag="taken", frozen=True):
    """A one-sided read is still going on, or has read `all` of its segment."""

    all: bool


class PackRequest(_Message, tag="pack", frozen=True):
    """The receiver is ready for a segment, in staging buffers of at most this size.

    With 0, it reads the pieces where they lie instead.
    """

    limit_bytes: Count


class BufferPacked(_Message, tag="packed", frozen=True):
    """The segment's next pieces lie side by side at this offset in the sender's staging buffers."""

    offset_bytes: Annotated[int, msgspec.Meta(ge=0, le=2**48)]
    pieces: Count


class BufferUnpacked(_Message, tag="unpacked", frozen=True):
    """The receiver has read the oldest buffer, which the sender may fill again."""


class KeepAlive(_Message, tag="waiting", frozen=True):
    """This end is alive, and waits for a staging buffer or for its engine to fill an offer."""


class GroupLocked(_Message, tag="turn", frozen=True):
    """This end has locked its collective group for the segment."""


class Sealed(_Message, tag="sealed", frozen=True):
    """The seal of a segment whose bytes did not come as a stream."""

    pieces: Uint32
    checksum: Uint32


class StoreEntries(_Message, tag="entries", frozen=True):
    """What is new in one end's store while a collective group forms."""

    entries: dict[str, bytes]
    last: bool


class Refusal(_Message, tag="refusal", frozen=True):
    """A TransferError as a message."""

    code: Name
    detail: Annotated[str, msgspec.Meta(max_length=MAX_DETAIL_CHARS)]

    @classmethod
    def of(cls, error: TransferError) -> "Refusal":
        return cls(error.code.value, error.detail[:MAX_DETAIL_CHARS])

    def error(self) -> TransferError:
        # The peer's text ends up in logs, where a line break could forge an entry.
        text = "".join(char if char.isprintable() else " " for char in self.detail)
        return TransferError(self.code, text)


class Renew(_Message, tag="renew", frozen=True):
    """A queued reader still wants the offer."""

    handoff: Id
    binding: Binding


class Release(_Message, tag="release", frozen=True, omit_defaults=True):
    """A reader gives up its claim. A repeat changes nothing."""

    handoff: Id
    binding: Binding
    reader: Id
    pulled: bool
    # Where several ranks read from one sender, a claim ends when each has given up its part.
    part: Count = 0
    parts: Annotated[int, msgspec.Meta(ge=1, le=4096)] = 1


class Cancel(_Message, tag="cancel", frozen=True):
    """Drops every claim of a handoff."""

    handoff: Id


class NoMoreOffers(_Message, tag="settle", frozen=True):
    """No more offers will come for this handoff, so readers should stop waiting for one."""

    handoff: Id


class Own(_Message, tag="own", frozen=True):
    """The offers that name this owner end when this connection does."""

    owner: Id


class DrainOrder(msgspec.Struct, frozen=True, order=True, omit_defaults=True):
    """Whether routers may send an engine new requests."""

    version: OrderVersion = 0
    draining: bool = False
    move: bool = True  # Its running requests move to other engines.


class RoleOrder(msgspec.Struct, frozen=True, order=True, omit_defaults=True):
    """The role in which routers use an engine."""

    version: OrderVersion = 0
    role: Name = ""  # If empty, the one under which each router lists it.


class Orders(msgspec.Struct, frozen=True, omit_defaults=True):
    """What an operator has last said about an engine. Its routers and cores each keep a copy."""

    drain: DrainOrder = DrainOrder()
    role: RoleOrder = RoleOrder()

    def merge(self, other: "Orders | None") -> "Orders":
        """The greater of each, so that all copies end up equal however messages cross."""
        if other is None:
            return self
        return Orders(max(self.drain, other.drain), max(self.role, other.role))


class AdapterOrder(msgspec.Struct, frozen=True, order=True):
    """A LoRA adapter that every engine of a base model is to have, or not to have."""

    version: OrderVersion
    model: str
    name: str
    path: str  # If empty, it is to be unloaded.


class AdapterOrders(msgspec.Struct, frozen=True, omit_defaults=True):
    """The digest of a copy of `protocol.adapters.AdapterTable`, and perhaps its content."""

    digest: Binding
    orders: Annotated[tuple[AdapterOrder, ...], msgspec.Meta(max_length=MAX_ADAPTER_ORDERS)] = ()


class SentKeys(msgspec.Struct, frozen=True, omit_defaults=True):
    """The prefix keys of the prompts that a router has sent to a core since its last probe."""

    since: Tokens  # Asks for the `KeyChanges` of all routers' keys after this version.
    added: bytes = b""


class StatusRequest(_Message, tag="probe", frozen=True, omit_defaults=True):
    """A router asks an engine's status port for its `EngineStatus`."""

    # The epochs of senders whose engines the router knows to be dead. Pulls from them fail at once.
    dead_senders: Annotated[tuple[Id, ...], msgspec.Meta(max_length=MAX_DEAD_SENDERS)] = ()
    keys_since: Tokens | None = None  # Asks for the `KeyChanges` after this version.
    orders: Orders | None = None  # Those that the router obeys. An old router sends none.
    has_work: bool = False  # It has requests on the draining engine, or is about to send some.
    sent_keys: SentKeys | None = None  # for a core that cannot tell what it has cached
    adapters: AdapterOrders | None = None  # if its table has any


class FindPrefix(_Message, tag="find", frozen=True, omit_defaults=True):
    """An engine asks another's status port to offer the longest of these prefixes that it has."""

    names: bytes  # See `protocol.prefixes`.
    known_tokens: Tokens  # It has so many already.
    wait_ms: Count
    running: bool = False  # They may end in the answer of a request that the holder still runs.


class PrefixFound(_Message, tag="found", frozen=True, omit_defaults=True):
    """The answer to `FindPrefix`. Without a ticket it is a miss."""

    ticket: str = ""
    tokens: Tokens = 0
    is_busy: bool = False  # It may have the prefix, but had no time or no blocks to spare.


class KeyChanges(msgspec.Struct, frozen=True, omit_defaults=True):
    """How an engine core's prefix keys have changed. Each key is 8 bytes, little-endian."""

    version: Tokens
    added: bytes = b""
    removed: bytes = b""
    is_whole: bool = False  # It has no keys but those that are added here.


class PrefixSharing(msgspec.Struct, frozen=True):
    """An engine core keeps prefix keys. If it has senders, it also offers its cached prefixes."""

    can_fetch: bool
    rank: Count  # its data-parallel rank
    keys: KeyChanges | None = None  # if they were asked for
    has_state: bool = False  # A recurrent state is kept at few points, so a key promises no hit.
    since_answer_s: Seconds | None = None  # since it last ended one, whose next turn may follow


class Occupancy(msgspec.Struct, frozen=True):
    """How full an engine's scheduler is. Each sample of each prompt is one sequence."""

    cache_tokens: Tokens  # the size of its KV cache
    used_tokens: Tokens  # in blocks that it cannot evict, and what its waiting sequences will need
    prefill_tokens: Tokens  # of prompts, which it has yet to compute
    seqs: Count  # running or waiting
    max_seqs: Count  # that it runs at once
    batch_tokens: Tokens  # the most that it computes in one step
    max_queued_seqs: Count | None = None  # running or waiting, beyond which it answers 503
    prefill_tokens_per_s: Tokens = 0  # in its latest steps that computed prompts; 0 if unknown
    pull_tokens_per_s: Tokens = 0  # of its fastest recent pull; 0 if unknown
    decode_step_s: Seconds = 0.0  # of its latest steps that computed no prompt; 0 if unknown
    prefill_share: Seconds = 0.0  # of its last seconds, what prompts have added to its steps


class Membership(msgspec.Struct, frozen=True):
    """An engine's place among the data-parallel ranks that fault and recover together."""

    group: Annotated[str, msgspec.Meta(max_length=300)]
    rank: Count
    ranks: Count


class EngineStatus(_Message, tag="card", frozen=True):
    """The current state of one engine core, and what a router needs to sign its tickets."""

    senders: tuple[Endpoint, ...]  # by rank; none if the engine only consumes
    lease_s: PositiveSeconds
    step_timeout_s: PositiveSeconds
    step_s: Seconds = 0.0  # how long it has had work without ending a step
    stopped: bool = False  # whether another of the engine's processes is stopped
    faults: Count = 0  # how many faults it has recovered from
    stopping: bool = False  # it finishes what it has, and takes nothing new
    membership: Membership | None = None  # only with fault tolerance
    stages: Annotated[int, msgspec.Meta(ge=1)] = 1
    layouts: tuple[bytes, ...] = ()  # one rank's of each stage, if they are new to the connection
    quarantine_full: bool = False  # failed pulls may still write too many of its blocks
    occupancy: Occupancy | None = None
    # The tickets of recent pulls that could not reach their sender, and so released nothing.
    unreached: tuple[str, ...] = ()
    sharing: PrefixSharing | None = None
    orders: Orders | None = None  # An old engine holds none.
    busy_routers: Count = 0  # that have work on it, or have yet to hear of its latest drain order
    old_routers: Count = 0  # that cannot hear of orders
    sent_keys: KeyChanges | None = None  # if the request had some
    adapters: AdapterOrders | None = None  # if its table has any

    @property
    def is_stuck(self) -> bool:
        return self.step_s > self.step_timeout_s


# Never answered. If one is lost, the lease expires instead.
Notice = Renew | Release | Cancel | NoMoreOffers
_Setup = Challenge | Hello | Welcome | UseTransport
_Reading = Read | OfferOpened | Segment | Refusal
_OneSided = SourceAddresses | ReadProgress | Sealed
_Staging = PackRequest | BufferPacked | BufferUnpacked | KeepAlive
_Collective = GroupLocked | StoreEntries
_Status = StatusRequest | EngineStatus | FindPrefix | PrefixFound
Message = _Setup | _Reading | Notice | Own | _Status | _OneSided | _Staging | _Collective

M = TypeVar("M", bound=Message)


def expected(message: Message, kind: type[M]) -> M:
    """Raises a refusal's own error, or a protocol error for any other kind of message."""
    if isinstance(message, Refusal):
        raise message.error()
    if not isinstance(message, kind):
        got = type(message).__name__
        raise TransferError(Failure.PROTOCOL, f"expected {kind.__name__}, but got {got}")
    return message
