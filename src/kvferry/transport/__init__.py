"""The wires that carry a cache's bytes. `base` has the interface, and each wire has a file."""

from kvferry.errors import ConfigError
from kvferry.transport.base import Flow, Transport, Wire
from kvferry.transport.shm import Shm
from kvferry.transport.tcp import Tcp

__all__ = ["TRANSPORTS", "TRANSPORT_CHOICES", "Flow", "Transport", "Wire", "candidates"]

TRANSPORTS: dict[str, Transport] = {"shm": Shm(), "tcp": Tcp()}  # the best first
TRANSPORT_CHOICES = ("auto", *TRANSPORTS)


def candidates(choice: str) -> list[str]:
    """The transports to try, in order. One that is asked for by name has no fallback."""
    if choice not in TRANSPORT_CHOICES:
        raise ConfigError(f"transport must be one of {', '.join(TRANSPORT_CHOICES)}: {choice!r}")
    return list(TRANSPORTS) if choice == "auto" else [choice]
