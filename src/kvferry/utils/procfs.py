"""This host's processes, read from /proc.

The launcher's reaper script loads this file without site-packages, so it imports only the
standard library.
"""

import os
from contextlib import suppress
from typing import NamedTuple

_LISTENING = "0A"


class ProcessInfo(NamedTuple):
    """One process as /proc showed it. Its methods read /proc again, and are safe from pid reuse."""

    pid: int
    parent: int
    state: str
    start_time: int  # In clock ticks since boot. With the pid, it names one process for ever.

    def refresh(self) -> "ProcessInfo | None":
        """None if it has ended, even if another process has its pid by now."""
        now = read_process(self.pid)
        return now if now is not None and now.start_time == self.start_time else None

    def is_stopped(self) -> bool:
        """Stopped by a signal. A debugger or profiler gives "t", which does not count."""
        return (now := self.refresh()) is not None and now.state == "T"

    def title(self) -> str:
        """Its argv[0], which vLLM sets to a name such as VLLM::EngineCore."""
        with suppress(OSError), open(f"/proc/{self.pid}/cmdline", "rb") as file:
            return os.fsdecode(file.read().partition(b"\0")[0])
        return ""

    def send_signal(self, number: int) -> None:
        if self.refresh() is not None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def read_process(pid: int) -> ProcessInfo | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            # The fields after the command's name, which may itself hold spaces and brackets.
            fields = file.read(4096).rpartition(b")")[2].split()
        return ProcessInfo(pid, int(fields[1]), fields[0].decode(), int(fields[19]))
    except (OSError, IndexError):
        return None


def list_processes() -> list[ProcessInfo]:
    """All of them, zombies included. Empty where /proc cannot be read."""
    with suppress(OSError):
        pids = map(int, filter(str.isdecimal, os.listdir("/proc")))
        return [process for pid in pids if (process := read_process(pid))]
    return []


def listener_owners(port: int) -> set[int]:
    """The users whose sockets listen on this TCP port, at any address."""
    owners = set()
    for table in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/net/{table}") as file:
            for _, address, _, state, _, _, _, user, *_ in map(str.split, file):
                if state == _LISTENING and address.endswith(f":{port:04X}"):
                    owners.add(int(user))
    return owners


def descendants(pid: int) -> list[ProcessInfo]:
    """The running processes below `pid`, parents before their children."""
    children: dict[int, list[ProcessInfo]] = {}
    for process in list_processes():
        if process.state != "Z":
            children.setdefault(process.parent, []).append(process)
    found = children.pop(pid, [])
    for process in found:
        found += children.pop(process.pid, [])
    return found
