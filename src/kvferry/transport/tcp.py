"""`tcp`: the bytes go over the connection itself, straight from and to the cache."""

import contextlib
import socket
from collections.abc import Callable

from kvferry.protocol.messages import Details
from kvferry.transport.base import Wire
from kvferry.transport.stream import Stream


class Tcp:
    def dial(self, sock: socket.socket, ask: Callable[[Details], Details]) -> Wire:
        ask({})
        return Stream(sock)

    def accept(self, sock: socket.socket, details: Details) -> tuple[Wire, Details]:
        if sock.getpeername()[0] == sock.getsockname()[0]:
            # One host has no link to congest, but a pacing default such as BBR would slow it down.
            with contextlib.suppress(OSError):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        return Stream(sock), {}
