"""What a receiver must have seen before it may call a pull a success."""

import zlib

import msgspec

from kvferry.errors import Failure, TransferError
from kvferry.protocol.messages import Counts, Message, Read, Refusal, Segment


class Seal(msgspec.Struct, frozen=True):
    """The piece count and checksum of a read so far, as one end has computed them.

    A sender sends its seal only if it still holds the offer.
    """

    pieces: int
    checksum: int


def seed(read: Read) -> int:
    """The checksum's seed: bytes sent for another handoff, binding or place do not match."""
    stripe = f"{read.stripe}/{read.stripes}" if read.stripes > 1 else ""
    return zlib.crc32(f"{read.handoff}{read.start}{stripe}".encode() + read.binding + read.select)


class Proof:
    """Checks the answers to one Read: segment, seal, segment, seal, until `complete`."""

    def __init__(self, read: Read) -> None:
        self.complete = False
        self._read = read
        self._reached = read.start
        self._ahead: tuple[int, ...] = ()  # layers that have come as far as `_ahead_to`
        self._ahead_to = read.start
        self._last = False

    def on_answer(self, message: Message) -> tuple[Counts, Segment]:
        """Return from which of the sender's blocks the bytes that follow are, and their segment."""
        if isinstance(message, Refusal):
            raise message.error()
        if not isinstance(message, Segment) or not self._fits(message):
            raise TransferError(Failure.PROTOCOL, f"unexpected answer {message!r:.200}")
        before, self._last = self._reached, message.last
        if message.only:
            self._ahead, self._ahead_to = self._ahead + message.only, message.stop
        else:
            self._ahead, self._reached = (), message.stop
        return before, message

    def on_seal(self, own: Seal, senders: Seal) -> None:
        if own != senders:
            raise TransferError(
                Failure.CHECKSUM,
                f"{own.pieces} pieces arrived with checksum {own.checksum:08x}, "
                f"but the sender sent {senders.pieces} with {senders.checksum:08x}",
            )
        self.complete = self._last

    def _fits(self, segment: Segment) -> bool:
        wanted: Counts = self._read.stop
        if self._ahead and segment.stop != self._ahead_to:
            return False
        if segment.without != (() if segment.only else self._ahead):
            return False
        if segment.last:
            return segment.stop == wanted and not segment.only
        return len(segment.stop) == len(wanted) and all(
            low <= stop <= high
            for low, stop, high in zip(self._reached, segment.stop, wanted, strict=True)
        )
