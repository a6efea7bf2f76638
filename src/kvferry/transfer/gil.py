"""Keeps a busy Python thread from holding up transfers.

The data path runs without the GIL, but a transfer needs it a few times, and a busy thread gives it
up only after the switch interval: 5 ms by default, which is longer than most transfers take. So the
interval is shorter while a Sender or Receiver is open, unless the application has set its own.
"""

import math
import sys
import threading

DEFAULT_INTERVAL_S = 0.005
SHORT_INTERVAL_S = 0.0002

_lock = threading.Lock()
_owners: set[int] = set()


def hasten(owner: object) -> None:
    with _lock:
        _owners.add(id(owner))
        _swap(DEFAULT_INTERVAL_S, SHORT_INTERVAL_S)


def relax(owner: object) -> None:
    with _lock:
        _owners.discard(id(owner))
        if not _owners:
            _swap(SHORT_INTERVAL_S, DEFAULT_INTERVAL_S)


def _swap(old_s: float, new_s: float) -> None:
    if math.isclose(sys.getswitchinterval(), old_s, rel_tol=0.01):
        sys.setswitchinterval(new_s)
