"""The interface of a transport, which is set up over an authenticated connection."""

import contextlib
import errno
import socket
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeVar

import msgspec

from kvferry.layout import Plan
from kvferry.layout.views import View
from kvferry.protocol.messages import Details
from kvferry.protocol.proof import Seal
from kvferry.transport import _native

_STOP, _WARM, _SEED, _PIECES, _CHECKSUM, _PARTIAL = range(6)
_SEED_STEP = 0x9E3779B1  # as in native/plan.h
_ALL_BITS = 2**32 - 1

# Staging buffers are scarce, so a peer that stops moving loses them long before a lease would end.
STALL_MS = 5000
PROBE_S = 5.0  # for the samples that a new connection moves first

T = TypeVar("T")
Ask = Callable[[Details], Details]
Answer = Callable[[Details], None]


class Flow:
    """One end of one read: its running checksum, and the flag by which another thread stops it."""

    def __init__(self, seed: int, stall_s: float) -> None:
        self.words = array("I", [0, 0, seed, 0, 0, 0])  # shared with the C code
        self.stall_ms = min(max(1, round(stall_s * 1000)), 2**31 - 1)

    def stop(self) -> None:
        self.words[_STOP] = 1

    def keep_warm(self) -> None:
        """The plans are over staging buffers, which are used again at once."""
        self.words[_WARM] = 1

    @property
    def stopped(self) -> bool:
        return bool(self.words[_STOP])

    @property
    def seal(self) -> Seal:
        return Seal(self.words[_PIECES], self.words[_CHECKSUM])

    @contextlib.contextmanager
    def holding_buffers(self) -> Iterator[None]:
        usual_ms, self.stall_ms = self.stall_ms, min(self.stall_ms, STALL_MS)
        try:
            yield
        finally:
            self.stall_ms = usual_ms

    def raise_if_stopped(self) -> None:
        if self.stopped:
            raise OSError(errno.ECANCELED, "the read was stopped")

    def next_seeds(self) -> tuple[int, int]:
        """The next piece's seed, and the step to each one after it, modulo 2**32."""
        return self.words[_SEED] + self.words[_PIECES] * _SEED_STEP & _ALL_BITS, _SEED_STEP

    def add_sums(self, sums: bytes) -> None:
        """Count pieces that were checksummed elsewhere. Each checksum is four bytes."""
        self.words[_CHECKSUM] = crc32c_from(self.words[_CHECKSUM], sums)
        self.words[_PIECES] += len(sums) // 4


def crc32c_from(state: int, data: bytes) -> int:
    """The raw register after `data`, without the inversions of a finished CRC."""
    return _native.crc32c(_native.kernels()[0], data, state ^ _ALL_BITS) ^ _ALL_BITS


def read_details(details: Details, kind: type[T]) -> T:
    """Parse the details from a peer's `ask` or `answer` into a struct."""
    try:
        return msgspec.convert(details, kind)
    except msgspec.ValidationError as error:
        raise OSError(f"the peer's details are unreadable: {error}") from None


class Unsettled(Exception):
    """A receive has failed with `cause`, and may go on writing until `quiet` is done."""

    def __init__(self, cause: Exception, quiet: Future[None]) -> None:
        super().__init__(cause)
        self.cause, self.quiet = cause, quiet


class Wire(Protocol):
    """One connection's data path, used by one thread.

    A call returns or raises only when nothing writes the plan's memory any more, unless it raises
    Unsettled. It raises soon after its flow is stopped and its socket shut down; the wire is then
    useless.

    A wire that is `in_place` gets each segment in one call, with the cache's own addresses on
    whatever device. Others get host memory, perhaps in several calls, of which the last has `seal`.
    """

    in_place: bool

    def send(self, head: bytes, plan: Plan, flow: Flow, seal: bool) -> None:
        """Put `head` on the connection, then send the pieces."""

    def receive(self, plan: Plan, flow: Flow, seal: bool) -> Seal:
        """Fill the pieces. With `seal`, return the sender's."""

    def close(self) -> None: ...


class OneWayWire:
    """The base of an in-place wire that only sends or only receives."""

    in_place = True

    def send(self, head: bytes, plan: Plan, flow: Flow, seal: bool) -> None:
        raise NotImplementedError

    def receive(self, plan: Plan, flow: Flow, seal: bool) -> Seal:
        raise NotImplementedError

    def close(self) -> None:
        pass


@dataclass(frozen=True, eq=False)
class Site:
    """The Sender or Receiver for which a transport is opened."""

    views: list[View]
    host: str  # this end's own address
    loopback_only: bool  # no secret has been set
    trusted_network: bool
    is_sender: bool
    accelerator: Any = None  # an Accelerator, unless the cache is in host memory

    @property
    def device(self) -> str:
        return self.views[0].device

    def enter(self) -> None:
        """Select the cache's device. A thread that a transport starts must call this first."""
        if self.accelerator is not None:
            self.accelerator.enter()

    def selected(self) -> contextlib.AbstractContextManager[Any]:
        """Select the cache's device for a while, on a thread that is the caller's."""
        context = contextlib.nullcontext if self.accelerator is None else self.accelerator.selected
        return context()

    def check_may_listen_everywhere(self, who: str) -> None:
        if self.loopback_only and not self.trusted_network:
            raise OSError(f"{who} listens beyond loopback, so it needs trusted_network or a secret")


class Transport(ABC):
    """One way to move bytes. It is opened once for each Sender and Receiver, for all threads.

    Opening, `dial` and `accept` raise OSError, with the remedy, if it cannot serve. Each of its
    methods, and of its wires', is called with the cache's device selected.
    """

    # Whether it listens on ports of its own, which the secret does not guard.
    opens_ports: ClassVar[bool] = True
    variants: ClassVar[tuple[str, ...]] = ()  # chosen as `name:variant`
    # Whether it registers the cache itself for RDMA, which an engine must allocate to suit.
    registers_cache: ClassVar[bool] = False

    def __init__(self, site: Site, variant: str = "") -> None:
        self.site = site

    @classmethod
    def device_bytes(cls, is_sender: bool) -> dict[str, int]:
        """The most device memory that it takes, by purpose. Transports share equal purposes."""
        return {}

    @classmethod
    @abstractmethod
    def preference(cls, site: Site) -> int | None:
        """`auto` tries the lowest first: `shm` has 50 and `tcp` 100. None keeps it out."""

    @abstractmethod
    def dial(self, sock: socket.socket, ask: Ask) -> Wire:
        """The receiver's part. `ask` takes details to the sender's `accept`, and returns its."""

    @abstractmethod
    def accept(self, sock: socket.socket, details: Details, answer: Answer) -> Wire:
        """The sender's part, which calls `answer` once unless it refuses."""

    def close(self) -> None:  # noqa: B027
        """Its wires are closed or interrupted. Afterwards every Unsettled must be quiet."""
