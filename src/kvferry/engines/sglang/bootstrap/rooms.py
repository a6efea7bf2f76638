"""The bootstrap protocol's messages, and the matching of requests by room. No I/O.

A room's *member* is one request on all ranks of one engine, under an id that is never used again.
A prefill and a decode member match if their keys are equal, which digest the room and the
request's inputs. Then decode says when it has pages, and prefill when it starts to compute. With
that the server forgets both, and the handoff goes on between sender and receiver.

Only `Enter` names a room, so any other late message from a room's last use finds no member.
A late `Enter` can match the next use. But its `Left` then says that it gave up before it knew of
the match, and its partner waits again.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Annotated, Generic, TypeVar

import msgspec

from kvferry.errors import Failure, TransferError
from kvferry.protocol.ids import Id
from kvferry.protocol.messages import Binding, Count, Refusal

MAX_MEMBERS = 1 << 16

_WIRE_KEYS = {"member": "party", "reason": "why", "was_matched": "has_met"}

C = TypeVar("C", bound=Hashable)


class _Message(msgspec.Struct, frozen=True, tag_field="type", tag=str.lower, rename=_WIRE_KEYS):
    pass


class Greeting(_Message, frozen=True):
    """The server's first message, with the port of its engine's HTTP API."""

    http_port: Count


class Enter(_Message, frozen=True):
    """One rank of a member enters the room that `key` stands for."""

    member: Id
    key: Binding
    rank: Count
    ranks: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    ticket: str = ""  # A prefill member has one.
    lacks_draft: bool = False  # A prefill member's engine has no draft model.


class Matched(_Message, frozen=True, tag="met"):
    """The server has found the member a partner."""

    member: Id
    ticket: str | None  # None cancels the match.
    lacks_draft: bool = False  # as the prefill member said


class Ready(_Message, frozen=True):
    """Decode has pages for all but the tokens that it has cached."""

    member: Id
    cached_tokens: Count


class Started(_Message, frozen=True):
    """Prefill has begun. A pull that began earlier would hold a connection that others need."""

    member: Id


class Left(_Message, frozen=True):
    """The member or its partner has given up."""

    member: Id
    reason: Refusal
    was_matched: bool = True  # as far as the leaving rank knows


class Polled(_Message, frozen=True):
    """A pipeline stage tells the first one its state of a prefill member. No room has a part."""

    member: Id
    stage: Count
    poll: Annotated[int, msgspec.Meta(ge=0, le=4)]


BootstrapMessage = Greeting | Enter | Matched | Ready | Started | Left | Polled
_Outgoing = list[tuple[C, BootstrapMessage]]  # each with the connection to send it on


@dataclass(eq=False)
class _Member(Generic[C]):
    first: Enter
    connections: dict[int, C] = field(default_factory=dict)  # by rank
    partner: "_Member[C] | None" = None
    cached_tokens: int | None = None  # once it is ready

    @property
    def id(self) -> str:
        return self.first.member

    @property
    def is_prefill(self) -> bool:
        return bool(self.first.ticket)


class Rooms(Generic[C]):
    """The members of one bootstrap server. Each event returns the messages to send."""

    def __init__(self, max_members: int = MAX_MEMBERS) -> None:
        self._max_members = max_members
        self._members: dict[str, _Member[C]] = {}
        self._waiting: dict[tuple[bytes, bool], dict[str, _Member[C]]] = {}  # the oldest first

    def __len__(self) -> int:
        return len(self._members) + len(self._waiting)

    def on_message(self, connection: C, message: BootstrapMessage) -> _Outgoing[C]:
        if isinstance(message, Enter):
            return self._enter(connection, message)
        if isinstance(message, Greeting | Matched | Polled):
            raise TransferError(Failure.PROTOCOL, f"the server takes no {type(message).__name__}")
        if (member := self._members.get(message.member)) is None:
            return []
        if isinstance(message, Left):
            return self._leave(member, message)
        if isinstance(message, Ready):
            if member.is_prefill or member.cached_tokens is not None:
                return []
            member.cached_tokens = message.cached_tokens
            return _forward_ready(member)
        if (partner := member.partner) is None or not member.is_prefill:
            return []
        del self._members[member.id], self._members[partner.id]
        return _to_ranks(partner, Started(partner.id))

    def on_disconnect(self, connection: C) -> _Outgoing[C]:
        reason = Refusal(Failure.INTERRUPTED.value, "a rank of one of the two engines is gone")
        return [
            one
            for member in list(self._members.values())
            if connection in member.connections.values() and member.id in self._members
            for one in self._end(member, reason)
        ]

    def _enter(self, connection: C, message: Enter) -> _Outgoing[C]:
        if message.member not in self._members and len(self._members) >= self._max_members:
            reason = Refusal(Failure.BUSY.value, f"{self._max_members} requests await a match")
            return [(connection, Left(message.member, reason))]
        member = self._members.setdefault(message.member, _Member(message))
        if message.rank in member.connections or message.rank >= member.first.ranks:
            return []
        member.connections[message.rank] = connection
        if message.key != member.first.key:
            return self._end(member, Refusal(Failure.BINDING.value, "the ranks' requests differ"))
        return self._match(member) if len(member.connections) == member.first.ranks else []

    def _match(self, member: _Member[C]) -> _Outgoing[C]:
        key = member.first.key
        if (others := self._waiting.get((key, not member.is_prefill))) is None:
            self._waiting.setdefault((key, member.is_prefill), {})[member.id] = member
            return []
        partner = next(iter(others.values()))
        self._stop_waiting(partner)
        member.partner, partner.partner = partner, member
        prefill, decode = (member, partner) if member.is_prefill else (partner, member)
        offer = prefill.first.ticket, prefill.first.lacks_draft
        matched = _to_ranks(prefill, Matched(prefill.id, *offer)) + _to_ranks(
            decode, Matched(decode.id, *offer)
        )
        return matched + _forward_ready(decode)

    def _leave(self, member: _Member[C], message: Left) -> _Outgoing[C]:
        partner = member.partner
        # Once prefill knows how much a decode member has cached, it serves no other.
        if partner is None or message.was_matched or member.cached_tokens is not None:
            return self._end(member, message.reason)
        member.partner = partner.partner = None
        outgoing = self._end(member, message.reason) + _to_ranks(partner, Matched(partner.id, None))
        return outgoing + self._match(partner)

    def _end(self, member: _Member[C], reason: Refusal) -> _Outgoing[C]:
        self._stop_waiting(member)
        outgoing = []
        for one in filter(None, (member, member.partner)):
            del self._members[one.id]
            outgoing += _to_ranks(one, Left(one.id, reason))
        return outgoing

    def _stop_waiting(self, member: _Member[C]) -> None:
        place = member.first.key, member.is_prefill
        if (waiting := self._waiting.get(place)) is not None:
            waiting.pop(member.id, None)
            if not waiting:
                del self._waiting[place]


def _to_ranks(member: _Member[C], message: BootstrapMessage) -> _Outgoing[C]:
    return [(connection, message) for connection in member.connections.values()]


def _forward_ready(decode: _Member[C]) -> _Outgoing[C]:
    if decode.partner is None or decode.cached_tokens is None:
        return []
    return _to_ranks(decode.partner, Ready(decode.partner.id, decode.cached_tokens))
