"""`shm`: a small ring in /dev/shm between two private caches. It needs no ptrace right.

The receiver makes a file with a random name. If the sender can open it, the two share a host and
a user. The name is gone again as soon as both have the file mapped.
"""

import mmap
import os
import socket
from pathlib import Path

from kvferry.protocol.ids import is_id, new_id
from kvferry.protocol.messages import Details
from kvferry.transport import _native
from kvferry.transport.base import Answer, Ask, Site, Transport, Wire
from kvferry.transport.stream import StreamWire

DIRECTORY = Path("/dev/shm")
# With a ring of 512 KiB, which fits a core's own cache, large pulls were a sixth slower.
RING_BYTES = _native.RING_HEADER_BYTES + (2 << 20)


class Shm(Transport):
    """Streams through shared memory, between processes on one host."""

    opens_ports = False

    @classmethod
    def preference(cls, site: Site) -> int:
        return 50

    def dial(self, sock: socket.socket, ask: Ask) -> Wire:
        name = new_id()
        try:
            ring = _map(_path(name), create=True)
            try:
                ask({"ring": name})
            except BaseException:
                ring.close()
                raise
        finally:
            _path(name).unlink(missing_ok=True)
        return StreamWire(sock, ring)

    def accept(self, sock: socket.socket, details: Details, answer: Answer) -> Wire:
        if not is_id(name := details.get("ring")):
            raise OSError("the receiver named no ring")
        try:
            ring = _map(_path(name), create=False)
        except (FileNotFoundError, PermissionError):
            raise OSError(f"the two ends do not share {DIRECTORY} and a user") from None
        _path(name).unlink(missing_ok=True)  # in case the receiver has died meanwhile
        answer({})
        return StreamWire(sock, ring)


def _path(name: str) -> Path:
    return DIRECTORY / f"kvferry-{name}"


def _map(path: Path, create: bool) -> mmap.mmap:
    fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT | os.O_EXCL if create else 0), 0o600)
    try:
        if create:
            # A full /dev/shm must be an error now, not a SIGBUS in the middle of a copy.
            os.posix_fallocate(fd, 0, RING_BYTES)
        if not (size_bytes := os.fstat(fd).st_size):
            raise OSError("the ring is empty")
        return mmap.mmap(fd, size_bytes, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
    finally:
        os.close(fd)
