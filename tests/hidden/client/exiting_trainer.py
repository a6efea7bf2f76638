"""For each line on stdin, forks a trainer that never gets to pull what it has asked for.

A line has a URL and a kind of trainer. Forking spares each of them the import of torch.
"""

import os
import signal
import sys
import threading

from torch.utils.data import DataLoader

from kvferry.hidden import HiddenStateDataset, collate
from kvferry.hidden.client.puller import Puller


def stall(*_):
    os.write(1, b"stalled\n")
    threading.Event().wait()


def train(url, kind):
    """It prints its pid, which is also its group's. SIGUSR1 makes it end by itself."""
    os.setsid()
    print(os.getpid(), flush=True)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    prefetch = 2 if kind == "workers" else 4
    dataset = HiddenStateDataset([[5 + at] * 20 for at in range(8)], url, prefetch=prefetch)
    Puller.pull = stall
    if kind == "workers":
        _batches = iter(DataLoader(dataset, num_workers=2, collate_fn=collate))
        _batches._shutdown = True  # Or it would wait 5 s for each, before it terminates them.
    elif kind == "parent" and not os.fork():
        threading.Event().wait()
    else:
        threading.Thread(target=list, args=(dataset,), daemon=True).start()
    signal.sigwait([signal.SIGUSR1])
    if kind == "failing":
        raise RuntimeError("the loss is NaN")


if __name__ == "__main__":
    for line in sys.stdin:
        if not os.fork():
            train(*line.split())
            break
