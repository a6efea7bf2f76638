"""An offer's states, and what the table of offers asks its owner to do."""

from collections.abc import Hashable
from enum import IntEnum, StrEnum, auto
from typing import Generic, TypeVar

import msgspec

from kvferry.errors import TransferError
from kvferry.protocol.messages import Counts, Segment

O = TypeVar("O", bound=Hashable)  # noqa: E741
R = TypeVar("R", bound=Hashable)


class Ending(StrEnum):
    """Why an offer's blocks were freed."""

    PULLED = "pulled"
    DECLINED = "declined"  # its reader failed, or did not need it
    EXPIRED = "expired"
    CANCELLED = "cancelled"
    WITHDRAWN = "withdrawn"
    SPILLED = "spilled"  # it goes on from a copy


class State(IntEnum):
    FILLING = auto()
    READY = auto()
    ENDED = auto()


class Event(IntEnum):
    FILL = auto()
    COMPLETE = auto()
    END = auto()


# What is missing here is the owner's mistake.
TRANSITIONS = {
    (State.FILLING, Event.FILL): State.FILLING,
    (State.FILLING, Event.COMPLETE): State.READY,
    (State.FILLING, Event.END): State.ENDED,
    (State.READY, Event.END): State.ENDED,
    (State.ENDED, Event.FILL): State.ENDED,
    (State.ENDED, Event.COMPLETE): State.ENDED,
    (State.ENDED, Event.END): State.ENDED,
}


class Serve(msgspec.Struct, Generic[R, O], frozen=True):
    """Send the segment and these blocks, seal them unless interrupted, then call `on_sent`."""

    read: R
    offer: O
    segment: Segment
    blocks: list[list[int]]
    before: Counts  # where they begin


class Found(msgspec.Struct, Generic[R], frozen=True):
    """Tell a read that peeks that its handoff has an offer."""

    read: R


class Refuse(msgspec.Struct, Generic[R], frozen=True):
    read: R
    error: TransferError


class Interrupt(msgspec.Struct, Generic[R], frozen=True):
    """Stop serving this read as soon as possible."""

    read: R


class Free(msgspec.Struct, Generic[O], frozen=True):
    """Nothing reads the offer's blocks any more."""

    offer: O
    ending: Ending


Action = Serve[R, O] | Found[R] | Refuse[R] | Interrupt[R] | Free[O]
