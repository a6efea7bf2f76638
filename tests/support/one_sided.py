"""A fault inside a receiver's process: its sender freezes in the middle of a one-sided read."""

import psutil

from tests.support.waiting import wait_until


def freeze_senders(next_pid):
    """Stop the process that `next_pid` names, if any, once it has said where its pieces lie."""
    from kvferry.transport import mooncake
    from kvferry.transport.one_sided import wire

    mooncake._MooncakePeer.prefers_packed = lambda *_: False  # Only a read in place writes blocks.
    batches = wire.batches

    def freeze(*args):
        if pid := next_pid():
            (sender := psutil.Process(int(pid))).suspend()
            wait_until(lambda: sender.status() == psutil.STATUS_STOPPED, "the sender to stop")
        return batches(*args)

    wire.batches = freeze
