"""A handoff into a decode engine: a pull that begins when its prefill does."""

from collections.abc import Sequence
from typing import Any

from kvferry.engines.sglang.handoffs import Handoff, Poll
from kvferry.errors import KVFerryError, TransferError
from kvferry.transfer import Pull


class Import(Handoff):
    engine = "the decode engine"
    _pull: Pull | None = None
    _row: int | None = None  # until the auxiliary data is in SGLang's hands

    def poll(self) -> Poll:
        if self._pull is None:
            self._check_time()
        error, pull = self._error, self._pull  # In this order: no pull begins after an error.
        if pull is not None and not pull.done():
            return Poll.TRANSFERRING
        if error is not None or (pull is not None and pull.exception() is not None):
            return Poll.FAILED
        if pull is None:
            has_met = self.visit is not None and self.visit.ticket is not None
            return Poll.WAITING_FOR_INPUT if has_met else Poll.BOOTSTRAPPING
        if self._row is not None:
            self._side.pages.unpack(self._row)
            self._row = None
        return Poll.SUCCESS

    def receive(
        self, pages: Any, row: int, states: Sequence[Any] | None, cached_tokens: int
    ) -> None:
        if self.visit is None or self._pull is not None or self._error is not None:
            return
        cache, self._row, self._cached = self._side.pages, row, cached_tokens
        target = cache.ending(pages, cache.count(cached_tokens), row, states, self._request.tokens)
        self.visit.say_ready(cached_tokens)
        self.visit.started.add_done_callback(lambda _: self._begin(*target))

    def _begin(self, blocks: list[list[int]], skip: list[int]) -> None:
        assert self.visit is not None and self.visit.ticket is not None
        try:
            with self._lock:
                if self._error is None:
                    self._pull = self._side.receiver.pull(
                        self.visit.ticket,
                        blocks,
                        binding=self._binding,
                        skip=skip,
                        tokens=self._request.tokens,
                        timeout_s=self._side.settings.max_hold_s,  # It lasts as long as prefill.
                    )
                    self._pull.add_done_callback(self._side.wake)
        except KVFerryError as error:
            self.fail(error)

    def _open(self, binding: bytes) -> str:
        self._binding = binding
        return ""

    def _transfer_error(self) -> TransferError | None:
        error = self._pull.exception() if self._pull is not None and self._pull.done() else None
        assert error is None or isinstance(error, TransferError)
        return error

    def _stop(self) -> None:
        if self._pull is not None:
            self._pull.cancel()

    def _finish(self) -> None:
        if self._pull is not None:
            self._pull.exception()
        if (error := self.error) is None:
            assert self._pull is not None
            self._side.metrics.add_pull(self._pull.result(), self._request.tokens - self._cached)
            return
        self._side.metrics.add_failed_pull(error.code.value)
        if self.visit is not None and self.visit.ticket is not None:
            # A release goes by binding, so it would miss an offer from other weights.
            self._side.canceller.cancel(self.visit.ticket)
