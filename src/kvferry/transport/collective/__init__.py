"""`collective`: sends and receives in a two-rank `torch.distributed` group for each peer."""

from kvferry.transport.collective.transport import Collective

__all__ = ["Collective"]
