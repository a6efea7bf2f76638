"""Sources of engines. Each is called with the pool, and keeps it informed until cancelled.

dns         the addresses of a name
heartbeats  the socket at which engines announce themselves
roster      which heartbeats count, and for how long
"""

from kvferry.router.discovery.dns import Dns
from kvferry.router.discovery.heartbeats import Heartbeats

__all__ = ["Dns", "Heartbeats"]
