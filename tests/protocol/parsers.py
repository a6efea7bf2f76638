"""What must hold for any bytes at all. The property tests and the fuzzer share it."""

import base64
import contextlib

from kvferry.errors import TransferError
from kvferry.layout import Layer, Layout
from kvferry.protocol import frames
from kvferry.protocol.tickets import Signer

SIGNER = Signer(b"a secret")
LAYOUT = Layout(((Layer("kv", "float16", (2, 16), (0, 1)),),), {"packing": "plain"})

# Decoded, a byte of msgpack can become a Python object of about 70.
MEMORY_PER_BYTE = 128
MEMORY_SLACK_BYTES = 1 << 20


def parse(data, step=1 << 30, limit_bytes=frames.MAX_FRAME_BYTES):
    """The messages in `data`, fed as a connection would, but at most `step` bytes at a time."""
    parser, messages, at = frames.FrameParser(limit_bytes), [], 0
    while at < len(data):
        assert 0 < parser.wanted_bytes <= limit_bytes
        size = min(parser.wanted_bytes, step)
        if (message := parser.feed(data[at : at + size])) is not None:
            messages.append(message)
        at += size
    return messages


def framed(body):
    return (b"KVFY" + len(body).to_bytes(4, "little") + body).ljust(frames.MIN_FRAME_BYTES, b"\0")


def signed(body):
    """A genuine ticket with any body, as only a faulty peer with the secret could make."""
    text = "kvf1." + base64.urlsafe_b64encode(body).decode().rstrip("=")
    return f"{text}.{SIGNER._signature(text)}"


@contextlib.contextmanager
def only(*codes):
    try:
        yield
    except TransferError as error:
        assert error.code in codes, error
        assert len(error.detail) < 1000 and error.detail.isprintable(), error


def try_everywhere(data):
    """Give `data` to each parser, bare and in a valid wrapping: only named errors may come."""
    for stream in (data, framed(data)):
        with only("protocol"):
            parse(stream)
    for ticket in (data.decode("latin-1"), signed(data)):
        with only("bad_ticket", "version"):
            SIGNER.verify(ticket)
    with only("protocol", "layout"):
        LAYOUT.check_senders(data)
