"""Files in memory. Some builds of Python, such as conda-forge's, lack `os.memfd_create`."""

import ctypes

_CLOSE_ON_EXEC = 1


def memfd_create(name: str) -> int:
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), "cannot make shared memory")
    return fd
