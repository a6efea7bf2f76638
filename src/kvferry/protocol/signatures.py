"""A signature that stands in for the secret in one HTTP request.

Whoever gets it, such as a server that was named by mistake, can only repeat that request.
"""

import hashlib
import hmac
from typing import NamedTuple

PREFIX = "signed."


class Signed(NamedTuple):
    """What a holder of the secret has signed. It can be checked before the body is read."""

    time_s: float
    body_digest: str

    def covers(self, body: bytes) -> bool:
        return self.body_digest == hashlib.sha256(body).hexdigest()


def sign(secret: bytes, path: str, body: bytes, time_s: float = 0) -> str:
    text = f"{time_s}.{hashlib.sha256(body).hexdigest()}"
    return f"{PREFIX}{text}.{_mac(secret, path, text.encode()).decode()}"


def verify(secret: bytes, path: str, signature: bytes) -> Signed | None:
    text, _, mac = signature.removeprefix(PREFIX.encode()).rpartition(b".")
    if not hmac.compare_digest(mac, _mac(secret, path, text)):
        return None
    time_s, _, body_digest = text.decode().rpartition(".")
    return Signed(float(time_s), body_digest)


def _mac(secret: bytes, path: str, text: bytes) -> bytes:
    signed = b"kvferry request %b %b" % (path.encode(), text)
    return hmac.digest(secret, signed, "sha256").hex().encode()
