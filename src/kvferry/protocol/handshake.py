"""The HMAC challenge by which both ends prove the secret without showing it.

The receiver goes first. It connects only to addresses from a valid ticket, whereas anyone may
connect to a sender, and must get nothing against which to test guesses of the secret.
"""

import hmac
import os

from kvferry.errors import Failure, TransferError
from kvferry.protocol import messages
from kvferry.protocol.messages import Challenge, Hello, Welcome


def challenge(nonce: bytes) -> Challenge:
    return Challenge(messages.VERSION, messages.OLDEST_VERSION, nonce)


def hello(secret: bytes, asked: Challenge, nonce: bytes) -> Hello:
    _check_version(asked, peer="sender", own="receiver")
    proof = _proof(secret, b"receiver", asked.nonce, nonce)
    return Hello(messages.VERSION, messages.OLDEST_VERSION, nonce, proof)


def welcome(secret: bytes, asked: Challenge, answer: Hello, epoch: str, layout: bytes) -> Welcome:
    _check_version(answer, peer="receiver", own="sender")
    _check_proof(answer.proof, _proof(secret, b"receiver", asked.nonce, answer.nonce))
    return Welcome(_proof(secret, b"sender", asked.nonce, answer.nonce), epoch, layout)


class Client:
    """The end that has connected and been challenged. It sends `hello`, and checks the reply."""

    def __init__(self, secret: bytes, asked: Challenge) -> None:
        self.hello = hello(secret, asked, os.urandom(16))
        self._proof = _proof(secret, b"sender", asked.nonce, self.hello.nonce)

    def check(self, got: Welcome, epoch: str | None) -> Welcome:
        """With no `epoch`, any life of the peer will do."""
        _check_proof(got.proof, self._proof)
        if epoch not in (None, got.epoch):
            raise TransferError(Failure.RESTARTED, "the sender that made this ticket is gone")
        return got


def _proof(secret: bytes, role: bytes, first: bytes, second: bytes) -> bytes:
    text = b"kvferry %b %d %b%b" % (role, len(first), first, second)
    return hmac.digest(secret, text, "sha256")


def _check_proof(got: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(got, expected):
        raise TransferError(Failure.UNAUTHORIZED, "the two ends do not have the same secret")


def _check_version(theirs: Challenge | Hello, peer: str, own: str) -> None:
    if theirs.version < messages.OLDEST_VERSION:
        problem = f"too old: the {own} needs {messages.OLDEST_VERSION} or later"
    elif theirs.oldest_version > messages.VERSION:
        problem = f"too new: the {own} speaks {messages.VERSION}"
    else:
        return
    raise TransferError(Failure.VERSION, f"the {peer}'s wire version {theirs.version} is {problem}")
