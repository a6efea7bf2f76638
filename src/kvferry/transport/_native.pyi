from typing import Any

RING_HEADER_BYTES: int

def send(
    socket: int,
    ring: Any,
    spans: Any,
    blocks: Any,
    flow: Any,
    stall_ms: int,
    seal: bool,
    taken: bytes,
    head: bytes,
    /,
) -> tuple[int, int]: ...
def receive(
    socket: int,
    ring: Any,
    spans: Any,
    blocks: Any,
    flow: Any,
    stall_ms: int,
    seal: bool,
    taken: bytes = ...,
    /,
) -> tuple[int, int]: ...
def walk(spans: Any, blocks: Any, flow: Any, copy: int, packed: int, /) -> object: ...
def crc32c(
    kernel: str, source: Any, value: int, target: Any = ..., stream: bool = ..., /
) -> int: ...
def kernels() -> list[str]: ...
def expect(socket: int, /) -> None: ...
