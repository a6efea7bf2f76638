"""The retry budget of all workers. A retry cannot wait for an answer, so it is in shared memory."""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from kvferry.router.scheduling.budget import BURST, PER_REQUEST, RetryBudget

_STATE = struct.Struct("dd")


class SharedRetryBudget(RetryBudget):
    """The bucket is in a memory file, whose lock the kernel frees if its holder dies.

    Nobody waits for the lock, so that a frozen worker cannot stop the others.
    """

    def __init__(self, descriptor: int, now_s: float) -> None:
        super().__init__(now_s)
        self._descriptor, self._requests = descriptor, 0

    def on_request(self) -> None:
        self._requests += 1

    def take(self, now_s: float) -> bool:
        with self._locked() as is_locked:
            return is_locked and super().take(max(now_s, self._filled_s))

    def deposit(self) -> None:
        """Add what this worker's requests have earned."""
        if self._requests:
            with self._locked():
                pass

    @contextmanager
    def _locked(self) -> Iterator[bool]:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            yield False
            return
        try:
            if state := os.pread(self._descriptor, _STATE.size, 0):
                self._tokens, self._filled_s = _STATE.unpack(state)
            earned, self._requests = PER_REQUEST * self._requests, 0
            self._tokens = min(self._tokens + earned, BURST)
            yield True
            os.pwrite(self._descriptor, _STATE.pack(self._tokens, self._filled_s), 0)
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)
