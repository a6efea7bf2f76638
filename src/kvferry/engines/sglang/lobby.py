"""A prefill engine's bootstrap port, where its requests meet those of decode engines."""

import threading
from collections.abc import Callable

from kvferry.engines.sglang.line import Line
from kvferry.engines.sglang.rooms import Greeting, Note, Rooms
from kvferry.transfer.channel import Channel
from kvferry.transfer.listener import Listener
from kvferry.transfer.secret import Secret


class Lobby:
    def __init__(self, host: str, port: int, secret: Secret, http_port: int) -> None:
        self.rooms: Rooms[Line] = Rooms()
        self._key, self._greeting = secret.key, Greeting(http_port)
        self._lock = threading.Lock()
        host = host if secret.permits(host) else "127.0.0.1"
        self._listener = Listener(host, port, self._serve, allow_wildcard=True)
        self.port = self._listener.port
        self._listener.start()

    def close(self) -> None:
        self._listener.close()

    def _serve(self, channel: Channel, recognize: Callable[[], None]) -> None:
        line = Line(self._key)
        line.answer(channel)
        recognize()
        line.send(self._greeting)
        try:
            for note in line.notes():
                with self._lock:
                    _send(self.rooms.on_note(line, note))
        finally:
            line.close()
            with self._lock:
                _send(self.rooms.on_hang_up(line))


def _send(notes: list[tuple[Line, Note]]) -> None:
    for line, note in notes:
        line.send(note)
