"""One request's handoff on one rank, out of a prefill engine or into a decode engine.

Neither keeps a state. `poll` reads the futures of its visit to the lobby and of its offer or pull,
and the first error, which stands. It tells of an end only when the pages are quiet.

The scheduler's thread makes all calls, but for `fail`, which any thread may.
"""

import abc
import hashlib
import threading
import time
from dataclasses import dataclass
from enum import IntEnum

from kvferry.engines.sglang.rooms import Enter
from kvferry.engines.sglang.sides import Side
from kvferry.engines.sglang.visits import Address, Visit
from kvferry.errors import Failure, KVFerryError, TransferError


class Poll(IntEnum):
    """SGLang's `KVPoll`. Its ranks agree on the least."""

    FAILED = 0
    BOOTSTRAPPING = 1
    WAITING_FOR_INPUT = 2
    TRANSFERRING = 3
    SUCCESS = 4


@dataclass(frozen=True)
class Request:
    lobby: Address
    room: int
    inputs: bytes | TransferError  # a digest of all that it puts into the bytes, or why none
    tokens: int
    adapter_id: str | None = None
    is_recomputed: bool = False  # Decode itself asks for its prefill, which may have to queue.


class Handoff(abc.ABC):
    engine: str

    def __init__(self, side: Side, request: Request) -> None:
        self.visit: Visit | None = None
        self._side, self._request, self._id = side, request, side.next_id()
        self._began_s = time.monotonic()
        self._lock = threading.Lock()
        self._error: TransferError | None = None
        side.handoffs.add(self)
        try:
            self._enter()
        except KVFerryError as error:
            self.fail(error)

    @property
    def error(self) -> TransferError | None:
        return self._error or self._transfer_error()

    @abc.abstractmethod
    def poll(self) -> Poll: ...

    def fail(self, error: KVFerryError) -> None:
        """It outweighs a success that SGLang has not acted on, or an abort would be lost."""
        if not isinstance(error, TransferError):
            error = TransferError(Failure.OTHER, str(error))
        with self._lock:
            self._error = first = self.error or error
        if self.visit is not None:
            self.visit.leave(first)
        self._stop()

    def close(self) -> None:
        """Returns when SGLang may free the pages. No peer can hold that up."""
        if self not in self._side.handoffs:
            return
        if self.poll() is not Poll.SUCCESS:
            self.fail(TransferError(Failure.CANCELLED, f"{self.engine} has dropped the request"))
        self._side.handoffs.remove(self)
        self._finish()

    def _enter(self) -> None:
        side, request = self._side, self._request
        if isinstance(request.inputs, TransferError):
            raise request.inputs
        ticket = self._open(side.weights.bind(request.inputs, request.adapter_id))
        # Weights are left to the binding, so that engines that differ in them learn it at once.
        key = hashlib.sha256(b"%d %b" % (request.room, request.inputs)).digest()
        note = Enter(self._id, key, side.place.rank, side.place.ranks, ticket)
        self.visit = side.lobbies.enter(request.lobby, note, self.fail)

    def _check_time(self) -> None:
        """For what comes before the transfer, which has limits of its own."""
        settings, room = self._side.settings, self._request.room
        is_alone = self.visit is not None and self.visit.ticket is None
        is_due = is_alone and not self._request.is_recomputed
        limit_s = settings.meet_timeout_s if is_due else settings.max_hold_s
        if time.monotonic() - self._began_s < limit_s:
            return
        detail = "the prefill did not start"
        if is_alone:
            detail = f"no request with the same prompt and sampling parameters came to room {room}"
        self.fail(TransferError(Failure.TIMEOUT, f"{detail} in {limit_s:g} s"))

    @abc.abstractmethod
    def _open(self, binding: bytes) -> str:
        """Returns the ticket, if it is ours to make."""

    @abc.abstractmethod
    def _transfer_error(self) -> TransferError | None: ...

    @abc.abstractmethod
    def _stop(self) -> None: ...

    @abc.abstractmethod
    def _finish(self) -> None:
        """Wait until the pages are quiet, and count the handoff."""
