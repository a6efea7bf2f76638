"""One read over an open link: ask, take each segment into the blocks, and check its seal."""

import errno
from collections.abc import Callable

from kvferry.errors import Failure, TransferError
from kvferry.protocol.messages import Read
from kvferry.protocol.proof import Proof, Seal
from kvferry.transfer.link import Link
from kvferry.transport import Flow, Wire

# A refusal comes between segments, and leaves the connection fit for the next read.
_REFUSALS = (Failure.NO_OFFER, Failure.BINDING, Failure.LENGTH)


def read_into(
    land: Callable[[Wire, list[slice], Flow], Seal],
    link: Link,
    read: Read,
    flow: Flow,
    on_wait: Callable[[], None],
) -> TransferError | None:
    """Return None only with the whole proof. Either way, the blocks are quiet."""
    channel, wire, proof = link.channel, link.wire, Proof(read)
    assert channel is not None and wire is not None
    try:
        channel.send(read)
        while not proof.complete:
            senders_seal = land(wire, proof.on_answer(channel.receive(on_wait)), flow)
            proof.on_seal(flow.seal, senders_seal)
    except Exception as error:  # whatever it is, the pull must end
        failure = _explain(error, link)
        if failure.code not in _REFUSALS:
            link.close()
        return failure
    return None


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
