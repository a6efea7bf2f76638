"""A ticket says where a handoff's offers are: `kvf1.<body>.<signature>`, in URL-safe base64."""

import base64
import hmac
import re
from typing import Annotated

import msgspec

from kvferry.errors import Failure, TransferError
from kvferry.protocol.ids import Id

MAX_TICKET_CHARS = 1 << 16

_FORMAT = "kvf1"
_SHAPE = re.compile(r"(kvf\d{1,4})\.([\w-]+)\.([\w-]+)", re.ASCII)


class Endpoint(msgspec.Struct, frozen=True, array_like=True):
    """One life of one sender."""

    host: Annotated[str, msgspec.Meta(min_length=1, max_length=255)]
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    epoch: Id

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Ticket(msgspec.Struct, frozen=True, omit_defaults=True):
    handoff: Id
    senders: Annotated[tuple[Endpoint, ...], msgspec.Meta(min_length=1)]  # by rank
    lease_s: Annotated[float, msgspec.Meta(gt=0)]
    early: bool = False  # signed before the offers exist, so readers wait for them


_decoder = msgspec.msgpack.Decoder(Ticket)


def sign(ticket: Ticket, secret: bytes) -> str:
    signed = f"{_FORMAT}.{_to_text(msgspec.msgpack.encode(ticket))}"
    return f"{signed}.{_signature(signed, secret)}"


def verify(text: object, secret: bytes) -> Ticket:
    """Return what `text` says. Nothing of it is decoded before the signature has been checked."""
    if not isinstance(text, str):
        raise _bad(f"a ticket is a string, not {type(text).__name__}")
    if len(text) > MAX_TICKET_CHARS:
        raise _bad(f"a ticket has at most {MAX_TICKET_CHARS} characters, not {len(text)}")
    if (match := _SHAPE.fullmatch(text)) is None:
        raise _bad("this is not a kvferry ticket, or it was garbled")
    form, body, signature = match.groups()
    if form != _FORMAT:
        raise TransferError(Failure.VERSION, f"the ticket's format is {form}, not {_FORMAT}")
    if not hmac.compare_digest(signature, _signature(f"{form}.{body}", secret)):
        raise _bad("wrong signature: the ticket was altered, or made with another secret")
    try:
        return _decoder.decode(base64.urlsafe_b64decode(body + "=="))
    except (ValueError, RecursionError) as error:
        raise _bad(f"the ticket is signed but unreadable: {error!r:.200}") from None


def _signature(signed: str, secret: bytes) -> str:
    # hmac.digest() would give up the GIL, which costs more than the hash.
    return _to_text(hmac.new(secret, signed.encode(), "sha256").digest()[:24])


def _to_text(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def _bad(detail: str) -> TransferError:
    return TransferError(Failure.BAD_TICKET, detail)
