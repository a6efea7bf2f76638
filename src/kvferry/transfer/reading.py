"""One read over an open link: ask, take each segment into the blocks, and check its seal."""

import errno
from collections.abc import Callable
from concurrent.futures import Future

from kvferry.errors import Failure, TransferError
from kvferry.protocol.messages import Read
from kvferry.protocol.proof import Proof, seed
from kvferry.transfer.link import Link
from kvferry.transfer.memory import Fences, Memory
from kvferry.transfer.routes import Converting
from kvferry.transport import Flow, Unsettled, _native
from kvferry.transport.stream import Stream

# A refusal comes between segments, and leaves the connection fit for the next read.
_REFUSALS = (Failure.NO_OFFER, Failure.BINDING, Failure.LENGTH)


class Reading:
    """One thread may `ask` and another `finish`; any may `interrupt`."""

    def __init__(self, link: Link, read: Read) -> None:
        self.link, self.route, self.size_bytes = link, link.route, 0
        self.transport = link.transport
        self.quiet: Future[None] | None = None  # only if it has failed and may still write
        self._skip = read.start
        self._read = read = self.route.adapt(read) if isinstance(self.route, Converting) else read
        self._flow = Flow(seed(read), read.wait_ms / 1000)

    def ask(self) -> None:
        self.link.tell(self._read)

    def interrupt(self) -> None:
        self._flow.stop()
        self.link.interrupt()

    def finish(
        self, memory: Memory, blocks: list[list[int]], after: Fences, on_wait: Callable[[], None]
    ) -> TransferError | None:
        """Return None only with the whole proof. The blocks are quiet, unless `quiet` is set."""
        channel, wire, flow, proof = (
            self.link.channel,
            self.link.wire,
            self._flow,
            Proof(self._read),
        )
        try:
            if channel is None or wire is None or self.route is None:
                raise ConnectionResetError("the request could not be sent")
            _native.expect(channel.socket.fileno())
            while not proof.complete:
                before, segment = proof.on_answer(channel.receive(on_wait))
                plan = self.route.plan(self._read, before, segment, blocks, self._skip)
                if segment.inline:
                    self.transport = "tcp"
                way = Stream(channel.socket) if segment.inline else wire
                senders_seal = memory.receive(way, plan, flow, after)
                proof.on_seal(flow.seal, senders_seal)
                self.size_bytes += plan.size_bytes if self._read.select else 0
        except Unsettled as unsettled:
            self.quiet = unsettled.quiet
            return self._give_up(unsettled.cause)
        except Exception as error:  # whatever it is, the pull must end
            return self._give_up(error)
        return None

    def _give_up(self, error: Exception) -> TransferError:
        link = self.link
        failure = _explain(error, link)
        if failure.code not in _REFUSALS:
            if link.is_open and not self._flow.stopped:
                link.blame_transport(failure)
            link.close()
        return failure


def _explain(error: Exception, link: Link) -> TransferError:
    if isinstance(error, TransferError):
        return error
    if not isinstance(error, OSError):
        failure = TransferError(Failure.OTHER, repr(error))
    elif error.errno == errno.EPROTO:
        failure = TransferError(Failure.PROTOCOL, f"{link.sender} sent bytes with no seal")
    elif error.errno == errno.ETIMEDOUT:
        failure = TransferError(Failure.TIMEOUT, f"{link.sender} stalled during the read")
    else:
        failure = TransferError(
            Failure.INTERRUPTED,
            f"the read from {link.sender} broke off ({error}): "
            "the offer was withdrawn, or the sender or the network failed",
        )
    failure.__cause__ = error
    return failure
