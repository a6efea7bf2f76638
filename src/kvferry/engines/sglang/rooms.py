"""Who waits for whom in a prefill engine's lobby. No I/O.

A *party* is one request on all ranks of one engine, under an id that is never used again. A prefill
and a decode party meet if their keys are equal, which digest the room and the request's inputs.
Then decode says when it has pages, and prefill when it starts to compute. With that the lobby
forgets both, and the handoff goes on between sender and receiver.

Only `Enter` names a room, so any other note that comes late from a room's last use finds no party.
A late `Enter` can meet the next use. But its `Left` then says that it gave up before it had heard
of a meeting, and its partner waits again.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Annotated, Generic, TypeVar

import msgspec

from kvferry.errors import Failure, TransferError
from kvferry.protocol.ids import Id
from kvferry.protocol.messages import Binding, Count, Refusal

MAX_PARTIES = 1 << 16

L = TypeVar("L", bound=Hashable)


class _Note(msgspec.Struct, frozen=True, tag_field="type", tag=str.lower):
    pass


class Greeting(_Note, frozen=True):
    """The lobby's first word."""

    http_port: Count


class Enter(_Note, frozen=True):
    party: Id
    key: Binding
    rank: Count
    ranks: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    ticket: str = ""  # A prefill party has one.


class Met(_Note, frozen=True):
    party: Id
    ticket: str | None  # None takes the meeting back.


class Ready(_Note, frozen=True):
    """Decode has pages for all but the tokens that it has cached."""

    party: Id
    cached_tokens: Count


class Started(_Note, frozen=True):
    """Prefill computes. A pull that began before would keep a connection from one that can move."""

    party: Id


class Left(_Note, frozen=True):
    party: Id
    why: Refusal
    has_met: bool = True  # as far as the rank that leaves has heard


Note = Greeting | Enter | Met | Ready | Started | Left


@dataclass(eq=False)
class _Party(Generic[L]):
    first: Enter
    lines: dict[int, L] = field(default_factory=dict)  # by rank
    partner: "_Party[L] | None" = None
    cached_tokens: int | None = None  # once it is ready

    @property
    def id(self) -> str:
        return self.first.party

    @property
    def is_prefill(self) -> bool:
        return bool(self.first.ticket)


class Rooms(Generic[L]):
    """Each event returns the notes to send, with their lines."""

    def __init__(self, max_parties: int = MAX_PARTIES) -> None:
        self._max_parties = max_parties
        self._parties: dict[str, _Party[L]] = {}
        self._waiting: dict[tuple[bytes, bool], dict[str, _Party[L]]] = {}  # the oldest first

    def __len__(self) -> int:
        return len(self._parties) + len(self._waiting)

    def on_note(self, line: L, note: Note) -> list[tuple[L, Note]]:
        if isinstance(note, Enter):
            return self._enter(line, note)
        if isinstance(note, Greeting | Met):
            raise TransferError(Failure.PROTOCOL, f"only a lobby sends {type(note).__name__}")
        if (party := self._parties.get(note.party)) is None:
            return []
        if isinstance(note, Left):
            return self._leave(party, note)
        if isinstance(note, Ready):
            if party.is_prefill or party.cached_tokens is not None:
                return []
            party.cached_tokens = note.cached_tokens
            return _tell_ready(party)
        if (partner := party.partner) is None or not party.is_prefill:
            return []
        del self._parties[party.id], self._parties[partner.id]
        return _tell(partner, Started(partner.id))

    def on_hang_up(self, line: L) -> list[tuple[L, Note]]:
        why = Refusal(Failure.INTERRUPTED.value, "a rank of one of the two engines is gone")
        return [
            told
            for party in list(self._parties.values())
            if line in party.lines.values() and party.id in self._parties
            for told in self._end(party, why)
        ]

    def _enter(self, line: L, note: Enter) -> list[tuple[L, Note]]:
        if note.party not in self._parties and len(self._parties) >= self._max_parties:
            why = Refusal(Failure.BUSY.value, f"{self._max_parties} requests wait in the lobby")
            return [(line, Left(note.party, why))]
        party = self._parties.setdefault(note.party, _Party(note))
        if note.rank in party.lines or note.rank >= party.first.ranks:
            return []
        party.lines[note.rank] = line
        if note.key != party.first.key:
            return self._end(party, Refusal(Failure.BINDING.value, "the ranks' requests differ"))
        return self._match(party) if len(party.lines) == party.first.ranks else []

    def _match(self, party: _Party[L]) -> list[tuple[L, Note]]:
        key = party.first.key
        if (others := self._waiting.get((key, not party.is_prefill))) is None:
            self._waiting.setdefault((key, party.is_prefill), {})[party.id] = party
            return []
        partner = next(iter(others.values()))
        self._stop_waiting(partner)
        party.partner, partner.partner = partner, party
        prefill, decode = (party, partner) if party.is_prefill else (partner, party)
        ticket = prefill.first.ticket
        met = _tell(prefill, Met(prefill.id, ticket)) + _tell(decode, Met(decode.id, ticket))
        return met + _tell_ready(decode)

    def _leave(self, party: _Party[L], note: Left) -> list[tuple[L, Note]]:
        partner = party.partner
        # Once prefill has heard how much a decode party has cached, it serves no other.
        if partner is None or note.has_met or party.cached_tokens is not None:
            return self._end(party, note.why)
        party.partner = partner.partner = None
        told = self._end(party, note.why) + _tell(partner, Met(partner.id, None))
        return told + self._match(partner)

    def _end(self, party: _Party[L], why: Refusal) -> list[tuple[L, Note]]:
        self._stop_waiting(party)
        told = []
        for one in filter(None, (party, party.partner)):
            del self._parties[one.id]
            told += _tell(one, Left(one.id, why))
        return told

    def _stop_waiting(self, party: _Party[L]) -> None:
        place = party.first.key, party.is_prefill
        if (waiting := self._waiting.get(place)) is not None:
            waiting.pop(party.id, None)
            if not waiting:
                del self._waiting[place]


def _tell(party: _Party[L], note: Note) -> list[tuple[L, Note]]:
    return [(line, note) for line in party.lines.values()]


def _tell_ready(decode: _Party[L]) -> list[tuple[L, Note]]:
    if decode.partner is None or decode.cached_tokens is None:
        return []
    return _tell(decode.partner, Ready(decode.partner.id, decode.cached_tokens))
