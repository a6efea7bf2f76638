"""Host memory that another process of this user can map. It has no name that could be left over."""

import mmap
import os
import re
import weakref

import numpy as np

from kvferry.protocol.ids import new_id
from kvferry.utils.memfd import memfd_create

_HANDLE = re.compile(rb"(/proc/\d+/fd/\d+) (kvferry-[0-9a-f]{32})")


class HostAllocation:
    """Shared memory that lasts as long as this object or another process's mapping."""

    def __init__(self, size_bytes: int) -> None:
        name = f"kvferry-{new_id()}"
        fd = memfd_create(name)
        weakref.finalize(self, os.close, fd)
        os.ftruncate(fd, size_bytes)
        self._memory = np.frombuffer(mmap.mmap(fd, size_bytes), np.uint8)
        self.address: int = self._memory.ctypes.data
        self._handle = f"/proc/{os.getpid()}/fd/{fd} {name}".encode()

    def export(self) -> bytes:
        return self._handle


class HostMapping:
    """Another process's allocation, to read."""

    def __init__(self, handle: bytes) -> None:
        found = _HANDLE.fullmatch(handle)
        if found is None or os.readlink(found[1]) != b"/memfd:%b (deleted)" % found[2]:
            raise OSError("the two ends do not see each other's processes")
        with open(found[1], "rb", buffering=0) as file:
            self._memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        self.address: int = np.frombuffer(self._memory, np.uint8).ctypes.data
        self.size_bytes = len(self._memory)

    def close(self) -> None:
        self._memory.close()
