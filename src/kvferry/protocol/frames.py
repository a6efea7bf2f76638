"""Messages as bytes: a magic number, a length, msgpack, and padding to a minimum size.

Cache bytes may follow a frame, so a reader must not read ahead. With the padding, it still gets
nearly every frame in one system call, and so takes the GIL once.
"""

import struct

import msgspec

from kvferry.errors import Failure, TransferError
from kvferry.protocol.messages import Message

MIN_FRAME_BYTES = 256
MAX_FRAME_BYTES = 1 << 20
MAX_HANDSHAKE_FRAME_BYTES = 4096  # until the peer has proved the secret

_MAGIC = b"KVFY"
_HEADER = struct.Struct("<4sI")
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def encode(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return (_HEADER.pack(_MAGIC, len(body)) + body).ljust(MIN_FRAME_BYTES, b"\0")


def _decode(body: bytes | bytearray) -> Message:
    try:
        return _decoder.decode(body)
    except (ValueError, RecursionError) as error:
        raise TransferError(Failure.PROTOCOL, f"unreadable message: {error!r:.200}") from None


class FrameParser:
    """Turns one connection's bytes into messages. Feed it at most `wanted_bytes` at a time.

    After an error the connection is useless.
    """

    def __init__(self, limit_bytes: int = MAX_HANDSHAKE_FRAME_BYTES) -> None:
        self.limit_bytes = limit_bytes
        self.wanted_bytes = MIN_FRAME_BYTES
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Message | None:
        if len(data) == MIN_FRAME_BYTES and not self._buffer:  # nearly every frame, in one piece
            magic, size = _HEADER.unpack_from(data)
            if magic == _MAGIC and (end := _HEADER.size + size) <= MIN_FRAME_BYTES:
                return _decode(data[_HEADER.size : end])
        self._buffer += data
        end = self._body_end()
        self.wanted_bytes = max(end, MIN_FRAME_BYTES) - len(self._buffer)
        if self.wanted_bytes > 0:
            return None
        body = self._buffer[_HEADER.size : end]
        self._buffer.clear()
        self.wanted_bytes = MIN_FRAME_BYTES
        return _decode(body)

    def _body_end(self) -> int:
        if not _MAGIC.startswith(self._buffer[: len(_MAGIC)]):
            raise TransferError(Failure.PROTOCOL, "the peer does not speak kvferry's protocol")
        if len(self._buffer) < _HEADER.size:
            return _HEADER.size
        end: int = _HEADER.size + _HEADER.unpack_from(self._buffer)[1]
        if end > self.limit_bytes:
            raise TransferError(
                Failure.PROTOCOL, f"a frame of {end} bytes is over the limit of {self.limit_bytes}"
            )
        return end
