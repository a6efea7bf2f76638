"""The OpenAI-compatible front of a fleet. It imports neither torch nor an engine.

app        the routes
dispatch   one request's attempts: which engines, in which order, and when to give up
bodies     what each leg is sent
legs       HTTP to the engines
events     server-sent events
pool       the engines and their load
health     probes that keep the pool's states true
server     the socket and the process's life
"""

from kvferry.router.app import Router
from kvferry.router.pool import Engine, Pool, Role
from kvferry.router.server import listen, local_url, on_stop_signals, serving

__all__ = ["Engine", "Pool", "Role", "Router", "listen", "local_url", "on_stop_signals", "serving"]
