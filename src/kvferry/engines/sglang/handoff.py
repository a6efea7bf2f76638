"""One request's handoff on one rank, out of a prefill engine or into a decode engine.

Neither stores a state. `poll` reads the futures of its room entry and of its offer or pull, and
the first error, which is final. It reports an end only when no transfer uses the pages any more,
or when a pull cannot be stopped. SGLang then defers the release of that request's pages.

The scheduler's thread makes all calls, but for `fail`, which any thread may.
"""

import abc
import hashlib
import http.client
import json
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

from kvferry.engines.sglang.bootstrap.client import Address, RoomEntry
from kvferry.engines.sglang.bootstrap.rooms import Enter
from kvferry.engines.sglang.plugin import PluginState
from kvferry.errors import Failure, KVFerryError, TransferError
from kvferry.protocol.offers import Ending
from kvferry.transfer import Offer, Pull

_ENDINGS = {
    Ending.DECLINED: (Failure.CANCELLED, "the decode engine's pull failed or was given up"),
    Ending.CANCELLED: (Failure.CANCELLED, "the decode engine's pull failed or was given up"),
    Ending.EXPIRED: (Failure.TIMEOUT, "the offer expired before the decode engine had pulled it"),
    Ending.WITHDRAWN: (Failure.CANCELLED, "the offer was withdrawn"),
}

# Any other failed pull has stopped by then, so a release that is still deferred is a quarantine.
_QUARANTINE_AFTER_S = 0.5

_recompute_threads = ThreadPoolExecutor(16, "kvferry-recompute")


class Poll(IntEnum):
    """SGLang's `KVPoll`. Its ranks agree on the lowest value."""

    FAILED = 0
    BOOTSTRAPPING = 1
    WAITING_FOR_INPUT = 2
    TRANSFERRING = 3
    SUCCESS = 4


@dataclass(frozen=True)
class HandoffRequest:
    """What a handoff needs to know of one SGLang request."""

    bootstrap_address: Address
    room: int
    inputs: bytes | TransferError  # a digest of all that shapes its KV cache, or why there is none
    tokens: int
    adapter_id: str | None = None
    is_recomputed: bool = False  # Decode itself asks for its prefill, which may have to queue.


class Handoff(abc.ABC):
    """One request's handoff on one rank: what the prefill and the decode engine have in common."""

    engine: str

    def __init__(self, plugin: PluginState, request: HandoffRequest) -> None:
        self.entry: RoomEntry | None = None
        self._plugin, self._request, self.id = plugin, request, plugin.next_id()
        self._began_s = time.monotonic()
        self._lock = threading.Lock()
        self._error: TransferError | None = None
        plugin.handoffs.add(self)
        try:
            self._enter()
        except KVFerryError as error:
            self.fail(error)

    @property
    def error(self) -> TransferError | None:
        return self._error or self._transfer_error()

    @property
    def is_closed(self) -> bool:
        return self not in self._plugin.handoffs

    @abc.abstractmethod
    def poll(self) -> Poll: ...

    def fail(self, error: Exception) -> None:
        """A failure overrides a success that SGLang has not acted on, or an abort would be lost."""
        if not isinstance(error, TransferError):
            error = TransferError(Failure.OTHER, str(error))
        with self._lock:
            self._error = first = self.error or error
        if self.entry is not None:
            self.entry.leave(first)
        self._stop()

    def fail_with_other_ranks(self) -> bool:
        """SGLang has found a failure on some rank. Returns whether this one had none of its own."""
        self.fail(others := TransferError(Failure.OTHER, "another rank's transfer failed"))
        return self.error is others

    def close(self) -> None:
        """Returns when SGLang may free the pages. Only a pull that is not quiet can take long."""
        if self.is_closed:
            return
        if self.poll() is not Poll.SUCCESS:
            self.fail(TransferError(Failure.CANCELLED, f"{self.engine} has dropped the request"))
        self._plugin.handoffs.remove(self)
        self._finish()

    def _enter(self) -> None:
        plugin, request = self._plugin, self._request
        if isinstance(request.inputs, TransferError):
            raise request.inputs
        ticket = self._open(partial(plugin.weights.bind, request.inputs, request.adapter_id))
        # Weights are left to the binding, so that engines that differ in them learn it at once.
        key = hashlib.sha256(b"%d %b" % (request.room, request.inputs)).digest()
        rank, lacks_draft = plugin.rank, not plugin.pages.has_draft
        message = Enter(self.id, key, rank.place.number, rank.count, ticket, lacks_draft)
        self.entry = plugin.bootstrap.enter(request.bootstrap_address, message, self.fail)

    def _check_time(self) -> None:
        """Time out what comes before the transfer, which has limits of its own."""
        settings, room = self._plugin.settings, self._request.room
        is_unmatched = self.entry is not None and self.entry.ticket is None
        is_due = is_unmatched and not self._request.is_recomputed
        limit_s = settings.meet_timeout_s if is_due else settings.max_hold_s
        detail = "the prefill did not start"
        if is_unmatched:
            detail = f"no request with the same prompt and sampling parameters came to room {room}"
        self._time_out(self._began_s, limit_s, detail)

    def _time_out(self, since_s: float, limit_s: float | None, detail: str) -> None:
        if limit_s is not None and self._error is None and time.monotonic() - since_s >= limit_s:
            self.fail(TransferError(Failure.TIMEOUT, f"{detail} in {limit_s:g} s"))

    @abc.abstractmethod
    def _open(self, bind: Callable[..., bytes]) -> str:
        """Returns the ticket, if it is ours to make."""

    @abc.abstractmethod
    def _transfer_error(self) -> TransferError | None: ...

    @abc.abstractmethod
    def _stop(self) -> None: ...

    @abc.abstractmethod
    def _finish(self) -> None:
        """Wait until no transfer uses the pages, and count the handoff."""


class PrefillHandoff(Handoff):
    """A handoff out of a prefill engine: an offer that is filled chunk by chunk."""

    engine = "the prefill engine"
    _offer: Offer | None = None
    _filled = 0  # KV pages, those that decode has cached included
    _held = 0
    _row = -1
    size_bytes = 0

    @property
    def cached_tokens(self) -> int:
        assert self.entry is not None
        return self._plugin.pages.in_whole_pages(self.entry.cached_tokens.result(0))

    def poll(self) -> Poll:
        if not self._is_ready():
            self._check_time()
            limit_s = self._plugin.settings.bootstrap_timeout_s
            self._time_out(self._began_s, limit_s, "the decode engine allocated no pages")
        if self._offer is None or self._offer.released.done():
            return Poll.FAILED if self.error else Poll.SUCCESS
        if self._filled:
            return Poll.TRANSFERRING
        return Poll.WAITING_FOR_INPUT if self._is_ready() else Poll.BOOTSTRAPPING

    def use_row(self, row: int) -> None:
        self._row = row

    def on_scheduled(self) -> None:
        if self.entry is not None and self._is_ready():
            self.entry.send_started()

    def send(
        self, pages: Any, states: Sequence[Any] | None, indices_event: Any, written_event: Any
    ) -> None:
        """Until `indices_event`, only the lengths of `pages` and `states` are valid."""
        if (offer := self._offer) is None or offer.released.done():
            return
        self.on_scheduled()
        cache, tokens = self._plugin.pages, self._request.tokens
        skip = max(cache.count(self.cached_tokens) - self._filled, 0)
        self._filled += skip + len(pages)
        self._held += len(pages)
        self._plugin.metrics.add_held(len(pages))
        is_last, after = self._filled >= cache.count(tokens), written_event or indices_event

        def fill() -> None:
            try:
                if indices_event is not None:
                    indices_event.synchronize()
                if offer.released.done():
                    return  # Its row may be another request's by now.
                if is_last:
                    cache.aux.pack(self._row)
                    blocks, skips = cache.last_chunk(pages, skip, self._row, states, tokens)
                else:
                    blocks, skips = cache.chunk(pages, skip)
                self.size_bytes += cache.size_bytes(blocks)
                total = tokens if is_last else None
                offer.fill(blocks, last=is_last, tokens=total, skip=skips, after=after)
            except Exception as error:
                self.fail(error)

        self._plugin.send_queue.submit(indices_event, fill)

    def _is_ready(self) -> bool:
        return self.entry is not None and self.entry.cached_tokens.done()

    def _open(self, bind: Callable[..., bytes]) -> str:
        self._offer = self._plugin.sender.open(binding=bind(), handoff=self.id)
        self._offer.released.add_done_callback(self._plugin.wake)
        return self._plugin.ticket(self.id)

    def _transfer_error(self) -> TransferError | None:
        if self._offer is None or not self._offer.released.done():
            return None
        cause = _ENDINGS.get(self._offer.released.result())
        return None if cause is None else TransferError(*cause)

    def _stop(self) -> None:
        if self._offer is not None:
            self._offer.withdraw()

    def _finish(self) -> None:
        ending = Ending.WITHDRAWN if self._offer is None else self._offer.released.result()
        self._plugin.metrics.add_held(-self._held)
        self._plugin.metrics.add_offer(ending.value)


class DecodeHandoff(Handoff):
    """A handoff into a decode engine: a pull that begins when its prefill does."""

    engine = "the decode engine"
    _pull: Pull | None = None
    _row: int | None = None  # until the auxiliary data is in SGLang's hands
    _pages = _cached = 0
    _is_concluded = False
    _allocated_s = _deferred_s = math.inf

    @property
    def is_quiet(self) -> bool:
        """Whether nothing writes the pages. After a failure, that stays so."""
        return self._pull is None or self._pull.done()

    def poll(self) -> Poll:
        if self._pull is None:
            self._check_time()
        if self._pull is None or not self._pull.done():
            limit_s = self._plugin.settings.waiting_timeout_s
            self._time_out(self._allocated_s, limit_s, "the KV cache did not arrive")
        error, pull = self._error, self._pull  # In this order: no pull begins after an error.
        if pull is not None and not pull.done():
            return Poll.FAILED if pull.quarantined.done() else Poll.TRANSFERRING
        if error is not None or (pull is not None and pull.exception() is not None):
            return Poll.FAILED
        if pull is None:
            is_matched = self.entry is not None and self.entry.ticket is not None
            return Poll.WAITING_FOR_INPUT if is_matched else Poll.BOOTSTRAPPING
        if self._row is not None:
            assert self.entry is not None
            self._plugin.pages.unpack_aux(self._row, self.entry.lacks_draft)
            self._row = None
        return Poll.SUCCESS

    def receive(
        self, pages: Any, row: int, states: Sequence[Any] | None, cached_tokens: int
    ) -> None:
        if self.entry is None or self._pull is not None or self._error is not None:
            return
        cache, self._row, self._cached = self._plugin.pages, row, cached_tokens
        self._pages, self._allocated_s = len(pages), time.monotonic()
        target = cache.last_chunk(
            pages, cache.count(cached_tokens), row, states, self._request.tokens
        )
        self.entry.send_ready(cached_tokens)
        self.entry.started.add_done_callback(lambda _: self._begin(*target))

    def on_release_deferred(self) -> None:
        """SGLang keeps the pages for another step, for this rank's pull or for another's."""
        self._deferred_s = min(self._deferred_s, now_s := time.monotonic())
        is_stuck = self._pull is not None and self._pull.quarantined.done()
        if is_stuck or now_s - self._deferred_s > _QUARANTINE_AFTER_S:
            self._plugin.quarantine.hold(self, self._pages, self._request.tokens - self._cached)

    def close(self) -> None:
        super().close()
        self._plugin.quarantine.release(self)  # also if it was held only for another rank

    def _begin(self, blocks: list[list[int]], skip: list[int]) -> None:
        assert self.entry is not None and self.entry.ticket is not None
        try:
            with self._lock:
                if self._error is None:
                    self._pull = self._plugin.receiver.pull(
                        self.entry.ticket,
                        blocks,
                        binding=self._bindings[self.entry.lacks_draft],
                        skip=skip,
                        tokens=self._request.tokens,
                        timeout_s=self._plugin.settings.max_hold_s,  # It lasts as long as prefill.
                    )
                    for future in (self._pull, self._pull.quarantined):
                        future.add_done_callback(self._plugin.wake)
        except KVFerryError as error:
            self.fail(error)

    def _open(self, bind: Callable[..., bytes]) -> str:
        if self._plugin.quarantine.is_full(self._plugin.occupancy):
            raise TransferError(Failure.BUSY, "too many of its pages are quarantined")
        self._bindings = bind(), bind(with_draft=not self._plugin.pages.is_draft_optional)
        return ""

    def _transfer_error(self) -> TransferError | None:
        if (pull := self._pull) is None:
            return None
        if pull.quarantined.done():
            return pull.quarantined.result()
        error = pull.exception() if pull.done() else None
        assert error is None or isinstance(error, TransferError)
        return error

    def _stop(self) -> None:
        if self._pull is not None:
            self._pull.cancel()

    def _finish(self) -> None:
        if self._pull is not None:
            self._pull.exception()
        if self.error is not None:
            self.conclude_failure()
            return
        assert self._pull is not None
        self._plugin.metrics.add_pull(self._pull.result(), self._request.tokens - self._cached)

    def conclude_failure(self) -> None:
        """Count it and free the offer. Neither waits for a pull that cannot be stopped."""
        if self._is_concluded or (error := self.error) is None:
            return
        self._is_concluded = True
        self._plugin.metrics.add_failed_pull(error.code.value)
        if self.entry is not None and self.entry.ticket is not None:
            # A release goes by binding, so it would miss an offer from other weights.
            self._plugin.canceller.cancel(self.entry.ticket)


def request_recompute(handoff: Handoff, host: str, body: dict[str, Any], timeout_s: float) -> None:
    """Ask the prefill engine again for a request that decode has retracted without a copy.

    It waits for the bootstrap server's greeting, so no prompt goes to a host that lacks the secret.
    """
    if handoff.entry is not None:
        handoff.entry.when_connected(
            lambda port: _recompute_threads.submit(
                _post_recompute, handoff, host, port, body, timeout_s
            )
        )


def _post_recompute(
    handoff: Handoff, host: str, port: int, body: dict[str, Any], timeout_s: float
) -> None:
    if handoff.error is not None:
        return
    try:
        with closing(http.client.HTTPConnection(host, port, timeout_s)) as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/generate", json.dumps(body), headers)
            reply = connection.getresponse()
            problem = reply.status >= 400 and f"status {reply.status}: {reply.read(300)!r}"
    except (OSError, http.client.HTTPException) as error:
        problem = repr(error)
    # Once the two are matched, the handoff itself tells how it ends.
    if problem and handoff.entry is not None and handoff.entry.ticket is None:
        detail = f"the prefill engine did not accept the retracted request: {problem}"
        handoff.fail(TransferError(Failure.UNREACHABLE, detail))
