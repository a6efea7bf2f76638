def sift(data: bytes, marks: tuple[bytes, ...], has_journal: bool, /) -> tuple[bytes, bytes] | None:
    """The journal's entries and the events in `data`, which is HTTP chunks.

    None if a chunk or an event is not whole, if an event has one of `marks`, or if the journal has
    a block that is no entry.
    """

def pump(epoll: int, notices: int, /) -> None:
    """Relay what is lent to `epoll`, without the GIL, until the pipe `notices` has no reader.

    When it stops a stream, it writes the engine's descriptor to that pipe, as a C int.
    """

def lend(
    epoll: int,
    engine: int,
    client: int,
    marks: tuple[bytes, ...],
    has_journal: bool,
    limit_s: float,
    /,
) -> None:
    """Until `reclaim`, nobody else may read or close `engine`, or write to `client`."""

def reclaim(engine: int, /) -> tuple[bytes, bytes, bytes, bytes]:
    """The fields of `upstream.pump.Pumped`."""

def json_depth(text: bytes | bytearray, /) -> int:
    """How deeply valid JSON is nested."""

def is_utf8(text: bytes | bytearray, /) -> bool: ...
