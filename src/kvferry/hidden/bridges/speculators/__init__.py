"""Importing this adds `--hidden-states-backend kvferry` to `speculators`."""

from kvferry.hidden.bridges.speculators.backend import KVFerryBackend
from kvferry.hidden.bridges.speculators.transfer import KVFerryTransfer

__all__ = ["KVFerryBackend", "KVFerryTransfer"]
