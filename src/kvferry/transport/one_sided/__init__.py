"""What `nixl` and `mooncake` share: the receiver reads the sender's memory, and cannot cancel."""

from kvferry.transport.one_sided.library import Library, Peer, Progress, Read
from kvferry.transport.one_sided.transport import OneSided

__all__ = ["Library", "OneSided", "Peer", "Progress", "Read"]
