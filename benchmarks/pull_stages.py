"""Where the time of a small pull goes, from timestamps in both processes, beside NIXL's total."""

import contextlib
import itertools
import statistics
import time
from collections import defaultdict
from functools import partial

from benchmarks import nixl_peer
from benchmarks.processes import ReceiverProcess, SenderProcess
from benchmarks.remote import Remote
from benchmarks.report import row, table
from benchmarks.transfer import TRANSPORTS, Pair
from benchmarks.workloads import TINY
from kvferry.transfer.channel import Channel
from kvferry.transport import _native

ROUNDS = 200
# Each stage lasts from the mark before it to its own.
STAGES = {
    "request": "The receiver checks the blocks and the ticket, and asks its table",
    "woken": "The request crosses the socket, and the sender's thread wakes",
    "sending": "The sender asks its table, and plans",
    "received": "The bytes are checksummed twice, and moved",
    "done": "The receiver checks the seal, releases the offer and wakes its caller",
}

_marks = {}


def _mark(owner, name, before=None, after=None):
    """Note the time of a function's first call or return. The clock is the host's."""
    function = getattr(owner, name)

    def marked(*arguments):
        _marks.setdefault(before, time.monotonic())
        result = function(*arguments)
        _marks.setdefault(after, time.monotonic())
        return result

    setattr(owner, name, marked)


class MarkingSender(SenderProcess):
    def __init__(self, *args):
        _mark(Channel, "receive", after="woken")
        _mark(_native, "send", before="sending")
        super().__init__(*args)

    def offer(self, *args):
        _marks.clear()
        return super().offer(*args)

    def marks(self):
        return _marks


class MarkingReceiver(ReceiverProcess):
    def __init__(self, *args):
        _mark(Channel, "send", before="request")
        _mark(_native, "receive", after="received")
        super().__init__(*args)

    def pull(self, *args):
        _marks.clear()
        _marks["began"] = time.monotonic()
        seconds = super().pull(*args)
        _marks["done"] = _marks["began"] + seconds
        return seconds

    def marks(self):
        return _marks


class MarkingPair(Pair):
    def __init__(self):
        contextlib.ExitStack.__init__(self)
        self.workload, self.stages_s = TINY, defaultdict(list)
        self.sender = self.enter_context(Remote(MarkingSender, TINY, True, None))
        self.receiver = self.enter_context(Remote(MarkingReceiver, TINY, True, None))

    def ours(self, transport, *blocks):
        seconds = super().ours(transport, *blocks)
        marks = self.sender.call("marks") | self.receiver.call("marks")
        self.stages_s[transport, "offer"].append(seconds - (marks["done"] - marks["began"]))
        for before, stage in itertools.pairwise(["began", *STAGES]):
            self.stages_s[transport, stage].append(marks[stage] - marks[before])
        return seconds


if __name__ == "__main__":
    with MarkingPair() as pair:
        contenders = {name: partial(pair.ours, name) for name in TRANSPORTS}
        for name in TRANSPORTS:
            contenders["nixl", name] = pair.add_nixl(
                name, nixl_peer.SETTINGS[name]["128k segments"]
            )
        totals_s = pair.measure(contenders, ROUNDS)
    table("Stage of T", *TRANSPORTS)
    for stage, title in {
        "offer": "The sender makes the offer and signs a ticket",
        **STAGES,
    }.items():
        medians_s = (statistics.median(pair.stages_s[name, stage]) for name in TRANSPORTS)
        row(title, *(f"{seconds * 1e6:.0f} µs" for seconds in medians_s))
    row("All", *(f"{totals_s[name] * 1e6:,.0f} µs" for name in TRANSPORTS))
    row("NIXL, all", *(f"{totals_s['nixl', name] * 1e6:,.0f} µs" for name in TRANSPORTS))
