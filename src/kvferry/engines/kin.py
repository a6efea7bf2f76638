"""Whether the processes around an engine's core are stopped: its server above, its workers below.

From outside, a stopped server looks like a busy one, and a stopped worker like a long step.
"""

import os
from contextlib import suppress

_STOPPED = b"T"  # by a signal; a debugger or profiler gives "t"


class Kin:
    """The parent and the children that this process has now."""

    def __init__(self) -> None:
        own, pids = b"%d" % os.getpid(), []
        with suppress(OSError):
            pids = [int(name) for name in os.listdir("/proc") if name.isdecimal()]
        stats = {pid: stat for pid in pids if (stat := _stat(pid))}
        # With their start times, because an id can come again.
        self._born = {
            pid: born
            for pid, (_, parent, born) in stats.items()
            if parent == own or pid == os.getppid()
        }

    def any_stopped(self) -> bool:
        stats = ((_stat(pid), born) for pid, born in self._born.items())
        return any(stat and (stat[0], stat[2]) == (_STOPPED, born) for stat, born in stats)


def _stat(pid: int) -> tuple[bytes, bytes, bytes] | None:
    """State, parent and start time."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            # The fields after the command's name, which may itself hold spaces and brackets.
            fields = file.read(4096).rpartition(b")")[2].split()
        return fields[0], fields[1], fields[19]
    except (OSError, IndexError):
        return None
