"""Delays threads and event loops at random, as a busy machine would, to bring out races.

`JITTER=SEED pytest` turns it on. The seed fixes the delays, but not which thread meets them.
"""

import asyncio
import functools
import os
import random
import socket
import threading
import time

from kvferry.transfer.driver import TableDriver

# The longer ones outlast the 5 ms at which tests poll.
_DELAYS_S = [0.002] * 4 + [0.006] * 10 + [0.02] * 3 + [0.05] * 2 + [0.12]
# After which calls a thread may be delayed, and how often.
_CALLS = [
    (asyncio.BaseEventLoop, ["_run_once"], 0.04),
    (threading.Event, ["set", "wait"], 0.1),
    (threading.Thread, ["start"], 0.1),
    (socket.socket, ["connect", "send", "sendall", "recv", "recv_into"], 0.1),
    (TableDriver, ["__exit__"], 0.1),
]


def install_if_asked():
    if seed := os.environ.get("JITTER"):
        rng = random.Random(seed)
        os.register_at_fork(before=rng.random)  # Or all children would have the same delays.
        for owner, methods, rate in _CALLS:
            for method in methods:
                setattr(owner, method, _delayed(getattr(owner, method), rate, rng))


def _delayed(call, rate, rng):
    @functools.wraps(call)
    def delayed(*args, **options):
        result = call(*args, **options)
        if rng.random() < rate:
            time.sleep(rng.choice(_DELAYS_S))
        return result

    return delayed
