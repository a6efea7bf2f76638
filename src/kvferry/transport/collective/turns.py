"""Between two processes, one transfer runs at a time, whichever way it goes.

So both ends queue their operations in the same order, and a device that runs kernels one after
another cannot leave each waiting for the other. A transfer needs the lock at both ends. It takes
that of the process with the lower id first, so two transfers never hold one each.
"""

import threading
import weakref
from collections.abc import Hashable


class Gate:
    def __init__(self) -> None:
        self.lock = threading.Lock()


class Gates:
    """A lock for each key, kept for as long as someone refers to its gate."""

    def __init__(self) -> None:
        self._gates: weakref.WeakValueDictionary[Hashable, Gate] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def of(self, key: Hashable) -> Gate:
        with self._lock:
            return self._gates.setdefault(key, Gate())


_by_pair = Gates()


def gate_between(own: str, other: str, is_receiver: bool) -> tuple[Gate, bool]:
    """This end's gate, and whether it is the first to be taken."""
    if own == other:  # Both ends are in this process, and the receiver's gate does for both.
        return (_by_pair.of((own, other)) if is_receiver else Gate()), is_receiver
    return _by_pair.of((own, other)), own < other
