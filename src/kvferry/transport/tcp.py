"""`tcp`: the bytes go over the connection itself, straight from and to the cache."""

import contextlib
import socket

from kvferry.protocol.messages import Details
from kvferry.transport.base import Answer, Ask, Site, Transport, Wire
from kvferry.transport.stream import StreamWire


class Tcp(Transport):
    """Streams over the connection. It works everywhere, so `auto` tries it last."""

    opens_ports = False

    @classmethod
    def preference(cls, site: Site) -> int:
        return 100

    def dial(self, sock: socket.socket, ask: Ask) -> Wire:
        ask({"takes_lent": True})
        return StreamWire(sock, lends=True)

    def accept(self, sock: socket.socket, details: Details, answer: Answer) -> Wire:
        if sock.getpeername()[0] == sock.getsockname()[0]:
            # One host has no link to congest, but a pacing default such as BBR would slow it down.
            with contextlib.suppress(OSError):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        answer({})
        return StreamWire(sock, lends=details.get("takes_lent") is True)
