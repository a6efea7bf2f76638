"""Framed messages over a blocking socket."""

import contextlib
import select
import socket
import struct
import time
from collections.abc import Callable
from typing import TypeVar

from kvferry.protocol import frames
from kvferry.protocol.messages import Message, expected

M = TypeVar("M", bound=Message)

HANDSHAKE_S = 5.0

_OPTIONS = (
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    # A host that vanishes sends no FIN. These end its connections within about a minute.
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10),
    (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 60_000),
)


class Channel:
    """A TCP connection that carries messages. Socket errors pass as OSError.

    Until `trust` is called, it has a deadline and takes only small frames.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._parser = frames.FrameParser()
        self._deadline_s: float | None = time.monotonic() + HANDSHAKE_S
        self._hang_ups = select.poll()
        self._hang_ups.register(sock, select.POLLRDHUP)
        for option in _OPTIONS:
            sock.setsockopt(*option)

    def renew_deadline(self) -> None:
        self._deadline_s = time.monotonic() + HANDSHAKE_S

    def allow_large_frames(self) -> None:
        self._parser.limit_bytes = frames.MAX_FRAME_BYTES

    def trust(self) -> None:
        # A socket with a time-out polls before each call, and so takes the GIL twice as often.
        # From here on, whoever owns the deadline ends a wait by `interrupt`.
        self._deadline_s = None
        self.socket.settimeout(None)
        self.allow_large_frames()

    def send(self, message: Message) -> None:
        self.socket.sendall(frames.encode(message), socket.MSG_NOSIGNAL)

    def wake_every(self, period_s: float) -> None:
        """Have `receive` call its `on_wait` this often, at no cost to a prompt answer."""
        period = struct.pack("ll", *divmod(round(period_s * 1e6), 10**6))
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, period)

    def has_hung_up(self) -> bool:
        return bool(self._hang_ups.poll(0))

    def is_backing_off(self) -> bool:
        """Whether TCP has sent bytes again in vain. New ones would wait for its next try."""
        _state, _congestion, retransmits = self.socket.getsockopt(
            socket.IPPROTO_TCP, socket.TCP_INFO, 3
        )
        return retransmits >= 2

    def receive(self, on_wait: Callable[[], None] | None = None) -> Message:
        while True:
            if self._deadline_s is not None:
                self.socket.settimeout(max(self._deadline_s - time.monotonic(), 1e-6))
            try:
                data = self.socket.recv(self._parser.wanted_bytes)
            except BlockingIOError:
                if on_wait is not None:
                    on_wait()
                continue
            if not data:
                raise ConnectionResetError("the peer closed the connection")
            if (message := self._parser.feed(data)) is not None:
                return message

    def expect(self, kind: type[M]) -> M:
        return expected(self.receive(), kind)

    def interrupt(self) -> None:
        """Wake whatever waits on this connection. Any thread may call it."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()  # a forked child may hold the socket too
        self.socket.close()
