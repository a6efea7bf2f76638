"""The receiver's end of one connection to a sender, and one read over it."""

import errno
import socket
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from kvferry.errors import Failure, TransferError
from kvferry.layout import Plan
from kvferry.protocol import handshake
from kvferry.protocol.messages import (
    Challenge,
    Details,
    KeepAlive,
    Message,
    Read,
    UseTransport,
    Welcome,
)
from kvferry.protocol.proof import Proof, Seal, seed
from kvferry.protocol.tickets import Endpoint
from kvferry.transfer.channel import HANDSHAKE_S, Channel
from kvferry.transfer.planners import ConvertingPlanner, Planner
from kvferry.transfer.secret import VARIABLE, Secret
from kvferry.transport import Flow, Transports, Unsettled, Wire, _native
from kvferry.transport.stream import StreamWire

_SLOW_ANSWER_S = 0.05
# A refusal comes between segments, and leaves the connection fit for the next read.
_REFUSALS = (Failure.NO_OFFER, Failure.BINDING, Failure.LENGTH)


class ClientConnection:
    """A connection to one sender, opened when it is first needed and then kept.

    `make_planner` takes the sender's layout. Without it the connection carries only notices.
    """

    def __init__(
        self,
        sender: Endpoint,
        secret: Secret,
        make_planner: Callable[[bytes], Planner] | None = None,
        transports: Transports | None = None,
    ) -> None:
        self.sender = sender
        self.channel: Channel | None = None
        self.wire: Wire | None = None
        self.planner: Planner | None = None
        self.transport = ""
        self.max_stripes = 1
        self._secret, self._make_planner, self._transports = secret, make_planner, transports
        self._transport_order: tuple[str, ...] = ()

    @property
    def is_open(self) -> bool:
        """Also false if a new connection would serve the next read better.

        A transport may have been suspended or restored since this one chose its own. Or a partition
        took its last notice, and TCP may then wait as long again as the partition has lasted.
        """
        if (channel := self.channel) is None or channel.has_hung_up():
            return False
        if (transports := self._transports) is None:
            return True
        is_current = transports.order(self.sender) == self._transport_order
        return is_current and not channel.is_backing_off()

    def open(self) -> None:
        if self.is_open:
            return
        self.close()
        if not self._secret.permits(self.sender.host):
            detail = f"connecting to {self.sender} needs a secret: set {VARIABLE}"
            raise TransferError(Failure.UNAUTHORIZED, detail)
        try:
            self._connect_and_negotiate()
        except (OSError, UnicodeError) as error:
            self.close()
            detail = f"cannot connect to {self.sender}: {error}"
            raise TransferError(Failure.UNREACHABLE, detail) from error
        except TransferError:
            self.close()
            raise

    def try_send(self, message: Message) -> bool:
        """Send a message if the connection is open. False if it was not sent."""
        if self.channel is None:
            return False
        try:
            self.channel.send(message)
        except OSError:
            self.close()
            return False
        return True

    def interrupt(self) -> None:
        if (channel := self.channel) is not None:
            channel.interrupt()

    def close(self) -> None:
        channel, wire, self.channel, self.wire = self.channel, self.wire, None, None
        if wire is not None:
            wire.close()
        if channel is not None:
            channel.close()

    def suspend_transport(self, why: TransferError) -> None:
        """A read failed though the sender is there, so the next should use another transport."""
        if self._transports is not None:
            self._transports.shun(self.sender, self.transport, why)

    def _connect_and_negotiate(self) -> None:
        if self._transports is None:
            self._handshake().trust()
            return
        self._transports.site.enter()
        self._transport_order, problems = self._transports.order(self.sender), []
        for name in self._transport_order:
            if (problem := self._try_transport(self._transports, name)) is None:
                return
            problems.append(f"{name}: {problem}")
        detail = f"no transport reaches {self.sender}; {'; '.join(problems)}"
        raise TransferError(Failure.TRANSPORT, detail)

    def _handshake(self) -> Channel:
        address = self.sender.host, self.sender.port
        channel = self.channel = Channel(socket.create_connection(address, HANDSHAKE_S))
        client = handshake.Client(self._secret.key, channel.expect(Challenge))
        channel.send(client.hello)
        channel.allow_large_frames()
        welcome = client.check(channel.expect(Welcome), self.sender.epoch)
        if self._make_planner is not None:
            self.planner = self._make_planner(welcome.layout)
            self.max_stripes = min(welcome.max_stripes, self.planner.layer_count)
        return channel

    def _try_transport(self, transports: Transports, name: str) -> Exception | None:
        channel, transport = self.channel or self._handshake(), transports.opened[name]
        try:
            self.wire = transport.dial(channel.socket, partial(_propose, channel, name))
        except _Declined as error:
            return error
        except TransferError:
            raise
        except Exception as error:  # Its first transfer may also fail in torch or another library.
            is_last = name == self._transport_order[-1]
            if is_last and isinstance(error, ConnectionError | TimeoutError):
                raise
            self.close()  # The sender may think that the transport was agreed.
            transports.shun(self.sender, name, error)
            self._transport_order = transports.order(self.sender)
            return error
        self.transport = name
        channel.trust()
        channel.wake_every(_SLOW_ANSWER_S)
        return None


class _Declined(OSError):
    """The sender will not use this transport, and waits for another proposal."""


def _propose(channel: Channel, transport: str, details: Details) -> Details:
    channel.renew_deadline()
    channel.send(UseTransport(transport, details))
    try:
        return channel.expect(UseTransport).details
    except TransferError as error:
        if error.code is Failure.TRANSPORT:
            raise _Declined(error.detail) from None
        raise


class ReadTarget(NamedTuple):
    """Where a read's bytes go, and whom it tells of its progress."""

    blocks: list[list[int]]
    receive: Callable[[Wire, Plan, Flow], Seal]  # as `Memory.receive`
    on_wait: Callable[[], None]
    on_progress: Callable[[], None]


class ActiveRead:
    """One read over an open connection: receives each segment and checks its seal.

    One thread may `send_request` and another `finish`; any may `interrupt`.
    """

    def __init__(self, connection: ClientConnection, read: Read) -> None:
        self.connection, self.planner, self.size_bytes = connection, connection.planner, 0
        self.transport = connection.transport
        self.quiet: Future[None] | None = None  # only if it has failed and may still write
        self._skip = read.start
        if isinstance(self.planner, ConvertingPlanner):
            read = self.planner.adapt(read)
        self._read = read
        self._flow = Flow(seed(read), read.wait_ms / 1000)

    def send_request(self) -> None:
        self.connection.try_send(self._read)

    def interrupt(self) -> None:
        self._flow.stop()
        self.connection.interrupt()

    def finish(self, target: ReadTarget) -> TransferError | None:
        """Return None only with the whole proof. Writes have stopped, unless `quiet` is set."""
        blocks, receive, on_wait, on_progress = target
        channel, wire = self.connection.channel, self.connection.wire
        flow, proof = self._flow, Proof(self._read)
        try:
            if channel is None or wire is None or self.planner is None:
                raise ConnectionResetError("the request could not be sent")
            _native.expect(channel.socket.fileno())
            while not proof.complete:
                answer = channel.receive(on_wait)
                if self._read.keep_alive_ms:
                    on_progress()
                    if isinstance(answer, KeepAlive):
                        on_wait()
                        continue
                before, segment = proof.on_answer(answer)
                plan = self.planner.plan(self._read, before, segment, blocks, self._skip)
                if segment.inline:
                    self.transport = "tcp"
                source = StreamWire(channel.socket) if segment.inline else wire
                senders_seal = receive(source, plan, flow)
                proof.on_seal(flow.seal, senders_seal)
                self.size_bytes += plan.size_bytes if self._read.select else 0
        except Unsettled as unsettled:
            self.quiet = unsettled.quiet
            return self._give_up(unsettled.cause)
        except Exception as error:  # whatever it is, the pull must end
            return self._give_up(error)
        return None

    def _give_up(self, error: Exception) -> TransferError:
        connection = self.connection
        failure = _explain(error, connection)
        if failure.code not in _REFUSALS:
            if connection.is_open and not self._flow.stopped:
                connection.suspend_transport(failure)
            connection.close()
        return failure


def _explain(error: Exception, connection: ClientConnection) -> TransferError:
    if isinstance(error, TransferError):
        return error
    if not isinstance(error, OSError):
        failure = TransferError(Failure.OTHER, repr(error))
    elif error.errno == errno.EPROTO:
        failure = TransferError(Failure.PROTOCOL, f"{connection.sender} sent bytes with no seal")
    elif error.errno == errno.ETIMEDOUT:
        failure = TransferError(Failure.TIMEOUT, f"{connection.sender} stalled during the read")
    else:
        failure = TransferError(
            Failure.INTERRUPTED,
            f"the read from {connection.sender} broke off ({error}): "
            "the offer was withdrawn, or the sender or the network failed",
        )
    failure.__cause__ = error
    return failure
