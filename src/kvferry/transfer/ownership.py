"""Ties offers to the life of the process that asked for them."""

import threading
from contextlib import suppress
from functools import cached_property

from kvferry.errors import TransferError
from kvferry.protocol.ids import new_id
from kvferry.protocol.messages import Own
from kvferry.protocol.tickets import Endpoint
from kvferry.transfer.client_connection import ClientConnection
from kvferry.transfer.secret import Secret, load_secret


class Owner:
    """Keeps an idle connection to each sender. When it ends, so do the offers that name `id`.

    The kernel closes it however the process ends, so this needs no exit hook or signal handler.
    """

    def __init__(self, secret: str | bytes | None) -> None:
        self.id = new_id()
        self._given_secret, self._lock = secret, threading.Lock()
        self._connections: dict[Endpoint, ClientConnection] = {}
        self._dialling: set[Endpoint] = set()
        self._closed = False

    @cached_property
    def _secret(self) -> Secret:
        return load_secret(self._given_secret)

    def connect(self, ticket: str) -> None:
        """Never raises. After a failure, offers are left to their leases until the next call."""
        with suppress(TransferError):
            for sender in self._secret.signer.verify(ticket).senders:
                self._connect(sender)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for sender in self._connections.keys() - self._dialling:
                self._connections.pop(sender).close()

    def on_forked(self) -> None:
        """In the child, whose copies of the sockets would keep them open after the parent's end."""
        for connection in self._connections.values():
            if connection.channel is not None:
                connection.channel.socket.close()  # A shutdown would end the parent's too.
        self._lock, self._connections = threading.Lock(), {}

    def _connect(self, sender: Endpoint) -> None:
        with self._lock:
            if self._closed or sender in self._dialling:
                return
            if (known := self._connections.get(sender)) is not None and known.is_open:
                return
            self._forget_closed()
            connection = self._connections[sender] = ClientConnection(sender, self._secret)
            self._dialling.add(sender)
        try:
            connection.open()
            connection.try_send(Own(self.id))
        finally:
            with self._lock:
                self._dialling.remove(sender)
                if self._closed:
                    connection.close()

    def _forget_closed(self) -> None:
        for sender in self._connections.keys() - self._dialling:
            if not self._connections[sender].is_open:
                self._connections.pop(sender).close()
