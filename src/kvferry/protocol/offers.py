"""The sender's state: offers, their leases, and the reads that are under way.

Each offer is one claim on its (handoff, binding). Offers under one key hold equivalent bytes, so
reads go to the oldest ready one, and each release ends one that is not being read, if any is.
An offer that has ended is invisible at once, but is freed only when no read touches it any more.
An offer that was evicted stays as a claim with no blocks, so its reader is served by an equivalent
offer, or else told what happened.
An offer may have an owner, and then ends when that owner's last connection does.

The caller identifies offers and reads by any hashable key. Neither goes on the wire.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from enum import IntEnum, StrEnum, auto
from typing import Generic, TypeVar

import msgspec

from kvferry.errors import Failure, TransferError, UsageError
from kvferry.protocol.messages import Cancel, Counts, NoMoreOffers, Notice, Read, Release, Segment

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
    EVICTED = "evicted"  # its engine needed the blocks, and had no room for a copy


class OfferState(IntEnum):
    """An offer is READY once it has all its blocks."""

    FILLING = auto()
    READY = auto()
    ENDED = auto()


class OfferEvent(IntEnum):
    """FILL adds blocks, and COMPLETE adds the last."""

    FILL = auto()
    COMPLETE = auto()
    END = auto()


# A transition that is missing here is a usage error.
TRANSITIONS = {
    (OfferState.FILLING, OfferEvent.FILL): OfferState.FILLING,
    (OfferState.FILLING, OfferEvent.COMPLETE): OfferState.READY,
    (OfferState.FILLING, OfferEvent.END): OfferState.ENDED,
    (OfferState.READY, OfferEvent.END): OfferState.ENDED,
    (OfferState.ENDED, OfferEvent.FILL): OfferState.ENDED,
    (OfferState.ENDED, OfferEvent.COMPLETE): OfferState.ENDED,
    (OfferState.ENDED, OfferEvent.END): OfferState.ENDED,
}


class Serve(msgspec.Struct, Generic[R, O], frozen=True):
    """Send the segment and these blocks, seal them unless interrupted, then call `on_sent`."""

    read: R
    offer: O
    segment: Segment
    blocks: list[list[int]]
    before: Counts  # where they begin


class AnswerPeek(msgspec.Struct, Generic[R], frozen=True):
    """Tell a read that peeks that its handoff has an offer."""

    read: R


class Refuse(msgspec.Struct, Generic[R], frozen=True):
    """Answer this read with an error."""

    read: R
    error: TransferError


class InterruptServe(msgspec.Struct, Generic[R], frozen=True):
    """Stop serving this read as soon as possible."""

    read: R


class Free(msgspec.Struct, Generic[O], frozen=True):
    """Nothing reads the offer's blocks any more."""

    offer: O
    ending: Ending


OfferAction = Serve[R, O] | AnswerPeek[R] | Refuse[R] | InterruptServe[R] | Free[O]

_ABSENT = -1  # in place of a block that the offer skips
_MAX_DEPARTED = 4096


class _OfferEntry(msgspec.Struct, Generic[O, R], eq=False):
    key: O
    handoff: str
    binding: bytes
    blocks: list[list[int]]
    deadline_s: float
    hold_until_s: float
    state: OfferState = OfferState.FILLING
    settled: Counts = ()  # the blocks that all layers have; of later ones, only `ahead` do
    ahead: tuple[int, ...] = ()
    tokens: int | None = None
    ending: Ending | None = None
    is_evicted: bool = False
    owner: str | None = None
    reads: list["_ReadEntry[O, R]"] = msgspec.field(default_factory=list)


class _ReadEntry(msgspec.Struct, Generic[O, R], eq=False):
    key: R
    request: Read
    reached: Counts
    deadline_s: float
    offer: _OfferEntry[O, R] | None = None
    sending: Segment | None = None
    ahead: tuple[int, ...] = ()  # layers that have been sent as far as `ahead_to`
    ahead_to: Counts = ()


class _Claims(msgspec.Struct, Generic[O, R]):
    offers: list[_OfferEntry[O, R]] = msgspec.field(default_factory=list)
    released_by: set[str] = msgspec.field(default_factory=set)
    parts: dict[int, int] = msgspec.field(default_factory=dict)  # released, of claims that go on
    declined: bool = False


class OfferTable(Generic[O, R]):
    """The offers of one sender, and the reads of them.

    Call an event method, then carry out `take_actions()`. Call `on_tick` at `wake_at_s`.
    """

    def __init__(self, lease_s: float, max_hold_s: float, max_offers: int = 1 << 16) -> None:
        self.wake_at_s = math.inf
        self.closed = False
        self._lease_s, self._max_hold_s, self._max_offers = lease_s, max_hold_s, max_offers
        self._offers: dict[O, _OfferEntry[O, R]] = {}
        self._reads: dict[R, _ReadEntry[O, R]] = {}
        self._claims: dict[str, dict[bytes, _Claims[O, R]]] = {}  # of offers that have not ended
        self._actions: list[OfferAction[R, O]] = []
        self._owners: Counter[str] = Counter()  # their connections
        # The blocks that an owner leaves may go to its own queued requests, before the engine
        # hears that those were aborted. The oldest come first.
        self._departed: dict[str, None] = {}

    def __len__(self) -> int:
        return len(self._offers) + len(self._reads) + len(self._claims)

    @property
    def holds_blocks(self) -> bool:
        return bool(self._offers)

    def take_actions(self) -> list[OfferAction[R, O]]:
        actions, self._actions = self._actions, []
        return actions

    def open(
        self,
        key: O,
        handoff: str,
        binding: bytes,
        groups: int,
        now_s: float,
        owner: str | None = None,
    ) -> None:
        if self.closed:
            raise UsageError("this sender is closed")
        if len(self._offers) >= self._max_offers:
            raise TransferError(Failure.BUSY, f"{self._max_offers} offers are open already")
        until_s = self._wake_by(now_s + self._max_hold_s)
        no_blocks: list[list[int]] = [[] for _ in range(groups)]
        offer: _OfferEntry[O, R] = _OfferEntry(key, handoff, binding, no_blocks, until_s, until_s)
        offer.settled, offer.owner = (0,) * groups, owner
        self._offers[key] = offer
        self._claims.setdefault(handoff, {}).setdefault(binding, _Claims()).offers.append(offer)
        for read in self._early_reads(handoff):
            if read.request.peek:
                self._answer_peek(read)
            elif read.request.binding == binding:
                self._attach(read, offer)
        if owner in self._departed:
            self._end(offer, Ending.CANCELLED)

    def fill(
        self,
        key: O,
        blocks: Sequence[list[int]],
        tokens: int | None,
        last: bool,
        now_s: float,
        *,
        skip: Counts = (),
        by_layer: bool = False,
    ) -> None:
        """Add blocks that will not change any more. The lease starts with the last of them.

        `skip` blocks of each group come before them, and cannot be read. With `by_layer`, they
        are served for the layers that `add_layer` names, and for the rest after the next fill.
        """
        offer = self._offers.get(key)
        event = OfferEvent.COMPLETE if last else OfferEvent.FILL
        if offer is None or _transition(offer, event) is OfferState.ENDED:
            return
        before = tuple(map(len, offer.blocks))
        for held, absent, more in zip(offer.blocks, skip or [0] * len(before), blocks, strict=True):
            held += [_ABSENT] * absent + more
        offer.settled = before if by_layer and not last else tuple(map(len, offer.blocks))
        offer.ahead = ()
        if last:
            offer.tokens = tokens
            offer.hold_until_s = now_s + self._max_hold_s
            self._renew(offer, now_s)
        for read in list(offer.reads):
            self._serve(read, offer)

    def add_layer(self, key: O, layer: int) -> None:
        offer = self._offers.get(key)
        if offer is not None and offer.state is OfferState.FILLING and layer not in offer.ahead:
            offer.ahead += (layer,)
            for read in list(offer.reads):
                self._serve(read, offer)

    def unread_blocks(self, key: O) -> list[list[int]] | None:
        """The blocks of a complete offer that nobody reads now."""
        offer = self._offers.get(key)
        if offer is None or offer.state is not OfferState.READY or offer.reads or offer.is_evicted:
            return None
        return [[block for block in ids if block != _ABSENT] for ids in offer.blocks]

    def move(self, key: O, successor: O) -> bool:
        """If it is still unread, the offer goes on as `successor`, whose blocks count from 0."""
        if self.unread_blocks(key) is None:
            return False
        offer = self._offers[successor] = self._offers.pop(key)
        offer.key = successor
        for ids in offer.blocks:
            places = [at for at, block in enumerate(ids) if block != _ABSENT]
            for block, at in enumerate(places):
                ids[at] = block
        self._actions.append(Free(key, Ending.SPILLED))
        return True

    def evict(self, key: O, successor: O) -> bool:
        """If it is still unread, the offer loses its blocks. Its claim goes on as `successor`."""
        if self.unread_blocks(key) is None:
            return False
        offer = self._offers[successor] = self._offers.pop(key)
        offer.key, offer.blocks, offer.is_evicted = successor, [], True
        self._actions.append(Free(key, Ending.EVICTED))
        return True

    def restart_leases(self, handoff: str, now_s: float) -> None:
        """The handoff's ticket has not left yet, so the time so far does not count."""
        for claims in self._claims.get(handoff, {}).values():
            for offer in claims.offers:
                if offer.state is OfferState.READY:
                    offer.hold_until_s = now_s + self._max_hold_s
                    self._renew(offer, now_s)

    def withdraw(self, key: O) -> None:
        if (offer := self._offers.get(key)) is not None:
            self._end(offer, Ending.WITHDRAWN)

    def close(self) -> None:
        self.closed = True
        for key in list(self._offers):
            self.withdraw(key)
        for read in list(self._reads.values()):
            self._stop(read, Failure.NO_OFFER, "the sender is closing")

    def on_read(self, key: R, request: Read, now_s: float) -> None:
        deadline_s = self._wake_by(now_s + min(request.wait_ms / 1000, self._max_hold_s))
        read: _ReadEntry[O, R] = _ReadEntry(key, request, request.start, deadline_s)
        self._reads[key] = read
        if request.peek and request.handoff in self._claims:
            self._answer_peek(read)
        elif claims := self._find(request.handoff, request.binding):
            kept = [offer for offer in claims.offers if not offer.is_evicted]
            ready = [offer for offer in kept if offer.state is OfferState.READY]
            if kept:
                self._attach(read, (ready or kept)[0])
            else:
                detail = "the offer was evicted: its engine was stalled, with no room to spill it"
                self._stop(read, Failure.NO_OFFER, detail)
        elif request.early and not self.closed:
            return
        elif request.handoff in self._claims:
            detail = "the ticket's offer has other inputs: prompt, model, weights, adapter or salt"
            self._stop(read, Failure.BINDING, detail)
        else:
            detail = "the ticket's offer is gone: it was pulled, cancelled, withdrawn or expired"
            self._stop(read, Failure.NO_OFFER, detail)

    def on_sent(self, key: R, sealed: bool, now_s: float) -> None:
        """The transport has stopped reading the blocks of a `Serve`."""
        read = self._reads[key]
        offer, segment, read.sending = read.offer, read.sending, None
        assert offer is not None and segment is not None
        if not sealed or segment.last:
            self._forget(read)
        elif offer.state is OfferState.ENDED:
            self._stop_reads(offer, [read])
        else:
            if segment.only:
                read.ahead, read.ahead_to = read.ahead + segment.only, segment.stop
            else:
                read.ahead, read.reached = (), segment.stop
            self._wake_by(read.deadline_s)
            self._serve(read, offer)
        if sealed:
            self._renew(offer, now_s)

    def on_hang_up(self, key: R) -> None:
        """The reader of a read that waits has gone."""
        if (read := self._reads.get(key)) is not None:
            self._stop(read, Failure.CANCELLED, "the reader has hung up")

    def on_notice(self, notice: Notice, now_s: float) -> None:
        if isinstance(notice, Cancel):
            self._cancel(notice.handoff)
        elif isinstance(notice, NoMoreOffers):
            for read in self._early_reads(notice.handoff):
                self._stop(read, Failure.NO_OFFER, "the handoff has ended with no offer for this")
        elif (claims := self._find(notice.handoff, notice.binding)) is None:
            return
        elif isinstance(notice, Release):
            self._release(claims, notice)
        else:
            for offer in claims.offers:
                self._renew(offer, now_s)

    def on_owner_connected(self, owner: str) -> None:
        self._owners[owner] += 1
        self._departed.pop(owner, None)

    def on_owner_disconnected(self, owner: str) -> None:
        self._owners[owner] -= 1
        if self._owners[owner]:
            return
        del self._owners[owner]
        self._departed[owner] = None
        if len(self._departed) > _MAX_DEPARTED:
            del self._departed[next(iter(self._departed))]
        for offer in [one for one in self._offers.values() if one.owner == owner]:
            self._end(offer, Ending.CANCELLED)

    def on_tick(self, now_s: float) -> None:
        self.wake_at_s = math.inf
        for offer in list(self._offers.values()):
            # A read that stalls is ended by its transport, so one under way outlasts the lease.
            in_use = any(read.sending for read in offer.reads)
            if now_s >= (offer.hold_until_s if in_use else offer.deadline_s):
                self._end(offer, Ending.EXPIRED)
            else:
                self._wake_by(offer.deadline_s if now_s < offer.deadline_s else offer.hold_until_s)
        for read in list(self._reads.values()):
            if now_s < read.deadline_s:
                self._wake_by(read.deadline_s)
            elif not read.sending:
                self._stop(read, Failure.TIMEOUT, "the offer was not complete in time")

    def _find(self, handoff: str, binding: bytes) -> _Claims[O, R] | None:
        return self._claims.get(handoff, {}).get(binding)

    def _early_reads(self, handoff: str) -> list[_ReadEntry[O, R]]:
        return [r for r in self._reads.values() if r.offer is None and r.request.handoff == handoff]

    def _wake_by(self, deadline_s: float) -> float:
        self.wake_at_s = min(self.wake_at_s, deadline_s)
        return deadline_s

    def _renew(self, offer: _OfferEntry[O, R], now_s: float) -> None:
        if offer.state is OfferState.READY:
            offer.deadline_s = self._wake_by(min(now_s + self._lease_s, offer.hold_until_s))

    def _attach(self, read: _ReadEntry[O, R], offer: _OfferEntry[O, R]) -> None:
        read.offer = offer
        offer.reads.append(read)
        self._serve(read, offer)

    def _serve(self, read: _ReadEntry[O, R], offer: _OfferEntry[O, R]) -> None:
        if read.sending:
            return
        if problem := _length_mismatch(read.request, offer):
            self._stop(read, Failure.LENGTH, problem)
            return
        if (segment := _next_segment(read, offer)) is None:
            return
        bounds = zip(offer.blocks, read.reached, segment.stop, strict=True)
        fresh = [ids[first:stop] for ids, first, stop in bounds]
        if any(_ABSENT in ids for ids in fresh):
            self._stop(read, Failure.LENGTH, "the pull is for blocks that the offer skips")
            return
        read.sending = segment
        self._actions.append(Serve(read.key, offer.key, segment, fresh, read.reached))

    def _answer_peek(self, read: _ReadEntry[O, R]) -> None:
        self._actions.append(AnswerPeek(read.key))
        self._forget(read)

    def _release(self, claims: _Claims[O, R], release: Release) -> None:
        if release.reader in claims.released_by:
            return
        claims.released_by.add(release.reader)
        claims.parts[release.part] = claims.parts.get(release.part, 0) + 1
        claims.declined |= not release.pulled
        if not all(map(claims.parts.get, range(release.parts))):
            return
        for part in range(release.parts):
            claims.parts[part] -= 1
        declined, claims.declined = claims.declined, False
        # The last offer that has blocks also serves the readers of those that were evicted.
        kept = [offer for offer in claims.offers if not offer.is_evicted]
        spare = kept if len(kept) > 1 else [one for one in claims.offers if one.is_evicted] or kept
        offer = next((one for one in reversed(spare) if not one.reads), spare[-1])
        # A release can overtake `on_sent`, and an interrupt would cost a healthy connection.
        self._mark_ended(offer, Ending.DECLINED if declined else Ending.PULLED)
        self._stop_reads(offer, [read for read in offer.reads if not read.sending])

    def _cancel(self, handoff: str) -> None:
        for claims in list(self._claims.get(handoff, {}).values()):
            for offer in list(claims.offers):
                self._end(offer, Ending.CANCELLED)
        for read in self._early_reads(handoff):
            self._stop(read, Failure.NO_OFFER, "the handoff was cancelled")

    def _end(self, offer: _OfferEntry[O, R], ending: Ending) -> None:
        offer.deadline_s = offer.hold_until_s = math.inf
        if offer.state is not OfferState.ENDED:
            self._mark_ended(offer, ending)
        self._stop_reads(offer, list(offer.reads))

    def _mark_ended(self, offer: _OfferEntry[O, R], ending: Ending) -> None:
        _transition(offer, OfferEvent.END)
        offer.ending = ending
        bindings = self._claims[offer.handoff]
        bindings[offer.binding].offers.remove(offer)
        if not bindings[offer.binding].offers:
            del bindings[offer.binding]
        if not bindings:
            del self._claims[offer.handoff]
        if not offer.reads:
            self._free(offer)

    def _stop_reads(self, offer: _OfferEntry[O, R], reads: list[_ReadEntry[O, R]]) -> None:
        for read in reads:
            self._stop(read, Failure.NO_OFFER, f"the offer was {offer.ending} during the read")

    def _stop(self, read: _ReadEntry[O, R], code: Failure, detail: str) -> None:
        if read.sending:
            self._actions.append(InterruptServe(read.key))
        else:
            self._actions.append(Refuse(read.key, TransferError(code, detail)))
            self._forget(read)

    def _forget(self, read: _ReadEntry[O, R]) -> None:
        del self._reads[read.key]
        if (offer := read.offer) is None:
            return
        offer.reads.remove(read)
        self._wake_by(offer.deadline_s)
        if offer.state is OfferState.ENDED and not offer.reads:
            self._free(offer)

    def _free(self, offer: _OfferEntry[O, R]) -> None:
        assert offer.ending is not None
        del self._offers[offer.key]
        self._actions.append(Free(offer.key, offer.ending))


def _transition(offer: _OfferEntry[O, R], event: OfferEvent) -> OfferState:
    if (offer.state, event) not in TRANSITIONS:
        raise UsageError("this offer is complete already")
    offer.state = TRANSITIONS[offer.state, event]
    return offer.state


def _next_segment(read: _ReadEntry[O, R], offer: _OfferEntry[O, R]) -> Segment | None:
    settled = tuple(map(max, read.reached, offer.settled))
    named = tuple(map(max, read.reached, map(len, offer.blocks)))
    last = offer.state is OfferState.READY
    if read.ahead and all(map(int.__ge__, settled, read.ahead_to)):
        return Segment(read.ahead_to, last and settled == read.ahead_to, without=read.ahead)
    if last or settled != read.reached:
        return Segment(settled, last)
    fresh = tuple(layer for layer in offer.ahead if layer not in read.ahead)
    return Segment(named, False, only=fresh) if fresh and named != read.reached else None


def _length_mismatch(request: Read, offer: _OfferEntry[O, R]) -> str | None:
    held = tuple(map(len, offer.blocks))
    if not len(held) == len(request.start) == len(request.stop):
        return f"the offer has {len(held)} cache groups, but the pull has {len(request.stop)}"
    ready = offer.state is OfferState.READY
    for start, stop, count in zip(request.start, request.stop, held, strict=True):
        if start > stop or count > stop or (ready and count < stop):
            return f"the offer has {count} blocks, but the pull is for blocks {start} to {stop}"
    if ready and None not in (request.tokens, offer.tokens) and request.tokens != offer.tokens:
        return f"the offer covers {offer.tokens} tokens, but the pull is for {request.tokens}"
    return None
