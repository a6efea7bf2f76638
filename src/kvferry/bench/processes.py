"""The processes below one of ours, from /proc."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_CORE_TITLE = b"::EngineCore"


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    state: str
    born: int  # With the id, it names one process for ever.

    @classmethod
    def read(cls, pid: int) -> Self | None:
        try:
            # The fields after the command's name, which may itself hold spaces and brackets.
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            return cls(pid, int(fields[1]), fields[0].decode(), int(fields[19]))
        except (OSError, IndexError):
            return None

    @property
    def is_core(self) -> bool:
        try:
            return _CORE_TITLE in Path(f"/proc/{self.pid}/cmdline").read_bytes().partition(b"\0")[0]
        except OSError:
            return False

    @property
    def is_stopped(self) -> bool:
        return (now := self._now()) is not None and now.state == "T"

    def send(self, number: int) -> None:
        if self._now() is not None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _now(self) -> Self | None:
        """None if it has ended, even if a stranger has its id by now."""
        now = self.read(self.pid)
        return now if now is not None and now.born == self.born else None


def descendants(pid: int) -> list[Process]:
    """The living ones, parents before their children."""
    children: defaultdict[int, list[Process]] = defaultdict(list)
    for name in filter(str.isdecimal, os.listdir("/proc")):
        if (process := Process.read(int(name))) is not None and process.state != "Z":
            children[process.parent].append(process)
    found = children.pop(pid, [])
    for process in found:
        found += children.pop(process.pid, [])
    return found


def send_all(processes: Iterable[Process], number: int) -> None:
    for process in processes:
        process.send(number)
